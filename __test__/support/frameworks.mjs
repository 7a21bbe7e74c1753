// Every HTTP adapter behind one shape, so that one table of behaviours runs against them all.
import { once } from "node:events";
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { createAdaptorServer } from "@hono/node-server";
import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forHono } from "cooper-rate-limit/hono";
import { rateLimit as forKoa } from "cooper-rate-limit/koa";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import express5 from "express";
import express4 from "express4";
import Fastify from "fastify";
import { Hono } from "hono";
import Koa from "koa";
import { freshName, gate, inTurn, LONG, sleep, stderrOf } from "./kit.mjs";

/** What `handle` gives is a status, or a stream for the body. */
const isStream = (answer) => answer instanceof Readable;
const respond = (res, answer) =>
  isStream(answer) ? pipeline(answer, res).catch(() => {}) : res.writeHead(answer).end();
const toResponse = (answer) =>
  isStream(answer) ? new Response(ReadableStream.from(answer)) : new Response(null, { status: answer });

const ofNode = {
  rateLimit: forNode,
  header: (req, name) => req.headers[name],
  handler: (text) => (_req, res, _next, decision) => res.end(text(decision)),
};
const ofExpress = (express) => ({
  ...ofNode,
  ownTrust: true,
  serve(limiters, handle, trusting) {
    const app = express().set("trust proxy", trusting === "all" || (trusting ? 1 : false));
    app.use(...limiters, (req, res, next) =>
      handle(req.url, req.rateLimit).then((answer) => respond(res, answer), next),
    );
    return createServer(app.use((error, _req, res, _next) => res.status(500).end(error.code)));
  },
});

/**
 * `serve` mounts the limiters before a handler that answers with the status that `handle` gives. `trusting` is true
 * for one proxy, or "all". `handler` makes the option of that name, which answers with some text.
 */
export const frameworks = {
  "node:http": {
    ...ofNode,
    serve: (limiters, handle) =>
      createServer((req, res) => {
        const step = (place) => async (error) => {
          if (error) res.writeHead(500).end(error.code);
          else if (place < limiters.length) limiters[place](req, res, step(place + 1));
          else respond(res, await handle(req.url, req.rateLimit).catch(() => 500));
        };
        step(0)();
      }),
  },
  "Express 4": ofExpress(express4),
  "Express 5": ofExpress(express5),
  Fastify: {
    ...ofNode,
    rateLimit: forFastify,
    ownTrust: true,
    handler: (text) => (_, reply, decision) => reply.send(text(decision)),
    async serve(limiters, handle, trusting) {
      const app = Fastify({ trustProxy: trusting === "all" || (trusting ? "127.0.0.1" : false) });
      for (const limiter of limiters) app.addHook("onRequest", limiter);
      app.get("/*", async (req, reply) => {
        const answer = await handle(req.url, req.rateLimit);
        return isStream(answer) ? reply.send(answer) : reply.code(answer).send();
      });
      app.setErrorHandler((error, _, reply) => reply.code(500).send(error.code));
      return (await app.ready()).server;
    },
  },
  Hono: {
    rateLimit: forHono,
    header: (c, name) => c.req.header(name),
    handler: (text) => (c, decision) => c.text(text(decision)),
    serve(limiters, handle) {
      const app = new Hono().use(...limiters).onError((error, c) => c.text(error.code ?? "", 500));
      app.get("*", async (c) => toResponse(await handle(c.req.path, c.get("rateLimit"))));
      return createAdaptorServer({ fetch: app.fetch });
    },
  },
  Koa: {
    ...ofNode,
    rateLimit: forKoa,
    ownTrust: true,
    handler: (text) => (ctx, decision) => Object.assign(ctx, { body: text(decision) }),
    serve(limiters, handle, trusting) {
      const app = new Koa({ proxy: Boolean(trusting), maxIpsCount: trusting === "all" ? 0 : 1 });
      app.use((ctx, next) =>
        next().catch((error) => Object.assign(ctx, { status: 500, body: error.code ?? "" })),
      );
      for (const limiter of limiters) app.use(limiter);
      app.use(async (ctx) => {
        const answer = await handle(ctx.url, ctx.state.rateLimit);
        Object.assign(ctx, isStream(answer) ? { body: answer } : { status: answer, body: "" });
      });
      app.silent = true;
      return createServer(app.callback());
    },
  },
  fetch: {
    rateLimit: (options) =>
      forFetch(options.limiter ? options : { name: `default-${freshName().slice(1)}`, ...options }),
    header: (request, name) => request.headers.get(name) ?? undefined,
    handler: (text) => (_, decision) => new Response(text(decision), { status: 429 }),
    serve(limiters, handle) {
      const route = async (request) =>
        toResponse(await handle(new URL(request.url).pathname, request.rateLimit));
      const wrapped = limiters.reduceRight((inner, limit) => limit(inner), route);
      const fetch = (...args) =>
        wrapped(...args).catch((error) => new Response(error.code ?? "", { status: 500 }));
      return createAdaptorServer({ fetch });
    },
  },
};

/**
 * The path is /status, /status/delay, or /status/held, which is answered once `held` is opened. /throw fails.
 * /stream sends one chunk of a body that it adds to `streams`.
 */
export async function startSite(t, { rateLimit, serve }, store, list, trusting) {
  const [handled, decisions, streams, held] = [[], [], [], gate()];
  const defaults = ({ limiter, limits, concurrent }) =>
    limiter || limits || concurrent ? {} : { window: LONG, max: 2 };
  const limiters = [list].flat().map((options) => rateLimit({ store, ...defaults(options), ...options }));
  async function handle(path, decision) {
    const [, status, delay = 0] = path.split("/");
    handled.push(path);
    decisions.push(decision);
    await (delay === "held" ? held.wait() : sleep(Number(delay)));
    if (status === "throw") throw new Error("the route failed");
    if (status !== "stream") return Number(status);
    const body = new Readable({ read() {} });
    body.push(Buffer.from("first"));
    streams.push(body);
    return body;
  }
  const server = await serve(limiters, handle, trusting);
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${server.address().port}`;
  async function get(path = "/200", headers = {}) {
    const response = await fetch(url + path, { headers, redirect: "manual" });
    return {
      status: response.status,
      headers: Object.fromEntries(response.headers),
      body: await response.text(),
    };
  }
  const statuses = (...paths) => inTurn(paths.length, async (n) => (await get(`/${paths[n]}`)).status);
  const withHeader = (name, ...values) =>
    inTurn(values.length, async (n) => (await get("/200", { [name]: values[n] })).status);
  return { url, server, get, statuses, withHeader, handled, decisions, streams, held, stderr: stderrOf(t) };
}
