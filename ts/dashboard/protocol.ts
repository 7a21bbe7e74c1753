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
  author?: string | undefined;
  addedAt: number;
  endsAt?: number | undefined;
}

export interface ShownChange {
  at: number;
  author?: string | undefined;
  action: "added" | "replaced" | "lifted";
  rule: ShownRule;
}

/** A count, with the starts of the first and the last step in which it grew. */
export interface Counted {
  count: number;
  firstAt: number;
  lastAt: number;
}

export interface Cause {
  cause: string;
  tier?: string | undefined;
  /** The ban, unless it has ended. */
  rule?: ShownRule | undefined;
}

export interface Refusal extends Cause {
  at: number;
}

export interface Client extends Counted {
  id: string;
  label?: string | undefined;
  /** The types of the rules that name exactly this client, under this limiter. */
  ruleTypes: string[];
  /** It was refused in the last minute. */
  isRefusedNow: boolean;
  /** Missing if it was not refused, or only by a process of format 3. */
  lastRefusal?: Refusal | undefined;
}

export interface RefusedClient {
  limiter: string;
  client: Client;
}

/** Each list has one number for each of `Figures.times`. */
export interface LimiterSummary {
  name: string;
  admitted: number[];
  refused: number[];
  /** The total that `shadow` let through and would have refused. */
  wouldRefuse: number;
  /** It refused someone in the last minute. */
  isRefusingNow: boolean;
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
  refusedBy: (Cause & Counted)[];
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
  /** Those with checks in the span. Those that refuse now come first, and then those with the most refusals. */
  limiters: LimiterSummary[];
  /** The limiter that was asked for, or else the first. */
  detail: LimiterDetail | undefined;
  /** The first of `refusalCount`, over all limiters. Those refused now come first. */
  refusals: RefusedClient[];
  refusalCount: number;
  /** For each step, the checks that `onStoreError` decided, over all limiters. */
  inOutage: number[];
  /** The checks of the present minute and the one before, and those of them that `onStoreError` decided. */
  lastMinutes: { checks: number; inOutage: number };
  /** Why Redis cannot count, if it answers and takes no writes. */
  cannotCount: string | undefined;
  known: KnownLimiter[];
}

export interface Page<Row> {
  total: number;
  matching: number;
  /** From 0. */
  page: number;
  pageSize: number;
  /** The newest first. */
  rows: Row[];
}

export interface Overview {
  /** Missing if activity cannot be read, and then `problem` says why. */
  figures: Figures | undefined;
  problem: string | undefined;
  rules: Page<ShownRule>;
  history: Page<ShownChange>;
  /** The exemptions of everyone. Each switches a limiter off. */
  switchedOff: ShownRule[];
}

export interface ShownTier {
  name: string;
  used: number;
  limit: number | null;
  resetsAt: number | null;
  isPeriod: boolean;
  /** It has no room for one more. */
  isFull: boolean;
}

/** What `explain` says of one limiter. */
export interface Verdict {
  limiter: string;
  allowed: boolean | null;
  refusedBy: Cause | undefined;
  lockedUntil: number | null;
  lockStep: number | null;
  rules: ShownRule[];
  tiers: ShownTier[];
  missingParts: string[];
  shadow: boolean;
}

/** Why some of a client's counters cannot be found: activity knows no limiter, or an id does not lead to them. */
export type Blindness = "noLimiters" | "needsKey";

export interface ClientView {
  /** As a rule lists the client, so it never has a key's text. An IPv6 address is its network. */
  id: string;
  /** The same client for other calls, with the key's text where that is known. */
  selector: string;
  label: string | undefined;
  isAddress: boolean;
  isRange: boolean;
  /** It has used something, is locked out, or has a place in activity. */
  isSeen: boolean;
  blindness: Blindness | undefined;
  /** Other clients, whose labels hold the text that was looked up. */
  namesakes: { id: string; label: string }[];
  /** Those that refuse it come first, then those that last did, and then those that it has used most. */
  verdicts: Verdict[];
  /** Its last refusal by each limiter, the latest first. */
  refusals: (Refusal & { limiter: string })[];
  /** The newest of `ruleCount` rules. */
  rules: ShownRule[];
  ruleCount: number;
  /** The latest changes to rules that name exactly this client. */
  history: ShownChange[];
}

export interface TierName {
  limiter: string;
  tier: string;
}

export interface Count extends TierName {
  part?: string;
  used: number;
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
    input: {
      span: Span;
      limiter?: string | undefined;
      ruleFilter?: string;
      rulePage?: number;
      historyPage?: number;
    };
    output: Overview;
  };
  lookUp: {
    input: { client: string; span?: Span; ip?: string | undefined; by?: Record<string, string> };
    output: ClientView;
  };
  /** The counts of the client's tiers with `per`. Only a scan finds them, and `unread` has those that it could not. */
  parts: { input: { client: string }; output: { parts: Count[]; unread: TierName[] } };
  /** `client` is as it would be stored, and `standing` is the rule that this one would replace. */
  preview: {
    input: RuleInput;
    output: { client: string | undefined; standing: ShownRule | undefined; warnings: string[] };
  };
  add: {
    input: RuleInput & { replaces?: string | null };
    output: { rule: ShownRule; replaced: ShownRule | undefined; warnings: string[] };
  };
  /** With no `rule`, nothing was lifted. `change` is then the earlier lift, if there was one. */
  lift: { input: { id: string }; output: { rule?: ShownRule | undefined; change?: ShownChange | undefined } };
  reset: {
    input: { client: string; limiter?: string | undefined; tier?: string | undefined };
    output: { cleared: Count[]; unread: TierName[]; periodsLeft: string[]; blindness: Blindness | undefined };
  };
}

/** Someone else's change came first. `current` is the rule that now stands, if any does. */
export interface Conflict {
  current?: ShownRule | undefined;
  change?: ShownChange | undefined;
}

/** The answer when the status is not 200. */
export interface Failure {
  error: string;
  conflict?: Conflict;
}

/** A failure's message starts with this if the call seems to come from elsewhere. */
export const WRONG_ORIGIN = "The request came from a page of another origin.";

/**
 * Fastify and Koa parse a body, and leave no trace of it on the raw request. The handler then answers with this
 * status, and the page sends the call again, percent-encoded in this header.
 */
export const BODY_TAKEN = 428;
export const CALL_HEADER = "cooper-dashboard-call";
