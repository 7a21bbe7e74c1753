/** A number with a unit, such as `"500ms"`, `"10s"`, `"1h30m"` or `"1 day"`. */
export type Duration = string;

/** A whole number. Digits in a string, as from an environment variable, are read as one. */
export type Whole = number | string;

export type Algorithm =
  "fixed-window" | "sliding-window" | "sliding-log" | "token-bucket" | "first-request-window";

/**
 * An algorithm as a function takes it. TypeScript widens a name in a plain object to `string`, so a tier that is
 * spread from one is taken, and checked at start. A misspelt name that TypeScript can see is still an error.
 */
type GivenAlgorithm<Text> = Algorithm | (Text extends string ? (string extends Text ? Text : never) : never);

export interface TierOptions<Max = Whole, Name = Algorithm> {
  /** From `"100ms"` to `"366d"`. */
  window: Duration;
  /** How much one client may spend in a window. 0 refuses everything. */
  max: Max;
  /** Default `"fixed-window"`. */
  algorithm?: Name | undefined;
  /** How much a token bucket holds. Default `max`. */
  burst?: Whole | undefined;
  /** What it counts, such as `"tokens"`. Each check's `cost` must then name that. Default `"requests"`. */
  unit?: string | undefined;
  /** With `"user"`, it counts each `by.user` apart, inside the limiter's key. */
  per?: string | undefined;
  /** In `limits`: one word, under which the tier keeps its counter when the other tiers change. */
  name?: string | undefined;
  concurrent?: undefined;
  period?: undefined;
}

export type Period = "day" | "week" | "month" | "year";

/** A value, or a function of the request or the key that gives it. */
type OrLookup<Args extends unknown[], Value> = Value | ((...args: Args) => Value | PromiseLike<Value>);

/** The functions of `createLimiter` get the key as it was passed. */
// biome-ignore lint/suspicious/noExplicitAny: only the caller knows which kind of key it passes.
type OfKey = [key: any];
type MaxOfKey = OrLookup<OfKey, Whole>;
type OfRequest<Req> = [req: Req, ip: string];

/** A billing system's present period, which ends just before `endsAt`. */
export interface PeriodBounds {
  startsAt: Date | string;
  endsAt: Date | string;
}

/** A quota. Its limiter needs a `name`. */
export interface PeriodOptions<Max = Whole, Args extends unknown[] = OfKey> {
  /** In place of `window`. It follows the calendar, and a week starts on Monday. */
  period: Period | (string & {});
  max: Max;
  /** When one period began, as a `Date` or ISO text, or the present period's bounds. A date alone is midnight in `timeZone`. */
  anchor?: OrLookup<Args, Date | string | PeriodBounds | null> | undefined;
  /** An IANA name. Default: the zone that the anchor's text names, or else `"UTC"`. */
  timeZone?: OrLookup<Args, string | null> | undefined;
  /** Units that are admitted past `max`, or `Infinity`. */
  overage?: OrLookup<Args, Whole | null | undefined>;
  /** Fractions of `max`, such as `[0.8, 1]`, and `"refused"` for the first refusal. `onThreshold` is called once in a period for each. */
  thresholds?: readonly (number | string)[] | number | string | undefined;
  unit?: string | undefined;
  per?: string | undefined;
  /** In `limits`: the tier's name. Default: its period. */
  name?: string | undefined;
  window?: undefined;
  concurrent?: undefined;
}

export interface ThresholdEvent {
  /** The tier's name. */
  tier: string;
  threshold: number | "refused";
  used: number;
  limit: number;
  resetsAt: Date;
  /** For a tier with `per`: the part that has reached it. */
  by?: By<string>;
}

export interface TierUsage {
  /** The tier's name. One that has none shows its window, such as `"1m"`. */
  name: string;
  /** The true count, which overage or a debt may take past `limit`. */
  used: number;
  limit: number;
  remaining: number;
  resetsAt: Date;
  /** Only a period has it. */
  startsAt?: Date;
  /** Only a period has it: the part of `used` that is reserved, and not yet settled. */
  reserved?: number;
}

export interface UsageOptions extends PeekOptions {
  /** A time in the period before, which is then read in place of the present one. Its `limit` is the one that it had, unless `max` is given. */
  at?: Date | string | undefined;
}

