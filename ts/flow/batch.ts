// Chooses the waiters who are tried together. One at a time would cost a round trip for each admission.
import { ofTier } from "../wire.js";
import type { Obstacles } from "./obstacles.js";
import { needsLess, type Waiter } from "./waiter.js";

/** The most checks of one key that Redis takes as one entry. */
const MOST_AT_ONCE = 255;
/**
 * If another process takes the room meanwhile, a cheap check could pass a dear one that is before it. So a batch
 * of mixed costs takes only this share of the room.
 */
const SHARE_IF_MIXED = 1 / 8;

/**
 * The first who is not held up, and with it those for whom there is `room`, which is what the last admission left in
 * each tier. Those who were passed over need no room, but come one for each part.
 */
export function nextBatch(line: Iterable<Waiter>, obstacles: Obstacles, room: readonly number[]): Waiter[] {
  if (obstacles.holdUpAll) return [];
  const batch: Waiter[] = [];
  const retriedParts = new Set<string>();
  let asked = room.map(() => 0);
  let isMixed = false;
  let areRetries = true;
  for (const waiter of line) {
    if (obstacles.holdUp(waiter) || waiter.parts.some((name) => retriedParts.has(name))) continue;
    const previous = batch.at(-1);
    asked = asked.map((sum, tier) => sum + ofTier(waiter.ask.cost, tier));
    isMixed ||= previous !== undefined && needsLess(waiter.ask, previous.ask);
    areRetries &&= waiter.passedOver;
    const share = isMixed ? SHARE_IF_MIXED : 1;
    const fits = room.length > 0 && asked.every((sum, tier) => sum <= (room[tier] as number) * share);
    if (previous && !fits && !areRetries) break;
    if (waiter.passedOver) for (const name of waiter.parts) retriedParts.add(name);
    if (batch.push(waiter) === MOST_AT_ONCE) break;
  }
  return batch;
}
