import { isTooLarge, kindOf, RateLimitError, warnOnce } from "../common/errors.js";
import { andThen } from "../common/maybe.js";
import { HIDDEN_SOCKET } from "../http/address.js";
import type { Admission } from "../http/admission.js";
import { ASK_BY_KEY, Gate, type Host } from "../http/gate.js";
import { epochSeconds, forHeader, REFUSAL_CODE, refusalMessage, retryAfter } from "../http/response.js";
import type { Ask, Counter } from "../limiter/counter.js";
import { Given } from "../options/read.js";
import type { CooperMiddleware, CooperOutcome, CooperRequest, Decision, Metered } from "../types.js";
import { type CooperGate, type Place, Places } from "./cooper-place.js";
import { defaultTrust, type Sdk, sdk } from "./cooper-sdk.js";

/** A client chooses every string-named field of `req`, so what a request has paid is kept under a symbol. */
const PAID = Symbol("cooper-rate-limit");
/** It holds the request itself, so a copy, which may have a client's fields merged in, does not pass for one. */
const SEEN = Symbol("cooper-rate-limit.seen");

type ChargedRequest = CooperRequest & {
  [SEEN]?: object;
  [PAID]?: { gate: CooperGate; counter: Counter; charge: Ask }[];
};
type CooperNext = (req: ChargedRequest) => unknown;

/** What Cooper makes `req.ip` when there is no X-Forwarded-For. Otherwise it is that whole header. */
const NO_HEADER = "127.0.0.1";

/** A WebSocket's message has none. */
const hasHeaders = (req: CooperRequest): boolean => Object.keys(req.headers ?? {}).length > 0;

const TRACES_ADJUSTABLE = Object.getOwnPropertyDescriptor(Error, "stackTraceLimit")?.writable;

/**
 * Marks the requests that our middlewares have seen, and the views of them that hooks get. A request is plain data
 * here, so nothing else tells it from a handler's argument, in which a client can write `headers` and `ip`.
 */
function markSeen(req: ChargedRequest): ChargedRequest {
  req[SEEN] = req;
  return req;
}

/** It has no getter, with which V8 would keep it as a dictionary, and look up its methods for each request. */
const cooper: Host<CooperRequest> = {
  isRequest: (req: ChargedRequest) => req[SEEN] === req,
  notARequest:
    "Under Cooper, usage takes only a request that a rateLimit middleware has seen. A handler's argument is the " +
    `client's own body. ${ASK_BY_KEY}`,
  defaultTrust,
  peer: () => null,
  placeholder: (req) => (req.ip === NO_HEADER && hasHeaders(req) ? NO_HEADER : undefined),
  header(req, name) {
    const value = req.headers?.[name];
    if (name !== "x-forwarded-for" || typeof req.ip !== "string") return value;
    return req.ip === NO_HEADER && value === undefined ? undefined : req.ip;
  },
  noAddress:
    "Cooper shows a client's address only through X-Forwarded-For, and all requests without a trusted one share " +
    "one budget. Run cooper-rate-limit front or another proxy that sets it, or give rateLimit a key. " +
    "For a WebSocket route only a key helps.",
  view: (req, ip) => markSeen({ ...req, ip }),
};

function textOf(message: unknown): string {
  if (typeof message === "string") return message;
  throw new TypeError(`it returned ${kindOf(message)}, and under Cooper a message is text`);
}

function checkOptions({ message, ipHeader, trust = defaultTrust() }: CooperGate["options"]): void {
  if (typeof message === "object")
    new Given("message", message).refuse("under Cooper a message is text", "Write a string, or use handler");
  if (ipHeader !== undefined && typeof trust === "object")
    new Given("trustProxy", []).refuse(
      HIDDEN_SOCKET,
      "Leave it out, and close Cooper's port to all but your proxy",
    );
}

function refusalError({ CooperError }: Sdk, seconds: number, text: string | undefined): Error {
  // A stack trace would cost more than the check, and says nothing about a refusal. With no number here, V8
  // does not even start one.
  const limits: { stackTraceLimit: unknown } = Error;
  const { stackTraceLimit } = limits;
  if (TRACES_ADJUSTABLE) limits.stackTraceLimit = undefined;
  const error = new CooperError(REFUSAL_CODE, refusalMessage(seconds, text));
  if (TRACES_ADJUSTABLE) limits.stackTraceLimit = stackTraceLimit;
  // Cooper's router makes the header from this field. The front takes the true wait from the message.
  error.retryAfter = forHeader(seconds);
  return error;
}

/** Cooper sets these on every request. An honest body lacks them, so a handler that calls a middleware fails at once. */
function hasRequestFields(req: ChargedRequest | undefined): boolean {
  return typeof req?.headers === "object" && typeof req.ip === "string";
}

function notCoopersRequest(): Error {
  const message =
    "A rateLimit middleware was called with something other than Cooper's request. A handler's argument is the " +
    "client's own body, so put the middleware in the route's list, or use createLimiter with a key.";
  return new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
}

/** A WebSocket message has no address, so one socket could spend the budget of all the others. */
function passesAsMessage(req: ChargedRequest, place: Place, gate: CooperGate): boolean {
  if (!place.webSocket || !place.appWide || gate.options.key || hasHeaders(req)) return false;
  warnOnce(
    "WARN_RATE_LIMIT_WEBSOCKET",
    "WebSocket messages carry no address, so an app-wide limiter without a key lets them pass.",
  );
  return true;
}

