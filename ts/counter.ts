// One named limiter on one store. `createLimiter`, every middleware and the command line count through it.
import { decisions } from "./diagnostics.js";
import { closed, shown, tooLarge, warnOnce } from "./errors.js";
import { Holds, nextHoldId } from "./flow/holds.js";
import type { Patience } from "./flow/waiting.js";
import { andThen, type Maybe } from "./maybe.js";
import { native } from "./native.js";
import { countsRequests } from "./options/amounts.js";
import type { Limit, TierPolicy } from "./options/limit.js";
import type { Answer } from "./queue.js";
import { Receipt } from "./receipt.js";
import type { Handle } from "./store.js";
import type { Decision, DecisionMessage, TierMarks } from "./types.js";
import {
  Acquire,
  Block,
  type Check,
  Form,
  LONGEST_KEY,
  Lock,
  NO_MARKS,
  Nothing,
  type OnRefusal,
  ofTier,
  type Parts,
  Peek,
  type PerTier,
  type Request,
  Reset,
  Settle,
  type Target,
} from "./wire.js";

/** What one check asks of a limiter. */
export interface Ask {
  form: Form;
  key: string;
  cost: PerTier;
  max: readonly number[];
  parts?: Parts;
}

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

function marksOf({ unit, per, algorithm }: TierPolicy): TierMarks {
  const marks = {
    ...(unit && { unit }),
    ...(per && { per }),
    ...(algorithm === "concurrent" && { concurrent: true as const }),
  };
  return Object.keys(marks).length > 0 ? marks : NO_MARKS;
}

export class Counter implements Target {
  readonly index: number;
  readonly tierCount: number;
  readonly marks: readonly TierMarks[] | undefined;
  readonly tellsRefills: boolean;
  readonly name: string;
  /** Equal for counters that share a budget, if their store is the same. */
  readonly scope: string;
  readonly store: Handle;
  readonly #holds: Holds | undefined;

  constructor(
    readonly limit: Limit,
    name: Name,
    readonly shadow = false,
  ) {
    const { policy, ipv6Subnet, onStoreError, seesPastLocks, tellsRefills = false, leases = false } = limit;
    this.store = limit.store;
    this.index = this.store.queue.addLimiter(this, {
      name,
      policy,
      ipv6Subnet,
      onStoreError,
      seesPastLocks,
      tellsRefills,
      leases,
    });
    this.tierCount = policy.tiers.length;
    this.marks = limit.listed ? policy.tiers.map(marksOf) : undefined;
    this.tellsRefills = tellsRefills;
    this.name = displayName(name);
    this.scope = JSON.stringify([name.text, name.derived, limit.label]);
    this.#holds = limit.ttls.length > 0 ? new Holds(this.store, this.name, limit.ttls) : undefined;
  }

  /** For a name that the user gave. */
  static named(limit: Limit, text: string, shadow = false): Counter {
    warnOfTwoPolicies(text, limit.label);
    return new Counter(limit, { text, derived: false }, shadow);
  }

  /** Equal for keys that are counted as one client. */
  clientOf({ form, key }: Pick<Ask, "form" | "key">): string {
    return `${form} ${form === Form.address ? native.countedAddress(key, this.limit.ipv6Subnet) : key}`;
  }

  consume(ask: Ask, onRefusal: OnRefusal = Lock): Maybe<Decision> {
    const decided = this.check(ask, onRefusal);
    return decisions.hasSubscribers ? this.#published(decided, ask) : decided;
  }

  wait(ask: Ask, patience: Patience): Maybe<Decision> {
    const decided = this.store.waiting.wait(this, ask, patience);
    return decisions.hasSubscribers ? this.#published(decided, ask) : decided;
  }

  /** An acquire that is not published. */
  check(ask: Ask, onRefusal: OnRefusal): Maybe<Decision> {
    const check = this.#request(Acquire, ask, onRefusal, this.#holds ? nextHoldId() : 0);
    const decided = this.#send<Decision>(check);
    return this.#holds ? this.#tracked(decided, check) : decided;
  }

