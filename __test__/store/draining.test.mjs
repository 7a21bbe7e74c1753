// `close({ drain })`.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { capOn, freshName, LONG, limiterOn, stderrOf, storeFor, together } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import {
  CLOSED,
  nextTurn,
  onFakeTimers,
  otherProcess,
  PATIENT,
  placesWith,
  watch,
} from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
/** Longer than any test may take, so a `close` that resolves has not waited for it. */
const DRAIN = { drain: "10m" };

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    test("draining ends the waiters and admits nobody new", PATIENT, async (t) => {
      const store = open(t);
      const limiter = capOn(store);
      const held = await limiter.consume("k");
      const waiter = assert.rejects(limiter.wait("k"), CLOSED);
      const closing = store.close(DRAIN);
      try {
        await waiter;
        await assert.rejects(limiter.consume("other"), CLOSED);
        await assert.rejects(limiter.wait("other"), CLOSED);
        await assert.rejects(limiter.run("other", assert.fail), CLOSED);
      } finally {
        await limiter.release(held);
      }
      await closing;
    });

    test("settle and release work while it drains, and the last release ends it", PATIENT, async (t) => {
      const store = open(t);
      const limits = [{ window: LONG, max: 100 }, { concurrent: 2 }];
      const limiters = [limiterOn(store, { limits }), limiterOn(store, { limits })];
      const holds = await together(2, (n) => limiters[n].consume("k", { cost: 10 }));
      const closing = store.close(DRAIN);
      const closed = watch(closing);
      const first = [await limiters[0].settle(holds[0], 30), await limiters[0].release(holds[0])];
      const refunded = await limiters[1].refund(holds[1]);
      await nextTurn();
      const closedEarly = closed.done;
      const last = await limiters[1].release(holds[1]);
      await closing;
      assert.deepEqual([first, refunded, closedEarly, last], [[true, true], true, false, true]);
      assert.equal(store.stats().connection, "closed");
    });

    test("with no hold, draining ends at once", PATIENT, async (t) => {
      const store = open(t);
      await capOn(store).run("k", () => {});
      await store.close(DRAIN);
      assert.equal(store.stats().connection, "closed");
    });

    test("a bad duration rejects, and leaves the store open", PATIENT, async (t) => {
      stderrOf(t);
      const store = open(t);
      const limiter = limiterOn(store);
      for (const drain of ["soon", 20, "-1s"]) await assert.rejects(store.close({ drain }), /drain/);
      assert((await limiter.consume("k")).allowed);
      await store.close();
      await assert.rejects(limiter.consume("k"), CLOSED);
    });
  });
}

test("draining waits for an unreleased hold until its time is up", PATIENT, async (t) => {
  const { store, pass } = onFakeTimers(t);
  const limiter = capOn(store);
  const held = await limiter.consume("k");
  const closed = watch(store.close({ drain: "20s" }));
  await pass(19_900);
  assert.equal(closed.done, false);
  await pass(200);
  assert.deepEqual([closed.done, closed.error, await limiter.release(held)], [true, undefined, false]);
});

test("a hold that outlasts the draining is left to its ttl", PATIENT, async (t) => {
  const [store, name] = [storeFor(t, redis.url), freshName()];
  const limiter = capOn(store, { name, ttl: "1h" });
  const held = await limiter.consume("k");
  await store.close({ drain: "100ms" });
  const { remaining } = await capOn(otherProcess(t, redis), { name }).peek("k");
  assert.deepEqual([await limiter.release(held), remaining], [false, 0]);
});

test("holds are renewed while it drains, and Redis learns how the work ended", PATIENT, async (t) => {
  stderrOf(t);
  const store = storeFor(t, redis.url);
  const policy = {
    name: freshName(),
    limits: [
      { window: LONG, max: 100 },
      { concurrent: 1, ttl: "300ms" },
    ],
  };
  const limiter = limiterOn(store, policy);
  const held = await limiter.consume("k", { cost: 10 });
  const closing = store.close(DRAIN);
  /** When the hold ends, as each renewal has set it. */
  const ends = new Set();
  async function isRenewedTwice() {
    const [key = "none"] = await redis.admin.keys(`*:${policy.name}~*~concurrent`);
    const [, end] = await redis.admin.zrange(key, "0", "0", "WITHSCORES");
    return end && ends.add(end).size > 2;
  }
  try {
    await until(isRenewedTwice, "two renewals", 5000);
    await limiter.settle(held, 30);
  } finally {
    await limiter.release(held);
  }
  await closing;
  const { tiers } = await limiterOn(otherProcess(t, redis), policy).peek("k");
  assert.deepEqual([tiers[0].remaining, tiers[1].remaining], [70, 1]);
});

test(
  "draining one store leaves another on its connection open, and waits for none of its holds",
  PATIENT,
  async (t) => {
    const [leaving, staying] = [storeFor(t, redis.url), storeFor(t, redis.url)];
    const limiter = capOn(staying, { concurrent: 2 });
    const held = await limiter.consume("k");
    await leaving.close(DRAIN);
    assert.deepEqual([await limiter.run("k", () => true), await limiter.release(held)], [true, true]);
  },
);

test("draining keeps the process alive until it ends, and no longer", PATIENT, async () => {
  const source = `
    const store = redisStore({ url: "${redis.url}", timeout: "10s" });
    const limiter = createLimiter({ name: "${freshName()}", concurrent: 1, store });
    const held = await limiter.consume("k");
    let released;
    setTimeout(() => (released = limiter.release(held)), 100).unref();
    await store.close({ drain: "10m" });
    console.log((await released) ?? false);`;
  assert.equal((await script(source, { timeout: 20_000 })).result, true);
});

test("close still works as a signal's listener, which is given the signal's name", PATIENT, async () => {
  const source = `
    const store = memoryStore(), limiter = createLimiter({ name: "a", window: "${LONG}", max: 1, store });
    await limiter.consume("k");
    process.once("SIGTERM", store.close);
    const waiter = limiter.wait("k").catch((error) => error.code);
    process.kill(process.pid, "SIGTERM");
    console.log(JSON.stringify(await waiter));`;
  const { result, stderr } = await script(source, { timeout: 20_000 });
  assert.deepEqual([result, stderr], [CLOSED.code, ""]);
});
