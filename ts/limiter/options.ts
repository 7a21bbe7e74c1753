// The options that every limiter has, checked once.
import { native } from "../binary/native.js";
import {
  inParts,
  PERIOD_OPTIONS,
  type PeriodSettings,
  readPeriod,
  readPeriodSettings,
} from "../options/period.js";
import {
  callback,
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
} from "../options/read.js";
import { defaultStore, type Handle, handleOf } from "../store/store.js";
import type { Priority } from "../types.js";
import type { Policy, TierPolicy } from "../wire/policy.js";
import { PRIORITIES } from "../wire/request.js";
import { type OnThreshold, Quotas } from "./quotas.js";

const ALGORITHMS = [
  "fixed-window",
  "sliding-window",
  "sliding-log",
  "token-bucket",
  "first-request-window",
] as const;
const TIER_OPTIONS = [
  "window",
  "max",
  "algorithm",
  "burst",
  "unit",
  "per",
  "concurrent",
  "ttl",
  ...PERIOD_OPTIONS,
] as const;
export const LIMIT_OPTIONS = [
  ...TIER_OPTIONS,
  ...([
    "limits",
    "lockout",
    "name",
    "ipv6Subnet",
    "store",
    "onStoreError",
    "lease",
    "overshoot",
    "onThreshold",
  ] as const),
];

const { DEFAULT_TTL_MS, LARGEST_LOG, MAX_LOCK_STEPS, MAX_TIERS } = native;
/** The memory store looks at each of a key's holds in every check. */
const MOST_CONCURRENT = 10_000;
const MOST_OVERSHOOT = 10_000;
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
  tz: "timeZone",
  timeout: "store: redisStore({ timeout })",
};

/** `TierLimit` of src/command/request.rs. */
interface TierLimit {
  max: number | null;
  overage: number | null;
  isAnchored: boolean;
}

function constantsOf({ max, period }: { max: unknown; period: PeriodSettings | undefined }): TierLimit {
  const constant = (amount: unknown): number | null => (typeof amount === "number" ? amount : null);
  const isAnchored = period !== undefined && (period.anchor !== undefined || period.zone !== undefined);
  return { max: constant(max), overage: period ? constant(period.overage) : 0, isAnchored };
}

export interface Limit {
  policy: Policy;
  /** The policy's text in keys, and each tier's. */
  label: string;
  tierLabels: string[];
  /** What `explain` may take for each tier. */
  constants: TierLimit[];
  /** One for each tier with `concurrent`. */
  ttls: readonly number[];
  /** It was written with `limits`, so its decisions list their tiers. */
  listed: boolean;
  ipv6Subnet: number;
  onStoreError: "local" | "allow" | "deny";
  store: Handle;
  /** Set if any tier has a period. */
  quotas?: Quotas | undefined;
  /** For the `RateLimit` header: its decisions also report when each tier next gains budget. */
  reportsRefills?: boolean;
  leases?: boolean;
  overshoot?: number;
}

/** How long work may go unseen before it counts as over. */
export const longestTtl = ({ ttls }: Limit): number => (ttls.length > 0 ? Math.max(...ttls) : DEFAULT_TTL_MS);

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

export function readPriority(given: Given): Priority {
  return given.or("normal" as const, () => choice(given, PRIORITIES));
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
    if (algorithm === "period") given.refuse("period is set too, and a quota must be exact", remedy);
    if (algorithm !== "fixed-window")
      given.refuse(`the algorithm is ${algorithm}, and only a fixed window can be leased`, remedy);
    if (unit ?? per)
      given.refuse(`${unit ? "unit" : "per"} is set too, and a share is one cost for the whole key`, remedy);
  }
  return true;
}