  peek(ask: Ask): Maybe<Decision> {
    return this.#send(this.#request(Peek, ask, Nothing, 0));
  }

  block(form: Form, key: string, span: number, max: readonly number[]): Maybe<boolean> {
    return this.#send({ command: Block, target: this, form, key, parts: undefined, hold: 0, span, max });
  }

  reset(form: Form, key: string, parts?: Parts): Maybe<boolean> {
    const number = ++this.store.queue.resets;
    return this.#makingRoom({ command: Reset, target: this, form, key, parts, hold: 0, number });
  }

  /** Gives back all that an admission took. It never fails. */
  undo(decision: Decision): void {
    Promise.all([Counter.refund(decision), Counter.release(decision)]).catch(() => {});
  }

  /** These three go to the counter that admitted the decision, whichever one is asked. */
  static refund(decision: Decision): Maybe<boolean> {
    return Counter.settle(decision, (limit) =>
      limit.policy.tiers.map((tier) => (tier.algorithm === "concurrent" ? 1 : 0)),
    );
  }

  /** `costs` gives each tier's true cost. If it throws, the decision can still be settled. */
  static settle(decision: Decision, costs: (limit: Limit, charged: PerTier) => PerTier): Maybe<boolean> {
    const receipt = Receipt.of(decision);
    if (receipt === undefined) return false;
    const { form, key, parts, max } = receipt;
    const target = receipt.target as Counter;
    const cost = costs(target.limit, receipt.cost);
    const differs = max.some((_, tier) => ofTier(cost, tier) !== ofTier(receipt.cost, tier));
    if (!Receipt.redeem(decision) || !differs || target.store.closed) return false;
    return target.#makingRoom({ command: Settle, target, form, key, parts, hold: 0, receipt, cost });
  }

  static release(decision: Decision): Maybe<boolean> {
    const receipt = Receipt.of(decision);
    if (receipt === undefined) return false;
    const target = receipt.target as Counter;
    return target.#holds?.release(receipt.hold, () => target.store.waiting.wake(target, receipt)) ?? false;
  }

  #request(
    command: Check["command"],
    { form, key, cost, max, parts }: Ask,
    onRefusal: OnRefusal,
    hold: number,
  ): Check {
    const { resets } = this.store.queue;
    return {
      command,
      target: this,
      form,
      key,
      parts,
      hold,
      cost,
      max,
      onRefusal,
      resets,
      ends: 0,
      local: false,
    };
  }

  /** Waiters try at once, since their checks leave after this request. */
  #makingRoom(request: Request): Maybe<boolean> {
    const done = this.#send<boolean>(request);
    this.store.waiting.wake(this, request);
    return done;
  }

  #send<Result extends Answer>(request: Request): Maybe<Result> {
    if (this.store.closed) return Promise.reject(closed());
    const length =
      request.parts?.reduce((sum, part) => sum + (part?.length ?? 0), request.key.length) ??
      request.key.length;
    if (length > LONGEST_KEY) return Promise.reject(tooLarge("The rate limit key", LONGEST_KEY));
    return this.store.queue.push(request) as Maybe<Result>;
  }

  #tracked(decided: Maybe<Decision>, check: Check): Maybe<Decision> {
    return andThen(decided, (decision) => {
      this.#holds?.track(check, decision);
      return decision;
    });
  }

  #published(decided: Maybe<Decision>, ask: Ask): Maybe<Decision> {
    const requests = this.limit.policy.tiers.findIndex(countsRequests);
    const cost = requests < 0 ? 1 : ofTier(ask.cost, requests);
    return andThen(decided, (decision) => {
      decisions.publish({
        limiter: this.name,
        decision,
        cost,
        shadow: this.shadow,
      } satisfies DecisionMessage);
      return decision;
    });
  }
}
