// Keeps this process's holds alive, and sees their releases through.
import { clearTimeout, setTimeout } from "node:timers";
import { shown, warnOnce } from "../errors.js";
import type { Handle } from "../store.js";
import type { Decision } from "../types.js";
import { type Check, Release, Renew } from "../wire.js";

/** Two renewals in a row may fail before a hold lapses. */
const RENEWALS_PER_TTL = 3;
/** Until Redis is back, a renewal or a release is tried this often. */
const RETRY_MS = 250;
/** Past this many releases that wait for Redis, the others' holds end by their `ttl`. */
const MOST_OWED = 100_000;
/** Few enough that live checks are not crowded out when Redis comes back. */
const PAID_AT_ONCE = 256;
/** Only the first refusals of an outage were in flight when it began. Later ones were never sent. */
const MOST_IN_DOUBT = 1000;

/** Two processes' ids meet only if they start within a lifetime's count of each other, and on one key at one time. */
let lastId = Math.floor(Math.random() * 2 ** 52);
export const nextHoldId = (): number => ++lastId;

interface Hold {
  check: Check;
  timer: NodeJS.Timeout | undefined;
  /** A release must not be overtaken by it, or the hold would come back. */
  renewing: Promise<boolean> | undefined;
}

/** Those of one limiter. No timer here keeps the process alive. */
export class Holds {
  readonly #live = new Map<number, Hold>();
  /** Releases that Redis has not confirmed, with when their holds have lapsed anyway. */
  readonly #owed = new Map<Check, number>();
  #retry: NodeJS.Timeout | undefined;

  constructor(
    private readonly store: Handle,
    private readonly name: string,
    private readonly ttls: readonly number[],
  ) {}

  static readonly #dropped = new FinalizationRegistry<() => void>((stop) => stop());

  /** Takes note of how an acquire has ended. */
  track(check: Check, decision: Decision): void {
    if (!decision.allowed) {
      // Redis may have taken it, and its answer been lost.
      if (decision.source === "outage" && this.#owed.size < MOST_IN_DOUBT) this.#owe(check);
      return;
    }
    if (this.store.closed) return;
    const hold: Hold = { check, timer: undefined, renewing: undefined };
    this.#live.set(check.hold, hold);
    this.store.closers.add(this.#close);
    // One that was admitted in an outage is written to Redis as soon as that is back.
    this.#renewLater(hold, decision.source === "store");
    Holds.#dropped.register(decision, this.#drop.bind(this, check.hold), hold);
  }

  /** False if it was released before, or if Redis could not be told yet. `onSent` may send checks that follow it. */
  async release(id: number, onSent: () => void): Promise<boolean> {
    const hold = this.#stop(id);
    if (hold === undefined) return false;
    if (hold.renewing) await hold.renewing;
    const sent = this.#send(Release, hold.check);
    onSent();
    const told = await sent;
    if (!told) this.#owe(hold.check);
    return told;
  }

  #stop(id: number): Hold | undefined {
    const hold = this.#live.get(id);
    if (hold === undefined) return undefined;
    this.#live.delete(id);
    clearTimeout(hold.timer);
    Holds.#dropped.unregister(hold);
    this.#leaveIfIdle();
    return hold;
  }

  #leaveIfIdle(): void {
    if (this.#live.size + this.#owed.size === 0) this.store.closers.delete(this.#close);
  }

  #drop(id: number): void {
    if (this.#stop(id) === undefined) return;
    const message = `A hold of the limiter ${shown(this.name)} was dropped unreleased, so its slot is taken until its ttl ends.`;
    warnOnce(
      "WARN_RATE_LIMIT_HOLD_DROPPED",
      `${message} Call release in a finally block, or use run.`,
      this.name,
    );
  }

  #renewLater(hold: Hold, isInStore: boolean): void {
    const interval = Math.min(...this.ttls) / RENEWALS_PER_TTL;
    const delay = isInStore ? interval : Math.min(RETRY_MS, interval);
    hold.timer = setTimeout(async () => {
      hold.renewing = this.#send(Renew, hold.check);
      const told = await hold.renewing;
      hold.renewing = undefined;
      if (this.#live.has(hold.check.hold)) this.#renewLater(hold, told);
    }, delay).unref();
  }

  #owe(check: Check): void {
    if (this.store.closed || this.#owed.size >= MOST_OWED) return;
    this.#owed.set(check, performance.now() + Math.max(...this.ttls));
    this.store.closers.add(this.#close);
    this.#retry ??= setTimeout(() => void this.#pay(), RETRY_MS).unref();
  }

  /** The first is tried alone, so that an outage costs one request each time. */
  async #pay(): Promise<void> {
    for (const [check, lapsed] of this.#owed) {
      if (lapsed > performance.now()) break;
      this.#owed.delete(check);
    }
    const pay = async (check: Check): Promise<boolean> =>
      (await this.#send(Release, check)) && this.#owed.delete(check);
    const owed = [...this.#owed.keys()];
    for (let start = 0, end = 1; start < owed.length; start = end, end += PAID_AT_ONCE) {
      const paid = await Promise.all(owed.slice(start, end).map(pay));
      if (this.store.closed || !paid.includes(true)) break;
    }
    this.#leaveIfIdle();
    this.#retry = this.#owed.size > 0 ? setTimeout(() => void this.#pay(), RETRY_MS).unref() : undefined;
  }

  /** Holds that are still live end by their `ttl`, since their work may be going on. */
  readonly #close = (): void => {
    for (const id of this.#live.keys()) this.#stop(id);
    for (const check of this.#owed.keys()) void this.#send(Release, check);
    this.#owed.clear();
  };

  async #send(
    command: typeof Renew | typeof Release,
    { target, form, key, parts, hold }: Check,
  ): Promise<boolean> {
    try {
      return (await this.store.queue.push({ command, target, form, key, parts, hold })) === true;
    } catch {
      return false;
    }
  }
}