/** What every `rateLimit` has beside being a middleware. */
export interface Metered<Req> {
  /**
   * What this request's client has used of each tier. It charges nothing. Under Cooper it takes only a request that
   * a `rateLimit` middleware has seen, and never a handler's argument.
   */
  usage(req: Req, options?: Pick<UsageOptions, "at">): Promise<TierUsage[]>;
}

export interface ConcurrentOptions<Max = Whole> {
  /** How many admissions may be unreleased at once. */
  concurrent: Max;
  /** When the holds of a process that has died end. Default `"30s"`. */
  ttl?: Duration | undefined;
  per?: string | undefined;
  name?: string | undefined;
  window?: undefined;
  max?: undefined;
  period?: undefined;
}

/** A number is the cost for the tiers with no unit, as `requests` is in the object. */
export type Cost = Whole | Readonly<Record<string, Whole | undefined>>;

/** For each `per` of the limiter's tiers, the part of the key. */
export type By<Part = string | number | bigint> = Readonly<Record<string, Part>>;

export interface TierList<Max = Whole, Name = Algorithm, Args extends unknown[] = OfKey> {
  /** Up to 8 tiers, in place of `window`, `max`, `algorithm` and `burst`. All are charged, or none. */
  limits: readonly (TierOptions<Max, Name> | ConcurrentOptions<Max> | PeriodOptions<Max, Args>)[];
  period?: undefined;
  window?: undefined;
  max?: undefined;
}

export interface LimitOptions {
  /** How long a key stays refused once it has gone over. With a list, each new lock takes the next length. With `"manual"`, only `block` locks. */
  lockout?: Duration | readonly Duration[] | undefined;
  /** Limiters with one name and one policy share a budget, whatever their `max`. */
  name?: string | undefined;
  /** Decides a busy key from a share of its budget, with no round trip. For fixed windows. Default false. */
  lease?: boolean | string | undefined;
  /**
   * Admits up to this many checks of a key at once, and charges Redis just afterwards. A client may get that many more
   * in a window for each process. Default 0.
   */
  overshoot?: Whole | undefined;
  /** The prefix length that makes one IPv6 client. Default 56. */
  ipv6Subnet?: Whole | undefined;
  /** Default: Redis at `COOPER_VALKEY_URL`, else at `COOPER_CACHE_URL`, else memory. */
  store?: Store | undefined;
  /** How checks are answered while Redis cannot be used. Default `"local"`: counted in this process. */
  onStoreError?: "local" | "allow" | "deny" | undefined;
}

export type LimiterOptions<Name = Algorithm> = LimitOptions & {
  name: string;
  /** Called when a period reaches one of its `thresholds`. */
  onThreshold?: ((key: OfKey[0], event: ThresholdEvent) => unknown) | undefined;
} & (
    | ((TierOptions<MaxOfKey, Name> | ConcurrentOptions<MaxOfKey> | PeriodOptions<MaxOfKey>) & {
        limits?: undefined;
      })
    | TierList<MaxOfKey, Name>
  );

/** `ip` is the client's address, or `"unknown"`. */
export type FromRequest<Req, Result> = (req: Req, ip: string) => Result | PromiseLike<Result>;

type Label = string | number | null | undefined;

export type HeaderStyle = "draft-10" | "legacy";

