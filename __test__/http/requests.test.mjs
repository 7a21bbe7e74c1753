// Set-ups that limit nobody, or everybody as one, and requests that end in odd ways.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { test } from "node:test";
import { rateLimit as forCooper, memoryStore, redisStore } from "cooper-rate-limit";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import {
  ALGORITHMS,
  codesIn,
  freshName,
  gate,
  inTurn,
  LONG,
  limiterOn,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { freePort, startCluster, startRedis } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const FRAMEWORKS = new URL("../support/frameworks.mjs", import.meta.url);

/** A warning comes once in a process, so each set-up has its own. */
async function warnings(title, options, headers, trusting) {
  const { stderr } = await script(`
    import { frameworks, startSite } from "${FRAMEWORKS}";
    const t = { after() {}, mock: { method() {} } };
    const { get } = await startSite(t, frameworks["${title}"], memoryStore(), ${options}, ${JSON.stringify(trusting)});
    for (let n = 0; n < 3; n++) await get("/200", ${JSON.stringify(headers)});
    process.exit();`);
  assert.doesNotMatch(stderr, /SECRET/);
  return stderr;
}

test("each set-up that hides the client warns once, with its remedy, and a sound one does not", {
  concurrency: 2,
}, async (t) => {
  const chain = { "x-forwarded-for": "SECRET, 1.1.1.1" };
  const cases = [
    ...["Express 4", "Express 5", "Fastify", "Koa"].map((title) => [
      [title, "{}", {}, "all"],
      "TRUSTS_ALL",
      /number of proxies/,
    ]),
    [["Fastify", "{}", chain, true]],
    [["Express 5", "{ trustProxy: 1 }", chain, "all"]],
    [
      ["Hono", "{}", { "cf-connecting-ip": "SECRET" }],
      "IGNORED_HEADER",
      /ipHeader: "cf-connecting-ip".*only if your proxy overwrites/,
    ],
    [
      ["node:http", "{ trustProxy: 1 }", { forwarded: "for=SECRET" }],
      "IGNORED_HEADER",
      /ipHeader: "forwarded"/,
    ],
    [["node:http", "{ trustProxy: 0 }", { "x-real-ip": "SECRET" }]],
    [["fetch", "{ trustProxy: 1 }", { "x-forwarded-for": "SECRET" }], "BAD_ADDRESS", /trustProxy/],
    [["Koa", '{ trustProxy: "10.0.0.0/8" }', chain], "UNTRUSTED_PROXY", /trustProxy/],
    [["node:http", '{ skip: ["loopback"] }', chain], "UNTRUSTED_PROXY", /trustProxy/],
    [["node:http", '{ key: (_, ip) => ip + "/login" }', chain], "UNTRUSTED_PROXY", /trustProxy/],
  ];
  const check = ([setUp, code, remedy = /^$/]) =>
    t.test(JSON.stringify(setUp), async () => {
      const stderr = await warnings(...setUp);
      assert.deepEqual(codesIn(stderr), code ? [code] : []);
      assert.match(stderr, remedy);
    });
  await Promise.all(cases.map(check));
});

test("each app is asked once whether it trusts every proxy, even if two share a limiter", async () => {
  const { result, stderr } = await script(`
    import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
    import fastify from "${import.meta.resolve("fastify")}";
    const limit = forFastify({ window: "1m", max: 9, store: memoryStore() });
    const asked = [0, 0];
    for (const [place, hops] of [1, Infinity].entries()) {
      const trustProxy = (_, hop) => (hop === 0 && asked[place]++, hop < hops);
      const app = fastify({ trustProxy }).addHook("onRequest", limit).get("/", async () => "ok");
      for (let n = 0; n < 3; n++) await app.inject("/");
    }
    console.log(JSON.stringify(asked));`);
  assert.deepEqual([result, codesIn(stderr)], [[1, 1], ["TRUSTS_ALL"]]);
});

test("rateLimit() inside a handler warns within three requests", async () => {
  const { stderr } = await script(`
    import { rateLimit as forNode } from "cooper-rate-limit/node";
    const [store, req, res] = [memoryStore(), { socket: { remoteAddress: "1.1.1.1" }, headers: {} }, { getHeader() {}, setHeader() {} }];
    for (let n = 0; n < 3; n++) await forNode({ window: "1m", max: 1, store })(req, res, () => {});`);
  assert.deepEqual(codesIn(stderr), ["MANY_LIMITERS"]);
});

test("/fetch finds the address under Bun.serve and Deno.serve, and says so where there is none", async (t) => {
  const source = `
    import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
    let seen;
    const limit = forFetch({ name: "a", window: "300d", max: 1, store: memoryStore(), key: (_, ip) => (seen = ip) });
    const route = limit((request) => Response.redirect("http://127.0.0.1/" + request.rateLimit.remaining, 302));
    const where = { hostname: "127.0.0.1", port: 0 };
    const port = globalThis.Bun ? Bun.serve({ ...where, fetch: route }).port : globalThis.Deno && Deno.serve({ ...where, onListen() {} }, route).addr.port;
    const get = () => (port ? fetch("http://127.0.0.1:" + port, { redirect: "manual" }) : route(new Request("http://app/"), { params: {} }));
    const [first, second] = [await get(), await get()];
    console.log(JSON.stringify([first.status, first.headers.get("location").at(-1), first.headers.has("ratelimit"), second.status, seen]));
    process.exit();`;
  for (const [runtime, ip, codes] of [
    ["bun", "127.0.0.1", []],
    ["deno", "127.0.0.1", []],
    ["node", "unknown", ["NO_ADDRESS"]],
  ]) {
    const { result, stderr } = await script(source, { runtime });
    assert.deepEqual([result, codesIn(stderr)], [[302, "0", true, 429, ip], codes]);
  }
  stderrOf(t);
  const options = { window: "1m", max: 1, store: memoryStore() };
  assert.throws(() => forFetch(options), { option: "name" });
  const ranges = { ...options, name: "b", ipHeader: "x-real-ip", trustProxy: "loopback" };
  await assert.rejects(
    forFetch(ranges)(assert.fail)(new Request("http://app/", { headers: { "x-real-ip": "1.1.1.1" } })),
    /shows no socket/,
  );
  assert.throws(() => forCooper(ranges), /shows no socket/);
  assert.throws(() => forCooper({ ...options, message: {} }), /message is text/);
});

test("under Cooper: message, handler, ipHeader and skip", async (t) => {
  const routes = {
    text: 'message: (req) => "No, " + req.name + "."',
    broken: "message: () => ({})",
    answers: "handler: (_, { limit }) => ({ limit })",
    throws: 'handler() { throw new CooperError("INVALID_ARGUMENT", "ours"); }',
    silent: "handler() {}",
    office: 'ipHeader: "x-real-ip", skip: ["10.0.0.0/8"]',
    plain: "",
  };
  const line = ([name, options]) =>
    `export const ${name} = route("/${name}", [rateLimit({ window: "1m", max: 0, ${options} })], () => "ran");`;
  const { call, statuses, stop } = startWorker(t, app({ a: Object.entries(routes).map(line).join("\n") }));
  assert.equal(
    (await call("a.text", { input: { name: "Ann" } })).error.message,
    "No, Ann. Try again in 60s.",
  );
  assert.deepEqual((await call("a.answers")).result, { limit: 0 });
  assert.deepEqual(
    await inTurn(3, async (n) => (await call(`a.${["broken", "throws", "silent"][n]}`)).status),
    [429, 400, 429],
  );
  const from = (ip) => ({ headers: { "x-real-ip": ip } });
  assert.deepEqual(await statuses("a.office", [from("10.0.0.1"), from("1.1.1.1")]), [200, 429]);
  await call("a.plain", from("1.1.1.1"));
  assert.deepEqual(codesIn((await stop()).stderr), ["MEMORY_STORE", "HOOK_FAILED", "IGNORED_HEADER"]);
});

async function listening(t, listener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

test("a response whose head was sent before the refusal still ends", async (t) => {
  const limit = forNode({ window: "1m", max: 0, store: memoryStore() });
  const url = await listening(t, (req, res) => {
    res.write("begun");
    limit(req, res, () => res.end("handled"));
  });
  assert.equal(await (await fetch(url)).text(), "begun");
});

test("a client that leaves after the head is judged by that status", async (t) => {
  for (const [status, remaining] of [
    [302, 5],
    [401, 4],
  ]) {
    const [policy, closed] = [{ name: freshName(), window: LONG, max: 5, store: memoryStore() }, gate()];
    const limit = forNode({ ...policy, count: "failures" });
    const url = await listening(t, (req, res) =>
      limit(req, res, () => res.on("close", closed.open).writeHead(status).write("begun")),
    );
    const client = request(url).end();
    await once(client, "response");
    client.destroy();
    await closed.wait();
    assert.equal((await limiterOn(policy.store, policy).peek({ ip: "127.0.0.1" })).remaining, remaining);
  }
});

test("what is no address cannot be blocked or reset, and is counted as unknown with one warning", async (t) => {
  const [stderr, limiter] = [stderrOf(t), limiterOn(memoryStore(), { lockout: "1h" })];
  for (const ip of ["10.0.0.0/8", "", "example.com"]) {
    await assert.rejects(limiter.block({ ip }, "1h"), { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT" });
    await assert.rejects(limiter.reset({ ip }), /not one address/);
    await limiter.consume({ ip });
  }
  assert.deepEqual(
    [(await limiter.peek({ ip: "unknown" })).remaining, codesIn(stderr)],
    [2, ["BAD_ADDRESS"]],
  );
});

test("a memory store follows its clock, forwards and back, and names a clock that gives no time", async () => {
  let now = 0;
  const store = memoryStore({ clock: () => now });
  for (const algorithm of ALGORITHMS) {
    const limiter = limiterOn(store, { window: "1m", max: 1, algorithm });
    now = 600_000;
    const { retryAfterMs } = (await together(2, () => limiter.consume("a")))[1];
    now += retryAfterMs - 1;
    assert.equal((await limiter.consume("a")).retryAfterMs, 1);
    now += 1;
    assert.equal((await limiter.consume("a")).allowed, true);
    now = 0;
    assert.equal((await limiter.consume("a")).allowed, false);
  }
  now = "soon";
  await assert.rejects(limiterOn(store).consume("a"), { code: "ERR_RATE_LIMIT_BAD_RESULT" });
});

test("clear() forgets counters, locks, cached refusals and receipts, and nothing of another prefix", async (t) => {
  const [redis, cluster] = await Promise.all([startRedis({ password: "secret" }), startCluster()]);
  t.after(() => Promise.all([redis.stop(), cluster.stop()]));
  const others = ["cooper:rl:shop:1.1.1.1:a~1m:1", "cooper:rl:note"];
  await redis.admin.mset(...others.flatMap((key) => [key, 1]));
  for (const store of [
    memoryStore(),
    storeFor(t, { url: redis.url, password: () => "secret" }),
    storeFor(t, { cluster: cluster.urls }),
  ]) {
    const limiter = limiterOn(store, { max: 1, lockout: "1h" });
    const [earlier] = await together(60, (n) => limiter.consume(n % 30));
    await store.clear();
    assert((await together(30, (n) => limiter.consume(n))).every((decision) => decision.allowed));
    assert.equal(await limiter.refund(earlier), false);
    await store.clear();
  }
  assert.deepEqual([(await redis.admin.keys("*")).sort(), await cluster.total()], [others.sort(), 0]);
});

test("clear() says why it could not", async (t) => {
  stderrOf(t);
  const url = `127.0.0.1:${await freePort()}`;
  await assert.rejects(storeFor(t, url).clear(), {
    code: "ERR_RATE_LIMIT_NOT_CLEARED",
    message: /cannot be reached/,
  });
  await assert.rejects(storeFor(t, { url, sharded: true }).clear(), /needs SCAN/);
  const closed = redisStore(url);
  await closed.close();
  await assert.rejects(closed.clear(), { code: "ERR_RATE_LIMIT_CLOSED" });
});
