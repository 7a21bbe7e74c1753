// What only JS can know of a store's holds: that a decision was dropped unreleased, and when the last is released.
import { clearTimeout, setTimeout } from "node:timers";
import { shown, warnOnce } from "../common/errors.js";

const unreleased = new FinalizationRegistry<() => void>((onDropped) => onDropped());

export class Holds {
  #count = 0;
  #onLast: (() => void) | undefined;

  /** `abandon` is called if the decision is garbage collected first. */
  add(decision: object, receipt: object, limiter: string, abandon: () => void): void {
    this.#count++;
    unreleased.register(decision, this.#dropped.bind(this, limiter, abandon), receipt);
  }

  /** False if there is no such hold, or no longer. */
  delete(receipt: object): boolean {
    if (!unreleased.unregister(receipt)) return false;
    this.#end();
    return true;
  }

  /** Resolves when there are none, or after `timeoutMs`. It keeps the process alive meanwhile. */
  async released(timeoutMs: number): Promise<void> {
    if (this.#count === 0 || timeoutMs === 0) return;
    let timer: NodeJS.Timeout | undefined;
    await new Promise<void>((resolve) => {
      this.#onLast = resolve;
      timer = setTimeout(resolve, timeoutMs);
    });
    clearTimeout(timer);
  }

  /** Those that are left no longer matter, so none is warned of. */
  close(): void {
    this.#count = 0;
  }

  #end(): void {
    if (--this.#count === 0) this.#onLast?.();
  }

  #dropped(limiter: string, abandon: () => void): void {
    if (this.#count <= 0) return;
    abandon();
    this.#end();
    const message = `A hold of the limiter ${shown(limiter)} was dropped unreleased, so its slot is taken until its ttl ends.`;
    warnOnce(
      "WARN_RATE_LIMIT_HOLD_DROPPED",
      `${message} Call release in a finally block, or use run.`,
      limiter,
    );
  }
}
