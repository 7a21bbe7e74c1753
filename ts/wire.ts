// Requests and answers as numbers in arrays that both sides share. src/binding/wire.rs gives the layout.
import type { CommandCode, KeyForm } from "../native/binding.js";
import { native } from "./native.js";
import { Receipt, Refills } from "./receipt.js";
import type { Decision, Tier } from "./types.js";

export const { Acquire, Peek, Settle, Block, Reset } = native.CommandCode;
export const Form = {
  text: native.KeyForm.Text,
  address: native.KeyForm.Address,
  stored: native.KeyForm.Stored,
};
export type Form = KeyForm;

/** In UTF-16 units. Node's whole header block is a quarter of this. */
export const LONGEST_KEY = 65_536;
/** A batch this full leaves at once, so that Redis works on it while JS writes the next. */
export const BATCH = 64;

const { MORE_ANSWERS, HAS_EVENTS, MAX_TIERS } = native;
const SOURCES = native.sourceNames() as Decision["source"][];
const LONGEST_REQUEST = 7 + 3 * MAX_TIERS;
/** Takes several full batches of answers with eight tiers each. */
const ANSWER_NUMBERS = 8192;

/** What the wire needs to know of a limiter. */
export interface Target {
  readonly index: number;
  readonly tierCount: number;
  readonly listed: boolean;
  readonly tellsRefills: boolean;
}

/** One number for all tiers, or one for each. */
export type PerTier = number | readonly number[];
const ofTier = (value: PerTier, tier: number): number =>
  typeof value === "number" ? value : (value[tier] as number);

const endsOf = (tiers: Tier[], at: number): number[] => tiers.map((tier) => at + tier.resetMs);

interface About {
  readonly target: Target;
  readonly form: Form;
  readonly key: string;
}

/** Once it is admitted, an acquire is its own receipt. */
export interface Check extends About {
  readonly command: CommandCode.Acquire | CommandCode.Peek;
  readonly cost: PerTier;
  readonly max: readonly number[];
  /** Whether a refusal may start a lockout. */
  readonly locks: boolean;
  /** How many resets the store had been asked for before it. */
  readonly resets: number;
  /** When the charge would leave each tier by itself, on the store's clock. */
  ends: PerTier;
  /** It was counted in this process, during an outage. */
  local: boolean;
}

export type Request =
  | Check
  | (About & { command: CommandCode.Settle; receipt: Check; cost: PerTier })
  | (About & { command: CommandCode.Block; span: number; max: readonly number[] })
  | (About & { command: CommandCode.Reset; number: number });

/** It holds nothing between two exchanges, so all the stores of a thread share one. */
class Wire {
  readonly requests = new Float64Array(2 + BATCH * LONGEST_REQUEST);
  readonly text = new Uint16Array(LONGEST_KEY);
  readonly answers = new Float64Array(ANSWER_NUMBERS);
  #numbers = 2;
  #units = 0;
  /** The next number of `answers` to read, and the last. */
  #position = 0;
  #last = 0;

  write(ticket: number, request: Request): void {
    const { requests, text } = this;
    const { key, target } = request;
    let at = this.#numbers;
    requests[at++] = ticket;
    requests[at++] = target.index;
    requests[at++] = request.command;
    requests[at++] = request.form;
    requests[at++] = key.length;
    if (request.command === Reset) {
      requests[at++] = request.number;
    } else if (request.command === Settle) {
      requests[at++] = Number(request.receipt.local);
      requests[at++] = request.receipt.resets;
      for (let tier = 0; tier < target.tierCount; tier++) {
        requests[at++] = ofTier(request.receipt.cost, tier);
        requests[at++] = ofTier(request.receipt.ends, tier);
        requests[at++] = ofTier(request.cost, tier);
      }
    } else {
      if (request.command === Acquire) requests[at++] = request.locks ? 1 : 0;
      if (request.command === Block) requests[at++] = request.span;
      for (let tier = 0; tier < target.tierCount; tier++) {
        requests[at++] = request.command === Block ? 1 : ofTier(request.cost, tier);
        requests[at++] = request.max[tier] as number;
      }
    }
    const start = this.#units;
    for (let unit = 0; unit < key.length; unit++) text[start + unit] = key.charCodeAt(unit);
    this.#numbers = at;
    this.#units = start + key.length;
  }

  /** Hands over what was written, and takes answers. `time` is -1 unless a test's clock gives it. */
  swap(exchange: () => void, time: number): void {
    this.requests[0] = this.#numbers - 1;
    this.requests[1] = time;
    this.#numbers = 2;
    this.#position = 1;
    this.#units = this.answers[0] = 0;
    exchange();
    this.#last = (this.answers[0] as number) & (MORE_ANSWERS - 1);
  }

  get hasAnswer(): boolean {
    return this.#position <= this.#last;
  }

  /** Whether more answers were ready than the last swap could take. */
  get overflowed(): boolean {
    return ((this.answers[0] as number) & MORE_ANSWERS) !== 0;
  }

  get hasEvents(): boolean {
    return ((this.answers[0] as number) & HAS_EVENTS) !== 0;
  }

  /** As a small integer where it is one, which V8 stores without allocating. */
  next(): number {
    const number = this.answers[this.#position++] as number;
    return (number | 0) === number ? number | 0 : number;
  }

  /** Reads the answer that follows a ticket. */
  read(request: Request): Decision | boolean {
    const status = this.next();
    if (request.command !== Acquire && request.command !== Peek) return status === 1;
    const at = this.answers[this.#position++] as number;
    const decision: Decision = {
      allowed: (status & 1) === 1,
      limit: this.next(),
      remaining: this.next(),
      resetMs: this.next(),
      retryAfterMs: this.next(),
      source: SOURCES[status >> 1] as Decision["source"],
    };
    if (request.target.listed) decision.tiers = this.#tiers(request.target.tierCount);
    if (request.target.tellsRefills) new Refills(decision, this.#take(request.target.tierCount));
    if (decision.allowed && request.command === Acquire) {
      request.ends = decision.tiers ? endsOf(decision.tiers, at) : at + decision.resetMs;
      request.local = decision.source === "outage";
      new Receipt(decision, request);
    }
    return decision;
  }

  #take(count: number): number[] {
    const numbers: number[] = [];
    while (numbers.length < count) numbers.push(this.next());
    return numbers;
  }

  #tiers(count: number): Tier[] {
    // A lone tier's figures are the decision's own.
    if (count === 1) this.#position -= 4;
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

export const wire = new Wire();
