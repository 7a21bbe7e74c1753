import { RateLimitError, shown } from "../common/errors.js";
import { type AnyResponse, type NodeRequest, nodeHost } from "../http/incoming.js";
import { type Framework, Mount, type Verdict } from "../http/mount.js";
import { ResponseWatch, watchReply } from "../http/outgoing.js";
import type { Refusal } from "../http/response.js";
import type { Decision, GivenMiddlewareOptions, HttpOutcome, Metered, RateLimitOptions } from "../types.js";

export {
  type ThrottlerStorage,
  type ThrottlerStorageOptions,
  type ThrottlerStorageRecord,
  throttlerStorage,
} from "./nest-storage.js";

// biome-ignore lint/suspicious/noExplicitAny: Nest types its platform's request and response so too.
type OfPlatform = any;

/** It may throw an exception, return a body, or answer by itself. */
type NestHandler<Req, Res> = (req: Req, res: Res, decision: Decision) => unknown;

export type RateLimitConfig<Req = OfPlatform, Res = OfPlatform> = RateLimitOptions<
  Req,
  HttpOutcome<Res>,
  NestHandler<Req, Res>
>;

/** For `@UseGuards`, `app.useGlobalGuards`, or the `useValue` of `APP_GUARD`. */
export interface RateLimitGuard {
  canActivate(context: {
    getType(): string;
    switchToHttp(): { getRequest(): OfPlatform; getResponse(): OfPlatform };
  }): Promise<boolean>;
}

type NestRequest = NodeRequest & { rateLimit?: Decision };

/** Express's response, or Fastify's reply. */
interface Response {
  raw?: AnyResponse;
  statusCode: number;
  getHeader(name: string): unknown;
  header(name: string, value: string): unknown;
}

type HttpExceptionClass = new (body: unknown, status: number) => Error;

const nest: Framework<NestRequest, Response> = {
  ...nodeHost,
  get: (res, name) => res.getHeader(name),
  set: (res, name, value) => res.header(name, value),
};

const rawOf = (res: Response): AnyResponse => res.raw ?? (res as unknown as AnyResponse);

/** Nest's filter sends an object as it is, and wraps a string in one. */
function bodyOf({ headers, body }: Refusal): unknown {
  return headers["Content-Type"] === "application/json" ? JSON.parse(body) : body;
}

/** A guard for Nest, on Express or Fastify. Put it after your own, so that its functions can read `req.user`. */
export function rateLimit<Req = OfPlatform, Res = OfPlatform, const Text = string>(
  config: GivenMiddlewareOptions<Req, HttpOutcome<Res>, NestHandler<Req, Res>, Text>,
): RateLimitGuard & Metered<OfPlatform> {
  // Filters know an exception by this very class. It is loaded here, since the storage needs no Nest.
  const { HttpException }: { HttpException: HttpExceptionClass } = require("@nestjs/common");
  const mount = new Mount<NestRequest, Response>(config, nest);

  async function refuse(
    req: NestRequest,
    res: Response,
    refusal: Refusal,
    handle: Verdict["handle"],
  ): Promise<never> {
    const wait = refusal.headers["Retry-After"];
    if (!rawOf(res).headersSent) {
      res.statusCode = refusal.status;
      if (wait) res.header("Retry-After", wait);
    }
    const own = await handle?.(req, res);
    // Whatever else a guard does has Nest answer a second time.
    if (handle && rawOf(res).headersSent) return new Promise(() => {});
    throw new HttpException(
      own === undefined || own === res ? bodyOf(refusal) : own,
      handle ? res.statusCode : refusal.status,
    );
  }

  return mount.metered<RateLimitGuard>({
    async canActivate(context) {
      if (context.getType() !== "http") {
        const message = `This guard is for HTTP routes, and was used for ${shown(context.getType())}. Use createLimiter there.`;
        throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
      }
      const req: NestRequest = context.switchToHttp().getRequest();
      const res: Response = context.switchToHttp().getResponse();
      const judged = mount.judge(req);
      const verdict = judged instanceof Promise ? await judged : judged;
      if (!rawOf(res).headersSent) mount.writeHeaders(res, verdict);
      if (verdict.refusal) return refuse(req, res, verdict.refusal, verdict.handle);
      if (verdict.decision) req.rateLimit = verdict.decision;
      const ending = mount.ending(req, verdict);
      if (ending && res.raw) watchReply<Response>(res as Required<Response>, ending);
      else if (ending) new ResponseWatch(rawOf(res), res, ending);
      return true;
    },
  });
}
