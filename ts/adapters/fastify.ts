import type { FastifyReply, FastifyRequest, RawServerBase, RouteGenericInterface } from "fastify";
import { forwardedFor, whenDelivered } from "../http/incoming.js";
import { type Framework, Mount } from "../http/mount.js";
import type { HttpOutcome, RateLimitOptions, TieredOptions } from "../types.js";

/** Of an HTTP, HTTPS or HTTP/2 server. */
type AnyRequest = FastifyRequest<RouteGenericInterface, RawServerBase>;
type AnyReply = FastifyReply<RouteGenericInterface, RawServerBase>;

export type RateLimitConfig<Req extends AnyRequest = FastifyRequest> = RateLimitOptions<
  Req,
  HttpOutcome<FastifyReply>
>;

const fastify: Framework<AnyRequest, AnyReply> = {
  peer: (req) => req.socket?.remoteAddress,
  hungUp: (req) => req.socket?.destroyed,
  ip: (req) => req.ip,
  forwardedFor,
  get: (reply, name) => reply.getHeader(name),
  set: (reply, name, value) => reply.header(name, value),
};

/** An `onRequest` hook. As a `preHandler` its functions can read the body too. */
export function rateLimit<Req extends AnyRequest = FastifyRequest>(
  config: RateLimitConfig<Req> | TieredOptions<Req, HttpOutcome<FastifyReply>>,
): (req: NoInfer<Req>, reply: AnyReply, done: (error?: Error) => void) => void {
  const mount = new Mount<Req, AnyReply, FastifyReply>(config, fastify);
  return (req, reply, done) => {
    mount
      .judge(req)
      .then((verdict) => {
        mount.writeHeaders(reply, verdict);
        const { refusal } = verdict;
        // As bytes, so that Fastify adds no charset to the page's Content-Type.
        if (refusal)
          return void reply.code(refusal.status).headers(refusal.headers).send(Buffer.from(refusal.body));
        const settle = mount.settler(req, verdict);
        if (settle) whenDelivered(reply.raw, () => settle(reply.statusCode, reply as FastifyReply));
        done();
      })
      .catch((error) => done(error));
  };
}
