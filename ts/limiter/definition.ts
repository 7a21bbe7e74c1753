// What `createLimiter` read from its options, kept so that a middleware can count by the same limiter.
import type { Amount } from "../options/amounts.js";
import type { Limit } from "./options.js";

export interface Definition {
  name: string;
  limit: Limit;
  /** For each tier: a number, or a function of the key. */
  max: readonly Amount<unknown>[];
}

/** By the object that `createLimiter` returned. */
export const definitions = new WeakMap<object, Definition>();
