// Calls to Redis that are about no client. They go over the store's own connection, and `stats()` does not count them.
import { announce, describeFault, type Fault } from "./diagnostics.js";
import type { ErrandEvent, Queue } from "./queue.js";
import type { OutageMessage } from "./types.js";

export class ErrandFailed extends Error {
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

export class Errands {
  readonly #waiting = new Map<number, (event: ErrandEvent) => void>();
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

  /** It rejects with an `ErrandFailed`. Each caller bounds how many it runs at once. */
  async run(script: "rules" | "activity" | "client", keys: string[], args: (string | Buffer)[], keepsAlive = true): Promise<Buffer> {
    const number = ++this.#started;
    const bytes = args.map((each) => Buffer.from(each).toString("hex"));
    const action = JSON.stringify({ action: "script", script, keys, arguments: bytes });
    const { Ok, Err } = await new Promise<ErrandEvent>((resolve) => {
      this.#waiting.set(number, resolve);
      this.queue.use((channel) => {
        if (!channel.startAction(number, action, keepsAlive))
          resolve({ type: "admin", number, Err: { fault: null, mayHaveRun: false } });
      });
    });
    this.#waiting.delete(number);
    if (Err) throw new ErrandFailed(Err.fault, Err.mayHaveRun, this.#outage);
    return Buffer.from(String(Ok), "hex");
  }

  /** When the store has closed, no reply will come. */
  abandon(): void {
    for (const [number, resolve] of this.#waiting)
      resolve({ type: "admin", number, Err: { fault: null, mayHaveRun: true } });
  }
}

/** Enough to hide the round trip, and too few to delay the checks that share the connection. */
const AT_ONCE = 8;

export async function fewAtOnce<Item, Result>(
  items: readonly Item[],
  work: (item: Item) => Promise<Result>,
): Promise<Result[]> {
  const results: Result[] = [];
  for (let next = 0; next < items.length; next += AT_ONCE)
    results.push(...(await Promise.all(items.slice(next, next + AT_ONCE).map(work))));
  return results;
}
