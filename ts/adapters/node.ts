import type { IncomingMessage, ServerResponse } from "node:http";
import { reasonOf, warnOnce } from "../common/errors.js";
import { type AnyRequest, type AnyResponse, nodeHost, send } from "../http/incoming.js";
import { type Framework, Mount, type Verdict } from "../http/mount.js";
import { ResponseWatch } from "../http/outgoing.js";
import { internalError } from "../http/response.js";
import type { Decision, GivenMiddlewareOptions, HttpOutcome, Metered, RateLimitOptions } from "../types.js";

declare module "http" {
  interface IncomingMessage {
    /** The decision of the last limiter that the request passed. */
    rateLimit?: Decision;
  }
}

declare module "http2" {
  interface Http2ServerRequest {
    rateLimit?: Decision;
  }
}

type Next = (error?: unknown) => void;
type Middleware<Req, Res> = (req: Req, res: Res, next: Next) => Promise<void>;
/** Not an intersection, through which TypeScript would not infer Express's `Req` from where it is mounted. */
interface MeteredMiddleware<Req, Res> extends Middleware<Req, Res>, Metered<Req> {}
type NodeHandler<Req, Res> = (req: Req, res: Res, next: Next, decision: Decision) => unknown;

export type RateLimitConfig<
  Req extends AnyRequest = IncomingMessage,
  Res extends AnyResponse = ServerResponse,
> = RateLimitOptions<Req, HttpOutcome<Res>, NodeHandler<Req, Res>>;

const DONE = Promise.resolve();

const node: Framework<AnyRequest, AnyResponse> = {
  ...nodeHost,
  get: (res, name) => res.getHeader(name),
  set: (res, name, value) => res.setHeader(name, value),
};

function fail(res: AnyResponse, next: Next, error: unknown): void {
  // A `next` with no parameter cannot see the error, and would run the handler.
  if (next.length > 0) {
    next(error);
    return;
  }
  warnOnce("WARN_RATE_LIMIT_HOOK_FAILED", `A request was answered with 500: ${reasonOf(error)}`);
  send(res, internalError());
}

async function refuse(
  req: AnyRequest,
  res: AnyResponse,
  next: Next,
  { refusal, handle }: Verdict,
): Promise<void> {
  if (!refusal || !handle || res.headersSent) return refusal && send(res, refusal);
  const { statusCode } = res;
  res.statusCode = refusal.status;
  res.setHeader("Retry-After", String(refusal.headers["Retry-After"]));
  // A handler that calls `next()` lets the request through on purpose.
  const onward: Next = (error) => {
    if (error && error !== "route" && error !== "router") return fail(res, next, error);
    res.statusCode = statusCode;
    next(error);
  };
  await handle(req, res, onward).catch((error) => fail(res, next, error));
}

/** A `(req, res, next)` middleware for node:http, Connect and Express. */
export function rateLimit<
  Req extends AnyRequest = IncomingMessage,
  Res extends AnyResponse = ServerResponse,
  const Text = string,
>(
  config: GivenMiddlewareOptions<Req, HttpOutcome<Res>, NodeHandler<Req, Res>, Text>,
): MeteredMiddleware<Req, Res> {
  const mount = new Mount<Req, Res>(config, node);
  function act(req: Req, res: Res, next: Next, verdict: Verdict): Promise<void> | undefined {
    if (!res.headersSent) mount.writeHeaders(res, verdict);
    if (verdict.refusal) return refuse(req, res, next, verdict);
    if (verdict.decision) req.rateLimit = verdict.decision;
    const ending = mount.ending(req, verdict);
    if (ending) new ResponseWatch(res, res, ending);
    next();
  }
  return mount.metered<Middleware<Req, Res>>((req, res, next) => {
    const verdict = mount.judge(req);
    if (verdict instanceof Promise)
      return verdict.then(
        (verdict) => act(req, res, next, verdict),
        (error) => fail(res, next, error),
      );
    // What `next` throws is a rejection, whether or not the verdict was ready at once.
    try {
      return act(req, res, next, verdict) ?? DONE;
    } catch (error) {
      return Promise.reject(error);
    }
  });
}
