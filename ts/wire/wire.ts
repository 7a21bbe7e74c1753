// Requests and answers as numbers in arrays that both sides share. src/binding/wire.rs has the layout.
import { native } from "../binary/native.js";
import type { Decision, Tier, TierMarks } from "../types.js";
import { Receipt, Refills, turnedAway } from "./receipt.js";
import { type Measure, Op, ofTier, type Parts, type Quota, type Request } from "./request.js";

// Each offset is a constant of its own, which V8 folds into the code.
const {
  Clock,
  Timers,
  Op: OpCode,
  Ticket,
  Limiter,
  KeyForm,
  KeyLength,
  AddressLength,
  HasParts,
} = native.Ask;
const { Locking, Number: AskNumber, Span, Source: AskSource, Length: ASK } = native.Ask;
const { Cost, Max, PartLength, Units, Ends: ChargeEnds, Length: ASK_TIER } = native.AskTier;
const { Reserves, JobLength } = native.Ask;
const { Anchor, IsAnchorLocal, AnchorEnds, Zone, IsZoneImplied, Overage } = native.AskTier;
const { Count, Flags, Deadline, Length: HEAD } = native.Head;
const { Ticket: AnswerTicket, Kind, Source, Serial, Cause, Size, Length: ANSWER } = native.Answer;
const { Limit, Remaining, Reset, Wait, Refill, Ends, Max: RowMax, Length: ROW } = native.Row;
const { Unchanged, Changed, Admitted, LineFull, Measured } = native.Kind;
const { Used } = native;
const { Acquire, Peek, Exchange } = Op;

const SOURCES = native.names().sources.map((name) => name.toLowerCase() as Decision["source"]);
/** Takes several full batches of answers with eight tiers each. */
const ANSWER_NUMBERS = 16_384;

/** In UTF-16 units. Node's whole header block is a quarter of this. */
export const LONGEST_KEY = 65_536;
/** With quotes, brackets, a zone and a port. */
export const LONGEST_ADDRESS = 128;
/** In bytes of UTF-8, which are never fewer than its UTF-16 units. */
export const LONGEST_JOB_ID = 128;
export const NO_TIME = -1;
export const NO_MARKS: TierMarks = {};

export type Answer = Decision | Measure[] | boolean;

/** It holds nothing between two calls, so all the stores of a thread share one. */
class Wire {
  readonly requests = new Float64Array(ASK + ASK_TIER * native.MAX_TIERS);
  readonly text = new Uint16Array(LONGEST_KEY + LONGEST_ADDRESS + LONGEST_JOB_ID);
  readonly answers = new Float64Array(ANSWER_NUMBERS);
  /** Where the next answer starts, and where the last ends. */
  #position = 0;
  #end = 0;

  /** It is kept short, so that V8 inlines it. */
  write(ticket: number, request: Request): void {
    const { requests } = this;
    const { key, parts, cost, max, from } = request;
    const address = from === undefined ? "" : from.address;
    requests[OpCode] = request.op;
    requests[Ticket] = ticket;
    requests[Limiter] = request.target.index;
    requests[KeyForm] = request.form;
    requests[KeyLength] = key.length;
    requests[AddressLength] = address.length;
    requests[HasParts] = parts === undefined ? 0 : 1;
    requests[Locking] = request.locking;
    for (let tier = 0, at = ASK; tier < max.length; tier++, at += ASK_TIER) {
      requests[at + Cost] = ofTier(cost, tier);
      requests[at + Max] = max[tier] as number;
    }
    this.#writeText(key, 0);
    if (address !== "") this.#writeText(address, key.length);
    if (request.op !== Acquire) this.#writeRest(request);
    if (parts !== undefined) this.#writeParts(parts, key.length + address.length);
    if (request.quota !== undefined) this.#writeQuota(request.quota, parts, key.length + address.length);
  }

