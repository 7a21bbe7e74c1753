// The callers who wait for one key in this process, first come first served.
import { clearTimeout, setTimeout } from "node:timers";
import type { Ask, Counter } from "../counter.js";
import { closed } from "../errors.js";
import type { Decision, Tier } from "../types.js";
import { ofTier } from "../wire.js";

/** While a hold is in the way. With the round trip, a slot that another process frees is seen within 100 ms. */
const HOLD_POLL_MS = 85;
/** A long wait is checked this often, since another process may refund or reset meanwhile. */
const LONGEST_SLEEP_MS = 1000;
const MOST_AT_ONCE = 255;
/** The name of what holds up the whole line. A part's has its tier's place and its text. */
const WHOLE = "";

export interface Waiter {
  readonly counter: Counter;
  readonly ask: Ask;
  /** On `performance.now()`'s clock. */
  readonly deadline: number;
  /** Its check is out. */
  trying: boolean;
  /** Its own part has held it up before. */
  passedOver: boolean;
  /** Ends its wait. It is called again if an admission comes for one who has left. */
  finish(decision: Decision): void;
  fail(error: unknown): void;
}

/** A refusal that is in the way of the whole line, or of one part. */
interface Obstacle {
  by: Waiter;
  decision: Decision;
  /** When to try again, and before when there is certainly no room. */
  retryAt: number;
  standsUntil: number;
}

const tiersOf = (decision: Decision): readonly Tier[] => decision.tiers ?? [decision];
const partsOf = ({ ask }: Waiter): string[] =>
  (ask.parts ?? []).flatMap((part, place) => (part === undefined ? [] : `${place} ${part}`));

export class Line {
  readonly waiters = new Set<Waiter>();
  readonly #obstacles = new Map<string, Obstacle>();
  /** What the last admission left in each tier. It says how many may be tried at once. */
  #room: readonly number[] = [];
  #lastRefusal: Decision | undefined;
  #timer: NodeJS.Timeout | undefined;
  #isTrying = false;
  /** Room was made while checks were out, so their refusals may be out of date. */
  #wasWoken = false;

  constructor(private readonly onEmpty: () => void) {}

  add(waiter: Waiter): void {
    this.waiters.add(waiter);
    const obstacle = this.#obstacleOf(waiter);
    if (obstacle) this.#refuseIfLate(waiter, obstacle);
    else this.#advance();
  }

