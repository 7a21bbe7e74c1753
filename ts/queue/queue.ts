// Hands requests to Rust. Those that it cannot answer at once leave for Redis in batches, and get a promise.
import { setImmediate as realSetImmediate } from "node:timers";
import { setTimeout as realSleep } from "node:timers/promises";
import { type Channel, native } from "../binary/native.js";
import { RateLimitError } from "../common/errors.js";
import type { Maybe } from "../common/maybe.js";
import { PasswordSource } from "../common/password.js";
import type { MemorySettings, RedisSettings } from "../options/store.js";
import type { StoreStats } from "../types.js";
import { Op, type ReachedThreshold, type Request } from "../wire/request.js";
import { type Answer, NO_TIME, wire } from "../wire/wire.js";
import { announce, describeFault, type Fault, faultIn, type StoreEvent } from "./diagnostics.js";
import { Timer } from "./timer.js";

const { MoreAnswers, HasEvents, HasPending, HasUnsent, KeepsAlive } = native.Flag;
const { Acquire } = Op;

/** A batch this full leaves at once, so that Redis works on it while JS makes the next. */
const BATCH = 64;

/** When nothing is out, a batch leaves in a promise job, which is the one thing that fake timers leave alone. */
const SOON = Promise.resolve();
/** While a batch is out, the next gathers until the end of the loop's turn, or until that one's answers come. */
const atEndOfTurn = realSetImmediate;

/** Held as it is now, since fake timers replace the module's. */
const sleep = realSleep;
/** While a store closes, the charges that Redis has not confirmed are sent this often. */
const RESEND_MS = 50;
const CHARGES_AWAITED_MS = 500;

/** src/event.rs says what the fields of these are. */
export interface HeavyEvent {
  type: "heavy";
  ticket: number;
  tally: number;
  busy: number | null;
  refused: number | null;
}

export interface NoActivityEvent {
  type: "noActivity";
  fault: Fault | null;
}

export interface ActionEvent {
  type: "admin";
  number: number;
  Ok?: unknown;
  Err?: { fault: Fault | null; mayHaveRun: boolean };
}

type EngineEvent =
  | StoreEvent
  | HeavyEvent
  | NoActivityEvent
  | ActionEvent
  | ({ type: "threshold"; ticket: number; claim: number | null } & ReachedThreshold)
  | { type: "claim"; claim: number; isGranted: boolean }
  | { type: "ledgerDue" };
type Listener<Event> = (event: Event, request: Request | undefined) => void;
/** An event that has no listener is announced. */
type Listeners = { [Event in EngineEvent as Event["type"]]?: Listener<Event> };
type Settle = (answer: Answer | Promise<never>) => void;

/** The executor that `push` reuses, so that a check allocates no closure. */
let captured: Settle;
const capture = (settle: Settle): void => {
  captured = settle;
};

const nobody: Settle = () => {};
const writeExchange = (): void => wire.writeExchange();

export const notCleared = (reason: string): Error =>
  new RateLimitError("ERR_RATE_LIMIT_NOT_CLEARED", `The store was not cleared. ${reason}.`);

const limiters = new FinalizationRegistry<[Channel, number]>(([channel, index]) =>
  channel.removeLimiter(index),
);

