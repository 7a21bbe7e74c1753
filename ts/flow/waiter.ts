// One call to `wait`, as its line sees it.
import type { Ask, Counter } from "../counter.js";
import type { Decision, Tier } from "../types.js";
import { ofTier, type Parts } from "../wire.js";

export interface Waiter {
  readonly counter: Counter;
  readonly ask: Ask;
  /** The names of the parts of the key that it counts in. */
  readonly parts: readonly string[];
  /** On `performance.now()`'s clock. */
  readonly deadline: number;
  /** Its check is in flight. */
  trying: boolean;
  /** Its last refusal came from its own parts alone. */
  passedOver: boolean;
  /** Ends its wait. An admission for one who has left already is given back. */
  finish(decision: Decision): void;
  fail(error: unknown): void;
}

export const partName = (tier: number, part: string): string => `${tier} ${part}`;

export const partNames = (parts: Parts): string[] =>
  (parts ?? []).flatMap((part, tier) => (part === undefined ? [] : partName(tier, part)));

export const tiersOf = (decision: Decision): readonly Tier[] => decision.tiers ?? [decision];

/** Whether `ask` might fit where `other` does not. */
export function needsLess(ask: Ask, other: Ask): boolean {
  return ask.max.some(
    (max, tier) => ofTier(ask.cost, tier) < ofTier(other.cost, tier) || max > (other.max[tier] as number),
  );
}
