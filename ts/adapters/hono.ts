import type { Context, Env, MiddlewareHandler } from "hono";
import { type Framework, Mount } from "../http/mount.js";
import { hasHungUp, isResponse, isSent, onHangUp, peerOf } from "../http/web.js";
import { watch } from "../http/web-ending.js";
import type { Decision, GivenMiddlewareOptions, HttpOutcome, Metered, RateLimitOptions } from "../types.js";

type HonoHandler<E extends Env> = (c: Context<E>, decision: Decision) => Response | PromiseLike<Response>;

declare module "hono" {
  interface ContextVariableMap {
    /** The decision of the last limiter that the request passed. */
    rateLimit: Decision | undefined;
  }
}

export type RateLimitConfig<E extends Env = Env> = RateLimitOptions<
  Context<E>,
  HttpOutcome<Response>,
  HonoHandler<E>
>;

const hono: Framework<Context, Context> = {
  isRequest: (c) => typeof c.req?.header === "function",
  peer: (c) => peerOf(c.req.raw, c.env),
  hungUp: (c) => hasHungUp(c.req.raw, c.env),
  onHangUp: (c, leave) => onHangUp(c.req.raw, c.env, leave),
  header: (c, name) => c.req.header(name),
  get: (c, name) => c.res.headers.get(name),
  set: (c, name, value) => c.header(name, value),
  // Headers are written after `next`, since a handler that returns its own Response drops earlier ones.
  outermostLast: true,
};

/** A Hono middleware. Its functions get the context as the request. */
export function rateLimit<E extends Env = Env, const Text = string>(
  config: GivenMiddlewareOptions<Context<E>, HttpOutcome<Response>, HonoHandler<E>, Text>,
): MiddlewareHandler<E> & Metered<Context> {
  const mount = new Mount<Context, Context, Response>(config, hono);
  return mount.metered<MiddlewareHandler<E>>(async (c: Context, next) => {
    const judged = mount.judge(c);
    const verdict = judged instanceof Promise ? await judged : judged;
    const { refusal, handle, decision } = verdict;
    if (refusal) {
      mount.writeHeaders(c, verdict);
      c.status(refusal.status as 429);
      c.header("Retry-After", refusal.headers["Retry-After"]);
      const own = await handle?.(c);
      c.res = isResponse(own) ? own : c.body(refusal.body, refusal.status as 429, refusal.headers);
      return;
    }
    if (decision) c.set("rateLimit", decision);
    const ending = mount.ending(c, verdict);
    const watched = await (ending ? watch(c.req.raw, c.env, ending, () => next().then(() => c.res)) : next());
    try {
      if (ending && watched && watched !== c.res) c.res = watched;
      mount.writeHeaders(c, verdict);
    } catch (error) {
      if (!isSent(c.res)) throw error;
    }
  });
}
