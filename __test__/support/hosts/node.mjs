// The hosts that answer on node:http's response, each in its own way.
import { createHash } from "node:crypto";
import { createReadStream, readFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import { PassThrough, pipeline, Readable } from "node:stream";
import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
import { rateLimit as forKoa } from "cooper-rate-limit/koa";
import { rateLimit as forNest } from "cooper-rate-limit/nest";
import { rateLimit as forNode } from "cooper-rate-limit/node";

export const RANGE = { start: 10 };

/** It sends one chunk, and at the cell's next step it ends, or for "late-throw" fails. */
function streamOf(cell) {
  const body = new Readable({ read() {} });
  body.push("first");
  cell.rest.then(() => (cell.kind === "late-throw" ? body.destroy(new Error("failed")) : body.push(null)));
  return body;
}

/** A loop that stops when the client leaves, and does not end the response then. */
function sendEvents(cell, sink) {
  if (cell.hasClientLeft) return;
  const timer = setInterval(() => sink.write(":\n\n"), 20);
  sink.on("close", () => clearInterval(timer));
  cell.rest.then(() => sink.end(void clearInterval(timer)));
}

function upgrade(req, res) {
  const key = `${req.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = createHash("sha1").update(key).digest("base64");
  // As a WebSocket library does it, past the response.
  const head = `HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ${accept}`;
  if (req.socket.destroyed) res.end();
  else req.socket.write(`${head}\r\n\r\n`);
}

/** Sends a request to upgrade through the app, as @fastify/websocket does. */
function withUpgrades(server) {
  return server.on("upgrade", (req, socket) => {
    const res = new http.ServerResponse(req);
    res.assignSocket(socket);
    socket.on("error", () => {}).on("end", () => socket.destroy());
    server.emit("request", req, res);
    socket.resume();
  });
}

/** What a handler gives to a framework that sends the body for it. */
function answerOf(cell) {
  switch (cell.kind) {
    case "plain":
      return { status: 201, body: { ok: true } };
    case "large":
      return { status: 200, body: readFileSync(cell.file) };
    case "file":
      return { status: 200, body: createReadStream(cell.file) };
    case "range":
      return { status: 206, body: createReadStream(cell.file, RANGE) };
    case "redirect":
      return { status: 302, body: "moved", headers: { location: "/there" } };
    case "throw":
      throw new Error("failed");
    default:
      return { status: 200, body: streamOf(cell) };
  }
}

function answerRaw(cell, req, res) {
  if (cell.kind === "upgrade") return upgrade(req, res);
  // Such a handler's end shows only in this call.
  cell.end.then(() => res.end());
  if (cell.kind === "events" || cell.kind === "late-throw") {
    res.writeHead(200, { "content-type": "text/event-stream" }).write(":\n\n");
    return cell.kind === "events"
      ? sendEvents(cell, res)
      : cell.rest.then(() => Promise.reject(new Error("failed")));
  }
  const { status, body, headers } = answerOf(cell);
  res.writeHead(status, headers);
  if (req.method === "HEAD") res.end();
  else if (body instanceof Readable) pipeline(body, res, () => {});
  else res.end(Buffer.isBuffer(body) ? body : JSON.stringify(body));
}

const serverOf = (isHttp2, listener) =>
  isHttp2 ? http2.createServer(listener) : withUpgrades(http.createServer(listener));

const plain =
  (isHttp2) =>
  ({ optionsWith, begin }) => {
    const limit = forNode(optionsWith((req) => req.url));
    return serverOf(isHttp2, (req, res) =>
      limit(req, res, () =>
        begin(req.url, req)
          .then((cell) => answerRaw(cell, req, res))
          .catch(() => (res.headersSent ? res.destroy() : res.writeHead(500).end())),
      ),
    );
  };

const express =
  (name) =>
  async ({ optionsWith, begin }) => {
    const app = (await import(name)).default().set("env", "test");
    async function answer(cell, req, res) {
      if (cell.kind === "file" || cell.kind === "range") {
        cell.end.then(() => res.end());
        res.sendFile(cell.file, () => {});
      } else if (cell.kind === "plain") res.status(201).json({ ok: true });
      else if (cell.kind === "redirect") res.redirect("/there");
      else await answerRaw(cell, req, res);
    }
    app.use(forNode(optionsWith((req) => req.url)), (req, res, next) => {
      begin(req.url, req)
        .then((cell) => answer(cell, req, res))
        .catch(next);
    });
    return serverOf(false, app);
  };

function answerFastify(cell, req, reply) {
  if (cell.kind === "events" || cell.kind === "upgrade") return answerRaw(cell, req.raw, reply.hijack().raw);
  const { status, body, headers = {} } = answerOf(cell);
  return reply.code(status).headers(headers).send(body);
}

const fastify =
  (isHttp2) =>
  async ({ optionsWith, begin }) => {
    const app = (await import("fastify")).default({ http2: isHttp2 });
    app.addHook("onRequest", forFastify(optionsWith((req) => req.url)));
    app.get("/*", async (req, reply) => answerFastify(await begin(req.url, req.raw), req, reply));
    const { server } = await app.ready();
    return isHttp2 ? server : withUpgrades(server);
  };

const koa =
  (name, isHttp2) =>
  async ({ optionsWith, begin }) => {
    const app = Object.assign(new (await import(name)).default(), { silent: true });
    app.use(forKoa(optionsWith((ctx) => ctx.url))).use(async (ctx) => {
      const cell = await begin(ctx.url, ctx.req);
      if (cell.kind === "upgrade") {
        ctx.respond = false;
        return upgrade(ctx.req, ctx.res);
      }
      if (cell.kind === "events") {
        ctx.body = new PassThrough();
        return sendEvents(cell, ctx.body);
      }
      const { status, body, headers = {} } = answerOf(cell);
      Object.assign(ctx, { body, status }).set(headers);
    });
    return serverOf(isHttp2, app.callback());
  };

const nest =
  (isFastify) =>
  async ({ optionsWith, begin }) => {
    const { nestApp } = await import("../nest.mjs");
    const { All, HttpCode, Req, Res, StreamableFile, UseGuards } = await import("@nestjs/common");
    async function handle(req, res) {
      const cell = await begin(req.url, req.raw ?? req);
      if (cell.kind === "events" || cell.kind === "upgrade") {
        await (isFastify ? answerFastify(cell, req, res) : answerRaw(cell, req, res));
        // Nest would answer once more.
        return new Promise(() => {});
      }
      const { status, body, headers = {} } = answerOf(cell);
      res.status(status);
      for (const [name, value] of Object.entries(headers)) res.header(name, value);
      // Nest pipes a file into Express's response, and does not end that when the client has left.
      cell.end.then(() => (res.raw ?? res).end());
      return body instanceof Readable || Buffer.isBuffer(body) ? new StreamableFile(body) : body;
    }
    const decorators = [All("*"), HttpCode(200), UseGuards(forNest(optionsWith((req) => req.url)))];
    const app = await nestApp(isFastify, {
      any: { handle, decorators, parameters: [Req(), Res({ passthrough: true })] },
    });
    await app.init();
    await app.getHttpAdapter().getInstance().ready?.();
    return withUpgrades(app.getHttpServer());
  };

export const nodeHosts = {
  "node:http": plain(false),
  "node:http2": plain(true),
  "Express 4": express("express4"),
  "Express 5": express("express"),
  Fastify: fastify(false),
  "Fastify over HTTP/2": fastify(true),
  "Koa 2": koa("koa2", false),
  "Koa 3": koa("koa", false),
  "Koa 3 over HTTP/2": koa("koa", true),
  "Nest on Express": nest(false),
  "Nest on Fastify": nest(true),
};
