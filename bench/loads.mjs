// What is measured. A contender whose name starts with "ours" is compared with the one that its load is
// `against`, or else with the best of the others. An entry of a load may have an `against` of its own.
export const CEILING = "redis-benchmark, pipelined INCR (the ceiling)";
export const NO_LIMITER = "no limiter";
export const HEADERS_ALONE = "no limiter, but its two headers";
export const MINIMAL_SCRIPT = "a script of INCR and PEXPIRE";
export const BASELINE = "baseline: ";
export const DIRECT = "the server, directly";
export const NGINX = "nginx, one worker";
export const NO_PRELOAD = "the front, with no preload";

const CLUSTER_PEERS = [
  "rate-limiter-flexible, node-redis",
  "rate-limiter-flexible, ioredis",
  "rate-limiter-flexible, ioredis pipelined",
  "express-rate-limit, node-redis",
  "INCR and EXPIRE, ioredis",
  "INCR and EXPIRE, ioredis pipelined",
];
const REDIS = ["ours", ...CLUSTER_PEERS, "hitlimit, ioredis"];
const MEMORY = ["ours", "rate-limiter-flexible", "express-rate-limit", "hitlimit"];
/** Their keys are not plain counters, so what Redis counted is read back through `peek`. */
const PEEKED = ["ours, sliding-window", "ours, sliding-log", "ours, token-bucket", "ours, two tiers"].map(
  (name) => ({ name, peeks: true }),
);
/** It takes no `overshoot`, so it is not in that load with the others. */
const FIRST_REQUEST = { name: "ours, first-request-window", peeks: true, noBaseline: true };
const MONTHLY = { name: "ours, monthly", peeks: true };
const besideFixedWindow = (entry) => ({ ...entry, against: "ours" });
const BLOCK = "rate-limiter-flexible, in-memory block";
const LEASED = { name: "ours, leased", leases: true };
/** The fastest on loopback, at many in flight and at one. */
const BATCHING_PEERS = ["express-rate-limit, node-redis", "INCR and EXPIRE, ioredis pipelined"];
const LONE_PEER = "INCR and EXPIRE, ioredis";
const FAR_PEERS = [LONE_PEER, ...BATCHING_PEERS];

const base = { on: "redis", inFlight: 256, keys: 10_000, max: 1_000_000_000 };
const flood = { ...base, keys: 10, max: 10, refuses: true };
/** Warming up visits every key, which at one in flight takes a millisecond for each. */
const far = { ...base, distanceMs: 1, keys: 1000, run: ["ours", ...FAR_PEERS] };
const lone = { ...base, on: "memory", inFlight: 1, run: MEMORY };

const OVERSHOOT = { label: "ours, overshoot", name: "ours", overshoot: 5 };
const WITH_RULES = { label: "ours, 10,000 rules", name: "ours", rules: 10_000 };
const RULED = {
  against: "rules and activity off",
  run: [
    "ours",
    WITH_RULES,
    { label: "rules and activity off", name: "ours", store: { rules: false, activity: false } },
  ],
};

/** wrk runs for whole seconds. */
const front = {
  ...base,
  on: "memory",
  front: true,
  turnSeconds: 1,
  noBaseline: true,
  against: NGINX,
  run: ["ours", NGINX, DIRECT],
};
const cooper = {
  ...base,
  cooper: true,
  turnSeconds: 1,
  noBaseline: true,
  against: NO_PRELOAD,
  run: ["ours", NO_PRELOAD],
};

/** A framework's three loads. `clients` are the fastest Redis clients for its usual limiter, at 32 connections and at one. */
function appLoads(framework, peer, clients) {
  const host = framework.toLowerCase();
  const app = { ...base, host, isApp: true, connections: 32 };
  const onRedis = (names) => ["ours", ...names.map((client) => `${peer}, ${client}`), NO_LIMITER];
  return {
    [`${host}-memory`]: {
      ...app,
      title: `${framework}, in memory`,
      on: "memory",
      run: ["ours", peer, NO_LIMITER, HEADERS_ALONE],
    },
    [host]: { ...app, title: `${framework}, Redis, 32 connections`, run: onRedis(clients.many) },
    [`${host}-one`]: {
      ...app,
      title: `${framework}, Redis, 1 connection`,
      connections: 1,
      run: onRedis(clients.one),
    },
  };
}

