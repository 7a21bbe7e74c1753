// One named limiter on one store. `createLimiter`, every middleware and the command line count through it.
import { decisions } from "./diagnostics.js";
import { closed, shown, tooLarge, warnOnce } from "./errors.js";
import type { Limit } from "./options/limit.js";
import type { Answer } from "./queue.js";
import { Receipt } from "./receipt.js";
import type { Handle } from "./store.js";
import type { Decision, DecisionMessage } from "./types.js";
import {
  Acquire,
  Block,
  type Check,
  type Form,
  LONGEST_KEY,
  Peek,
  type Request,
  Reset,
  Settle,
  type Target,
} from "./wire.js";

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
  readonly tellsRefills: boolean;
  readonly name: string;
  /** Equal for counters that share a budget, if their store is the same. */
  readonly scope: string;
  readonly store: Handle;

  constructor(
    limit: Limit,
    name: Name,
    readonly shadow = false,
  ) {
    const { policy, ipv6Subnet, onStoreError, seesPastLocks, tellsRefills = false } = limit;
    this.tellsRefills = tellsRefills;
    this.store = limit.store;
    this.index = this.store.queue.addLimiter(this, {
      name,
      policy,
      ipv6Subnet,
      onStoreError,
      seesPastLocks,
      tellsRefills,
    });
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

  consume(form: Form, key: string, cost: number, max: readonly number[], locks = true): Promise<Decision> {
    const decided = this.#check(Acquire, form, key, cost, max, locks);
    return decisions.hasSubscribers ? this.#published(decided, cost) : decided;
  }

  /** Starts the lockout that an earlier refusal held back, if that check would still be refused. */
  async lockIfSpent(form: Form, key: string, cost: number, max: readonly number[]): Promise<void> {
    await Counter.refund(await this.#check(Acquire, form, key, cost, max, true));
  }

  peek(form: Form, key: string, max: readonly number[]): Promise<Decision> {
    return this.#check(Peek, form, key, 1, max, false);
  }

  block(form: Form, key: string, span: number, max: readonly number[]): Promise<boolean> {
    return this.#send({ command: Block, target: this, form, key, span, max });
  }

  reset(form: Form, key: string): Promise<boolean> {
    return this.#send({ command: Reset, target: this, form, key, number: ++this.store.queue.resets });
  }

  /** The charge goes back to the counter that took it, whichever one is asked. */
  static async refund(decision: Decision): Promise<boolean> {
    const receipt = Receipt.redeem(decision);
    if (receipt === undefined || receipt.cost === 0) return false;
    const { form, key } = receipt;
    const target = receipt.target as Counter;
    return (
      !target.store.closed && target.#send<boolean>({ command: Settle, target, form, key, receipt, cost: 0 })
    );
  }

  #check(
    command: Check["command"],
    form: Form,
    key: string,
    cost: number,
    max: readonly number[],
    locks: boolean,
  ): Promise<Decision> {
    const { resets } = this.store.queue;
    return this.#send({ command, target: this, form, key, cost, max, locks, resets, ends: 0, local: false });
  }

  #send<Result extends Answer>(request: Request): Promise<Result> {
    if (this.store.closed) return Promise.reject(closed());
    if (request.key.length > LONGEST_KEY) return Promise.reject(tooLarge("The rate limit key", LONGEST_KEY));
    return this.store.queue.push(request) as Promise<Result>;
  }

  async #published(decided: Promise<Decision>, cost: number): Promise<Decision> {
    const decision = await decided;
    decisions.publish({ limiter: this.name, decision, cost, shadow: this.shadow } satisfies DecisionMessage);
    return decision;
  }
}
