// Takes the engine's batches to a ledger, and brings its answers back. src/engine/accounts/journal.rs decides what leaves when.
import { setTimeout } from "node:timers/promises";
import { reasonOf, report } from "../common/errors.js";
import type { LedgerSettings } from "../options/store.js";
import type { Queue } from "../queue/queue.js";

/** Held as it is now, since fake timers replace the module's. */
const sleep = setTimeout;
/** While a store closes, a write that has failed is tried again this often. */
const RETRY_MS = 200;

function reportRedisLoss(loss: string): void {
  report(
    "WARN_RATE_LIMIT_DATA_LOST",
    `${loss}. That changes no invoice, and the ledger puts back what Redis lacks at each client's next use.`,
  );
}

export class LedgerLink {
  /** The write that is on its way. It says whether the ledger has answered, and never rejects. */
  #writing: Promise<boolean> | undefined;
  #downSince: number | undefined;
  #isClosed = false;
  /** Calls of `onThreshold` that wait for the ledger, by their claim. The engine bounds how many there are. */
  readonly #held = new Map<number, () => void>();

  constructor(
    private readonly queue: Queue,
    private readonly settings: LedgerSettings,
  ) {
    const { prefix, hashKeys } = settings;
    queue.setUp((channel) => channel.keepLedger(JSON.stringify({ prefix, hashKeys })));
    queue.listeners.ledgerDue = () => {
      this.#writing = this.#write();
    };
    queue.listeners.threshold = (event, request) => {
      const call = (): void => request?.target.onThreshold(request, event);
      if (event.claim === null) call();
      else this.#held.set(event.claim, call);
    };
    queue.listeners.claim = ({ claim, isGranted }) => {
      if (isGranted) this.#held.get(claim)?.();
      this.#held.delete(claim);
    };
    // With a ledger, what Redis has missed or lost is still billed, and needs no `restore`.
    queue.listeners.lost = ({ charged, refunded }) =>
      reportRedisLoss(`Redis may have missed quota charges of ${charged} units, and refunds of ${refunded}`);
    queue.listeners.countsLost = ({ accounts }) =>
      reportRedisLoss(`Redis has lost the count of ${accounts === 1 ? "1 quota" : `${accounts} quotas`}`);
  }

  /** Writes what was charged before this call. If that fails it tries again until `deadline`, which is on the queue's timer. */
  async flush(deadline: number, isLast: boolean): Promise<void> {
    let batches: number | undefined;
    for (;;) {
      const left = this.queue.use((channel) => channel.hurryLedger());
      // Other handles may go on charging, so this waits for no more batches than there are now.
      batches = isLast ? left : Math.min(batches ?? left, left);
      if (batches === 0) return;
      if (await this.#writing) batches--;
      else if (this.queue.timer.now() < deadline) await sleep(RETRY_MS);
      else return;
    }
  }

  close(): void {
    this.#isClosed = true;
    this.#held.clear();
  }

  async #write(): Promise<boolean> {
    // A check that is answered within its call may have brought the event, and must not wait for the batch to be made.
    await Promise.resolve();
    const batch = this.queue.setUp((channel) => channel.ledgerBatch());
    if (batch === null) return false;
    let reply: string | undefined;
    try {
      reply = await this.settings.ledger.record(batch);
      this.#noteUp();
    } catch (error) {
      this.#noteDown(error);
    }
    return !this.#isClosed && this.queue.use((channel) => channel.ledgerAnswered(reply));
  }

  #noteDown(error: unknown): void {
    if (this.#downSince !== undefined || this.#isClosed) return;
    this.#downSince = this.queue.timer.now();
    report(
      "WARN_RATE_LIMIT_LEDGER_DOWN",
      `${reasonOf(error)} Checks go on, and their totals wait in this process.`,
    );
  }

  #noteUp(): void {
    if (this.#downSince === undefined) return;
    const seconds = ((this.queue.timer.now() - this.#downSince) / 1000).toFixed(1);
    this.#downSince = undefined;
    report("WARN_RATE_LIMIT_LEDGER_UP", `The ledger takes writes again, after ${seconds} s.`);
  }
}
