// The callers who wait for one key in this process, first come first served. At any time a line either has one
// batch of checks in flight, or sleeps until an obstacle is due for another try.
import { clearTimeout, setTimeout } from "node:timers";
import { closed } from "../errors.js";
import type { Decision } from "../types.js";
import { Nothing, type OnRefusal, SleepAgain } from "../wire.js";
import { nextBatch } from "./batch.js";
import { Obstacles } from "./obstacles.js";
import { tiersOf, type Waiter } from "./waiter.js";

export class Line {
  readonly waiters = new Set<Waiter>();
  readonly #obstacles = new Obstacles();
  /** What the last check left in each tier, if it was admitted. */
  #room: readonly number[] = [];
  #timer: NodeJS.Timeout | undefined;
  #isTrying = false;
  /** How long the store took over the last batch. */
  #roundTripMs = 0;
  /** Where room was made while checks were in flight, whose refusals are then out of date. */
  #wakes: (readonly string[] | undefined)[] = [];
  /** No waiter's deadline is earlier. It saves looking at each after every refusal. */
  #firstDeadline = Number.POSITIVE_INFINITY;

  constructor(private readonly onEmpty: () => void) {}

  add(waiter: Waiter): void {
    this.waiters.add(waiter);
    this.#firstDeadline = Math.min(this.#firstDeadline, waiter.deadline);
    if (this.#obstacles.holdUp(waiter)) this.#refuseIfLate(waiter, performance.now());
    else this.#advance();
  }

  remove(waiter: Waiter): void {
    this.waiters.delete(waiter);
    const isClearer = this.#obstacles.handOn(waiter, this.waiters);
    // Not at once, since the next may be about to leave too, by the same signal or the same close.
    if (isClearer || this.waiters.size === 0) void Promise.resolve().then(() => this.#advance());
  }

  /** Its time is up. If nothing is known to hold it up, the checks in flight decide. */
  expire(waiter: Waiter): void {
    this.#refuseIfLate(waiter, Math.max(waiter.deadline, performance.now()));
  }

  /** This process has made room in the whole key and in these parts, or else in all. */
  wake(parts?: readonly string[]): void {
    if (this.#isTrying) return void this.#wakes.push(parts);
    this.#obstacles.remove(parts);
    this.#advance();
  }

  #advance(onRefusal: OnRefusal = Nothing): void {
    if (this.#isTrying) return;
    clearTimeout(this.#timer);
    if (this.waiters.size === 0) return void this.onEmpty();
    const batch = nextBatch(this.waiters, this.#obstacles, this.#room);
    if (batch.length > 0) void this.#try(batch, onRefusal);
    else this.#sleepUntil(this.#obstacles.retryAt);
  }

  /** This timer is what keeps the process alive for its waiters. */
  #sleepUntil(time: number): void {
    const retry = (): void => {
      this.#obstacles.removeDue(Math.max(time, performance.now()));
      this.#advance(SleepAgain);
    };
    this.#timer = setTimeout(retry, Math.max(1, Math.round(time - performance.now())));
  }

  async #try(batch: Waiter[], onRefusal: OnRefusal): Promise<void> {
    this.#isTrying = true;
    const sentAt = performance.now();
    const checks = batch.map((waiter) => {
      waiter.trying = true;
      return waiter.counter.check(waiter.ask, onRefusal);
    });
    const results = await Promise.allSettled(checks);
    if (results.some((result) => result.status === "fulfilled" && result.value.source === "store"))
      this.#roundTripMs = performance.now() - sentAt;
    let longestWait = -1;
    for (const [place, result] of results.entries()) {
      const waiter = batch[place] as Waiter;
      waiter.trying = false;
      this.#room = [];
      if (result.status === "rejected") waiter.fail(result.reason);
      else if (result.value.allowed) this.#admit(waiter, result.value);
      else if (this.#learnFrom(waiter, result.value))
        longestWait = Math.max(longestWait, result.value.retryAfterMs);
    }
    // Room that was made meanwhile may come in time for all but those whose time is up.
    if (longestWait >= 0) this.#refuseLate(this.#wakes.length > 0 ? 0 : longestWait);
    for (const parts of this.#wakes.splice(0)) this.#obstacles.remove(parts);
    this.#isTrying = false;
    this.#advance();
  }

  #admit(waiter: Waiter, decision: Decision): void {
    this.#room = tiersOf(decision).map((tier) => tier.remaining);
    waiter.finish(decision);
  }

  /** Says whether the refusal holds up others. It does even if this waiter's time is up, or each would be tried. */
  #learnFrom(waiter: Waiter, refusal: Decision): boolean {
    if (!this.waiters.has(waiter)) return false;
    if (waiter.counter.store.closed) waiter.fail(closed());
    else if (refusal.retryAfterMs === Number.POSITIVE_INFINITY) waiter.finish(refusal);
    else this.#obstacles.add(waiter, refusal, this.#roundTripMs);
    return this.waiters.has(waiter);
  }

  /** Looks at those whose deadline is within `span` from now. */
  #refuseLate(span: number): void {
    const now = performance.now();
    if (this.#firstDeadline > now + span) return;
    this.#firstDeadline = Number.POSITIVE_INFINITY;
    for (const waiter of this.waiters) {
      if (waiter.deadline <= now + span) this.#refuseIfLate(waiter, now);
      if (this.waiters.has(waiter)) this.#firstDeadline = Math.min(this.#firstDeadline, waiter.deadline);
    }
  }

  #refuseIfLate(waiter: Waiter, now: number): void {
    const refusal = !waiter.trying && this.#obstacles.refusalIfLate(waiter, now);
    if (refusal) waiter.finish(refusal);
  }
}
