// With `count`, a charge is provisional until its request has ended. A refusal that such charges cause must not lock
// the client out yet, since they may all be refunded. The lock starts once they are known to be kept.
import type { Ask, Counter } from "../counter.js";
import type { Decision } from "../types.js";
import { Lock, Nothing } from "../wire.js";

/** One client's requests in this process. */
interface Client {
  name: string;
  /** Being checked or being handled. */
  open: number;
  /** Being handled. */
  admitted: number;
  /** Starts the lock that a refusal has held back, by asking again. */
  owed: (() => Promise<void>) | undefined;
}

export class ProvisionalCharges {
  /** An entry lasts as long as its client has requests in flight. */
  readonly #clients = new Map<string, Client>();
  readonly #owners = new WeakMap<Decision, Client>();

  async consume(counter: Counter, ask: Ask): Promise<Decision> {
    const name = `${counter.index} ${counter.clientOf(ask)}`;
    const client = this.#clients.get(name) ?? { name, open: 0, admitted: 0, owed: undefined };
    this.#clients.set(name, client);
    const isAlone = client.open++ === 0;
    try {
      const decision = await counter.consume(ask, isAlone ? Lock : Nothing);
      if (decision.allowed) {
        client.open++;
        client.admitted++;
        this.#owners.set(decision, client);
      } else if (!isAlone) {
        client.owed = async () => counter.undo(await counter.check(ask, Lock));
      }
      return decision;
    } finally {
      this.#leave(client);
    }
  }

  /** The request has ended, and its refund, if it gets one, is on its way. */
  end(decision: Decision): void {
    const client = this.#owners.get(decision);
    if (client === undefined || !this.#owners.delete(decision)) return;
    client.admitted--;
    this.#leave(client);
  }

  #leave(client: Client): void {
    if (--client.open === 0) this.#clients.delete(client.name);
    if (client.admitted > 0) return;
    // It fails only if the store has been closed.
    client.owed?.().catch(() => {});
    client.owed = undefined;
  }
}
