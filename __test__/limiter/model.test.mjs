// The package against a plain model of it, over random policies and random calls.
import { mock, test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { memoryStore, redisStore } from "cooper-rate-limit";
import fc from "fast-check";
import { freshName, sleep } from "../support/kit.mjs";
import { cases, LONG, SHORT, START } from "../support/model-draws.mjs";
import { trial } from "../support/model-trial.mjs";
import { startRedis } from "../support/servers.mjs";
import { SEED, sweep } from "../support/sweep.mjs";

/** How long an answer that is due may take to come from Redis. Only a failing run waits that long. */
const PATIENCE_MS = 5000;
/** How long to look for a smaller case once one has failed. */
const SHRINKING_MS = 10_000;

function holdsFor(kind, runs, compare) {
  let stopShrinkingAt = Number.POSITIVE_INFINITY;
  async function property(drawn) {
    if (Date.now() > stopShrinkingAt) return;
    await compare(drawn).catch((error) => {
      stopShrinkingAt = Math.min(stopShrinkingAt, Date.now() + SHRINKING_MS);
      throw error;
    });
  }
  return fc.assert(fc.asyncProperty(cases(kind), property), {
    seed: SEED,
    numRuns: sweep(runs, 20 * runs),
    includeErrorInReport: true,
  });
}

async function inMemory(drawn) {
  let now = START;
  mock.timers.enable({ apis: ["setTimeout"] });
  performance.now = () => now - START;
  const store = memoryStore({ clock: () => now });
  const world = {
    store,
    now,
    sources: ["store"],
    graceMs: 1,
    driftMs: () => 0,
    tick(ms) {
      now += ms;
      mock.timers.tick(ms);
    },
    async settled(isDone) {
      await nextTurn();
      mock.timers.tick(0);
      await nextTurn();
      isDone();
    },
  };
  try {
    await trial(world, drawn);
  } finally {
    await store.close();
    delete performance.now;
    mock.timers.reset();
  }
}

async function onRedis(url, drawn) {
  const [store, now] = [redisStore({ url, prefix: freshName(), timeout: "10s" }), Date.now()];
  const world = {
    store,
    now,
    sources: ["store", "cache", "lease", "estimate"],
    graceMs: 0,
    driftMs: () => Date.now() - now + 1000,
    async settled(isDone) {
      // A waiter's try that passed an earlier one stays charged until it has been given back.
      const isQuiet = () => isDone() && store.stats().pending === 0;
      for (const end = performance.now() + PATIENCE_MS; !isQuiet() && performance.now() < end; )
        await sleep(1);
    },
  };
  try {
    await trial(world, drawn);
  } finally {
    await store.close();
  }
}

test("in memory, every answer is the model's, to the millisecond", () => holdsFor(SHORT, 1000, inMemory));

test("on Redis, the refusal cache, leases and estimates change no verdict and no wait", async (t) => {
  const redis = await startRedis();
  t.after(redis.stop);
  await holdsFor(LONG, 200, async (drawn) => {
    await redis.admin.flushall();
    await onRedis(redis.url, drawn);
  });
});
