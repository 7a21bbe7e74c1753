// What a store sends to Redis: how many commands, and which scripts.
import assert from "node:assert/strict";
import { test } from "node:test";
import { ALGORITHMS, joined, LONG, limiterOn, sleep, stderrOf, storeFor, together } from "../support/kit.mjs";
import { format3, VERSION } from "../support/rules.mjs";
import { restrict, startRedis, until } from "../support/servers.mjs";

async function setUp(t) {
  const redis = await startRedis();
  t.after(() => redis.stop());
  await restrict(redis);
  return { redis, store: storeFor(t, redis.url), stderr: stderrOf(t) };
}

/** All but those that this test asks with. */
async function commandsOf({ admin }) {
  const all = [...(await admin.info("commandstats")).matchAll(/cmdstat_([a-z]+)\S*:calls=(\d+)/g)];
  const sent = all.filter(([, name]) => !["info", "config", "exists"].includes(name));
  return sent.reduce((sum, [, , calls]) => sum + Number(calls), 0);
}

test("an isolated check costs 10 commands at most, and an idle store none", async (t) => {
  const { redis, store, stderr } = await setUp(t);
  const limiter = limiterOn(store);
  // Activity's first write of an hour costs more.
  await until(() => Date.now() % 3_600_000 < 3_570_000, "an hour with room", 40_000);
  await limiter.consume("a");
  await until(() => redis.admin.exists(VERSION), "the mark of a store with no rules", 20_000);
  await redis.admin.config("RESETSTAT");
  await sleep(300);
  assert.equal(await commandsOf(redis), 0);

  assert.equal((await limiter.consume("a")).source, "store");
  await until(() => redis.calls("set"), "its activity", 20_000);
  // It is 9 if a minute has begun since the first check.
  assert.match(String(await commandsOf(redis)), /^(9|10)$/);

  // The mark hides no rule, even one that the last release adds.
  await format3(redis).ban("a");
  assert.deepEqual([(await limiter.consume("a")).source, stderr], ["rule", []]);
  assert.equal(await redis.admin.pttl(VERSION), -1);
});

test("activity's index is back with the next write, if that key alone is evicted", async (t) => {
  const { redis, store } = await setUp(t);
  const limiter = limiterOn(store);
  for (const admitted of [1, 2]) {
    await redis.admin.del("cooper:rl:activity:{all}:index");
    await limiter.consume("a");
    assert.deepEqual(
      (await store.activity()).map((each) => each.admitted),
      [admitted],
    );
  }
});

test("a lease's marker of the wrong type leaves a refusal a refusal", async (t) => {
  const { redis, store } = await setUp(t);
  const limiter = limiterOn(store, { max: 1, lease: true });
  await joined(limiter);
  await limiter.consume("a");
  const [counter] = await redis.counters();
  await redis.admin.rpush(`cooper:rl:shares:{${counter}}`, "foreign");
  const { allowed, source } = await limiter.consume("a");
  assert.deepEqual([allowed, source], [false, "store"]);
});

test("each shape of policy has one script, which a flushed Redis gets again with each check counted once", async (t) => {
  const { redis, store, stderr } = await setUp(t);
  const tier = (algorithm, max, window = LONG) => ({ algorithm, max, window });
  const limiters = ALGORITHMS.flatMap((algorithm) => [
    ...[100, 200].map((max) => limiterOn(store, tier(algorithm, max))),
    limiterOn(store, { limits: [tier(algorithm, 100), tier("fixed-window", 500, "200d")] }),
  ]);
  await joined(limiters[0]);
  const scripts = async () =>
    Number(/number_of_cached_scripts:(\d+)/.exec(await redis.admin.info("memory"))[1]);
  for (const spent of [3, 6]) {
    await redis.admin.script("FLUSH");
    for (const limiter of limiters) {
      const decisions = await together(3, () => limiter.consume("a"));
      const last = decisions.map(({ limit, remaining }) => limit - remaining).sort()[2];
      assert.deepEqual([decisions.map(({ source }) => source), last], [["store", "store", "store"], spent]);
    }
    // Rules, activity and the probe for a proxy may have brought five more.
    const count = await scripts();
    assert(count >= 2 * ALGORITHMS.length && count <= 2 * ALGORITHMS.length + 5, `${count} scripts`);
  }
  assert.deepEqual(stderr, []);
});
