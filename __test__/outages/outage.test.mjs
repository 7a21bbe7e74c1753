// Time is asserted only against wide bounds that tell "at once" from "a timeout", never as speed.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import {
  ALGORITHMS,
  admitted,
  blockLoop,
  codesIn,
  gate,
  inTurn,
  joined,
  LONG,
  limiterOn,
  roomInWindow,
  sleep,
  stderrOf,
  storeFor,
  together,
  windowNow,
} from "../support/kit.mjs";
import { script, startScript, writeFiles } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { freePort, scratchFolder, startRedis, until } from "../support/servers.mjs";

/** For the tests that wait a timeout out. The others have one that no busy machine reaches. */
const TIMEOUT = 1000;
const SHORT = { timeout: `${TIMEOUT}ms` };
const SLACK = 750;

/** A limiter that has joined a Redis of its own, through a proxy. */
async function setUp(t, options, storeOptions) {
  const stderr = stderrOf(t);
  const redis = await startRedis();
  const proxy = await startProxy(redis.port);
  const store = storeFor(t, { url: proxy.url, ...storeOptions });
  t.after(() => Promise.all([proxy.stop(), redis.stop()]));
  const limiter = limiterOn(store, options);
  await joined(limiter);
  return { redis, proxy, store, limiter, stderr };
}

async function timed(check) {
  const start = performance.now();
  return { ...(await check()), ms: performance.now() - start };
}

test("with Redis down at the start, checks follow onStoreError, and Redis is joined within 2 s of coming", async (t) => {
  const [stderr, port] = [stderrOf(t), await freePort()];
  const store = storeFor(t, `127.0.0.1:${port}`);
  for (const [onStoreError, passed] of [
    [undefined, 5],
    ["allow", 8],
    ["deny", 0],
  ]) {
    const limiter = limiterOn(store, { onStoreError });
    const decisions = await inTurn(8, () => limiter.consume("a"));
    assert.deepEqual(
      [admitted(decisions), [...new Set(decisions.map((d) => d.source))]],
      [passed, ["outage"]],
    );
  }
  assert.equal((await limiterOn(store, { onStoreError: "allow", max: 0 }).consume("a")).allowed, false);
  assert.equal(store.stats().connection, "down");
  await sleep(600);
  const redis = await startRedis({ port });
  t.after(redis.stop);
  await joined(limiterOn(store), 2000);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "STORE_UP"]);
  assert.match(stderr[0], /cannot be reached \(Connection refused/);
});

test("a Redis that accepts and never answers costs one timeout, connecting included, and then no wait", async (t) => {
  const { redis, limiter, stderr } = await setUp(t, {}, SHORT);
  redis.freeze();
  const connecting = limiterOn(storeFor(t, { url: redis.url, ...SHORT }));
  for (const each of [connecting, limiter]) {
    const first = await timed(() => each.consume("a"));
    assert(
      first.source === "outage" && first.ms > TIMEOUT / 2 && first.ms < TIMEOUT + SLACK,
      JSON.stringify(first),
    );
    const later = await timed(() => inTurn(50, () => each.consume("a")));
    assert(later.ms < TIMEOUT / 2, `${later.ms} ms`);
  }
  await sleep(1200);
  redis.thaw();
  await Promise.all([joined(limiter, 2000), joined(connecting, 2000)]);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "STORE_DOWN", "STORE_UP", "STORE_UP"]);
});

test("a connection that goes silent is replaced", async (t) => {
  const { proxy, limiter } = await setUp(t, {}, SHORT);
  proxy.silence();
  assert.equal((await limiter.consume("a")).source, "outage");
  await joined(limiter, 2000);
  assert.deepEqual([proxy.connections, proxy.links.size <= 2], [2, true]);
});

test("after SCRIPT FLUSH, a closed idle connection or a restart, the next check counts once and nothing is reported", async (t) => {
  const { redis, stderr } = await setUp(t);
  const store = storeFor(t, redis.url);
  const limiter = limiterOn(store, { max: 100 });
  await joined(limiter);
  const idle = () => until(() => store.stats().connection === "idle");
  for (const [disturb, total] of [
    [() => redis.admin.script("FLUSH"), 3],
    [() => redis.admin.client("KILL", "TYPE", "normal").then(idle), 6],
    [() => redis.stop().then(redis.start).then(idle), 3],
  ]) {
    await disturb();
    const decisions = await together(3, () => limiter.consume("a"));
    assert.deepEqual(
      [decisions.map((decision) => decision.source), await redis.total()],
      [["store", "store", "store"], total],
    );
  }
  assert.deepEqual(stderr, []);
});

