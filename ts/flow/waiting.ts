// `wait`: finds each caller's line, bounds the lines, and ends a wait that times out, is aborted or is closed.
import { clearTimeout, setTimeout } from "node:timers";
import type { Ask, Counter } from "../counter.js";
import { closed } from "../errors.js";
import type { Decision } from "../types.js";
import { Line } from "./line.js";
import { partNames, type Waiter } from "./waiter.js";

const MOST_FOR_ONE_KEY = 10_000;
const MOST_IN_ALL = 100_000;
const RETRY_OVERLOAD_MS = 1000;

export interface Patience {
  timeout: number | undefined;
  signal: AbortSignal | undefined;
}

function overload({ max }: Ask, counter: Counter): Decision {
  const tiers = max.map((limit, place) => ({
    limit,
    remaining: 0,
    resetMs: RETRY_OVERLOAD_MS,
    retryAfterMs: RETRY_OVERLOAD_MS,
    ...counter.marks?.[place],
  }));
  const { limit = 0 } = tiers[0] ?? {};
  const decision: Decision = {
    allowed: false,
    limit,
    remaining: 0,
    resetMs: RETRY_OVERLOAD_MS,
    retryAfterMs: RETRY_OVERLOAD_MS,
    source: "overload",
  };
  return counter.marks ? { ...decision, tiers } : decision;
}

function nameOf(counter: Counter, client: Pick<Ask, "form" | "key">): string {
  return `${counter.scope} ${counter.clientOf(client)}`;
}

/** All the lines of one queue. Limiters that share a budget share its lines. */
export class Waiting {
  readonly #lines = new Map<string, Line>();
  /** One listener for each signal, since Node warns of more than ten. */
  readonly #bySignal = new WeakMap<AbortSignal, { waiters: Set<Waiter>; listener: () => void }>();
  #count = 0;

  wait(counter: Counter, ask: Ask, { timeout, signal }: Patience): Promise<Decision> {
    if (signal?.aborted) return Promise.reject(signal.reason);
    if (counter.store.closed) return Promise.reject(closed());
    const name = nameOf(counter, ask);
    const line: Line =
      this.#lines.get(name) ?? new Line(() => this.#lines.get(name) === line && this.#lines.delete(name));
    if (line.waiters.size >= MOST_FOR_ONE_KEY || this.#count >= MOST_IN_ALL)
      return Promise.resolve(overload(ask, counter));
    this.#lines.set(name, line);
    return new Promise((resolve, reject) => {
      const timer = timeout === undefined ? undefined : setTimeout(() => line.expire(waiter), timeout + 1);
      // One whose check is out is settled by its answer.
      const onClose = (): unknown => waiter.trying || waiter.fail(closed());
      const leave = (): boolean => {
        if (!line.waiters.has(waiter)) return false;
        this.#count--;
        clearTimeout(timer);
        counter.store.closers.delete(onClose);
        if (signal) this.#unlisten(signal, waiter);
        line.remove(waiter);
        return true;
      };
      const waiter: Waiter = {
        counter,
        ask,
        parts: partNames(ask.parts),
        deadline: performance.now() + (timeout ?? Number.POSITIVE_INFINITY),
        trying: false,
        passedOver: false,
        finish: (decision) => (leave() ? resolve(decision) : counter.undo(decision)),
        fail: (error) => leave() && reject(error),
      };
      this.#count++;
      counter.store.closers.add(onClose);
      if (signal) this.#listen(signal, waiter);
      line.add(waiter);
    });
  }

  /** This process has made room for that key, and for those parts of it. */
  wake(counter: Counter, client: Pick<Ask, "form" | "key" | "parts">): void {
    if (this.#lines.size > 0) this.#lines.get(nameOf(counter, client))?.wake(partNames(client.parts));
  }

  wakeAll(): void {
    for (const line of this.#lines.values()) line.wake();
  }

  #listen(signal: AbortSignal, waiter: Waiter): void {
    const known = this.#bySignal.get(signal);
    if (known) return void known.waiters.add(waiter);
    const waiters = new Set([waiter]);
    const listener = (): void => {
      for (const waiter of waiters) waiter.fail(signal.reason);
    };
    this.#bySignal.set(signal, { waiters, listener });
    signal.addEventListener("abort", listener);
  }

  #unlisten(signal: AbortSignal, waiter: Waiter): void {
    const known = this.#bySignal.get(signal);
    if (!known?.waiters.delete(waiter) || known.waiters.size > 0) return;
    this.#bySignal.delete(signal);
    signal.removeEventListener("abort", known.listener);
  }
}
