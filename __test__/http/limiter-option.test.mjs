// `rateLimit({ limiter })`, and the reservations of a middleware. hosts.test.mjs has both for every kind of ending.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { All, Req, Res, UseGuards } from "@nestjs/common";
import { createLimiter, rateLimit as forCooper, memoryStore } from "cooper-rate-limit";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forNest } from "cooper-rate-limit/nest";
import { frameworks, startSite } from "../support/frameworks.mjs";
import {
  codesIn,
  freshName,
  gate,
  inTurn,
  LONG,
  limiterOn,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { nestApp } from "../support/nest.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const redis = await startRedis();
after(redis.stop);

const nest = (isFastify) => ({
  rateLimit: forNest,
  header: (req, name) => req.headers[name],
  async serve(guards, answerTo) {
    const handle = async (req, res) => void res.status(await answerTo(req.url, req.rateLimit)).send();
    const route = { handle, decorators: [All("*"), UseGuards(...guards)], parameters: [Req(), Res()] };
    const site = await (await nestApp(isFastify, { route })).init();
    await site.getHttpAdapter().getInstance().ready?.();
    return site.getHttpServer();
  },
});
const hosts = { ...frameworks, "Nest on Express": nest(false), "Nest on Fastify": nest(true) };

/** Ten a year. `mails` has the thresholds that were reported. */
function planOn(store, quota) {
  const mails = [];
  const limiter = createLimiter({
    name: freshName(),
    store,
    limits: [{ name: "quota", period: "year", max: 10, thresholds: [0.8], ...quota }],
    onThreshold: (key, { threshold }) => mails.push([key, threshold]),
  });
  const count = (key) => limiter.usage(key).then(([{ used, reserved }]) => ({ used, reserved }));
  const ended = (key) =>
    until(() => count(key).then((now) => now.reserved === 0 && now), "the reservation's end");
  return { limiter, mails, count, ended };
}

for (const [host, framework] of Object.entries(hosts)) {
  const header = (name) => (req) => framework.header(req, name);

  test(`${host}: a middleware spends its limiter's budget, and the limiter's functions get the key`, async (t) => {
    const asked = new Set();
    const lookUp = (value) => async (key) => asked.add(key) && value;
    const terms = { max: lookUp(3), anchor: lookUp(null), overage: lookUp(0), timeZone: lookUp("UTC") };
    const { limiter, mails, count } = planOn(storeFor(t, redis.url), {
      ...terms,
      thresholds: [1, "refused"],
    });
    const usages = [];
    const options = { limiter, key: header("x-key"), onLimit: (req) => usages.push(middleware.usage(req)) };
    const middleware = framework.rateLimit(options);
    const site = await startSite(t, { ...framework, rateLimit: () => middleware }, undefined, {});

    await limiter.consume("acme");
    assert.match((await site.get("/200", { "x-key": "acme" })).headers.ratelimit, /^"n\d+-quota";r=1;t=\d+$/);
    assert.deepEqual(await site.withHeader("x-key", "acme", "acme"), [200, 429]);
    assert.deepEqual(await usages[0], await limiter.usage("acme"));
    await until(() => mails.length === 2, "the mails");
    assert.deepEqual(mails, [
      ["acme", 1],
      ["acme", "refused"],
    ]);
    assert.deepEqual([...asked], ["acme"]);

    await limiter.reset("acme", { tier: "quota" });
    assert.deepEqual(await site.withHeader("x-key", "acme", ""), [200, 500]);
    assert.deepEqual([(await site.get()).status, site.handled.length, [...asked]], [500, 3, ["acme"]]);
    assert.deepEqual([(await count("acme")).used, (await count({ ip: "127.0.0.1" })).used], [1, 0]);
  });

  test(`${host}: settle and count reserve, and what they leave unsettled becomes the cost`, async (t) => {
    const { limiter, mails, count, ended } = planOn(storeFor(t, redis.url));
    const key = header("x-key");
    const fails = () => Promise.reject(new Error("failed"));
    // Each has its option, the path that is asked for, and what is charged in the end.
    const cases = {
      lower: [{ settle: () => 1 }, "200", 1],
      same: [{ settle: async () => 9 }, "200", 9],
      nothing: [{ settle: () => undefined }, "throw", 9],
      "settle fails": [{ settle: fails }, "200", 9],
      "bad cost": [{ settle: () => -1 }, "200", 9],
      kept: [{ count: "successes" }, "200", 9],
      refunded: [{ count: "successes" }, "throw", 0],
      "count fails": [{ count: fails }, "200", 9],
      left: [{ count: "failures" }, "200", 9],
    };
    const names = Object.keys(cases);
    const list = names.map((name) => ({
      limiter,
      key,
      cost: 9,
      skip: (req) => key(req) !== name,
      ...cases[name][0],
    }));
    const site = await startSite(t, framework, undefined, list);
    const client = new AbortController();
    const replies = names.map((name) =>
      fetch(`${site.url}/${cases[name][1]}/held`, {
        headers: { "x-key": name },
        signal: name === "left" ? client.signal : null,
      }).then(
        (reply) => reply.text(),
        () => {},
      ),
    );
    await until(() => site.handled.length === names.length, "the handlers");
    for (const name of names) assert.deepEqual(await count(name), { used: 9, reserved: 9 }, name);
    assert.deepEqual(mails, []);

    // Its handler is still running, but nothing can change the charge of a client that left.
    client.abort();
    assert.equal((await ended("left")).used, 9);
    site.held.open();
    await Promise.all(replies);
    for (const name of names) assert.equal((await ended(name)).used, cases[name][2], name);
    const charged = names.filter((name) => cases[name][2] === 9);
    await until(() => mails.length >= charged.length, "the mails");
    assert.deepEqual(mails.map(([name]) => name).sort(), charged.sort());
  });
}

test("every host refuses the limiter's own options beside it, and what is not a limiter", (t) => {
  stderrOf(t);
  const { limiter } = planOn(memoryStore());
  const own =
    `window max algorithm burst unit per concurrent ttl period anchor timeZone overage thresholds limits
    lockout name ipv6Subnet store onStoreError lease overshoot onThreshold`.split(/\s+/);
  for (const { rateLimit } of [...Object.values(hosts), { rateLimit: forCooper }]) {
    for (const option of own) {
      assert.throws(() => rateLimit({ limiter, [option]: 1 }), { option, message: /limiter is set too/ });
      rateLimit({ limiter, [option]: undefined });
    }
    for (const other of [{ ...limiter }, "api", Promise.resolve(limiter), rateLimit({ limiter })])
      assert.throws(() => rateLimit({ limiter: other }), { option: "limiter", message: /createLimiter/ });
  }
  assert.throws(() => forCooper({ limiter: undefined }), { message: /^limiter is missing/ });
});

/** The other options are read in the path that all hosts share, so one host shows them. */
function routeWith(options, handler = () => new Response()) {
  const limit = forFetch({ key: () => "a", ...options });
  const request = (init) => new Request("http://app.example/", init);
  const call = (headers, signal) => limit(handler)(request({ headers, signal }));
  const statuses = (count, headers) => inTurn(count, async () => (await call(headers)).status);
  return { call, statuses, usage: (options) => limit.usage(request(), options) };
}

test("with a limiter, a number stays a number for its functions, and an address is { ip }", async () => {
  const [asked, ip] = [[], "2001:db8::7"];
  const limiter = createLimiter({
    name: "keys",
    window: LONG,
    max: (key) => asked.push(key) && 9,
    store: memoryStore(),
  });
  for (const key of [() => 0, undefined, (_, ip) => ip])
    await routeWith({ limiter, key, ipHeader: "x-real-ip" }).call({ "x-real-ip": ip });
  assert.deepEqual(asked, [0, { ip }, { ip }]);
  assert.deepEqual([(await limiter.peek(0)).remaining, (await limiter.peek({ ip })).remaining], [8, 7]);
});

test("with a limiter, a failed key or lookup fails the request and usage, and charges nothing", async () => {
  const max = (key) => ({ a: 10, b: "many" })[key] ?? Promise.reject(new Error("no such plan"));
  const { limiter, count } = planOn(memoryStore(), { max });
  for (const [key, message] of [
    [undefined, /^key returned undefined.*With limiter/],
    [null, /^key returned null/],
    ["", /^key returned ""/],
    [{}, /^key returned an object/],
    ["b", /max returned "many"/],
    ["c", /no such plan/],
  ]) {
    const { call, usage } = routeWith({ limiter, key: async () => key }, assert.fail);
    await assert.rejects(call(), { message });
    await assert.rejects(usage(), { message });
  }
  assert.deepEqual(await routeWith({ limiter, key: () => null, skip: () => true }).statuses(1), [200]);
  assert.equal((await count("a")).used, 0);
  assert.equal((await limiter.usage("b", { max: 1 }))[0].used, 0);
});

test("with a limiter, cost and by follow its tiers, and the options of a refusal get the request", async (t) => {
  stderrOf(t);
  const limits = [{ window: LONG, max: 10, unit: "tokens", per: "user" }];
  const limiter = createLimiter({ name: "parts", limits, lockout: "manual", store: memoryStore() });
  const by = { user: (request) => request.headers.get("x-user") };
  assert.throws(() => routeWith({ limiter, by }), { option: "cost" });
  assert.throws(() => routeWith({ limiter, cost: { tokens: 1 } }), { option: "by.user" });
  const options = { limiter, by, cost: { tokens: 6 } };
  const ann = { "x-user": "ann" };
  const route = routeWith({ ...options, headers: "legacy", message: (request) => `No, ${by.user(request)}` });
  assert.equal((await route.call(ann)).headers.get("x-ratelimit-remaining"), "4");
  assert.equal(await (await route.call(ann)).text(), "No, ann");
  const handler = (request) => new Response(by.user(request), { status: 402 });
  assert.deepEqual(await routeWith({ ...options, handler }).statuses(1, ann), [402]);
  await limiter.block("a", "1h");
  assert.deepEqual(await route.statuses(1, { "x-user": "bob" }), [429]);
});

test("a shadow middleware spends its limiter's budget, and the limiter itself goes on refusing", async () => {
  const { limiter, count, mails } = planOn(memoryStore(), { thresholds: ["refused"] });
  assert.deepEqual(await routeWith({ limiter, cost: 6, shadow: true }).statuses(2), [200, 200]);
  assert.deepEqual(mails, [["a", "refused"]]);
  assert.deepEqual([(await count("a")).used, (await limiter.consume("a", { cost: 6 })).allowed], [6, false]);
});

test("a middleware follows its limiter's onStoreError, ipv6Subnet, lease and overshoot", async (t) => {
  stderrOf(t);
  const down = await started(t, startProxy(redis.port, { request: dropLink }));
  const store = storeFor(t, redis.url);
  const sourceOf = (request) => new Response(request.rateLimit.source);
  const denying = limiterOn(storeFor(t, down.url), { onStoreError: "deny" });
  assert.deepEqual(await routeWith({ limiter: denying }).statuses(1), [429]);

  const limiter = limiterOn(store, { max: 1, ipv6Subnet: 32 });
  const { statuses } = routeWith({ limiter, key: undefined, ipHeader: "x-real-ip" });
  const from = (ip) => statuses(1, { "x-real-ip": ip });
  assert.deepEqual([await from("2001:db8:1::1"), await from("2001:db8:2::1")], [[200], [429]]);

  for (const [source, options] of Object.entries({ lease: { lease: true }, estimate: { overshoot: 5 } })) {
    const { call } = routeWith({ limiter: limiterOn(store, { max: 1e9, ...options }) }, sourceOf);
    await until(async () => (await together(50, async () => (await call()).text())).includes(source), source);
  }
});

test("a request waits for a slot that its limiter holds, and reserves when it is admitted", async () => {
  const limits = [{ concurrent: 1 }, { period: "year", max: 9 }];
  const limiter = createLimiter({ name: "slots", limits, store: memoryStore() });
  const quota = async () => (await limiter.usage("a"))[1];
  const hold = await limiter.consume("a");
  const reply = routeWith({ limiter, wait: "1m", settle: () => 3 }, async () =>
    Response.json(await quota()),
  ).call();
  await limiter.release(hold);
  assert.equal((await (await reply).json()).reserved, 1);
  await until(async () => (await quota()).reserved === 0, "the settlement");
  assert.equal((await quota()).used, 4);
});

test("a middleware with its own period reserves too, and one with neither settle nor count does not", async () => {
  for (const [options, reserved] of [
    [{ count: "successes" }, 1],
    [{ settle: () => 1, max: () => 5 }, 1],
    [{ count: "all" }, 0],
  ]) {
    const own = { name: "own", period: "year", max: 5, store: memoryStore(), ...options };
    const route = routeWith(own, async () => Response.json(await route.usage()));
    assert.equal((await (await route.call()).json())[0].reserved, reserved);
    await until(async () => (await route.usage())[0].reserved === 0, "the reservation's end");
  }
});

test("a request's decision can be settled by hand, before its reservation has become the cost or after", async (t) => {
  const { limiter, count, ended } = planOn(storeFor(t, redis.url));
  const options = { limiter, cost: 3, count: "successes" };
  const other = await limiter.consume("a", { cost: 2, reserve: true });
  const decisions = [];
  await routeWith(options, async (request) =>
    Response.json(await limiter.settle(request.rateLimit, 1)),
  ).call();
  await routeWith(options, (request) => Response.json(decisions.push(request.rateLimit))).call();
  await until(async () => (await count("a")).reserved === 2, "the reservation's end");
  assert.equal(await limiter.settle(decisions[0], 2), true);
  assert.deepEqual(await count("a"), { used: 5, reserved: 2 });
  await limiter.refund(other);
  assert.equal((await ended("a")).used, 3);
});

test("a handler that never ends after its client has left is charged its estimate after ttl", async () => {
  const limits = [
    { period: "year", max: 9 },
    { concurrent: 1, ttl: "100ms" },
  ];
  const limiter = createLimiter({ name: "stuck", limits, store: memoryStore() });
  const [stuck, client] = [gate(), new AbortController()];
  void routeWith({ limiter, cost: 4, settle: assert.fail }, stuck.wait).call({}, client.signal);
  await stuck.reached;
  client.abort();
  await until(async () => (await limiter.usage("a"))[0].reserved === 0, "the reservation's end");
  assert.equal((await limiter.usage("a"))[0].used, 4);
});

test("once the limiter's store is closed, a request fails, and one in flight ends quietly", async (t) => {
  const [store, slow, stderr] = [storeFor(t, redis.url), gate(), stderrOf(t)];
  const { limiter } = planOn(store);
  const route = routeWith({ limiter, count: "successes" }, () => slow.wait().then(() => new Response()));
  const reply = route.call();
  await slow.reached;
  await store.close();
  slow.open();
  assert.equal((await reply).status, 200);
  for (const call of [route.call, route.usage, routeWith({ limiter }).call])
    await assert.rejects(call(), { code: "ERR_RATE_LIMIT_CLOSED" });
  assert.deepEqual(codesIn(stderr), []);
});

test("under Cooper, routes and handlers share one limiter, and a request that throws keeps its estimate", async (t) => {
  const api = `
    const mails = [], key = (req) => req.headers["x-api-key"];
    const plan = createLimiter({ name: "cooper", period: "year", max: async (id) => ({ acme: 10 })[id], thresholds: [0.8],
      onThreshold: (id) => mails.push(id), store: redisStore({ timeout: "10s" }) });
    const count = async () => (await plan.usage("acme")).map(({ used, reserved }) => [used, reserved, ...mails])[0];
    const metered = rateLimit({ limiter: plan, key, cost: 8, settle: (_, { failed }) => (failed ? undefined : 1) });
    export const work = route("/work", [metered], count);
    export const fail = route("/fail", [metered], () => Promise.reject(new Error("failed")));
    export const other = route("/other", [rateLimit({ limiter: plan, key }), (req) => metered.usage(req)]);
    export const page = route("/page", [], count);`;
  const { call, statuses } = startWorker(t, app({ api }), { url: redis.url });
  const acme = { headers: { "x-api-key": "acme" } };
  const shows = (count) => until(async () => String((await call("api.page")).result) === count, count);
  assert.deepEqual((await call("api.work", acme)).result, [8, 8]);
  await shows("1,0");
  assert.equal((await call("api.fail", acme)).status, 500);
  await shows("9,0,acme");
  assert.equal((await call("api.other", acme)).result[0].used, 10);
  assert.deepEqual(await statuses("api.work", [acme]), [429]);
  assert.match((await call("api.work", { input: acme })).error.message, /^key returned undefined/);
});