test("after SCRIPT FLUSH on a Redis too far for a second trip, one check is lost, with a warning", async (t) => {
  const { redis, proxy, limiter, stderr } = await setUp(t, {}, { timeout: "2s" });
  // A connection's first check may bring the script along.
  await limiter.consume("a");
  proxy.hooks.reply = () => 1400;
  await redis.admin.script("FLUSH");
  const decisions = await inTurn(2, () => limiter.consume("a"));
  assert.deepEqual(
    [decisions.map((decision) => decision.source), codesIn(stderr)],
    [["outage", "store"], ["STORE_LATE"]],
  );
});

test("a check whose reply is lost is counted once in Redis", async (t) => {
  const { redis, proxy, limiter, stderr } = await setUp(t);
  proxy.hooks.reply = (_, link) => {
    proxy.hooks.reply = undefined;
    link.drop();
    return false;
  };
  assert.equal((await limiter.consume("a")).source, "outage");
  await joined(limiter);
  assert.deepEqual([await redis.total(), codesIn(stderr)], [1, ["STORE_DOWN", "STORE_UP"]]);
});

test("a key of the wrong type fails its check alone, and takes nothing from its other tiers", async (t) => {
  const { redis, store, stderr } = await setUp(t);
  const limiters = ALGORITHMS.map((algorithm) =>
    limiterOn(store, {
      onStoreError: "deny",
      limits: [
        { window: "200d", max: 5 },
        { window: LONG, max: 5, algorithm },
      ],
    }),
  );
  limiters.push(limiterOn(store, { onStoreError: "deny" }));
  const [bad, good] = [{ ip: "6.6.6.6" }, { ip: "1.1.1.1" }];
  for (const spoil of [
    (key) => redis.admin.hset(key, "a", 1),
    ...["text", "x".repeat(24), "1-".repeat(20)].map((text) => (key) => redis.admin.set(key, text)),
  ]) {
    await redis.admin.flushall();
    await Promise.all(limiters.map((limiter) => limiter.consume(bad)));
    for (const key of await redis.admin.keys("*~300d*")) await redis.admin.del(key).then(() => spoil(key));
    for (const limiter of limiters) {
      const decisions = await Promise.all([good, bad, good].map((key) => limiter.consume(key)));
      assert.deepEqual(
        decisions.map((d) => [d.source, d.remaining]),
        [
          ["store", 4],
          ["outage", 0],
          ["store", 3],
        ],
      );
    }
    assert.equal(await redis.total("*6.6.6.6*~200d:*"), ALGORITHMS.length);
  }
  assert.deepEqual(codesIn(stderr), ["BAD_KEY"]);
});

test("a Redis that is full or read-only is one outage, which ends when it counts again", async (t) => {
  const { redis, limiter, stderr } = await setUp(t, { max: 1000 });
  for (const [refuse, relent, cause] of [
    [["CONFIG", "SET", "maxmemory", 1], ["CONFIG", "SET", "maxmemory", 0], /OOM/],
    [["REPLICAOF", "127.0.0.1", await freePort()], ["REPLICAOF", "NO", "ONE"], /READONLY/],
  ]) {
    await redis.admin.call(...refuse);
    const sources = await inTurn(8, () => sleep(100).then(async () => (await limiter.consume("a")).source));
    await redis.admin.call(...relent);
    await until(async () => (await limiter.consume("a")).source === "store", "Redis", 2000);
    assert.deepEqual([[...new Set(sources)], codesIn(stderr)], [["outage"], ["STORE_DOWN", "STORE_UP"]]);
    assert.match(stderr.splice(0)[0], cause);
  }
});

test("in an outage a known refusal or block stands, and a local charge is refunded locally", async (t) => {
  const { redis, store, limiter } = await setUp(t, { lockout: "1h", onStoreError: "allow" });
  const local = limiterOn(store);
  await together(6, () => limiter.consume("over"));
  await redis.stop();
  await sleep(1100);
  assert.equal(await limiter.block("blocked", "1h"), false);
  const decisions = await inTurn(3, (n) => limiter.consume(["over", "blocked", "other"][n]));
  assert.deepEqual(
    decisions.map((d) => [d.allowed, d.retryAfterMs > 3e6]),
    [
      [false, true],
      [false, true],
      [true, false],
    ],
  );
  assert.deepEqual([await limiter.reset("over"), (await limiter.consume("over")).allowed], [false, true]);
  assert.deepEqual(
    [await local.refund(await local.consume("a")), (await local.peek("a")).remaining],
    [true, 5],
  );
});

test("a blocked event loop does not make Redis look dead", async (t) => {
  const { redis, stderr } = await setUp(t);
  // Not through the proxy, which runs on the loop that is blocked.
  const limiter = limiterOn(storeFor(t, { url: redis.url, ...SHORT }));
  const beforeItLeaves = limiter.consume("a");
  blockLoop(TIMEOUT * 1.5);
  await null;
  const afterItLeft = limiter.consume("a");
  await null;
  blockLoop(TIMEOUT * 1.5);
  assert.deepEqual(
    [(await beforeItLeaves).source, (await afterItLeft).source, stderr],
    ["store", "store", []],
  );
});

