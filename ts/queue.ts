// Hands requests to Rust. Those that it cannot answer at once leave for Redis in batches, and get a promise.
import { clearTimeout, setImmediate as realSetImmediate, setTimeout } from "node:timers";
import { announce, describeFault, faultIn, type StoreEvent } from "./diagnostics.js";
import { RateLimitError } from "./errors.js";
import type { Maybe } from "./maybe.js";
import { type Channel, native } from "./native.js";
import type { MemorySettings, RedisSettings } from "./options/store.js";
import { PasswordSource } from "./password.js";
import type { Decision, StoreStats } from "./types.js";
import { type Request, wire } from "./wire.js";

const { MORE_ANSWERS, HAS_EVENTS, HAS_LEASES, HAS_PENDING, SWEEP_EVERY_MS } = native;

/** A batch this full leaves at once, so that Redis works on it while JS makes the next. */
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
  /** How many requests Rust holds for the next exchange. */
  #batched = 0;
  #sweep: NodeJS.Timeout | undefined;
  /** Told when Rust waits for nothing. */
  readonly #onIdle: (() => void)[] = [];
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

  /** It never throws. */
  push(request: Request): Maybe<Answer> {
    const ticket = this.#freeTickets.length > 0 ? (this.#freeTickets.at(-1) as number) : this.#waiting.length;
    let answer: Maybe<Answer> | undefined;
    try {
      // The clock is the user's function, which may itself use the wire.
      const time = this.clock === undefined ? -1 : this.clock();
      wire.write(ticket, request);
      wire.swap(this.#cross, time);
      const isAnswered = wire.takeTicket(ticket);
      answer = isAnswered ? wire.read(request) : this.#promise(ticket, request);
      this.#drain(time);
      if (!isAnswered) this.#batch();
      return answer;
    } catch (error) {
      const failure = this.#rejectAll(error);
      return answer ?? failure;
    }
  }

  #promise(ticket: number, request: Request): Promise<Answer> {
    const answer = new Promise<Answer>(capture);
    this.#freeTickets.pop();
    this.#waiting[ticket] = request;
    this.#settlers[ticket] = captured;
    return answer;
  }

  #batch(): void {
    if (++this.#batched === BATCH) this.#exchange();
    else if (this.#batched === 1) this.#schedule();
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

  /** Gives back what is left of every share. With `untilIdle`, nothing else may be asking, and it waits for all. */
  async endLeases(untilIdle: boolean): Promise<void> {
    this.#channel.endLeases();
    const idle = untilIdle && new Promise<void>((resolve) => this.#onIdle.push(resolve));
    this.#exchange();
    await idle;
  }

  /** Forgets every counter, after all that was asked before. */
  async clear(): Promise<void> {
    if (this.#redis?.sharded) throw notCleared("That needs SCAN, which a sharding proxy does not have");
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
    clearTimeout(this.#sweep);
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

  readonly #sweepLeases = (): void => {
    this.#sweep = undefined;
    this.#exchange();
  };

  /** It runs in promise jobs and native callbacks, where nothing may be thrown. */
  #exchange(): void {
    this.#batched = 0;
    try {
      wire.writeExchange();
      wire.swap(this.#cross, -1);
      if (this.#onIdle.length > 0 && (wire.flags & HAS_PENDING) === 0)
        for (const resolve of this.#onIdle.splice(0)) resolve();
      this.#drain(-1);
    } catch (error) {
      this.#rejectAll(error);
    }
  }

  /** Takes every answer and event that is ready. */
  #drain(time: number): void {
    for (;;) {
      while (wire.hasAnswer) this.#settle(wire.next());
      if ((wire.flags & MORE_ANSWERS) === 0) break;
      wire.writeExchange();
      wire.swap(this.#cross, time);
    }
    if (wire.flags & HAS_LEASES) this.#sweep ??= setTimeout(this.#sweepLeases, SWEEP_EVERY_MS).unref();
    if (wire.flags & HAS_EVENTS) (JSON.parse(this.#channel.takeEvents()) as StoreEvent[]).forEach(announce);
  }

  #settle(ticket: number): void {
    const settle = this.#settlers[ticket] as Settle;
    const answer = wire.read(this.#waiting[ticket] as Request);
    this.#waiting[ticket] = this.#settlers[ticket] = undefined;
    this.#freeTickets.push(ticket);
    settle(answer);
  }

  /** Nobody knows which requests Rust has taken, so all fail, and the queue starts afresh. */
  #rejectAll(error: unknown): Promise<never> {
    const failure = Promise.reject(error);
    failure.catch(() => {});
    for (const settle of this.#settlers.splice(0)) settle?.(failure);
    this.#waiting.length = this.#freeTickets.length = this.#batched = 0;
    this.#channel.abandon();
    for (const resolve of this.#onIdle.splice(0)) resolve();
    return failure;
  }
}
