import type { Middleware, ParameterizedContext } from "koa";
import { header, onHangUp } from "../http/incoming.js";
import { type Framework, Mount, type Verdict } from "../http/mount.js";
import { ResponseWatch } from "../http/outgoing.js";
import { LIMIT_HEADERS, type Refusal } from "../http/response.js";
import type { Decision, GivenMiddlewareOptions, HttpOutcome, Metered, RateLimitOptions } from "../types.js";

declare module "koa" {
  interface DefaultState {
    /** The decision of the last limiter that the request passed. */
    rateLimit?: Decision;
  }
}

type Context = ParameterizedContext;
type KoaHandler<Ctx> = (ctx: Ctx, decision: Decision) => unknown;
type KoaOutcome<Ctx extends Context> = HttpOutcome<Ctx["response"]>;

export type RateLimitConfig<Ctx extends Context = Context> = RateLimitOptions<
  Ctx,
  KoaOutcome<Ctx>,
  KoaHandler<Ctx>
>;

const koa: Framework<Context, Context> = {
  isRequest: (ctx) => typeof ctx.req?.on === "function",
  peer: (ctx) => ctx.req.socket?.remoteAddress,
  hungUp: (ctx) => ctx.req.socket?.destroyed,
  ip: (ctx) => ctx.ip,
  trustsAll: ({ app }) => app.proxy && !app.maxIpsCount && /^x-forwarded-for$/i.test(app.proxyIpHeader),
  onHangUp: (ctx, leave) => onHangUp(ctx.req, leave),
  header: (ctx, name) => header(ctx.req, name),
  get: (ctx, name) => ctx.res.getHeader(name),
  set: (ctx, name, value) => ctx.set(name, value),
};

/** Koa's error handler removes every header, and restores those of the error. It is left as it was: it may be shared. */
function keepHeaders(ctx: Context, names: readonly string[]): void {
  const { onerror } = ctx;
  const set = names.filter((name) => ctx.res.hasHeader(name));
  const ours = Object.fromEntries(set.map((name) => [name, ctx.res.getHeader(name)]));
  ctx.onerror = (error: Error & { headers?: object }) => {
    const own = Object.getOwnPropertyDescriptor(Object(error), "headers");
    Reflect.set(Object(error), "headers", { ...ours, ...error?.headers });
    try {
      onerror.call(ctx, error);
    } finally {
      if (own) Reflect.defineProperty(error, "headers", own);
      else Reflect.deleteProperty(Object(error), "headers");
    }
  };
}

async function refuse(ctx: Context, refusal: Refusal, handle: Verdict["handle"]): Promise<void> {
  if (ctx.headerSent) return void ctx.res.end();
  ctx.status = refusal.status;
  ctx.set(handle ? { "Retry-After": String(refusal.headers["Retry-After"]) } : refusal.headers);
  if (!handle) return void Object.assign(ctx, { body: refusal.body });
  await handle(ctx).catch((error) => {
    keepHeaders(ctx, ["Retry-After", ...LIMIT_HEADERS]);
    throw error;
  });
}

/** A Koa middleware. Its functions get the context as the request. */
export function rateLimit<Ctx extends Context = Context, const Text = string>(
  config: GivenMiddlewareOptions<Ctx, KoaOutcome<Ctx>, KoaHandler<Ctx>, Text>,
): Middleware & Metered<Context> {
  const mount = new Mount<Context, Context, Context["response"]>(config, koa);
  return mount.metered<Middleware>(async (ctx, next) => {
    const judged = mount.judge(ctx);
    const verdict = judged instanceof Promise ? await judged : judged;
    const { refusal, handle, decision } = verdict;
    mount.writeHeaders(ctx, verdict);
    if (refusal) return refuse(ctx, refusal, handle);
    if (decision) ctx.state.rateLimit = decision;
    const ending = mount.ending(ctx, verdict);
    const watch = ending && new ResponseWatch(ctx.res, ctx.response, ending, "running");
    try {
      return await next();
    } catch (error) {
      keepHeaders(ctx, LIMIT_HEADERS);
      // Koa neither ends such a response nor closes it.
      if (ctx.headerSent || !ctx.writable) ending?.freeSlot();
      throw error;
    } finally {
      watch?.handlerReturned(ctx.respond === false ? "hidden" : "returned");
    }
  });
}
