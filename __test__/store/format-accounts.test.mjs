// The accounts and jobs of docs/internals/stored-format.md, and the counts that format 3 kept in their place.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter, redisStore } from "cooper-rate-limit";
import { chargeInFormat3, DAY, doubles, readAccount, readJob, weekInTokyo } from "../support/accounts.mjs";
import { admitted, inTurn, LONG, stderrOf, storeFor, together } from "../support/kit.mjs";
import { underAcl } from "../support/rules.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const { admin } = redis;
const options = { url: redis.url, hashKeys: false, timeout: "10s", ...(await underAcl([redis])) };
const { tier: week, label, labelBefore, starts, ends } = weekInTokyo();
const ACCOUNT = "cooper:rl:account:{=acme}:api~week";
const LEGACY = `cooper:rl:{=acme}:api~week:${label}`;
/** The digest is that of "abc". */
const JOB = "cooper:rl:job:{=acme}:api~week:ba7816bf8f01cfea414140de5dae2223";
const UNUSED = {
  outside: 0,
  hasLedger: 0,
  floorSeenAt: 0,
  floor: 0,
  floorBirth: 0,
  floorVersion: 0,
  restored: 0,
  restoredAt: 0,
  resetAt: 0,
  legacy: 0,
};

const limiterWith = (t, more) => createLimiter({ name: "api", store: storeFor(t, options), ...more });
const stored = async () => readAccount(await admin.getBuffer(ACCOUNT));
const used = async (limiter, when) => (await limiter.usage("acme", when))[0].used;
const isNear = (time, other) => Math.abs(time - other) < 20_000;

function reporting(t, thresholds) {
  const reported = [];
  const onThreshold = (_, { threshold }) => reported.push(threshold);
  return [limiterWith(t, { ...week, thresholds, onThreshold }), reported];
}

for (const [tier, rest] of [
  [week, "week"],
  [{ ...week, period: "month", name: "quota" }, "quota=month"],
  [{ ...week, unit: "tokens", per: "user" }, "week/tokens@user~=ann"],
]) {
  test(`account:{=acme}:api~${rest} is written, and read with format 3's count under any policy`, async (t) => {
    const ask = { by: tier.per && { user: "ann" }, cost: tier.unit ? { tokens: 3 } : 3 };
    await limiterWith(t, { limits: [tier] }).consume("acme", ask);
    assert.deepEqual(await redis.counters(), [`cooper:rl:account:{=acme}:api~${rest}`]);
    await admin.incrby(`cooper:rl:{=acme}:api~${rest}:${label}`, 40);
    const limits = [tier, { window: LONG, max: 100, name: "other" }];
    const decision = await limiterWith(t, { limits, lockout: "1m" }).consume("acme", ask);
    assert.equal(decision.tiers[0].remaining, 54);
  });
}

test("an account has its periods, its writers and its marks, and outlives its week by 8 days", async (t) => {
  const [limiter] = reporting(t, [0.5]);
  await limiter.consume("acme", { cost: 60 });
  await limiter.consume("acme", { cost: 7, reserve: true });
  const account = await stored();
  const [{ birth }, [{ id, wroteAt }]] = [account, account.writers];
  assert.deepEqual(account, {
    clearedAt: 0,
    droppedAt: 0,
    previous: { ...UNUSED, starts: starts - 7 * DAY, ends: starts, limit: -1, units: 0, reserved: 0 },
    present: { ...UNUSED, starts, ends, limit: 100, units: 67, reserved: 7 },
    birth,
    version: 2,
    writers: [
      {
        id,
        joined: 1,
        epoch: 0,
        wroteAt,
        units: 67,
        reserved: 7,
        pastUnits: 0,
        pastReserved: 0,
        jobWrites: 0,
      },
    ],
    marks: [{ threshold: 5e8, max: 100, writer: id }],
  });
  assert(birth > 0 && id > 0 && isNear(wroteAt, Date.now()));
  assert.equal(await admin.strlen(ACCOUNT), 280 + 72 + 24);
  assert(isNear(Date.now() + (await admin.pttl(ACCOUNT)), ends + 8 * DAY));
});

test("a job has a key of its own for a day", async (t) => {
  const limiter = limiterWith(t, week);
  await limiter.consume("acme", { cost: 9, reserve: true, jobId: "abc" });
  assert.deepEqual((await redis.counters()).sort(), [ACCOUNT, JOB]);
  const [{ birth, writers }, { author, reservedBy, ...job }] = [
    await stored(),
    readJob(await admin.getBuffer(JOB)),
  ];
  assert.deepEqual(job, { units: 9, starts, resetAt: 0, birth, isInLedger: 0 });
  assert(author > 0 && reservedBy < 0);
  assert.equal(writers.find(({ id }) => id === reservedBy).reserved, 9);
  await limiter.charge("acme", { cost: 4, jobId: "abc" });
  assert.deepEqual(await admin.getBuffer(JOB), doubles([0, 4, 0, starts, 0, birth, 0]));
  assert(isNear(await admin.pttl(JOB), DAY));
});

test("a job whose key alone is lost is not charged again on a new connection", async (t) => {
  const limiter = limiterWith(t, week);
  await limiter.charge("acme", { cost: 4, jobId: "abc" });
  await admin.del(JOB);
  await admin.client("KILL", "TYPE", "normal");
  await until(async () => (await limiter.peek("acme")).source === "store");
  assert.deepEqual([await used(limiter), await used(limiter), await admin.exists(JOB)], [4, 4, 0]);
});