export interface RequestOptions<Req, Outcome, Handler = never> extends LimitOptions {
  limiter?: undefined;
  /**
   * Whose budget a request spends. Default, and for `undefined`, `null` or `""`: the client's address.
   * An IPv6 `ip` is here the first address of the client's network, so it can be part of a key.
   * A list fails the request. It is in the type only because Node types every header as perhaps one.
   */
  key?: FromRequest<Req, string | number | bigint | null | undefined | string[]> | undefined;
  /** How many proxies stand in front, or their addresses and ranges. */
  trustProxy?: Whole | false | readonly string[] | undefined;
  /**
   * A header with the client's address, such as `"x-real-ip"`, `"cf-connecting-ip"` or `"forwarded"`.
   * It is safe only if your own proxy overwrites it, since a client can send any header.
   */
  ipHeader?: string | undefined;
  /** The refusal's body: text, an object for JSON, or a function that gives either. Under Cooper, text only. */
  message?: string | object | ((req: Req, decision: Decision) => string | object) | undefined;
  /** Answers a refusal in the host's own way, with the headers already set. */
  handler?: Handler | undefined;
  /** Default 1. */
  cost?:
    | Cost
    | FromRequest<Req, Cost>
    | Readonly<Record<string, Whole | FromRequest<Req, Whole>>>
    | undefined;
  by?: By<FromRequest<Req, string | number | bigint | null | undefined | string[]>> | undefined;
  /** Delays a request for up to this long, rather than refusing it. */
  wait?: Duration | undefined;
  /** With `wait`: who goes first. Default `"normal"`. */
  priority?: Priority | FromRequest<Req, Priority | undefined> | undefined;
  /** Gives the true cost once the handler has ended, or `undefined` to leave the charge. */
  settle?: ((req: Req, outcome: Outcome) => Cost | undefined | PromiseLike<Cost | undefined>) | undefined;
  /** Addresses and ranges that are not counted, or a function that is true for such a request. */
  skip?: FromRequest<Req, unknown> | readonly string[] | string | undefined;
  /** Which requests keep their charge. A function returns true for those. Default `"all"`. */
  count?: "all" | "failures" | "successes" | ((req: Req, outcome: Outcome) => unknown) | undefined;
  /** Count and report, but refuse nothing. */
  shadow?: boolean | string | undefined;
  /** What `activity` and the dashboard show beside the client's id. It is called only for the heaviest clients. */
  label?: ((req: Req) => Label | PromiseLike<Label>) | undefined;
  /** Called for each refusal. */
  onLimit?: ((req: Req, decision: Decision) => unknown) | undefined;
  /** Called when a period reaches one of its `thresholds`. */
  onThreshold?: ((req: Req, event: ThresholdEvent) => unknown) | undefined;
  /** Default `"draft-10"`. Cooper lets no middleware send headers. */
  headers?: HeaderStyle | readonly HeaderStyle[] | boolean | undefined;
}

/** A middleware's options with one window. */
export interface RateLimitOptions<Req, Outcome, Handler = never, Name = Algorithm>
  extends RequestOptions<Req, Outcome, Handler>,
    TierOptions<Whole | FromRequest<Req, Whole>, Name> {
  limits?: undefined;
}

/** A middleware's options with `limits`. */
export interface TieredOptions<Req, Outcome, Handler = never, Name = Algorithm>
  extends RequestOptions<Req, Outcome, Handler>,
    TierList<Whole | FromRequest<Req, Whole>, Name, OfRequest<Req>> {}

/** A middleware's options with `concurrent` alone. */
export interface CappedOptions<Req, Outcome, Handler = never>
  extends RequestOptions<Req, Outcome, Handler>,
    ConcurrentOptions<Whole | FromRequest<Req, Whole>> {
  limits?: undefined;
}

/** A middleware's options with `period` alone. */
export interface QuotaOptions<Req, Outcome, Handler = never>
  extends RequestOptions<Req, Outcome, Handler>,
    PeriodOptions<Whole | FromRequest<Req, Whole>, OfRequest<Req>> {
  name: string;
  limits?: undefined;
}

/** The options that a `limiter` decides. */
type OfLimiter = keyof (LimitOptions & TierOptions) | keyof PeriodOptions | "ttl" | "limits" | "onThreshold";

/** A middleware's options with `limiter`. */
export interface SharedOptions<Req, Outcome, Handler = never>
  extends Omit<RequestOptions<Req, Outcome, Handler>, OfLimiter | "limiter">,
    Partial<Record<OfLimiter, undefined>> {
  /**
   * Counts by this limiter's policy, name and store. Its functions and its `onThreshold` get the key.
   * A `key` that gives nothing then fails the request.
   */
  limiter: Limiter;
}

/**
 * No value has this type. When `window` comes from a spread, TypeScript takes the object for a cap, and so gives no
 * type to its `algorithm` or to a function for `max`. A member of the union that lacks `window` stops that guess.
 * `Parameters<typeof rateLimit>` has an `unknown` `Text`, and so does not show this member.
 */
type Undecided<Text> = unknown extends Text
  ? never
  : { undecided: never; limits?: readonly { undecided: never }[] | undefined };

/** What `createLimiter` takes. `Text` is inferred from its `algorithm`. */
export type GivenLimiterOptions<Text> = LimiterOptions<GivenAlgorithm<Text>> | Undecided<Text>;

/** What a middleware's `rateLimit` takes. */
export type GivenMiddlewareOptions<Req, Outcome, Handler, Text> =
  | RateLimitOptions<Req, Outcome, Handler, GivenAlgorithm<Text>>
  | TieredOptions<Req, Outcome, Handler, GivenAlgorithm<Text>>
  | CappedOptions<Req, Outcome, Handler>
  | QuotaOptions<Req, Outcome, Handler>
  | SharedOptions<Req, Outcome, Handler>
  | Undecided<Text>;

