import assert from "node:assert/strict";
import { readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { after, beforeEach, describe, test } from "node:test";
import { codesIn, LONG_MS, roomInWindow, sleep, together } from "../support/kit.mjs";
import { cli, exec, project, root, runtimes, writeFiles } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { app, IMPORTS, installSdk, startWorker } from "../support/worker.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const from = (...ips) => ips.map((ip) => ({ ip }));
const limit = (max, rest = "") => `rateLimit({ window: "300d", max: ${max}, ${rest} })`;
const globally = (middleware) => `// middleware(\ncooper.use(${middleware});`;
const one = (middleware, handler) => ({ a: `export const x = route("/x", [${middleware}], ${handler});` });
const keys = async () => (await redis.counters()).map((key) => key.replace(/:\d+$/, "")).sort();

for (const runtime of Object.keys(runtimes)) {
  describe(`under ${runtime}`, () => {
    const worker = (t, services) => startWorker(t, app(services), { runtime, url: redis.url });

    test("the sixth login gets the host's own error, with the true wait", async (t) => {
      const { call, statuses, stop } = worker(t, one('rateLimit({ window: "1m", max: 5 })'));
      await roomInWindow(60_000, 5000);
      const first = await call("a.x", { input: { _rateLimit: "forged" } });
      const end = Math.ceil(Date.now() / 60_000) * 60;
      assert.deepEqual(
        { ...first.result, reset: Math.round(first.result.reset / 60) * 60 },
        { limit: 5, remaining: 4, reset: end },
      );
      assert.deepEqual(await statuses("a.x", 4), [200, 200, 200, 200]);
      const { error } = await call("a.x");
      const { retryAfter } = error;
      const message = `Rate limit exceeded. Try again in ${retryAfter}s.`;
      assert.deepEqual(error, { code: "RATE_LIMITED", message, statusCode: 429, retryAfter });
      assert(Number.isInteger(retryAfter) && Math.abs(Date.now() / 1000 + retryAfter - end) < 2);
      assert.deepEqual(await keys(), ["cooper:rl:203.0.113.7:@POST/x.0~1m"]);
      assert.deepEqual(await stop().then(({ code, stderr }) => [code, stderr]), [0, ""]);
    });

    test("waiting exactly Retry-After passes", async (t) => {
      const { call } = worker(t, one('rateLimit({ window: "1s", max: 1, algorithm: "sliding-log" })'));
      const { statusCode, retryAfter } = await until(async () => (await call("a.x")).error);
      assert.equal(statusCode, 429);
      await sleep(retryAfter * 1000 + 2);
      assert.equal((await call("a.x")).status, 200);
    });

    test("global and route limiters count apart, and alike in processes that load in another order", async (t) => {
      const folder = app({
        limits: globally(limit(9)),
        a: `export const x = route("/a", [${limit(3)}, ${limit(2)}]);`,
        b: `const shared = ${limit(2)}; export const x = route("/b", [shared]), y = route("/b/:id", [shared]);`,
      });
      const [first, second] = [0, 1].map(() => startWorker(t, folder, { runtime, url: redis.url }));
      assert.deepEqual([await first.statuses("a.x", 1), await second.statuses("b.x", 1)], [[200], [200]]);
      assert.deepEqual(
        [await second.statuses("a.x", 2), await first.statuses("b.x", 2)],
        [
          [200, 429],
          [200, 429],
        ],
      );
      assert.deepEqual(await first.statuses("b.y", 2), [200, 200]);
      const scopes = ["POST/a.0", "POST/a.1", "POST/b.0", "POST/b/%3Aid.0", "app.9.d3639f2a"];
      assert.deepEqual(
        await keys(),
        scopes.map((scope) => `cooper:rl:203.0.113.7:@${scope}~300d`),
      );
      assert.equal(await redis.total("*@app*"), 8);
    });

    test("copies that hot reloads leave count a request once", async (t) => {
      const limits = globally(
        `${limit(3)}, ${limit(50, 'name: "named"')}, (globalThis.kept ??= ${limit(60)})`,
      );
      const { statuses, reload } = worker(t, { limits, ...one("") });
      assert.deepEqual(await statuses("a.x", 1), [200]);
      await reload();
      await reload();
      assert.deepEqual(await statuses("a.x", 3), [200, 200, 429]);
      assert.equal(await redis.total(), 9);
    });

    test("a route's limiter stays its own when a reload makes its file run twice", async (t) => {
      const a = `export const x = route("/x", [${limit(1)}]), y = route("/y", [${limit(1)}]), z = route("/z", []);`;
      const { statuses, reload, stop } = worker(t, {
        a,
        b: 'import "./a.js"; export const x = route("/b", []);',
      });
      await reload();
      const seen = [
        await statuses("a.z", 1),
        await statuses("b.x", 1),
        await statuses("a.x", 2),
        await statuses("a.y", 1),
      ];
      assert.deepEqual([seen, (await stop()).stderr], [[[200], [200], [200, 429], [200]], ""]);
    });

    test("the page's key functions work, and no key reaches an address's budget", async (t) => {
      const { statuses } = worker(t, one(limit(1, 'key: (req) => req.headers["authorization"] ?? req.ip')));
      const as = (authorization, ip) => ({ headers: { authorization, "x-forwarded-for": ip } });
      const requests = [
        as("203.0.113.7", "198.51.100.9"),
        ...from("1.1.1.1, 203.0.113.7", "2.2.2.2, 203.0.113.7:80"),
      ];
      requests.push(as("Bearer secret", "10.0.0.1"), as("Bearer secret", "10.0.0.2"));
      assert.deepEqual(await statuses("a.x", requests), [200, 200, 429, 200, 429]);
      assert.deepEqual(
        (await keys()).map((key) => key.split(":")[2].replace(/#\w{32}/, "#")),
        ["#", "#", "203.0.113.7"],
      );
    });

    test("it counts in memory with no URL, and says so once", async (t) => {
      const { statuses, stop } = startWorker(t, app(one(`${limit(9)}, ${limit(1)}`)), { runtime });
      assert.deepEqual(await statuses("a.x", 2), [200, 429]);
      assert.deepEqual(codesIn((await stop()).stderr), ["MEMORY_STORE"]);
    });

    test("it finds the bridge's error and the app's registry when they are two SDKs behind a link", async (t) => {
      const folder = installSdk(
        app({ a: `export const x = route("/x", [${limit(1)}]), y = route("/y", [${limit(1)}]);` }),
        ".store/sdk",
      );
      symlinkSync(join(folder, "node_modules/.store/sdk"), join(folder, "node_modules/linked"), "junction");
      const { statuses, stop } = startWorker(t, folder, { runtime, url: redis.url, sdk: "linked" });
      assert.deepEqual([await statuses("a.x", 2), await statuses("a.y", 1)], [[200, 429], [200]]);
      assert.equal((await stop()).stderr, "");
    });
  });
}

const worker = (t, services) => startWorker(t, app(services), { url: redis.url });

test("four processes sending 6,000 requests at once against max: 1000 admit exactly 1,000", async (t) => {
  const folder = app(one(limit(1000, 'store: redisStore({ timeout: "20s" })')));
  const workers = ["node", "bun", "deno", "node"].map((runtime) =>
    startWorker(t, folder, { runtime, url: redis.url }),
  );
  await together(4, (n) => workers[n].call("a.x", { ip: "10.0.0.1" }));
  const replies = await together(6000, (n) => workers[n % 4].call("a.x"));
  const count = (status) => replies.filter((reply) => reply.status === status).length;
  assert.deepEqual([count(200), count(429), await redis.total("*203.0.113.7*")], [1000, 5000, 1000]);
});

test("each form of an address is one client", async (t) => {
  const { statuses } = worker(t, one(limit(1)));
  for (const same of [
    [
      "198.51.100.1, 203.0.113.7",
      "198.51.100.2,203.0.113.7",
      "203.0.113.7:5678",
      "::ffff:203.0.113.7",
      "[::ffff:cb00:7107]:1",
    ],
    ["2001:db8:0:1::1", "2001:db8:0:2::9", "[2001:DB8::5]:443", "2001:db8::1%eth0"],
    ["2001:db8:0:100::1", "2001:db8:0:1ff::"],
    ["junk1", "junk2", "", "203.0.113.9, ", "unknown"],
  ]) {
    assert.deepEqual(
      await statuses("a.x", from(...same)),
      same.map((_, n) => (n === 0 ? 200 : 429)),
      same[0],
    );
  }
});

test("trustProxy counts hops from the right, or passes over trusted ranges", async (t) => {
  const seen = (options) =>
    `route("/${options.length}", [${limit(9, `${options}, key: (req, ip) => (globalThis.ips = [req.ip, ip])[0]`)}], () => ips)`;
  const { call } = worker(t, {
    a: `export const two = ${seen("trustProxy: 2")}, ranges = ${seen('trustProxy: ["10.0.0.0/8", "loopback"]')}, wide = ${seen("ipv6Subnet: 64")};`,
  });
  for (const [target, ip, client] of [
    ["a.two", "9.9.9.9, 203.0.113.7:1, 10.0.0.1", "203.0.113.7"],
    ["a.two", "203.0.113.7", "203.0.113.7"],
    ["a.ranges", "10.9.9.9, 203.0.113.7, 10.0.0.1, ::1", "203.0.113.7"],
    ["a.ranges", "9.9.9.9, junk, 10.0.0.1", "unknown"],
    ["a.wide", "2001:db8:0:1:2:3:4:5", "2001:db8:0:1::"],
  ]) {
    assert.deepEqual((await call(target, { ip })).result, [client, client]);
  }
});

test("without X-Forwarded-For all clients share a budget, with one warning", async (t) => {
  const { statuses, stop } = worker(t, one(limit(2)));
  assert.deepEqual(await statuses("a.x", from(null, null, null)), [200, 200, 429]);
  assert.deepEqual(codesIn((await stop()).stderr), ["NO_ADDRESS"]);
});

test("an empty key falls back on the address, a number is a key, and anything else fails the request", async (t) => {
  const key = 'key: async (req) => { if (req.boom) throw new Error("boom"); return req.email; }';
  const { statuses, call, stop } = worker(t, one(limit(2, key)));
  const emails = (...list) => list.map((email) => ({ input: { email } }));
  assert.deepEqual(
    await statuses("a.x", emails(undefined, null, "", 7, "7", 7)),
    [200, 200, 429, 200, 200, 429],
  );
  assert.deepEqual(
    await statuses("a.x", [...emails(["a@b"], {}, true), { input: { boom: 1 } }]),
    [500, 500, 500, 500],
  );
  assert.match((await call("a.x", emails(["a@b"])[0])).error.message, /key returned a list/);
  assert.deepEqual(
    await statuses("a.x", [...emails("x".repeat(65_537)), { ip: "1".repeat(65_537) }]),
    [400, 400],
  );
  assert.deepEqual(codesIn((await stop()).stderr), ["EMPTY_KEY"]);
});

test("a wrapped limiter is app-wide, with one warning", async (t) => {
  const wrapped = `const inner = ${limit(1)}, outer = (req, next) => inner(req, next);`;
  const { statuses, stop } = worker(t, {
    a: `${wrapped} export const x = route("/x", [outer]), y = route("/y", [outer]);`,
  });
  assert.deepEqual([await statuses("a.x", 1), await statuses("a.y", 1)], [[200], [429]]);
  assert.deepEqual(codesIn((await stop()).stderr), ["WRAPPED"]);
});

test("app-wide limiters that differ only in a function or in what they count are apart", async (t) => {
  const limits = globally([
    limit(5),
    limit(5, 'count: "successes"'),
    limit(5, "skip: () => false"),
    limit(5, "shadow: true"),
  ]);
  await worker(t, { limits, ...one("") }).call("a.x");
  assert.deepEqual([(await keys()).length, await redis.total()], [4, 4]);
});

test("WebSocket messages pass an app-wide limiter, and nothing else can pose as one", async (t) => {
  const ws = 'export const x = api({ path: "/ws", stream: "websocket" }, () => 1);';
  const { statuses, stop } = worker(t, { limits: globally(limit(1)), ws, ...one("") });
  const messages = Array(3).fill({ headers: {}, input: { type: "message", data: 1 } });
  assert.deepEqual(
    [await statuses("ws.x", messages), await statuses("a.x", messages)],
    [
      [200, 200, 200],
      [200, 429, 429],
    ],
  );
  assert.deepEqual(codesIn((await stop()).stderr), ["WEBSOCKET", "NO_ADDRESS"]);
});

test("a WebSocket's messages are shown and banned as having no address, and never as 127.0.0.1", async (t) => {
  const ws = `
    const store = redisStore({ timeout: "10s" });
    const skip = (req) => void (globalThis.ip = req.ip);
    export const x = api({ path: "/ws", stream: "websocket", middleware: [${limit(9, 'name: "ws", skip, store')}] }, () => ip);
    export const ban = route("/ban", [], (client) => store.rules.add({ type: "ban", client }));
    export const close = route("/close", [], () => store.close());`;
  const { call, stop } = worker(t, { ws });
  const message = { headers: {}, input: { type: "message", data: 1 } };
  await call("ws.ban", { input: { ip: "127.0.0.0/8" } });
  assert.equal((await call("ws.x", message)).result, "unknown");
  await call("ws.ban", { input: { id: "unknown" } });
  assert.equal((await call("ws.x", message)).status, 429);
  await call("ws.close");
  await stop();
  assert.deepEqual(await keys(), ["cooper:rl:unknown:ws~300d"]);
  for (const command of ["top", "activity"]) {
    const { stdout } = await cli([command], { env: { COOPER_VALKEY_URL: redis.url } });
    assert.match(stdout, /unknown/);
    assert.doesNotMatch(stdout, /127\.0\.0\.1(?!:)/);
  }
});

test("a bad option in a file whose errors Cooper swallows reaches stderr", async (t) => {
  const { statuses, stop } = worker(t, {
    limits: globally('rateLimit({ window: "1M", max: 1 })'),
    ...one(""),
  });
  assert.deepEqual(await statuses("a.x", 1), [200]);
  assert.match((await stop()).stderr, /window is "1M".*ERR_RATE_LIMIT_INVALID_OPTION/);
});

test('count: "failures" charges first, so parallel guesses cannot outrun it, and refunds a success', async (t) => {
  const login = `async ({ ok }) => { await new Promise((r) => setTimeout(r, 20)); if (!ok) throw new CooperError("UNAUTHORIZED", "no"); }`;
  const { call, statuses } = worker(t, one(limit(3, 'count: "failures"'), login));
  assert.deepEqual(await statuses("a.x", Array(5).fill({ input: { ok: true } })), [200, 200, 200, 200, 200]);
  const guesses = await together(20, () => call("a.x"));
  assert.equal(guesses.filter((reply) => reply.status === 401).length, 3);
});

test("count as a function sees the handler's result", async (t) => {
  const { statuses } = worker(t, one(limit(1, "count: (req, { result }) => !result.ok"), "(input) => input"));
  assert.deepEqual(
    await statuses(
      "a.x",
      [true, true, false, true].map((ok) => ({ input: { ok } })),
    ),
    [200, 200, 200, 429],
  );
});

test("a hook gets what refused the request", async (t) => {
  const { call } = worker(t, one(limit(0, "handler: (_, { refusedBy }) => refusedBy")));
  assert.deepEqual((await call("a.x")).result, { cause: "tier", tier: "300d" });
});

test("skip sees the derived address, and a skipped request keeps no forged _rateLimit", async (t) => {
  const { call } = worker(t, one(limit(0, 'skip: (req) => req.ip === "10.0.0.1"')));
  assert.deepEqual(await call("a.x", { ip: "6.6.6.6, 10.0.0.1", input: { _rateLimit: 1 } }), {
    status: 200,
    result: null,
    error: undefined,
  });
  assert.equal((await call("a.x", { ip: "10.0.0.1, 6.6.6.6" })).status, 429);
});

test("the error's retryAfter fits a JavaScript timer, and its message has the true wait", async (t) => {
  const { retryAfter, message } = (await worker(t, one(limit(0))).call("a.x")).error;
  assert.deepEqual(
    [retryAfter, message],
    [2_147_483, `Rate limit exceeded. Try again in ${LONG_MS / 1000}s.`],
  );
});

test("a limiter with the middleware's name resets it, and stacked limiters of one name each charge their own cost", async (t) => {
  const { statuses } = worker(t, {
    a: `export const x = route("/x", [${limit(6, 'name: "login"')}, ${limit(6, 'name: "login", cost: 2')}]);
        export const reset = route("/reset", [], (_, req) => createLimiter({ name: "login", window: "300d", max: 1 }).reset({ ip: req.ip }));`,
  });
  assert.deepEqual(
    [await statuses("a.x", 3), await statuses("a.reset", 1), await statuses("a.x", 1)],
    [[200, 200, 429], [200], [200]],
  );
});

test("outside a worker, as under cooper test, it throws the SDK's error and counts a reused request each time", async () => {
  const source = `${IMPORTS}
    const [limiter] = route("/x", [${limit(2)}]).middleware;
    const req = { headers: {}, ip: "1.2.3.4", method: "POST", path: "/x" };
    for (let n = 0; n < 3; n++) console.log(await limiter(req, () => "ok").catch((error) => error instanceof CooperError));`;
  const cwd = installSdk(project({ "main.js": source }));
  for (const command of Object.values(runtimes))
    assert.equal((await exec([...command, "main.js"], { cwd })).stdout, "ok\nok\ntrue\n");
});

test("a key is not taken for an address because X-Forwarded-For repeats it", async (t) => {
  const { statuses } = worker(t, one(limit(1, "key: (req) => req.email")));
  assert.deepEqual(
    await statuses(
      "a.x",
      ["1.1.1.1", "v@x.y"].map((ip) => ({ ip, input: { email: "v@x.y" } })),
    ),
    [200, 429],
  );
});

test("the Cooper login recipe counts an account's failures, whatever else the body holds", async (t) => {
  const page = readFileSync(join(root, "docs/guides/login.md"), "utf8");
  const [, limits, recipe] = /```js\n(.*?)```.*## Under Cooper\n.*?```js\n(.*?)```/s.exec(page);
  const files = {
    "services/recipe.js": recipe,
    "services/login-limits.js": limits,
    "services/devices.js": "export const isKnownDevice = () => false;",
  };
  const a =
    'import { protectLogin } from "./recipe.js"; export const x = route("/x", protectLogin, (input) => input);';
  const { statuses } = startWorker(t, writeFiles(app({ a }), files), { url: redis.url });
  const tries = (count, ok, email) =>
    Array.from({ length: count }, (_, n) => ({ input: { ok, email, body: { email: n } } }));
  const seen = await statuses("a.x", [
    ...tries(6, true, "a"),
    ...tries(6, false, " A"),
    ...tries(1, true, "b"),
  ]);
  assert.deepEqual(seen, [...Array(11).fill(200), 429, 200]);
});
