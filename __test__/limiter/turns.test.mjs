// Processes that have waiters take turns. Time is counted in jobs, which a busy machine slows along with all else.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { capOn, freshName, inTurn, limiterOn, sleep, together } from "../support/kit.mjs";
import { otherProcess, PATIENT, watch } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

/** One limiter in each of `count` processes, all connected and with one budget. */
async function processes(t, count, make, options) {
  const name = freshName();
  const limiters = Array.from({ length: count }, () => make(otherProcess(t, redis), { name, ...options }));
  await Promise.all(limiters.map((limiter) => limiter.peek("k")));
  return limiters;
}

/** Keeps `count` calls of `run` going, until the function that it returns is called. */
function keepBusy(limiter, count, work, options) {
  const controller = new AbortController();
  const { signal } = controller;
  const loops = together(count, async () => {
    while (!signal.aborted)
      await limiter
        .run("k", work, { ...options, signal })
        .catch((error) => assert.equal(error, signal.reason));
  });
  return () => {
    controller.abort();
    return loops;
  };
}

describe("between processes", { concurrency: true }, () => {
  test("four that keep a cap full each get a fifth of the turns or more", PATIENT, async (t) => {
    const limiters = await processes(t, 4, capOn, { concurrent: 4 });
    const turns = [];
    let [running, most] = [0, 0];
    const start = (limiter, n) =>
      keepBusy(limiter, 8, async () => {
        turns.push(n);
        most = Math.max(most, ++running);
        await sleep(20);
        running--;
      });
    // The first has every slot when the others come.
    const stops = [start(limiters[0], 0)];
    await until(() => most === 4);
    stops.push(...[1, 2, 3].map((n) => start(limiters[n], n)));
    turns.length = 0;
    await until(() => turns.length >= 600, "600 jobs", 25_000);
    await Promise.all(stops.map((stop) => stop()));
    const shares = limiters.map((_, n) => turns.filter((turn) => turn === n).length);
    assert(Math.min(...shares) >= turns.length / 5, `the jobs done were ${shares}`);
    assert.equal(most, 4);
  });

  test("one job gets its turn among another's endless jobs", PATIENT, async (t) => {
    const [busy, other] = await processes(t, 2, capOn);
    let jobs = 0;
    const stop = keepBusy(busy, 3, async () => {
      jobs++;
      await sleep(50);
    });
    await until(() => jobs >= 2);
    const before = jobs;
    const job = watch(other.run("k", () => jobs - before));
    await until(() => job.done || jobs - before > 30);
    await stop();
    await until(() => job.done);
    // Half a second is 10 of them. The rest is for a machine that delays the waiter's round trips.
    assert(job.value <= 15, `${job.value} jobs went first`);
  });

  test("a large cost is not passed for ever by small ones", PATIENT, async (t) => {
    const bucket = { algorithm: "token-bucket", window: "1s", max: 200, burst: 50 };
    const [large, ...small] = await processes(t, 4, limiterOn, bucket);
    let passed = 0;
    const stops = small.map((limiter) => keepBusy(limiter, 2, () => passed++, { cost: 5 }));
    // The first ten empty the bucket.
    await until(() => passed >= 15);
    const job = watch(large.run("k", () => passed, { cost: 50 }));
    await until(() => job.done || passed > 150);
    await Promise.all(stops.map((stop) => stop()));
    await until(() => job.done);
    assert(job.value <= 150, `it was served only after the ${job.value} small ones had stopped`);
  });

  test("a place in line lapses when its process stops asking", PATIENT, async (t) => {
    const [here, gone] = await processes(t, 2, capOn);
    const held = await here.consume("k");
    assert.equal((await gone.wait("k", { timeout: "700ms" })).allowed, false);
    await here.release(held);
    assert(await here.run("k", () => true, { timeout: "20s" }));
  });

  test("consume and peek ignore another's turn", PATIENT, async (t) => {
    const [here, there] = await processes(t, 2, limiterOn, { max: 5 });
    await here.consume("k", { cost: 3 });
    const waiter = watch(there.wait("k", { cost: 4 }));
    // The waiter must have waited for long enough to get the next turn.
    await sleep(1200);
    assert.deepEqual(
      [(await here.peek("k")).allowed, (await here.consume("k")).allowed, waiter.done],
      [true, true, false],
    );
  });

  test("nothing is written for turns until a waiter is refused", PATIENT, async (t) => {
    const name = freshName();
    const limiter = limiterOn(otherProcess(t, redis), { name });
    await inTurn(5, () => limiter.wait("k"));
    assert.equal((await limiter.consume("k")).allowed, false);
    assert.equal((await redis.admin.keys(`*:${name}~*`)).length, 1);
  });
});