test("the jobs that an account lacks after a failover are charged again, and no others", async (t) => {
  const limiter = limiterWith(t, week);
  await limiter.charge("acme", { cost: 4, jobId: "abc" });
  const onReplica = await admin.getBuffer(ACCOUNT);
  await limiter.charge("acme", { cost: 10, jobId: "second" });
  await limiter.consume("acme", { cost: 20, jobId: "third" });
  await admin.del(await admin.keys("cooper:rl:job:*"));
  await admin.set(ACCOUNT, onReplica, "KEEPTTL");
  await limiter.charge("acme", { cost: 1, jobId: "fourth" });
  await until(async () => (await used(limiter)) >= 35);
  assert.deepEqual([await used(limiter), await admin.exists(JOB)], [35, 0]);
});

test("a job that another process has reset is not billed by a lower settlement", async (t) => {
  const [limiter, other] = [0, 1].map(() => limiterWith(t, { limits: [{ ...week, name: "quota" }] }));
  const decision = await limiter.consume("acme", { cost: 10, reserve: true, jobId: "abc" });
  await other.reset("acme", { tier: "quota" });
  await limiter.settle(decision, 4);
  assert.equal(await used(limiter), 0);
});

test("a job's first charge is final while Redis refuses to count", async (t) => {
  stderrOf(t);
  const limiter = limiterWith(t, week);
  await admin.config("SET", "min-replicas-to-write", 1);
  t.after(() => admin.config("SET", "min-replicas-to-write", 0));
  for (const cost of [4, 9]) assert.equal(await limiter.charge("acme", { cost, jobId: "abc" }), false);
  await admin.config("SET", "min-replicas-to-write", 0);
  await until(() => admin.exists(JOB));
  assert.equal((await stored()).present.units, 4);
});

test("an account and a job that format 4 stored are read whole", async (t) => {
  const period = (from, limit, units, reserved) => [
    ...Array(9).fill(0),
    from,
    from + 7 * DAY,
    limit,
    0,
    units,
    reserved,
  ];
  const periods = [...period(starts - 7 * DAY, 80, 31, 0), ...period(starts, 100, 65, 5)];
  const writer = [77, 1, 0, Date.now(), 55, 5, 31, 0, 0];
  await admin.set(ACCOUNT, doubles([0, 0, 1, ...periods, 12345, 9, ...writer, 5e8, 100, 77]));
  await admin.set(JOB, doubles([78, 10, 0, starts, 0, 12345, 0]));
  const [limiter, reported] = reporting(t, [0.5, 0.6]);
  const [[present], [previous]] = [
    await limiter.usage("acme"),
    await limiter.usage("acme", { at: new Date(starts - DAY) }),
  ];
  assert.deepEqual([present.used, present.reserved, previous.used, previous.limit], [65, 5, 31, 80]);
  await limiter.charge("acme", { cost: 12, jobId: "abc" });
  assert.deepEqual([await used(limiter), reported], [67, [0.6]]);
});

test("what format 3 counted in UTC, for an anchor whose text alone names a zone, is read", async (t) => {
  const inUtc = new Date(starts).toISOString().slice(0, 19);
  await chargeInFormat3(admin, `cooper:rl:{=acme}:api~week:${inUtc}`, 60, ends);
  const limiter = limiterWith(t, { period: "week", anchor: `${label}+09:00[Asia/Tokyo]`, max: 100 });
  assert.deepEqual([(await limiter.consume("acme")).remaining, await used(limiter)], [39, 61]);
});

test("what format 3 stored is read whole: the present count, its reported thresholds and the period before", async (t) => {
  await chargeInFormat3(admin, LEGACY, 60, ends);
  await chargeInFormat3(admin, `cooper:rl:{=acme}:api~week:${labelBefore}`, 93, starts);
  await admin.set(`cooper:rl:told:{=acme}:api~week:${label}`, doubles([5e8, 100]).swap64());
  const [limiter, reported] = reporting(t, [0.5, 0.8]);
  const both = async () => [await used(limiter), await used(limiter, { at: new Date(starts - DAY) })];
  assert.deepEqual(await both(), [60, 93]);
  assert.equal((await limiter.consume("acme")).remaining, 39);
  assert.deepEqual(reported, []);
  assert.equal(admitted(await together(50, () => limiter.consume("acme"))), 39);
  assert.deepEqual([await both(), reported, await admin.get(LEGACY)], [[100, 93], [0.8], "60"]);
});

test("while format 3 goes on counting, each unit is billed once, even when Redis loses the account", async (t) => {
  const limiter = limiterWith(t, { ...week, max: 1000 });
  const both = () =>
    Promise.all([chargeInFormat3(admin, LEGACY, 2, ends), limiter.consume("acme", { cost: 3 })]);
  await inTurn(5, () => together(10, both));
  assert.deepEqual([await used(limiter), (await stored()).present.units], [250, 150]);
  await admin.decrby(LEGACY, 10);
  assert.equal(await used(limiter), 240);
  await admin.del(ACCOUNT);
  await both();
  assert.deepEqual([await used(limiter), await used(limiterWith(t, week))], [245, 245]);
  assert.equal(await limiter.reset("acme", { tier: "week" }), true);
  assert.deepEqual([await used(limiter), await admin.exists(LEGACY)], [0, 0]);
});

test("an account stays under 4 KB and exact after a thousand short-lived writers", async (t) => {
  const thresholds = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07, 0.08];
  const plan = { ...week, max: 10_000, thresholds, onThreshold() {} };
  async function write(n) {
    const store = redisStore(options);
    const { source } = await createLimiter({ name: "api", store, ...plan }).consume("acme", {
      cost: 1 + (n % 4),
    });
    await store.close();
    assert.equal(source, "store");
  }
  await inTurn(50, () => together(20, write));
  const { writers, marks } = await stored();
  assert.deepEqual([await used(limiterWith(t, plan)), writers.length, marks.length], [2500, 47, 8]);
  assert((await admin.strlen(ACCOUNT)) < 4096);
});