function readOvershoot(given: Given, { tiers, lockout }: Policy, leases: boolean): number {
  const overshoot = whole(given, 5, 0, MOST_OVERSHOOT);
  const conflicts: [unknown, string][] = [
    [leases, "lease is set too, which saves the round trip in another way"],
    [
      tiers.some((tier) => tier.algorithm === "concurrent"),
      "concurrent is set too, and only Redis can give a slot",
    ],
    [tiers.some((tier) => tier.period), "period is set too, and a quota must be exact"],
    [
      tiers.some((tier) => tier.algorithm === "first-request-window"),
      "the algorithm is first-request-window, and only Redis knows when a window began",
    ],
    [lockout !== undefined, "lockout is set too, and an estimate would not see a lock"],
  ];
  const [, reason] = conflicts.find(([isSet]) => isSet) ?? [];
  return reason && overshoot > 0 ? given.refuse(reason, "Leave one of them out") : overshoot;
}

/** Only a tier of `limits` has a name. */
type TierFields = Record<(typeof TIER_OPTIONS)[number], Given> & { name: Given | undefined };
type LimitFields = Record<(typeof LIMIT_OPTIONS)[number], Given>;

/** The name of a unit, a part or a tier, which stands in keys and headers. */
function readWord(given: Given): string {
  const sample = given.name.endsWith("unit") ? "tokens" : given.name.endsWith("per") ? "user" : "quota";
  const example = `a word such as "${sample}"`;
  const word = text(given, example).trim();
  return /^[a-z][\w-]{0,31}$/i.test(word)
    ? word
    : given.refuse("it is not one word of up to 32 letters and digits", `Write ${example}`);
}

function readConcurrent(options: TierFields): TierPolicy {
  for (const name of ["window", "max", "algorithm", "burst", "unit", "period"] as const) {
    if (!options[name].absent)
      options[name].refuse("concurrent is set too", "Give a rate and a cap as two tiers of limits");
  }
  const window = options.ttl.or(DEFAULT_TTL_MS, (given) => duration(given, "100ms", "1d"));
  return { window, algorithm: "concurrent", per: options.per.or(undefined, readWord) };
}

function readLockout(given: Given): number[] {
  const { value } = given;
  if (typeof value === "string" && /^\s*manual\s*$/i.test(value)) return [];
  if (!Array.isArray(value) && !(typeof value === "string" && value.includes(",")))
    return [duration(given, ...SPANS)];
  const example = 'lockout: ["30m", "4h", "1d"]';
  const steps = list(given, example);
  if (steps.length > MAX_LOCK_STEPS)
    given.refuse(
      "it has too many lengths",
      `Give at most ${MAX_LOCK_STEPS}, such as ${example}. The last one repeats`,
    );
  const lengths = steps.map((step) => duration(step, ...SPANS));
  const shorter = steps.find((_, place) => (lengths[place] ?? 0) < (lengths[place - 1] ?? 0));
  return (
    shorter?.refuse("it is shorter than the lock before it", `Put the shortest first: ${example}`) ?? lengths
  );
}

/** How a tier counts: a cap, a period or a window. */
function readKind(options: TierFields): TierPolicy {
  const ofPeriod = PERIOD_OPTIONS.find((name) => !options[name].absent);
  if (ofPeriod && options.period.absent)
    options[ofPeriod].refuse("only a period has that", 'Write period: "month" in place of window');
  if (!options.concurrent.absent) return readConcurrent(options);
  if (!options.ttl.absent) options.ttl.refuse("only concurrent has one", 'For a rate, write window: "1m"');
  const unit = options.unit.or(undefined, readWord);
  const counted = { unit: unit === "requests" ? undefined : unit, per: options.per.or(undefined, readWord) };
  return { ...(ofPeriod ? readCalendar(options) : readWindow(options)), ...counted };
}

function readCalendar(options: TierFields): TierPolicy {
  if (!options.window.absent) options.window.refuse("period is set too", "Give them as two tiers of limits");
  for (const given of [options.algorithm, options.burst]) {
    const isOwn =
      given === options.algorithm && given.or(false, () => choice(given, ALGORITHMS) === "fixed-window");
    if (!given.absent && !isOwn)
      given.refuse("period is set too, which is one count from its start to its end", "Leave it out");
  }
  const period = readPeriod(options.period);
  return { window: native.longestPeriod(period), algorithm: "period", period, name: period };
}

