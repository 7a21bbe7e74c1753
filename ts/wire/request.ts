// What is asked of the engine.
import type { KeyForm } from "../../native/binding.js";
import { native } from "../binary/native.js";
import type { Decision, RefusedBy, TierMarks } from "../types.js";

const { ops, lockings } = native.names();

function numbered<Name extends string>(names: string[]): Readonly<Record<Name, number>> {
  return Object.fromEntries(names.map((name, number) => [name, number])) as Record<Name, number>;
}

/** src/command/mod.rs says what each of these means, and numbers them. */
export const Op = numbered<
  | "Acquire"
  | "Peek"
  | "Block"
  | "Settle"
  | "Reset"
  | "Release"
  | "Usage"
  | "Charge"
  | "Restore"
  | "Wait"
  | "Leave"
  | "Confirm"
  | "Abandon"
  | "Exchange"
>(ops);
export const Locking = numbered<"Never" | "AtOnce" | "OnFailure" | "Provisional">(lockings);

/** In the order of `WaitPriority` in src/command/mod.rs. */
export const PRIORITIES = ["high", "normal", "low"] as const;

export const Form = {
  text: native.KeyForm.Text,
  address: native.KeyForm.Address,
};
export type Form = KeyForm;

/** What the queue and the wire need to know of a limiter. */
export interface Target {
  readonly index: number;
  /** The id of its store's handle. */
  readonly handle: number;
  readonly tierCount: number;
  /** Set if its decisions list their tiers: what tells each from the others. */
  readonly marks: readonly TierMarks[] | undefined;
  readonly reportsRefills: boolean;
  readonly hasHolds: boolean;
  /** Its decisions also report each tier's `max`, which is not the `limit` of a bucket with a `burst`. */
  readonly reportsMax: boolean;
  /** Calls `take` with the client's label, if it has one, now or later. */
  label(request: Request, take: (label: string) => void): void;
  /** For the code of a cause in an answer. */
  refusedBy(code: number): RefusedBy;
  onHold(decision: Decision, check: Request): void;
  onThreshold(request: Request, reached: ReachedThreshold): void;
}

/** A date and time in epoch milliseconds. A local one is what a zone's clocks show, counted as if they were UTC's. */
export interface Moment {
  time: number;
  isLocal: boolean;
}

/** One period's options, as they are for one client. */
export interface PeriodTerms {
  /** With `ends`, both are instants: the bounds of a billing system's present period. */
  readonly anchor: Moment & { ends?: number };
  readonly zone: number;
  /** Only the anchor's text names the zone. Format 3 then counted in UTC. */
  readonly isZoneImplied?: boolean;
  readonly overage: number;
}

/** What a request says of its limiter's periods. */
export interface Quota {
  /** With a place for each tier. */
  readonly periods: readonly (PeriodTerms | undefined)[];
  /** What `onThreshold` gets: the request or the key. */
  readonly subject: unknown;
  /** The cost is an estimate until it is settled. */
  readonly reserves?: boolean | undefined;
  readonly jobId?: string | undefined;
}

/** A threshold that this request must report. `tier` and `threshold` are places in their lists. */
export interface ReachedThreshold {
  tier: number;
  threshold: number;
  used: number;
  limit: number;
  ends: number;
}

/** One tier in the answer to `usage`. `Used` in src/binding/wire.rs says what each is. */
export type Measure = Record<"limit" | "used" | "starts" | "ends" | "now" | "reserved", number>;

/** One number for all tiers, or one for each. */
export type PerTier = number | readonly number[];
/** In a `charge`, for a tier whose unit the cost leaves out. */
export const NO_COST = -1;
export const ofTier = (value: PerTier, tier: number): number =>
  typeof value === "number" ? value : (value[tier] as number);

/** For each tier with `per`, the part of the key that it counts. */
export type Parts = readonly (string | undefined)[] | undefined;

/** What a middleware knows of a request beside its key. */
export interface From {
  /** Empty if it is the key, or if there is none. */
  readonly address: string;
  /** Asked only for the few clients that activity lists. */
  readonly label: (() => unknown) | undefined;
}

/** Once it is admitted, a check is its own receipt. */
export interface Request {
  readonly op: number;
  readonly target: Target;
  readonly form: Form;
  readonly key: string;
  readonly from: From | undefined;
  readonly parts: Parts;
  readonly cost: PerTier;
  readonly max: readonly number[];
  quota: Quota | undefined;
  readonly locking: number;
  /** A waiter's place in the order of serving, the serial in a receipt, or the tier that a reset names, from 1. */
  number: number;
  /** In a receipt: when the charge leaves each tier by itself, and the engine's number for who decided. */
  ends: PerTier;
  source: number;
  /** For a settlement: what was charged. */
  readonly units?: PerTier;
  /** In milliseconds: a wait's timeout, a block's length, or the time that `usage` asks about. */
  readonly span?: number | undefined;
}