test("a process that is stopped with a check in flight does not blame Redis when it wakes", async (t) => {
  const { redis, proxy } = await setUp(t);
  const program = startScript(`
    const limiter = createLimiter({ name: "a", window: "300d", max: 5, store: redisStore({ url: "${proxy.url}", timeout: "${SHORT.timeout}" }) });
    await limiter.peek("a");
    console.log((await limiter.consume({ ip: "9.9.9.9" })).source);`);
  const request = gate();
  proxy.hooks.request = (chunk) => (chunk.includes("9.9.9.9") ? request.wait() : undefined);
  await request.reached;
  program.child.kill("SIGSTOP");
  request.open();
  await until(() => redis.total());
  await sleep(TIMEOUT * 1.5);
  program.child.kill("SIGCONT");
  assert.deepEqual(await program.ended.then(({ stdout, stderr }) => [stdout, stderr]), ["store\n", ""]);
});

test("a check that crosses a window's end in flight is counted in the new window", async (t) => {
  const { redis, proxy, limiter: delayed } = await setUp(t, { name: "edge", window: "1s", max: 2 });
  const direct = limiterOn(storeFor(t, redis.url), { name: "edge", window: "1s", max: 2 });
  await joined(direct);
  // An attempt that runs into a third window proves nothing, and is made again.
  const seen = await until(async () => {
    await Promise.all([redis.admin.flushall(), direct.reset("a"), delayed.reset("a")]);
    const request = gate();
    proxy.hooks.request = request.wait;
    const late = delayed.consume("a");
    await request.reached;
    const next = windowNow(1000) + 1;
    await until(() => windowNow(1000) >= next);
    const early = admitted(await together(2, () => direct.consume("a")));
    request.open();
    const seen = [early, (await late).allowed, (await redis.counters()).length];
    return windowNow(1000) === next && seen;
  });
  assert.deepEqual(seen, [2, false, 1]);
});

const SKEW = `
  #define _GNU_SOURCE
  #include <stdlib.h>
  #include <sys/syscall.h>
  #include <time.h>
  #include <unistd.h>
  int clock_gettime(clockid_t clock, struct timespec *time) {
    int failed = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += atoi(getenv("SKEW"));
    return failed;
  }`;

test("processes with wrong clocks agree", {
  skip: process.platform !== "linux" && "it needs LD_PRELOAD",
}, async (t) => {
  const { redis } = await setUp(t);
  const cwd = writeFiles(scratchFolder(), { "skew.c": SKEW });
  execFileSync("cc", ["-shared", "-fPIC", "-o", "skew.so", "skew.c"], { cwd });
  const source = `
    const store = redisStore({ url: "${redis.url}", timeout: "5s" });
    const limiter = createLimiter({ name: "skew", window: "10s", max: 5, store });
    const decisions = await Promise.all([1, 2, 3, 4].map(() => limiter.consume("a")));
    console.log(JSON.stringify({ decisions }));`;
  // An attempt that crosses a window's end proves nothing, and is made again.
  const seen = await until(async () => {
    await Promise.all([redis.admin.flushall(), roomInWindow(10_000, 2000)]);
    const window = windowNow(10_000);
    const runs = await together(3, (n) =>
      script(source, { env: { LD_PRELOAD: join(cwd, "skew.so"), SKEW: [-10, 0, 86_400][n] } }),
    );
    const seen = [admitted(runs.flatMap((run) => run.result.decisions)), (await redis.counters()).length];
    return windowNow(10_000) === window && seen;
  });
  assert.deepEqual(seen, [5, 1]);
});

test("in an outage no refund, shorter block or other cost lifts a known lock, and a reset keeps its turn", async (t) => {
  const { redis, limiter } = await setUp(t, { window: "3h", algorithm: "sliding-log", lockout: "2h" });
  const [first] = await together(6, () => limiter.consume("a"));
  await redis.stop();
  for (const attempt of [() => limiter.refund(first), () => limiter.block("a", "100ms"), () => sleep(120)]) {
    await attempt();
    assert((await limiter.consume("a", { cost: 2 })).retryAfterMs > 7_000_000);
  }
  await Promise.all([limiter.consume("b", { cost: 5 }), limiter.block("b", "1h"), limiter.reset("b")]);
  assert.equal((await limiter.consume("b")).remaining, 4);
});

test("a refusal that only read does not end the outage of a full Redis", async (t) => {
  const { redis, limiter, stderr } = await setUp(t, { algorithm: "sliding-log" });
  await redis.admin.config("SET", "maxmemory", 1);
  await inTurn(8, (n) =>
    sleep(150).then(() => inTurn(2, (second) => limiter.consume(`k${n}`, { cost: second ? 1 : 9 }))),
  );
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN"]);
});
