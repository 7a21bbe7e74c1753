// Ties an allowed decision to what it took, out of sight, so that the decision stays a plain object.

import type { Decision } from "../types.js";
import type { Request as Check } from "./request.js";

/** A constructor that returns its argument makes a subclass put its private fields on that object. */
export class Adopt {
  constructor(target: object) {
    // biome-ignore lint/correctness/noConstructorReturn: that is the purpose of this class.
    return target;
  }
}

/** A private field costs a fraction of a WeakMap entry, and a copy of the decision does not carry it. */
export class Receipt extends Adopt {
  readonly #charge: Check;
  #isSettled = false;

  constructor(decision: Decision, charge: Check) {
    super(decision);
    this.#charge = charge;
  }

  static of(decision: object): Check | undefined {
    return #charge in decision ? decision.#charge : undefined;
  }

  /** The charge, if it is a reservation that is still open. From now on the receipt is that of a plain charge. */
  static closeReservation(decision: object): Check | undefined {
    if (!(#charge in decision) || decision.#isSettled) return undefined;
    const reserved = decision.#charge;
    if (!reserved.quota?.reserves) return undefined;
    reserved.quota = { ...reserved.quota, reserves: false };
    return { ...reserved, quota: { ...reserved.quota, reserves: true } };
  }

  /** The charge, the first time only. */
  static redeem(decision: object): Check | undefined {
    if (!(#charge in decision) || decision.#isSettled) return undefined;
    decision.#isSettled = true;
    return decision.#charge;
  }
}

/** For each tier of a decision, the milliseconds until it gains budget. The `RateLimit` header gives them. */
export class Refills extends Adopt {
  readonly #spans: readonly number[];
  readonly #max: readonly number[] | undefined;

  constructor(decision: Decision, spans: readonly number[], max: readonly number[] | undefined) {
    super(decision);
    this.#spans = spans;
    this.#max = max;
  }

  /** How much each tier gains in a window, where some tier's `limit` does not say that. */
  static maxOf(decision: object): readonly number[] | undefined {
    return #max in decision ? decision.#max : undefined;
  }

  static of(decision: object): readonly number[] | undefined {
    return #spans in decision ? decision.#spans : undefined;
  }
}

/** The refusals of waiters for whom the line had no place. */
export const turnedAway = new WeakSet<Decision>();
