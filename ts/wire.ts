// Requests and answers as numbers in arrays that both sides share. src/binding/wire.rs gives the layout.
import type { CommandCode, KeyForm, OnRefusalCode } from "../native/binding.js";
import { native } from "./native.js";
import { Receipt, Refills } from "./receipt.js";
import type { Decision, Tier, TierMarks } from "./types.js";

// Exported apart, since a constant that is declared with `export` is looked up on each use.
const { Acquire, Peek, Settle, Block, Reset, Renew, Release } = native.CommandCode;
const { Lock, Nothing, SleepAgain } = native.OnRefusalCode;

export { Acquire, Block, Lock, Nothing, Peek, Release, Renew, Reset, Settle, SleepAgain };
/** src/command.rs says what each means. */
export type OnRefusal = OnRefusalCode;
export const Form = {
  text: native.KeyForm.Text,
  address: native.KeyForm.Address,
  stored: native.KeyForm.Stored,
};
export type Form = KeyForm;

/** In UTF-16 units. Node's whole header block is a quarter of this. */
export const LONGEST_KEY = 65_536;

const { MORE_ANSWERS, MAX_TIERS } = native;
const SOURCES = native.sourceNames() as Decision["source"][];
const LONGEST_REQUEST = 10 + 5 * MAX_TIERS;
/** Takes several full batches of answers with eight tiers each. */
const ANSWER_NUMBERS = 8192;

export const NO_MARKS: TierMarks = {};

/** What the wire needs to know of a limiter. */
export interface Target {
  readonly index: number;
  readonly tierCount: number;
  /** Set if its decisions list their tiers: what tells each from the others. */
  readonly marks: readonly TierMarks[] | undefined;
  readonly tellsRefills: boolean;
}

/** One number for all tiers, or one for each. */
export type PerTier = number | readonly number[];
export const ofTier = (value: PerTier, tier: number): number =>
  typeof value === "number" ? value : (value[tier] as number);

const endsOf = (tiers: Tier[], at: number): number[] => tiers.map((tier) => at + tier.resetMs);

/** For each tier with `per`, the part of the key that it counts. */
export type Parts = readonly (string | undefined)[] | undefined;

interface About {
  readonly target: Target;
  readonly form: Form;
  readonly key: string;
  readonly parts: Parts;
  /** 0 unless the limiter has `concurrent`. */
  readonly hold: number;
}

/** Once it is admitted, an acquire is its own receipt. */
export interface Check extends About {
  readonly command: CommandCode.Acquire | CommandCode.Peek;
  readonly cost: PerTier;
  readonly max: readonly number[];
  readonly onRefusal: OnRefusal;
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
  | (About & { command: CommandCode.Reset; number: number })
  | (About & { command: CommandCode.Renew | CommandCode.Release });

/** Of a command that is no check. */
function fieldsOf(request: Request): number[] {
  if (request.command === Reset) return [request.number];
  if (request.command === Block) return [request.span, ...request.max.flatMap((max) => [1, max])];
  if (request.command !== Settle) return [];
  const { cost: units, ends, max, local, resets } = request.receipt;
  const tiers = max.flatMap((max, tier) => [
    ofTier(units, tier),
    ofTier(ends, tier),
    ofTier(request.cost, tier),
    max,
  ]);
  return [Number(local), resets, ...tiers];
}

/** It holds nothing between two calls, so all the stores of a thread share one. */
class Wire {
  readonly requests = new Float64Array(LONGEST_REQUEST);
  readonly text = new Uint16Array(LONGEST_KEY);
  readonly answers = new Float64Array(ANSWER_NUMBERS);
  /** The next number of `answers` to read, and the last. */
  #position = 0;
  #last = 0;
  /** What Rust said beside its last answers. */
  flags = 0;

  /** It is kept short, so that V8 inlines it. */
  write(ticket: number, request: Request): void {
    const { requests } = this;
    const { key, parts } = request;
    requests[1] = ticket;
    requests[2] = request.target.index;
    requests[3] = request.command;
    requests[4] = request.hold;
    requests[5] = request.form;
    requests[6] = key.length;
    const isCheck = request.command === Acquire || request.command === Peek;
    const end = isCheck ? this.#writeCheck(request, 7) : this.#writeNumbers(fieldsOf(request), 7);
    requests[end] = parts === undefined ? 0 : 1;
    this.#writeText(key, 0);
    if (parts !== undefined) this.#writeParts(parts, end + 1, key.length);
  }

  /** Like the other writers, it returns where it ended. */
  #writeCheck({ command, onRefusal, cost, max }: Check, start: number): number {
    const { requests } = this;
    let at = start;
    if (command === Acquire) requests[at++] = onRefusal;
    for (let tier = 0; tier < max.length; tier++) {
      requests[at++] = ofTier(cost, tier);
      requests[at++] = max[tier] as number;
    }
    return at;
  }

  #writeNumbers(numbers: number[], start: number): number {
    this.requests.set(numbers, start);
    return start + numbers.length;
  }

  #writeParts(parts: NonNullable<Parts>, start: number, firstUnit: number): void {
    this.#writeNumbers(
      parts.map((part) => part?.length ?? -1),
      start,
    );
    this.#writeText(parts.join(""), firstUnit);
  }

  /** Asks for an exchange with the store, in place of a request. */
  writeExchange(): void {
    this.requests[1] = -1;
  }

  /** Hands over what was written, and takes answers. `time` is -1 unless a test's clock gives it. */
  swap(cross: () => void, time: number): void {
    this.requests[0] = time;
    this.#position = 1;
    // A closed channel writes nothing.
    this.#last = this.answers[0] = 0;
    cross();
    this.flags = (this.answers[0] as number) | 0;
    this.#last = this.flags & (MORE_ANSWERS - 1);
  }

  /** If the next answer is this ticket's, it moves past the ticket. */
  takeTicket(ticket: number): boolean {
    if (!this.hasAnswer || this.answers[this.#position] !== ticket) return false;
    this.#position++;
    return true;
  }

  #writeText(text: string, start: number): void {
    const units = this.text;
    for (let unit = 0; unit < text.length; unit++) units[start + unit] = text.charCodeAt(unit);
  }

  get hasAnswer(): boolean {
    return this.#position <= this.#last;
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
    if (request.target.marks) decision.tiers = this.#tiers(request.target.marks);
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

  #tiers(marks: readonly TierMarks[]): Tier[] {
    // A lone tier's figures are the decision's own.
    if (marks.length === 1) this.#position -= 4;
    const tiers: Tier[] = [];
    for (const own of marks) {
      const tier = {
        limit: this.next(),
        remaining: this.next(),
        resetMs: this.next(),
        retryAfterMs: this.next(),
      };
      tiers.push(own === NO_MARKS ? tier : Object.assign(tier, own));
    }
    return tiers;
  }
}

export const wire = new Wire();
