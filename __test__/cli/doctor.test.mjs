import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { after, test } from "node:test";
import { started, storeFor } from "../support/kit.mjs";
import { cli, project, writeFiles } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { freePort, startRedis } from "../support/servers.mjs";
import { installSdk } from "../support/worker.mjs";

const redis = await startRedis();
after(redis.stop);

async function doctor(files, env = { COOPER_VALKEY_URL: redis.url }) {
  const { code, stdout } = await cli(["doctor", "--json"], {
    cwd: project({ "services/empty.ts": "", ...files }),
    env,
  });
  const { findings, notes } = JSON.parse(stdout);
  assert.equal(code, findings.length > 0 ? 1 : 0);
  return { findings, notes, checks: findings.map((finding) => finding.check) };
}

test("it recommends run for the code of Cooper's page, and finds nothing once a script uses run", async () => {
  const limits = 'import { rateLimit } from "cooper-stack/rateLimit"; cooper.use(rateLimit(options));';
  const folder = installSdk(project({ "services/limits.ts": limits }));
  const check = async (...flags) => JSON.parse((await cli(["doctor", folder, "--json", ...flags])).stdout);
  const { findings } = await check();
  for (const name of ["unloaded-global", "built-in-limiter", "no-redis-url"])
    assert.match(findings.find(({ check }) => check === name).fix, /^Start .* cooper-rate-limit run/);
  const scripts = { dev: "cooper run", start: "npx cooper-rate-limit  run --port 80 -- cooper run" };
  writeFiles(folder, { "package.json": JSON.stringify({ scripts }) });
  const after = await check("--fix");
  assert.deepEqual([after.underRun, after.findings, after.fixed], [true, [], []]);
  assert.match(
    after.notes.join("\n"),
    /"start" starts the app.*\n.*"dev" starts Cooper without.*\n.*not running/,
  );
});

test("it finds a cooper.use file that is never loaded, and its fix works", async () => {
  const files = {
    "lib/limits.ts": 'import { cooper } from "cooper-stack/middleware";\r\ncooper\r\n  .use(limiter);',
  };
  const { findings, checks } = await doctor({ ...files, "services/route.ts": 'import "../lib/limits";' });
  assert.deepEqual(checks, ["unloaded-global"]);
  assert.match(findings[0].problem, /^lib\/limits.ts:2 /);
  const [, comment, line] = /comment "(.*)" and the line: (.*)/.exec(findings[0].fix);
  for (const [preload, expected] of [
    [`${comment}\n${line}`, []],
    [`// authHandler\nimport { a } from '../lib/limits.js'`, []],
    [`${comment}\n// ${line}`, checks],
    [`${comment}\nimport { Plan } from "../lib/limits";`, checks],
    [`${comment}\nimport type { A } from "../lib/limits";`, checks],
  ]) {
    assert.deepEqual(
      (await doctor({ ...files, "services/deep/../preload.ts": preload })).checks,
      expected,
      preload,
    );
  }
});

test("it finds a leftover import of the built-in limiter", async () => {
  for (const [text, count] of [
    ['import { rateLimit } from "cooper-stack/rateLimit";', 1],
    ["import {\n  api,\n  rateLimit as limit,\n} from '@eldridge-morgan/cooper'", 1],
    ['const { rateLimit } = require("cooper");', 1],
    ['// import { rateLimit } from "cooper-stack/rateLimit";', 0],
    ['import { api } from "cooper-stack"; import { rateLimit } from "cooper-rate-limit";', 0],
  ]) {
    assert.deepEqual(
      (await doctor({ "services/a.ts": text })).checks,
      Array(count).fill("built-in-limiter"),
      text,
    );
  }
});

test("it finds an inline limiter that hides a route's options", async () => {
  const inline = 'middleware: [rateLimit({ window: "1m", max: 5, key: (req) => ({ path: req.path }).path })]';
  const route = (options) => ({
    "services/a.ts": `export const login = api({ ${options} }, async () => ({ auth: 1 }));`,
  });
  const { findings } = await doctor(route(`method: "POST", ${inline}, path: "/login", stream: "sse"`));
  assert.match(findings[0].problem, /hides path and stream of the route login/);
  for (const fine of [`path: "/login", ${inline}`, 'middleware: [limiter], path: "/login"']) {
    assert.deepEqual((await doctor(route(fine))).checks, []);
  }
});

test("it finds a Redis that is missing, unreachable, closed to scripts or evicting", async () => {
  assert.deepEqual((await doctor({}, { COOPER_VALKEY_URL: "" })).checks, ["no-redis-url"]);
  assert.deepEqual((await doctor({ "store.ts": 'redisStore({ prefix: "shop" })' }, {})).checks, [
    "no-redis-url",
  ]);
  assert.match((await doctor({ "store.ts": "redisStore(config.url)" }, {})).notes[0], /--url/);
  await redis.admin.acl("SETUSER", "mute", "on", ">hunter2", "~*", "+@all", "-eval");
  for (const [url, problem] of [
    [`127.0.0.1:${await freePort()}`, /cannot be reached/],
    [`redis://mute:hunter2@127.0.0.1:${redis.port}`, /ACL/],
    ["http://127.0.0.1", /not a host/],
  ]) {
    const { checks, findings } = await doctor({}, { COOPER_CACHE_URL: url });
    assert.deepEqual(checks, ["redis-unreachable"]);
    assert.match(findings[0].problem, problem);
  }
  await redis.admin.config("SET", "maxmemory-policy", "volatile-lru");
  assert.deepEqual((await doctor({})).checks, []);
  await redis.admin.config("SET", "maxmemory", "1gb");
  assert.deepEqual((await doctor({})).checks, ["redis-evicts"]);
  await redis.admin.config("SET", "maxmemory", "0");
});

