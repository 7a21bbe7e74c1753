// One suite, over real HTTP, for every framework.
import assert from "node:assert/strict";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { once } from "node:events";
import { createServer, request } from "node:http";
import * as http2 from "node:http2";
import { connect } from "node:net";
import { after, describe, test } from "node:test";
import { rateLimit as forCooper, redisStore } from "cooper-rate-limit";
import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import Fastify from "fastify";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { codesIn, freshName, gate, inTurn, LONG, limiterOn, quickly, together } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
const store = redisStore({ url: redis.url, timeout: "10s" });
after(() => store.close().then(redis.stop));

for (const [title, framework] of Object.entries(frameworks)) {
  const { header, ownTrust } = framework;
  const site = (t, list, trusting) => startSite(t, framework, store, list, trusting);

  describe(title, () => {
    test("a refusal is the page's response, and the handler does not run", async (t) => {
      // The wait is 45 s only for a second.
      const { status, headers, body, handled } = await quickly(1000, async () => {
        const { get, handled } = await site(t, {
          name: freshName(),
          window: "45s",
          max: 1,
          algorithm: "sliding-log",
        });
        return { ...(await inTurn(2, () => get()))[1], handled };
      });
      assert.deepEqual(
        [status, headers["retry-after"], headers["content-type"], handled.length],
        [429, "45", "application/json", 1],
      );
      assert.equal(
        body,
        '{"error":{"code":"RATE_LIMITED","message":"Rate limit exceeded. Try again in 45s.","retryAfter":45}}',
      );
    });

    test("each stacked limiter and each tier has an item in the headers", async (t) => {
      const log = (window, max) => ({ window, max, algorithm: "sliding-log" });
      const [a, b, passed, refused] = await quickly(1000, async () => {
        const [a, b] = [freshName(), freshName()];
        const { get } = await site(t, [
          { name: `${a} "é"`, ...log("1m", 100) },
          { name: b, limits: [log("30s", 1), log("1h", 9)] },
        ]);
        return [a, b, ...(await inTurn(2, () => get()))];
      });
      const [first, second, third] = [`"${a} %22%C3%A9%22"`, `"${b}-30s.sl"`, `"${b}-1h.sl"`];
      for (const { headers } of [passed, refused]) {
        assert.equal(
          headers["ratelimit-policy"],
          `${first};q=100;w=60, ${second};q=1;w=30, ${third};q=9;w=3600`,
        );
      }
      assert.equal(passed.headers.ratelimit, `${first};r=99;t=60, ${second};r=0;t=30, ${third};r=8;t=3600`);
      assert.equal(refused.headers.ratelimit, `${first};r=98;t=60, ${second};r=0;t=30, ${third};r=8;t=3600`);
    });

    test("legacy headers show the tightest limiter, and headers: false sends none", async (t) => {
      const legacy = (max) => ({ max, headers: "legacy", window: "1m", algorithm: "sliding-log" });
      const { headers } = await (await site(t, [legacy(9), legacy(3), legacy(7), { headers: false }])).get();
      assert.deepEqual(
        [headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"], headers.ratelimit],
        ["3", "2", undefined],
      );
      assert(Math.abs(headers["x-ratelimit-reset"] - Date.now() / 1000 - 60) < 3);
    });

    test("on a refusal, legacy headers show the limiter that refused", async (t) => {
      const { headers } = await (
        await site(t, [
          { max: 3, headers: "legacy" },
          { max: 10, cost: 11, headers: "legacy" },
        ])
      ).get();
      assert.equal(headers["x-ratelimit-limit"], "10");
    });

    test("unnamed limiters with equal options count apart", async (t) => {
      const { statuses, get } = await site(t, [{}, {}]);
      assert.match(
        (await get()).headers.ratelimit,
        /^("default[-\d]*");r=1;t=\d+, (?!\1)"default-\d+";r=1;t=\d+$/,
      );
      assert.deepEqual(await statuses(200, 200), [200, 429]);
    });

    test("X-Forwarded-For counts only when the app or trustProxy says so", async (t) => {
      const forwarded = ["1.1.1.1", "2.2.2.2", "3.3.3.3, 2.2.2.2"];
      for (const [options, trusting, expected] of [
        [{}, false, [200, 429, 429]],
        [{}, true, ownTrust ? [200, 200, 429] : [200, 429, 429]],
        [{ trustProxy: 0 }, true, [200, 429, 429]],
        [{ trustProxy: 1 }, false, [200, 200, 429]],
        [{ trustProxy: ["127.0.0.0/8"] }, false, [200, 200, 429]],
        [{ trustProxy: ["10.0.0.0/8"] }, false, [200, 429, 429]],
      ]) {
        const { withHeader } = await site(t, { max: 1, ...options }, trusting);
        assert.deepEqual(
          await withHeader("x-forwarded-for", ...forwarded),
          expected,
          JSON.stringify(options),
        );
      }
    });

    test("key, max, cost and skip get the framework's own request", async (t) => {
      const { get } = await site(t, {
        key: (req) => header(req, "user"),
        max: async (req) => (header(req, "plan") === "pro" ? 10 : 4),
        cost: (req) => header(req, "cost") ?? 1,
        skip: async (req, ip) => ip === "127.0.0.1" && header(req, "user") === "health",
      });
      const requests = [{ cost: "4" }, {}, { plan: "pro" }, { user: "b" }, { user: "health", cost: "99" }];
      const replies = await inTurn(5, (n) => get("/200", { user: "a", ...requests[n] }));
      const seen = replies.map(({ status, headers }) => [status, /r=(\d+)/.exec(headers.ratelimit)?.[1]]);
      assert.deepEqual(seen, [
        [200, "0"],
        [429, "0"],
        [200, "5"],
        [200, "3"],
        [200, undefined],
      ]);
    });

    test("a function that fails or returns a bad value fails the request", async (t) => {
      const bad = [
        { max: () => undefined },
        { max: async () => -1 },
        { cost: () => Number.NaN },
        { key: () => ["a"] },
      ];
      for (const options of [
        ...bad,
        { key: () => Promise.reject() },
        { max: () => Promise.reject("route") },
      ]) {
        const { get, handled } = await site(t, options);
        const { status, body } = await get();
        assert.deepEqual(
          [status, body, handled],
          [500, bad.includes(options) ? "ERR_RATE_LIMIT_BAD_RESULT" : "", []],
        );
      }
      assert.equal((await (await site(t, { key: () => "k".repeat(70_000) })).get()).status, 400);
    });

    test("count keeps the charge of failures, of successes, or of what a function picks", async (t) => {
      for (const [count, paths, expected] of [
        ["failures", [200, 302, 200, 400, 500, 200], [200, 302, 200, 400, 500, 429]],
        ["successes", [404, 500, 401, 200, 302, 404], [404, 500, 401, 200, 302, 429]],
        [(_, { status }) => status === 302, [200, 401, 302, 200, 302, 200], [200, 401, 302, 200, 302, 429]],
      ]) {
        assert.deepEqual(await (await site(t, { count })).statuses(...paths), expected);
      }
    });

    test("parallel guesses cannot outrun the limit", async (t) => {
      const { get, handled } = await site(t, { count: "failures" });
      await together(20, () => get("/401/30"));
      assert.equal(handled.length, 2);
    });

    test("a client that hangs up gets no refund", async (t) => {
      const name = freshName();
      const { url, server, get, held } = await site(t, { name, count: "failures" });
      const client = request(`${url}/200/held`)
        .on("error", () => {})
        .end();
      const [[, res]] = await Promise.all([once(server, "request"), held.reached]);
      client.destroy();
      await once(res, "close");
      held.open();
      // A refund would be queued before this request's charge.
      await get("/401");
      assert.equal((await limiterOn(store, { name, max: 2 }).peek({ ip: "127.0.0.1" })).remaining, 0);
    });

    test("a shadow limiter reports, refuses nothing and sends no headers", async (t) => {
      const told = [];
      const { get } = await site(t, {
        max: 1,
        shadow: true,
        onLimit: (req, { allowed }) => told.push([header(req, "n"), allowed]),
      });
      const replies = await inTurn(2, (n) => get("/200", { n }));
      assert.deepEqual(
        [replies[1].status, replies[1].headers.ratelimit, told],
        [200, undefined, [["1", false]]],
      );
    });

    test("onLimit, message and the diagnostics channel get what refused the request", async (t) => {
      const [name, causes] = [freshName(), []];
      const note = (_, { refusedBy }) => causes.push(refusedBy) && "No";
      const watch = ({ limiter, decision }) => limiter === name && note(null, decision);
      subscribe("cooper-rate-limit:decision", watch);
      t.after(() => unsubscribe("cooper-rate-limit:decision", watch));
      const { get } = await site(t, { name, max: 1, onLimit: note, message: note });
      await inTurn(2, () => get());
      assert.deepEqual(causes, [undefined, ...Array(3).fill({ cause: "tier", tier: "300d" })]);
    });

    test("a hook that throws or rejects harms nothing, and frees nobody", async (t) => {
      for (const hook of [() => assert.fail("thrown"), () => Promise.reject(new Error("rejected"))]) {
        const { statuses } = await site(t, { onLimit: hook, skip: hook, count: hook });
        assert.deepEqual(await statuses(200, 200, 200), [200, 200, 429]);
      }
    });

    test("a lockout sets Retry-After", async (t) => {
      const { get } = await site(t, { max: 1, window: "1m", algorithm: "token-bucket", lockout: "15m" });
      const [, { headers }] = await inTurn(2, () => get());
      assert.deepEqual(
        [headers["retry-after"], headers.ratelimit.split(";").slice(1)],
        ["900", ["r=0", "t=900"]],
      );
    });
  });
}

test("under node:http, a next that takes no error is not called when the check fails", async () => {
  const { result, stderr } = await script(`
    import { createServer } from "node:http";
    import { rateLimit as forNode } from "cooper-rate-limit/node";
    const limit = forNode({ window: "1m", max: 5, store: memoryStore(), key: () => ({}) });
    const server = createServer((req, res) => limit(req, res, () => res.end("handled"))).listen(0, "127.0.0.1", async () => {
      console.log((await fetch("http://127.0.0.1:" + server.address().port, { headers: { "x-forwarded-for": "1.1.1.1" } })).status);
      server.close();
    });`);
  assert.deepEqual([result, codesIn(stderr)], [500, ["HOOK_FAILED"]]);
});

test("Hono finds the socket's address on Bun's and Deno's own servers", async () => {
  const source = `
    import { Hono } from "hono";
    import { rateLimit as forHono } from "cooper-rate-limit/hono";
    let seen;
    const app = new Hono().use(forHono({ window: "300d", max: 1, store: memoryStore(), key: (_, ip) => (seen = ip) }));
    app.get("/", (c) => c.text("ok"));
    const where = { hostname: "127.0.0.1", port: 0 };
    const port = globalThis.Bun ? Bun.serve({ ...where, fetch: app.fetch }).port : Deno.serve({ ...where, onListen() {} }, app.fetch).addr.port;
    const status = async () => (await fetch("http://127.0.0.1:" + port)).status;
    console.log(JSON.stringify([await status(), await status(), seen]));
    process.exit();`;
  for (const runtime of ["bun", "deno"]) {
    assert.deepEqual((await script(source, { runtime, packages: ["hono"] })).result, [200, 429, "127.0.0.1"]);
  }
});

test("over HTTP/2 a delivered success is refunded, and a cancelled one is not", async (t) => {
  let held;
  const handle = async (req) => (req.url === "/held" ? held.wait().then(() => "late") : "ok");
  for (const serve of [
    (options, limit = forNode(options)) =>
      http2.createServer((req, res) => limit(req, res, async () => res.end(await handle(req)))),
    async (options) =>
      (await Fastify({ http2: true }).addHook("onRequest", forFastify(options)).get("/*", handle).ready())
        .server,
  ]) {
    const limit = { name: freshName(), window: LONG, max: 2, store };
    const server = await serve({ ...limit, count: "failures" });
    await once(server.listen(0, "127.0.0.1"), "listening");
    const client = http2.connect(`http://127.0.0.1:${server.address().port}`);
    t.after(() => server.close() && client.destroy());
    const status = async () => (await once(client.request().end().resume(), "response"))[0][":status"];
    const counter = limiterOn(store, limit);
    const remaining = async () => (await counter.peek({ ip: "127.0.0.1" })).remaining;
    for (let round = 0; round < 4; round++) {
      assert.equal(await status(), 200);
      await until(async () => (await remaining()) === 2, "the refund");
    }
    held = gate();
    const cancelled = client
      .request({ ":path": "/held" })
      .on("error", () => {})
      .end();
    const [[req]] = await Promise.all([once(server, "request"), held.reached]);
    cancelled.close(http2.constants.NGHTTP2_CANCEL);
    await once(req.stream, "close");
    held.open();
    // A refund would be queued before this round trip ends.
    await new Promise((answered) => client.ping(answered));
    assert.equal(await remaining(), 1);
  }
});

test("a client that hangs up before the limiter sees its address does not reach the handler", async (t) => {
  let [arrived, handled] = [0, 0];
  const limit = forNode({ window: LONG, max: 2, store });
  const server = createServer(async (req, res) => {
    await new Promise((closed) => res.on("close", closed));
    await limit(req, res, () => handled++);
    arrived++;
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  connect(server.address().port, "127.0.0.1").end("GET / HTTP/1.1\r\nHost: a\r\n\r\n").resume();
  await until(() => arrived);
  assert.equal(handled, 0);
});

test("Cooper's middleware in Express throws an error that names the right import", () => {
  assert.throws(
    () => forCooper({ window: LONG, max: 1, store })({}, {}, () => {}),
    /cooper-rate-limit\/node/,
  );
});
