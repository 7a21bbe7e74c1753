import type { FastifyReply, FastifyRequest } from "fastify";
import { forwardedFor, whenDelivered } from "../http/incoming.js";
import { type Framework, Mount } from "../http/mount.js";
import type { HttpOutcome, RateLimitOptions } from "../types.js";

export type RateLimitConfig<Req extends FastifyRequest = FastifyRequest> = RateLimitOptions<
  Req,
  HttpOutcome<FastifyReply>
>;

const fastify: Framework<FastifyRequest, FastifyReply> = {
  peer: (req) => req.socket?.remoteAddress,
  ip: (req) => req.ip,
  forwardedFor,
  get: (reply, name) => reply.getHeader(name),
  set: (reply, name, value) => reply.header(name, value),
};

/** An `onRequest` hook. As a `preHandler` its functions can read the body too. */
export function rateLimit<Req extends FastifyRequest = FastifyRequest>(
  config: RateLimitConfig<Req>,
): (req: NoInfer<Req>, reply: FastifyReply, done: (error?: Error) => void) => void {
  const mount = new Mount<Req, FastifyReply>(config, fastify);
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
        if (settle) whenDelivered(reply.raw, () => settle(reply.statusCode, reply));
        done();
      })
      .catch((error) => done(error));
  };
}
