// What a client receives: the refusal of Cooper's page, and the RateLimit headers.
import { kindOf } from "../common/errors.js";
import type { Limit } from "../limiter/options.js";
import type { Decision, HeaderStyle, Tier } from "../types.js";
import type { TierPolicy } from "../wire/policy.js";
import { Refills } from "../wire/receipt.js";

export const REFUSAL_CODE = "RATE_LIMITED";

export const seconds = (ms: number): number => Math.ceil(ms / 1000);

export function epochSeconds(resetMs: number, limit: Limit): number {
  return seconds((limit.store.queue.clock?.() ?? Date.now()) + resetMs);
}

/** What stands for the wait of a cost that can never fit: the tier's window, or what is left of its period. */
function waitInVain(decision: Decision, { policy }: Limit, place: number): number {
  const tier = policy.tiers[place] as TierPolicy;
  return (tier.period ? Refills.of(decision)?.[place] : undefined) ?? tier.window;
}

/** Whole seconds, at least 1. */
export function retryAfter(decision: Decision, limit: Limit): number {
  let wait = decision.retryAfterMs;
  if (wait === Number.POSITIVE_INFINITY) {
    const inVain = (tier: Tier, place: number): number =>
      tier.retryAfterMs === wait ? waitInVain(decision, limit, place) : 0;
    wait = Math.max(...(decision.tiers ?? [decision]).map(inVain));
  }
  return Math.max(1, seconds(wait));
}

/** A JavaScript timer holds 2^31 - 1 ms. Given more, clients such as got and axios-retry retry at once. */
const LONGEST_RETRY_AFTER = 2_147_483;

/** The seconds for the `Retry-After` header. A body gives the true wait. */
export const forHeader = (wait: number): number => Math.min(wait, LONGEST_RETRY_AFTER);

export function refusalMessage(retryAfter: number, text = "Rate limit exceeded."): string {
  return `${text} Try again in ${retryAfter}s.`;
}

export interface Refusal {
  status: number;
  headers: Record<string, string>;
  body: string;
}

/** A refusal's body, with the headers that say what it is. */
export type Content = Omit<Refusal, "status">;

function jsonError(status: number, error: object): Refusal {
  return {
    status,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ error }),
  };
}

/** A message may quote a client, so a browser must not take text for HTML. */
export function contentOf(message: unknown): Content {
  if (typeof message === "string")
    return {
      headers: { "Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff" },
      body: message,
    };
  const body = typeof message === "object" && message !== null ? JSON.stringify(message) : undefined;
  if (body === undefined)
    throw new TypeError(`it returned ${kindOf(message)}, and not a string or an object`);
  return { headers: { "Content-Type": "application/json" }, body };
}

export function refusal(decision: Decision, limit: Limit, content: Content | undefined): Refusal {
  const wait = retryAfter(decision, limit);
  const { headers, body } =
    content ?? jsonError(429, { code: REFUSAL_CODE, message: refusalMessage(wait), retryAfter: wait });
  return { status: 429, headers: { "Retry-After": String(forHeader(wait)), ...headers }, body };
}

/** For a request that the client made too large to count. */
export function badRequest(message: string): Refusal {
  return jsonError(400, { code: "INVALID_ARGUMENT", message });
}

export function internalError(): Refusal {
  return jsonError(500, { code: "INTERNAL", message: "The rate limit could not be checked." });
}

/** How a framework reads and writes a response's headers. */
export interface HeaderAccess<Res> {
  get(res: Res, name: string): unknown;
  set(res: Res, name: string, value: string): void;
  /** Outer limiters write after inner ones. */
  outermostLast?: boolean;
}

/** All that `RateLimitHeaders` may write. */
export const LIMIT_HEADERS = [
  "RateLimit-Policy",
  "RateLimit",
  "X-RateLimit-Limit",
  "X-RateLimit-Remaining",
  "X-RateLimit-Reset",
];

/** A structured-field string is printable ASCII. */
function quoted(name: string): string {
  return `"${name.replace(/[^ -~]+|["\\%]/gu, encodeURIComponent)}"`;
}

