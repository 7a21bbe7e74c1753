// Compiled against the packed package, and never run.
import { createServer } from "node:http";
import {
  createServer as createHttp2Server,
  type Http2ServerRequest,
  type Http2ServerResponse,
} from "node:http2";
import {
  type Algorithm,
  createLimiter,
  type Decision,
  type LimiterOptions,
  memoryStore,
  type RateLimitConfig,
  rateLimit,
  redisStore,
  type TierOptions,
} from "cooper-rate-limit";
import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forHono } from "cooper-rate-limit/hono";
import { rateLimit as forKoa } from "cooper-rate-limit/koa";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import { limitedFetch } from "cooper-rate-limit/outbound";
import express, { type Request, type Response } from "express";
import Fastify from "fastify";
import { Hono } from "hono";
import Koa from "koa";

// biome-ignore lint/suspicious/noExplicitAny: it is the type that Cooper gives a middleware.
type CooperMiddleware = (req: any, next: (req: any) => Promise<any>) => Promise<any>;

const config: RateLimitConfig = { window: "1m", max: 5, key: (req) => req.headers["x-api-key"] ?? req.email };
export const list: CooperMiddleware[] = [
  rateLimit(config),
  rateLimit({
    limits: [{ window: "1s", max: async (req) => req.plan }],
    count: (_, { result }) => !result.ok,
  }),
];

const store = redisStore({ url: process.env.REDIS_URL, timeout: "1s" });
export const decision: Promise<Decision> = createLimiter({ name: "a", window: "1m", max: 5, store }).consume({
  ip: "::1",
});

const plain = forNode({ window: "1m", max: 5, store: memoryStore(), key: (req) => req.url });
createServer((req, res) => plain(req, res, () => res.end()));

express()
  .use(plain, forNode({ window: "1m", max: 5, key: (req: Request) => req.body.email }))
  .post("/", forNode<Request>({ window: "1m", max: 5, skip: (req) => req.ips.length > 1 }), (_, res) =>
    res.end(),
  );

Fastify()
  .addHook("onRequest", forFastify({ window: "1m", max: 5, key: (req) => req.routeOptions.url }))
  .get(
    "/",
    { onRequest: forFastify({ window: "1m", max: 5, count: (_, { response }) => response.sent }) },
    () => "",
  );

type Env = { Variables: { user: string } };
new Hono<Env>()
  .use(forHono<Env>({ window: "1m", max: 5, key: (c) => c.get("user") }))
  .get("/", forHono({ window: "1m", max: 5, key: (c) => c.req.header("x-api-key") }), (c) => c.text(""));

interface Ours extends RateLimitConfig {
  note?: string;
}
export const preset = (changes: Partial<Ours>) =>
  rateLimit({ window: "1m", max: 5, shadow: process.env.SHADOW, ...changes });
forNode({ window: "1m", max: 5, key: (req) => req.headers["x-api-key"] ?? "anonymous" });
const overHttp2 = forNode<Http2ServerRequest, Http2ServerResponse>({ limits: [{ window: "1s", max: 5 }] });
createHttp2Server((req, res) => overHttp2(req, res, () => res.end()));

const basic = { window: "1m", max: 5 };
express()
  .use(forNode<Request, Response>({ ...basic, handler: (_req, res, _next, { limit }) => res.json(limit) }))
  .use(forNode({ ...basic, message: (req, { limit }) => `${req.url} ${limit}`, skip: ["10.0.0.0/8"] }))
  .get("/", (req, res) => void res.json(req.rateLimit?.remaining));
Fastify()
  .addHook("onRequest", forFastify({ ...basic, handler: (_, reply) => reply.code(503).send() }))
  .get("/", (request) => request.rateLimit?.remaining);
new Hono()
  .use(forHono({ ...basic, handler: (c) => c.text("", 503) }))
  .get("/", (c) => c.json(c.get("rateLimit")?.limit ?? 0));
new Koa()
  .use(forKoa({ ...basic, handler: (ctx) => ctx.throw(503) }))
  .use((ctx) => ctx.state.rateLimit?.remaining.toFixed());
