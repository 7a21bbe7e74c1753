// Every limiter behind one shape: `check(key)` resolves or rejects, and `allowed(result)` reads either.
// Peers are called at their cheapest public entry, which for two of them is the store beneath the middleware.
import { MINIMAL_SCRIPT } from "./loads.mjs";
import { product } from "./product.mjs";

const { createLimiter, memoryStore, rateLimit, redisStore } = product("cooper-rate-limit");

/** Long enough that no window ends during a round, and short enough for the peers' timers. */
const DAYS = 20;
export const SECONDS = DAYS * 86_400;
export const WINDOW = `${DAYS}d`;
const ANCHOR = new Date();

async function ioredis({ urls }, options) {
  const { Redis, Cluster } = await import("ioredis");
  const client = urls.length > 1 ? new Cluster(urls, options) : new Redis(urls[0], options);
  await client.ping();
  return client;
}

async function nodeRedis({ urls }) {
  const { createClient, createCluster } = await import("redis");
  // Its default timeout for each command costs a timer.
  const commandOptions = { timeout: 0 };
  const rootNodes = urls.map((url) => ({ url }));
  const client =
    urls.length > 1
      ? createCluster({ rootNodes, commandOptions })
      : createClient({ url: urls[0], commandOptions });
  await client.connect();
  return client;
}

async function bunRedis({ urls }) {
  const client = new globalThis.Bun.RedisClient(urls[0]);
  await client.connect();
  return client;
}

const pipelining = (load) => ioredis(load, { enableAutoPipelining: true });

export const clients = { ioredis, "ioredis pipelined": pipelining, "node-redis": nodeRedis };

/** The batches that Postgres has answered, one for each statement. They are read after a round, so that it does not pay for that. */
export const batches = [];

function ledgerAt(connectionString) {
  const { Pool } = product("pg");
  // A busy app's connection is never idle, but this one waits through the other contenders' turns.
  const ledger = product("cooper-rate-limit/postgres").postgresLedger(
    new Pool({ connectionString, idleTimeoutMillis: 0 }),
  );
  return { record: (batch) => ledger.record(batch).finally(() => batches.push(batch)) };
}

export function storeFor({ urls, keys, store, ledgerUrl }) {
  if (urls.length === 0) return memoryStore({ maxKeys: Math.max(keys, 1_000_000) });
  return redisStore({
    ...(urls.length > 1 ? { cluster: urls } : { url: urls[0] }),
    ...(ledgerUrl && { ledger: ledgerAt(ledgerUrl) }),
    ...store,
  });
}

/** Half are for keys, and half for ranges of four lengths. None is about a client of the benchmark. */
function addRules(store, count) {
  const range = (n) => ({ ip: `${100 + (n >> 8)}.${n & 255}.0.0/${[16, 20, 24, 32][(n >> 1) % 4]}` });
  const rule = (_, n) => store.rules.add({ type: "ban", client: n % 2 ? range(n) : `banned ${n}` });
  return Promise.all(Array.from({ length: count }, rule));
}

const ours = (policy) => async (load) => {
  const store = storeFor(load);
  if (load.rules) await addRules(store, load.rules);
  const limiter = createLimiter({
    name: "bench",
    store,
    ...(load.overshoot && { overshoot: load.overshoot }),
    ...policy(load.max),
  });
  const spent = (decision) => decision.limit - decision.remaining;
  return {
    check: (key) => limiter.consume(key),
    allowed: (decision) => decision.allowed,
    close: () => store.close(),
    async counted(key) {
      const decision = await limiter.peek(key);
      return Math.min(...(decision.tiers ?? [decision]).map(spent));
    },
  };
};

const flexible = (connect, options) => async (load) => {
  const { RateLimiterRedis, RateLimiterMemory } = (await import("rate-limiter-flexible")).default;
  const settings = { points: load.max, duration: SECONDS, ...options?.(load) };
  const limiter = connect
    ? new RateLimiterRedis({
        ...settings,
        storeClient: await connect(load),
        useRedisPackage: connect === nodeRedis,
      })
    : new RateLimiterMemory(settings);
  return { check: (key) => limiter.consume(key), allowed: () => true };
};

const blocking = (load) => ({ inMemoryBlockOnConsumed: load.max });

const incr = (connect) => async (load) => {
  const client = await connect(load);
  async function check(key) {
    const name = `cooper:rl:${key}:${Math.floor(Date.now() / (SECONDS * 1000))}`;
    const count = await client.incr(name);
    if (count === 1) await client.expire(name, SECONDS);
    return count;
  }
  return { check, allowed: (count) => count <= load.max };
};

