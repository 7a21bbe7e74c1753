// What a limiter counts by, as the engine takes it. src/policy.rs is the other side.
import type { Algorithm, Period } from "../types.js";

export interface TierPolicy {
  /** For `concurrent`, the `ttl`. For a period, its longest length. */
  window: number;
  algorithm: Algorithm | "concurrent" | "period";
  /** A period always has one. */
  name?: string | null | undefined;
  period?: Period | null | undefined;
  /** The thresholds that this limiter reports, in the engine's parts of `max`. */
  thresholds?: number[] | undefined;
  burst?: number | undefined;
  unit?: string | null | undefined;
  per?: string | null | undefined;
}

export interface Policy {
  tiers: TierPolicy[];
  /** The length of each lock in turn, or none for "manual". */
  lockout?: number[] | null | undefined;
}
