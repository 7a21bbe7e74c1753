// How decisions are handed out, and what they are good for afterwards.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { codesIn, freshName, LONG, limiterOn } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { PATIENT, placesWith } from "../support/scenes.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    /** Ann and her key are charged 9,000 tokens. One of them is reset and spends 500, and the charge is settled. */
    async function settleAfterReset(t, options) {
      const tier = { window: LONG, max: 10_000, unit: "tokens" };
      const limiter = limiterOn(open(t), { limits: [tier, { ...tier, per: "user" }] });
      const by = { user: "ann" };
      const charge = await limiter.consume("k", { cost: { tokens: 9000 }, by });
      await limiter.reset("k", options);
      await limiter.consume("k", { cost: { tokens: 500 }, by });
      const returned = await limiter.settle(charge, { tokens: 100 });
      const [key, ann] = (await limiter.peek("k", { by })).tiers.map((each) => 10_000 - each.remaining);
      return { returned, used: { key, ann } };
    }

    test("resetting a user voids only that user's part of a settlement", async (t) => {
      const outcome = await settleAfterReset(t, { by: { user: "ann" } });
      assert.deepEqual(outcome, { returned: true, used: { key: 600, ann: 500 } });
    });

    test("resetting a key voids only the key's own part of a settlement", async (t) => {
      assert.deepEqual(await settleAfterReset(t), { returned: true, used: { key: 500, ann: 600 } });
    });
  });
}

/** Each runs in a process of its own, since a warning is given once. */
const withCopies = (source) =>
  script(`
    const limits = [{ window: "${LONG}", max: 10 }, { concurrent: 1 }];
    const limiter = createLimiter({ name: "a", limits, store: memoryStore() });
    const [held, refused] = [await limiter.consume("k", { cost: 4 }), await limiter.consume("k")];
    const copy = (decision) => JSON.parse(JSON.stringify(decision));
    const left = async () => (await limiter.peek("k")).tiers.map((tier) => tier.remaining);
    console.log(JSON.stringify(${source}));`);

for (const method of ["settle", "refund", "release"]) {
  test(`${method} on a copy of an admission changes nothing, and warns once`, async () => {
    const call = `await limiter.${method}(copy(held), 1)`;
    const { result, stderr } = await withCopies(`[${call}, ${call}, await left()]`);
    assert.deepEqual([result, codesIn(stderr)], [[false, false, [6, 0]], ["COPIED_DECISION"]]);
  });
}

test("a refusal, its copy, and a decision that was already settled or released give no warning", async () => {
  const { result, stderr } = await withCopies(`[
    await limiter.refund(refused), await limiter.release(copy(refused)),
    await limiter.settle(held, 1), await limiter.refund(held),
    await limiter.release(held), await limiter.release(held),
  ]`);
  assert.deepEqual([result, stderr], [[false, false, true, false, true, false], ""]);
});

test(
  "every check is answered when a promise hook calls the limiter as answers are handed out",
  PATIENT,
  async () => {
    const source = `
    import { promiseHooks } from "node:v8";
    const store = redisStore({ url: "${redis.url}", timeout: "10s" });
    const limiter = createLimiter({ name: "${freshName()}", window: "${LONG}", max: 100, store });
    await limiter.peek("k");
    const [checks, inner] = [Array.from({ length: 10 }, () => limiter.consume("k")), []];
    const stop = promiseHooks.onSettled((promise) => checks.includes(promise) && inner.push(limiter.consume("inner")));
    const left = async (pending) => (await Promise.all(pending)).map((decision) => decision.remaining);
    const answers = [await left(checks), await left(inner)];
    stop();
    await store.close();
    console.log(JSON.stringify(answers));`;
    const inOrder = Array.from({ length: 10 }, (_, n) => 99 - n);
    assert.deepEqual((await script(source, { timeout: 15_000 })).result, [inOrder, inOrder]);
  },
);
