// Hands operations to Rust in batches, and settles their promises from its answers.
import { setImmediate as realSetImmediate } from "node:timers";
import { announce, type StoreEvent } from "./diagnostics.js";
import { type Channel, native } from "./native.js";
import { Receipt } from "./receipt.js";
import type { Decision, StoreStats } from "./types.js";
import { Action, HAS_EVENTS, MORE_ANSWERS, type Operation, Wire } from "./wire.js";

/** A batch this full leaves at once, so that Redis works on it while JS writes the next. */
const BATCH = 64;

/** When nothing is out, a batch leaves in a promise job, which is the one thing that fake timers leave alone. */
const SOON = Promise.resolve();
/** While a batch is out, the next gathers until the end of the loop's turn, or until that one's answers come. */
const atEndOfTurn = realSetImmediate;

export type Answer = Decision | boolean;
type Settle = (answer: Answer | Promise<never>) => void;

/** The executor that `push` reuses, so that a check allocates no closure. */
let captured: Settle;
const capture = (settle: Settle): void => {
  captured = settle;
};

const limiters = new FinalizationRegistry<[Channel, number]>(([channel, index]) =>
  channel.removeLimiter(index),
);

export class Queue {
  /** How many resets have been asked for. It orders them against the checks that may be refunded. */
  resets = 0;
  readonly #wire = new Wire(BATCH);
  readonly #channel: Channel;
  readonly #cross: () => void;
  /** By ticket. Rust bounds how many there are, by refusing what is past its limit. */
  readonly #waiting: (Operation | undefined)[] = [];
  readonly #settlers: (Settle | undefined)[] = [];
  readonly #freeTickets: number[] = [];
  #leavesSoon = false;
  #leavesAtEndOfTurn = false;

  /** With `redisOptions`, `maxKeys` bounds what is counted here during an outage. */
  constructor(maxKeys: number, redisOptions?: string) {
    const { operations, text, answers } = this.#wire;
    this.#channel = new native.Channel(maxKeys, operations, text, answers);
    this.#cross = this.#channel.exchanger();
    if (redisOptions !== undefined) this.#channel.connect(redisOptions, () => this.#exchange());
  }

  /** The index that operations name the limiter by, for as long as `owner` lives. */
  addLimiter(owner: object, options: object): number {
    const index = this.#channel.addLimiter(JSON.stringify(options));
    limiters.register(owner, [this.#channel, index]);
    return index;
  }

  push(operation: Operation): Promise<Answer> {
    const wire = this.#wire;
    if (!wire.fits(operation.key)) this.#exchange();
    const ticket = this.#freeTickets.pop() ?? this.#waiting.length;
    const answer = new Promise<Answer>(capture);
    this.#waiting[ticket] = operation;
    this.#settlers[ticket] = captured;
    wire.write(ticket, operation);
    if (wire.count === BATCH) {
      this.#exchange();
    } else if (wire.count === 1) {
      this.#schedule();
    }
    return answer;
  }

  /** Resolves when all that is pending now has been answered. */
  async settled(): Promise<void> {
    const pending = this.#settlers.map(
      (settle, ticket) =>
        settle &&
        new Promise<void>((done) => {
          this.#settlers[ticket] = (answer) => done(settle(answer));
        }),
    );
    await Promise.all(pending);
  }

  close(): void {
    this.#channel.close();
  }

  stats(): StoreStats {
    return JSON.parse(this.#channel.stats());
  }

  #schedule(): void {
    const out = this.#waiting.length - this.#freeTickets.length > this.#wire.count;
    if (out && !this.#leavesAtEndOfTurn) {
      this.#leavesAtEndOfTurn = true;
      atEndOfTurn(this.#flushAtEndOfTurn);
    } else if (!out && !this.#leavesSoon) {
      this.#leavesSoon = true;
      SOON.then(this.#flushSoon);
    }
  }

  readonly #flushSoon = (): void => {
    this.#leavesSoon = false;
    if (this.#wire.count > 0) this.#exchange();
  };

  readonly #flushAtEndOfTurn = (): void => {
    this.#leavesAtEndOfTurn = false;
    if (this.#wire.count > 0) this.#exchange();
  };

  /** It runs in promise jobs and native callbacks, where nothing may be thrown. */
  #exchange(): void {
    const wire = this.#wire;
    try {
      let result: number;
      do {
        result = wire.swap(this.#cross);
        this.#settle(result & (MORE_ANSWERS - 1));
      } while (result & MORE_ANSWERS);
      if (result & HAS_EVENTS) (JSON.parse(this.#channel.takeEvents()) as StoreEvent[]).forEach(announce);
    } catch (error) {
      const failure = Promise.reject(error);
      failure.catch(() => {});
      for (const settle of this.#settlers) settle?.(failure);
    }
  }

  #settle(numbers: number): void {
    const wire = this.#wire;
    while (wire.position <= numbers) {
      const ticket = wire.next();
      const settle = this.#settlers[ticket] as Settle;
      const operation = this.#waiting[ticket] as Operation;
      const answer = wire.read(operation);
      if (operation.action === Action.consume && (answer as Decision).allowed)
        new Receipt(answer as Decision, operation);
      this.#waiting[ticket] = this.#settlers[ticket] = undefined;
      this.#freeTickets.push(ticket);
      settle(answer);
    }
  }
}
