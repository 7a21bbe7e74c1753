// The limiter's API on each store and topology. src/store/tests covers the algorithms to the millisecond.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { memoryStore, redisStore } from "cooper-rate-limit";
import {
  ALGORITHMS,
  admitted,
  freshName,
  inTurn,
  LONG,
  limiterOn,
  sleep,
  storeFor,
  together,
} from "../support/kit.mjs";
import { startCluster, startRedis, startSentinel } from "../support/servers.mjs";

const [redis, cluster, watched] = await Promise.all([startRedis(), startCluster(), startSentinel()]);
const stores = {
  memory: memoryStore(),
  redis: redisStore({ url: redis.url, timeout: "10s" }),
  cluster: redisStore({ cluster: cluster.urls, timeout: "10s" }),
  sentinel: redisStore({ sentinel: { name: "main", nodes: [watched.sentinel.url] }, timeout: "10s" }),
};
after(async () => {
  await Promise.all(Object.values(stores).map((store) => store.close()));
  await Promise.all([redis.stop(), cluster.stop(), watched.stop()]);
});

const remaining = async (limiter, key = "a") => (await limiter.peek(key)).remaining;

for (const [where, store] of Object.entries(stores)) {
  describe(`on ${where}`, () => {
    for (const algorithm of ALGORITHMS) {
      test(`${algorithm}: of 1,000 checks at once, exactly max pass, in order`, async () => {
        const limiter = limiterOn(store, { algorithm });
        const decisions = await together(1000, () => limiter.consume("a"));
        assert.equal(admitted(decisions), 5);
        assert.deepEqual(
          decisions.slice(0, 6).map((decision) => decision.remaining),
          [4, 3, 2, 1, 0, 0],
        );
      });

      test(`${algorithm}: a refusal spends nothing, and a refund works once`, async () => {
        const limiter = limiterOn(store, { algorithm, max: 10 });
        const decisions = await inTurn(3, (n) => limiter.consume("a", { cost: [8, 5, 1][n] }));
        assert.deepEqual(
          decisions.map((decision) => decision.allowed),
          [true, false, true],
        );
        const refunds = [{ ...decisions[0] }, decisions[0], decisions[0], decisions[1]];
        assert.deepEqual(await inTurn(4, (n) => limiter.refund(refunds[n])), [false, true, false, false]);
        assert.equal(await remaining(limiter), 9);
      });

      test(`${algorithm}: a retry after the stated wait passes`, async () => {
        const limiter = limiterOn(store, { algorithm, window: "200ms", max: 2 });
        let refusal;
        do refusal = await limiter.consume("a");
        while (refusal.allowed);
        // Node's timers may fire a millisecond early.
        await sleep(refusal.retryAfterMs + 2);
        assert.equal((await limiter.consume("a")).allowed, true);
      });
    }

    test("a decision is a plain object", async () => {
      const decision = await limiterOn(store, { algorithm: "sliding-log", window: "1m" }).consume("a");
      assert.deepEqual(decision, {
        allowed: true,
        limit: 5,
        remaining: 4,
        resetMs: 60_000,
        retryAfterMs: 0,
        source: "store",
      });
    });

    test("limiters of every kind share a batch and count apart", async () => {
      const limiters = [...ALGORITHMS.map((algorithm) => ({ algorithm })), { lockout: "1m" }, {}].map(
        (options) => limiterOn(store, options),
      );
      const kinds = limiters.length;
      const decisions = await together(kinds * 50 * 7, (n) =>
        limiters[n % kinds].consume(`k${Math.floor(n / kinds) % 50}`),
      );
      assert.equal(admitted(decisions), kinds * 50 * 5);
    });

    test("tiers are all charged or none, and the decision shows the tightest and the longest wait", async () => {
      const limits = [
        { window: LONG, max: 100 },
        { window: "1h", max: 1, algorithm: "sliding-log" },
      ];
      const limiter = limiterOn(store, { limits });
      const decisions = await together(5, () => limiter.consume("a"));
      const { tiers, ...overall } = decisions[4];
      assert.deepEqual(
        tiers.map((tier) => [tier.remaining, tier.retryAfterMs > 0]),
        [
          [99, false],
          [0, true],
        ],
      );
      const refusedBy = { cause: "tier", tier: "1h.sl" };
      assert.deepEqual(overall, { ...tiers[1], allowed: false, source: "store", refusedBy });
      assert.equal((await limiter.consume("a", { max: [1, 1] })).retryAfterMs > 3_600_000, true);
      await limiter.refund(decisions[0]);
      assert.deepEqual(
        (await limiter.peek("a")).tiers.map((tier) => tier.remaining),
        [100, 1],
      );
    });

    test("a max given with the check applies to what is already spent", async () => {
      const limiter = limiterOn(store);
      await limiter.consume("a", { cost: 5 });
      assert.equal((await limiter.consume("a")).allowed, false);
      assert.equal((await limiter.consume("a", { max: 8 })).remaining, 2);
      assert.equal((await limiter.peek("a", { max: "6" })).allowed, false);
    });

    test("a lockout outlasts the window, until a reset", async () => {
      const limiter = limiterOn(store, { window: "100ms", max: 1, lockout: "1h" });
      await together(3, () => limiter.consume("a"));
      await sleep(120);
      assert((await limiter.consume("a")).retryAfterMs > 3_500_000);
      assert.equal(await limiter.reset("a"), true);
      assert.equal((await limiter.consume("a")).allowed, true);
    });

    test("block refuses one key for its duration", async () => {
      const limiter = limiterOn(store, { lockout: "1m" });
      assert.equal(await limiter.block({ ip: "2001:db8::1" }, "2 days"), true);
      assert((await limiter.consume({ ip: "2001:db8:0:2::9" })).retryAfterMs > 86_400_000);
      assert.equal((await limiter.consume("2001:db8::1")).allowed, true);
    });

    test("a refund reaches neither the next window nor what was spent after a reset", async () => {
      const brief = limiterOn(store, { window: "500ms" });
      const early = await brief.consume("a");
      await sleep(early.resetMs + 2);
      await brief.consume("a");
      assert.equal(await brief.refund(early), false);
      const limiter = limiterOn(store);
      const wiped = await limiter.consume("a");
      await limiter.reset("a");
      await limiter.consume("a");
      assert.equal(await limiter.refund(wiped), false);
      assert.equal(await remaining(limiter), 4);
    });

    test("one name and policy is one budget, whatever the max or the order of tiers", async () => {
      const [name, limits] = [
        freshName(),
        [
          { window: LONG, max: 5 },
          { window: "200d", max: 5 },
        ],
      ];
      await limiterOn(store, { name, limits }).consume(7);
      const other = limiterOn(store, {
        name,
        limits: limits.toReversed().map((tier) => ({ ...tier, max: 9 })),
      });
      assert.equal(await remaining(other, "7"), 8);
    });

    test("tiers in another order hold the same state, and are shown in the caller's order", async () => {
      const [name, limits] = [
        freshName(),
        [
          { window: LONG, max: 3 },
          { window: "1h", max: 9, algorithm: "sliding-log" },
        ],
      ];
      const limiters = [limits, limits.toReversed()].map((limits) => limiterOn(store, { name, limits }));
      const decisions = await inTurn(6, (n) => limiters[n % 2].consume("a"));
      const left = decisions.map((decision) => decision.tiers.map((tier) => tier.remaining));
      assert.deepEqual(left, [
        [2, 8],
        [7, 1],
        [0, 6],
        [6, 0],
        [0, 6],
        [6, 0],
      ]);
      assert.equal(await limiters[0].refund(decisions[1]), true);
      assert.deepEqual(
        (await limiters[1].peek("a")).tiers.map((tier) => tier.remaining),
        [7, 1],
      );
    });

    test("awkward keys stay distinct", async () => {
      const keys = [
        "",
        "{a}",
        "}",
        "{}",
        "a:b",
        "a\nb",
        "a\0b",
        "\ud800",
        "\udc00",
        "\ufffd",
        "*",
        "unknown",
        "1.2.3.4",
        { ip: "1.2.3.4" },
        { ip: "" },
        "x".repeat(65_536),
        `${"x".repeat(65_535)}y`,
      ];
      const limiter = limiterOn(store, { max: 1, lockout: "1m" });
      const round = async () => admitted(await Promise.all(keys.map((key) => limiter.consume(key))));
      assert.deepEqual([await round(), await round()], [keys.length, 0]);
    });
  });
}