  remove(waiter: Waiter): void {
    if (!this.waiters.delete(waiter)) return;
    // Those behind it may need less.
    const own = [WHOLE, ...partsOf(waiter)].filter((name) => this.#obstacles.get(name)?.by === waiter);
    for (const name of own) this.#obstacles.delete(name);
    if (own.length > 0 || this.waiters.size === 0) void Promise.resolve().then(() => this.#advance());
  }

  /** Its time is up. If nobody has been refused yet, it stays for the try that is about to come. */
  expire(waiter: Waiter): void {
    const obstacle = this.#obstacleOf(waiter);
    if (waiter.trying || !(obstacle || this.#lastRefusal)) return;
    waiter.finish(obstacle ? refusalBy(obstacle) : { ...(this.#lastRefusal as Decision) });
  }

  /** This process has made room. */
  wake(): void {
    this.#obstacles.clear();
    this.#wasWoken = true;
    this.#advance();
  }

  #obstacleOf(waiter: Waiter): Obstacle | undefined {
    if (this.#obstacles.size === 0) return undefined;
    return (
      this.#obstacles.get(WHOLE) ??
      partsOf(waiter)
        .map((name) => this.#obstacles.get(name))
        .find(Boolean)
    );
  }

  #refuseIfLate(waiter: Waiter, obstacle: Obstacle): void {
    if (!waiter.trying && waiter.deadline < Math.max(obstacle.standsUntil, performance.now()))
      waiter.finish(refusalBy(obstacle));
  }

  #advance(): void {
    if (this.#isTrying) return;
    clearTimeout(this.#timer);
    if (this.waiters.size === 0) return void this.onEmpty();
    const next = this.#obstacles.has(WHOLE) ? [] : this.#pick();
    if (next.length > 0) return void this.#try(next);
    const due =
      this.#obstacles.get(WHOLE)?.retryAt ??
      [...this.#obstacles.values()].reduce(
        (due, { retryAt }) => Math.min(due, retryAt),
        Number.POSITIVE_INFINITY,
      );
    this.#timer = setTimeout(
      () => {
        for (const [name, { retryAt }] of this.#obstacles) if (retryAt <= due) this.#obstacles.delete(name);
        this.#advance();
      },
      Math.ceil(due - performance.now()),
    );
  }

  /** The first who is not held up, and with it those for whom there was room, or whose parts are due for a try. */
  #pick(): Waiter[] {
    const picked: Waiter[] = [];
    const asked = this.#room.map(() => 0);
    const retried = new Set<string>();
    for (const waiter of this.waiters) {
      if (this.#obstacleOf(waiter) || (retried.size > 0 && partsOf(waiter).some((name) => retried.has(name))))
        continue;
      const { cost } = waiter.ask;
      const last = picked.at(-1)?.ask.cost ?? 0;
      // If another process takes the room meanwhile, a cheaper check must not pass a dearer one before it.
      const fits = (room: number, place: number): boolean => {
        asked[place] = (asked[place] as number) + ofTier(cost, place);
        return (asked[place] as number) <= (ofTier(cost, place) >= ofTier(last, place) ? room : room / 8);
      };
      const hasRoom = this.#room.length > 0 && this.#room.every(fits);
      const isRetry = waiter.passedOver && picked.every((other) => other.passedOver);
      if (picked.length > 0 && !hasRoom && !isRetry) break;
      if (waiter.passedOver) for (const name of partsOf(waiter)) retried.add(name);
      if (picked.push(waiter) === MOST_AT_ONCE) break;
    }
    return picked;
  }

  async #try(waiters: Waiter[]): Promise<void> {
    this.#isTrying = true;
    this.#wasWoken = false;
    const checks = waiters.map((waiter) => {
      waiter.trying = true;
      return waiter.counter.check(waiter.ask, false);
    });
    for (const [place, result] of (await Promise.allSettled(checks)).entries()) {
      const waiter = waiters[place] as Waiter;
      waiter.trying = false;
      this.#room =
        result.status === "fulfilled" && result.value.allowed
          ? tiersOf(result.value).map((tier) => tier.remaining)
          : [];
      if (result.status === "rejected") waiter.fail(result.reason);
      else if (result.value.allowed) waiter.finish(result.value);
      else if (this.waiters.has(waiter)) this.#refused(waiter, result.value);
    }
    this.#isTrying = false;
    this.#advance();
  }

  #refused(waiter: Waiter, decision: Decision): void {
    this.#lastRefusal = decision;
    const obstacles = obstaclesOf(waiter, decision);
    const standsUntil = Math.max(
      performance.now(),
      ...[...obstacles.values()].map((obstacle) => obstacle.standsUntil),
    );
    if (this.#wasWoken && standsUntil < Number.POSITIVE_INFINITY) return;
    if (standsUntil === Number.POSITIVE_INFINITY || waiter.deadline < standsUntil)
      return void waiter.finish(decision);
    if (waiter.counter.store.closed) return void waiter.fail(closed());
    waiter.passedOver = !obstacles.has(WHOLE);
    for (const [name, obstacle] of obstacles)
      if (!this.#obstacles.has(name)) this.#obstacles.set(name, obstacle);
    for (const other of this.waiters) {
      const obstacle = other.deadline < standsUntil && this.#obstacleOf(other);
      if (obstacle) this.#refuseIfLate(other, obstacle);
    }
  }
}

/** What a refusal puts in the way, by name. The wait for a slot, or for a store that is down, is only advice. */
function obstaclesOf(by: Waiter, decision: Decision): Map<string, Obstacle> {
  const now = performance.now();
  const { policy, onStoreError } = by.counter.limit;
  const wasCounted =
    decision.source !== "overload" && !(decision.source === "outage" && onStoreError === "deny");
  const obstacles = new Map<string, Obstacle>();
  for (const [place, { retryAfterMs: wait }] of tiersOf(decision).entries()) {
    if (wait === 0) continue;
    const part = by.ask.parts?.[place];
    const name = part === undefined || !wasCounted ? WHOLE : `${place} ${part}`;
    const isHold = wasCounted && policy.tiers[place]?.algorithm === "concurrent" && wait <= LONGEST_SLEEP_MS;
    // Polls fall on one beat, so that those of many parts leave together.
    const retryAt = isHold
      ? (Math.floor(now / HOLD_POLL_MS + 0.05) + 1) * HOLD_POLL_MS
      : now + Math.min(wait, LONGEST_SLEEP_MS);
    const standsUntil = (wasCounted && !isHold) || wait === Number.POSITIVE_INFINITY ? now + wait : now;
    const other = obstacles.get(name) ?? { retryAt, standsUntil };
    obstacles.set(name, {
      by,
      decision,
      retryAt: Math.max(retryAt, other.retryAt),
      standsUntil: Math.max(standsUntil, other.standsUntil),
    });
  }
  return obstacles;
}

function refusalBy({ decision, standsUntil }: Obstacle): Decision {
  const left = Math.ceil(standsUntil - performance.now());
  return { ...decision, retryAfterMs: left > 0 ? left : decision.retryAfterMs };
}
