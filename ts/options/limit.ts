// The options that every limiter has, checked once.
import { native } from "../native.js";
import { defaultStore, type Handle, handleOf } from "../store.js";
import type { Algorithm } from "../types.js";
import { choice, duration, fields, type Given, LARGEST_WHOLE, label, list, whole } from "./read.js";

const ALGORITHMS = ["fixed-window", "sliding-window", "sliding-log", "token-bucket"] as const;
const TIER_OPTIONS = ["window", "max", "algorithm", "burst"] as const;
export const LIMIT_OPTIONS = [
  ...TIER_OPTIONS,
  ...(["limits", "lockout", "name", "ipv6Subnet", "store", "onStoreError"] as const),
];

const { LARGEST_LOG, MAX_TIERS } = native;
export const SPANS = ["100ms", "366d"] as const;

/** The names that express-rate-limit, rate-limiter-flexible and @fastify/rate-limit use. */
export const LIMIT_HINTS: Readonly<Record<string, string>> = {
  windowMs: 'window, with a unit: window: "1m"',
  duration: 'window, with a unit: window: "1m"',
  timeWindow: 'window, with a unit: window: "1m"',
  limit: "max",
  points: "max",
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
  window: number;
  algorithm: Algorithm;
  burst?: number | undefined;
}

export interface Policy {
  tiers: TierPolicy[];
  lockout?: number | null | undefined;
}

export interface Limit {
  policy: Policy;
  /** The policy's text in keys, and each tier's. */
  label: string;
  tierLabels: string[];
  /** It was written with `limits`, so its decisions list their tiers. */
  listed: boolean;
  ipv6Subnet: number;
  onStoreError: "local" | "allow" | "deny";
  store: Handle;
  /** For the command line: a lock shows in the wait alone, and does not hide what is counted. */
  seesPastLocks?: boolean;
  /** For the `RateLimit` header: its decisions also tell when each tier next gains budget. */
  tellsRefills?: boolean;
}

export function largestMax(tier: TierPolicy): number {
  return tier.algorithm === "sliding-log" ? LARGEST_LOG : LARGEST_WHOLE;
}

export function readMax(given: Given, tier: TierPolicy): number {
  return whole(given, 100, 0, largestMax(tier));
}

export function readName(given: Given): string {
  return label(given, 'name: "login"');
}

export function describePolicy(policy: Policy): Pick<Limit, "policy" | "label" | "tierLabels"> {
  const [label = "", ...tierLabels] = native.policyLabels(JSON.stringify(policy));
  return { policy, label, tierLabels };
}

type TierFields = Record<(typeof TIER_OPTIONS)[number], Given>;
type LimitFields = Record<(typeof LIMIT_OPTIONS)[number], Given>;

function readTier(options: TierFields): TierPolicy {
  const window = duration(options.window, ...SPANS);
  const algorithm = options.algorithm.or("fixed-window" as const, (given) => choice(given, ALGORITHMS));
  if (!options.burst.absent && algorithm !== "token-bucket") {
    options.burst.refuse("only a token bucket has one", 'Add algorithm: "token-bucket", or leave it out');
  }
  return { window, algorithm, burst: options.burst.or(undefined, (given) => whole(given, 10, 1)) };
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
    return { policy, max: max(given.max, policy) };
  });
  const lockout = options.lockout.or(undefined, (given) => duration(given, ...SPANS));
  const described = describePolicy({ tiers: tiers.map((tier) => tier.policy), lockout });
  if (new Set(described.tierLabels).size < tiers.length) {
    options.limits.refuse("two tiers have one window and one algorithm", "Keep the one with the lower max");
  }
  const store = (given: Given): Handle =>
    handleOf(given.value) ??
    given.refuse("it is not a store of this package", "Write redisStore(url) or memoryStore()");
  const limit: Limit = {
    ...described,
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
