// The options that every limiter has, checked once.
import { native } from "../native.js";
import { defaultStore, type Handle, handleOf } from "../store.js";
import type { Algorithm } from "../types.js";
import {
  choice,
  duration,
  fields,
  flag,
  type Given,
  LARGEST_WHOLE,
  label,
  list,
  text,
  whole,
} from "./read.js";

const ALGORITHMS = ["fixed-window", "sliding-window", "sliding-log", "token-bucket"] as const;
const TIER_OPTIONS = ["window", "max", "algorithm", "burst", "unit", "per", "concurrent", "ttl"] as const;
export const LIMIT_OPTIONS = [
  ...TIER_OPTIONS,
  ...(["limits", "lockout", "name", "ipv6Subnet", "store", "onStoreError", "lease"] as const),
];

const { DEFAULT_TTL_MS, LARGEST_LOG, MAX_TIERS } = native;
/** The memory store looks at each of a key's holds in every check. */
const MOST_CONCURRENT = 10_000;
export const SPANS = ["100ms", "366d"] as const;

/** The names that express-rate-limit, rate-limiter-flexible and @fastify/rate-limit use. */
export const LIMIT_HINTS: Readonly<Record<string, string>> = {
  windowMs: 'window, with a unit: window: "1m"',
  duration: 'window, with a unit: window: "1m"',
  timeWindow: 'window, with a unit: window: "1m"',
  limit: "max",
  points: "max",
  concurrency: "concurrent",
  maxConcurrent: "concurrent",
  keyPrefix: "name",
  identifier: "name",
  blockDuration: 'lockout, with a unit: lockout: "15m"',
  passOnStoreError: 'onStoreError: "allow"',
  storeClient: "store: redisStore(url)",
  redis: "store: redisStore(url)",
  url: "store: redisStore(url)",
  prefix: "store: redisStore({ prefix })",
  timeout: "store: redisStore({ timeout })",
};

export interface TierPolicy {
  /** For `concurrent`, the `ttl`. */
  window: number;
  algorithm: Algorithm | "concurrent";
  burst?: number | undefined;
  unit?: string | null | undefined;
  per?: string | null | undefined;
}

export interface Policy {
  tiers: TierPolicy[];
  /** 0 for "manual". */
  lockout?: number | null | undefined;
}

export interface Limit {
  policy: Policy;
  /** The policy's text in keys, and each tier's. */
  label: string;
  tierLabels: string[];
  /** One for each tier with `concurrent`. */
  ttls: readonly number[];
  /** It was written with `limits`, so its decisions list their tiers. */
  listed: boolean;
  ipv6Subnet: number;
  onStoreError: "local" | "allow" | "deny";
  store: Handle;
  /** For the command line: a lock shows in the wait alone, and does not hide what is counted. */
  seesPastLocks?: boolean;
  /** For the `RateLimit` header: its decisions also tell when each tier next gains budget. */
  tellsRefills?: boolean;
  leases?: boolean;
}

export function largestMax(tier: TierPolicy): number {
  if (tier.algorithm === "concurrent") return MOST_CONCURRENT;
  return tier.algorithm === "sliding-log" ? LARGEST_LOG : LARGEST_WHOLE;
}

export function readMax(given: Given, tier: TierPolicy): number {
  return whole(given, 100, 0, largestMax(tier));
}

/** How long to wait at most. A timer takes no more than 24 days. */
export function readPatience(given: Given): number {
  return duration(given, "0ms", "24d");
}

export function readName(given: Given): string {
  return label(given, 'name: "login"');
}

export function describePolicy(policy: Policy): Pick<Limit, "policy" | "label" | "tierLabels" | "ttls"> {
  const [label = "", ...tierLabels] = native.policyLabels(JSON.stringify(policy));
  const ttls = policy.tiers.filter((tier) => tier.algorithm === "concurrent").map((tier) => tier.window);
  return { policy, label, tierLabels, ttls };
}

function readLease(given: Given, { tiers }: Policy): boolean {
  if (!flag(given)) return false;
  for (const { algorithm, unit, per } of tiers) {
    const remedy = "Leave one of them out";
    if (algorithm === "concurrent")
      given.refuse("concurrent is set too, and a slot cannot be leased", remedy);
    if (algorithm !== "fixed-window")
      given.refuse(`the algorithm is ${algorithm}, and only a fixed window can be leased`, remedy);
    if (unit ?? per)
      given.refuse(`${unit ? "unit" : "per"} is set too, and a share is one cost for the whole key`, remedy);
  }
  return true;
}

