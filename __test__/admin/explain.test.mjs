// `store.explain` says what the next check will say, and changes nothing.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import fc from "fast-check";
import { createLimiter, memoryStore } from "../../dist/index.js";
import { freshName, inTurn, LONG, started, stderrOf, storeFor } from "../support/kit.mjs";
import { underAcl } from "../support/rules.mjs";
import { startCluster, startRedis, startSentinel } from "../support/servers.mjs";
import { SEED, sweep } from "../support/sweep.mjs";

const redis = await startRedis();
after(redis.stop);
const onRedis = {
  url: redis.url,
  timeout: "10s",
  ...(await underAcl(
    [redis],
    "+zadd",
    "+zrem",
    "+zcard",
    "+zcount",
    "+zrange",
    "+zremrangebyscore",
    "+pttl",
  )),
};
const START = Date.UTC(2030, 0, 10);

function inMemory(t) {
  const clock = { now: START };
  const store = memoryStore({ clock: () => clock.now });
  t.after(() => store.close());
  return { store, clock };
}

const KEYS = ["acme", "b c", { ip: "203.0.113.7" }, { ip: "2001:db8::1" }];
const CLIENTS = [...KEYS, { ip: "203.0.113.0/24" }, { ip: "2001:db8::/32" }];
const small = fc.integer({ min: 0, max: 4 });
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined });
const kinds = [
  { window: LONG },
  { window: LONG, algorithm: "sliding-log", name: "log" },
  { window: LONG, algorithm: "sliding-window" },
  { window: LONG, algorithm: "token-bucket", burst: 3 },
  { window: LONG, algorithm: "first-request-window" },
  { window: "299d", per: "user" },
  { period: "year" },
  { period: "year", name: "anchored", anchor: "2020-02-29", overage: 1 },
  { concurrent: true },
];
const tiers = fc.uniqueArray(fc.tuple(fc.constantFrom(...kinds), small, fc.boolean()), {
  selector: ([kind]) => kind,
  minLength: 1,
  maxLength: 3,
});
const step = fc.record({
  action: fc.constantFrom(
    "consume",
    "consume",
    "consume",
    "ban",
    "exempt",
    "override",
    "lift",
    "reset",
    "block",
  ),
  key: fc.constantFrom(...KEYS),
  client: fc.constantFrom(...CLIENTS),
  user: fc.constantFrom("ann", "bob"),
  number: small,
});
const cases = fc.record({
  tiers,
  lockout: maybe(fc.constantFrom("1h", "manual", ["1h", "2h"])),
  steps: fc.array(step, { minLength: 5, maxLength: 25 }),
});

async function requireAgreement(store, { tiers, lockout, steps }, seen) {
  const [name, rules, held] = [freshName(), [], []];
  const limits = tiers.map(([{ concurrent, ...kind }, max, isFunction]) => ({
    ...kind,
    [concurrent ? "concurrent" : "max"]: isFunction ? () => max : max,
  }));
  const limiter = createLimiter({ name, store, limits, lockout });
  const byOf = (user) => (limits.some((tier) => tier.per) ? { by: { user } } : {});
  held.push(await limiter.consume("first", byOf("ann")));
  for (const { action, key, client, user, number } of steps) {
    const options = byOf(user);
    const usage = await limiter.usage(key, options);
    const rule = { type: action, client, limiter: name };
    if (action === "ban" || action === "exempt") rules.push(await store.rules.add(rule));
    if (action === "override")
      rules.push(await store.rules.add({ ...rule, tier: usage[number % usage.length].name, max: number }));
    if (action === "lift" && rules.length > 0) await store.rules.remove(rules.shift().id);
    if (action === "reset" && lockout) await limiter.reset(key);
    if (action === "block" && lockout) await limiter.block(key, "1h");

    const before = await limiter.usage(key, options);
    const [explained, ...others] = await store.explain(key, { limiter: name, ...options });
    const figures = (tier, place) => [
      tier.name,
      tier.used,
      explained.tiers[place].limit === null || tier.limit,
    ];
    assert.deepEqual([explained.tiers.map(figures), others], [before.map(figures), []]);
    assert.deepEqual((await limiter.usage(key, options)).map(figures), before.map(figures));
    const decision = await limiter.consume(key, options);
    held.push(decision);
    if (explained.allowed !== null) assert.equal(decision.allowed, explained.allowed);
    if (explained.refusedBy !== null) assert.deepEqual(decision.refusedBy, explained.refusedBy);
    if (tiers.every(([, , isFunction]) => !isFunction))
      assert.deepEqual(
        [explained.allowed, explained.refusedBy],
        [decision.allowed, decision.refusedBy ?? null],
      );
    seen.add(explained.refusedBy?.cause ?? explained.allowed);
  }
  for (const { id } of rules) await store.rules.remove(id);
  await Promise.all(held.map((decision) => limiter.release(decision)));
}

for (const [where, open, runs] of [
  ["in memory", (t) => inMemory(t).store, 120],
  ["on Redis, without SCAN", (t) => storeFor(t, onRedis), 30],
  [
    "on Redis with plain keys",
    (t) => storeFor(t, { ...onRedis, hashKeys: false, prefix: "cooper:rl:plain" }),
    30,
  ],
]) {
  test(`${where}, the next check has the verdict and the cause that explain gives`, async (t) => {
    const [store, seen] = [open(t), new Set()];
    const property = fc.asyncProperty(cases, (drawn) => requireAgreement(store, drawn, seen));
    await fc.assert(property, { seed: SEED, numRuns: sweep(runs, 190) });
    for (const each of [true, null, "tier", "lock", "rule"]) assert(seen.has(each), `no case gave ${each}`);
  });
}

