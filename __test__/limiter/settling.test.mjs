// `settle`.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { ALGORITHMS, LONG, limiterOn, stderrOf, storeFor } from "../support/kit.mjs";
import { startCluster, startRedis } from "../support/servers.mjs";

const [redis, cluster] = await Promise.all([startRedis(), startCluster()]);
after(() => Promise.all([redis.stop(), cluster.stop()]));
const left = async (limiter) => (await limiter.peek("k")).remaining;

function onClock(algorithm) {
  const clock = { now: 6_000_000 };
  return [limiterOn(memoryStore({ clock: () => clock.now }), { window: "1m", max: 10, algorithm }), clock];
}

for (const algorithm of ALGORITHMS) {
  for (const [where, open] of [
    ["in memory", () => memoryStore()],
    ["on Redis", (t) => storeFor(t, redis.url)],
    ["on a cluster", (t) => storeFor(t, { cluster: cluster.urls })],
  ]) {
    test(`${algorithm} ${where}: less is returned and more is charged, once`, async (t) => {
      const limiter = limiterOn(open(t), { max: 10, algorithm });
      const first = await limiter.consume("k", { cost: 10 });
      const refused = await limiter.consume("k");
      assert.deepEqual(
        [await limiter.settle(refused, 5), await limiter.settle({ ...first }, 5)],
        [false, false],
      );
      assert.deepEqual(
        [await limiter.settle(first, 2), await limiter.settle(first, 0), await limiter.refund(first)],
        [true, false, false],
      );
      const [second, third] = [await limiter.consume("k", { cost: 3 }), await limiter.consume("k")];
      assert.equal(third.remaining, 4);
      await limiter.settle(third, 7);
      assert.deepEqual([(await limiter.consume("k")).allowed, await left(limiter)], [false, 0]);
      await limiter.refund(second);
      assert.equal(await left(limiter), 1);
    });
  }

  test(`${algorithm}: the wait under a debt is exact`, async () => {
    for (const cost of [11, 37, 1000]) {
      const [limiter, clock] = onClock(algorithm);
      clock.now += 7000;
      const decision = await limiter.consume("k");
      clock.now += 1234;
      await limiter.settle(decision, cost);
      const { retryAfterMs } = await limiter.consume("k", { cost: 3 });
      clock.now += retryAfterMs - 1;
      assert.equal((await limiter.consume("k", { cost: 3 })).retryAfterMs, 1);
      clock.now += 1;
      assert((await limiter.consume("k", { cost: 3 })).allowed);
    }
  });

  test(`${algorithm}: after the window has turned, less returns nothing and more is charged now`, async () => {
    const [limiter, clock] = onClock(algorithm);
    const [over, under] = [await limiter.consume("k", { cost: 5 }), await limiter.consume("k")];
    clock.now += 180_000;
    await limiter.consume("k", { cost: 2 });
    await limiter.settle(over, 0);
    await limiter.settle(under, 4);
    assert.equal(await left(limiter), 5);
  });
}

test("one settlement adds at most 10,000 entries to a log, which keeps 20,000", async (t) => {
  const limiter = limiterOn(storeFor(t, redis.url), { name: "log", algorithm: "sliding-log" });
  const decisions = await Promise.all([1, 2, 3].map(() => limiter.consume("k")));
  const [key] = await redis.admin.keys("*:log~*");
  for (const length of [10_003, 20_000, 20_000]) {
    await limiter.settle(decisions.pop(), 1e12);
    assert.equal(await redis.admin.llen(key), length);
  }
});

test("a unit that is left out stays, and a bad cost leaves the decision to be settled", async () => {
  const tokens = { window: LONG, max: 100, unit: "tokens" };
  const limiter = limiterOn(memoryStore(), { limits: [{ window: LONG, max: 9 }, tokens] });
  const decision = await limiter.consume("k", { cost: { requests: 2, tokens: 10 } });
  for (const cost of [undefined, -1, Number.NaN, { token: 5 }, { tokens: 1.5 }])
    await assert.rejects(limiter.settle(decision, cost), { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT" });
  await limiter.settle(decision, { tokens: 30 });
  assert.deepEqual(
    (await limiter.peek("k")).tiers.map((tier) => tier.remaining),
    [7, 70],
  );

  const only = limiterOn(memoryStore(), tokens);
  await assert.rejects(only.settle(await only.consume("k", { cost: { tokens: 1 } }), 50), /tokens: 100/);
});

test('in an outage "local" charges a debt here, and "allow" goes on admitting', async (t) => {
  stderrOf(t);
  const down = await startRedis();
  t.after(down.stop);
  const store = storeFor(t, down.url);
  const [local, allow] = ["local", "allow"].map((onStoreError) => limiterOn(store, { onStoreError }));
  const earlier = await local.consume("earlier");
  await down.stop();
  for (const limiter of [local, allow]) await limiter.settle(await limiter.consume("k"), 50);
  await local.settle(earlier, 50);
  const decisions = await Promise.all([local.consume("k"), local.consume("earlier"), allow.consume("k")]);
  assert.deepEqual(
    decisions.map((each) => each.allowed),
    [false, false, true],
  );
});
