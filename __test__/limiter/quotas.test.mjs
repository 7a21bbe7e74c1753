// Periods and named tiers, in memory and in Redis. calendar.test.mjs has the dates, and billing.test.mjs reservations and jobs.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import {
  admitted,
  codesIn,
  freshName,
  inTurn,
  LONG,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startCluster, startRedis, startTwemproxy, until } from "../support/servers.mjs";

// The ACL that docs/guides/redis.md gives, with what holds need.
const ACL =
  "user default on nopass ~cooper:rl:* +eval +evalsha +time +get +set +setrange +del +incr +incrby +decrby +pexpire +llen +lindex +rpush +rpop +ltrim +lrem +select +zadd +zcount +zrem +zremrangebyscore +pttl";
const [redis, cluster, proxied] = await Promise.all([
  startRedis({ config: [ACL.replace("default on nopass", "app on >secret")] }),
  startCluster(),
  startTwemproxy(),
]);
after(() => Promise.all([redis.stop(), cluster.stop(), proxied.stop()]));

const DAY = 86_400_000;
/** No test sees this period end. */
const anchor = new Date(Date.now() - DAY);
const quota = (options) => ({ name: "quota", period: "month", anchor, max: 10, ...options });
const burst = (options) => ({ window: LONG, max: 100, ...options });
const usedOf = async (limiter, ...args) => (await limiter.usage(...args)).map((tier) => tier.used);

for (const [where, open] of Object.entries({
  "in memory": () => memoryStore(),
  "in Redis, under the ACL": (t) => storeFor(t, { url: redis.url, username: "app", password: "secret" }),
  "on a cluster": (t) => storeFor(t, { cluster: cluster.urls }),
  "behind twemproxy": (t) => storeFor(t, { url: proxied.url, sharded: true }),
})) {
  /** Makes limiters that have one name. */
  function family(t) {
    const [name, store] = [freshName(), open(t)];
    return (limits, options) => createLimiter({ name, store, limits, ...options });
  }

  describe(where, () => {
    test("a period is charged with the other tiers or not at all, and overage is not shown", async (t) => {
      const limiter = family(t)([burst({ max: 13 }), quota({ overage: 2 })]);
      const decisions = await together(20, () => limiter.consume("a"));
      const [other, own] = await limiter.usage("a");
      assert.deepEqual([admitted(decisions), other.name, other.used], [12, "300d", 12]);
      assert.deepEqual(own, {
        name: "quota",
        used: 12,
        limit: 10,
        remaining: 0,
        reserved: 0,
        startsAt: anchor,
        resetsAt: own.resetsAt,
      });
      const { name, limit, remaining } = decisions[10].tiers[1];
      assert.deepEqual([name, limit, remaining, decisions[10].allowed], ["quota", 10, 0, true]);
      assert(Math.abs(Date.now() + decisions[19].retryAfterMs - own.resetsAt) < 10_000);
    });

    test("a named tier keeps its counter when the rest of the policy changes, and no other does", async (t) => {
      stderrOf(t);
      const make = family(t);
      const named = [
        quota(),
        ...["fixed-window", "sliding-window", "sliding-log", "token-bucket"].map((algorithm, n) =>
          burst({ name: `t${n}`, algorithm }),
        ),
        { name: "cap", concurrent: 5 },
      ];
      const keys = ["a", "b", "c", "d"];
      const first = make([burst(), ...named]);
      const held = await together(4, (n) => first.consume(keys[n], { cost: 3 }));
      for (const key of keys) {
        assert.deepEqual(
          await usedOf(make([...named, burst()], { lockout: "1m" }), key),
          [3, 3, 3, 3, 3, 1, 0],
        );
        for (const tier of named)
          assert.deepEqual(await usedOf(make([tier]), key), [tier.concurrent ? 1 : 3]);
      }
      assert.deepEqual(
        await usedOf(make([quota({ name: "other" }), quota({ unit: "tokens" })]), "a"),
        [0, 0],
      );
      await together(4, (n) => first.release(held[n]));
    });

    test("units and parts are settled, refunded, charged and restored", async (t) => {
      const limiter = family(t)([quota({ unit: "tokens", max: 100 }), quota({ name: "seat", per: "user" })]);
      const by = { user: "ann" };
      const [first, second] = await inTurn(2, () => limiter.consume("a", { by, cost: { tokens: 30 } }));
      assert.deepEqual(
        [await limiter.settle(first, { tokens: 150 }), await limiter.refund(second)],
        [true, true],
      );
      assert.deepEqual(await usedOf(limiter, "a", { by }), [150, 1]);
      assert.equal(await limiter.charge("a", { by, cost: { tokens: 5 } }), true);
      assert.deepEqual(
        [await limiter.restore("a", { quota: 100 }), await limiter.restore("a", { seat: "7" }, { by })],
        [true, true],
      );
      assert.deepEqual(
        [await usedOf(limiter, "a", { by }), await usedOf(limiter, "a", { by: { user: "bob" } })],
        [
          [155, 7],
          [155, 0],
        ],
      );
    });

    test("reset leaves a period unless it names it, and voids only what it clears", async (t) => {
      const limiter = family(t)([burst({ max: 2 }), quota()], { lockout: "1h" });
      const [first, second] = await inTurn(3, () => limiter.consume("a"));
      assert.deepEqual(await usedOf(limiter, "a"), [2, 2]);
      await limiter.reset("a");
      await limiter.consume("a");
      await limiter.refund(first);
      assert.deepEqual(await usedOf(limiter, "a"), [1, 2]);
      await limiter.block("a", "1h");
      await limiter.reset("a", { tier: "quota" });
      await limiter.charge("a");
      await limiter.refund(second);
      assert.deepEqual([await usedOf(limiter, "a"), (await limiter.consume("a")).allowed], [[2, 1], false]);
    });

    test("a threshold is reported once, and again only for a higher max", async (t) => {
      const told = [];
      const onThreshold = (key, { tier, threshold, used, limit }) =>
        told.push([key, tier, threshold, used, limit].join(" "));
      const make = family(t);
      const tiers = [quota({ max: 100, overage: 50, thresholds: ["7%", 1, 1.2] })];
      const [limiter, silent] = [make(tiers, { onThreshold }), make(tiers)];
      const decisions = await together(9, () => limiter.consume("a"));
      await together(9, (n) => limiter.refund(decisions[n]));
      await silent.consume("a", { cost: 105 });
      assert.deepEqual(told.splice(0), ["a quota 0.07 7 100"]);
      await limiter.peek("a");
      await limiter.settle(await limiter.wait("a"), 20);
      await limiter.consume("a", { max: [90] });
      assert.deepEqual(told.splice(0), ["a quota 1 106 100", "a quota 1.2 125 100"]);
      await limiter.charge("a", { cost: 74, max: [200] });
      assert.deepEqual(told, ["a quota 0.07 200 200", "a quota 1 200 200"]);
    });

    test("each client has its own anchor, and a change of it gives no new quota", async (t) => {
      const anchors = { a: anchor, b: new Date(anchor - DAY) };
      const limiter = family(t)([quota({ max: 1, anchor: async (key) => anchors[key] })]);
      assert.equal(admitted(await together(4, (n) => limiter.consume("ab"[n % 2]))), 2);
      assert.deepEqual((await limiter.usage("b"))[0].startsAt, anchors.b);
      anchors.a = anchors.b;
      assert.equal((await limiter.consume("a")).allowed, false);
      await assert.rejects(limiter.consume("c"), {
        code: "ERR_RATE_LIMIT_BAD_RESULT",
        message: /anchor returned undefined.*null/,
      });
    });
  });
}

