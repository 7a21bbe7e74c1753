// What follows an admitted request: a refund, a correction or the end of its reservation, and the release of its hold. Each happens once.

import { clearTimeout, setImmediate, setTimeout } from "node:timers";
import { guarded } from "../common/hooks.js";
import { after } from "../common/maybe.js";
import { Counter } from "../limiter/counter.js";
import { longestTtl } from "../limiter/options.js";
import { readCosts } from "../options/amounts.js";
import { resultOf } from "../options/read.js";
import type { Decision } from "../types.js";
import type { RequestSettings } from "./options.js";

export class Admission<Req, Outcome> {
  /** Something waits for the handler to end, which may be long after the client has left. */
  readonly outlivesResponse: boolean;
  readonly #ttl: number;
  #answer: { outcome: Outcome; reachedClient: boolean } | undefined;
  #hasEnded = false;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly options: RequestSettings<Req, Outcome>,
    private readonly view: () => Req,
    private readonly decision: Decision,
  ) {
    const { ttls } = options.limit;
    this.outlivesResponse = ttls.length > 0 || options.settle !== undefined;
    this.#ttl = longestTtl(options.limit);
  }

  /** A request whose client left before it had a status keeps its charge, whatever `count` says. */
  answered(outcome: Outcome, reachedClient: boolean): void {
    if (this.#answer) return;
    this.#answer = { outcome, reachedClient };
    if (this.#hasEnded || this.options.settle === undefined) this.#correct(outcome, reachedClient);
  }

  handlerEnded(): void {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    clearTimeout(this.#timer);
    if (this.#answer === undefined) void Counter.closeReservation(this.decision);
    else if (this.options.settle) this.#correct(this.#answer.outcome, this.#answer.reachedClient);
    this.freeSlot();
  }

  /** The work has stopped, as far as anyone can see. `settle` still waits for the handler's end. */
  freeSlot(): void {
    void Counter.release(this.decision);
  }

  /** `settle` runs in the next turn, so that it sees what the body's producer does when it is cancelled. */
  bodyCancelled(): void {
    this.freeSlot();
    setImmediate(() => this.handlerEnded());
  }

  /** The work may go on, so this frees nothing. A handler that never ends is given up after `ttl`. */
  clientLeft(): void {
    if (!this.outlivesResponse) this.handlerEnded();
    else if (!this.#hasEnded) this.#timer ??= setTimeout(() => this.handlerEnded(), this.#ttl).unref();
  }

  #correct(outcome: Outcome, reachedClient: boolean): void {
    const { counts, countsFailures, settle } = this.options;
    const { decision } = this;
    let isFailure = countsFailures;
    const settleAt = (cost: unknown): unknown =>
      cost === undefined ||
      Counter.settle(decision, ({ policy }, charged) => readCosts(resultOf("settle", cost), policy, charged));
    const keep = (): unknown =>
      settle && guarded("settle", undefined, () => after(settle(this.view(), outcome), settleAt));
    const refund = (): unknown => {
      isFailure = false;
      return Counter.refund(decision);
    };
    const counted = (): unknown =>
      after(!reachedClient || counts === undefined || counts(this.view(), outcome), (kept) =>
        kept ? keep() : refund(),
      );
    void guarded("count", undefined, counted).then(() => {
      void Counter.closeReservation(decision);
      Counter.confirm(decision, isFailure);
    });
  }
}
