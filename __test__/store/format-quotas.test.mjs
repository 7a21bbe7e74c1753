// The named tiers and periods of docs/internals/stored-format.md, and what the command line makes of them.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { LONG, LONG_MS, started, storeFor } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { startCluster, startRedis } from "../support/servers.mjs";

const redis = await startRedis({
  config: ["user reader on >secret ~cooper:rl:* +eval +evalsha +time +get +del +scan"],
});
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const DAY = 86_400_000;
/** Noon yesterday, on Tokyo's clocks. */
const start = `${new Date(Date.now() - DAY).toISOString().slice(0, 10)}T12:00:00`;
const month = { period: "month", anchor: start, timeZone: "Asia/Tokyo", max: 100 };
const rate = { window: LONG, max: 100 };
const limiterWith = (t, options, url = redis.url) =>
  createLimiter({ name: "api", store: storeFor(t, { url, hashKeys: false }), ...options });

for (const [tier, key] of [
  [month, `month:${start}`],
  [{ ...month, name: "quota" }, `quota=month:${start}`],
  [{ ...month, period: "week", unit: "tokens", per: "user" }, `week/tokens@user~=ann:${start}`],
  [{ ...rate, name: "burst" }, `burst=300d:${Math.floor(Date.now() / LONG_MS)}`],
]) {
  test(`cooper:rl:{=acme}:api~${key} is written, and read under any policy`, async (t) => {
    const ask = { by: tier.per && { user: "ann" }, cost: tier.unit ? { tokens: 3 } : 3 };
    await limiterWith(t, { limits: [tier] }).consume("acme", ask);
    assert.deepEqual([await redis.counters(), await redis.total()], [[`cooper:rl:{=acme}:api~${key}`], 3]);
    await redis.admin.incrby(`cooper:rl:{=acme}:api~${key}`, 40);
    const decision = await limiterWith(t, {
      limits: [tier, { ...rate, name: "other" }],
      lockout: "1m",
    }).consume("acme", ask);
    assert.equal(decision.tiers[0].remaining, 54);
  });
}

test("a count and its marks outlive their period by 32 days, and clear() deletes both", async (t) => {
  const [store, told] = [storeFor(t, { url: redis.url, hashKeys: false }), []];
  const limiter = createLimiter({
    name: "api",
    ...month,
    thresholds: [0.5, 0.8],
    onThreshold: (_, event) => told.push(event),
    store,
  });
  const [count, marks] = ["", "told:"].map((kind) => `cooper:rl:${kind}{=acme}:api~month:${start}`);
  await redis.admin.set(marks, Buffer.from(Float64Array.of(5e8, 100).buffer).swap64());
  await limiter.consume("acme", { cost: 90 });
  const numbers = new Float64Array(Uint8Array.from((await redis.admin.getBuffer(marks)).swap64()).buffer);
  assert.deepEqual(
    [told.map((event) => event.threshold), [...numbers.sort()]],
    [[0.8], [100, 100, 5e8, 8e8]],
  );
  for (const key of [count, marks])
    assert(Math.abs(Date.now() + (await redis.admin.pttl(key)) - told[0].resetsAt - 32 * DAY) < 10_000);
  await store.clear();
  assert.deepEqual(await redis.admin.keys("*"), []);
});

test("show gives each tier a row, and reset clears a period only by name", async (t) => {
  const cluster = await started(t, startCluster());
  for (const url of [redis.url, cluster.urls[0]]) {
    const limiter = limiterWith(
      t,
      {
        limits: [rate, { ...rate, window: "200d" }, { ...rate, name: "burst" }, { ...month, name: "quota" }],
      },
      url,
    );
    await limiter.consume("acme", { cost: 7 });
    const run = async (...args) => (await cli([...args, "--url", url])).stdout;
    const used = async () => (await limiter.usage("acme")).map((tier) => tier.used);
    const rows = (await run("show", "acme"))
      .trim()
      .split("\n")
      .map((line) => line.split(/ {2,}/).slice(2, 5).join(" "));
    assert.deepEqual(rows, [
      "TIER CLIENT USED",
      "burst =acme 7",
      "quota =acme 7",
      "200d =acme 7",
      "300d =acme 7",
    ]);
    const [{ tiers, ...rest }] = JSON.parse(await run("top", "--tier", "quota", "--json")).counters;
    assert.deepEqual(rest, { limiter: "api", policy: "quota=month", client: "=acme", lockedMs: 0 });
    assert.deepEqual(
      { ...tiers[0], resetMs: 0 },
      { windowMs: 31 * DAY, algorithm: "period", used: 7, resetMs: 0, name: "quota", period: "month" },
    );
    assert(Math.abs(Date.now() + tiers[0].resetMs - (await limiter.usage("acme"))[3].resetsAt) < 20_000);
    await run("reset", "acme", "--tier", "burst");
    assert.deepEqual(await used(), [7, 7, 0, 7]);
    for (const first of [/These were reset/, /nothing to reset/]) {
      const text = await run("reset", "acme");
      assert.match(text, first);
      assert.match(text, /Periods were left as they are: "quota"/);
    }
    assert.match((await cli(["reset", "acme", "--tier", "qouta", "--url", url])).stderr, /These do: quota/);
    assert.deepEqual(await used(), [0, 0, 0, 7]);
    await run("reset", "acme", "--tier", "quota");
    assert.deepEqual(await used(), [0, 0, 0, 0]);
  }
});

test("the command line leaves the period before alone, and needs no PTTL", async (t) => {
  await limiterWith(t, month).consume("acme");
  await redis.admin.set("cooper:rl:{=acme}:api~month:2020-01-31T00:00:00", 9, "PX", 20 * DAY);
  for (const url of [redis.url, redis.url.replace("//", "//reader:secret@")]) {
    const { counters } = JSON.parse((await cli(["show", "acme", "--json", "--url", url])).stdout);
    assert.deepEqual(
      counters.map(({ tiers }) => tiers[0].used),
      [1],
    );
  }
  await cli(["reset", "acme", "--tier", "month", "--url", redis.url]);
  assert.equal(await redis.total(), 9);
});

test("doctor warns when Redis holds quotas and saves nothing to disk", async (t) => {
  t.after(() => redis.admin.config("SET", "save", ""));
  const checks = async () =>
    JSON.parse((await cli(["doctor", "--json", "--timeout", "20s", "--url", redis.url])).stdout).findings.map(
      ({ check }) => check,
    );
  await limiterWith(t, { name: "plain", ...rate }).consume("acme");
  const before = await checks();
  await limiterWith(t, month).consume("acme");
  const unsaved = await checks();
  await redis.admin.config("SET", "save", "3600 1");
  assert.deepEqual([before, unsaved, await checks()], [[], ["quotas-not-saved"], []]);
});