/** Whether a copy of this limiter, as a hot reload leaves, has charged this request already. */
function paidToCopy(req: ChargedRequest, gate: CooperGate, counter: Counter, charge: Ask): boolean {
  return !!req[PAID]?.some(
    (paid) =>
      paid.counter.scope === counter.scope &&
      paid.counter.store.queue === counter.store.queue &&
      paid.gate.options.traits === gate.options.traits &&
      paid.charge.form === charge.form &&
      paid.charge.key === charge.key &&
      String(paid.charge.parts) === String(charge.parts) &&
      String(paid.charge.cost) === String(charge.cost),
  );
}

async function runToEnd(
  admission: Admission<CooperRequest, CooperOutcome>,
  req: ChargedRequest,
  next: CooperNext,
): Promise<unknown> {
  try {
    const result = await next(req);
    admission.answered({ failed: false, result }, true);
    return result;
  } catch (error) {
    admission.answered({ failed: true, error }, true);
    throw error;
  } finally {
    admission.handlerEnded();
  }
}

/**
 * One request's way through one limiter. It is written with callbacks because a refusal must be cheap: to
 * reject a promise costs a fraction of a `throw`.
 */
class Passage {
  constructor(
    readonly gate: CooperGate,
    readonly host: Sdk,
    readonly req: ChargedRequest,
    readonly next: CooperNext,
    readonly resolve: (result: unknown) => void,
    readonly reject: (error: unknown) => void,
  ) {}

  begin(places: Places): void {
    const { gate, host, req } = this;
    if (host.inWorker && !hasRequestFields(req)) throw notCoopersRequest();
    markSeen(req);
    const place = places.of(req, host);
    // A worker makes each request anew, but a test may send one object again and again.
    if (!host.inWorker && req[PAID]?.some((paid) => paid.gate === gate)) req[PAID] = [];
    if (req[PAID] === undefined && req._rateLimit !== undefined) delete req._rateLimit;
    try {
      const charge = passesAsMessage(req, place, gate) ? undefined : gate.charge(req);
      if (charge instanceof Promise)
        charge.then((charge) => this.#check(place.counter, charge)).catch((error) => this.#fail(error));
      else this.#check(place.counter, charge);
    } catch (error) {
      this.#fail(error);
    }
  }

  #fail(error: unknown): void {
    this.reject(isTooLarge(error) ? new this.host.CooperError("INVALID_ARGUMENT", error.message) : error);
  }

  #check(counter: Counter, charge: Ask | undefined): void {
    const { gate, req, next } = this;
    if (charge === undefined || paidToCopy(req, gate, counter, charge)) {
      // In a job of its own, or the stack would grow with every copy.
      this.resolve(Promise.resolve(req).then(next));
      return;
    }
    const decided = gate.decide(req, counter, charge);
    if (decided instanceof Promise)
      decided.then(
        (decision) => this.#act(counter, charge, decision),
        (error) => this.#fail(error),
      );
    else this.#act(counter, charge, decided);
  }

  #act(counter: Counter, charge: Ask, decision: Decision): void {
    try {
      if (!this.gate.refuses(this.req, decision)) this.resolve(this.#admit(counter, charge, decision));
      else if (this.gate.options.handler) this.#handle(decision).catch(this.reject);
      else this.#refuse(decision);
    } catch (error) {
      this.reject(error);
    }
  }

  /** What `handler` returns is the route's result. If that is nothing, the request is refused as usual. */
  async #handle(decision: Decision): Promise<void> {
    const { handler } = this.gate.options;
    const result = await handler?.(this.gate.view(this.req), decision);
    if (result === undefined) this.#refuse(decision);
    else this.resolve(result);
  }

  #refuse(decision: Decision): void {
    const { gate, host } = this;
    const seconds = retryAfter(decision, gate.options.limit);
    const error = andThen(gate.message(this.req, decision, textOf), (text) =>
      refusalError(host, seconds, text),
    );
    // In a later job: to reject a promise that has no handler yet starts the runtime's costly tracking.
    Promise.resolve(error).then(this.reject, this.reject);
  }

  #admit(counter: Counter, charge: Ask, decision: Decision): unknown {
    const { gate, req, next } = this;
    req[PAID] ??= [];
    req[PAID].push({ gate, counter, charge });
    req._rateLimit = {
      limit: decision.limit,
      remaining: decision.remaining,
      reset: epochSeconds(decision.resetMs, gate.options.limit),
    };
    const admission = gate.admission(req, decision);
    return admission ? runToEnd(admission, req, next) : next(req);
  }
}

export function cooperMiddleware(config: unknown): CooperMiddleware & Metered<object> {
  const gate: CooperGate = new Gate(config, cooper);
  checkOptions(gate.options);

  function middleware(req: ChargedRequest, next: CooperNext): Promise<unknown> {
    if (typeof next !== "function") {
      const message =
        "This rateLimit is Cooper's. Import it from cooper-rate-limit/node or from your framework's entry.";
      throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
    }
    return new Promise((resolve, reject) => {
      const begin = (host: Sdk): void => new Passage(gate, host, req, next, resolve, reject).begin(places);
      const host = sdk();
      if (host instanceof Promise) host.then(begin).catch(reject);
      else begin(host);
    });
  }

  const places = new Places(middleware, gate);
  const metered: Metered<object> = {
    usage: async (req, options) => gate.usage(req as CooperRequest, places.named(), options),
  };
  return Object.assign(middleware as CooperMiddleware, metered);
}
