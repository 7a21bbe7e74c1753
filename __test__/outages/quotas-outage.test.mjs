// What an outage does to a quota. The simulator checks the same books under random faults.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import {
  admitted,
  codesIn,
  inTurn,
  joined,
  sleep,
  sourcesOf,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { freePort, startRedis, until } from "../support/servers.mjs";

const QUOTA = { name: "api", period: "month", anchor: new Date(Date.now() - 86_400_000), max: 10 };

/** Between `cut` and `mend`, Redis keeps its data and no check is sent to it. */
async function setUp(t, options) {
  const redis = await started(t, startRedis());
  const [stderr, proxy] = [stderrOf(t), await started(t, startProxy(redis.port))];
  const store = storeFor(t, proxy.url);
  const limiter = createLimiter({ ...QUOTA, store, ...options });
  await joined(limiter);
  async function cut() {
    proxy.hooks.request = (_, link) => link.drop() && false;
    // After one lost connection the store tries another, and after that it sends no more checks.
    await inTurn(3, () => limiter.peek("probe"));
  }
  const mend = () => delete proxy.hooks.request;
  const reaches = (total) =>
    until(async () => (await redis.total("cooper:rl:{*")) === total, `a total of ${total}`);
  return { redis, proxy, store, limiter, stderr, cut, mend, reaches };
}

test('"local" goes on from the last count, and what it admitted is charged once Redis is back', async (t) => {
  const told = [];
  const { limiter, cut, mend, reaches, stderr } = await setUp(t, {
    thresholds: [0.8],
    onThreshold: (key) => told.push(key),
    overage: 1,
  });
  await limiter.consume("known", { cost: 7 });
  await cut();
  const [known, stranger] = await together(2, (n) =>
    inTurn(12, () => limiter.consume(n ? "stranger" : "known")),
  );
  assert.deepEqual(
    [admitted(known), admitted(stranger), known[0].remaining, known[0].source],
    [4, 11, 2, "outage"],
  );
  await assert.rejects(limiter.usage("known"), { code: "ERR_RATE_LIMIT_UNAVAILABLE" });
  await limiter.refund(known[0]);
  mend();
  await reaches(21);
  assert.deepEqual(told, []);
  assert.equal(admitted(await inTurn(2, () => limiter.consume("known"))), 1);
  assert.deepEqual([told, codesIn(stderr)], [["known"], ["STORE_DOWN", "STORE_UP"]]);
});

test('"allow" is charged past max, "deny" charges nothing, and settlements and charges are kept under both', async (t) => {
  for (const [onStoreError, total] of [
    ["allow", 30 + 15],
    ["deny", 15],
  ]) {
    const { limiter, cut, mend, reaches } = await setUp(t, { onStoreError });
    const [refunded, settled] = await inTurn(2, () => limiter.consume("a", { cost: 2 }));
    await cut();
    assert.deepEqual(sourcesOf(await together(30, () => limiter.consume("a"))), ["outage"]);
    const kept = [
      limiter.refund(refunded),
      limiter.settle(settled, 5),
      limiter.charge("a", { cost: 10 }),
      limiter.restore("a", { month: 99 }),
    ];
    assert.deepEqual(await Promise.all(kept), [true, true, true, false]);
    mend();
    await reaches(total);
  }
});

test("a late charge goes to the period that it fell in", async (t) => {
  let anchor = QUOTA.anchor;
  const { limiter, cut, mend, reaches } = await setUp(t, { anchor: () => anchor });
  await cut();
  anchor = new Date(Date.now() + 1000);
  const isBefore = (await limiter.consume("a", { cost: 3 })).resetMs <= 1000;
  await sleep(anchor - Date.now() + 5);
  await limiter.consume("a", { cost: 4 });
  mend();
  await reaches(7);
  const used = await together(
    2,
    async (n) => (await limiter.usage("a", { at: new Date(anchor - 1 + n) }))[0].used,
  );
  assert.deepEqual(used, isBefore ? [3, 4] : [0, 7]);
});

test("a check or a late charge whose reply is lost is never sent again, and a warning has the latter", async (t) => {
  const { limiter, proxy, cut, mend, redis, stderr } = await setUp(t, { max: 100 });
  let isCharge = false;
  proxy.hooks.reply = (_, link) => (isCharge ? link.drop() && false : undefined);
  const watch = (chunk) => {
    isCharge = chunk.includes("{203.0.113.7}");
  };
  proxy.hooks.request = watch;
  assert.equal((await limiter.consume({ ip: "203.0.113.7" }, { cost: 2 })).source, "outage");
  await cut();
  await limiter.consume({ ip: "203.0.113.7" }, { cost: 5 });
  proxy.hooks.request = watch;
  await until(() => codesIn(stderr).includes("CHARGES_LOST"));
  mend();
  isCharge = false;
  await joined(limiter);
  assert.match(stderr.join(), /charges of 5 units from an outage/);
  assert.equal(await redis.total(), 7);
});

test("a Redis that will not write is charged when it will", async (t) => {
  const { limiter, redis, reaches } = await setUp(t);
  await redis.admin.config("SET", "maxmemory", "1");
  assert.equal(admitted(await inTurn(4, () => limiter.consume("a"))), 4);
  await redis.admin.config("SET", "maxmemory", "0");
  await reaches(4);
});

test("a reset of the period drops its late charges, and any other reset keeps them", async (t) => {
  const { limiter, cut, mend, store, redis } = await setUp(t);
  await cut();
  await together(2, (n) => limiter.consume(n, { cost: 3 + n }));
  assert.deepEqual([await limiter.reset(0, { tier: "month" }), await limiter.reset(1)], [false, false]);
  mend();
  await store.close({ drain: "20s" });
  assert.equal(await redis.total(), 4);
});

test("close gives the total that it could not send, past the limit of 100,000 counters too", async (t) => {
  const { limiter, cut, store, stderr } = await setUp(t);
  await cut();
  for (let page = 0; page < 101; page++)
    await together(1000, (n) => limiter.consume(page * 1000 + n, { cost: 2 }));
  await store.close();
  assert.deepEqual(stderr.join().match(/charges of \d+/g), ["charges of 202000"]);
});

test("late charges keep no process alive, and one that exits says what they came to", async () => {
  const { stderr } = await script(`
    const limiter = createLimiter({ name: "api", period: "month", max: 10, store: redisStore("127.0.0.1:${await freePort()}") });
    await limiter.consume("a", { cost: 6 });`);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "CHARGES_LOST"]);
  assert.match(stderr, /charges of 6 units/);
});
