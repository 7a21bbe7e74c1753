// A process's share is sized by what is left, and never stands in that process's own way.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { freshName, limiterOn, storeFor } from "../support/kit.mjs";
import { otherProcess } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

test("a first share is an eighth of what is left at most", async (t) => {
  const policy = { name: freshName(), max: 1000 };
  await limiterOn(otherProcess(t, redis), policy).consume("k", { cost: 970 });
  const limiter = limiterOn(storeFor(t, redis.url), { ...policy, lease: true });
  for (let spent = 971; spent <= 982; spent++) {
    assert((await limiter.consume("k")).allowed);
    // Its answer follows that of any call for a share.
    await limiter.peek("other");
    const share = (await redis.total(`*:${policy.name}~*`)) - spent;
    assert(
      share <= Math.ceil((1000 - spent) / 8) + 1,
      `it holds ${share} of the ${1000 - spent} that are left`,
    );
  }
});

/** Gives a limiter that has spent 20 of `key`'s 1,000, and holds a share of the rest. `peek` counts a share as used. */
function holdingShare(t) {
  const limiter = limiterOn(storeFor(t, redis.url), { max: 1000, lease: true });
  let keys = 0;
  return until(async () => {
    const key = `k${++keys}`;
    for (let n = 0; n < 20; n++) await limiter.consume(key);
    return (await limiter.peek(key)).remaining < 980 && { limiter, key };
  }, "a share");
}

for (const cost of [975, 980]) {
  test(`with 980 left, a cost of ${cost} is not refused by the process's own share`, async (t) => {
    const { limiter, key } = await holdingShare(t);
    assert.equal((await limiter.consume(key, { cost })).allowed, true);
    assert.equal((await limiter.consume(key, { cost: 981 - cost })).allowed, false);
  });
}

test("a check with another max is not refused by the process's own share", async (t) => {
  const { limiter, key } = await holdingShare(t);
  assert.equal((await limiter.consume(key, { max: 21 })).allowed, true);
});
