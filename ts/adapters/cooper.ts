import type { Counter } from "../counter.js";
import { isTooLarge, warnOnce } from "../errors.js";
import { clientAddress } from "../http/address.js";
import { type Charge, Gate, type Host } from "../http/gate.js";
import { epochSeconds, REFUSAL_CODE, refusalMessage, retryAfter } from "../http/response.js";
import type { CooperMiddleware, CooperRequest, Decision } from "../types.js";
import { type CooperGate, type Place, Places } from "./cooper-place.js";
import { type Sdk, sdk } from "./cooper-sdk.js";

/** A client chooses every string-named field of `req`, so what a request has paid is kept under a symbol. */
const PAID = Symbol("cooper-rate-limit");

type Request = CooperRequest & { [PAID]?: { by: CooperGate; counter: Counter; charge: Charge }[] };
type Next = (req: Request) => unknown;

/** What Cooper makes `req.ip` when there is no X-Forwarded-For. Otherwise it is that whole header. */
const NO_HEADER = "127.0.0.1";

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
  // A stack trace would cost more than the check, and says nothing about a refusal.
  const { stackTraceLimit } = Error;
  Reflect.set(Error, "stackTraceLimit", 0);
  const error = new CooperError(REFUSAL_CODE, refusalMessage(seconds));
  Reflect.set(Error, "stackTraceLimit", stackTraceLimit);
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

/** What this request has already paid to that counter, as it has when a hot reload left copies of a limiter. */
function paidBefore(req: Request, counter: Counter, charge: Charge): Charge | undefined {
  return req[PAID]?.findLast(
    (paid) =>
      paid.counter.scope === counter.scope &&
      paid.counter.store.queue === counter.store.queue &&
      paid.charge.form === charge.form &&
      paid.charge.key === charge.key,
  )?.charge;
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

export function cooperMiddleware(config: unknown): CooperMiddleware {
  const gate: CooperGate = new Gate(config, cooper);

  async function middleware(req: Request, next: Next): Promise<unknown> {
    const search = sdk();
    const host = search instanceof Promise ? await search : search;
    const place = places.of(req, host);
    const { counter } = place;
    // A worker makes each request anew, but a test may send one object again and again.
    if (!host.inWorker && req[PAID]?.some((paid) => paid.by === gate)) req[PAID] = [];
    if (req[PAID] === undefined && "_rateLimit" in req) delete req._rateLimit;
    let charge: Charge | undefined;
    let decision: Decision | undefined;
    try {
      const asked = passesAsMessage(req, place, gate) ? undefined : gate.charge(req);
      charge = asked instanceof Promise ? await asked : asked;
      const paid = charge && paidBefore(req, counter, charge);
      // A counter is charged once for a request. A second limiter on it only applies its own `max`.
      if (charge && (!paid || String(paid.max) !== String(charge.max))) {
        decision = await counter.consume(charge.form, charge.key, paid ? 0 : charge.cost, charge.max);
      }
    } catch (error) {
      throw isTooLarge(error) ? new host.CooperError("INVALID_ARGUMENT", error.message) : error;
    }
    if (charge === undefined || decision === undefined) return next(req);
    if (gate.refuses(req, decision)) throw refusalError(host, retryAfter(decision, gate.options.limit));
    req[PAID] ??= [];
    if (decision.allowed) req[PAID].push({ by: gate, counter, charge });
    req._rateLimit = {
      limit: decision.limit,
      remaining: decision.remaining,
      reset: epochSeconds(decision.resetMs),
    };
    return gate.mayRefund(decision) ? runAndSettle(gate, decision, req, next) : next(req);
  }

  const places = new Places(middleware, gate);
  return middleware as CooperMiddleware;
}
