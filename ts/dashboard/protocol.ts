// What the page and the handler say to each other, as JSON. Times are epoch milliseconds, by the store's clock.

export type Span = "15m" | "1h" | "2d";
export type RuleType = "ban" | "override" | "exempt";

export interface ShownRule {
  id: string;
  /** A later release may store other types. */
  type: string;
  /** An id, an address or a range. A rule for everyone has none. */
  client?: string | undefined;
  /** The client's label, if activity has one. */
  label?: string | undefined;
  limiter?: string | undefined;
  tier?: string | undefined;
  max?: number | undefined;
  note?: string | undefined;
  addedAt: number;
  endsAt?: number | undefined;
}

/** A count, with the starts of the first and the last step in which it grew. */
export interface Counted {
  count: number;
  firstAt: number;
  lastAt: number;
}

export interface Cause extends Counted {
  cause: string;
  tier?: string | undefined;
  ruleId?: string | undefined;
  /** Missing if the ban has ended. */
  rule?: ShownRule | undefined;
}

export interface Client extends Counted {
  id: string;
  label?: string | undefined;
  /** The types of the rules that name exactly this client, under this limiter. */
  ruleTypes: string[];
}

/** A client that a limiter has refused. Activity counts causes by limiter, so these are all that could apply. */
export interface RefusedClient {
  limiter: string;
  client: Client;
  causes: Cause[];
}

/** Each list has one number for each of `Figures.times`. */
export interface LimiterSummary {
  name: string;
  admitted: number[];
  refused: number[];
  /** The total that `shadow` let through and would have refused. */
  wouldRefuse: number;
}

export interface LimiterDetail {
  name: string;
  tiers: string[];
  admitted: number[];
  refused: number[];
  /** These three are parts of `admitted` and `refused`. */
  wouldRefuse: number[];
  outageAdmitted: number[];
  outageRefused: number[];
  refusedBy: Cause[];
  mostRefused: Client[];
  busiest: Client[];
}

export interface KnownLimiter {
  name: string;
  /** An override takes any of these. */
  tiers: string[];
  /** A reset takes only these. */
  namedTiers: string[];
}

export interface Figures {
  span: Span;
  now: number;
  stepMs: number;
  /** The start of each step. */
  times: number[];
  /** Those with checks in the span, the most refusals first. */
  limiters: LimiterSummary[];
  /** The limiter that was asked for, or else the first. */
  detail: LimiterDetail | undefined;
  /** The few that matter most, over all limiters. */
  refusals: RefusedClient[];
  /** For each step, the checks that `onStoreError` decided, over all limiters. */
  inOutage: number[];
  known: KnownLimiter[];
}

export interface RulePage {
  total: number;
  matching: number;
  /** From 0. */
  page: number;
  pageSize: number;
  /** The newest first. */
  rules: ShownRule[];
}

/** A part that Redis could not give is missing, and `problem` says why. */
export interface Overview {
  figures: Figures | undefined;
  rules: RulePage | undefined;
  problem: string | undefined;
}

export interface UsageRow {
  limiter: string;
  tier: string;
  part?: string;
  isPeriod: boolean;
  used: number;
  resetMs: number;
  lockedMs: number;
}

export interface ClientUsage {
  id: string;
  isRange: boolean;
  tiers: UsageRow[];
  unread: { limiter: string; tier: string }[];
  /** The newest of `ruleCount` rules. */
  rules: ShownRule[];
  ruleCount: number;
}

export interface RuleInput {
  type: RuleType;
  /** As a person types it. A rule with no client must say `everyone`. */
  client?: string | undefined;
  everyone?: boolean | undefined;
  limiter?: string | undefined;
  tier?: string | undefined;
  max?: string | number | undefined;
  for?: string | undefined;
  note?: string | undefined;
}

/** A request is a POST of `{ call, input }` to the page's own URL, and its answer is `output`. */
export interface Calls {
  overview: {
    input: { span: Span; limiter?: string | undefined; ruleFilter?: string; rulePage?: number };
    output: Overview;
  };
  lookUp: { input: { client: string }; output: ClientUsage };
  add: { input: RuleInput; output: { rule: ShownRule; replaced: ShownRule | undefined; warnings: string[] } };
  lift: { input: { id: string }; output: { rule: ShownRule | undefined } };
  reset: {
    input: { client: string; limiter?: string | undefined; tier?: string | undefined };
    output: { cleared: UsageRow[]; unread: ClientUsage["unread"] };
  };
}

/** The answer when the status is not 200. */
export interface Failure {
  error: string;
}

/**
 * Fastify and Koa parse a body, and leave no trace of it on the raw request. The handler then answers with this
 * status, and the page sends the call again, percent-encoded in this header.
 */
export const BODY_TAKEN = 428;
export const CALL_HEADER = "cooper-dashboard-call";
