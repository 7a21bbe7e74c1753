import type { IncomingMessage, ServerResponse } from "node:http";
import { reasonOf, warnOnce } from "../errors.js";
import { type AnyRequest, type AnyResponse, forwardedFor, whenDelivered } from "../http/incoming.js";
import { type Framework, Mount } from "../http/mount.js";
import { internalError, type Refusal } from "../http/response.js";
import type { HttpOutcome, RateLimitOptions, TieredOptions } from "../types.js";

export type RateLimitConfig<
  Req extends AnyRequest = IncomingMessage,
  Res extends AnyResponse = ServerResponse,
> = RateLimitOptions<Req, HttpOutcome<Res>>;

const node: Framework<AnyRequest & { ip?: string | undefined }, AnyResponse> = {
  peer: (req) => req.socket?.remoteAddress,
  hungUp: (req) => req.socket?.destroyed,
  ip: (req) => req.ip,
  forwardedFor,
  get: (res, name) => res.getHeader(name),
  set: (res, name, value) => res.setHeader(name, value),
};

function send(res: AnyResponse, { status, headers, body }: Refusal): void {
  // Another middleware, a timeout for one, may have answered while the check was out.
  if (res.headersSent) return;
  res.statusCode = status;
  for (const [name, value] of Object.entries(headers)) res.setHeader(name, value);
  (res as ServerResponse).end(body);
}

function fail(res: AnyResponse, next: (error?: unknown) => void, error: unknown): void {
  // A `next` with no parameter cannot see the error, and would run the handler.
  if (next.length > 0) {
    next(error);
    return;
  }
  warnOnce("WARN_RATE_LIMIT_HOOK_FAILED", `A request was answered with 500: ${reasonOf(error)}`);
  send(res, internalError());
}

/** A `(req, res, next)` middleware for node:http, Connect and Express. */
export function rateLimit<Req extends AnyRequest = IncomingMessage, Res extends AnyResponse = ServerResponse>(
  config: RateLimitConfig<Req, Res> | TieredOptions<Req, HttpOutcome<Res>>,
): (req: Req, res: Res, next: (error?: unknown) => void) => Promise<void> {
  const mount = new Mount<Req, Res>(config, node);
  return (req, res, next) =>
    mount.judge(req).then(
      (verdict) => {
        if (!res.headersSent) mount.writeHeaders(res, verdict);
        if (verdict.refusal) return send(res, verdict.refusal);
        const settle = mount.settler(req, verdict);
        if (settle) whenDelivered(res, () => settle(res.statusCode, res));
        next();
      },
      (error) => fail(res, next, error),
    );
}
