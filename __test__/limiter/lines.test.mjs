// Many waiters on one key: who is sent to Redis when, who is refused, and with whose figures.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { admitted, capOn, freshName, inTurn, LONG, limiterOn, storeFor, together } from "../support/kit.mjs";
import {
  behindProxy,
  memoryFor,
  nextTurn,
  onFakeTimers,
  PATIENT,
  placesWith,
  watch,
} from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
const as = (user, options) => ({ by: { user }, ...options });
/** For a store whose replies are held back. With rules, a check that came a second later would wait for their version. */
const HELD_BACK = { timeout: "25s", rules: false };

for (const [method, options] of [["consume"], ["wait", { timeout: "1m" }]]) {
  test(
    `${method} asks Redis for each new user without waiting for the reply to the last`,
    PATIENT,
    async (t) => {
      const [{ store, holdReplies }, name] = [await behindProxy(t, redis, HELD_BACK), freshName()];
      const limiter = capOn(store, { name, per: "user" });
      await limiter[method]("k", as("first", options));
      const [replies, pending] = [holdReplies(), []];
      for (let n = 0; n < 30; n++) {
        pending.push(limiter[method]("k", as(n, options)));
        await nextTurn();
      }
      const slots = async () => (await redis.admin.keys(`*:${name}~*`)).length;
      await until(async () => (await slots()) >= 31, "every user's check");
      replies.open();
      assert.equal(admitted(await Promise.all(pending)), 30);
    },
  );

  test(`5,000 calls of ${method} with room for all take one round trip`, PATIENT, async (t) => {
    const [{ store, holdReplies }, name] = [await behindProxy(t, redis, HELD_BACK), freshName()];
    const limiter = limiterOn(store, { name, max: 1e6 });
    await limiter.peek("k");
    const replies = holdReplies();
    const pending = together(5000, () => limiter[method]("k", options));
    await until(async () => (await redis.total(`*:${name}~*`)) === 5000, "every check");
    replies.open();
    const left = (await pending).map((decision) => decision.remaining);
    assert(left.every((remaining, n) => remaining === 1e6 - 1 - n));
  });
}

test(
  "among 9,000 users who wait on their own parts, a release or a newcomer retries no other",
  PATIENT,
  async (t) => {
    const { store } = onFakeTimers(t);
    const limiter = capOn(store, { per: "user" });
    const holds = await together(9000, (n) => limiter.consume("k", as(n)));
    const waiters = holds.map((_, n) => watch(limiter.wait("k", as(n))));
    await nextTurn();
    const before = store.stats().checks;
    assert(before <= 9000 + 2 * 9000, `${before} checks to form the line`);

    assert((await limiter.wait("k", as("newcomer"))).allowed);
    await limiter.release(holds[4500]);
    await nextTurn();
    const served = waiters.flatMap((waiter, n) => (waiter.done ? [[n, waiter.value.allowed]] : []));
    assert.deepEqual(served, [[4500, true]]);
    assert(store.stats().checks - before <= 4, `${store.stats().checks - before} checks for two admissions`);
    await store.close();
  },
);