/** The least that a script can do and still be a limiter. */
async function minimalScript(load) {
  const client = await ioredis(load);
  const lua = `local count = redis.call("INCR", KEYS[1])
    if count == 1 then redis.call("PEXPIRE", KEYS[1], ARGV[1]) end
    return count`;
  client.defineCommand("hit", { numberOfKeys: 1, lua });
  return { check: (key) => client.hit(`rl:${key}`, SECONDS * 1000), allowed: (count) => count <= load.max };
}

const hitlimit = (open) => async (load) => {
  const store = await open(load);
  return {
    check: (key) => store.hit(key, SECONDS * 1000, load.max),
    allowed: (hit) => hit.count <= load.max,
  };
};

const express = (open) => async (load) => {
  const store = await open(load);
  await store.init({ windowMs: SECONDS * 1000 });
  return { check: (key) => store.increment(key), allowed: (hit) => hit.totalHits <= load.max };
};

/** Calls a Cooper middleware as the bridge does. */
function asRequest(middleware) {
  const next = () => true;
  const check = (ip) =>
    middleware({ headers: { "x-forwarded-for": ip }, ip, method: "POST", path: "/login" }, next);
  return { check, allowed: () => true };
}

/** A peer in the least middleware that gives Cooper its 429, with no stack trace either. */
const inMiddleware = (open) => async (load) => {
  const { check } = await open(load);
  Error.stackTraceLimit = 0;
  return asRequest(async (req, next) => {
    try {
      await check(req.ip);
    } catch ({ msBeforeNext }) {
      const retryAfter = Math.ceil(msBeforeNext / 1000);
      const error = new Error(`Rate limit exceeded. Try again in ${retryAfter}s.`);
      error.retryAfter = retryAfter;
      throw error;
    }
    return next(req);
  });
};

const single = (algorithm, window = WINDOW) => ours((max) => ({ window, max, algorithm }));

export const contenders = {
  ours: single("fixed-window"),
  // An address needs no digest, and makes a shorter key. It is what a middleware counts by default.
  async "ours, by address"(load) {
    const { check, allowed } = await contenders.ours(load);
    return { check: (ip) => check({ ip }), allowed };
  },
  "ours, leased": ours((max) => ({ window: WINDOW, max, lease: true })),
  "ours, sliding-window": single("sliding-window"),
  "ours, sliding-log": single("sliding-log"),
  // A token that came back would look like an uncounted check. At this window the first takes 52 minutes.
  "ours, token-bucket": single("token-bucket", "366d"),
  "ours, first-request-window": single("first-request-window"),
  "ours, two tiers": ours((max) => ({ limits: [WINDOW, "10d"].map((window) => ({ window, max })) })),
  "ours, monthly": ours((max) => ({ period: "month", anchor: ANCHOR, max })),
  "ours, Cooper middleware": (load) =>
    asRequest(rateLimit({ name: "bench", window: WINDOW, max: load.max, store: storeFor(load) })),
  "rate-limiter-flexible": flexible(),
  "rate-limiter-flexible, node-redis": flexible(nodeRedis),
  "rate-limiter-flexible, ioredis": flexible(ioredis),
  "rate-limiter-flexible, ioredis pipelined": flexible(pipelining),
  "rate-limiter-flexible, in-memory block": flexible(nodeRedis, blocking),
  "rate-limiter-flexible, in-memory block, middleware": inMiddleware(flexible(nodeRedis, blocking)),
  "express-rate-limit": express(async () => new (await import("express-rate-limit")).MemoryStore()),
  "express-rate-limit, node-redis": express(async (load) => {
    const [{ RedisStore }, client] = [await import("rate-limit-redis"), await nodeRedis(load)];
    return load.urls.length > 1
      ? new RedisStore({ sendCommandCluster: ({ key, command }) => client.sendCommand(key, false, command) })
      : new RedisStore({ sendCommand: (...command) => client.sendCommand(command) });
  }),
  "express-rate-limit, Bun's client": express(async (load) => {
    const [{ RedisStore }, client] = [await import("rate-limit-redis"), await bunRedis(load)];
    return new RedisStore({ sendCommand: (command, ...args) => client.send(command, args) });
  }),
  hitlimit: hitlimit(async () => (await import("@joint-ops/hitlimit")).memoryStore()),
  "hitlimit, ioredis": hitlimit(async ({ urls }) =>
    (await import("@joint-ops/hitlimit/stores/redis")).redisStore({ url: urls[0] }),
  ),
  "INCR and EXPIRE, ioredis": incr(ioredis),
  "INCR and EXPIRE, ioredis pipelined": incr(pipelining),
  "INCR and EXPIRE, Bun's client": incr(bunRedis),
  [MINIMAL_SCRIPT]: minimalScript,
};