test("the period before can be read and settled until this one ends, and a reset leaves it", async () => {
  let now = Date.UTC(2027, 1, 27);
  const options = quota({
    anchor: "2027-01-31",
    timeZone: "Europe/Berlin",
    store: memoryStore({ clock: () => now }),
  });
  const limiter = createLimiter(options);
  const [refunded, settled] = await inTurn(3, () => limiter.consume("a", { cost: 3 }));
  now = Date.UTC(2027, 2, 30);
  await limiter.reset("a", { tier: "month" });
  await Promise.all([limiter.refund(refunded), limiter.settle(settled, 5)]);
  const at = "2027-02-27 23:59";
  assert.deepEqual(
    [await usedOf(limiter, "a", { at }), await usedOf(limiter, "a", { at: "2027-02-28" })],
    [[8], [0]],
  );
  await assert.rejects(limiter.usage("a", { at: "2027-03-31" }), { option: "at", message: /has not begun/ });
  now = Date.UTC(2027, 2, 31);
  for (const old of [at, new Date(-1)])
    await assert.rejects(limiter.usage("a", { at: old }), /no longer kept/);
});

test("checks that are in flight as a period ends are each counted once, and a waiter goes at its end", async (t) => {
  const proxy = await started(t, startProxy(redis.port, { request: () => 20 }));
  const [store, ends] = [storeFor(t, proxy.url), new Date(Date.now() + 1000)];
  const make = (limits) => createLimiter({ name: freshName(), store, limits });
  const day = quota({ period: "day", anchor: ends, max: 1e6 });
  const full = make([{ ...day, max: 1 }]);
  const waiters = together(2, () =>
    full.wait("a", { timeout: "1m" }).then(({ allowed }) => allowed && Date.now() >= ends),
  );
  await together(2, async (n) => {
    const [limiter, counted] = [make(n ? [day, burst({ max: 1e6 })] : [day]), [0, 0]];
    await together(8, async () => {
      while (counted[1] < 20) counted[Number((await limiter.consume("a")).tiers[0].resetMs > DAY / 2)]++;
    });
    assert.deepEqual(
      [(await usedOf(limiter, "a", { at: new Date(ends - 1) }))[0], (await usedOf(limiter, "a"))[0]],
      counted,
    );
  });
  assert((await waiters).includes(true));
});

