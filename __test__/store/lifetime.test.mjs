import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore, redisStore } from "cooper-rate-limit";
import { joined, limiterOn, storeFor } from "../support/kit.mjs";
import { runtimes, script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { freePort, startRedis, until } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const redis = await startRedis();
const slow = await startProxy(redis.port, { reply: () => 150 });
after(() => Promise.all([slow.stop(), redis.stop()]));

const limiterAt = (url) =>
  `const store = redisStore({ url: "${url}", timeout: "10s" }), limiter = createLimiter({ name: "a", window: "300d", max: 1e9, store });`;
const clients = async () => (await redis.admin.client("LIST")).trim().split("\n").length - 1;

for (const runtime of Object.keys(runtimes)) {
  test(`${runtime}: a pending check keeps the process alive, and an idle limiter does not`, async () => {
    const check = 'limiter.consume("a").then(({ source }) => console.log(JSON.stringify(source)));';
    const dead = `127.0.0.1:${await freePort()}`;
    for (const [url, body, expected] of [
      [slow.url, check, "store"],
      [dead, check, "outage"],
      [redis.url, "", undefined],
      [dead, "", undefined],
    ]) {
      assert.equal((await script(limiterAt(url) + body, { runtime, timeout: 15_000 })).result, expected);
    }
  });

  test(`${runtime}: worker threads load, use and end the addon`, async () => {
    await redis.admin.flushall();
    const worker = `
      import { parentPort, workerData } from "node:worker_threads";
      import { createLimiter, redisStore } from "cooper-rate-limit";
      ${limiterAt(redis.url)}
      await limiter.consume({ ip: "1.1.1.1" });
      parentPort.postMessage(0);
      if (workerData === "closes") await store.close();
      while (workerData === "is terminated") await limiter.consume("busy");`;
    const main = `
      import { once } from "node:events";
      import { Worker } from "node:worker_threads";
      for (let round = 0; round < 4; round++) {
        await Promise.all(["ends", "closes", "is terminated"].map(async (workerData) => {
          const worker = new Worker(new URL("worker.mjs", import.meta.url), { workerData });
          const ended = once(worker, "exit");
          await once(worker, "message");
          await (workerData === "is terminated" ? worker.terminate() : ended);
        }));
      }
      ${limiterAt(redis.url)}
      console.log(1e9 - (await limiter.peek({ ip: "1.1.1.1" })).remaining);`;
    assert.equal(
      (await script(main, { runtime, files: { "worker.mjs": worker }, timeout: 60_000 })).result,
      12,
    );
  });
}

test("a worker thread that has ended leaves no connection", async () => {
  const worker = `import { createLimiter, redisStore } from "cooper-rate-limit"; ${limiterAt(redis.url)} await limiter.consume("a");`;
  const main = `
    import { once } from "node:events";
    import { Worker } from "node:worker_threads";
    import { Redis } from "ioredis";
    for (let round = 0; round < 5; round++) await once(new Worker("./worker.mjs"), "exit");
    const admin = new Redis("${redis.url}");
    const left = async () => (await admin.client("LIST")).match(/cmd=eval/g)?.length ?? 0;
    for (let tries = 0; tries < 1000 && (await left()); tries++) await new Promise((resolve) => setTimeout(resolve, 15));
    console.log(await left());
    admin.disconnect();`;
  assert.equal((await script(main, { files: { "worker.mjs": worker }, packages: ["ioredis"] })).result, 0);
});

test("close settles what is pending, then refuses more", async () => {
  for (const store of [redisStore({ url: slow.url, timeout: "10s" }), memoryStore()]) {
    const [limiter, order] = [limiterOn(store), []];
    limiter.consume("a").then(({ source }) => order.push(source));
    await Promise.all([store.close(), store.close()]);
    assert.deepEqual([order, store.stats().connection, store.stats().checks], [["store"], "closed", 1]);
    await assert.rejects(limiter.consume("a"), { code: "ERR_RATE_LIMIT_CLOSED" });
  }
  await until(() => slow.links.size === 0);
});

test("equal options share one connection, which lasts until its last holder closes", async (t) => {
  await until(async () => (await clients()) === 0);
  const [first, second] = [
    storeFor(t, redis.url),
    storeFor(t, { prefix: "cooper:rl", url: ` ${redis.url}` }),
  ];
  await Promise.all([first, second].map((store) => joined(limiterOn(store))));
  assert.equal(await clients(), 1);
  await first.close();
  assert.equal((await limiterOn(second).consume("a")).source, "store");
  await second.close();
  await until(async () => (await clients()) === 0);
});

test("a thousand hot reloads leak no connection or thread", async (t) => {
  const limits = `// middleware(
    cooper.use(rateLimit({ window: "300d", max: 50, store: redisStore({ timeout: "10s" }) }));
    await redisStore({ prefix: "p" + Math.random() }).close();`;
  const a = `import { existsSync, readdirSync } from "node:fs";
    export const x = route("/x", [], (_, req) => ({ ...req._rateLimit, threads: existsSync("/proc") && readdirSync("/proc/self/task").length }));`;
  const { call, reload } = startWorker(t, app({ limits, a }), { url: redis.url });
  const before = (await call("a.x")).result;
  for (let round = 0; round < 1000; round++) await reload();
  const { remaining, threads } = (await call("a.x")).result;
  assert.deepEqual([remaining, threads], [48, before.threads]);
  await until(async () => (await clients()) === 1);
});

test("checks resolve when the user's tests fake the timers", async () => {
  const { result } = await script(`
    for (const name of ["setTimeout", "setInterval", "setImmediate", "queueMicrotask"]) globalThis[name] = () => {};
    const { nextTick } = process;
    process.nextTick = () => {};
    Date.now = performance.now = () => 0;
    ${limiterAt(redis.url)}
    const decisions = [await limiter.consume("a"), await createLimiter({ name: "b", window: "1m", max: 1, store: memoryStore() }).consume("a")];
    process.nextTick = nextTick;
    console.log(JSON.stringify(decisions.map((decision) => decision.source)));`);
  assert.deepEqual(result, ["store", "store"]);
});

test("an idle store wakes no thread", {
  skip: process.platform !== "linux" && "it reads /proc",
}, async () => {
  const { result } = await script(`
    import { readdirSync, readFileSync } from "node:fs";
    import { setTimeout as sleep } from "node:timers/promises";
    ${limiterAt(redis.url)}
    await limiter.consume("a");
    const status = () => readdirSync("/proc/self/task").map((id) => readFileSync("/proc/self/task/" + id + "/status", "utf8"));
    const switches = () => /^voluntary_ctxt_switches:\\s+(\\d+)/m.exec(status().find((text) => text.includes("rate-limit-io")))[1];
    // The thread may still be winding down from the check. One that has a timer is never quiet for this long.
    let wakes = 1;
    for (let tries = 0; tries < 15 && wakes > 0; tries++) {
      const before = switches();
      await sleep(1100);
      wakes = switches() - before;
    }
    console.log(wakes);`);
  assert.equal(result, 0);
});