export class RateLimitHeaders {
  readonly #draft: boolean;
  readonly #legacy: boolean;
  readonly #tiers: { name: string; isCap: boolean; terms: string }[];
  /** The last policy header, which changes only with `max`. */
  #policy: { max: readonly number[]; text: string } = { max: [], text: "" };

  constructor(
    styles: readonly HeaderStyle[],
    name: string,
    private readonly limit: Limit,
  ) {
    this.#draft = styles.includes("draft-10");
    this.#legacy = styles.includes("legacy");
    this.#tiers = limit.policy.tiers.map((tier, place) => {
      const own = tier.name && tier.name !== tier.period ? tier.name : limit.tierLabels[place];
      const isCap = tier.algorithm === "concurrent";
      // A period has no one length, and `w` may be left out.
      const terms = isCap ? ';qu="concurrent-requests"' : tier.period ? "" : `;w=${seconds(tier.window)}`;
      return { name: quoted(limit.listed ? `${name}-${own}` : name), isCap, terms };
    });
  }

  /** Adds to what other limiters have written. */
  write<Res>(access: HeaderAccess<Res>, res: Res, decision: Decision): void {
    if (this.#draft) {
      const others = access.get(res, "ratelimit");
      const stacked = others !== undefined && others !== null;
      const policy = this.#policyText(decision);
      const state = this.#stateText(decision);
      access.set(
        res,
        "RateLimit-Policy",
        stacked ? join(access, access.get(res, "ratelimit-policy"), policy) : policy,
      );
      access.set(res, "RateLimit", stacked ? join(access, others, state) : state);
    }
    // These have room for one limiter: the one that refused, else the one with the least left.
    if (this.#legacy && !(decision.allowed && this.#hasTighter(access, res, decision))) {
      access.set(res, "X-RateLimit-Limit", String(decision.limit));
      access.set(res, "X-RateLimit-Remaining", String(decision.remaining));
      access.set(res, "X-RateLimit-Reset", String(epochSeconds(decision.resetMs, this.limit)));
    }
  }

  #hasTighter<Res>(access: HeaderAccess<Res>, res: Res, decision: Decision): boolean {
    const remaining = Number(access.get(res, "x-ratelimit-remaining") ?? Number.NaN);
    const refused = remaining >= 0 && access.get(res, "retry-after");
    return Boolean(refused) || remaining <= decision.remaining;
  }

  /** `max` is taken from the decision, since a rule may have set it. */
  #policyText(decision: Decision): string {
    const { tiers, limit } = decision;
    const last = this.#policy.max;
    const rates = this.limit.reportsRefills ? Refills.maxOf(decision) : undefined;
    if (!tiers && !rates && last[0] === limit) return this.#policy.text;
    const max = rates ?? tiers?.map((tier) => tier.limit) ?? [limit];
    if (max.some((each, place) => each !== last[place])) {
      const items = this.#tiers.map((tier, place) => `${tier.name};q=${max[place]}${tier.terms}`);
      this.#policy = { max, text: items.join(", ") };
    }
    return this.#policy.text;
  }

  #stateText(decision: Decision): string {
    const refills = this.limit.reportsRefills ? Refills.of(decision) : undefined;
    let text = "";
    for (let place = 0; place < this.#tiers.length; place++) {
      const { name, isCap } = this.#tiers[place] as { name: string; isCap: boolean };
      const tier: Tier = decision.tiers?.[place] ?? decision;
      // A tier that refused gives its wait, so that `t` is the wait that the refusal gives.
      const gainsIn = tier.retryAfterMs || (refills?.[place] ?? tier.resetMs);
      const isInVain = gainsIn === Number.POSITIVE_INFINITY;
      const until =
        isInVain && isCap ? 1 : seconds(isInVain ? waitInVain(decision, this.limit, place) : gainsIn);
      text += `${place > 0 ? ", " : ""}${name};r=${tier.remaining};t=${until}`;
    }
    return text;
  }
}

function join<Res>(access: HeaderAccess<Res>, others: unknown, ours: string): string {
  return (access.outermostLast ? [ours, others] : [others, ours]).filter(Boolean).join(", ");
}