  #writeRest({ number, span = NO_TIME, source, units = 0, ends, target }: Request): void {
    const { requests } = this;
    requests[AskNumber] = number;
    requests[Span] = span;
    requests[AskSource] = source;
    for (let tier = 0, at = ASK; tier < target.tierCount; tier++, at += ASK_TIER) {
      requests[at + Units] = ofTier(units, tier);
      requests[at + ChargeEnds] = ofTier(ends, tier);
    }
  }

  #writeParts(parts: NonNullable<Parts>, firstUnit: number): void {
    for (const [tier, part] of parts.entries())
      this.requests[ASK + tier * ASK_TIER + PartLength] = part?.length ?? -1;
    this.#writeText(parts.join(""), firstUnit);
  }

  /** The job's text follows the parts, which start at `firstUnit`. */
  #writeQuota({ periods, reserves, jobId }: Quota, parts: Parts, firstUnit: number): void {
    const { requests } = this;
    requests[Reserves] = reserves ? 1 : 0;
    requests[JobLength] = jobId === undefined ? -1 : jobId.length;
    if (jobId !== undefined) this.#writeText(jobId, firstUnit + (parts?.join("").length ?? 0));
    for (let tier = 0, at = ASK; tier < periods.length; tier++, at += ASK_TIER) {
      const terms = periods[tier];
      if (terms === undefined) continue;
      requests[at + Anchor] = terms.anchor.time;
      requests[at + IsAnchorLocal] = terms.anchor.isLocal ? 1 : 0;
      requests[at + AnchorEnds] = terms.anchor.ends ?? Number.NaN;
      requests[at + Zone] = terms.zone;
      requests[at + IsZoneImplied] = terms.isZoneImplied ? 1 : 0;
      requests[at + Overage] = terms.overage;
    }
  }

  #writeText(text: string, start: number): void {
    const units = this.text;
    for (let unit = 0; unit < text.length; unit++) units[start + unit] = text.charCodeAt(unit);
  }

  /** Asks for an exchange with the store, in place of a request. */
  writeExchange(): void {
    this.requests[OpCode] = Exchange;
  }

  /** Hands over what was written, and takes answers. */
  swap(cross: () => void, clock: number, timers: number): void {
    const { requests, answers } = this;
    requests[Clock] = clock;
    requests[Timers] = timers;
    // A closed channel writes nothing.
    answers[Count] = answers[Flags] = this.#end = 0;
    answers[Deadline] = NO_TIME;
    this.#position = HEAD;
    cross();
    this.#end = HEAD + (answers[Count] | 0);
  }

  get flags(): number {
    return (this.answers[Flags] as number) | 0;
  }

  get deadline(): number {
    return this.answers[Deadline] as number;
  }

  get hasAnswer(): boolean {
    return this.#position < this.#end;
  }

  /** Of the next answer. */
  get ticket(): number {
    return (this.answers[this.#position + AnswerTicket] as number) | 0;
  }

  /** As a small integer where it is one, which V8 stores without allocating. */
  #number(at: number): number {
    const number = this.answers[at] as number;
    return (number | 0) === number ? number | 0 : number;
  }

  /** Takes the next answer. It runs none of the user's code. */
  read(request: Request): Answer {
    const { target } = request;
    const start = this.#position;
    const row = start + ANSWER;
    const kind = this.answers[start + Kind];
    this.#position = start + ((this.answers[start + Size] as number) | 0);
    if (kind === Unchanged || kind === Changed) return kind === Changed;
    if (kind === Measured) return this.#measures(row);
    const source = (this.answers[start + Source] as number) | 0;
    const limit = this.#number(row + Limit);
    const remaining = this.#number(row + Remaining);
    const resetMs = this.#number(row + Reset);
    const retryAfterMs = this.#number(row + Wait);
    const decidedBy = SOURCES[source] as Decision["source"];
    // A field that is added later would cost a second allocation.
    const decision: Decision =
      kind === Admitted
        ? { allowed: true, limit, remaining, resetMs, retryAfterMs, source: decidedBy }
        : {
            allowed: false,
            limit,
            remaining,
            resetMs,
            retryAfterMs,
            source: decidedBy,
            refusedBy: target.refusedBy(this.#number(start + Cause)),
          };
    // A lone tier's row is the decision's own.
    const firstTier = target.tierCount === 1 ? row : row + ROW;
    if (target.marks) decision.tiers = this.#tiers(firstTier, target.marks);
    if (target.reportsRefills)
      new Refills(
        decision,
        this.#column(firstTier + Refill),
        target.reportsMax ? this.#column(firstTier + RowMax) : undefined,
      );
    if (kind === Admitted && request.op !== Peek) {
      request.number = this.#number(start + Serial);
      request.ends =
        target.tierCount === 1 ? (this.answers[row + Ends] as number) : this.#column(firstTier + Ends);
      request.source = source;
      new Receipt(decision, request);
      if (target.hasHolds && decision.source !== "rule") target.onHold(decision, request);
    } else if (kind === LineFull) turnedAway.add(decision);
    return decision;
  }

  /** One field of each tier, in the answer that was just taken. */
  #column(first: number): number[] {
    const numbers: number[] = [];
    for (let at = first; at < this.#position; at += ROW) numbers.push(this.#number(at));
    return numbers;
  }

  #measures(first: number): Measure[] {
    return this.#column(first + Used.Limit).map((limit, place) => {
      const field = (offset: number): number => this.#number(first + place * ROW + offset);
      const times = { starts: field(Used.Starts), ends: field(Used.Ends), now: field(Used.Now) };
      return { limit, used: field(Used.Count), reserved: field(Used.Reserved), ...times };
    });
  }

  #tiers(first: number, marks: readonly TierMarks[]): Tier[] {
    return marks.map((own, place) => {
      const row = first + place * ROW;
      const tier = {
        limit: this.#number(row + Limit),
        remaining: this.#number(row + Remaining),
        resetMs: this.#number(row + Reset),
        retryAfterMs: this.#number(row + Wait),
      };
      return own === NO_MARKS ? tier : Object.assign(tier, own);
    });
  }
}

export const wire = new Wire();
