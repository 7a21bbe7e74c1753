// What is asked of the engine.
import type { KeyForm } from "../native/binding.js";
import { native } from "./native.js";
import type { Decision, TierMarks } from "./types.js";

const { ops, lockings } = native.names();

function numbered<Name extends string>(names: string[]): Readonly<Record<Name, number>> {
  return Object.fromEntries(names.map((name, number) => [name, number])) as Record<Name, number>;
}

/** src/command.rs says what each of these means, and numbers them. */
export const Op = numbered<
  | "Acquire"
  | "Peek"
  | "Block"
  | "Settle"
  | "Reset"
  | "Release"
  | "Wait"
  | "Leave"
  | "Confirm"
  | "Abandon"
  | "Exchange"
>(ops);
export const Locking = numbered<"Never" | "AtOnce" | "Provisional">(lockings);

export const Form = {
  text: native.KeyForm.Text,
  address: native.KeyForm.Address,
  stored: native.KeyForm.Stored,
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
  readonly tellsRefills: boolean;
  readonly hasHolds: boolean;
  onHold(decision: Decision, check: Request): void;
}

/** One number for all tiers, or one for each. */
export type PerTier = number | readonly number[];
export const ofTier = (value: PerTier, tier: number): number =>
  typeof value === "number" ? value : (value[tier] as number);

/** For each tier with `per`, the part of the key that it counts. */
export type Parts = readonly (string | undefined)[] | undefined;

/** Once it is admitted, a check is its own receipt. */
export interface Request {
  readonly op: number;
  readonly target: Target;
  readonly form: Form;
  readonly key: string;
  readonly parts: Parts;
  readonly cost: PerTier;
  readonly max: readonly number[];
  readonly locking: number;
  /** A waiter's place in the order of arrival. In a receipt, the serial of the check that was admitted. */
  number: number;
  /** In a receipt: when the charge leaves each tier by itself, and whether it was counted here during an outage. */
  ends: PerTier;
  isLocal: boolean;
  /** For a settlement: what was charged. */
  readonly units?: PerTier;
  /** In milliseconds: a wait's timeout, or a block's length. */
  readonly span?: number | undefined;
}