type TierFields = Record<(typeof TIER_OPTIONS)[number], Given>;
type LimitFields = Record<(typeof LIMIT_OPTIONS)[number], Given>;

/** A unit's or a part's name, which stands in keys and headers. */
function readWord(given: Given): string {
  const example = `a word such as "${given.name.endsWith("unit") ? "tokens" : "user"}"`;
  const word = text(given, example).trim();
  return /^[a-z][\w-]{0,31}$/i.test(word)
    ? word
    : given.refuse("it is not one word of up to 32 letters and digits", `Write ${example}`);
}

function readConcurrent(options: TierFields): TierPolicy {
  for (const name of ["window", "max", "algorithm", "burst", "unit"] as const) {
    if (!options[name].absent)
      options[name].refuse("concurrent is set too", "Give a rate and a cap as two tiers of limits");
  }
  const window = options.ttl.or(DEFAULT_TTL_MS, (given) => duration(given, "100ms", "1d"));
  return { window, algorithm: "concurrent", per: options.per.or(undefined, readWord) };
}

function readLockout(given: Given): number {
  return typeof given.value === "string" && /^\s*manual\s*$/i.test(given.value)
    ? 0
    : duration(given, ...SPANS);
}

function readTier(options: TierFields): TierPolicy {
  if (!options.concurrent.absent) return readConcurrent(options);
  if (!options.ttl.absent) options.ttl.refuse("only concurrent has one", 'For a rate, write window: "1m"');
  const unit = options.unit.or(undefined, readWord);
  const window = duration(options.window, ...SPANS);
  const algorithm = options.algorithm.or("fixed-window" as const, (given) => choice(given, ALGORITHMS));
  if (!options.burst.absent && algorithm !== "token-bucket") {
    options.burst.refuse("only a token bucket has one", 'Add algorithm: "token-bucket", or leave it out');
  }
  return {
    window,
    algorithm,
    burst: options.burst.or(undefined, (given) => whole(given, 10, 1)),
    unit: unit === "requests" ? undefined : unit,
    per: options.per.or(undefined, readWord),
  };
}

function tierFields(options: LimitFields): TierFields[] {
  if (options.limits.absent) return [options];
  for (const name of TIER_OPTIONS) {
    if (!options[name].absent) options[name].refuse("limits is set too", "Move it into each tier of limits");
  }
  const example = '{ window: "1s", max: 2 }';
  const tiers = list(options.limits, `limits: [${example}]`);
  if (tiers.length > MAX_TIERS) options.limits.refuse("it has too many tiers", `Give at most ${MAX_TIERS}`);
  return tiers.map((tier) => fields(tier, { names: TIER_OPTIONS, example, hints: LIMIT_HINTS }));
}

/** `max` reads each tier's `max`, which only a middleware may give as a function. */
export function readLimit<Max>(
  options: LimitFields,
  max: (given: Given, tier: TierPolicy) => Max,
): { limit: Limit; max: Max[] } {
  const tiers = tierFields(options).map((given) => {
    const policy = readTier(given);
    return { policy, max: max(policy.algorithm === "concurrent" ? given.concurrent : given.max, policy) };
  });
  const lockout = options.lockout.or(undefined, readLockout);
  const described = describePolicy({ tiers: tiers.map((tier) => tier.policy), lockout });
  if (new Set(described.tierLabels).size < tiers.length) {
    options.limits.refuse(
      "two tiers have one window and one algorithm, and count the same thing",
      "Keep the one with the lower max",
    );
  }
  const store = (given: Given): Handle =>
    handleOf(given.value) ??
    given.refuse("it is not a store of this package", "Write redisStore(url) or memoryStore()");
  const limit: Limit = {
    ...described,
    leases: options.lease.or(false, (given) => readLease(given, described.policy)),
    listed: !options.limits.absent,
    ipv6Subnet: options.ipv6Subnet.or(56, (given) => whole(withoutSlash(given), 56, 1, 128)),
    onStoreError: options.onStoreError.or("local" as const, (given) =>
      choice(given, ["local", "allow", "deny"]),
    ),
    store: options.store.or(undefined, store) ?? defaultStore(),
  };
  return { limit, max: tiers.map((tier) => tier.max) };
}

function withoutSlash(given: Given): Given {
  return typeof given.value === "string" ? given.part("", given.value.replace(/^\s*\//, "")) : given;
}