export interface CooperRequest {
  headers: Record<string, string | undefined>;
  /** In this package's functions, the derived address and not the raw header. */
  ip: string;
  method: string;
  path: string;
  /** Set once a limiter has admitted the request. `reset` is in epoch seconds. */
  _rateLimit?: { limit: number; remaining: number; reset: number };
  /** The body's fields and the path's parameters. */
  // biome-ignore lint/suspicious/noExplicitAny: Cooper's own `req` is `any`, and apps read fields off it.
  [field: string]: any;
}

/** How a request ended under Cooper. It failed if `next` threw. */
export interface CooperOutcome {
  failed: boolean;
  // biome-ignore lint/suspicious/noExplicitAny: it is whatever the route's handler returned.
  result?: any;
  error?: unknown;
}

/** How a request ended over HTTP. It failed if its status is 400 or more. */
export interface HttpOutcome<Res> {
  failed: boolean;
  status: number;
  response: Res;
}

/** What it returns is the route's result. It may throw a `CooperError`. */
export type CooperHandler = (req: CooperRequest, decision: Decision) => unknown;

export type RateLimitConfig = RateLimitOptions<CooperRequest, CooperOutcome, CooperHandler>;

export type CooperMiddleware = <Req extends object, Result>(
  req: Req,
  next: (req: Req) => Result | Promise<Result>,
) => Promise<Result>;

/** What tells a tier from the others. Each is there only if the tier has it. */
export interface TierMarks {
  name?: string;
  unit?: string;
  per?: string;
  concurrent?: true;
}

export interface Tier extends TierMarks {
  /** `max`, or a token bucket's `burst`. */
  limit: number;
  remaining: number;
  /** Until the budget is whole again. */
  resetMs: number;
  /** 0 when there is room. `Infinity` when this cost can never fit. */
  retryAfterMs: number;
}

/** With `limits`, the figures are the tightest tier's, with the longest wait of any. */
export interface Decision extends Omit<Tier, keyof TierMarks> {
  allowed: boolean;
  source: "store" | "cache" | "outage" | "overload" | "lease" | "estimate" | "rule";
  /** With `limits`: each tier's own figures, in their order. */
  tiers?: Tier[];
  /** On a refusal: what refused it. */
  refusedBy?: RefusedBy;
}

/** Text, or an address, which reaches the counter that a middleware keeps for that client. */
export type Key = string | number | bigint | { ip: string };

export interface PeekOptions {
  /** In place of the limiter's own. With several tiers, one for each. */
  max?: Whole | readonly Whole[] | undefined;
  by?: By | undefined;
}

export interface ChargeOptions extends PeekOptions {
  /** Default 1. */
  cost?: Cost;
  /**
   * Up to 128 bytes that name one piece of this client's work. The periods are charged for it once, however often it
   * is repeated within a day. Its first `charge` replaces what `consume` took. Never take it from a client.
   */
  jobId?: string;
}

export interface ConsumeOptions extends Omit<ChargeOptions, "cost"> {
  /** Default 1. */
  cost?: Cost | undefined;
  /** The cost is an estimate until it is settled. It counts against a period's limit, but not towards a threshold. */
  reserve?: boolean | undefined;
}

/** A waiter goes before all of a lower priority, in every process. */
export type Priority = "high" | "normal" | "low";

export interface WaitOptions extends ConsumeOptions {
  /** Default `"normal"`. */
  priority?: Priority | undefined;
  /** It resolves to a refusal then, or at once if the wait is known to be longer. */
  timeout?: Duration | undefined;
  /** An abort rejects with the signal's reason, and leaves nothing charged. */
  signal?: AbortSignal | undefined;
}

