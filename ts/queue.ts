// Hands requests to Rust in batches, and settles their promises from its answers.
import { setImmediate as realSetImmediate } from "node:timers";
import { announce, describeFault, faultIn, type StoreEvent } from "./diagnostics.js";
import { RateLimitError } from "./errors.js";
import { type Channel, native } from "./native.js";
import type { MemorySettings, RedisSettings } from "./options/store.js";
import { PasswordSource } from "./password.js";
import type { Decision, StoreStats } from "./types.js";
import { BATCH, LONGEST_KEY, type Request, wire } from "./wire.js";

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

const notCleared = (reason: string): Error =>
  new RateLimitError("ERR_RATE_LIMIT_NOT_CLEARED", `The store was not cleared. ${reason}.`);

const limiters = new FinalizationRegistry<[Channel, number]>(([channel, index]) =>
  channel.removeLimiter(index),
);

export class Queue {
  /** How many resets have been asked for. It orders them against the checks that may be refunded. */
  resets = 0;
  /** A test's, in place of the real one. */
  readonly clock: (() => number) | undefined;
  readonly #redis: RedisSettings | undefined;
  readonly #channel: Channel;
  readonly #passwords: PasswordSource | undefined;
  readonly #cross: () => void;
  /** By ticket. Rust bounds how many there are, by refusing what is past its limit. */
  readonly #waiting: (Request | undefined)[] = [];
  readonly #settlers: (Settle | undefined)[] = [];
  readonly #freeTickets: number[] = [];
  /** The tickets of the next batch, and the length of their keys. */
  readonly #batch = new Uint32Array(BATCH);
  #batched = 0;
  #keyUnits = 0;
  #leavesSoon = false;
  #leavesAtEndOfTurn = false;

  /** With `redis`, `maxKeys` bounds what is counted here during an outage. */
  constructor({ maxKeys, clock }: MemorySettings, redis?: RedisSettings) {
    this.clock = clock;
    this.#redis = redis;
    const passwords =
      redis?.password &&
      new PasswordSource(redis.password, (text, failed) => this.#channel.givePassword(text, failed));
    const { requests, text, answers } = wire;
    const askPassword = passwords && ((): void => void passwords.ask());
    this.#channel = new native.Channel(
      requests,
      text,
      answers,
      maxKeys,
      redis?.json,
      () => this.#exchange(),
      askPassword,
    );
    this.#passwords = passwords;
    this.#cross = this.#channel.exchanger();
  }

  /** The index that requests name the limiter by, for as long as `owner` lives. */
  addLimiter(owner: object, options: object): number {
    const index = this.#channel.addLimiter(JSON.stringify(options));
    limiters.register(owner, [this.#channel, index]);
    return index;
  }

  push(request: Request): Promise<Answer> {
    if (this.#keyUnits + request.key.length > LONGEST_KEY) this.#exchange();
    const ticket = this.#freeTickets.pop() ?? this.#waiting.length;
    const answer = new Promise<Answer>(capture);
    this.#waiting[ticket] = request;
    this.#settlers[ticket] = captured;
    this.#batch[this.#batched++] = ticket;
    this.#keyUnits += request.key.length;
    if (this.#batched === BATCH) {
      this.#exchange();
    } else if (this.#batched === 1) {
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

  /** Forgets every counter, after all that was asked before. */
  async clear(): Promise<void> {
    if (this.#redis?.sharded) throw notCleared("That needs SCAN, which a sharding proxy does not have");
    if (this.#batched > 0) this.#exchange();
    try {
      if (this.#redis)
        await this.settled().then(() => this.#redis && this.#channel.clearRedis(this.#redis.json));
    } catch (error) {
      throw notCleared(describeFault(faultIn(error)));
    } finally {
      this.#channel.clear(++this.resets);
    }
  }

  close(): void {
    this.#passwords?.stop();
    this.#channel.close();
  }

  stats(): StoreStats {
    return JSON.parse(this.#channel.stats());
  }

  #schedule(): void {
    const out = this.#waiting.length - this.#freeTickets.length > this.#batched;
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
    if (this.#batched > 0) this.#exchange();
  };

  readonly #flushAtEndOfTurn = (): void => {
    this.#leavesAtEndOfTurn = false;
    if (this.#batched > 0) this.#exchange();
  };

  /** It runs in promise jobs and native callbacks, where nothing may be thrown. */
  #exchange(): void {
    try {
      const time = this.clock?.() ?? -1;
      for (let place = 0; place < this.#batched; place++) {
        const ticket = this.#batch[place] as number;
        wire.write(ticket, this.#waiting[ticket] as Request);
      }
      this.#batched = this.#keyUnits = 0;
      do {
        wire.swap(this.#cross, time);
        while (wire.hasAnswer) this.#settle(wire.next());
      } while (wire.overflowed);
      if (wire.hasEvents) (JSON.parse(this.#channel.takeEvents()) as StoreEvent[]).forEach(announce);
    } catch (error) {
      this.#rejectAll(error);
    }
  }

  #settle(ticket: number): void {
    const settle = this.#settlers[ticket] as Settle;
    const answer = wire.read(this.#waiting[ticket] as Request);
    this.#waiting[ticket] = this.#settlers[ticket] = undefined;
    this.#freeTickets.push(ticket);
    settle(answer);
  }

  /** Nobody knows which requests Rust has taken, so all fail, and the queue starts afresh. */
  #rejectAll(error: unknown): void {
    const failure = Promise.reject(error);
    failure.catch(() => {});
    for (const settle of this.#settlers.splice(0)) settle?.(failure);
    this.#waiting.length = this.#freeTickets.length = this.#batched = this.#keyUnits = 0;
    this.#channel.abandon();
  }
}
