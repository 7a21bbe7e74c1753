// What top, show, reset and clear() do with a quota's account, and with format 3's count beside it.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { chargeInFormat3, DAY, readAccount, weekInTokyo } from "../support/accounts.mjs";
import { started, stderrOf, storeFor, together } from "../support/kit.mjs";
import { cli, script } from "../support/programs.mjs";
import { underAcl } from "../support/rules.mjs";
import { startCluster, startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const { admin } = redis;
await underAcl([redis], "+scan");
/** Its user has the released ACL, with no PTTL. */
const limitedUrl = redis.url.replace("//", "//limiter:secret@");
const { tier: week, label, labelBefore, starts, ends } = weekInTokyo();
const ACCOUNT = "cooper:rl:account:{=acme}:api~week";
const [LEGACY, LEGACY_BEFORE] = [label, labelBefore].map((start) => `cooper:rl:{=acme}:api~week:${start}`);

const limiterWith = (t, options, url = redis.url) =>
  createLimiter({ name: "api", store: storeFor(t, { url, hashKeys: false }), ...week, ...options });
const stored = async () => readAccount(await admin.getBuffer(ACCOUNT));
const used = async (limiter, key = "acme") => (await limiter.usage(key))[0].used;
const isNear = (time, other) => Math.abs(time - other) < 30_000;

async function rows(url, ...args) {
  const { counters } = JSON.parse((await cli([...args, "--json", "--url", url])).stdout);
  return counters.map(({ tiers: [tier] }) => tier);
}
const counts = async (...args) => (await rows(...args)).map((row) => row.used);

for (const [who, url] of [
  ["with PTTL", redis.url],
  ["without PTTL", limitedUrl],
]) {
  test(`${who}, a quota has one row, and its reset keeps the bounds and the period before`, async (t) => {
    await chargeInFormat3(admin, LEGACY_BEFORE, 93, starts);
    await chargeInFormat3(admin, LEGACY, 40, ends);
    const limiter = limiterWith(t);
    await limiter.consume("acme", { cost: 5, jobId: "a" });
    const earlier = await limiter.consume("acme", { cost: 2 });
    await chargeInFormat3(admin, LEGACY, 10, ends);
    // With these, a scan has several pages.
    await admin.mset(Array.from({ length: 6000 }, (_, n) => [`other:${n}`, 1]).flat());
    const [[row, ...others], top] = await Promise.all([rows(url, "show", "acme"), counts(url, "top")]);
    assert.deepEqual([row.used, others, top], [57, [], [57]]);
    assert(isNear(Date.now() + row.resetMs, ends));

    assert.deepEqual(await counts(url, "reset", "acme", "--tier", "week"), [57]);
    const { present } = await stored();
    assert.deepEqual([present.starts, present.ends, present.limit, present.units], [starts, ends, 100, 0]);
    assert.deepEqual(await admin.mget(LEGACY, LEGACY_BEFORE), [null, "93"]);
    assert.equal((await limiter.consume("acme", { cost: 3 })).remaining, 97);
    await limiter.refund(earlier);
    assert.deepEqual([await used(limiter), await used(limiterWith(t))], [3, 3]);
  });

  test(`${who}, a quota that only format 3 has counted is reset without making an account`, async () => {
    await chargeInFormat3(admin, LEGACY_BEFORE, 93, starts);
    await chargeInFormat3(admin, LEGACY, 40, ends);
    assert.deepEqual(await counts(url, "reset", "acme", "--tier", "week"), [40]);
    assert.deepEqual(await redis.counters(), [LEGACY_BEFORE]);
  });
}

test("without PTTL, format 3's count of yesterday is kept apart from today's on both sides of the date line", async (t) => {
  const [starts, HOUR] = [Math.floor(Date.now() / 1000) * 1000 - 60_000, 3_600_000];
  const label = new Date(starts - 10 * HOUR).toISOString().slice(0, 19);
  for (const [key, timeZone, shown, kept] of [
    ["west", "Pacific/Honolulu", 45, null],
    ["east", "Pacific/Kiritimati", 5, "40"],
  ]) {
    const legacy = `cooper:rl:{=${key}}:api~day:${label}`;
    await admin.set(legacy, 40);
    await limiterWith(t, { period: "day", anchor: new Date(starts), timeZone }).consume(key, { cost: 5 });
    assert.deepEqual(
      [await counts(limitedUrl, "reset", key, "--tier", "day"), await admin.get(legacy)],
      [[shown], kept],
    );
  }
});

test("a reset keeps a billing system's bounds, which no calendar gives", async (t) => {
  const anchor = { startsAt: new Date(starts), endsAt: new Date(starts + 9 * DAY) };
  await limiterWith(t, { anchor }).consume("acme", { cost: 5 });
  assert.deepEqual(await counts(redis.url, "reset", "acme", "--tier", "week"), [5]);
  const { present } = await stored();
  assert.deepEqual([present.starts, present.ends, present.units], [starts, starts + 9 * DAY, 0]);
});

test("an account whose period has ended has no row, and a reset leaves it for the invoice", async (t) => {
  await limiterWith(t).consume("acme", { cost: 5 });
  const bytes = await admin.getBuffer(ACCOUNT);
  for (const bound of [12, 13, 27, 28])
    bytes.writeDoubleLE(bytes.readDoubleLE(8 * bound) - 7 * DAY, 8 * bound);
  await admin.set(ACCOUNT, bytes);
  assert.deepEqual(await counts(redis.url, "reset", "acme", "--tier", "week"), []);
  assert.deepEqual(await admin.getBuffer(ACCOUNT), bytes);
});

test("clear() leaves only a cleared account, which expires as before and shows nowhere, even in a full Redis", async (t) => {
  await chargeInFormat3(admin, LEGACY, 40, ends);
  await admin.set(`cooper:rl:told:{=acme}:api~week:${label}`, "");
  await admin.rpush("cooper:rl:account:{=broken}:api~week", "no account");
  await limiterWith(t).consume("acme", { cost: 5, jobId: "a" });
  const before = await stored();
  t.after(() => admin.config("SET", "maxmemory", 0));
  await admin.config("SET", "maxmemory", 1);
  const store = storeFor(t, limitedUrl);
  await store.clear();
  await admin.config("SET", "maxmemory", 0);
  await store.clear();
  assert.deepEqual(await redis.counters(), [ACCOUNT]);
  const { birth, clearedAt, present, previous, writers } = await stored();
  assert.deepEqual([present.ends, previous.ends, writers], [0, 0, []]);
  assert(birth > 0 && birth !== before.birth && isNear(clearedAt, Date.now()));
  assert(isNear(Date.now() + (await admin.pttl(ACCOUNT)), ends + 8 * DAY));
  const [top, doctor] = await Promise.all([
    cli(["top", "--limiter", "other", "--url", redis.url]),
    cli(["doctor", "--json", "--timeout", "20s", "--url", redis.url]),
  ]);
  assert.deepEqual(
    [top.stdout.trim(), top.stderr, JSON.parse(doctor.stdout).findings],
    ["No counters.", "", []],
  );
});

test("a process that remembers the counts repairs none after another's clear(), on one server or a cluster", async (t) => {
  const cluster = await started(t, startCluster());
  const login = await underAcl(cluster.primaries, "+scan", "+cluster|slots", "+asking");
  const warnings = stderrOf(t);
  for (const where of [{ url: limitedUrl }, { cluster: cluster.urls, ...login }]) {
    const on = (store) => createLimiter({ name: "api", store, ...week });
    const limiter = on(storeFor(t, where));
    await together(12, (n) => limiter.consume(n, { cost: 50 }));
    await limiter.charge(0, { cost: 7, jobId: "a" });
    await script(`await redisStore(${JSON.stringify({ ...where, timeout: "10s" })}).clear();`);
    // A check and a read meet the cleared account in different ways.
    await together(6, (n) => used(limiter, n));
    const decisions = await together(12, (n) => limiter.consume(n));
    assert.deepEqual(new Set(decisions.map(({ remaining }) => remaining)), new Set([99]));
    await limiter.charge(0, { cost: 7, jobId: "a" });
    const reader = on(storeFor(t, where));
    assert.deepEqual(await together(12, (n) => used(reader, n)), [8, ...Array(11).fill(1)]);
  }
  assert.deepEqual(warnings, []);
});

test("a store repairs nothing after its own clear(), in Redis or in memory", async (t) => {
  const warnings = stderrOf(t);
  for (const store of [storeFor(t, limitedUrl), memoryStore()]) {
    const limiter = createLimiter({ name: "api", store, ...week });
    const earlier = await limiter.consume("acme", { cost: 50, reserve: true });
    await limiter.charge("acme", { cost: 7, jobId: "a" });
    await store.clear();
    assert.equal(store.stats().localKeys, 0);
    await limiter.settle(earlier, 20);
    await limiter.charge("acme", { cost: 7, jobId: "a" });
    assert.deepEqual([(await limiter.consume("acme")).remaining, await used(limiter)], [92, 8]);
  }
  assert.deepEqual(warnings, []);
});