test("peek and reset on an unseen key give a whole budget and create nothing", async (t) => {
  const store = storeFor(t, { url: redis.url, prefix: "unseen" });
  for (const algorithm of ALGORITHMS) {
    const limiter = limiterOn(store, { algorithm, lockout: "1m" });
    await limiter.reset("a");
    assert.deepEqual(await limiter.peek("a"), {
      allowed: true,
      limit: 5,
      remaining: 5,
      resetMs: 0,
      retryAfterMs: 0,
      source: "store",
    });
  }
  assert.deepEqual(await redis.admin.keys("unseen*"), []);
});

test("checks made together are one script call", async () => {
  const limiters = ALGORITHMS.map((algorithm) => limiterOn(stores.redis, { algorithm }));
  await Promise.all(limiters.map((limiter) => limiter.consume("warm")));
  await together(limiters.length, (n) => limiters[n].consume("warm"));
  const before = await redis.calls("eval", "evalsha");
  await together(24, (n) => limiters[n % limiters.length].consume(`k${n}`));
  assert.equal((await redis.calls("eval", "evalsha")) - before, 1);
});

test("a bad argument rejects, and charges nothing", async () => {
  const limiter = limiterOn(stores.memory);
  const code = "ERR_RATE_LIMIT_INVALID_ARGUMENT";
  for (const key of [undefined, null, {}, ["a"], Number.NaN, { ip: 1 }])
    await assert.rejects(limiter.consume(key), { code });
  for (const options of [
    { cost: -1 },
    { cost: 1.5 },
    { cost: Number.NaN },
    { cost: null },
    { max: [1, 2] },
    { points: 2 },
    2,
    [2],
  ]) {
    await assert.rejects(limiter.consume("a", options), { code });
  }
  await assert.rejects(limiter.refund("a"), { code });
  await assert.rejects(limiter.block("a", "1m"), { code, message: /lockout/ });
  await assert.rejects(limiter.consume("x".repeat(65_537)), {
    code: "ERR_RATE_LIMIT_TOO_LARGE",
    message: /65536/,
  });
  assert.equal(await remaining(limiter), 5);
});
