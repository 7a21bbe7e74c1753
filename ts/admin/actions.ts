// Calls the actions of src/admin. They use the store's own connection, and `stats()` does not count them.
import { announce, describeFault, type Fault } from "../queue/diagnostics.js";
import type { ActionEvent, Queue } from "../queue/queue.js";
import type { OutageMessage } from "../types.js";

/** A variant of `Action` in src/admin/mod.rs, with its fields. */
export interface Action {
  action: string;
  [field: string]: unknown;
}

/** The store failed during an action. */
export class ActionFailed extends Error {
  constructor(
    /** Set if Redis answered with an error. */
    readonly fault: Fault | null,
    readonly mayHaveRun: boolean,
    outage?: Fault,
  ) {
    const cause = fault ?? outage;
    super(cause ? describeFault(cause) : "Redis does not answer in time");
  }
}

export class Actions {
  readonly #waiting = new Map<number, (event: ActionEvent) => void>();
  #started = 0;
  /** Why Redis was last reported down, until it is up again. */
  #outage: Fault | undefined;

  constructor(private readonly queue: Queue) {
    queue.listeners.admin = (event) => this.#waiting.get(event.number)?.(event);
    queue.listeners.down = queue.listeners.up = (event: OutageMessage) => {
      this.#outage = event.type === "down" ? event : undefined;
      announce(event);
    };
  }

  /** It rejects with an `ActionFailed`. Each caller bounds how many it runs at once. */
  async perform<Result>(action: Action, keepsAlive = true): Promise<Result> {
    // The clock is the user's function. If it threw only in the exchange, the action would never start or end.
    this.queue.clock?.();
    const number = ++this.#started;
    const { Ok, Err } = await new Promise<ActionEvent>((resolve) => {
      this.#waiting.set(number, resolve);
      this.queue.use((channel) => {
        if (!channel.startAction(number, JSON.stringify(action), keepsAlive))
          resolve({ type: "admin", number, Err: { fault: null, mayHaveRun: false } });
      });
    });
    this.#waiting.delete(number);
    if (Err) throw new ActionFailed(Err.fault, Err.mayHaveRun, this.#outage);
    return Ok as Result;
  }

  /** When the store has closed, no reply will come. */
  abandon(): void {
    for (const [number, resolve] of this.#waiting)
      resolve({ type: "admin", number, Err: { fault: null, mayHaveRun: true } });
  }
}