export class Queue {
  /** A test's, in place of the real one. */
  readonly clock: (() => number) | undefined;
  readonly listeners: Listeners = {
    threshold: (event, request) => request?.target.onThreshold(request, event),
  };
  readonly #redis: RedisSettings | undefined;
  /** In memory, a check that a ledger is to get sets a timer within its call. */
  readonly #checksSetTimers: boolean;
  readonly #channel: Channel;
  readonly #passwords: PasswordSource | undefined;
  readonly #cross: () => void;
  /** By ticket. Rust bounds how many there are, by refusing what is past its limit. */
  readonly #waiting: (Request | undefined)[] = [];
  readonly #settlers: (Settle | undefined)[] = [];
  readonly #freeTickets: number[] = [];
  /** Answers that came before their promises were made. */
  readonly #early = new Map<Request, Answer | Promise<never>>();
  /** How many requests Rust holds for the next exchange. */
  #batched = 0;
  /** Whether the last exchange left requests with Redis. */
  #isOut = false;
  readonly timer = new Timer((time) => this.#exchange(time));
  /** Called when Rust waits for nothing. */
  readonly #onIdle: (() => void)[] = [];
  #leavesSoon = false;
  #leavesAtEndOfTurn = false;

  /** With `redis`, `maxKeys` bounds what is counted here during an outage. */
  constructor({ maxKeys, clock, ledger }: MemorySettings, redis?: RedisSettings) {
    this.#checksSetTimers = ledger !== undefined && redis === undefined;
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

  /** For a call that leaves the engine nothing to do. */
  setUp<Result>(work: (channel: Channel) => Result): Result {
    return work(this.#channel);
  }

  /** For any other call. */
  use<Result>(work: (channel: Channel) => Result): Result {
    const result = work(this.#channel);
    this.#exchange();
    return result;
  }

  /** By the clock of a store in memory. */
  now(): number {
    return this.clock?.() ?? native.now();
  }

  /** It never throws. */
  push(request: Request): Maybe<Answer> {
    let answer: Maybe<Answer> | undefined;
    try {
      // The clock is the user's function, which may itself use the wire.
      const clock = this.clock === undefined ? NO_TIME : this.clock();
      const isUntimed = request.op === Acquire && !request.target.hasHolds && !this.#checksSetTimers;
      const time = isUntimed ? NO_TIME : this.timer.now();
      const free = this.#freeTickets;
      const ticket = free.length > 0 ? (free[free.length - 1] as number) : this.#waiting.length;
      wire.write(ticket, request);
      wire.swap(this.#cross, clock, time);
      const { flags } = wire;
      // An event may be about this very request, which must then be found by its ticket.
      if (wire.hasAnswer && wire.ticket === ticket && (flags & HasEvents) === 0) answer = wire.read(request);
      else this.#waiting[free.pop() ?? ticket] = request;
      if (this.#hasNews(flags)) this.#takeNews(clock, time);
      answer ??= this.#promise(ticket, request);
      if (flags & HasUnsent) this.#batch();
      return answer;
    } catch (error) {
      const failure = this.#rejectAll(error);
      this.#early.delete(request);
      return answer ?? failure;
    }
  }

  /** For a request that gets no answer. What follows from it is done in a later promise job, after others of its kind. */
  notify(request: Request): void {
    this.#call(this.timer.now(), () => wire.write(0, request));
    this.#batched++;
    this.#flushInJob();
  }

  /** A promise hook may call a limiter, which may answer this very request. */
  #promise(ticket: number, request: Request): Maybe<Answer> {
    const promise = new Promise<Answer>(capture);
    const early = this.#early.size > 0 ? this.#early.get(request) : undefined;
    if (early === undefined) this.#settlers[ticket] = captured;
    else this.#early.delete(request);
    return early ?? promise;
  }

  #batch(): void {
    if (++this.#batched === BATCH) this.#exchange();
    else if (this.#batched > 1) return;
    else if (!this.#isOut) this.#flushInJob();
    else if (!this.#leavesAtEndOfTurn) {
      this.#leavesAtEndOfTurn = true;
      atEndOfTurn(this.#flushAtEndOfTurn);
    }
  }

  /** Resolves when all that is pending now has been answered. Of the waiters, only this handle's count. */
  async settled(handle?: number): Promise<void> {
    const counts = (request?: Request): boolean =>
      request?.op !== Op.Wait || request.target.handle === handle;
    const pending = this.#settlers.map(
      (settle, ticket) =>
        settle &&
        counts(this.#waiting[ticket]) &&
        new Promise<void>((done) => {
          this.#settlers[ticket] = (answer) => done(settle(answer));
        }),
    );
    await Promise.all(pending);
  }

  /** The first step of closing a handle. A waiter whose check is in flight gets its answer. */
  endWaits(handle: number): Promise<void> {
    this.#channel.endWaits(handle);
    this.#exchange();
    return this.settled(handle);
  }

  /** The last step. With `untilIdle`, no other handle is open, and it waits for all that the engine has sent. */
  async closeHandle(handle: number, untilIdle: boolean): Promise<void> {
    this.#channel.closeHandle(handle);
    const idle = untilIdle && new Promise<void>((resolve) => this.#onIdle.push(resolve));
    this.#exchange();
    await idle;
  }

  /** After the last handle has closed. It goes on sending the unconfirmed charges. */
  async sendUnconfirmed(handle: number, patienceMs: number): Promise<void> {
    const until = this.timer.now() + patienceMs;
    for (let slept = 0; slept < patienceMs && this.timer.now() < until; slept += RESEND_MS) {
      if (!this.#channel.hasUnconfirmed()) break;
      await sleep(RESEND_MS);
      await this.closeHandle(handle, true);
    }
  }

  /** Reports the unconfirmed charges, which will not be sent again. */
  giveUp(): void {
    this.#channel.giveUp();
    for (const deliver of this.#takeEvents()) deliver();
  }

  /** Forgets every counter, after all that was asked before. `forget` drops the activity that is on its way to Redis. */
  async clear(forget: () => Promise<void>): Promise<void> {
    if (this.#redis?.sharded) throw notCleared("That needs SCAN, which a sharding proxy does not have");
    try {
      if (this.#redis) {
        await Promise.all([this.settled(), this.#charged()]).then(forget);
        await this.#channel.clearRedis(this.#redis.json);
      }
    } catch (error) {
      throw notCleared(describeFault(faultIn(error)));
    } finally {
      void forget();
      this.#channel.clear();
      this.#exchange();
    }
  }

  /** Resolves when the charges of estimates have reached Redis. While more keep coming, it gives up. */
  async #charged(): Promise<void> {
    for (let slept = 0; slept < CHARGES_AWAITED_MS && this.#channel.sendCharges(); slept++) {
      this.#exchange();
      await sleep(1);
    }
  }

  close(): void {
    this.timer.set(NO_TIME, false);
    this.#passwords?.stop();
    this.#channel.close();
  }

  stats(): StoreStats {
    return JSON.parse(this.#channel.stats());
  }

  #flushInJob(): void {
    if (this.#leavesSoon) return;
    this.#leavesSoon = true;
    SOON.then(this.#flushSoon);
  }

  readonly #flushSoon = (): void => {
    this.#leavesSoon = false;
    if (this.#batched > 0) this.#exchange();
  };

  readonly #flushAtEndOfTurn = (): void => {
    this.#leavesAtEndOfTurn = false;
    if (this.#batched > 0) this.#exchange();
  };

  #exchange(time = this.timer.now()): void {
    this.#batched = 0;
    this.#call(time, writeExchange);
  }

  /** It runs in promise jobs, timers and native callbacks, where nothing may be thrown. */
  #call(time: number, write: () => void): void {
    try {
      const clock = this.clock === undefined ? NO_TIME : this.clock();
      write();
      wire.swap(this.#cross, clock, time);
      this.#takeNews(clock, time);
    } catch (error) {
      this.#rejectAll(error);
    }
  }

  #hasNews(flags: number): boolean {
    const keepsAlive = (flags & KeepsAlive) !== 0;
    return (
      wire.hasAnswer ||
      (flags & (MoreAnswers | HasEvents)) !== 0 ||
      !this.timer.isSet(wire.deadline, keepsAlive)
    );
  }

  /** It reads all answers before it acts on any. To resolve a promise or set a timer can run hooks that use the wire. */
  #takeNews(clock: number, time: number): void {
    const settlers: Settle[] = [];
    const answers: Answer[] = [];
    let events: (() => void)[] | undefined;
    try {
      for (;;) {
        if (wire.flags & HasEvents) events = [...(events ?? []), ...this.#takeEvents()];
        while (wire.hasAnswer) {
          const { ticket } = wire;
          const request = this.#waiting[ticket] as Request;
          const answer = wire.read(request);
          answers.push(answer);
          settlers.push(this.#takeSettler(ticket, request, answer));
        }
        if ((wire.flags & MoreAnswers) === 0) break;
        writeExchange();
        wire.swap(this.#cross, clock, time);
      }
      const { flags, deadline } = wire;
      if ((flags & HasUnsent) === 0) this.#isOut = (flags & HasPending) !== 0;
      this.timer.set(deadline, (flags & KeepsAlive) !== 0);
      if ((flags & HasPending) === 0 && this.#onIdle.length > 0) this.#notifyIdle();
      for (const deliver of events ?? []) deliver();
    } finally {
      for (let next = 0; next < settlers.length; next++) (settlers[next] as Settle)(answers[next] as Answer);
    }
  }

  /** Each as a function that delivers it. An event's request is looked up now, before its answer frees the ticket. */
  #takeEvents(): (() => void)[] {
    const events: EngineEvent[] = JSON.parse(this.#channel.takeEvents());
    return events.map((event) => {
      const request = "ticket" in event ? this.#waiting[event.ticket] : undefined;
      const listener = (this.listeners[event.type] ?? announce) as Listener<EngineEvent>;
      return () => listener(event, request);
    });
  }

  /** Frees the ticket. If it has no promise yet, its answer is kept for `push`. */
  #takeSettler(ticket: number, request: Request, answer: Answer): Settle {
    const settle = this.#settlers[ticket];
    if (settle === undefined) this.#early.set(request, answer);
    this.#waiting[ticket] = this.#settlers[ticket] = undefined;
    this.#freeTickets.push(ticket);
    return settle ?? nobody;
  }

  #notifyIdle(): void {
    for (const resolve of this.#onIdle.splice(0)) resolve();
  }

  /** Nobody knows which requests Rust has taken, so all fail, and the queue starts afresh. */
  #rejectAll(error: unknown): Promise<never> {
    const failure = Promise.reject(error);
    failure.catch(() => {});
    const settlers = this.#settlers.splice(0);
    for (const [ticket, request] of this.#waiting.splice(0).entries())
      if (request && !settlers[ticket]) this.#early.set(request, failure);
    this.#freeTickets.length = this.#batched = 0;
    this.#channel.abandon();
    for (const settle of settlers) settle?.(failure);
    this.#notifyIdle();
    return failure;
  }
}
