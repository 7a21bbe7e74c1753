// Operations and answers as numbers in arrays that both sides share. src/binding/wire.rs gives the layout.
import type { Decision, Tier } from "./types.js";

export const Action = { consume: 0, peek: 1, block: 2, refund: 3, reset: 4, localRefund: 5 } as const;
export type Action = (typeof Action)[keyof typeof Action];

/** How a key is read. `stored` is the client part of a key that a scan found. */
export const Form = { text: 0, address: 1, stored: 2 } as const;
export type Form = (typeof Form)[keyof typeof Form];

/** In UTF-16 units. Node's whole header block is a quarter of this. */
export const LONGEST_KEY = 65_536;

/** Flags beside the count of answers. */
export const MORE_ANSWERS = 1 << 20;
export const HAS_EVENTS = 1 << 21;

const SOURCES = ["store", "cache", "outage", "overload"] as const;
const LONGEST_OPERATION = 7 + 8;
/** Takes a full batch of answers with eight tiers each. */
const ANSWER_NUMBERS = 8192;

/** What the wire needs to know of a limiter. */
export interface Target {
  readonly index: number;
  readonly tierCount: number;
  readonly listed: boolean;
}

export interface Operation {
  readonly target: Target;
  readonly action: Action;
  readonly form: Form;
  readonly key: string;
  /** The cost, or the span of a block. */
  readonly amount: number;
  /** Each tier's `max`. For a refund: when the charge would have left that tier. */
  readonly perTier: readonly number[];
  /** How many resets the store had been asked for. */
  readonly resets: number;
  /** The store's time when it decided. */
  at: number;
}

export class Wire {
  readonly operations: Float64Array;
  readonly text = new Uint16Array(LONGEST_KEY);
  readonly answers = new Float64Array(ANSWER_NUMBERS);
  /** Operations written. */
  count = 0;
  /** The next number of `answers` to read. */
  position = 0;
  #numbers = 1;
  #units = 0;

  constructor(readonly capacity: number) {
    this.operations = new Float64Array(1 + capacity * LONGEST_OPERATION);
  }

  fits(key: string): boolean {
    return this.#units + key.length <= LONGEST_KEY;
  }

  write(ticket: number, operation: Operation): void {
    const { operations, text } = this;
    const { key, perTier } = operation;
    let at = this.#numbers;
    operations[at++] = ticket;
    operations[at++] = operation.target.index;
    operations[at++] = operation.action;
    operations[at++] = operation.form;
    operations[at++] = key.length;
    operations[at++] = operation.amount;
    operations[at++] = operation.resets;
    for (let tier = 0; tier < perTier.length; tier++) operations[at++] = perTier[tier] as number;
    const start = this.#units;
    for (let unit = 0; unit < key.length; unit++) text[start + unit] = key.charCodeAt(unit);
    this.#numbers = at;
    this.#units = start + key.length;
    this.count++;
  }

  /** Hands over what was written, and returns how many numbers came back, with the flags. */
  swap(exchange: () => void): number {
    this.operations[0] = this.#numbers - 1;
    this.#numbers = this.position = 1;
    this.#units = this.count = 0;
    exchange();
    return (this.answers[0] as number) | 0;
  }

  /** As a small integer where it is one, which V8 stores without allocating. */
  next(): number {
    const number = this.answers[this.position++] as number;
    return (number | 0) === number ? number | 0 : number;
  }

  /** Reads the answer that follows a ticket. */
  read(operation: Operation): Decision | boolean {
    const status = this.next();
    if (operation.action > Action.block) return (status & 1) === 1;
    operation.at = this.next();
    const decision: Decision = {
      allowed: (status & 1) === 1,
      limit: this.next(),
      remaining: this.next(),
      resetMs: this.next(),
      retryAfterMs: this.next(),
      source: SOURCES[status >> 1] as Decision["source"],
    };
    if (operation.target.listed) decision.tiers = this.#tiers(operation.target.tierCount);
    return decision;
  }

  #tiers(count: number): Tier[] {
    // A lone tier's figures are the decision's own.
    if (count === 1) this.position -= 4;
    const tiers: Tier[] = [];
    while (tiers.length < count) {
      tiers.push({
        limit: this.next(),
        remaining: this.next(),
        resetMs: this.next(),
        retryAfterMs: this.next(),
      });
    }
    return tiers;
  }
}
