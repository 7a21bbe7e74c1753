// A store's one timer, and the clock that the engine's deadlines are on. Fake timers move both.
import { clearTimeout, setTimeout } from "node:timers";
import { NO_TIME } from "../wire/wire.js";

/** A real timer fires up to this early. One that is earlier is fake, and has skipped the time between. */
const EARLIEST_MS = 2;

const realSetTimeout = setTimeout;

export class Timer {
  #due = NO_TIME;
  #keepsAlive = false;
  #timeout: NodeJS.Timeout | undefined;
  #time = 0;
  #lastRead = 0;

  constructor(private readonly onDue: (time: number) => void) {}

  /** It never goes back, even when a test replaces `performance.now`. */
  now(): number {
    const read = performance.now();
    this.#time += Math.max(read - this.#lastRead, 0);
    this.#lastRead = read;
    return this.#time;
  }

  isSet(due: number, keepsAlive: boolean): boolean {
    return due === this.#due && keepsAlive === this.#keepsAlive;
  }

  /** `NO_TIME` stops it. */
  set(due: number, keepsAlive: boolean): void {
    if (this.isSet(due, keepsAlive)) return;
    clearTimeout(this.#timeout);
    this.#due = due;
    this.#keepsAlive = keepsAlive;
    if (due === NO_TIME) return;
    const timeout = setTimeout(this.#fire, Math.max(1, Math.round(due - this.now())));
    if (!keepsAlive) timeout.unref();
    // An async hook may have set it again meanwhile.
    if (this.isSet(due, keepsAlive)) this.#timeout = timeout;
    else clearTimeout(timeout);
  }

  /**
   * Some fake timers leave `performance.now` alone, so only a timer that fires shows how far they have moved. Under
   * those, a wait's timeout gets a timer of its own. It returns the function that stops it.
   */
  followFakes(delay: number): (() => void) | undefined {
    if (setTimeout === realSetTimeout) return undefined;
    const due = this.now() + delay;
    const timeout = setTimeout(() => this.#reach(due), delay);
    return () => clearTimeout(timeout);
  }

  readonly #fire = (): void => {
    const due = this.#due;
    this.#due = NO_TIME;
    this.#reach(due);
  };

  #reach(due: number): void {
    if (due - this.now() > EARLIEST_MS) this.#time = due;
    this.onDue(Math.max(due, this.#time));
  }
}