test("four processes that race report each threshold of each client once", async () => {
  const source = `
    const told = [], store = redisStore({ url: "${redis.url}", timeout: "10s" });
    const onThreshold = (key, { threshold }) => told.push(key + " " + threshold);
    const limiter = createLimiter({ name: "race", period: "year", anchor: "${anchor.toISOString()}", max: 100, thresholds: [0.5, 0.8, 1], onThreshold, store });
    await Promise.all(Array.from({ length: 40 }, async (_, n) => {
      for (let turn = 0; turn < 20; turn++) {
        const decision = await limiter.consume(n % 20);
        if (turn % 5 === 0) await limiter.refund(decision);
      }
    }));
    console.log(JSON.stringify(told));`;
  const told = (await together(4, () => script(source))).flatMap(({ result }) => result);
  assert.deepEqual([told.length, new Set(told).size], [60, 60]);
});

test("a waiter who gives up while its check is in flight leaves its threshold to the next check", async (t) => {
  const told = [];
  const limiter = createLimiter({
    ...quota({ thresholds: 0.1 }),
    name: freshName(),
    store: storeFor(t, redis.url),
    onThreshold: (_, event) => told.push(event.threshold),
  });
  await limiter.peek("a");
  const controller = new AbortController();
  const waiting = limiter.wait("a", { signal: controller.signal });
  controller.abort();
  await assert.rejects(waiting, { name: "AbortError" });
  await until(async () => (await usedOf(limiter, "a"))[0] === 0);
  await inTurn(2, () => limiter.consume("a"));
  assert.deepEqual(told, [0.1]);
});

test("a hook that fails harms no check, and a part's threshold names the part", async (t) => {
  const [stderr, told] = [stderrOf(t), []];
  const onThreshold = async (_, { by, resetsAt }) => Promise.reject(told.push([by, resetsAt > Date.now()]));
  const limiter = createLimiter({
    ...quota({ per: "user", thresholds: "10%, 20%" }),
    store: memoryStore(),
    onThreshold,
  });
  assert.equal((await limiter.consume("a", { by: { user: 7 } })).allowed, true);
  await until(() => stderr.length > 0);
  assert.deepEqual([told, codesIn(stderr)], [[[{ user: "7" }, true]], ["HOOK_FAILED"]]);
});

test("a bad call is refused by name, and changes nothing", async () => {
  const limits = [
    burst({ name: "burst" }),
    { name: "cap", concurrent: 2 },
    quota(),
    quota({ name: "seat", per: "user" }),
  ];
  const [store, by] = [memoryStore(), { user: "ann" }];
  const limiter = createLimiter({ name: freshName(), store, limits });
  await limiter.charge("a", { by });
  for (const [call, message] of [
    [() => limiter.reset("a", { tier: "qouta" }), /The names are burst, cap, quota, seat/],
    [() => limiter.reset("a", { tier: null }), /no tier has that name/],
    [() => limiter.reset("a", { tier: "cap" }), /ends no hold/],
    [() => limiter.reset("a", { tier: "seat" }), /by.user is missing/],
    [() => limiter.reset("a", { tier: "quota", by }), /no tier has per: "user"/],
    [() => limiter.restore("a", { burst: 5 }), /has no period/],
    [() => limiter.restore("a", 5), /names no period.*\{ quota: 8200 \}/],
    [() => limiter.restore("a", { quota: -1 }), /counts.quota is -1/],
    [() => limiter.charge("a", { by, cost: { tokens: 1 } }), /no tier has the unit/],
    [() => limiter.usage("a", { by, at: Date.now() }), /seconds or milliseconds/],
    [
      () => createLimiter({ ...burst(), name: freshName(), store }).usage("a", { at: new Date() }),
      /only a period/,
    ],
  ])
    await assert.rejects(call, { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT", message });
  assert.deepEqual(await usedOf(limiter, "a", { by }), [1, 0, 1, 1]);
});