export interface Limiter {
  /** Charges the key if it has room. It does not reject for being over the limit. */
  consume(key: Key, options?: ConsumeOptions): Promise<Decision>;
  /** Resolves to an admission as soon as there is room, first come first served. Processes take turns. */
  wait(key: Key, options?: WaitOptions): Promise<Decision>;
  /** Waits, runs `work`, and releases whatever happens. A reservation that is still open then becomes the cost. A refusal rejects with `ERR_RATE_LIMIT_REFUSED`. */
  run<Result>(
    key: Key,
    work: (decision: Decision) => Result | PromiseLike<Result>,
    options?: WaitOptions,
  ): Promise<Result>;
  /** Ends that decision's hold, once. False if it had none, or if the release has not reached Redis yet. */
  release(decision: Decision): Promise<boolean>;
  /** Corrects that decision's charge to the true cost, once. True if anything was returned or charged. */
  settle(decision: Decision, cost: Cost): Promise<boolean>;
  /** What is left, and whether a cost of 1 would pass. It charges nothing. */
  peek(key: Key, options?: PeekOptions): Promise<Decision>;
  /** What is used of each tier. It rejects with `ERR_RATE_LIMIT_UNAVAILABLE` while Redis is down. */
  usage(key: Key, options?: UsageOptions): Promise<TierUsage[]>;
  /** Records a cost with no check, even past `max`. False if Redis has not confirmed it. This process then goes on trying a period's part, so do not call it again without a `jobId`. */
  charge(key: Key, options?: ChargeOptions): Promise<boolean>;
  /** Raises the named periods' counts to at least these. False if Redis could not be reached. */
  restore(
    key: Key,
    counts: Readonly<Record<string, Whole>>,
    options?: Pick<UsageOptions, "by" | "at">,
  ): Promise<boolean>;
  /** Returns what that decision took, once. True if anything was returned. */
  refund(decision: Decision): Promise<boolean>;
  /**
   * Makes the budget whole and lifts any lockout. False if Redis could not be reached.
   * For a middleware's client write `reset({ ip: "203.0.113.7" })`: the same address as a string is another key.
   * With `by` it resets those parts alone, and without it none of them. It ends no hold.
   * It leaves periods as they are, and rejects if there is nothing else to clear. With `tier` it clears that named tier alone, even a period.
   */
  reset(key: Key, options?: { by?: By | undefined; tier?: string | undefined }): Promise<boolean>;
  /** Refuses the key for a while. It needs `lockout`. False if only this process knows of the block. */
  block(key: Key, duration: Duration): Promise<boolean>;
}

export interface Spread {
  count: number;
  mean: number;
  p50: number;
  p99: number;
  max: number;
}

export interface StoreStats {
  checks: number;
  refusals: number;
  cacheHits: number;
  outageDecisions: number;
  overloadDecisions: number;
  connection: "memory" | "connecting" | "connected" | "idle" | "degraded" | "down" | "closed";
  /** Operations in one call to Redis. */
  batchSize: Spread;
  /** The round trip of one call to Redis. */
  latencyMs: Spread;
  /** Operations that wait for Redis. */
  pending: number;
  /** Clients counted in this process's memory. */
  localKeys: number;
}

export interface CloseOptions {
  /** Waits up to this long for this process's holds to be released, and for Redis to confirm its charges. */
  drain?: Duration | undefined;
}

/** A key, an address or a range, or an id as `activity` and `top` give it. */
export type RuleClient = string | number | bigint | { ip: string } | { id: string };

export interface RuleOptions {
  type: "ban" | "override" | "exempt";
  /** Leave it out for everyone. */
  client?: RuleClient;
  /** A limiter's name. Default: every limiter. */
  limiter?: string | undefined;
  /** For an override on a limiter with several tiers: a name as `usage` gives it. */
  tier?: string | undefined;
  /** For an override. */
  max?: Whole | undefined;
  /** How long it lasts. Default: until it is removed. */
  for?: Duration | undefined;
  /** Up to 200 characters. */
  note?: string | undefined;
}

export interface Rule {
  id: string;
  type: RuleOptions["type"];
  /** A key is kept only as its digest, which is the `id`. */
  client?: { ip: string } | { id: string };
  limiter?: string;
  tier?: string;
  max?: number;
  note?: string;
  /** Who added it. */
  author?: string;
  addedAt: Date;
  endsAt?: Date;
}

export interface RuleChangeOptions {
  /** Who makes the change, in up to 200 characters. */
  author?: string | undefined;
}

export interface AddRuleOptions extends RuleChangeOptions {
  /** The id of the rule that must stand in its place, or `null` for none. Otherwise: `ERR_RATE_LIMIT_CONFLICT`. */
  replaces?: string | null | undefined;
}

export interface RuleChange {
  at: Date;
  author: string | null;
  action: "added" | "replaced" | "lifted";
  /** The new rule, or the one that was lifted. */
  rule: Rule;
}

