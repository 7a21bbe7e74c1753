// `wait` and `run`.
import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { after, describe, test } from "node:test";
import timers from "node:timers";
import {
  ALGORITHMS,
  admitted,
  capOn,
  foundSingle,
  gate,
  LONG,
  limiterOn,
  sleep,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { CLOSED, memoryFor, PATIENT, placesWith } from "../support/scenes.mjs";
import { startCluster, startRedis, until } from "../support/servers.mjs";

const [redis, cluster] = await Promise.all([startRedis(), startCluster()]);
after(() => Promise.all([redis.stop(), cluster.stop()]));
const calls = () => redis.calls("eval", "evalsha");
const upTo = (count) => Array.from({ length: count }, (_, n) => n);

for (const [where, open] of [
  ...placesWith(redis),
  ["on a cluster", (t) => storeFor(t, { cluster: cluster.urls })],
]) {
  describe(where, { concurrency: true }, () => {
    for (const algorithm of ALGORITHMS) {
      test(`${algorithm} admits in order, and a cheap waiter does not pass an expensive one`, async (t) => {
        const [limiter, order] = [limiterOn(open(t), { window: "100ms", max: 20, algorithm }), []];
        await together(20, async (n) => {
          assert((await limiter.wait("k", { cost: n % 5 === 2 ? 11 : 1 })).allowed);
          order.push(n);
        });
        assert.deepEqual(order, upTo(20));
      });
    }

    test("run keeps to the cap and the order, and releases after a failure too", PATIENT, async (t) => {
      const [limiter, order, full] = [capOn(open(t), { concurrent: 3 }), [], gate()];
      let [running, most] = [0, 0];
      const work = async (n) => {
        order.push(n);
        most = Math.max(most, ++running);
        if (most >= 3) full.open();
        await full.wait();
        running--;
        if (n % 2) throw n;
        return n;
      };
      assert.deepEqual(await together(40, (n) => limiter.run("k", () => work(n)).catch((n) => n)), upTo(40));
      assert.deepEqual([order, most, (await limiter.peek("k")).remaining], [upTo(40), 3, 3]);
    });

    test("one who is held up by its own part is passed over, and lends nobody its refusal", async (t) => {
      const limiter = limiterOn(open(t), {
        limits: [
          { window: LONG, max: 99 },
          { concurrent: 1, per: "user" },
        ],
      });
      const wait = (user, timeout) => limiter.wait("k", { by: { user }, timeout });
      const first = await wait("ann");
      const second = wait("ann");
      assert.equal(admitted(await together(30, (n) => wait(`other${n}`, "0ms"))), 30);
      await limiter.release(first);
      assert((await second).allowed);
    });

    test("a wait that is known to be too long is refused at once, and starts no lockout", async (t) => {
      const limiter = limiterOn(open(t), { max: 2, algorithm: "sliding-log", lockout: "1h" });
      const first = await limiter.wait("k", { cost: 2 });
      assert.equal((await limiter.wait("k", { cost: 3 })).retryAfterMs, Number.POSITIVE_INFINITY);
      assert.equal((await limiter.wait("k", { timeout: "20d" })).allowed, false);
      const patient = limiter.wait("k");
      await assert.rejects(
        limiter.run("k", assert.fail, { timeout: "20d" }),
        (error) => error.code === "ERR_RATE_LIMIT_REFUSED" && error.decision.retryAfterMs > 20 * 86_400_000,
      );
      await limiter.refund(first);
      assert.equal((await patient).remaining, 1);
    });

    test("a wait for a slot lasts until its timeout, though the refusal advises a second", async (t) => {
      const limiter = capOn(open(t));
      const [held, start] = [await limiter.consume("k"), performance.now()];
      assert.equal(admitted(await together(50, () => limiter.wait("k", { timeout: "120ms" }))), 0);
      assert(performance.now() - start >= 119);
      await limiter.release(held);
    });

    test("an abort rejects with its reason, charges nothing, and lets a cheaper waiter in", async (t) => {
      const limiter = limiterOn(open(t), { limits: [{ window: LONG, max: 5 }, { concurrent: 5 }] });
      const [controller, reason] = [new AbortController(), new Error("enough")];
      const { signal } = controller;
      const held = await limiter.consume("k", { cost: 4 });
      const aborted = upTo(20).map(() => limiter.wait("k", { cost: 2, signal }));
      const cheap = limiter.wait("k");
      await limiter.peek("k");
      aborted.push(limiter.wait("in flight", { signal }));
      controller.abort(reason);
      aborted.push(limiter.wait("late", { signal }));
      await Promise.all(aborted.map((each) => assert.rejects(each, reason)));
      assert((await cheap).allowed);
      await until(async () => (await limiter.peek("in flight")).tiers.every((tier) => tier.remaining === 5));
      assert.deepEqual(getEventListeners(signal, "abort"), []);
      await limiter.release(held);
    });

    test('with lockout: "manual" no refusal locks, and a block holds up waiters until it ends', async (t) => {
      const limiter = limiterOn(open(t), {
        limits: [{ window: LONG, max: 2 }, { concurrent: 9 }],
        lockout: "manual",
      });
      await limiter.consume("k");
      assert.equal((await limiter.consume("k", { cost: 2 })).allowed, false);
      assert((await limiter.consume("k")).allowed);
      await limiter.block("long", "1h");
      assert((await limiter.wait("long", { timeout: "30m" })).retryAfterMs > 3_000_000);
      const start = performance.now();
      await limiter.block("short", "150ms");
      assert((await limiter.wait("short")).allowed);
      assert(performance.now() - start >= 148);
    });

    test("a reset lets waiters in", async (t) => {
      const limiter = limiterOn(open(t), { max: 1 });
      await limiter.consume("k");
      const waiting = limiter.wait("k");
      await limiter.reset("k");
      assert((await waiting).allowed);
    });
  });

  // It keeps the event loop busy for a long time, so it does not run beside the others.
  test(`${where}, the waiter after 10,000 is refused, and close rejects them all`, async (t) => {
    const store = open(t);
    const limiter = limiterOn(store, { max: 1 });
    await limiter.consume("k");
    const codes = together(10_000, () => limiter.wait("k").catch((error) => error.code));
    const { allowed, source } = await limiter.wait("k");
    assert.deepEqual([allowed, source, (await limiter.wait("other")).allowed], [false, "overload", true]);
    await store.close();
    assert.deepEqual(new Set(await codes), new Set([CLOSED.code]));
    await assert.rejects(limiter.wait("k"), CLOSED);
  });
}

for (const [algorithm, burst] of [
  ["fixed-window"],
  ["sliding-window"],
  ["sliding-log"],
  ["token-bucket", 1],
]) {
  test(`waiting on a ${algorithm} costs about one call to Redis for each admission`, async (t) => {
    const limiter = limiterOn(storeFor(t, redis.url), { window: "100ms", max: 10, algorithm, burst });
    await limiter.peek("k");
    const before = await calls();
    await together(30, () => limiter.wait("k"));
    const made = (await calls()) - before;
    t.diagnostic(`${made} calls`);
    assert(made <= 45, `${made} calls`);
  });
}

test("a waiter sleeps a round trip less than its wait, so that a full bucket does not idle", async (t) => {
  const slow = await startProxy(redis.port, { reply: () => 200 });
  const limiter = limiterOn(storeFor(t, slow.url), { window: "1s", max: 1, algorithm: "token-bucket" });
  t.after(slow.stop);
  const timer = t.mock.method(timers, "setTimeout");
  assert.equal(admitted(await together(2, () => limiter.wait("k"))), 2);
  const longest = Math.max(...timer.mock.calls.map((call) => call.arguments[1]));
  assert(longest > 0 && longest <= 802, `it slept ${longest} ms`);
});

test("waiters who time out one after another behind a hold add no calls to the polls", async (t) => {
  const slow = await startProxy(redis.port, { reply: () => 10 });
  const store = storeFor(t, slow.url);
  const limiter = capOn(store);
  t.after(slow.stop);
  await foundSingle(store);
  const held = await limiter.consume("k");
  // Those who time out before Redis's first answer must each ask for their figures, so a slow moment spoils an attempt.
  await until(async () => {
    const [before, start] = [await calls(), performance.now()];
    await together(150, (n) => limiter.wait("k", { timeout: `${50 + 2 * n}ms` }));
    return (await calls()) - before <= 6 + (performance.now() - start) / 80;
  }, "a line that makes no calls but its polls");
  await limiter.release(held);
});

test("a waiter whose check is in flight at close is rejected", async (t) => {
  const [proxy, reply] = [await startProxy(redis.port), gate()];
  t.after(proxy.stop);
  const store = storeFor(t, proxy.url);
  const limiter = capOn(store);
  const held = await limiter.consume("k");
  proxy.hooks.reply = reply.wait;
  const rejected = assert.rejects(limiter.wait("k"), CLOSED);
  await reply.reached;
  await Promise.all([store.close(), reply.open(), rejected]);
  await limiter.release(held);
});

test("in an outage waiters are counted here, admitted, or kept waiting, by onStoreError", async (t) => {
  stderrOf(t);
  const down = await startRedis();
  t.after(down.stop);
  await down.stop();
  const store = storeFor(t, down.url);
  const [local, allow, deny] = ["local", "allow", "deny"].map((onStoreError) =>
    limiterOn(store, { onStoreError }),
  );
  const tries = async (limiter) => admitted(await together(8, () => limiter.wait("k", { timeout: "30ms" })));
  assert.deepEqual(await Promise.all([local, allow, deny].map(tries)), [5, 8, 0]);
  const patient = deny.wait("k");
  assert.equal(await Promise.race([patient, sleep(20)]), undefined);
  await down.start();
  assert.equal((await patient).source, "store");
});

test("a waiter keeps the process alive, and a timeout that was not needed does not", async () => {
  const { result } = await script(`
    const limiter = createLimiter({ name: "w", store: memoryStore(), window: "150ms", max: 1, algorithm: "sliding-log" });
    await limiter.consume("k");
    await limiter.wait("k");
    limiter.wait("k", { timeout: "1d" }).then(({ allowed }) => console.log(allowed));`);
  assert.equal(result, true);
});

test("a bad timeout, signal or work is an error that names it", async (t) => {
  const limiter = limiterOn(memoryFor(t));
  await assert.rejects(limiter.wait("k", { timeout: "soon" }), /timeout/);
  await assert.rejects(limiter.wait("k", { signal: new AbortController() }), /signal/);
  await assert.rejects(limiter.run("k", {}), /work/);
});
