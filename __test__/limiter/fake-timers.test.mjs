// Fake timers and a memory store's `clock` move waits and renewals.
import assert from "node:assert/strict";
import { test } from "node:test";
import { capOn, limiterOn, stderrOf } from "../support/kit.mjs";
import { onFakeTimers, PATIENT, watch } from "../support/scenes.mjs";

for (const [algorithm, waitMs] of [
  ["fixed-window", 60_000],
  ["sliding-window", 90_000],
  ["sliding-log", 60_000],
  ["token-bucket", 30_000],
  ["first-request-window", 60_000],
]) {
  test(`a wait on a ${algorithm} ends when the fake clock has made room`, PATIENT, async (t) => {
    const { store, pass } = onFakeTimers(t);
    const limiter = limiterOn(store, { window: "1m", max: 2, algorithm });
    await limiter.consume("k", { cost: 2 });
    const waiter = watch(limiter.wait("k"));
    await pass(waitMs - 1);
    assert.equal(waiter.done, false);
    await pass(51);
    assert.equal(waiter.value?.allowed, true);
  });
}

test("one jump of the fake clock ends a long wait", PATIENT, async (t) => {
  const { store, pass } = onFakeTimers(t);
  const limiter = limiterOn(store, { window: "1h", max: 1 });
  await limiter.consume("k");
  const waiter = watch(limiter.wait("k"));
  await pass(0);
  t.mock.timers.tick(3_600_000);
  await pass(0);
  assert.equal(waiter.value?.allowed, true);
});

test("a waiter's timeout follows the fake clock", PATIENT, async (t) => {
  const { store, pass } = onFakeTimers(t);
  const limiter = capOn(store);
  const held = await limiter.consume("k");
  const waiter = watch(limiter.wait("k", { timeout: "10s" }));
  await pass(9999);
  assert.equal(waiter.done, false);
  await pass(2);
  assert.deepEqual([waiter.value?.allowed, await limiter.release(held)], [false, true]);
});

test("a hold never lapses while the fake clock passes many times its ttl", PATIENT, async (t) => {
  const { store, pass } = onFakeTimers(t);
  const limiter = capOn(store, { ttl: "3s" });
  const held = await limiter.consume("k");
  await pass(0);
  const stderr = stderrOf(t);
  for (let passed = 0; passed < 15_000; passed += 250) {
    await pass(250);
    assert.equal((await limiter.peek("k")).remaining, 0, `it lapsed after ${passed + 250} ms`);
  }
  assert.deepEqual([await limiter.release(held), stderr], [true, []]);
});