/** Every process on the store follows a change within a second. */
export interface Rules {
  /** Adds all of them or none. */
  add(rules: readonly RuleOptions[], options?: RuleChangeOptions): Promise<Rule[]>;
  /** It replaces a rule of the same type, client, limiter and tier. */
  add(rule: RuleOptions, options?: AddRuleOptions): Promise<Rule>;
  /** Those that have not ended, oldest first. */
  list(): Promise<Rule[]>;
  /** False if there was no such rule. */
  remove(id: string, options?: RuleChangeOptions): Promise<boolean>;
  /** The last 1,000 changes, newest first. */
  history(): Promise<RuleChange[]>;
}

export interface ActivityOptions {
  /** Up to `"1h"` by the minute, and up to `"2d"` by the hour. Default `"15m"`. */
  since?: Duration | undefined;
  limiter?: string | undefined;
}

export interface ActivityPoint {
  /** The start of its minute or hour. */
  at: Date;
  admitted: number;
  refused: number;
}

export interface ActiveClient {
  /** An address, or a key's digest. A rule takes it as `client: { id }`. */
  id: string;
  label?: string;
  count: number;
}

export interface RefusedBy {
  /** `"line"` is for a waiter who had others ahead of it, and `"outage"` for `onStoreError: "deny"`. */
  cause: "tier" | "lock" | "rule" | "line" | "outage" | "overload";
  /** The tier's name, or the rule's id. */
  tier?: string;
  rule?: string;
}

export interface RefusalCause extends RefusedBy {
  count: number;
}

export interface ExplainOptions {
  /** A limiter's name. Default: each that activity knows. */
  limiter?: string | undefined;
  /** The address that the request comes from. Without it, a key meets no rule for an address. */
  ip?: string | undefined;
  /** For the tiers with `per`, which are otherwise left out. */
  by?: By | undefined;
}

/** As in `usage`, with `null` for what cannot be known. */
export interface ExplainedTier {
  name: string;
  used: number;
  limit: number | null;
  remaining: number | null;
  resetsAt: Date | null;
  /** Only a period has these two. */
  startsAt?: Date | null;
  reserved?: number;
}

/** What one limiter would answer now to a check of cost 1. */
export interface Explanation {
  limiter: string;
  /** `null` if that depends on a limit that cannot be known. */
  allowed: boolean | null;
  /** `null` unless it would be refused, and the cause is certain. */
  refusedBy: RefusedBy | null;
  lockedUntil: Date | null;
  /** The place of the client's last lock in a `lockout` list, from 1. It outlasts the lock, and is `null` once the list starts again. */
  lockStep: number | null;
  /** The rules in force that the check meets, oldest first. */
  rules: Rule[];
  tiers: ExplainedTier[];
  /** The names in `per` that `by` lacks. The verdict leaves out their tiers. */
  missingParts: string[];
  /** The limiter lets through what it would refuse. */
  shadow: boolean;
}

export interface Activity {
  limiter: string;
  admitted: number;
  refused: number;
  /** What `shadow` let through and would have refused. It shows in `refusedBy` and `mostRefused` too. */
  wouldRefuse: number;
  refusedBy: RefusalCause[];
  series: ActivityPoint[];
  /** The part of `series` that `onStoreError` decided, where there is any. */
  outages: ActivityPoint[];
  /** Those refused in the last minute come first. */
  mostRefused: ActiveClient[];
  /** By checks, admitted or not. */
  busiest: ActiveClient[];
}

export interface Warning {
  /** Such as `"WARN_RATE_LIMIT_STORE_DOWN"`. docs/reference/errors.md explains each. */
  code: string;
  /** One line, with no password in it. */
  message: string;
}

export interface Store {
  /** Bans, overrides and exemptions, for apps that are running. */
  readonly rules: Rules;
  /** What each limiter has admitted and refused, over all processes. */
  activity(options?: ActivityOptions): Promise<Activity[]>;
  /** Why a check of cost 1 would or would not be refused now, for each limiter. It changes no count. */
  explain(client: RuleClient, options?: ExplainOptions): Promise<Explanation[]>;
  /** Ends the waiters, settles what is pending, then lets go of the connection or the memory. */
  close(options?: CloseOptions): Promise<void>;
  stats(): StoreStats;
  /** Forgets every counter under the store's prefix, and all that this process remembers of them. */
  clear(): Promise<void>;
}

/** PEM text, not a path. */
export type Pem = string | Uint8Array;

