// The recipes run as the docs print them, and the reference is complete.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { rateLimit, redisStore } from "cooper-rate-limit";
import { roomInWindow, stderrOf } from "../support/kit.mjs";
import { root, script } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const read = (name) => readFileSync(join(root, name), "utf8");

/** Runs `body` with the recipe's module in scope as `recipe`, after `before`. */
async function withRecipe(heading, body, { page = "recipes", before = "", packages = ["express"] } = {}) {
  const [, code] = new RegExp(`## ${heading}\\n.*?\`\`\`js\\n(.*?)\`\`\``, "s").exec(
    read(`docs/guides/${page}.md`),
  );
  const source = `${before}
    const recipe = await import("./recipe.mjs");
    console.log(JSON.stringify(await (async () => { ${body} })()));
    process.exit();`;
  return (await script(source, { files: { "recipe.mjs": code }, packages })).result;
}

/** Defines `post(...bodies)`, which gives the statuses from an Express app with this middleware. */
const serving = (middleware) => `
  const { default: express } = await import("express");
  const app = express().use(express.json(), (req, _, next) => ((req.user = req.body.user), next()));
  const server = app.post("/", ${middleware}, (req, res) => res.sendStatus(200)).listen(0, "127.0.0.1");
  await new Promise((resolve) => server.on("listening", resolve));
  async function post(...bodies) {
    const [statuses, headers] = [[], { "content-type": "application/json" }];
    for (const body of bodies) {
      statuses.push((await fetch("http://127.0.0.1:" + server.address().port, { method: "POST", headers, body: JSON.stringify(body) })).status);
    }
    return statuses.join(" ");
  }`;

test("the plans recipe limits by plan, and fails a request with an unknown one", async () => {
  const body = `${serving("recipe.byPlan")}
    const as = (plan) => ({ user: { id: 7, plan } });
    await post(as("internal"));
    return post(...["free", "free", "free", "pro", "internal", "gold"].map(as));`;
  assert.equal(await withRecipe("API plans", body), "200 200 429 200 200 500");
});

test("the weighted recipe lets a small batch pass where a large one does not", async () => {
  await roomInWindow(3_600_000, 5000);
  const body = `${serving("recipe.byItems")} return post(...[80, 30, 20, 0].map((count) => ({ items: Array(count).fill(0) })));`;
  assert.equal(await withRecipe("Weighted requests", body), "200 429 200 429");
});

test("the CORS recipe spends nothing on preflights, and its refusal can be read", async () => {
  const body = `${serving("recipe.api")}
    app.options("/", recipe.api);
    const ask = (method) => fetch("http://127.0.0.1:" + server.address().port, { method, headers: { origin: "https://app.example", "content-type": "application/json" }, body: "{}" });
    for (let n = 0; n < 3; n++) await ask("OPTIONS");
    return [await post({}, {}, {}), (await ask("POST")).headers.get("access-control-allow-origin")];`;
  assert.deepEqual(await withRecipe("CORS", body, { packages: ["express", "cors"] }), [
    "200 200 429",
    "https://app.example",
  ]);
});

test("the recipe for several processes gives them one budget", async (t) => {
  const redis = await startRedis();
  t.after(redis.stop);
  const before = `process.env.REDIS_SOCKET = "${redis.socket}";`;
  const worker = () =>
    withRecipe("Several processes on one machine", `${serving("recipe.shared")} return post({}, {});`, {
      before,
    });
  assert.deepEqual([await worker(), await worker()], ["200 200", "200 429"]);
});

test("the gateway recipe limits each user, and settles tokens at their true count", async () => {
  const reply = "(req, res, next) => ((res.locals.tokens = req.body.used), next())";
  const body = `${serving(`recipe.gateway, ${reply}`)}
    const as = (org, id, used) => ({ user: { org, id }, prompt: "Hello", used });
    await post(...Array(19).fill(as("a", 1, 10)));
    return [await post(as("a", 1), as("a", 1), as("a", 2)), await post(as("b", 1, 900_000), as("b", 2), as("c", 2))];`;
  assert.deepEqual(await withRecipe("An LLM gateway", body), ["200 429 200", "200 429 200"]);
});

