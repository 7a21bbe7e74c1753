// What an outage or a loss does to one customer's quota, step by step. quotas-load.test.mjs has the same under load.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import {
  admitted,
  codesIn,
  inTurn,
  joined,
  sourcesOf,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import { otherProcess } from "../support/scenes.mjs";
import { freePort, startRedis, until } from "../support/servers.mjs";
import { sweep } from "../support/sweep.mjs";

const DAY = 86_400_000;
const QUOTA = { name: "api", period: "month", anchor: new Date(Date.now() - DAY), max: 10 };
const CHARGES = sweep(2000, 50_000);

/**
 * `limiter` is behind a proxy, and reaches no Redis between `cut` and `mend`. `other` is another process's, with no proxy.
 * `billed` closes the first store, so that it has nothing left to send, and gives a customer's usage.
 */
async function setUp(t, { timeout = "10s", ...options } = {}) {
  const redis = await started(t, startRedis());
  const [stderr, proxy] = [stderrOf(t), await started(t, startProxy(redis.port))];
  const [store, reported] = [storeFor(t, { url: proxy.url, timeout }), []];
  const hook = options.thresholds && { onThreshold: (key, { threshold }) => reported.push([key, threshold]) };
  const [limiter, other] = [store, otherProcess(t, redis)].map((each) =>
    createLimiter({ ...QUOTA, store: each, ...hook, ...options }),
  );
  await joined(limiter);
  async function cut() {
    proxy.hooks.request = dropLink;
    // After one lost connection the store tries another, and after that it sends no more checks.
    await inTurn(3, () => limiter.peek("probe"));
  }
  function mend() {
    proxy.hooks.request = proxy.hooks.reply = undefined;
    return joined(limiter);
  }
  const used = async (key, options) => (await other.usage(key, options))[0].used;
  const reaches = (key, count) => until(async () => (await used(key)) === count, `a count of ${count}`);
  const billed = (key) => store.close({ drain: "20s" }).then(() => used(key));
  return { redis, proxy, store, limiter, other, stderr, reported, cut, mend, used, reaches, billed };
}

test('"local" goes on from the last count, and what it admitted is charged once Redis is back', async (t) => {
  const { limiter, cut, mend, billed, stderr } = await setUp(t, { overage: 1 });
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
  await mend();
  assert.equal(admitted(await inTurn(2, () => limiter.consume("known"))), 1);
  assert.deepEqual(
    [await billed("known"), await billed("stranger"), codesIn(stderr)],
    [11, 11, ["STORE_DOWN", "STORE_UP"]],
  );
});

for (const [onStoreError, checks] of [
  ["allow", 30],
  ["deny", 0],
]) {
  test(`"${onStoreError}" bills ${checks} of 30 checks, and keeps settlements and charges`, async (t) => {
    const { limiter, cut, mend, billed } = await setUp(t, { onStoreError });
    const [refunded, settled] = await inTurn(2, () => limiter.consume("a", { cost: 2 }));
    await cut();
    assert.deepEqual(sourcesOf(await together(30, () => limiter.consume("a"))), ["outage"]);
    const results = [
      limiter.refund(refunded),
      limiter.settle(settled, 5),
      limiter.charge("a", { cost: 10 }),
      limiter.restore("a", { month: 99 }),
    ];
    assert.deepEqual(await Promise.all(results), [true, true, false, false]);
    await mend();
    assert.equal(await billed("a"), checks + 15);
  });
}

test('"deny" bills none of 200 checks that Redis runs after they were refused', async (t) => {
  const { redis, limiter, mend, billed } = await setUp(t, {
    onStoreError: "deny",
    max: 1000,
    timeout: "500ms",
  });
  redis.freeze();
  const decisions = await together(200, () => limiter.consume("a")).finally(redis.thaw);
  await mend();
  assert.deepEqual([admitted(decisions), await billed("a")], [0, 0]);
});

test("what an outage admitted goes to the period that it fell in", async (t) => {
  const startsAt = new Date(Date.now() - DAY);
  let period = { startsAt, endsAt: new Date(Date.now() + DAY) };
  const { limiter, cut, mend, billed, used } = await setUp(t, { anchor: () => period });
  await limiter.consume("a");
  await cut();
  await limiter.consume("a", { cost: 3 });
  // An upgrade begins a new period.
  period = { startsAt: new Date(Date.now() + 5), endsAt: new Date(Date.now() + 30 * DAY) };
  await until(() => Date.now() > +period.startsAt + 5);
  await limiter.consume("a", { cost: 5 });
  await mend();
  assert.deepEqual([await billed("a"), await used("a", { at: startsAt })], [5, 4]);
});