export const POST = forFetch({ ...basic, name: "a" })((request, { params }: { params: string }) =>
  globalThis.Response.json([request.rateLimit?.remaining, params]),
);

rateLimit({ ...basic, algorithm: "sliding-log" });
createLimiter({ ...basic, name: "a", algorithm: "token-bucket", burst: 2 });
// TypeScript widens this `algorithm` to `string`.
const log = { window: "1m", max: 10, algorithm: "sliding-log" };
createLimiter({ name: "a", limits: [basic, { ...log, max: 5 }] });
createLimiter({ ...log, name: "a" });
rateLimit({ ...log, max: (req) => req.path.length });
rateLimit({ limits: [{ ...log, max: (_, ip) => ip.length }, { concurrent: 2 }] });
express().use(
  forNode({ ...basic, algorithm: "sliding-log" }),
  forNode<Request>({ ...log, max: (req) => req.ips.length }),
);
forFastify({ ...log, max: (request) => request.url.length });
forHono({ ...log, max: (c) => c.req.path.length });
forKoa({ ...log, max: (ctx) => ctx.path.length });
forFetch({ ...log, name: "a", max: (request) => request.url.length });
// What is read from the options is still one of the four names.
export const algorithmOf = (tier: TierOptions | RateLimitConfig): Algorithm | undefined => tier.algorithm;
export const asOptions = (options: Parameters<typeof createLimiter>[0]): LimiterOptions => options;
export const windowOf = (options: Parameters<typeof rateLimit>[0]): string | undefined => options.window;

const limiter = createLimiter({ name: "plan", period: "month", max: 5 });
void limiter.consume("a", { reserve: true, jobId: "job" }).then(() => limiter.charge("a", { jobId: "job" }));
createLimiter({ name: "a", window: "1m", max: (id) => id.length });
createLimiter({
  name: "a",
  limits: [
    { concurrent: async (id) => id.length },
    {
      period: "month",
      max: (id) => id.length,
      anchor: async () => ({ startsAt: new Date(), endsAt: "2028-01-01" }),
    },
  ],
});
list.push(
  rateLimit({ limiter, key: (req) => req.headers.authorization, settle: (_, { result }) => result.cost }),
);
express().use(forNode<Request>({ limiter, key: (req) => req.ips[0], count: "successes" }));
forFastify({ limiter, key: (request) => request.url });
forHono({ limiter, key: (c) => c.req.path });
forKoa({ limiter, key: (ctx) => ctx.path });
forFetch({ limiter, key: (request) => request.url });

// @ts-expect-error The limiter decides the policy.
rateLimit({ limiter, window: "1m", max: 5 });
// @ts-expect-error The limiter decides the store.
forNode({ limiter, store });
// @ts-expect-error No algorithm has this name.
createLimiter({ ...basic, name: "a", algorithm: "sliding_log" });
// @ts-expect-error A cap has no max.
rateLimit({ concurrent: 2, max: 5 });
// @ts-expect-error A fetch host needs a name.
forFetch(basic);
// @ts-expect-error A window has a unit.
rateLimit({ window: 60, max: 5 });
// @ts-expect-error It takes limits or a window.
rateLimit({ window: "1m", max: 5, limits: [] });
// @ts-expect-error A limiter needs a name.
createLimiter({ window: "1m", max: 5 });
// @ts-expect-error Fastify's request has no such field.
forFastify({ window: "1m", max: 5, key: (req) => req.nothing });

export const outbound: typeof fetch = limitedFetch({
  name: "llm",
  limits: [{ window: "1m", max: 500, algorithm: "token-bucket", unit: "tokens" }, { concurrent: 20 }],
  key: (request) => request.headers.get("x-org"),
  cost: { tokens: async (request) => (await request.text()).length },
  settle: (_, response) => ({ tokens: Number(response.headers.get("x-tokens")) }),
  priority: (request) => (request.method === "GET" ? "high" : "low"),
});
// @ts-expect-error: only the server's headers pause a key.
limitedFetch({ name: "llm", window: "1m", max: 5, lockout: "1m" });
