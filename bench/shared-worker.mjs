// One of the processes that share a key. See shared.mjs.
import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import { createLimiter, redisStore } from "cooper-rate-limit";

/** Checks that are answered within the call give the event loop no turn, so a caller does after this many. */
const CHECKS_IN_A_TURN = 16;

const { name, load, url } = JSON.parse(process.argv[2]);
/** One clock for all of a machine's processes. */
const now = () => Number(process.hrtime.bigint()) / 1e6;
const callers = (call) => Promise.all(Array.from({ length: load.callers }, call));

async function ioredis() {
  const client = new (await import("ioredis")).Redis(url);
  await client.ping();
  return client;
}

async function ours(policy) {
  const store = redisStore(url);
  const limiter = createLimiter({ name: "bench", store, ...policy });
  await limiter.peek("key");
  return { run: (work) => limiter.run("key", work), limiter, store };
}

async function bottleneck(options) {
  const { default: Bottleneck } = await import("bottleneck");
  const connection = new Bottleneck.IORedisConnection({ client: await ioredis() });
  const limiter = new Bottleneck({ id: "bench", connection, ...options });
  await limiter.ready();
  return { run: (work) => limiter.schedule(work) };
}

async function semaphore() {
  const [{ Semaphore }, client] = [await import("redis-semaphore"), await ioredis()];
  async function run(work) {
    const slot = new Semaphore(client, "bench", load.concurrent, { acquireTimeout: 60_000 });
    await slot.acquire();
    await work();
    await slot.release();
  }
  return { run };
}

const contenders = {
  "ours, fixed window": () => ours({ window: "1s", max: load.rate }),
  "ours, sliding window": () => ours({ window: "1s", max: load.rate, algorithm: "sliding-window" }),
  "ours, sliding log": () => ours({ window: "1s", max: load.rate, algorithm: "sliding-log" }),
  "ours, token bucket of 1": () =>
    ours({ window: "1s", max: load.rate, algorithm: "token-bucket", burst: 1 }),
  "bottleneck, reservoir": () =>
    bottleneck({
      reservoir: load.rate,
      reservoirRefreshAmount: load.rate,
      reservoirRefreshInterval: 1000,
      // An idle reservoir is refilled at a heartbeat, which by default comes every 5 s.
      heartbeatInterval: 250,
    }),
  "bottleneck, minTime": () => bottleneck({ minTime: 1000 / load.rate }),
  "ours, concurrent": () => ours({ concurrent: load.concurrent }),
  "bottleneck, maxConcurrent": () => bottleneck({ maxConcurrent: load.concurrent }),
  "redis-semaphore": semaphore,
  "ours, leased": () => ours({ window: "20d", max: load.max, lease: true }),
  "ours, unleased": () => ours({ window: "20d", max: load.max }),
};

const { run, limiter, store } = await contenders[name]();
/** When each piece of work began and ended. */
const spans = [];

async function work() {
  const span = { began: now() };
  spans.push(span);
  if (load.workMs) await sleep(load.workMs);
  span.ended = now();
}

const commands = {
  start() {
    void callers(async () => {
      for (;;) await run(work);
    });
  },
  spans: () => spans,
  /** Each caller stops at its first refusal. */
  async spend(key) {
    let admitted = 0;
    await callers(async () => {
      for (let own = 1; (await limiter.consume(key)).allowed; own++) {
        admitted++;
        if (own % CHECKS_IN_A_TURN === 0) await nextTurn();
      }
    });
    return admitted;
  },
  close: () => store.close(),
};

process.on("message", async ([command, argument]) =>
  process.send({ result: await commands[command](argument) }),
);
process.send("ready");