test("each of thousands of charges at once is recorded once, whatever it resolves to", async (t) => {
  const { limiter, proxy, billed } = await setUp(t);
  // The connection drops in the middle of them.
  let bytes = 0;
  proxy.hooks.reply = (chunk, link) => {
    const before = bytes;
    bytes += chunk.length;
    return before < CHARGES * 20 && bytes >= CHARGES * 20 ? dropLink(chunk, link) : undefined;
  };
  const results = await together(CHARGES, (n) =>
    limiter.charge(n % 2, { cost: 3, ...(n % 25 === 0 && { jobId: `job${n}` }) }),
  );
  assert(results.includes(false));
  assert.deepEqual([await billed(0), await billed(1)], [CHARGES * 1.5, CHARGES * 1.5]);
});

test("a check whose reply is lost is billed once, and the next check reports its threshold", async (t) => {
  const { limiter, proxy, mend, reaches, billed, reported } = await setUp(t, { thresholds: [0.8] });
  const key = { ip: "203.0.113.7" };
  await limiter.consume(key);
  proxy.hooks.request = (chunk) => {
    if (chunk.includes("{203.0.113.7}")) proxy.hooks.reply = dropLink;
  };
  assert.equal((await limiter.consume(key, { cost: 7 })).source, "outage");
  await reaches(key, 8);
  assert.deepEqual(reported, []);
  await mend();
  await inTurn(2, () => limiter.consume(key));
  await until(() => reported.length);
  assert.deepEqual([await billed(key), reported], [10, [[key, 0.8]]]);
});

test("a threshold that was passed in an outage is reported by the next check, admitted or not", async (t) => {
  const { limiter, other, cut, mend, reaches, reported } = await setUp(t, { thresholds: [0.8] });
  await cut();
  await Promise.all([limiter.consume("near", { cost: 8 }), limiter.consume("spent", { cost: 10 })]);
  await mend();
  await Promise.all([reaches("near", 8), reaches("spent", 10)]);
  assert.deepEqual(reported, []);
  const decisions = [await other.consume("near"), await limiter.consume("spent")];
  await until(() => reported.length === 2);
  await Promise.all([limiter.consume("near"), other.consume("spent")]);
  assert.deepEqual(
    [decisions.map(({ allowed }) => allowed), reported.map(String)],
    [
      [true, false],
      ["near,0.8", "spent,0.8"],
    ],
  );
});

test("after an empty restart a spent quota stays spent, and its threshold is not reported again", async (t) => {
  const { redis, limiter, mend, billed, reported, stderr } = await setUp(t, { thresholds: [0.8] });
  await limiter.consume("a", { cost: 10 });
  await redis.stop();
  await redis.start();
  await mend();
  const { allowed, source } = await limiter.consume("a");
  assert.deepEqual([allowed, source, await billed("a"), reported.length], [false, "store", 10, 1]);
  assert(codesIn(stderr).includes("DATA_LOST"));
});

for (const saved of [100, 150]) {
  for (const order of ["before", "after"]) {
    test(`100 spent before a loss and 50 in its outage stay 150, with a restore of ${saved} ${order} the repair`, async (t) => {
      const { redis, limiter, other, cut, mend, reaches, billed } = await setUp(t, { max: 1000 });
      await limiter.consume("a", { cost: 100 });
      await cut();
      await redis.stop();
      await limiter.consume("a", { cost: 50 });
      await redis.start();
      const restore = async () => assert(await other.restore("a", { month: saved }));
      if (order === "before") await restore();
      await mend();
      await reaches("a", 150);
      if (order === "after") await restore();
      assert.equal(await billed("a"), 150);
    });
  }
}

test("another process does not put back what a reset has cleared", async (t) => {
  const { limiter, other, proxy, mend, billed, stderr } = await setUp(t);
  await limiter.consume("a", { cost: 9 });
  assert(await other.reset("a", { tier: "month" }));
  // A new connection has the process check its accounts.
  proxy.drop();
  await mend();
  assert.equal((await limiter.consume("a", { cost: 2 })).remaining, 8);
  assert.deepEqual([await billed("a"), codesIn(stderr).includes("DATA_LOST")], [2, false]);
});

test("a reset that fails in an outage takes nothing off the bill", async (t) => {
  const { limiter, cut, mend, billed } = await setUp(t);
  await limiter.consume("a", { cost: 2 });
  await cut();
  await limiter.consume("a", { cost: 3 });
  assert.equal(await limiter.reset("a", { tier: "month" }), false);
  await mend();
  assert.equal(await billed("a"), 5);
});

test("close reports the total that it could not send, past the limit of 100,000 accounts too", async (t) => {
  const { limiter, cut, store, stderr } = await setUp(t);
  await cut();
  for (let page = 0; page < 101; page++)
    await together(1000, (n) => limiter.consume(page * 1000 + n, { cost: 2 }));
  await store.close();
  assert.deepEqual(stderr.join().match(/charges of \d+/g), ["charges of 202000"]);
});

test("unconfirmed charges keep no process alive, and one that exits reports their total", async () => {
  const { stderr } = await script(`
    const limiter = createLimiter({ name: "api", period: "month", max: 10, store: redisStore("127.0.0.1:${await freePort()}") });
    await limiter.consume("a", { cost: 6 });`);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "CHARGES_LOST"]);
  assert.match(stderr, /charges of 6 units/);
});