test("it finds a host that drops Retry-After", async () => {
  const { checks } = await doctor({
    "node_modules/cooper/dist/bridge.js": "reply({ code, message, statusCode })",
  });
  assert.deepEqual(checks, ["retry-after"]);
  const scripts = '{ "scripts": { "front": "cooper-rate-limit front --to 4000 --port 8080" } }';
  assert.deepEqual(
    (await doctor({ "node_modules/cooper/dist/bridge.js": "", "package.json": scripts })).checks,
    [],
  );
});

test("with no Cooper app and no store, it says so", async () => {
  const { code, stderr } = await cli(["doctor"], { cwd: project({}) });
  assert.deepEqual([code, /no services folder/.test(stderr)], [2, true]);
});

test("it reads every folder of services, passes over tests, and sees through a wrapper", async () => {
  const { checks } = await doctor({
    "test/helpers.ts": "cooper.use(fake);",
    "services/build/a.ts": `import { rateLimit } from "cooper-rate-limit/node";
      export const a = api({ middleware: [perUser({ max: 1 })], path: "/a" }, handler);`,
  });
  assert.deepEqual(checks, ["wrong-entry", "hidden-options"]);
});

test("--fix writes the file that gets a global limiter loaded, and overwrites nothing", async () => {
  const cwd = project({
    "services/limits.ts": "cooper.use(a);",
    "lib/more.js": "cooper.use(b);",
    "services/preload.ts": "// mine",
  });
  const fix = () => cli(["doctor", "--fix", "--url", redis.url], { cwd });
  const [first, second] = [await fix(), await fix()];
  assert.match(
    first.stdout,
    /^Fixed: Wrote services\/preload-2.ts, which imports lib\/more.js and services\/limits.ts/,
  );
  assert.deepEqual([first.code, second.code, /Fixed/.test(second.stdout)], [0, 0, false]);
  assert.equal(readFileSync(join(cwd, "services/preload.ts"), "utf8"), "// mine");
  assert.match(
    readFileSync(join(cwd, "services/preload-2.ts"), "utf8"),
    /middleware\(\nimport "..\/lib\/more.js";\nimport ".\/limits.ts";/,
  );
});

test("outside a Cooper app it checks the store, and whether the timeout suits its distance", async (t) => {
  const far = await startProxy(redis.port, { reply: () => 200 });
  t.after(far.stop);
  const check = async (...flags) =>
    JSON.parse((await cli(["doctor", "--json", "--url", far.url, ...flags], { cwd: project({}) })).stdout);
  const [short, long] = await Promise.all([check(), check("--timeout", "20s")]);
  assert.deepEqual([short.findings.map(({ check }) => check), long.findings], [["short-timeout"], []]);
  assert(short.roundTripMs >= 190 && /The round trip is .* suits that/.test(long.notes[0]));
});

const storeCheck = async (url) =>
  JSON.parse(
    (await cli(["doctor", "--json", "--timeout", "20s", "--url", url], { cwd: project({}) })).stdout,
  );

test("it says that bans are at risk in a Redis that saves nothing, or that it cannot tell", async (t) => {
  const { url, admin } = await started(t, startRedis({ config: ["user app on >secret ~* +@all -config"] }));
  assert.deepEqual((await storeCheck(url)).findings, []);
  await storeFor(t, { url }).rules.add({ type: "ban", client: "acme" });
  const [finding] = (await storeCheck(url)).findings;
  assert.equal(finding.check, "rules-not-saved");
  assert.match(finding.problem, /while no app is running/);
  const { findings, notes } = await storeCheck(url.replace("//", "//app:secret@"));
  assert.deepEqual(findings, []);
  assert.match(notes.join(), /holds rules, and would not say whether it saves them/);
  await admin.config("SET", "save", "3600 1");
  assert.deepEqual((await storeCheck(url)).findings, []);
});

test("it says that eviction was not checked where INFO gives no policy", async (t) => {
  const relay = createServer((client) => {
    const server = connect(redis.port, "127.0.0.1").setEncoding("latin1");
    client.on("error", () => {}).pipe(server);
    server.on("data", (text) => client.write(text.replace("maxmemory_policy", "somethingelse_16"), "latin1"));
  });
  t.after(() => relay.close());
  await once(relay.listen(0, "127.0.0.1"), "listening");
  const { notes } = await storeCheck(`redis://127.0.0.1:${relay.address().port}`);
  assert.match(notes.join(), /gives no eviction policy in INFO, so eviction was not checked/);
});
