import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import {
  ALGORITHMS,
  admitted,
  freshName,
  gate,
  inTurn,
  joined,
  limiterOn,
  quickly,
  sleep,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { sweep } from "../support/sweep.mjs";

const redis = await startRedis();
after(redis.stop);

test("a flood from a refused client costs Redis about one call a second", async (t) => {
  const store = storeFor(t, redis.url);
  const limiter = limiterOn(store);
  await together(6, () => limiter.consume("a"));
  const [before, start] = [await redis.calls("eval", "evalsha"), performance.now()];
  let [checks, passed] = [0, 0];
  const callsSoFar = async () => (await redis.calls("eval", "evalsha")) - before;
  const seconds = () => (performance.now() - start) / 1000;
  for (
    ;
    seconds() < 2.5 || (seconds() < 20 && (checks < 20_000 || (await callsSoFar()) < 2));
    await sleep(1)
  ) {
    passed += admitted(await together(200, () => limiter.consume("a", { cost: 1 + (checks++ % 3) })));
  }
  // A refusal is renewed every 0.9 s. If it runs out first, one round of 200 reaches Redis, in 4 calls.
  const [calls, most] = [await callsSoFar(), 4 * Math.floor(seconds() / 0.9)];
  assert(
    passed === 0 && calls >= 2 && calls <= most && store.stats().cacheHits > checks * 0.9,
    `${calls} calls for ${checks}`,
  );
});

test("checks on one hot key share calls of 255, and each still gets its own figures", async (t) => {
  const proxy = await startProxy(redis.port);
  t.after(proxy.stop);
  const store = storeFor(t, proxy.url);
  const limiter = limiterOn(store, { max: 700 });
  // The proxy runs on this thread, so they all wait for the connection, and the calls are as full as they get.
  const decisions = await together(1000, () => limiter.consume("a"));
  assert.deepEqual(
    decisions.map(({ allowed, remaining }) => [allowed, remaining]),
    decisions.map((_, n) => [n < 700, Math.max(699 - n, 0)]),
  );
  assert.equal(store.stats().batchSize.max, 255);
});

test("the cache minds the cost and the max, and gives the wait that Redis would", async (t) => {
  for (const algorithm of ALGORITHMS) {
    const limiter = limiterOn(storeFor(t, redis.url), { algorithm, max: 10 });
    const [, fromRedis, cached, cheaper] = await quickly(800, async () => {
      await limiter.reset("a");
      return inTurn(4, (n) => limiter.consume("a", { cost: [8, 5, 5, 2][n] }));
    });
    assert.deepEqual([cached.source, cached.remaining, cheaper.allowed], ["cache", 2, true]);
    assert(
      fromRedis.retryAfterMs >= cached.retryAfterMs && fromRedis.retryAfterMs < cached.retryAfterMs + 1000,
    );
    await limiter.consume("a");
    assert.equal((await limiter.consume("a", { max: 11 })).allowed, true);
  }
});

test("a refund or a reset here is seen at once, and a reset elsewhere within a second", async (t) => {
  const name = freshName();
  const [here, elsewhere] = ["9s", "10s"].map((timeout) =>
    limiterOn(storeFor(t, { url: redis.url, timeout }), { name, max: 1 }),
  );
  let held = await here.consume("a");
  for (const free of [
    () => here.refund(held),
    () => here.reset("a"),
    () => elsewhere.reset("a").then(() => sleep(1005)),
  ]) {
    await until(async () => (await here.consume("a")).source === "cache");
    await free();
    held = await here.consume("a");
    assert.equal(held.allowed, true);
  }
});

test("checks past the queue's bound are refused as overload, and earn no budget", async (t) => {
  const limiter = limiterOn(storeFor(t, { url: redis.url, timeout: "25s" }), { onStoreError: "allow" });
  await joined(limiter);
  redis.freeze();
  const pending = Array.from({ length: 100_500 }, () => limiter.consume("a"));
  const { allowed, source, retryAfterMs } = await pending.at(-1);
  redis.thaw();
  const decisions = await Promise.all(pending);
  assert.deepEqual([allowed, source, retryAfterMs], [false, "overload", 1000]);
  assert.deepEqual([admitted(decisions), decisions.filter((d) => d.source === "overload").length], [5, 500]);
});

test("a backlog that a working Redis cannot clear in time is overload, and no outage", async (t) => {
  const [stderr, proxy] = [stderrOf(t), await startProxy(redis.port)];
  t.after(proxy.stop);
  const [name, store] = [freshName(), storeFor(t, { url: proxy.url, timeout: "2s" })];
  const limiter = limiterOn(store, { name, algorithm: "sliding-log", max: 10_000 });
  await joined(limiter);
  proxy.hooks.reply = () => 400;
  // These are few, so they are soon queued. They are too expensive for all of them to be sent within 2 s,
  // whatever round trip was measured before.
  const decisions = await together(4000, (n) => limiter.consume(n, { cost: 2000 }));
  const sources = [...new Set(decisions.map((decision) => decision.source))].sort();
  assert.deepEqual([sources, stderr], [["overload", "store"], []]);
  assert.equal((await redis.admin.keys(`*:${name}~*`)).length, admitted(decisions));
});

test("a flood of new keys does not push out a client who is over the limit", async () => {
  for (const max of [1, 5]) {
    const store = memoryStore({ maxKeys: 1000 });
    const limiter = limiterOn(store, { max });
    await together(6, () => limiter.consume("attacker"));
    await inTurn(50_000, (n) => limiter.consume(`k${n}`));
    assert.deepEqual([store.stats().localKeys, (await limiter.consume("attacker")).allowed], [1000, false]);
  }
});

/** From Node 24, V8's young generation goes on growing under a flood. This holds it to the size that it has in Node 20. */
const STEADY_HEAP = ["--expose-gc", "--max-semi-space-size=16"];

const GROWTH = `
  const rss = () => (gc(), process.memoryUsage().rss / 2 ** 20);
  const flood = async (from, to) => {
    for (let n = from; n < to; n += 500) await Promise.all(Array.from({ length: 500 }, (_, i) => limiter.consume("k" + (n + i))));
    return rss();
  };`;

test("millions of keys leave the memory store bounded", async () => {
  const { result } = await script(
    `const store = memoryStore(), limiter = createLimiter({ name: "a", window: "300d", max: 5, store }); ${GROWTH}
    const full = await flood(0, 2e6);
    console.log(JSON.stringify([(await flood(2e6, ${sweep(3.5e6, 1e7)})) - full, store.stats().localKeys]));`,
    { flags: STEADY_HEAP },
  );
  assert(result[0] < 40 && result[1] === 1e6, `it grew by ${result[0]} MB, to ${result[1]} keys`);
});

test("a million refused keys leave the refusal cache bounded", async () => {
  const { result } = await script(
    `const limiter = createLimiter({ name: "a", window: "300d", max: 0, store: redisStore({ url: "${redis.url}", timeout: "10s" }) }); ${GROWTH}
    const full = await flood(0, 2e5);
    console.log((await flood(2e5, 1e6)) - full);`,
    { flags: STEADY_HEAP },
  );
  assert(result < 40, `it grew by ${result} MB`);
});

test("a flood of expensive checks does not fall back to the local count", async (t) => {
  const stderr = stderrOf(t);
  // A machine that stalls Redis for a whole timeout makes a true outage, so that flood is repeated. If expensive checks
  // were sent as freely as cheap ones, every flood would stall it.
  const decisions = await until(async () => {
    const store = storeFor(t, { url: redis.url, timeout: "600ms" });
    const limiter = limiterOn(store, { algorithm: "sliding-log", max: 10_000 });
    await joined(limiter);
    stderr.length = 0;
    const flood = await together(20_000, (n) => limiter.consume(`k${n}`, { cost: 2000 }));
    await store.close();
    return stderr.length === 0 && flood;
  }, "a flood with no outage");
  assert.deepEqual([...new Set(decisions.map((decision) => decision.source))].sort(), ["overload", "store"]);
});

test("a refusal in flight is not remembered past a reset that follows it", async (t) => {
  const proxy = await startProxy(redis.port);
  t.after(proxy.stop);
  const limiter = limiterOn(storeFor(t, proxy.url), { max: 1 });
  await limiter.consume("a");
  const [refusal, resetting] = [gate(), gate()];
  proxy.hooks.reply = refusal.wait;
  const refused = limiter.consume("a");
  await refusal.reached;
  proxy.hooks.request = resetting.wait;
  const reset = limiter.reset("a");
  refusal.open();
  assert.equal((await refused).allowed, false);
  // The refusal is here, and the reset has not yet reached Redis.
  const next = limiter.consume("a");
  await sleep(0);
  resetting.open();
  assert.deepEqual([(await next).allowed, await reset], [true, true]);
});
