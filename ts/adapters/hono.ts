import type { Context, Env, MiddlewareHandler } from "hono";
import { type Framework, Mount } from "../http/mount.js";
import type { HttpOutcome, RateLimitOptions, TieredOptions } from "../types.js";

export type RateLimitConfig<E extends Env = Env> = RateLimitOptions<Context<E>, HttpOutcome<Response>>;

/** What @hono/node-server, Bun and Deno each pass as `c.env`. */
interface Bindings {
  incoming?: { socket?: { remoteAddress?: string; destroyed?: boolean } };
  requestIP?(request: Request): { address: string } | null;
  remoteAddr?: { hostname?: string };
  server?: Bindings;
}

function bindings(c: Context): Bindings {
  const env: Bindings = c.env ?? {};
  return env.server ?? env;
}

const hono: Framework<Context, Context> = {
  peer(c) {
    const env = bindings(c);
    return (
      env.incoming?.socket?.remoteAddress ?? env.requestIP?.(c.req.raw)?.address ?? env.remoteAddr?.hostname
    );
  },
  hungUp: (c) => c.req.raw.signal.aborted || bindings(c).incoming?.socket?.destroyed,
  ip: () => undefined,
  forwardedFor: (c) => c.req.header("x-forwarded-for"),
  get: (c, name) => c.res.headers.get(name),
  set: (c, name, value) => c.header(name, value),
  // Headers are written after `next`, since a handler that returns its own Response drops earlier ones.
  outermostLast: true,
};

/** A Hono middleware. Its functions get the context as the request. */
export function rateLimit<E extends Env = Env>(
  config: RateLimitConfig<E> | TieredOptions<Context<E>, HttpOutcome<Response>>,
): MiddlewareHandler<E> {
  const mount = new Mount<Context, Context, Response>(config, hono);
  return async (c, next) => {
    const verdict = await mount.judge(c);
    const { refusal } = verdict;
    if (refusal) {
      c.res = c.body(refusal.body, refusal.status as 429, refusal.headers);
    } else {
      const settle = mount.settler(c, verdict);
      // @hono/node-server makes the signal only when it is first read, and it must exist to be aborted.
      if (settle) hono.hungUp(c);
      await next();
      if (settle && !hono.hungUp(c)) settle(c.res.status, c.res);
    }
    mount.writeHeaders(c, verdict);
  };
}