function readWindow(options: TierFields): TierPolicy {
  const { value } = options.window;
  const [, calendarUnit] =
    /^\s*[\d.]*\s*(M$|[mM][oO]|[yY])/.exec(typeof value === "string" ? value.trim() : "") ?? [];
  const period =
    calendarUnit &&
    `For a quota that follows the calendar, write period: "${/y/i.test(calendarUnit) ? "year" : "month"}" in place of window. `;
  const window = duration(options.window, ...SPANS, period);
  const algorithm = options.algorithm.or("fixed-window" as const, (given) => choice(given, ALGORITHMS));
  if (!options.burst.absent && algorithm !== "token-bucket") {
    options.burst.refuse("only a token bucket has one", 'Add algorithm: "token-bucket", or leave it out');
  }
  return { window, algorithm, burst: options.burst.or(undefined, (given) => whole(given, 10, 1)) };
}

function tierFields(options: LimitFields): TierFields[] {
  if (options.limits.absent) return [{ ...options, name: undefined }];
  for (const name of TIER_OPTIONS) {
    if (!options[name].absent) options[name].refuse("limits is set too", "Move it into each tier of limits");
  }
  const example = '{ window: "1s", max: 2 }';
  const tiers = list(options.limits, `limits: [${example}]`);
  if (tiers.length > MAX_TIERS) options.limits.refuse("it has too many tiers", `Give at most ${MAX_TIERS}`);
  return tiers.map((tier) => fields(tier, { names: [...TIER_OPTIONS, "name"], example, hints: LIMIT_HINTS }));
}

function checkNames(options: LimitFields, tiers: { given: TierFields; policy: TierPolicy }[]): void {
  for (const { given, policy } of tiers.filter((tier) => tier.policy.name)) {
    if (options.name.absent)
      options.name.refuse(
        "it is needed",
        `A tier with a ${policy.period ? "period" : "name"} keeps its counter under the limiter's name. Write one, such as name: "api"`,
      );
    if (given.name?.absent === false && tiers.filter((other) => other.policy.name === policy.name).length > 1)
      given.name.refuse("another tier has that name too", "Give each a name of its own");
  }
}

/** `max` reads each tier's `max`. */
export function readLimit<Max>(
  options: LimitFields,
  max: (given: Given, tier: TierPolicy) => Max,
): { limit: Limit; max: Max[] } {
  const onThreshold = options.onThreshold.or(undefined, (given) =>
    callback<OnThreshold>(given, "onThreshold: (req, { threshold }) => mail(req, threshold)"),
  );
  const tiers = tierFields(options).map((given) => {
    const policy = readKind(given);
    const period = policy.period ? readPeriodSettings(given) : undefined;
    policy.name = given.name?.or(undefined, readWord) ?? policy.name;
    policy.thresholds = onThreshold && period?.thresholds.map(inParts);
    return {
      given,
      policy,
      period,
      max: max(policy.algorithm === "concurrent" ? given.concurrent : given.max, policy),
    };
  });
  checkNames(options, tiers);
  const periods = tiers.map((tier) => tier.period);
  if (onThreshold && !periods.some((period) => period?.thresholds.length))
    options.onThreshold.refuse(
      "no tier has thresholds, so it would never be called",
      "Give a period thresholds: [0.8, 1]",
    );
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
  const leases = options.lease.or(false, (given) => readLease(given, described.policy));
  const limit: Limit = {
    ...described,
    constants: tiers.map(constantsOf),
    leases,
    overshoot: options.overshoot.or(0, (given) => readOvershoot(given, described.policy, leases)),
    quotas: periods.some(Boolean) ? new Quotas(periods, onThreshold) : undefined,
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
