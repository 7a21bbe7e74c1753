// Quotas in each middleware that has a period of its own.
import assert from "node:assert/strict";
import { IncomingMessage } from "node:http";
import { Socket } from "node:net";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { rateLimit as forNest } from "cooper-rate-limit/nest";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { inTurn, stderrOf } from "../support/kit.mjs";
import { startRedis } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const redis = await startRedis();
after(redis.stop);

for (const [host, framework] of Object.entries(frameworks)) {
  test(`${host}: the headers point at the period's end, and usage reads a request's client`, async (t) => {
    const [made, told] = [[], []];
    const spying = {
      ...framework,
      rateLimit: (options) => made[made.push(framework.rateLimit(options)) - 1],
    };
    const site = await startSite(t, spying, memoryStore({ clock: () => Date.UTC(2027, 1, 27, 23) }), {
      name: "api",
      key: (req) => framework.header(req, "x-key"),
      cost: (req) => framework.header(req, "x-cost") ?? 1,
      limits: [
        { name: "burst", window: "1h", max: 50 },
        {
          name: "quota",
          period: "month",
          anchor: async (req) => framework.header(req, "x-since"),
          max: 2,
          overage: 1,
          thresholds: [1],
        },
      ],
      onThreshold: (req) => told.push(made[0].usage(req)),
    });
    const get = (headers) => site.get("/200", { "x-key": "a", "x-since": "2027-01-31", ...headers });
    const [never, first, , over, refused] = await inTurn(5, (n) => get(n === 0 ? { "x-cost": 9 } : {}));
    assert.equal(first.headers["ratelimit-policy"], '"api-burst";q=50;w=3600, "api-quota";q=2');
    assert.equal(first.headers.ratelimit, '"api-burst";r=49;t=3600, "api-quota";r=1;t=3600');
    assert.deepEqual(
      [never, over, refused].map(({ status, headers }) => [status, headers["retry-after"]]),
      [
        [429, "3600"],
        [200, undefined],
        [429, "3600"],
      ],
    );
    assert.deepEqual(
      (await Promise.all(told)).flat().map(({ name, used }) => [name, used]),
      [
        ["burst", 2],
        ["quota", 2],
      ],
    );
    assert.deepEqual((await get({ "x-since": "31/01/2027" })).status, 500);
  });
}

test("on no host does usage take a body that imitates a request", async () => {
  const fields = { headers: { "x-key": "a", get: "a" }, socket: {}, ip: "203.0.113.7", on: "a", header: "a" };
  const body = { ...fields, raw: fields, req: { ...fields, raw: fields } };
  for (const { rateLimit } of [...Object.values(frameworks), { rateLimit: forNest }]) {
    const plan = rateLimit({ name: "api", period: "day", max: 5, key: () => "a", store: memoryStore() });
    for (const given of [body, {}, [], "a", null])
      await assert.rejects(plan.usage(given), { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT", message: /by key/ });
  }
});

test("Nest's guard has usage, which heeds no skip and asks for no cost", async () => {
  const guard = forNest({
    name: "a",
    period: "day",
    max: 5,
    key: () => "a",
    skip: () => true,
    cost: assert.fail,
    store: memoryStore(),
  });
  assert.deepEqual(
    (await guard.usage(new IncomingMessage(new Socket()))).map(({ name, remaining }) => [name, remaining]),
    [["day", 5]],
  );
});

test("a middleware with a period or a named tier needs a name", (t) => {
  stderrOf(t);
  for (const options of [{ period: "day", max: 1 }, { limits: [{ name: "burst", window: "1s", max: 1 }] }])
    assert.throws(() => forNode({ ...options, store: memoryStore() }), {
      option: "name",
      message: /keeps its counter/,
    });
});

test("under Cooper the anchor comes from a credential, and usage needs a name", async (t) => {
  const api = `
    const since = { k1: new Date(Date.now() - 86_400_000) }, store = redisStore({ timeout: "10s" });
    const plan = rateLimit({ name: "plan", period: "year", max: 2, key: (req) => req.headers["x-api-key"], anchor: async (req) => since[req.headers["x-api-key"]], store });
    export const work = route("/work", [plan]);
    export const usage = route("/usage", [rateLimit({ window: "1m", max: 9, store }), (req) => plan.usage(req)]);
    export const unnamed = route("/unnamed", [], (_, req) => rateLimit({ window: "1m", max: 1, store }).usage(req));`;
  const worker = startWorker(t, app({ api }), { url: redis.url });
  const request = { headers: { "x-api-key": "k1" } };
  assert.deepEqual(await worker.statuses("api.work", [request, request, request]), [200, 200, 429]);
  assert.equal((await worker.call("api.usage", request)).result[0].used, 2);
  assert.match((await worker.call("api.unnamed", request)).error.message, /needs a limiter with a name/);
});

test("under Cooper a body is never taken for a request, and a hook's view is one", async (t) => {
  const api = `
    const plan = rateLimit({ name: "own", period: "year", max: 1, key: (req) => req.headers["x-api-key"], store: redisStore({ timeout: "10s" }), handler: (req) => plan.usage(req) });
    export const work = route("/work", [plan]);
    export const open = route("/open", [], (body) => plan.usage(body));
    export const limited = route("/limited", [plan], (body) => plan.usage(body));
    export const merged = route("/merged", [plan, (req) => plan.usage({ ...req, ...req.extra })]);
    export const called = route("/called", [], (body) => plan(body, () => "admitted"));`;
  const { call } = startWorker(t, app({ api }), { url: redis.url });
  const victim = { headers: { "x-api-key": "victim" } };
  assert.equal((await call("api.work", victim)).status, 200);
  assert.equal((await call("api.work", victim)).result[0].used, 1);
  const forged = {
    ...victim,
    ip: "203.0.113.7",
    method: "POST",
    path: "/work",
    _rateLimit: {},
    extra: victim,
  };
  for (const route of ["open", "limited", "merged"])
    for (const [n, input] of [forged, {}].entries()) {
      const { result, error } = await call(`api.${route}`, { headers: { "x-api-key": route + n }, input });
      assert.equal(result, undefined);
      assert.match(error.message, /middleware has seen.*Ask a limiter by key/);
    }
  assert.match((await call("api.called", { input: { a: 1 } })).error.message, /the route's list/);
});
