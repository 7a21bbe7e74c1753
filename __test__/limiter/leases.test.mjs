// Leases on real servers. The simulator has their rules under faults, on a virtual clock.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { createLimiter, memoryStore, redisStore } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/node";
import { freshName, inTurn, LONG, limiterOn, stderrOf, storeFor, together } from "../support/kit.mjs";
import { runtimes, script } from "../support/programs.mjs";
import { startCluster, startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
const HUGE = { max: 1e9, lease: true };

/** Checks until one is leased. It returns that decision, and how many were admitted in all. */
async function untilLeased(limiter, key = "a") {
  for (let admitted = 1; ; admitted++) {
    const decision = await limiter.consume(key);
    assert(decision.allowed);
    if (decision.source === "lease") return { decision, admitted };
  }
}

test("a busy key is charged before it is used, and what is unused goes back when it is quiet", async (t) => {
  const [name, cluster] = [freshName(), await startCluster()];
  t.after(cluster.stop);
  for (const [servers, where] of [
    [redis, redis.url],
    [cluster, { cluster: cluster.urls }],
  ]) {
    const limiter = limiterOn(storeFor(t, where), { name, ...HUGE });
    const { admitted, decision } = await untilLeased(limiter);
    const sources = await inTurn(20_000, async () => (await limiter.consume("a")).source);
    assert(sources.filter((source) => source === "lease").length > 19_000);
    assert(
      decision.remaining <= 1e9 - 10 &&
        decision.resetMs > 0 &&
        (await servers.total(`*${name}~*`)) >= admitted + 20_000,
    );
    await until(async () => (await servers.total(`*${name}~*`)) === admitted + 20_000, "the share's return");
  }
});

test("close() gives back every share, and a leased charge can be refunded", async () => {
  const [name, store] = [freshName(), redisStore({ url: redis.url, timeout: "9s" })];
  const limiter = limiterOn(store, { name, ...HUGE });
  const { admitted, decision } = await untilLeased(limiter);
  assert.equal(await limiter.refund(decision), true);
  await store.close();
  assert.equal(await redis.total(`*${name}~*`), admitted - 1);
});

test("a block or a reset here is seen at once, and gives nothing back twice", async (t) => {
  const [name, store] = [freshName(), storeFor(t, redis.url)];
  const limiter = limiterOn(store, { name, lockout: "manual", ...HUGE });
  await untilLeased(limiter);
  await limiter.block("a", "1h");
  assert.equal((await limiter.consume("a")).allowed, false);
  await limiter.reset("a");
  const { admitted } = await untilLeased(limiter);
  await store.close();
  assert.equal(await redis.total(`*${name}~*`), admitted);
});

test("leased and unleased processes on each runtime use up one budget, and no more", async () => {
  const use = (lease) => `
    const store = redisStore({ url: "${redis.url}", timeout: "20s" });
    const limiter = createLimiter({ name: "shared", window: "${LONG}", max: 20_000, lease: ${lease}, store });
    let admitted = 0;
    await Promise.all(Array.from({ length: 8 }, async () => { while ((await limiter.consume("a")).allowed) admitted++; }));
    await store.close();
    console.log(admitted);`;
  const hosts = [...Object.keys(runtimes), "node"];
  const runs = await together(4, (n) => script(use(n < 3), { runtime: hosts[n] }));
  const admitted = runs.reduce((sum, run) => sum + run.result, 0);
  assert(admitted <= 20_000 && admitted > 15_000, String(admitted));
  assert.equal(await redis.total("*shared~*"), admitted);
});

test("a process's own share refuses and locks out nobody, and one that has not left yet dies with a reset", async (t) => {
  const limiter = limiterOn(storeFor(t, redis.url), { max: 200, lease: true, lockout: "1h" });
  assert((await together(200, () => limiter.consume("a"))).every((decision) => decision.allowed));
  assert.equal((await limiter.consume("a")).allowed, false);
  await Promise.all([together(12, () => limiter.consume("b")), limiter.reset("b")]);
  assert.equal((await limiter.peek("b")).remaining, 200);
});

test("what the next middleware throws is a rejection, when the answer was ready at once too", async () => {
  const limit = rateLimit({ name: freshName(), window: LONG, max: 5, headers: false, store: memoryStore() });
  await assert.rejects(
    limit({ socket: { remoteAddress: "1.1.1.1" }, headers: {} }, {}, () => assert.fail("thrown")),
    /thrown/,
  );
});

test("a lease keeps no process alive", async () => {
  const { result } = await script(`
    const limiter = createLimiter({ name: "idle", window: "${LONG}", max: 1e9, lease: true, store: redisStore({ url: "${redis.url}", timeout: "20s" }) });
    while ((await limiter.consume("a")).source !== "lease");
    console.log(process.getActiveResourcesInfo().includes("Timeout"));`);
  assert.equal(result, false);
});

test("what cannot be leased is refused by name", (t) => {
  stderrOf(t);
  const rate = { window: "1m", max: 100 };
  for (const [options, cause] of [
    [{ ...rate, algorithm: "token-bucket" }, /token-bucket/],
    [{ limits: [rate, { ...rate, algorithm: "sliding-log" }] }, /sliding-log/],
    [{ ...rate, unit: "tokens" }, /unit is set/],
    [{ ...rate, per: "user" }, /per is set/],
    [{ concurrent: 2 }, /concurrent is set/],
  ]) {
    assert.throws(() => createLimiter({ name: "a", store: memoryStore(), lease: "true", ...options }), {
      option: "lease",
      message: cause,
    });
  }
});

test("memory, a lease and a remembered refusal answer a middleware within the call", async (t) => {
  const req = { socket: { remoteAddress: "1.1.1.1" }, headers: {} };
  function answersAtOnce(limit) {
    let answered = false;
    const done = () => (answered = true);
    const ended = limit(req, { getHeader() {}, setHeader() {}, end: done }, done);
    const atOnce = answered;
    return ended.then(() => atOnce);
  }
  const limitOn = (store, options) => rateLimit({ name: freshName(), window: LONG, store, ...options });
  const store = storeFor(t, redis.url);
  assert.deepEqual(
    [await answersAtOnce(limitOn(memoryStore(), HUGE)), await answersAtOnce(limitOn(store, { max: 5 }))],
    [true, false],
  );
  for (const limit of [limitOn(store, HUGE), limitOn(store, { max: 0 })]) {
    await until(async () => (await inTurn(30, () => answersAtOnce(limit))).includes(true));
  }
});
