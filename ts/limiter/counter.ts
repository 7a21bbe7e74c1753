// One named limiter on one store. `createLimiter`, every middleware and the command line count through it.

import { native } from "../binary/native.js";
import { closed, shown, tooLarge, warnOnce } from "../common/errors.js";
import { guarded } from "../common/hooks.js";
import { after, andThen, type Maybe } from "../common/maybe.js";
import { displayName, type Name } from "../common/name.js";
import { onAbort } from "../common/signals.js";
import { countsRequests, keyText } from "../options/amounts.js";
import { decisions } from "../queue/diagnostics.js";
import { type Handle, reportUnconfirmedAtExit } from "../store/store.js";
import type { Decision, DecisionMessage, Priority, RefusedBy, TierMarks, TierUsage } from "../types.js";
import type { TierPolicy } from "../wire/policy.js";
import { Receipt } from "../wire/receipt.js";
import {
  type Form,
  type From,
  Locking,
  type Measure,
  type Moment,
  Op,
  ofTier,
  type Parts,
  type PerTier,
  PRIORITIES,
  type Quota,
  type ReachedThreshold,
  type Request,
  type Target,
} from "../wire/request.js";
import { type Answer, LONGEST_KEY, NO_MARKS } from "../wire/wire.js";
import type { Limit } from "./options.js";
import { instantOf, usageOf } from "./quotas.js";

const { Acquire } = Op;
const { Never, AtOnce } = Locking;

/** What one check asks of a limiter. */
export interface Ask {
  form: Form;
  key: string;
  cost: PerTier;
  max: readonly number[];
  parts?: Parts;
  from?: From | undefined;
  /** Set if the limiter has periods. */
  quota?: Quota | undefined;
}

export interface Patience {
  priority: Priority;
  timeout: number | undefined;
  signal: AbortSignal | undefined;
}

/** Each ban is a cause of its own. */
const MOST_CAUSES = 1000;

let waiters = 0;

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

