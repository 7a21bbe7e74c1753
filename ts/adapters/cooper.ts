import type { Counter } from "../counter.js";
import { isTooLarge, RateLimitError, warnOnce } from "../errors.js";
import { clientAddress } from "../http/address.js";
import { type Charge, Gate, type Host } from "../http/gate.js";
import { epochSeconds, REFUSAL_CODE, refusalMessage, retryAfter } from "../http/response.js";
import type { CooperMiddleware, CooperRequest, Decision } from "../types.js";
import { type CooperGate, type Place, Places } from "./cooper-place.js";
import { type Sdk, sdk } from "./cooper-sdk.js";

/** A client chooses every string-named field of `req`, so what a request has paid is kept under a symbol. */
const PAID = Symbol("cooper-rate-limit");

type Request = CooperRequest & { [PAID]?: { gate: CooperGate; counter: Counter; charge: Charge }[] };
type Next = (req: Request) => unknown;

/** What Cooper makes `req.ip` when there is no X-Forwarded-For. Otherwise it is that whole header. */
const NO_HEADER = "127.0.0.1";

const TRACES_ADJUSTABLE = Object.getOwnPropertyDescriptor(Error, "stackTraceLimit")?.writable;

const cooper: Host<CooperRequest> = {
  address: (req, trust = 1) =>
    clientAddress(trust, null, typeof req.ip === "string" ? req.ip : req.headers?.["x-forwarded-for"]),
  audit(req, _, trust) {
    if (trust !== 0 && (req.ip !== NO_HEADER || req.headers?.["x-forwarded-for"] !== undefined)) return;
    warnOnce(
      "WARN_RATE_LIMIT_NO_ADDRESS",
      "Cooper shows a client's address only through X-Forwarded-For, and all requests without a trusted " +
        "one share one budget. Put a proxy in front that sets it, or give rateLimit a key.",
    );
  },
  view: (req, ip) => ({ ...req, ip }),
};

function refusalError({ CooperError }: Sdk, seconds: number): Error {
  // A stack trace would cost more than the check, and says nothing about a refusal. With no number here, V8
  // does not even start one.
  const limits: { stackTraceLimit: unknown } = Error;
  const { stackTraceLimit } = limits;
  if (TRACES_ADJUSTABLE) limits.stackTraceLimit = undefined;
  const error = new CooperError(REFUSAL_CODE, refusalMessage(seconds));
  if (TRACES_ADJUSTABLE) limits.stackTraceLimit = stackTraceLimit;
  error.retryAfter = seconds;
  return error;
}

/** A WebSocket message has no address, so one socket could spend the budget of all the others. */
function passesAsMessage(req: Request, place: Place, gate: CooperGate): boolean {
  if (!place.webSocket || !place.appWide || gate.options.key || Object.keys(req.headers).length > 0)
    return false;
  warnOnce(
    "WARN_RATE_LIMIT_WEBSOCKET",
    "WebSocket messages carry no address, so an app-wide limiter without a key lets them pass.",
  );
  return true;
}

/** Whether a copy of this limiter, as a hot reload leaves, has charged this request already. */
function paidToCopy(req: Request, gate: CooperGate, counter: Counter, charge: Charge): boolean {
  return !!req[PAID]?.some(
    (paid) =>
      paid.counter.scope === counter.scope &&
      paid.counter.store.queue === counter.store.queue &&
      paid.gate.options.traits === gate.options.traits &&
      paid.charge.form === charge.form &&
      paid.charge.key === charge.key &&
      paid.charge.cost === charge.cost,
  );
}

async function runAndSettle(
  gate: CooperGate,
  decision: Decision,
  req: Request,
  next: Next,
): Promise<unknown> {
  try {
    const result = await next(req);
    void gate.settle(req, decision, { failed: false, result });
    return result;
  } catch (error) {
    void gate.settle(req, decision, { failed: true, error });
    throw error;
  }
}

/**
 * One request's way through one limiter. It is written with callbacks because a refusal must be cheap: to
 * reject a promise costs a fraction of a `throw`.
 */
class Passage {
  constructor(
    readonly gate: CooperGate,
    readonly req: Request,
    readonly next: Next,
    readonly resolve: (result: unknown) => void,
    readonly reject: (error: unknown) => void,
  ) {}

  begin(host: Sdk, places: Places): void {
    const { gate, req } = this;
    const place = places.of(req, host);
    // A worker makes each request anew, but a test may send one object again and again.
    if (!host.inWorker && req[PAID]?.some((paid) => paid.gate === gate)) req[PAID] = [];
    if (req[PAID] === undefined && req._rateLimit !== undefined) delete req._rateLimit;
    const fail = (error: unknown): void =>
      this.reject(isTooLarge(error) ? new host.CooperError("INVALID_ARGUMENT", error.message) : error);
    try {
      const charge = passesAsMessage(req, place, gate) ? undefined : gate.charge(req);
      if (charge instanceof Promise)
        charge.then((charge) => this.#check(host, place.counter, charge, fail)).catch(fail);
      else this.#check(host, place.counter, charge, fail);
    } catch (error) {
      fail(error);
    }
  }

  #check(host: Sdk, counter: Counter, charge: Charge | undefined, fail: (error: unknown) => void): void {
    const { gate, req, next } = this;
    if (charge === undefined || paidToCopy(req, gate, counter, charge)) {
      // In a job of its own, or the stack would grow with every copy.
      this.resolve(Promise.resolve(req).then(next));
      return;
    }
    counter.consume(charge.form, charge.key, charge.cost, charge.max).then((decision) => {
      try {
        if (gate.refuses(req, decision))
          this.reject(refusalError(host, retryAfter(decision, gate.options.limit)));
        else this.resolve(this.#admit(counter, charge, decision));
      } catch (error) {
        this.reject(error);
      }
    }, fail);
  }

  #admit(counter: Counter, charge: Charge, decision: Decision): unknown {
    const { gate, req, next } = this;
    req[PAID] ??= [];
    req[PAID].push({ gate, counter, charge });
    req._rateLimit = {
      limit: decision.limit,
      remaining: decision.remaining,
      reset: epochSeconds(decision.resetMs),
    };
    return gate.mayRefund(decision) ? runAndSettle(gate, decision, req, next) : next(req);
  }
}

export function cooperMiddleware(config: unknown): CooperMiddleware {
  const gate: CooperGate = new Gate(config, cooper);

  function middleware(req: Request, next: Next): Promise<unknown> {
    if (typeof next !== "function") {
      const message = "This rateLimit is Cooper's. Import it from cooper-rate-limit/node or /fastify.";
      throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
    }
    return new Promise((resolve, reject) => {
      const passage = new Passage(gate, req, next, resolve, reject);
      const host = sdk();
      if (host instanceof Promise) host.then((host) => passage.begin(host, places)).catch(reject);
      else passage.begin(host, places);
    });
  }

  const places = new Places(middleware, gate);
  return middleware as CooperMiddleware;
}
