// One named limiter on one store. `createLimiter`, every middleware and the command line count through it.
import { decisions } from "./diagnostics.js";
import { RateLimitError, shown, tooLarge, warnOnce } from "./errors.js";
import type { Limit } from "./options/limit.js";
import type { Answer } from "./queue.js";
import { Receipt } from "./receipt.js";
import type { Handle } from "./store.js";
import type { Decision, DecisionMessage } from "./types.js";
import { Action, type Form, LONGEST_KEY, type Target } from "./wire.js";

export interface Name {
  text: string;
  /** Made up for a limiter that has no `name`. */
  derived: boolean;
}

/** Past this many names, new ones are not checked for a second policy. */
const MOST_NAMES = 10_000;
const policies = new Map<string, string>();

function warnOfTwoPolicies(name: string, policy: string): void {
  const first = policies.get(name) ?? policy;
  if (policies.size < MOST_NAMES) policies.set(name, first);
  if (first === policy) return;
  const message = `The name ${shown(name)} is used with two policies, ${first} and ${policy}, which count apart.`;
  warnOnce("WARN_RATE_LIMIT_TWO_POLICIES", `${message} Give them one policy, or two names.`, name);
}

export function displayName(name: Name): string {
  return name.derived ? `@${name.text}` : name.text;
}

export class Counter implements Target {
  readonly index: number;
  readonly tierCount: number;
  readonly listed: boolean;
  readonly name: string;
  /** Equal for counters that share a budget, if their store is the same. */
  readonly scope: string;
  readonly store: Handle;

  constructor(
    limit: Limit,
    name: Name,
    readonly shadow = false,
  ) {
    const { policy, ipv6Subnet, onStoreError, seesPastLocks } = limit;
    this.store = limit.store;
    this.index = this.store.queue.addLimiter(this, { name, policy, ipv6Subnet, onStoreError, seesPastLocks });
    this.tierCount = policy.tiers.length;
    this.listed = limit.listed;
    this.name = displayName(name);
    this.scope = JSON.stringify([name.text, name.derived, limit.label]);
  }

  /** For a name that the user gave. */
  static named(limit: Limit, text: string, shadow = false): Counter {
    warnOfTwoPolicies(text, limit.label);
    return new Counter(limit, { text, derived: false }, shadow);
  }

  consume(form: Form, key: string, cost: number, max: readonly number[]): Promise<Decision> {
    const decided = this.#send(Action.consume, form, key, cost, max) as Promise<Decision>;
    return decisions.hasSubscribers ? this.#published(decided, cost) : decided;
  }

  peek(form: Form, key: string, max: readonly number[]): Promise<Decision> {
    return this.#send(Action.peek, form, key, 1, max) as Promise<Decision>;
  }

  async block(form: Form, key: string, span: number, max: readonly number[]): Promise<boolean> {
    return ((await this.#send(Action.block, form, key, span, max)) as Decision).source === "store";
  }

  reset(form: Form, key: string): Promise<boolean> {
    this.store.queue.resets++;
    return this.#send(Action.reset, form, key, 0, Array(this.tierCount).fill(0)) as Promise<boolean>;
  }

  /** The charge goes back to the counter that took it, whichever one is asked. */
  static async refund(decision: Decision): Promise<boolean> {
    const charge = Receipt.redeem(decision);
    if (charge === undefined || charge.amount === 0) return false;
    const { form, key, amount, at, resets } = charge;
    const ends = (decision.tiers ?? [decision]).map((tier) => at + tier.resetMs);
    const action = decision.source === "outage" ? Action.localRefund : Action.refund;
    const counter = charge.target as Counter;
    return (
      !counter.store.closed && ((await counter.#send(action, form, key, amount, ends, resets)) as boolean)
    );
  }

  #send(
    action: Action,
    form: Form,
    key: string,
    amount: number,
    perTier: readonly number[],
    resets = this.store.queue.resets,
  ): Promise<Answer> {
    if (this.store.closed)
      return Promise.reject(new RateLimitError("ERR_RATE_LIMIT_CLOSED", "The store is closed."));
    if (key.length > LONGEST_KEY) return Promise.reject(tooLarge("The rate limit key", LONGEST_KEY));
    return this.store.queue.push({
      target: this,
      action,
      form,
      key,
      amount,
      perTier,
      resets,
      at: Number.NaN,
    });
  }

  async #published(decided: Promise<Decision>, cost: number): Promise<Decision> {
    const decision = await decided;
    decisions.publish({ limiter: this.name, decision, cost, shadow: this.shadow } satisfies DecisionMessage);
    return decision;
  }
}
