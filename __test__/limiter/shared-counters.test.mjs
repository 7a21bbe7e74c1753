// Several limiters of one process on one counter, and the order of calls on a key.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { admitted, freshName, inTurn, LONG, limiterOn, storeFor, together } from "../support/kit.mjs";
import { placesWith, watch } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

const TIER = { name: "quota", window: LONG, max: 10 };
const usedOf = async (limiter, key = "k") =>
  (await limiter.usage(key)).find(({ name }) => name === "quota").used;

/** Two limiters with different policies, which have one tier in common. */
function pairOn(store, tier = TIER, options = {}) {
  const name = freshName();
  return [
    limiterOn(store, { name, limits: [{ window: "200d", max: 1e6 }, tier], ...options }),
    limiterOn(store, { name, limits: [tier] }),
  ];
}

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    for (const tier of [TIER, { name: "quota", period: "year", max: 10 }]) {
      const kind = tier.period ? "a period" : "a window";

      test(`a reset of ${kind} by one limiter admits the other's client at once`, async (t) => {
        const [api, billing] = pairOn(open(t), tier);
        assert.equal(admitted(await inTurn(13, () => api.consume("k"))), 10);
        await billing.reset("k", { tier: "quota" });
        assert.equal((await api.consume("k")).allowed, true);
      });

      test(`a reset of ${kind} by one limiter voids the other's earlier refund`, async (t) => {
        const [api, billing] = pairOn(open(t), tier);
        const earlier = await api.consume("k", { cost: 5 });
        await billing.reset("k", { tier: "quota" });
        await api.consume("k", { cost: 3 });
        await api.refund(earlier);
        assert.equal(await usedOf(billing), 3);
      });
    }

    test("calls of one tick take effect in order, whichever limiter makes them", async (t) => {
      const store = open(t);
      // Which of two policies sorts first is random, so each round has a new name.
      const used = await inTurn(20, async () => {
        const [api, billing] = pairOn(store);
        await Promise.all([
          api.consume("k", { cost: 2 }),
          billing.reset("k", { tier: "quota" }),
          api.consume("k", { cost: 2 }),
        ]);
        return usedOf(billing);
      });
      assert.deepEqual(new Set(used), new Set([2]));
    });

    test("a refund through one limiter lifts the other's refusal", async (t) => {
      const [api, billing] = pairOn(open(t));
      const all = await billing.consume("k", { cost: 10 });
      assert.equal(admitted(await inTurn(2, () => api.consume("k"))), 0);
      await billing.refund(all);
      assert.equal((await api.consume("k")).allowed, true);
    });

    test("a reset through one limiter wakes the other's waiter", async (t) => {
      const [api, billing] = pairOn(open(t));
      await api.consume("k", { cost: 10 });
      const waiting = api.wait("k");
      await api.peek("k");
      await billing.reset("k", { tier: "quota" });
      // The waiter's try was made before this call, and so comes before it.
      assert.equal(await usedOf(billing), 1);
      assert.equal((await waiting).allowed, true);
    });
  });
}

test("a reset does not pass the checks that wait in a backlog", async (t) => {
  const limiter = limiterOn(storeFor(t, redis.url), { max: 1e6 });
  await limiter.consume("k");
  const checks = together(20_000, () => limiter.consume("k"));
  await Promise.all([checks, limiter.reset("k")]);
  assert.equal((await limiter.usage("k"))[0].used, 0);
});

describe("limiters with and without overshoot on one counter admit exactly max", () => {
  const CASES = {
    "one policy": (store, name) =>
      [{ overshoot: 5 }, {}].map((options) => () => limiterOn(store, { name, max: 10, ...options })),
    "a named tier": (store, name) => [
      () => limiterOn(store, { name, limits: [{ window: "200d", max: 1e6 }, TIER], overshoot: 5 }),
      () => limiterOn(store, { name, limits: [TIER] }),
    ],
  };
  for (const [what, makers] of Object.entries(CASES)) {
    test(`with ${what}`, async (t) => {
      const [estimating, exact] = makers(storeFor(t, redis.url), freshName()).map((make) => make());
      await estimating.consume("k");
      const decisions = [
        ...(await inTurn(8, () => exact.consume("k"))),
        ...(await together(9, () => estimating.consume("k"))),
      ];
      assert.equal(1 + admitted(decisions), 10);
    });

    test(`with ${what}, when the one with overshoot is made later`, async (t) => {
      const [makeEstimating, makeExact] = makers(storeFor(t, redis.url), freshName());
      const exact = makeExact();
      assert.equal(admitted(await inTurn(9, () => exact.consume("k"))), 9);
      const estimating = makeEstimating();
      assert.equal(admitted(await together(9, () => estimating.consume("k"))), 1);
    });
  }
});

test("one limiter's share of a named tier refuses nobody through another", async (t) => {
  const [leased, billing] = pairOn(storeFor(t, redis.url), { ...TIER, max: 10_000 }, { lease: true });
  let used = 0;
  await until(async () => ++used && (await leased.consume("k")).source === "lease", "a share");
  // A share that was on its way goes back when it comes.
  await until(async () => (await usedOf(billing)) === used, "the share's return");
  assert.equal((await billing.consume("k", { cost: 10_000 - used })).allowed, true);
});

test("a small waiter is never charged while a large one before it is refused", async (t) => {
  const limiter = limiterOn(storeFor(t, redis.url), { max: 10 });
  await limiter.consume("k", { cost: 7 });
  const controller = new AbortController();
  const waits = [5, 1].map((cost) => watch(limiter.wait("k", { cost, signal: controller.signal })));
  await inTurn(3, async () => assert.equal((await limiter.usage("k"))[0].used, 7));
  assert.deepEqual(waits, [{ done: false }, { done: false }]);
  controller.abort();
});
