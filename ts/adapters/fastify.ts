import type { FastifyReply, FastifyRequest, RawServerBase, RouteGenericInterface } from "fastify";
import { nodeHost, send } from "../http/incoming.js";
import { type Framework, Mount, type Verdict } from "../http/mount.js";
import { watchReply } from "../http/outgoing.js";
import { LIMIT_HEADERS } from "../http/response.js";
import type { Decision, GivenMiddlewareOptions, HttpOutcome, Metered, RateLimitOptions } from "../types.js";

declare module "fastify" {
  interface FastifyRequest {
    /** The decision of the last limiter that the request passed. */
    rateLimit?: Decision;
  }
}

/** Of an HTTP, HTTPS or HTTP/2 server. */
type AnyFastifyRequest = FastifyRequest<RouteGenericInterface, RawServerBase>;
type AnyReply = FastifyReply<RouteGenericInterface, RawServerBase>;
type FastifyHandler<Req> = (request: Req, reply: FastifyReply, decision: Decision) => unknown;

type Hook<Req> = (req: Req, reply: AnyReply, done: (error?: Error) => void) => void;

export type RateLimitConfig<Req extends AnyFastifyRequest = FastifyRequest> = RateLimitOptions<
  Req,
  HttpOutcome<FastifyReply>,
  FastifyHandler<Req>
>;

/** Fastify puts each name in lower case. One that is so already is not copied, and is found faster as a key. */
const LOWER_CASE = new Map(LIMIT_HEADERS.map((name) => [name, name.toLowerCase()]));

const fastify: Framework<AnyFastifyRequest, AnyReply> = {
  ...nodeHost,
  get: (reply, name) => reply.getHeader(name),
  set: (reply, name, value) => reply.header(LOWER_CASE.get(name) ?? name, value),
};

async function refuse(req: AnyFastifyRequest, reply: AnyReply, { refusal, handle }: Verdict): Promise<void> {
  if (!refusal || reply.raw.headersSent) return refusal && send(reply.raw, refusal);
  reply.code(refusal.status);
  // As bytes, so that Fastify adds no charset to the page's Content-Type.
  if (!handle) return void reply.headers(refusal.headers).send(Buffer.from(refusal.body));
  const payload = await handle(req, reply.header("Retry-After", refusal.headers["Retry-After"]));
  if (payload !== undefined && !reply.sent) reply.send(payload);
}

/** An `onRequest` hook. As a `preHandler` its functions can read the body too. */
export function rateLimit<Req extends AnyFastifyRequest = FastifyRequest, const Text = string>(
  config: GivenMiddlewareOptions<Req, HttpOutcome<FastifyReply>, FastifyHandler<Req>, Text>,
): Hook<NoInfer<Req>> & Metered<NoInfer<Req>> {
  const mount = new Mount<Req, AnyReply, FastifyReply>(config, fastify);
  function act(req: Req, reply: AnyReply, done: (error?: Error) => void, verdict: Verdict): void {
    mount.writeHeaders(reply, verdict);
    if (verdict.refusal) return void refuse(req, reply, verdict).catch(done);
    if (verdict.decision) req.rateLimit = verdict.decision;
    const ending = mount.ending(req, verdict);
    if (ending) watchReply(reply as FastifyReply, ending);
    done();
  }
  return mount.metered<Hook<Req>>((req, reply, done) => {
    const verdict = mount.judge(req);
    if (verdict instanceof Promise) verdict.then((verdict) => act(req, reply, done, verdict)).catch(done);
    else act(req, reply, done, verdict);
  });
}