export interface TlsOptions {
  /** In place of the system's and the runtime's roots. */
  ca?: Pem | readonly Pem[] | undefined;
  cert?: Pem | undefined;
  key?: Pem | undefined;
  /** The name that every node's certificate must have. Default: the host that is connected to. */
  servername?: string | undefined;
  /** False accepts any certificate. Default true. */
  rejectUnauthorized?: boolean | string | undefined;
}

export interface RedisStoreOptions {
  /** Default: `COOPER_VALKEY_URL`, else `COOPER_CACHE_URL`. */
  url?: string | undefined;
  /** Some of a cluster's nodes. */
  cluster?: readonly string[] | string | undefined;
  sentinel?: { name: string; nodes: readonly string[] | string } | undefined;
  username?: string | undefined;
  /** A function is called for each new connection, and once a minute to renew the login. For tokens. */
  password?: string | (() => string | PromiseLike<string>) | undefined;
  /** Turns TLS on. */
  tls?: boolean | TlsOptions | undefined;
  /** Says that the URL is a proxy such as twemproxy or Envoy, so the store does not probe it. Default false. */
  sharded?: boolean | string | undefined;
  /** Default `"cooper:rl"`. Apps that share a Redis each need their own. */
  prefix?: string | undefined;
  /** Every check is answered within it. Default `"250ms"`. */
  timeout?: Duration | undefined;
  /** Whether keys that are not addresses are stored as digests. Default true. */
  hashKeys?: boolean | string | undefined;
  /** Whether this process follows the store's rules. Default true. */
  rules?: boolean | string | undefined;
  /** Whether this process adds its figures to the store's activity. Default true. */
  activity?: boolean | string | undefined;
  /** Keeps every quota's count in a database too. */
  ledger?: Ledger | undefined;
}

export interface MemoryStoreOptions {
  /** Default 1,000,000. */
  maxKeys?: Whole | undefined;
  /** Gives epoch milliseconds, so that a test can move time. */
  clock?: (() => number) | undefined;
  /** Keeps every quota's count in a database too. */
  ledger?: Ledger | undefined;
  /** With `false`, the ledger gets each key's text, and not only its digest. Default true. */
  hashKeys?: boolean | string | undefined;
}

/** What `postgresLedger` from `cooper-rate-limit/postgres` gives. */
export interface Ledger {
  /** Lists periods by their end, the earliest first. It reads them a page at a time. */
  periods(filter?: PeriodFilter): AsyncIterable<LedgerPeriod>;
}

export interface PeriodFilter {
  /** A limiter's `name`. */
  limiter?: string | undefined;
  /** Leaves out a period that ends at this time or earlier. Text with no offset is in UTC. */
  endedAfter?: Date | string | undefined;
  /** Leaves out a period that ends later than this. */
  endedBefore?: Date | string | undefined;
  /** One client, as it was given to the limiter. It works whether or not keys are hashed. */
  key?: Key;
  /** A store's `prefix`. */
  prefix?: string | undefined;
}

/** One client's usage of one quota in one period. */
export interface LedgerPeriod {
  prefix: string;
  limiter: string;
  tier: string;
  /** `null` for requests. */
  unit: string | null;
  /** The id that `top` prints. It is a digest, unless the store has `hashKeys: false`. */
  client: string;
  /** The key's text, if the store has `hashKeys: false`. */
  key: string | null;
  /** For a tier with `per`: the part, such as `{ user: "ann" }`. */
  by: Record<string, string> | null;
  startsAt: Date;
  /** The first instant of the next period. */
  endsAt: Date;
  used: number;
  /** The part of `used` that is still an estimate. */
  reserved: number;
  /** The `max` of its last check, without overage. */
  limit: number | null;
}

/** What the diagnostics channel `cooper-rate-limit:decision` publishes. It never names the client. */
export interface DecisionMessage {
  limiter: string;
  decision: Decision;
  /** In requests. */
  cost: number;
  /** If some tier has a `unit`: the cost in each, such as `{ tokens: 900 }`. */
  units?: Record<string, number>;
  shadow: boolean;
}

/** What the diagnostics channel `cooper-rate-limit:outage` publishes. */
export type OutageMessage =
  | {
      type: "down";
      server: string;
      cause: "unreachable" | "timeout" | "dropped" | "password" | "acl" | "certificate" | "refused";
      detail: string;
    }
  | { type: "up"; server: string; downMs: number };
