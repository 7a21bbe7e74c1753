// What a line has learnt from its refusals: who is held up, and when to try again.
import type { Decision } from "../types.js";
import { needsLess, partName, tiersOf, type Waiter } from "./waiter.js";

/** While a hold is in the way. With the round trip, a slot that another process frees is seen within 100 ms. */
const HOLD_POLL_MS = 85;
/** A timer may fire this early, and must still count as its own beat. */
const TIMER_SLACK_MS = 4;
/** A long wait is checked this often, since another process may refund or reset meanwhile. */
const LONGEST_SLEEP_MS = 1000;
/** The name of what holds up the whole line, beside those of the parts. */
const WHOLE = "";

/** Times are on `performance.now()`'s clock. */
interface Obstacle {
  /** The first waiter whom it holds up. */
  owner: Waiter;
  readonly decision: Decision;
  readonly retryAt: number;
  /** There is certainly no room before this. The wait for a slot, or for a store that is down, is only advice. */
  readonly standsUntil: number;
}

/** Polls fall on one beat, so that those of many parts leave in one batch. */
const nextPoll = (now: number): number =>
  (Math.floor((now + TIMER_SLACK_MS) / HOLD_POLL_MS) + 1) * HOLD_POLL_MS;

function obstaclesIn(decision: Decision, owner: Waiter, roundTripMs: number): Map<string, Obstacle> {
  const now = performance.now();
  const { policy, onStoreError } = owner.counter.limit;
  const found = new Map<string, Obstacle>();
  const add = (name: string, retryAt: number, standsUntil: number): unknown =>
    found.set(name, {
      owner,
      decision,
      retryAt: Math.max(retryAt, found.get(name)?.retryAt ?? 0),
      standsUntil: Math.max(standsUntil, found.get(name)?.standsUntil ?? 0),
    });
  const wasCounted =
    decision.source !== "overload" && !(decision.source === "outage" && onStoreError === "deny");
  for (const [tier, { retryAfterMs: wait }] of wasCounted ? tiersOf(decision).entries() : []) {
    if (wait === 0) continue;
    const part = owner.ask.parts?.[tier];
    const name = part === undefined ? WHOLE : partName(tier, part);
    // A longer wait in such a tier comes from a lock, or from `concurrent: 0`.
    const isHold = policy.tiers[tier]?.algorithm === "concurrent" && wait <= LONGEST_SLEEP_MS;
    if (isHold) add(name, nextPoll(now), now);
    // The wait began in the store and ends there. A full bucket gains nothing while a late check is on its way.
    else add(name, now + Math.min(wait - roundTripMs, LONGEST_SLEEP_MS), now + wait);
  }
  if (found.size === 0) add(WHOLE, now + Math.min(decision.retryAfterMs, LONGEST_SLEEP_MS), now);
  return found;
}

export class Obstacles {
  readonly #byName = new Map<string, Obstacle>();

  get holdUpAll(): boolean {
    return this.#byName.has(WHOLE);
  }

  holdUp(waiter: Waiter): boolean {
    return this.holdUpAll || waiter.parts.some((name) => this.#byName.has(name));
  }

  /** When the next try is due. */
  get retryAt(): number {
    let first = Number.POSITIVE_INFINITY;
    for (const { retryAt } of this.#byName.values()) first = Math.min(first, retryAt);
    return this.#byName.get(WHOLE)?.retryAt ?? first;
  }

  /** Takes note of a waiter's refusal. What holds up an earlier waiter stays. */
  add(waiter: Waiter, refusal: Decision, roundTripMs: number): void {
    const found = obstaclesIn(refusal, waiter, roundTripMs);
    waiter.passedOver = !found.has(WHOLE);
    for (const [name, obstacle] of found) if (!this.#byName.has(name)) this.#byName.set(name, obstacle);
  }

  /** The refusal for a waiter who is held up past its deadline. */
  refusalIfLate(waiter: Waiter, now: number): Decision | undefined {
    let longest = this.#byName.get(WHOLE);
    for (const name of waiter.parts) {
      const obstacle = this.#byName.get(name);
      if (obstacle && obstacle.standsUntil > (longest?.standsUntil ?? -1)) longest = obstacle;
    }
    if (longest === undefined || waiter.deadline > Math.max(longest.standsUntil, now)) return undefined;
    const left = Math.ceil(longest.standsUntil - now);
    return { ...longest.decision, retryAfterMs: left > 0 ? left : longest.decision.retryAfterMs };
  }

  /** Gives a leaver's obstacles to those behind it, unless they may need less. Says whether any was removed. */
  handOn(leaver: Waiter, line: Iterable<Waiter>): boolean {
    const before = this.#byName.size;
    for (const name of [WHOLE, ...leaver.parts]) {
      const obstacle = this.#byName.get(name);
      if (obstacle?.owner !== leaver) continue;
      const next = firstBehind(name, line);
      const isAdvice = obstacle.standsUntil <= performance.now();
      if (next && (isAdvice || !needsLess(next.ask, leaver.ask))) obstacle.owner = next;
      else this.#byName.delete(name);
    }
    return this.#byName.size < before;
  }

  removeDue(time: number): void {
    for (const [name, { retryAt }] of this.#byName) if (retryAt <= time) this.#byName.delete(name);
  }

  /** Removes the whole line's, and those of these parts. */
  remove(parts: Iterable<string> = this.#byName.keys()): void {
    for (const name of [WHOLE, ...parts]) this.#byName.delete(name);
  }
}

function firstBehind(name: string, line: Iterable<Waiter>): Waiter | undefined {
  for (const waiter of line) if (name === WHOLE || waiter.parts.includes(name)) return waiter;
  return undefined;
}