function marksOf({ name, unit, per, algorithm }: TierPolicy): TierMarks {
  const marks = {
    ...(name && { name }),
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
  readonly reportsRefills: boolean;
  readonly name: string;
  /** Equal for counters that share a budget, if their store is the same. */
  readonly scope: string;
  readonly store: Handle;
  readonly hasHolds: boolean;
  readonly handle: number;
  readonly reportsMax: boolean;
  /** By their codes. Refusals share them, so they are frozen. */
  readonly #causes = new Map<number, RefusedBy>();
  #hasVaried = false;

  constructor(
    readonly limit: Limit,
    name: Name,
    readonly shadow = false,
  ) {
    const { policy, ipv6Subnet, onStoreError, reportsRefills = false, leases = false } = limit;
    this.store = limit.store;
    this.index = this.store.queue.addLimiter(this, {
      name,
      policy,
      ipv6Subnet,
      onStoreError,
      reportsRefills,
      leases,
      handle: this.store.id,
      shadow,
      limits: limit.constants,
      // A store in memory has no round trip to save.
      overshoot: this.store.backend.redis ? (limit.overshoot ?? 0) : 0,
    });
    this.handle = this.store.id;
    this.tierCount = policy.tiers.length;
    this.marks = limit.listed ? policy.tiers.map(marksOf) : undefined;
    this.reportsRefills = reportsRefills;
    this.reportsMax = reportsRefills && policy.tiers.some((tier) => tier.burst !== undefined);
    this.name = displayName(name);
    this.scope = JSON.stringify([name.text, name.derived, limit.label]);
    this.hasHolds = limit.ttls.length > 0;
    if (limit.quotas) reportUnconfirmedAtExit();
  }

  /** For a name that the user gave. */
  static named(limit: Limit, text: string, shadow = false): Counter {
    // Named tiers are meant to be reached by other policies.
    if (limit.policy.tiers.some((tier) => !tier.name)) warnOfTwoPolicies(text, limit.label);
    return new Counter(limit, { text, derived: false }, shadow);
  }

  refusedBy(code: number): RefusedBy {
    const known = this.#causes.get(code);
    if (known !== undefined) return known;
    const json = this.store.queue.setUp((channel) => channel.refusedBy(this.index, code));
    const cause: RefusedBy = Object.freeze(JSON.parse(String(json)));
    if (this.#causes.size >= MOST_CAUSES) this.#causes.clear();
    this.#causes.set(code, cause);
    return cause;
  }

  /** A check gives a `max` of its own, so `explain` cannot go by the limiter's. */
  varyMax(): void {
    if (!this.#hasVaried) this.store.queue.setUp((channel) => channel.varyMax(this.index));
    this.#hasVaried = true;
  }

  /** Called as an admission with a hold is read, before anyone has it. */
  onHold(decision: Decision, check: Request): void {
    this.store.holds.add(decision, check, this.name, this.#abandon.bind(this, check));
  }

  onThreshold(request: Request, reached: ReachedThreshold): void {
    this.limit.quotas?.report(this.limit.policy, request, reached);
  }

  label({ from }: Request, take: (label: string) => void): void {
    const read = (label: unknown): void => take(keyText(label) ?? "");
    const label = from?.label;
    if (label) void guarded("label", undefined, () => after(label(), read));
  }

  consume(ask: Ask, locking: number = AtOnce): Maybe<Decision> {
    if (this.store.state !== "open") return Promise.reject(closed());
    const decided = this.#send<Decision>(this.#request(Acquire, ask, locking));
    return decisions.hasSubscribers ? this.#published(decided, ask) : decided;
  }

  /** The engine answers `false` if the wait was ended early, by an abort or by `close`. */
  wait(ask: Ask, { timeout, signal, priority }: Patience, locking: number = Never): Maybe<Decision> {
    if (signal?.aborted) return Promise.reject(signal.reason);
    if (this.store.state !== "open") return Promise.reject(closed());
    // A timer may fire a millisecond early, and a wait must not end before its time.
    const request = {
      ...this.#request(Op.Wait, ask, locking),
      number: PRIORITIES.indexOf(priority) * native.PRIORITY_STEP + ++waiters,
      span: timeout && timeout + 1,
    };
    const stopListening = signal && onAbort(signal, () => this.#notify({ ...request, op: Op.Leave }));
    const answered = Promise.resolve(this.#send<Decision | boolean>(request));
    const stopTimer = request.span ? this.store.queue.timer.followFakes(request.span) : undefined;
    const stop = (): void => {
      stopListening?.();
      stopTimer?.();
    };
    answered.then(stop, stop).catch(() => {});
    const decided = answered.then((answer) => {
      if (typeof answer === "boolean") throw signal?.aborted ? signal.reason : closed();
      if (!signal?.aborted) return answer;
      Counter.#undo(answer);
      throw signal.reason;
    });
    return decisions.hasSubscribers ? this.#published(decided, ask) : decided;
  }

  peek(ask: Ask): Maybe<Decision> {
    return this.#send(this.#request(Op.Peek, ask, Never));
  }

  /** False if the store gave no answer. `at` is in epoch milliseconds. */
  measure(ask: Ask, at?: number): Maybe<Measure[] | false> {
    return this.#send({ ...this.#request(Op.Usage, ask, Never), span: at });
  }

  async usage(ask: Ask, at: Moment | undefined): Promise<TierUsage[]> {
    return usageOf(this.limit, await this.measure(ask, at && instantOf(at, ask.quota)));
  }

  /** Records work that had no check. A tier's cost is `NO_COST` if the caller named none for it. */
  charge(ask: Ask): Maybe<boolean> {
    return this.#send(this.#request(Op.Charge, ask, Never));
  }

  /** Each cost is a count that its tier is raised to. With `at`, it rejects unless that period is still kept. */
  async restore(ask: Ask, at: Moment | undefined): Promise<boolean> {
    const request = this.#request(Op.Restore, ask, Never);
    if (at === undefined) return this.#send(request);
    const time = instantOf(at, ask.quota);
    const measures = await this.measure(ask, time);
    if (measures === false) return false;
    usageOf(
      this.limit,
      measures.map((measure, place) => (ofTier(ask.cost, place) > 0 ? measure : { ...measure, used: 0 })),
    );
    // As in a receipt, it is the end of the charge that names its period.
    return this.#send({ ...request, ends: time + 1 });
  }

  block(ask: Ask, span: number): Maybe<boolean> {
    return this.#send({ ...this.#request(Op.Block, ask, Never), span });
  }

  /** With `tier`, a place in the list, it clears that one alone. */
  reset(whom: Omit<Ask, "cost" | "max">, tier = -1): Maybe<boolean> {
    const ask = {
      ...whom,
      quota: whom.quota ?? this.limit.quotas?.blank,
      cost: 0,
      max: this.limit.policy.tiers.map(() => 0),
    };
    return this.#send({ ...this.#request(Op.Reset, ask, Never), number: tier + 1 });
  }

  /** These five go to the counter that admitted the decision, whichever one is asked. */
  static refund(decision: Decision): Maybe<boolean> {
    return Counter.settle(decision, (limit) =>
      limit.policy.tiers.map((tier) => (tier.algorithm === "concurrent" ? 1 : 0)),
    );
  }

  /** `costs` gives each tier's true cost. If it throws, the decision can still be settled. */
  static settle(decision: Decision, costs: (limit: Limit, charged: PerTier) => PerTier): Maybe<boolean> {
    const receipt = Receipt.of(decision);
    if (receipt === undefined) return false;
    const target = receipt.target as Counter;
    const cost = costs(target.limit, receipt.cost);
    if (!Receipt.redeem(decision) || target.store.state === "closed") return false;
    return target.#send({ ...receipt, op: Op.Settle, locking: Never, cost, units: receipt.cost });
  }

  /** A reservation that has not been settled becomes the cost. The decision can still be settled afterwards. */
  static closeReservation(decision: Decision): Maybe<boolean> {
    const receipt = Receipt.closeReservation(decision);
    const target = receipt?.target as Counter;
    if (receipt === undefined || target.store.state === "closed") return false;
    return target.#send({ ...receipt, op: Op.Settle, locking: Never, units: receipt.cost });
  }

  static release(decision: Decision): Maybe<boolean> {
    const receipt = Receipt.of(decision);
    const target = receipt?.target as Counter;
    if (receipt === undefined || !target.store.holds.delete(receipt) || target.store.state === "closed")
      return false;
    return target.#send({ ...receipt, op: Op.Release, locking: Never });
  }

  /** A provisional charge is final, or its refund is on its way. Only a failure may start a lock. */
  static confirm(decision: Decision, isFailure: boolean): void {
    const receipt = Receipt.of(decision);
    const isProvisional = receipt?.locking === Locking.OnFailure || receipt?.locking === Locking.Provisional;
    if (!isProvisional || decision.source === "rule") return;
    const locking = isFailure ? receipt.locking : Never;
    (receipt.target as Counter).#notify({ ...receipt, op: Op.Confirm, locking });
  }

  /** Gives back an admission that came too late for its caller. */
  static #undo(decision: Decision): void {
    Promise.all([Counter.refund(decision), Counter.release(decision)]).catch(() => {});
    Counter.confirm(decision, false);
  }

  #request(op: number, { form, key, from, cost, max, parts, quota }: Ask, locking: number): Request {
    return {
      op,
      target: this,
      form,
      key,
      from,
      parts,
      cost,
      max,
      quota,
      locking,
      number: 0,
      ends: 0,
      source: 0,
    };
  }

  #send<Result extends Answer>(request: Request): Maybe<Result> {
    if (this.store.state === "closed") return Promise.reject(closed());
    const length =
      request.parts?.reduce((sum, part) => sum + (part?.length ?? 0), request.key.length) ??
      request.key.length;
    if (length > LONGEST_KEY) return Promise.reject(tooLarge("The rate limit key", LONGEST_KEY));
    return this.store.queue.push(request) as Maybe<Result>;
  }

  #abandon(check: Request): void {
    this.#notify({ ...check, op: Op.Abandon });
  }

  #notify(request: Request): void {
    this.store.queue.notify(request);
  }

  #published(decided: Maybe<Decision>, ask: Ask): Maybe<Decision> {
    const { tiers } = this.limit.policy;
    const requests = tiers.findIndex(countsRequests);
    const units = Object.fromEntries(
      tiers.flatMap(({ unit }, place) => (unit ? [[unit, ofTier(ask.cost, place)]] : [])),
    );
    const cost = requests < 0 ? 1 : ofTier(ask.cost, requests);
    return andThen(decided, (decision) => {
      decisions.publish({
        limiter: this.name,
        decision,
        cost,
        ...(tiers.some((tier) => tier.unit) && { units }),
        shadow: this.shadow,
      } satisfies DecisionMessage);
      return decision;
    });
  }
}
