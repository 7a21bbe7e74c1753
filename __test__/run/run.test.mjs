// `cooper-rate-limit run`, from the packed package, before a stand-in for Cooper and with a real Redis.
import assert from "node:assert/strict";
import { cpSync, existsSync, readFileSync, rmSync, utimesSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { after, beforeEach, describe, test } from "node:test";
import { readRecord } from "../../dist/run/record.js";
import { listen, send } from "../support/front.mjs";
import { roomInWindow } from "../support/kit.mjs";
import { cli, root, runtimes, writeFiles } from "../support/programs.mjs";
import { cooperApp, serve, startRun } from "../support/run.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const env = { STAND_IN_VALKEY_URL: redis.url };
const OTHER = { from: "127.0.0.2" };
const times = (count, status) => Array(count).fill(status);
const API = 'import { api } from "cooper-stack/api";\n';
const BUILT_IN = 'import { rateLimit } from "cooper-stack/rateLimit";\n';
const COOPER = 'import { cooper } from "cooper-stack/middleware";\n';
const route = (name, middleware = "", handler = "async (_, req) => req._rateLimit ?? null") =>
  `export const ${name} = api({ method: "GET", path: "/${name}", middleware: [${middleware}] }, ${handler});\n`;
const limit = (max, rest = "") => `rateLimit({ window: "300d", max: ${max}, ${rest} })`;
const PLAIN = { "services/a.js": API + route("a") };

/** The examples of Cooper's page on rate limiting. */
const PAGE = {
  auth: `${API}${BUILT_IN}
const authenticate = async (email) => ({ email });

export const login = api(
  {
    method: "POST",
    path: "/auth/login",
    middleware: [rateLimit({ window: "1m", max: 5 })],
  },
  async (input) => {
    return await authenticate(input.email, input.password);
  }
);`,
  limits: `${COOPER}${BUILT_IN}\ncooper.use(rateLimit({ window: "1m", max: 100 }));`,
  keys: `import { api, rateLimit } from "cooper-stack";
const perKey = rateLimit({
  window: "1m",
  max: 100,
  key: (req) => req.headers["x-api-key"] ?? "anonymous",
});
const perUser = rateLimit({
  window: "1h",
  max: 1000,
  key: (req) => req.headers["authorization"] ?? req.ip,
});
${route("byKey", "perKey")}${route("byUser", "perUser")}${route("open")}`,
  // The page's handler calls its own route as a function, which fails under any limiter.
  posts: `${API}${BUILT_IN}
export const createPost = api(
  {
    method: "POST",
    path: "/posts",
    middleware: [
      rateLimit({ window: "1s", max: 2 }),    // burst protection
      rateLimit({ window: "1h", max: 100 }),   // hourly cap
    ],
  },
  async (input) => input
);`,
};

for (const runtime of Object.keys(runtimes)) {
  describe(`under ${runtime}`, () => {
    // Node 20 cannot load TypeScript by itself.
    const extension = runtime === "node" ? "js" : "ts";
    const services = (files) =>
      Object.fromEntries(
        Object.entries(files).map(([name, text]) => [`services/${name}.${extension}`, text]),
      );

    test("the code on Cooper's page works as it is printed, and SIGINT leaves nothing behind", async (t) => {
      const folder = cooperApp(services(PAGE), runtime);
      const run = await serve(t, folder, { env });
      const { call, statuses } = run;
      await roomInWindow(60_000, 4000);
      assert.deepEqual(await statuses("POST /auth/login", 5), times(5, 200));
      const forged = { "x-forwarded-for": "203.0.113.9", "x-cooper-rate-limit-front": "mine" };
      const { status, headers, json } = await call("POST /auth/login", { headers: forged });
      const retryAfter = Number(headers["retry-after"]);
      const message = `Rate limit exceeded. Try again in ${retryAfter}s.`;
      assert.deepEqual([status, json], [429, { error: { code: "RATE_LIMITED", message, retryAfter } }]);
      assert.deepEqual(await statuses("POST /auth/login", 6, OTHER), [...times(5, 200), 429]);

      const left = async (path, options) => (await call(`GET ${path}`, options)).json.remaining;
      const [key, user] = [{ "x-api-key": "k" }, { authorization: "u" }];
      assert.deepEqual(
        [
          await left("/byKey", { headers: key }),
          await left("/byKey", { headers: key, ...OTHER }),
          await left("/byKey"),
        ],
        [99, 98, 99],
      );
      assert.deepEqual(
        [
          await left("/byUser", { headers: user }),
          await left("/byUser", { headers: user, ...OTHER }),
          await left("/byUser"),
        ],
        [999, 998, 999],
      );
      assert.deepEqual(await statuses("GET /open", 101, { from: "127.0.0.3" }), [...times(100, 200), 429]);
      assert.equal(await redis.total("*127.0.0.2:@app*"), 8);
      // Five requests cannot fit in two windows.
      const burst = await Promise.all(times(5, "POST /posts").map((posts) => call(posts)));
      assert.deepEqual([...new Set(burst.map(({ status }) => status))].sort(), [200, 429]);

      const direct = await call("GET /open", { to: run.cooperPort, headers: forged });
      assert.deepEqual(
        [direct.status, direct.json.error.message],
        [403, `This port is private. The app is at ${run.url}.`],
      );
      const stores = [
        { url: [redis.url], prefix: "cooper:rl", sharded: false, tls: false, needsPassword: false },
      ];
      assert.deepEqual(readRecord(join(folder, "services")), {
        pid: run.child.pid,
        url: run.url,
        ready: true,
        stores,
        running: true,
      });
      assert.match(run.stderr, /The app is at .*\n$/);
      assert.equal(run.messages().length, 1);

      run.child.kill("SIGINT");
      assert.equal((await run.ended).code, 0);
      assert.match(run.stderr, /cooper: stopped\n.*Stopped\.\n$/);
      assert.equal(readRecord(folder), undefined);
      await run.nothingLeft();
    });

    test("a reload replaces global middleware, in its order, and one that throws leaves the old", async (t) => {
      const ours = 'import { rateLimit } from "cooper-rate-limit";\n';
      const limits = (max) => `${COOPER}${ours}cooper.use(${limit(max)});`;
      const mark = (name) => `(req, next) => next({ ...req, marks: [...(req.marks ?? []), "${name}"] })`;
      const files = {
        // An app as the docs had it before `run`.
        preload: `// middleware(\n${["z", "limits", "b"].map((name) => `import "./${name}.${extension}";`).join("")}`,
        limits: limits(2),
        z: `${COOPER}cooper.use(${mark("z")});`,
        b: `${COOPER}cooper.use(${mark("b")});`,
        routes: `${API}${COOPER}cooper.use(${mark("routes")});\n${route("a", "", "async (_, req) => ({ ...req._rateLimit, marks: req.marks })")}`,
      };
      const folder = cooperApp(services(files), runtime);
      const run = await serve(t, folder, { env });
      let clients = 1;
      const fresh = async () => (await run.call("GET /a", { from: `127.0.1.${++clients}` })).json;
      const edit = (changes) => writeFiles(folder, services(changes));
      assert.deepEqual(await run.statuses("GET /a", 3), [200, 200, 429]);
      assert.deepEqual((await fresh()).marks, ["z", "b", "routes"]);

      edit({ limits: limits(4) });
      await until(async () => (await fresh()).limit === 4);
      assert.deepEqual(await run.statuses("GET /a", 5, OTHER), [...times(4, 200), 429]);
      assert.deepEqual((await fresh()).marks, ["z", "b", "routes"]);

      edit({ limits: `${limits(9)}\nthrow new Error("a slip");` });
      await run.sees(
        /stays as it was\. services\/limits\.\w+ could not be loaded: a slip\. \[WARN_RATE_LIMIT_RELOAD_FAILED/,
      );
      assert.deepEqual(await run.statuses("GET /a", 5, { from: "127.0.0.3" }), [...times(4, 200), 429]);
      assert.deepEqual((await fresh()).marks, ["z", "b", "routes"]);

      edit({ limits: "export {};", z: `${COOPER}if (process.env.UNSET) cooper.use(${mark("z")});` });
      await until(async () => (await fresh()).limit === undefined);
      assert.deepEqual((await run.call("GET /a")).json, { marks: ["b", "routes"] });
    });

    test("a global limiter that throws stops run, which shows why", async (t) => {
      const files = services({
        limits: `${COOPER}${BUILT_IN}cooper.use(rateLimit({ window: "1m", max: most }));`,
      });
      const run = await startRun(t, cooperApp(files, runtime), { env }).ended;
      assert.deepEqual(
        [run.code, run.messages()],
        [1, [`services/limits.${extension} could not be loaded: most is not defined.`]],
      );
      await run.nothingLeft();
    });
  });
}

test("the example app is limited, and in its folder doctor and top need no flag", async (t) => {
  const cwd = cooperApp({}, "bun");
  cpSync(join(root, "examples/cooper"), cwd, { recursive: true });
  const { statuses } = await serve(t, cwd, { env });
  await roomInWindow(60_000, 4000);
  assert.deepEqual(await statuses("POST /auth/login", 6), [...times(5, 401), 429]);
  assert.deepEqual([await statuses("POST /posts", 1), await statuses("GET /posts", 1)], [[200], [200]]);
  assert.match((await cli(["top"], { cwd })).stdout, /^@app\.100\.\w+ +1m +127\.0\.0\.1 +8 /m);
  const { underRun, findings } = JSON.parse(
    (await cli(["doctor", "--json", "--timeout", "20s"], { cwd })).stdout,
  );
  assert.deepEqual([underRun, findings], [true, []]);
});

test("the app sees no secret, its children get no preload, and a call without headers passes", async (t) => {
  const child = `execFileSync(process.execPath, ["bridge.js"], { encoding: "utf8" })`;
  const handler = `async (_, req) => ({ headers: Object.keys(req.headers), child: ${child} })`;
  const folder = cooperApp({
    "services/a.js": `${API}import { execFileSync } from "node:child_process";\n${route("a", "", handler)}`,
    "bridge.js": `${BUILT_IN}try { rateLimit()(); } catch ({ message }) { process.stdout.write(message); }`,
  });
  const { call } = await serve(t, folder, { env });
  const { json } = await call("GET /a");
  assert.deepEqual(
    [json.headers.sort(), json.child],
    [["connection", "host", "x-forwarded-for"], "The built-in limiter ran."],
  );
  assert.deepEqual((await call("GET /a", { headers: { "x-stand-in-message": "1" } })).json.headers, []);
});

test("an app in TypeScript is served by a Node that cannot load it, once tsx is installed", async (t) => {
  const folder = cooperApp({
    "services/a.ts": API + BUILT_IN + route("a", limit(1)),
    "node_modules/tsx/package.json": '{ "type": "module", "exports": "./index.js" }',
    "node_modules/tsx/index.js":
      'import { register } from "node:module"; register("./hooks.js", import.meta.url);',
    "node_modules/tsx/hooks.js":
      'export const load = (url, context, next) => next(url, url.endsWith(".ts") ? { format: "module" } : context);',
  });
  assert.deepEqual(await (await serve(t, folder, { env })).statuses("GET /a", 2), [200, 429]);
});

test("--trust-proxy is every limiter's default, as a count or as ranges", async (t) => {
  const key = "key: (req, ip) => (req.headers.ip = ip)";
  const seen = "async (_, req) => req.headers.ip";
  const source =
    API + BUILT_IN + route("a", limit(9, key), seen) + route("own", limit(9, `${key}, trustProxy: 1`), seen);
  const headers = { "x-forwarded-for": "198.51.100.1, 203.0.113.9" };
  const addresses = async (trust) => {
    const { call } = await serve(t, cooperApp({ "services/a.js": source }), {
      env,
      args: ["--trust-proxy", trust],
    });
    const calls = [
      call("GET /a", { headers, ...OTHER }),
      call("GET /a", { headers }),
      call("GET /own", { headers }),
    ];
    return (await Promise.all(calls)).map(({ json }) => json);
  };
  assert.deepEqual(await Promise.all(["2", "10.0.0.0/8, 127.0.0.2"].map(addresses)), [
    ["203.0.113.9", "203.0.113.9", "127.0.0.1"],
    ["203.0.113.9", "127.0.0.1", "127.0.0.1"],
  ]);
});

test("a second copy of the SDK, a helper, a late call and CommonJS all add their middleware once, through a reload", async (t) => {
  const mark = (name) => `(req, next) => next({ ...req, marks: [...(req.marks ?? []), "${name}"] })`;
  const folder = cooperApp({
    "services/a.js": API + route("a", "", "async (_, req) => req.marks"),
    "services/boot.js": '// middleware(\nimport { install } from "../lib/install.js";\ninstall();',
    "services/once.js": '// middleware(\nimport "../lib/start.js";',
    "services/version.js": `${COOPER}globalThis.cooper = cooper;\ncooper.use(${mark("first")});`,
    "services/written-in.cjs": `cooper.use(${mark("CommonJS")});`,
    "lib/install.js": `${COOPER}export function install() { cooper.use(${mark("helper")}); }`,
    "lib/start.js": 'import { later } from "./later.js";\nlater();',
    "lib/later.js": `${COOPER}export async function later() { await 0; cooper.use(${mark("late")}); }`,
    "lib/nested/limits.js": `${COOPER}${BUILT_IN}export const own = rateLimit;`,
    "services/nested.js": `${API}import { own } from "../lib/nested/limits.js";\n${route("b", 'own({ window: "300d", max: 1 })')}`,
  });
  cpSync(join(folder, "node_modules/cooper-stack"), join(folder, "lib/nested/node_modules/cooper-stack"), {
    recursive: true,
  });
  const { call, statuses } = await serve(t, folder, { env });
  assert.deepEqual(await statuses("GET /b", 2), [200, 429]);
  assert.deepEqual((await call("GET /a")).json, ["helper", "late", "first", "CommonJS"]);
  writeFiles(folder, { "services/version.js": `${COOPER}cooper.use(${mark("second")});` });
  await until(async () => (await call("GET /a")).json.includes("second"));
  assert.deepEqual((await call("GET /a")).json, ["helper", "late", "second", "CommonJS"]);
});

test("the record names the app's own store without its password, and is stale once run is killed", async (t) => {
  const guarded = await startRedis({ password: "p@ss word" });
  t.after(guarded.stop);
  const url = `redis://default:p%40ss%20word@127.0.0.1:${guarded.port}/1`;
  const store = `store: redisStore({ url: "${url}", prefix: "shop" })`;
  const folder = cooperApp({
    ...PLAIN,
    "services/limits.js": `${COOPER}import { rateLimit, redisStore } from "cooper-rate-limit";\ncooper.use(${limit(1, store)});`,
  });
  const run = await serve(t, folder, { env });
  const file = join(folder, ".cooper/rate-limit.json");
  assert.deepEqual(await run.statuses("GET /a", 2), [200, 429]);
  assert.deepEqual(JSON.parse(readFileSync(file, "utf8")).stores, [
    {
      url: [`${guarded.url}/1`],
      prefix: "shop",
      username: "default",
      sharded: false,
      tls: false,
      needsPassword: true,
    },
  ]);
  run.child.kill("SIGKILL");
  await run.ended;
  await run.nothingLeft();
  assert.equal(readRecord(folder).running, false);
  // Another process has the pid by now.
  writeFiles(folder, {
    ".cooper/rate-limit.json": JSON.stringify({ ...readRecord(folder), pid: process.pid }),
  });
  utimesSync(file, 0, 0);
  assert.equal(readRecord(folder).running, false);
});

test("SIGTERM lets a request in flight finish before Cooper is stopped", async (t) => {
  const handler = `async () => {
    console.error("app: working");
    while (!existsSync("go")) await new Promise((resolve) => setTimeout(resolve, 10));
    return "done";
  }`;
  const folder = cooperApp({
    "services/a.js": `${API}import { existsSync } from "node:fs";\n${route("a", "", handler)}`,
  });
  const run = await serve(t, folder, { env });
  const slow = run.call("GET /a");
  await run.sees(/app: working/);
  run.child.kill("SIGTERM");
  await run.sees(/Stopping/);
  writeFiles(folder, { go: "" });
  assert.deepEqual([(await slow).json, (await run.ended).code], ["done", 0]);
  await run.nothingLeft();
});

describe("a failure gives one message and a failing exit code", { concurrency: 2 }, () => {
  /** A command in place of Cooper, with a child of its own. */
  const fake = (source) =>
    cooperApp({
      "fake.cjs": `require("node:child_process").spawn("node", ["-e", "process.on('SIGINT', () => {}); setInterval(() => {}, 1000)"], { stdio: "ignore" });
        console.error("cooper: process " + process.pid);
        setInterval(() => {}, 1000);
        ${source}`,
    });
  const FAKE = ["--", "node", "fake.cjs"];

  async function fails(run, code, pattern) {
    await run.ended;
    assert.deepEqual([run.code, run.messages().length], [code, 1], run.stderr);
    assert.match(run.messages()[0], pattern);
  }

  test("no cooper on PATH", async (t) => {
    const folder = cooperApp(PLAIN);
    rmSync(join(folder, "node_modules/.bin/cooper"));
    await fails(startRun(t, folder), 1, /^The command "cooper" was not found on PATH/);
    assert.equal(readRecord(folder), undefined);
  });

  test("a port that is taken, or a bad flag, before anything is started", async (t) => {
    const { port } = await listen(t, createServer());
    const folder = cooperApp(PLAIN);
    const cases = [
      [["--port", String(port)], /^Port \d+ is in use/],
      [["--port", "high"], /^--port takes a number/],
      [["--trust-proxy", "true"], /^--trust-proxy is "true": then any client/],
      [["--trust-proxy", "0"], /the front counts as a proxy/],
      [["--all"], /does not take --all/],
      [["--", "cooper", "run", "--all"], /does not take --all/],
      [["--", "cooper", "run", "--port=1"], /chooses Cooper's own port/],
      [["--"], /^After -- comes the command/],
      [["cooper"], /Put -- before a command/],
      [["--url", "x"], /Unknown option '--url'/],
    ];
    for (const [args, pattern] of cases) await fails(startRun(t, folder, { args }), 2, pattern);
    assert(!existsSync(join(folder, ".cooper")));
  });

  test("a bad option is explained once, and its own file is named", async (t) => {
    const folder = cooperApp({
      "services/preload.js": '// middleware(\nimport "./limits.js";',
      "services/limits.js": `${COOPER}${BUILT_IN}cooper.use(${limit(-1)});`,
    });
    const run = await startRun(t, folder, { env }).ended;
    const [cause, ...rest] = run.messages();
    assert.match(cause, /^max is -1/);
    assert.deepEqual(
      [run.code, rest],
      [1, ["services/limits.js could not be loaded: it has the bad option above."]],
    );
  });

  test("Cooper ends while it starts", async (t) => {
    const run = startRun(t, fake("process.exit(3)"), { args: FAKE });
    await fails(run, 1, /^Cooper ended with exit code 3\.$/);
    await run.nothingLeft();
  });

  test("Cooper listens without the preload", async (t) => {
    const run = startRun(
      t,
      fake('require("node:http").createServer().listen(process.argv[3], "127.0.0.1")'),
      { args: FAKE },
    );
    await fails(run, 1, /its worker has not loaded the limiter/);
    await run.nothingLeft();
  });

  test("Cooper never listens", async (t) => {
    const run = startRun(t, fake(""), { args: FAKE, limits: { startMs: 2000 } });
    await fails(run, 1, /^Cooper did not listen on the --port that it was given, \d+, within 2s\.$/);
    await run.nothingLeft();
  });

  for (const [name, pattern] of [
    ["process", /^Cooper ended with SIGKILL/],
    ["worker", /^Cooper's worker has ended/],
  ]) {
    test(`Cooper's ${name} dies while it serves`, async (t) => {
      const run = await serve(t, cooperApp(PLAIN), { env });
      process.kill(Number(new RegExp(`${name} (\\d+)`).exec(run.stderr)[1]), "SIGKILL");
      assert.deepEqual([(await run.ended).code, run.messages().length], [1, 2]);
      assert.match(run.messages()[1], pattern);
      await run.nothingLeft();
    });
  }

  test("while Cooper starts a client gets 502, and a Cooper that ignores SIGINT is killed", async (t) => {
    const folder = fake('process.on("SIGINT", () => {}); console.error("cooper: deaf");');
    const run = startRun(t, folder, { args: FAKE, limits: { stopMs: 100 } });
    await run.sees(/cooper: deaf/);
    const { url, ready } = readRecord(folder);
    assert.deepEqual([ready, (await send(new URL(url).port)).status, run.messages()], [false, 502, []]);
    run.child.kill("SIGHUP");
    await run.ended;
    assert.match(run.stderr, /Cooper did not stop within 1s, and was killed/);
    await run.nothingLeft();
  });
});