/** The SDK takes milliseconds of CPU for a call, so at higher rates these loads would measure that. */
const CALLS = {
  api: { max: 50, latencyMs: 50 },
  callers: 10,
  concurrent: 8,
  run: ["ours, limitedFetch", "bottleneck", "the SDK's retries alone"],
};
const SLOTS = { api: { max: 1_000_000, latencyMs: 50 }, callers: 10, concurrent: 4 };

/**
 * An entry of `run` is a contender's name, or that with a label and changes to the load. `--write` gives no ratio for a load that is
 * `unlisted`, and `--baseline` leaves out what has `noBaseline`.
 */
export const loads = {
  ...appLoads("Express", "express-rate-limit", {
    many: ["node-redis"],
    one: ["ioredis", "node-redis"],
  }),
  ...appLoads("Fastify", "@fastify/rate-limit", {
    many: ["ioredis pipelined"],
    one: ["ioredis"],
  }),
  // 10,000 is the largest max that a sliding log takes.
  redis: {
    ...base,
    title: "Redis, 256 in flight",
    max: 10_000,
    run: ["ours", ...[...PEEKED, FIRST_REQUEST, MONTHLY].map(besideFixedWindow), ...BATCHING_PEERS],
  },
  one: {
    ...base,
    title: "Redis, 1 in flight",
    inFlight: 1,
    keys: 1000,
    max: 10_000,
    run: ["ours", besideFixedWindow({ name: "ours, token-bucket", peeks: true }), LONE_PEER, MINIMAL_SCRIPT],
  },
  flood: {
    ...flood,
    title: "A flood of refusals",
    run: ["ours", BLOCK, "INCR and EXPIRE, ioredis pipelined"],
  },
  memory: { ...base, title: "Memory, 10,000 keys", on: "memory", run: MEMORY },
  // These two show which peers are the fastest, so that the other loads can leave out the rest.
  peers: {
    ...base,
    title: "Every peer, 256 in flight",
    unlisted: true,
    run: [...REDIS, "ours, by address", CEILING],
  },
  "peers-one": {
    ...base,
    title: "Every peer, 1 in flight",
    unlisted: true,
    inFlight: 1,
    keys: 1000,
    run: REDIS,
  },
  overshoot: {
    ...far,
    title: "1 ms away, 10,000 keys, 16 in flight",
    keys: 10_000,
    inFlight: 16,
    max: 10_000,
    run: [
      OVERSHOOT,
      ...PEEKED.map((entry) => ({ ...OVERSHOOT, ...entry, label: `${entry.name}, overshoot` })),
      ...far.run,
    ],
  },
  "overshoot-http": {
    ...far,
    title: "node:http, 1 ms away, 20,000 clients, 16 connections",
    keys: 20_000,
    connections: 16,
    host: "node",
    against: NO_LIMITER,
    run: [OVERSHOOT, "ours", NO_LIMITER],
  },
  leased: {
    ...far,
    title: "1 ms away, 100 keys, 16 in flight",
    keys: 100,
    inFlight: 16,
    run: [LEASED, ...FAR_PEERS],
  },
  "far-1": { ...far, title: "1 ms away, 1 in flight", inFlight: 1 },
  "far-256": { ...far, title: "1 ms away, 256 in flight" },
  bun: {
    ...base,
    title: "Bun, Redis, 256 in flight",
    runtime: "bun",
    run: [
      "ours",
      "INCR and EXPIRE, Bun's client",
      "express-rate-limit, Bun's client",
      "express-rate-limit, node-redis",
      "INCR and EXPIRE, ioredis pipelined",
    ],
  },
  hot: { ...base, title: "Redis, one hot key", unlisted: true, keys: 1, run: ["ours", ...BATCHING_PEERS] },
  cooper: {
    ...flood,
    title: "A flood of refusals, in Cooper's middleware",
    unlisted: true,
    run: ["ours, Cooper middleware", `${BLOCK}, middleware`],
  },
  cluster: { ...base, title: "Three-node cluster", on: "cluster", run: ["ours", ...CLUSTER_PEERS] },
  front: { ...front, title: "Through the front, 64 connections", idle: 10_000 },
  "front-one": { ...front, title: "Through the front, 1 connection", connections: 1 },
  preload: { ...cooper, title: "A Cooper app under run" },
  "bun-preload": { ...cooper, title: "Bun, a Cooper app under run", runtime: "bun", unlisted: true },
  "memory-one": { ...lone, title: "Memory, 1 in flight", against: "rate-limiter-flexible" },
  "bun-memory-one": {
    ...lone,
    title: "Bun, memory, 1 in flight",
    unlisted: true,
    against: "rate-limiter-flexible",
    runtime: "bun",
  },
  million: {
    ...base,
    title: "Memory, 1,000,000 keys",
    on: "memory",
    keys: 1_000_000,
    weigh: true,
    run: MEMORY,
  },
  scale: {
    ...base,
    title: "Ten times the load",
    unlisted: true,
    against: "10,000 keys, 256 in flight",
    run: [
      { label: "10,000 keys, 256 in flight", name: "ours" },
      { label: "ours, 100,000 keys", name: "ours", keys: 100_000 },
      { label: "ours, 2,560 in flight", name: "ours", inFlight: 2560 },
      { label: "ours, both", name: "ours", keys: 100_000, inFlight: 2560 },
    ],
  },
  rules: { ...base, title: "Rules and activity, 256 in flight", ...RULED },
  "rules-flood": { ...flood, title: "Rules and activity, in a flood", unlisted: true, ...RULED },
  "rules-memory": {
    ...lone,
    title: "Rules, in memory",
    unlisted: true,
    against: "no rules",
    run: [WITH_RULES, { label: "no rules", name: "ours" }],
  },
  "quota-memory": {
    ...lone,
    title: "A monthly quota, in memory",
    against: "window and max alone",
    run: [
      { ...MONTHLY, label: "ours" },
      { label: "window and max alone", name: "ours" },
    ],
  },
  ledger: {
    ...base,
    title: "A monthly quota, 10,000 clients",
    unlisted: true,
    noBaseline: true,
    // A ledger is written once a second, so a shorter turn could miss its cost.
    turnSeconds: 4,
    // Postgres shares the cores, and a Redis that it has slowed must not count as down.
    store: { timeout: "10s" },
    peeks: true,
    against: "no ledger",
    run: [
      { label: "ours, with a ledger", name: "ours, monthly", ledger: true },
      { label: "no ledger", name: "ours, monthly" },
    ],
  },
  // Four processes on one key, each with this many callers.
  waiting: {
    shared: true,
    title: "Waiting, 50 a second",
    callers: 25,
    rate: 50,
    run: [
      "ours, fixed window",
      "ours, sliding window",
      "ours, sliding log",
      "bottleneck, reservoir",
      "ours, token bucket of 1",
      "bottleneck, minTime",
    ],
  },
  holds: {
    shared: true,
    title: "Holds, 8 at once for 20 ms each",
    callers: 25,
    concurrent: 8,
    workMs: 20,
    run: ["ours, concurrent", "bottleneck, maxConcurrent", "redis-semaphore"],
  },
  "leased-spent": {
    shared: true,
    title: "Using up 50,000, 1 ms away",
    callers: 16,
    distanceMs: 1,
    max: 50_000,
    run: ["ours, leased", "ours, unleased"],
  },
  // Four processes call a stand-in for OpenAI through its SDK. `api` is the server's limit, and `rate` the clients'.
  outbound: { ...CALLS, title: "Our limit equals the server's", rate: 50 },
  "outbound-high": { ...CALLS, title: "Our limit is twice too high", rate: 100 },
  "outbound-priority": {
    ...SLOTS,
    title: "Low priority fills 4 slots",
    urgentEveryMs: 50,
    run: ["ours, limitedFetch", "ours, with no priority", "bottleneck"],
  },
  "outbound-fair": {
    ...SLOTS,
    title: "No priority, 4 slots",
    run: ["ours, limitedFetch", "ours, run around fetch", "bottleneck"],
  },
};

/** Names for several loads at once. */
export const groups = new Map([
  ["apps", Object.keys(loads).filter((id) => loads[id].isApp)],
  ["exact", ["redis", "one", "flood", "memory"]],
]);