for (const [where, setUp] of [
  ["a cluster", async (t) => ({ cluster: (await started(t, startCluster())).urls })],
  [
    "Sentinel",
    async (t) => ({ sentinel: { name: "main", nodes: [(await started(t, startSentinel())).sentinel.url] } }),
  ],
]) {
  test(`on ${where}, another process explains a client by what activity has stored`, async (t) => {
    const options = await setUp(t);
    const [app, operator] = ["10s", "11s"].map((timeout) => storeFor(t, { ...options, timeout }));
    const limits = [
      { name: "burst", window: LONG, max: 50 },
      { name: "quota", period: "year", max: () => 2, anchor: () => "2020-03-01" },
    ];
    const limiter = createLimiter({ name: "api", store: app, limits });
    await inTurn(2, () => limiter.consume("acme"));
    await app.activity();
    const [{ tiers, ...verdict }] = await operator.explain("acme");
    assert.deepEqual(verdict, {
      limiter: "api",
      allowed: false,
      refusedBy: { cause: "tier", tier: "quota" },
      lockedUntil: null,
      lockStep: null,
      rules: [],
      missingParts: [],
      shadow: false,
    });
    assert.deepEqual(tiers[1], (await limiter.usage("acme"))[1]);
    assert.deepEqual([tiers[0].used, tiers[0].limit], [2, 50]);
    const [stranger] = await operator.explain("nobody");
    assert.deepEqual(
      [stranger.allowed, stranger.tiers[1].limit, stranger.tiers[1].resetsAt],
      [null, null, null],
    );
  });
}

test("without ip or by, it leaves out the rules for addresses and the parts", async (t) => {
  const { store } = inMemory(t);
  const limits = [
    { window: "1h", max: 9 },
    { window: "1h", max: 1, per: "user" },
  ];
  await createLimiter({ name: "api", store, limits }).consume("acme", { by: { user: 7 } });
  const ban = await store.rules.add({ type: "ban", client: { ip: "10.0.0.0/8" } });
  const [[plain], [withPart], [withAddress]] = await Promise.all(
    [{}, { by: { user: 7 } }, { ip: " 10.1.2.3 " }].map((options) => store.explain("acme", options)),
  );
  assert.deepEqual(
    [plain.allowed, plain.missingParts, plain.tiers.length, plain.rules],
    [true, ["user"], 1, []],
  );
  assert.deepEqual(withPart.refusedBy, { cause: "tier", tier: "1h@user" });
  assert.deepEqual([withAddress.refusedBy, withAddress.rules], [{ cause: "rule", rule: ban.id }, [ban]]);
  await assert.rejects(
    store.explain("acme", { ip: "10.0.0.0/8" }),
    /ip is "10.0.0.0\/8": it is not one address/,
  );
});

test("a max that has changed is unknown while both are in use, and known a minute later", async (t) => {
  const { store, clock } = inMemory(t);
  const [old, deployed] = [1, 5].map((max) => createLimiter({ name: "api", store, window: "1d", max }));
  const limit = async () =>
    (await store.explain("acme")).map(({ tiers, allowed }) => [tiers[0].limit, allowed]);
  await old.consume("acme");
  assert.deepEqual(await limit(), [[1, false]]);
  await deployed.consume("other");
  assert.deepEqual(await limit(), [[null, null]]);
  clock.now += 61_000;
  await deployed.consume("other");
  assert.deepEqual(await limit(), [[5, true]]);
});

test("once a call has given its own max, only a stored limit is taken", async (t) => {
  const { store } = inMemory(t);
  const limiter = createLimiter({ name: "api", store, period: "month", max: 1 });
  await limiter.consume("acme", { max: 500 });
  const limits = await Promise.all(
    ["acme", "other"].map(async (key) => (await store.explain(key))[0].tiers[0].limit),
  );
  assert.deepEqual(limits, [500, null]);
});

test("a store with no activity explains its own limiters, and one that is down says so", async (t) => {
  const [server] = [await started(t, startRedis()), stderrOf(t)];
  const store = storeFor(t, { url: server.url, activity: false });
  const limiter = createLimiter({ name: "api", store, window: LONG, max: 3, lockout: "manual" });
  await limiter.block("acme", "1h");
  const [{ refusedBy, lockedUntil }] = await store.explain("acme");
  assert.deepEqual([refusedBy, Math.round((lockedUntil - Date.now()) / 600_000)], [{ cause: "lock" }, 6]);
  await server.stop();
  await assert.rejects(store.explain("acme"), { code: "ERR_RATE_LIMIT_UNAVAILABLE" });
  assert.equal((await limiter.peek("acme")).allowed, false);
});

test("whoever is refused now comes first, in every span", async (t) => {
  const { store, clock } = inMemory(t);
  const limiter = createLimiter({ name: "api", store, window: "1d", max: 0 });
  await inTurn(1200, (n) => limiter.consume({ ip: `10.0.0.${n % 12}` }));
  clock.now += 5 * 60_000;
  await limiter.consume({ ip: "10.9.9.9" });
  for (const since of ["15m", "2d"]) {
    const [{ mostRefused }] = await store.activity({ since });
    assert.deepEqual([mostRefused[0], mostRefused.length], [{ id: "10.9.9.9", count: 1 }, 10]);
  }
});
