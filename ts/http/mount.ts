// What all hosts but Cooper have in common: a response with a status and headers, and a fixed order of loading.

import { isTooLarge, reasonOf } from "../common/errors.js";
import { andThen, type Maybe } from "../common/maybe.js";
import type { Ask, Counter } from "../limiter/counter.js";
import type { Decision, HttpOutcome, Metered } from "../types.js";
import type { Admission } from "./admission.js";
import { Gate, type Host, HungUp } from "./gate.js";
import {
  badRequest,
  contentOf,
  type HeaderAccess,
  RateLimitHeaders,
  type Refusal,
  refusal,
} from "./response.js";
import { Unnamed } from "./unnamed.js";

export interface Framework<Req, Res> extends Omit<Host<Req>, "view">, HeaderAccess<Res> {}

/** What to do with a request. */
export interface Verdict {
  /** Send this, and do not run the route's handler. */
  refusal: Refusal | undefined;
  /** The user's `handler` answers in the refusal's place. It takes the host's arguments, and adds the decision. */
  handle?: (...args: unknown[]) => Promise<unknown>;
  /** Missing for a request that was not counted. */
  decision: Decision | undefined;
}

/** What an adapter reports about an admitted request. */
export type Ending<Response> = Pick<
  Admission<unknown, HttpOutcome<Response>>,
  "outlivesResponse" | "answered" | "handlerEnded" | "freeSlot" | "bodyCancelled" | "clientLeft"
>;

/** What nginx logs for a client that left before the head of the response. */
const CLIENT_LEFT = 499;
export const SWITCHING_PROTOCOLS = 101;
/** A body that nobody is reading, and that has sent nothing for this long, is taken to have stopped. */
export const QUIET_MS = 1000;

export function reportStatus<Response>(
  ending: Ending<Response>,
  status: number | undefined,
  response: Response,
): void {
  const known = status ?? CLIENT_LEFT;
  ending.answered({ failed: known >= 400, status: known, response }, status !== undefined);
}

const UNCOUNTED: Verdict = { refusal: undefined, decision: undefined };

/** Frameworks take a falsy error, or Express's "route", to mean that all is well. */
function fail(error: unknown): never {
  throw typeof error === "object" && error !== null ? error : new Error(reasonOf(error));
}

function refuseOrFail(error: unknown): Verdict {
  const isClients = isTooLarge(error) || error instanceof HungUp;
  return isClients ? { ...UNCOUNTED, refusal: badRequest(error.message) } : fail(error);
}

/** One `rateLimit()` call, which is one budget wherever it is mounted. */
export class Mount<Req, Res, Response = Res> {
  /** The user's, or that of the user's `limiter`. */
  readonly name: string | undefined;
  readonly #gate: Gate<Req, HttpOutcome<Response>>;
  readonly #counter: Counter;
  readonly #headers: RateLimitHeaders;
  readonly #framework: Framework<Req, Res>;
  readonly #unnamed: Unnamed | undefined;

  constructor(options: unknown, framework: Framework<Req, Res>) {
    this.#gate = new Gate(options, framework);
    this.#framework = framework;
    const { limit, name, headers, shadow } = this.#gate.options;
    this.name = name;
    this.#unnamed = name === undefined ? new Unnamed(limit.label) : undefined;
    this.#counter = this.#gate.counter(() => String(this.#unnamed?.name));
    // A shadow limiter sends none, or clients that heed them would be limited after all.
    this.#headers = new RateLimitHeaders(
      shadow ? [] : headers,
      String(name ?? this.#unnamed?.shownAs),
      limit,
    );
  }

  /** It rejects if the request must fail, and never throws. */
  judge(req: Req): Maybe<Verdict> {
    this.#unnamed?.noteRequest();
    try {
      const charge = this.#gate.charge(req);
      return charge instanceof Promise
        ? charge.then((charge) => this.#decide(req, charge), refuseOrFail)
        : this.#decide(req, charge);
    } catch (error) {
      return Promise.reject(error).catch(refuseOrFail);
    }
  }

  /** Gives a framework's middleware its `usage`. */
  metered<Middleware extends object>(middleware: Middleware): Middleware & Metered<Req> {
    const metered: Metered<Req> = { usage: (req, options) => this.#gate.usage(req, this.#counter, options) };
    return Object.assign(middleware, metered);
  }

  writeHeaders(res: Res, { decision }: Verdict): void {
    if (decision) this.#headers.write(this.#framework, res, decision);
  }

  /** `undefined` if nothing depends on how the request ends. */
  ending(req: Req, { decision }: Verdict): Ending<Response> | undefined {
    return decision && this.#gate.admission(req, decision);
  }

  #decide(req: Req, charge: Ask | undefined): Maybe<Verdict> {
    if (charge === undefined) return UNCOUNTED;
    const decided = this.#gate.decide(req, this.#counter, charge);
    if (!(decided instanceof Promise)) return this.#verdict(req, decided);
    return decided.then((decision) => this.#verdict(req, decision), refuseOrFail);
  }

  #verdict(req: Req, decision: Decision): Maybe<Verdict> {
    if (!this.#gate.refuses(req, decision)) return { refusal: undefined, decision };
    const { limit, handler } = this.#gate.options;
    return andThen(this.#gate.message(req, decision, contentOf), (content) => ({
      refusal: refusal(decision, limit, content),
      handle: handler && ((...args: unknown[]) => (async () => handler(...args, decision))().catch(fail)),
      decision,
    }));
  }
}
