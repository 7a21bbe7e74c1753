// What is measured. A contender whose name starts with "ours" is compared with the one that its load is
// `against`, or else with the best of the others. An entry of a load may have an `against` of its own.
export const CEILING = "redis-benchmark, pipelined INCR (the ceiling)";
export const NO_LIMITER = "no limiter";
export const HEADERS_ALONE = "no limiter, but its two headers";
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
const FIRST_REQUEST = {
  name: "ours, first-request-window",
  peeks: true,
  isNew: true,
  against: "ours, token-bucket",
};
const BLOCK = "rate-limiter-flexible, in-memory block";
const LEASED = { name: "ours, leased", leases: true };
/** The fastest on loopback, at one in flight or at many. */
const BEST_PEERS = [
  "express-rate-limit, node-redis",
  "INCR and EXPIRE, ioredis",
  "INCR and EXPIRE, ioredis pipelined",
];

const base = { on: "redis", inFlight: 256, keys: 10_000, max: 1_000_000_000 };
const flood = { ...base, keys: 10, max: 10, refuses: true };
/** Warming up visits every key, which at one in flight takes a millisecond for each. */
const far = { ...base, distanceMs: 1, keys: 1000, run: ["ours", ...BEST_PEERS] };
const lone = { ...base, on: "memory", inFlight: 1, run: MEMORY };

const OVERSHOOT = { label: "ours, overshoot", name: "ours", overshoot: 5 };
const WITH_RULES = { label: "ours, 10,000 rules", name: "ours", rules: 10_000 };
const RULED = {
  isNew: true,
  against: "rules and activity off",
  run: [
    "ours",
    WITH_RULES,
    { label: "rules and activity off", name: "ours", store: { rules: false, activity: false } },
  ],
};

const MONTHLY = {
  isNew: true,
  against: "window and max alone",
  run: [
    { name: "ours, monthly", peeks: true },
    { label: "a plain tier", name: "ours, named tier" },
    { label: "window and max alone", name: "ours" },
  ],
};

const front = { ...base, on: "memory", front: true, against: NGINX, run: ["ours", NGINX, DIRECT] };
const cooper = {
  ...base,
  http: true,
  cooper: true,
  isNew: true,
  against: NO_PRELOAD,
  run: ["ours", NO_PRELOAD],
};

/** The SDK takes milliseconds of CPU for a call, so at higher rates these loads would measure that. */
const CALLS = {
  api: { max: 50, latencyMs: 50 },
  callers: 10,
  concurrent: 8,
  run: ["ours, limitedFetch", "bottleneck", "the SDK's retries alone"],
};
const SLOTS = { api: { max: 1_000_000, latencyMs: 50 }, callers: 10, concurrent: 4 };

/** An entry of `run` is a contender's name, or that with a label and changes to the load. No baseline can run what `isNew`. */
export const loads = {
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
    http: true,
    against: NO_LIMITER,
    run: [
      OVERSHOOT,
      { ...OVERSHOOT, name: "ours, headers off", label: "ours, overshoot, headers off" },
      "ours",
      NO_LIMITER,
      HEADERS_ALONE,
    ],
  },
  leased: {
    ...far,
    title: "1 ms away, 100 keys, 16 in flight",
    keys: 100,
    inFlight: 16,
    run: [LEASED, ...far.run],
  },
  "leased-http": {
    ...far,
    title: "node:http, 1 ms away, 100 clients",
    keys: 100,
    http: true,
    against: NO_LIMITER,
    run: [LEASED, { ...LEASED, name: "ours, leased, headers off" }, "ours", NO_LIMITER, HEADERS_ALONE],
  },
  "far-1": { ...far, title: "1 ms away, 1 in flight", inFlight: 1 },
  "far-16": { ...far, title: "1 ms away, 16 in flight", inFlight: 16 },
  "far-256": { ...far, title: "1 ms away, 256 in flight" },
  // 10,000 is the largest max that a sliding log takes.
  redis: {
    ...base,
    title: "Redis, 256 in flight, 10,000 keys",
    max: 10_000,
    run: [...REDIS, "ours, by address", ...PEEKED, FIRST_REQUEST, CEILING],
  },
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
  one: { ...base, title: "Redis, 1 in flight", inFlight: 1, run: REDIS },
  hot: { ...base, title: "Redis, one hot key", keys: 1, run: REDIS },
  flood: {
    ...flood,
    title: "Flood of refusals, consume",
    run: ["ours", BLOCK, "INCR and EXPIRE, ioredis pipelined"],
  },
  cooper: {
    ...flood,
    title: "Flood of refusals, middleware",
    run: ["ours, Cooper middleware", `${BLOCK}, middleware`],
  },
  cluster: { ...base, title: "Three-node cluster", on: "cluster", run: ["ours", ...CLUSTER_PEERS] },
  http: {
    ...base,
    title: "node:http, 64 connections",
    http: true,
    against: NO_LIMITER,
    run: ["ours", "ours, headers off", NO_LIMITER, "rate-limiter-flexible, node-redis"],
  },
  front: { ...front, title: "Through the front, 64 connections", idle: 10_000 },
  "front-one": { ...front, title: "Through the front, 1 connection", connections: 1 },
  preload: { ...cooper, title: "A Cooper app under run" },
  "bun-preload": { ...cooper, title: "Bun, a Cooper app under run", runtime: "bun" },
  memory: { ...base, title: "Memory, 10,000 keys", on: "memory", run: MEMORY },
  "memory-one": { ...lone, title: "Memory, 1 in flight", against: "rate-limiter-flexible" },
  "bun-memory-one": {
    ...lone,
    title: "Bun, memory, 1 in flight",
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
    against: "10,000 keys, 256 in flight",
    run: [
      { label: "10,000 keys, 256 in flight", name: "ours" },
      { label: "ours, 100,000 keys", name: "ours", keys: 100_000 },
      { label: "ours, 2,560 in flight", name: "ours", inFlight: 2560 },
      { label: "ours, both", name: "ours", keys: 100_000, inFlight: 2560 },
    ],
  },
  rules: { ...base, title: "Rules and activity, 256 in flight", ...RULED },
  "rules-flood": { ...flood, title: "Rules and activity, in a flood", ...RULED },
  "rules-memory": {
    ...lone,
    title: "Rules, in memory",
    isNew: true,
    against: "no rules",
    run: [WITH_RULES, { label: "no rules", name: "ours" }],
  },
  quota: { ...base, title: "A monthly quota, 256 in flight", ...MONTHLY },
  "quota-one": { ...base, title: "A monthly quota, 1 in flight", inFlight: 1, ...MONTHLY },
  "quota-memory": { ...lone, title: "A monthly quota, in memory", ...MONTHLY },
  ledger: {
    ...base,
    title: "A monthly quota, 10,000 clients",
    isNew: true,
    // A ledger is written once a second, so a shorter round could miss its cost.
    leastSeconds: 4,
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