test("the gateway recipe tells an SDK not to retry a long wait, and lets it retry a short one", async () => {
  const reply = "(req, res, next) => ((res.locals.tokens = req.body.used), next())";
  const body = `${serving(`recipe.gateway, ${reply}`)}
    const [spent, busy] = [{ user: { org: "a", id: 1 }, used: 50_000_000 }, { user: { org: "b", id: 1 }, used: 1 }];
    await post(spent, ...Array(20).fill(busy));
    const ask = (body) => fetch("http://127.0.0.1:" + server.address().port, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
    return [await ask(spent), await ask(busy)].map(({ status, headers }) => [status, headers.get("x-should-retry")]);`;
  assert.deepEqual(await withRecipe("An LLM gateway", body), [
    [429, "false"],
    [429, null],
  ]);
});

test("the exports recipe refuses a user's third export until one has ended", async () => {
  const hold = "(req, _, next) => (req.body.slow ? started(next) : next())";
  const body = `let started;
    ${serving(`recipe.capExports, ${hold}`)}
    const [ann, bob] = [{ user: { id: "ann" } }, { user: { id: "bob" } }];
    const begin = () => new Promise((resolve) => {
      const ended = post({ ...ann, slow: true });
      started = (next) => resolve(() => (next(), ended));
    });
    const [end] = [await begin(), await begin()];
    return [await post(ann, bob), await end(), await post(ann)];`;
  assert.deepEqual(await withRecipe("A cap on exports", body), ["429 200", "200", "200"]);
});

const TRAFFIC = `
  const { createServer } = await import("node:net");
  const rude = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  await new Promise((resolve) => rude.on("listening", resolve));
  const store = redisStore("127.0.0.1:" + rude.address().port), limiter = createLimiter({ name: "api", window: "300d", max: 2, store });
  for (const key of ["a", "a", "a", "b"]) await limiter.consume(key);`;

test("the Prometheus recipe counts by limiter", async () => {
  const body = `${TRAFFIC} return (await (await import("prom-client")).register.metrics()).match(/^rate_limit.*/gm);`;
  assert.deepEqual(await withRecipe("Prometheus", body, { packages: ["prom-client"] }), [
    'rate_limit_decisions_total{limiter="api",allowed="true",source="outage"} 3',
    'rate_limit_decisions_total{limiter="api",allowed="false",source="outage"} 1',
    'rate_limit_outages_total{cause="dropped"} 1',
  ]);
});

test("the OpenTelemetry recipe counts by limiter", async () => {
  const before = `
    import { metrics } from "@opentelemetry/api";
    import { MeterProvider, MetricReader } from "@opentelemetry/sdk-metrics";
    const reader = new (class extends MetricReader {})();
    metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));`;
  const body = `${TRAFFIC} recipe.observeStore(store);
    const found = (await reader.collect()).resourceMetrics.scopeMetrics[0].metrics;
    return found.flatMap(({ dataPoints }) => dataPoints.map(({ attributes, value }) => [...Object.values(attributes), value].join()));`;
  const packages = ["@opentelemetry/api", "@opentelemetry/sdk-metrics"];
  assert.deepEqual(await withRecipe("OpenTelemetry", body, { before, packages }), [
    "api,true,outage,3",
    "api,false,outage,1",
    "0",
  ]);
});

test("the example of a JSON message gives a number, even for a cost that can never fit", async () => {
  const [, message] = /message: (\(req.*),\n\}\); \/\/ as JSON/.exec(read("docs/guides/frameworks.md"));
  const { result } = await script(`
    import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
    const limit = forFetch({ name: "a", window: "1m", max: 5, cost: 6, key: () => "a", message: ${message} });
    const response = await limit(() => new Response())(new Request("http://app.example"));
    console.log(JSON.stringify([response.status, Object.values(await response.json())]));`);
  assert.deepEqual([result[0], result[1].map((value) => typeof value)], [429, ["number"]]);
});

test("the reference has every option and every code, and no others", (t) => {
  const [reference, stderr] = [read("docs/reference/api.md"), stderrOf(t)];
  const codes = (text) => [...new Set(text.match(/(ERR|WARN)_RATE_LIMIT_\w+/g))].sort();
  assert.deepEqual(codes(read("docs/reference/errors.md")), codes(read("ts/common/errors.ts")));
  for (const make of [rateLimit, redisStore]) assert.throws(() => make({ nothing: 1 }));
  for (const option of stderr.flatMap((line) => /The options are (.*)\./.exec(line)[1].split(", "))) {
    assert.match(reference, new RegExp(`^\\| [^|]*\`${option}\\b`, "m"));
  }
});
