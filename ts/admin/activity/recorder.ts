// What the engine's recorder needs from JS: the keys and labels of heavy clients, and the timer that has activity written.
import { clearTimeout, setTimeout } from "node:timers";
import { native } from "../../binary/native.js";
import { warnOnce } from "../../common/errors.js";
import { describeFault } from "../../queue/diagnostics.js";
import type { HeavyEvent, NoActivityEvent, Queue } from "../../queue/queue.js";
import type { Request } from "../../wire/request.js";
import type { Actions } from "../actions.js";

/** Held as they are now, so that fake timers neither see this one nor stop it. */
const [realSetTimeout, realClearTimeout] = [setTimeout, clearTimeout];
const WRITE_AFTER_MS = 5000;

function warn({ fault }: NoActivityEvent): void {
  const reason = fault
    ? describeFault(fault)
    : `It is kept for ${native.MAX_LIMITERS} limiters at most. Put what varies into the key, and not the name`;
  warnOnce("WARN_RATE_LIMIT_NO_ACTIVITY", `Some activity is not recorded. ${reason}.`);
}

export class Recorder {
  #timer: NodeJS.Timeout | undefined;

  /** Only Redis needs writes, and only until the store closes. A store in memory adds its activity by itself. */
  constructor(
    private readonly queue: Queue,
    private readonly actions: Actions,
    private needsWrites: boolean,
  ) {
    queue.listeners.heavy = (event, request) => request && this.#name(event, request);
    queue.listeners.noActivity = warn;
  }

  /** Writes all that this process has counted. It never rejects. */
  async flush(keepsAlive = true): Promise<void> {
    if (!this.needsWrites) return;
    const isDone = await this.actions.perform({ action: "flushActivity" }, keepsAlive).catch(() => true);
    if (!isDone) this.#writeSoon();
  }

  /** Drops what is unsent, and resolves when nothing is on its way. It never rejects. */
  async forget(): Promise<void> {
    await this.actions.perform({ action: "forgetActivity" }).catch(() => {});
  }

  stop(): void {
    this.needsWrites = false;
    realClearTimeout(this.#timer);
  }

  #name({ tally, busy, refused }: HeavyEvent, request: Request): void {
    const { target, form, key } = request;
    this.#writeSoon();
    this.queue.setUp((channel) => {
      const id = channel.nameClient(tally, busy, refused, target.index, form, key);
      if (id) target.label(request, (label) => channel.labelClient(tally, id, label));
    });
  }

  #writeSoon(): void {
    if (!this.needsWrites) return;
    this.#timer ??= realSetTimeout(() => {
      this.#timer = undefined;
      // A connection that has closed is left for the next check to open, so that activity starts no outage.
      if (this.queue.stats().connection !== "idle") void this.flush(false);
    }, WRITE_AFTER_MS).unref();
  }
}
