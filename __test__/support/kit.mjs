// Small things that most tests want.
import { setTimeout as sleep } from "node:timers/promises";
import { format } from "node:util";
import { createLimiter, redisStore } from "cooper-rate-limit";
import { until } from "./servers.mjs";

export { sleep };

/** Sleeps without letting the event loop turn. */
export const blockLoop = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

/** A window that no test crosses the end of, short of bad luck a few seconds a year. */
export const LONG = "300d";
export const LONG_MS = 300 * 86_400_000;
export const ALGORITHMS = [
  "fixed-window",
  "sliding-window",
  "sliding-log",
  "token-bucket",
  "first-request-window",
];

let names = 0;
export const freshName = () => `n${++names}`;

/** A store that is closed after the test. Its timeout is long, so that a busy machine is no outage. */
export function storeFor(t, options) {
  const store = redisStore({ timeout: "10s", ...(typeof options === "string" ? { url: options } : options) });
  t.after(() => store.close());
  return store;
}

export const limiterOn = (store, options) =>
  createLimiter({
    name: freshName(),
    store,
    ...(options?.limits ? {} : { window: LONG, max: 5 }),
    ...options,
  });

export const capOn = (store, options) =>
  createLimiter({ name: freshName(), store, ...(options?.limits ? {} : { concurrent: 1 }), ...options });

/** Who decides a first check on a new store. */
export const sourceWith = async (t, options) => (await limiterOn(storeFor(t, options)).consume("a")).source;

/** Servers that are stopped after the test. */
export async function started(t, starting) {
  const servers = await starting;
  t.after(servers.stop);
  return servers;
}

/** What the package writes to stderr during the test. */
export function stderrOf(t) {
  const lines = [];
  t.mock.method(console, "error", (...args) => lines.push(format(...args)));
  return lines;
}

export const codesIn = (text) =>
  [...String(text).matchAll(/\[(?:WARN|ERR)_RATE_LIMIT_(\w+)\]/g)].map((match) => match[1]);

export const together = (count, make) => Promise.all(Array.from({ length: count }, (_, n) => make(n)));

export async function inTurn(count, make) {
  const results = [];
  for (let n = 0; n < count; n++) results.push(await make(n));
  return results;
}

export const admitted = (decisions) => decisions.filter((decision) => decision.allowed).length;

export const sourcesOf = (decisions) => [...new Set(decisions.map((decision) => decision.source))].sort();

/** Waits until at least `needed` milliseconds of the current window are left. */
export async function roomInWindow(windowMs, needed) {
  const left = windowMs - (Date.now() % windowMs);
  if (left < needed) await sleep(left + 5);
}

/** Holds whoever awaits `wait()` until `open()`. `reached` resolves when the first has come. */
export function gate() {
  let arrive, open;
  const reached = new Promise((resolve) => (arrive = resolve));
  const opened = new Promise((resolve) => (open = resolve));
  function wait() {
    arrive();
    return opened;
  }
  return { reached, wait, open };
}

/**
 * For a result that is right only for a while, such as an answer from the refusal cache. It repeats `attempt`
 * until one takes less than `limitMs`, and resolves to that one's result, which must be truthy.
 */
export const quickly = (limitMs, attempt) =>
  until(async () => {
    const start = performance.now();
    const result = await attempt();
    return performance.now() - start < limitMs && result;
  }, `an attempt of under ${limitMs} ms`);

/** The number of the fixed window that the clock is in. */
export const windowNow = (windowMs) => Math.floor(Date.now() / windowMs);

/** Waits until the limiter's checks reach Redis, charging a key of its own. */
export const joined = (limiter, limitMs) =>
  until(async () => (await limiter.consume("probe", { cost: 0 })).source === "store", "Redis", limitMs);

/** Waits until a new store has found that Redis is a single server, and so puts several clients in one call. */
export async function foundSingle(store) {
  const limiter = limiterOn(store);
  await until(async () => {
    await together(40, (n) => limiter.peek(n));
    return store.stats().batchSize.max > 1;
  }, "the probe for shards");
}

/** Keeps checks going on `keys` keys until `stop`, which resolves to how many each source decided. */
export function load(limiter, keys) {
  const sources = {};
  let [going, turn] = [true, 0];
  const clients = together(16, async () => {
    for (; going; await sleep(2)) {
      const { source } = await limiter.consume(`k${turn++ % keys}`);
      sources[source] = (sources[source] ?? 0) + 1;
    }
  });
  return {
    async stop() {
      going = false;
      await clients;
      return sources;
    },
  };
}