test("a newcomer is served while 9,000 users wait on their own parts in Redis", PATIENT, async (t) => {
  const limiter = limiterOn(storeFor(t, { url: redis.url, timeout: "25s" }), { max: 1, per: "user" });
  assert.equal(admitted(await together(9000, (n) => limiter.consume("k", as(n)))), 9000);
  const waiters = Array.from({ length: 9000 }, (_, n) => watch(limiter.wait("k", as(n))));
  assert((await limiter.wait("k", as("newcomer"))).allowed);
  assert(waiters.every((waiter) => !waiter.done));
});

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    /** Ann holds her one slot, and has filled the line. */
    async function fullLine(t) {
      const store = open(t);
      const limiter = capOn(store, { per: "user" });
      const held = await limiter.consume("k", as("ann"));
      const anns = Array.from({ length: 10_000 }, () => watch(limiter.wait("k", as("ann"))));
      t.after(() => limiter.release(held));
      return { store, limiter, anns };
    }

    test("a user with room is served though another has filled the line", PATIENT, async (t) => {
      const { limiter } = await fullLine(t);
      const { allowed, source } = await limiter.wait("k", as("bob"));
      assert.deepEqual([allowed, source], [true, "store"]);
    });

    test(
      "a full line refuses the user who has the most in it, and keeps the newcomer",
      PATIENT,
      async (t) => {
        const { limiter, anns } = await fullLine(t);
        const held = await limiter.consume("k", as("bob"));
        const bob = watch(limiter.wait("k", as("bob")));
        await until(() => bob.done || anns.some((ann) => ann.done));
        await limiter.release(held);
        await until(() => bob.done);
        const refused = anns.filter((ann) => ann.done).map((ann) => ann.value.source);
        assert.deepEqual([bob.value.allowed, refused], [true, ["overload"]]);
      },
    );

    test("stats counts a waiter that a full line refuses", PATIENT, async (t) => {
      const { store, limiter, anns } = await fullLine(t);
      anns.push(watch(limiter.wait("k", as("ann"))));
      const { value } = await until(() => anns.find((ann) => ann.done));
      assert.deepEqual([value.source, store.stats().overloadDecisions], ["overload", 1]);
    });

    test("run names the bound on the line when that refuses it", PATIENT, async (t) => {
      const limiter = limiterOn(open(t), { max: 1 });
      await limiter.consume("k");
      const runs = Array.from({ length: 12_000 }, () => watch(limiter.run("k", assert.fail)));
      const refused = () => runs.filter((run) => run.done);
      await until(() => refused().length >= 2000);
      assert.equal(refused().length, 2000);
      for (const { error } of refused()) {
        assert.deepEqual([error.code, error.decision.source], ["ERR_RATE_LIMIT_REFUSED", "overload"]);
        assert.match(error.message, /10,000/);
      }
    });

    test("a waiter whose time is up behind another user gets its own figures", PATIENT, async (t) => {
      const limiter = limiterOn(open(t), {
        limits: [{ concurrent: 1 }, { window: LONG, max: 10, per: "user" }],
      });
      await limiter.run("k", () => {}, as("bob", { cost: 7 }));
      const held = await limiter.consume("k", as("ann"));
      const ann = limiter.wait("k", as("ann"));
      const bob = await limiter.wait("k", as("bob", { timeout: "30ms", max: [1, 20] }));
      await limiter.release(held);
      await limiter.release(await ann);
      assert.deepEqual([bob.allowed, bob.tiers[1].limit, bob.tiers[1].remaining], [false, 20, 13]);
    });

    for (const timeout of [undefined, "1h"]) {
      const patience = timeout ? "with a timeout" : "with no timeout";
      test(`a cost above max is refused for ever behind another waiter, ${patience}`, PATIENT, async (t) => {
        const limiter = limiterOn(open(t));
        await limiter.consume("k", { cost: 5 });
        const first = watch(limiter.wait("k"));
        const tooExpensive = watch(limiter.wait("k", { cost: 6, timeout }));
        await until(() => tooExpensive.done, "the refusal", 5000);
        assert.deepEqual([tooExpensive.value.retryAfterMs, first.done], [Number.POSITIVE_INFINITY, false]);
      });
    }
  });
}

test("resetting a key lets in its users' waiters at once, and in order", PATIENT, async (t) => {
  const { store, pass } = onFakeTimers(t);
  const [limiter, order] = [limiterOn(store, { per: "user", lockout: "manual" }), []];
  await limiter.block("k", "1h");
  await inTurn(3, async (n) => {
    limiter.wait("k", as(n)).then(
      () => order.push(n),
      () => {},
    );
    await pass(0);
  });
  await limiter.reset("k");
  await pass(0);
  await store.close();
  assert.deepEqual(order, [0, 1, 2]);
});

test("a signal with no removeEventListener is refused, and the key's line goes on", PATIENT, async (t) => {
  const limiter = limiterOn(memoryFor(t));
  const signal = { aborted: false, addEventListener() {} };
  await assert.rejects(limiter.wait("k", { signal }), {
    code: "ERR_RATE_LIMIT_INVALID_ARGUMENT",
    message: /signal/,
  });
  assert.equal((await limiter.wait("k")).remaining, 4);
});
