// The named tiers of docs/internals/stored-format.md, and what the command line makes of them and of quotas.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { LONG, LONG_MS, started, storeFor, windowNow } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { startCluster, startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const DAY = 86_400_000;
/** Noon yesterday, on Tokyo's clocks. */
const start = `${new Date(Date.now() - DAY).toISOString().slice(0, 10)}T12:00:00`;
const month = { period: "month", anchor: start, timeZone: "Asia/Tokyo", max: 100 };
const rate = { window: LONG, max: 100 };
const limiterWith = (t, options, url = redis.url) =>
  createLimiter({ name: "api", store: storeFor(t, { url, hashKeys: false }), ...options });

test("a named tier's key has no policy in it, so any policy reads it", async (t) => {
  const [burst, key] = [{ ...rate, name: "burst" }, `cooper:rl:{=acme}:api~burst=300d:${windowNow(LONG_MS)}`];
  await limiterWith(t, { limits: [burst] }).consume("acme", { cost: 3 });
  assert.deepEqual([await redis.counters(), await redis.total()], [[key], 3]);
  await redis.admin.incrby(key, 40);
  const other = limiterWith(t, { limits: [burst, { ...rate, name: "other" }], lockout: "1m" });
  assert.equal((await other.consume("acme", { cost: 3 })).tiers[0].remaining, 54);
});

test("top gives each tier a row, and reset clears a period only by name", async (t) => {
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
    const rows = (await run("top", "--limiter", "api"))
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
