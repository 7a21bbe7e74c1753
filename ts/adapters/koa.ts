import type { Middleware, ParameterizedContext } from "koa";
import { header, isGone, onHangUp, watch } from "../http/incoming.js";
import { type Ending, type Framework, Mount } from "../http/mount.js";
import type { CappedOptions, Decision, HttpOutcome, RateLimitOptions, TieredOptions } from "../types.js";

declare module "koa" {
  interface DefaultState {
    /** The decision of the last limiter that the request passed. */
    rateLimit?: Decision;
  }
}

type Context = ParameterizedContext;
type Handler<Ctx> = (ctx: Ctx, decision: Decision) => unknown;
type Outcome<Ctx extends Context> = HttpOutcome<Ctx["response"]>;

export type RateLimitConfig<Ctx extends Context = Context> = RateLimitOptions<
  Ctx,
  Outcome<Ctx>,
  Handler<Ctx>
>;

const koa: Framework<Context, Context> = {
  peer: (ctx) => ctx.req.socket?.remoteAddress,
  hungUp: (ctx) => ctx.req.socket?.destroyed,
  ip: (ctx) => ctx.ip,
  trustsAll: ({ app }) => app.proxy && !app.maxIpsCount && /^x-forwarded-for$/i.test(app.proxyIpHeader),
  onHangUp: (ctx, leave) => onHangUp(ctx.req, leave),
  header: (ctx, name) => header(ctx.req, name),
  get: (ctx, name) => ctx.res.getHeader(name),
  set: (ctx, name, value) => ctx.set(name, value),
};

/** The body is a Node stream, a web stream or a `Response`. */
function streams(ctx: Context): boolean {
  const { pipe, getReader, clone } = Object(ctx.body);
  return [pipe, getReader, clone].some((method) => typeof method === "function");
}

/** Not every version of Koa ends the response of a client that has left. */
function endWithClient(ctx: Context, ending: Ending<Context["response"]>): void {
  if (ctx.respond === false || streams(ctx)) return;
  if (isGone(ctx.res)) ending.handlerEnded();
  else ctx.res.once("close", () => ending.handlerEnded());
}

/** A Koa middleware. Its functions get the context as the request. */
export function rateLimit<Ctx extends Context = Context>(
  config:
    | RateLimitConfig<Ctx>
    | TieredOptions<Ctx, Outcome<Ctx>, Handler<Ctx>>
    | CappedOptions<Ctx, Outcome<Ctx>, Handler<Ctx>>,
): Middleware {
  const mount = new Mount<Context, Context, Context["response"]>(config, koa);
  return async (ctx, next) => {
    const judged = mount.judge(ctx);
    const verdict = judged instanceof Promise ? await judged : judged;
    const { refusal, handle, decision } = verdict;
    mount.writeHeaders(ctx, verdict);
    if (!refusal) {
      if (decision) ctx.state.rateLimit = decision;
      const ending = mount.ending(ctx, verdict);
      watch(ctx.res, ctx.response, ending, () => streams(ctx));
      return ending?.outlivesResponse ? next().finally(() => endWithClient(ctx, ending)) : next();
    }
    if (ctx.headerSent) return void ctx.res.end();
    ctx.status = refusal.status;
    ctx.set(handle ? { "Retry-After": String(refusal.headers["Retry-After"]) } : refusal.headers);
    if (handle) await handle(ctx);
    else ctx.body = refusal.body;
  };
}
