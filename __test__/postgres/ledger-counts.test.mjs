// What a ledger counts, and what it gives back after a loss.
import assert from "node:assert/strict";
import { once as fired } from "node:events";
import { createServer } from "node:http";
import { describe, test } from "node:test";
import { createLimiter, memoryStore, onWarning } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/node";
import { chargeInFormat3, weekInTokyo } from "../support/accounts.mjs";
import { gate, inTurn } from "../support/kit.mjs";
import { ANCHOR, becomes, DAY, listed, QUOTA, startLedgers } from "../support/ledger.mjs";
import { cli } from "../support/programs.mjs";

const { redis, scene } = await startLedgers();
const NO_LEDGER = { ledger: undefined };
const usage = async (limiter, options) => (await limiter.usage("acme", options))[0];
const spend = (cost, more) => (limiter) => limiter.consume("acme", { cost, ...more });
/** What a process without a ledger reads, which is what Redis holds. */
function inRedis({ open }, quota) {
  const { limiter } = open(quota, NO_LEDGER);
  return async () => (await usage(limiter)).used;
}

describe("a ledger", { concurrency: 5 }, () => {
  test("has each settlement, refund and job once, and no refusal", async (t) => {
    const { once, ledger } = scene(t);
    const counts = async () => (await listed(ledger)).map(({ used, reserved }) => [used, reserved]);
    await once(async (limiter) => {
      const [settled, refunded] = await inTurn(2, () => spend(20, { reserve: true })(limiter));
      await spend(30, { reserve: true, jobId: "a" })(limiter);
      assert.equal((await spend(31)(limiter)).allowed, false);
      await becomes(counts, [[70, 70]]);
      await limiter.settle(settled, 3);
      await limiter.refund(refunded);
    });
    assert.deepEqual(await counts(), [[33, 30]]);
    await inTurn(2, () => once((limiter) => limiter.charge("acme", { cost: 4, jobId: "a" })));
    assert.deepEqual(await counts(), [[7, 0]]);
  });

  test("gives a count back at the first use after Redis and every process are lost, and only once", async (t) => {
    const it = scene(t);
    for (const total of [30, 60, 90]) {
      const [first, second] = [it.open(), it.open()];
      await Promise.all([spend(10)(first.limiter), spend(20)(second.limiter)]);
      await becomes(inRedis(it), total);
      await Promise.all([first.store.close(), second.store.close()]);
      assert.deepEqual([await it.used(), await inRedis(it)()], [[total], total]);
      await it.loseRedis();
    }
    const { limiter } = it.open();
    assert.equal((await usage(limiter)).used, 90);
    await becomes(inRedis(it), 90);
    assert.equal((await spend(11)(limiter)).allowed, false);
  });

  test("bills a job once when it runs again after Redis and every process are lost, and Redis agrees", async (t) => {
    const it = scene(t);
    async function job(limiter) {
      await spend(20, { reserve: true, jobId: "a" })(limiter);
      await limiter.charge("acme", { cost: 9, jobId: "a" });
    }
    await it.once(job);
    await it.loseRedis();
    const { limiter, store } = it.open();
    await usage(limiter);
    await becomes(inRedis(it), 9);
    await job(limiter);
    await becomes(inRedis(it), 9);
    await store.close();
    assert.deepEqual(await it.used(), [9]);
  });

  test("takes over a count and an open job from before it, once", async (t) => {
    const it = scene(t);
    await it.once(spend(7), {}, NO_LEDGER);
    await it.once(spend(20, { reserve: true, jobId: "a" }), {}, NO_LEDGER);
    await Promise.all([it.once(spend(1)), it.once(spend(1))]);
    // An estimate from before the ledger reaches it when it is settled.
    assert.deepEqual([await it.used(), (await it.once(usage)).used], [[9], 29]);
    await it.once((limiter) => limiter.charge("acme", { cost: 2, jobId: "a" }));
    assert.deepEqual(
      (await listed(it.ledger)).map(({ used, reserved }) => [used, reserved]),
      [[11, 0]],
    );
    await it.loseRedis();
    const { limiter } = it.open();
    await spend(1)(limiter);
    await becomes(inRedis(it), 12);
    await it.once(spend(1));
    await becomes(it.used, [13]);
  });

  test("takes over format 3's count, once", async (t) => {
    const it = scene(t, { store: { hashKeys: false } });
    const { tier, label, ends } = weekInTokyo();
    const key = `${it.prefix}:{=acme}:api~week:${label}`;
    await chargeInFormat3(redis.admin, key, 40, ends);
    await inTurn(2, () => it.once(spend(1), tier));
    assert.deepEqual(await it.used(), [42]);
    await chargeInFormat3(redis.admin, key, 10, ends);
    await it.once(spend(1), tier);
    assert.deepEqual([await it.used(), await inRedis(it, tier)()], [[53], 53]);
  });

  test("gets the charges of a process without a ledger that runs beside one with it", async (t) => {
    const it = scene(t);
    const [old, current] = [it.open({}, NO_LEDGER), it.open()];
    for (const total of [11, 22]) {
      await spend(10)(old.limiter);
      await spend(1)(current.limiter);
      await becomes(it.used, [total]);
    }
    await Promise.all([old.store.close(), current.store.close()]);
    assert.deepEqual([await it.used(), await inRedis(it)()], [[22], 22]);

    // After a loss they cannot be told from a count that was put back.
    const warnings = [];
    t.after(onWarning(({ message }) => warnings.push(message)));
    await it.loseRedis();
    await it.once(spend(10), {}, NO_LEDGER);
    await it.once(spend(1));
    assert.deepEqual(await it.used(), [23]);
    await becomes(async () => warnings.some((message) => message.includes("has no ledger")), true);
  });

  test("keeps work in the period that admitted it, though it is written after an upgrade that starts before it", async (t) => {
    const it = scene(t);
    const postgres = gate();
    const slow = it.open(
      {},
      { ledger: { record: (batch) => postgres.wait().then(() => it.ledger.record(batch)) } },
    );
    const earlier = await spend(5, { reserve: true })(slow.limiter);
    const anchor = { startsAt: new Date(Date.now() - DAY / 24), endsAt: new Date(Date.now() + 29 * DAY) };
    await it.once(spend(3), { anchor });
    postgres.open();
    await slow.limiter.settle(earlier, 2);
    await slow.store.close();
    assert.deepEqual(await it.used(), [2, 3]);
  });

  test("follows a reset, which no earlier charge, refund or loss undoes", async (t) => {
    const it = scene(t);
    await it.once(spend(40));
    const slow = it.open();
    const earlier = await spend(10)(slow.limiter);
    await it.once((limiter) => limiter.reset("acme", { tier: "month" }));
    assert.deepEqual(await it.used(), [0]);
    await it.once(spend(3));
    await slow.limiter.refund(earlier);
    await slow.store.close();
    assert.deepEqual(await it.used(), [3]);
    await it.loseRedis();
    await spend(1)(it.open().limiter);
    await becomes(inRedis(it), 4);
  });

  test("follows a reset that is the first call after Redis is lost", async (t) => {
    const it = scene(t);
    await it.once(spend(40));
    await it.loseRedis();
    await it.once((limiter) => limiter.reset("acme", { tier: "month" }));
    assert.deepEqual([await it.used(), (await it.once(usage)).used], [[0], 0]);
  });

  test("follows a reset from the command line with that client's next use", async (t) => {
    const it = scene(t);
    await it.once(spend(40));
    const { code, stderr } = await cli([
      "reset",
      "acme",
      "--tier",
      "month",
      "--url",
      redis.url,
      "--prefix",
      it.prefix,
    ]);
    assert.equal(code, 0, stderr);
    assert.equal((await it.once(usage)).used, 0);
    await it.once(spend(2));
    assert.deepEqual([await it.used(), await inRedis(it)()], [[2], 2]);
  });

  test("follows a restore, which may be repeated", async (t) => {
    const it = scene(t);
    await it.once(spend(5));
    await inTurn(2, () => it.once((limiter) => limiter.restore("acme", { month: 33 })));
    await it.once(spend(1));
    assert.deepEqual([await it.used(), await inRedis(it)()], [[34], 34]);
    await it.loseRedis();
    await it.once((limiter) => limiter.restore("acme", { month: 20 }));
    assert.deepEqual([await it.used(), (await it.once(usage)).used], [[34], 34]);
  });

  test("repeats no threshold after Redis and every process are lost, and reports the next", async (t) => {
    const [it, reported] = [scene(t), []];
    const quota = { thresholds: [0.5, 0.8], onThreshold: (_, { threshold }) => reported.push(threshold) };
    await it.once(spend(55), quota);
    assert.deepEqual(reported, [0.5]);
    await it.loseRedis();
    // The new account passes the half by itself, before the ledger has answered.
    const { limiter, store } = it.open(quota);
    await limiter.charge("acme", { cost: 51 });
    await becomes(inRedis(it), 106);
    await limiter.charge("acme", { cost: 1 });
    await store.close();
    assert.deepEqual(reported, [0.5, 0.8]);
  });

  test("gives back a period's bounds when Redis is lost after a change of anchor", async (t) => {
    const it = scene(t);
    const moved = { anchor: new Date(ANCHOR.getTime() - 10 * DAY) };
    await it.once(spend(40));
    const { resetsAt } = await it.once(usage);
    await it.loseRedis();
    const { limiter, store } = it.open(moved);
    await spend(1)(limiter);
    const shown = () =>
      it.once(usage, moved, NO_LEDGER).then((tier) => [tier.startsAt, tier.resetsAt, tier.used]);
    await becomes(shown, [ANCHOR, resetsAt, 41]);
    await store.close();
    const periods = await listed(it.ledger);
    assert.deepEqual(
      periods.map(({ startsAt, endsAt, used }) => [startsAt, endsAt, used]),
      [[ANCHOR, resetsAt, 41]],
    );
  });

  test("keeps every past period for usage and periods, and a late settlement goes to its own", async (t) => {
    const { ledger, used } = scene(t);
    const first = Math.floor(Date.now() / DAY) * DAY + DAY;
    let now = first;
    const open = () => {
      const store = memoryStore({ ledger, clock: () => now });
      t.after(() => store.close());
      return [createLimiter({ name: "api", period: "day", max: 100, store }), store];
    };
    const [limiter, store] = open();
    for (let day = 0; day < 5; day++) {
      now = first + (day + 1) * DAY - 1;
      const decision = await limiter.consume("acme", { cost: 50, reserve: true, max: 100 + day });
      now += 1000;
      await limiter.settle(decision, day + 1);
    }
    await store.close();
    assert.deepEqual((await used()).filter(Boolean), [1, 2, 3, 4, 5]);
    const [endedAfter, endedBefore] = [1, 3].map((days) => new Date(first + days * DAY));
    assert.deepEqual(await used({ endedAfter, endedBefore }), [2, 3]);
    const [later] = open();
    const past = await inTurn(5, (day) => usage(later, { at: new Date(first + day * DAY) }));
    assert.deepEqual(
      past.map(({ used, limit, startsAt }) => [used, limit, startsAt.getTime()]),
      [0, 1, 2, 3, 4].map((day) => [day + 1, 100 + day, first + day * DAY]),
    );
    await assert.rejects(usage(later, { at: new Date(first - 9 * DAY) }), /no longer kept/);
  });

  test("gives a count back to a new store in memory", async (t) => {
    const { ledger, used } = scene(t);
    for (const total of [30, 60]) {
      const store = memoryStore({ ledger });
      const limiter = createLimiter({ ...QUOTA, store });
      await spend(30)(limiter);
      await becomes(async () => (await limiter.peek("acme")).remaining, 100 - total);
      await store.close();
      assert.deepEqual(await used(), [total]);
    }
  });

  test("gets what a middleware settles", async (t) => {
    const { open, ledger } = scene(t);
    const { store } = open();
    const settle = (_, { status }) => ({ tokens: status / 100 });
    const limit = rateLimit({
      ...QUOTA,
      unit: "tokens",
      store,
      key: () => "acme",
      cost: { tokens: 30 },
      settle,
    });
    const server = createServer((req, res) =>
      limit(req, res, () => res.writeHead(Number(req.url.slice(1))).end()),
    );
    t.after(() => server.close());
    await fired(server.listen(0, "127.0.0.1"), "listening");
    for (const status of [200, 500])
      await (await fetch(`http://127.0.0.1:${server.address().port}/${status}`)).text();
    const read = async () => (await listed(ledger)).map(({ unit, used, reserved }) => [unit, used, reserved]);
    await becomes(read, [["tokens", 7, 0]]);
  });

  test("makes its store refuse clear()", async (t) => {
    const { open, ledger } = scene(t);
    const { limiter, store } = open();
    await spend(5)(limiter);
    const inMemory = memoryStore({ ledger });
    t.after(() => inMemory.close());
    for (const each of [store, inMemory]) await assert.rejects(each.clear(), /has a ledger.*Use reset/);
    assert.equal((await usage(limiter)).used, 5);
  });
});
