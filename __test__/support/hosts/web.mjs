// The hosts whose handlers return a Response, on the server that each runtime has for them.
import { createReadStream, readFileSync } from "node:fs";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forHono } from "cooper-rate-limit/hono";
import { RANGE } from "./node.mjs";

const { Bun, Deno } = globalThis;
const bytes = (text) => new TextEncoder().encode(text);

function streamOf(cell) {
  let timer;
  return new ReadableStream({
    start(controller) {
      controller.enqueue(bytes(cell.kind === "events" ? ":\n\n" : "first"));
      if (cell.kind === "events") timer = setInterval(() => controller.enqueue(bytes(":\n\n")), 20);
    },
    async pull(controller) {
      await cell.rest;
      clearInterval(timer);
      if (cell.kind === "late-throw") controller.error(new Error("failed"));
      else controller.close();
    },
    cancel: () => clearInterval(timer),
  });
}

function fileOf({ file, kind }) {
  // Bun answers the request's range by itself.
  if (Bun) return new Response(Bun.file(file));
  const isRange = kind === "range";
  // `Readable.toWeb` can end the process if it is cancelled just after a read.
  return new Response(ReadableStream.from(createReadStream(file, isRange ? RANGE : {})), {
    status: isRange ? 206 : 200,
  });
}

function responseOf(cell) {
  switch (cell.kind) {
    case "plain":
      return Response.json({ ok: true }, { status: 201 });
    case "large":
      return new Response(readFileSync(cell.file));
    case "file":
    case "range":
      return fileOf(cell);
    case "redirect":
      return Response.redirect("http://localhost/there");
    case "throw":
      throw new Error("failed");
    default:
      return new Response(streamOf(cell));
  }
}

async function serve(fetch, websocket = { message() {} }) {
  const [where, failed] = [{ hostname: "127.0.0.1", port: 0 }, () => new Response("failed", { status: 500 })];
  if (Bun) return Bun.serve({ ...where, fetch, websocket, error: failed, idleTimeout: 0 }).port;
  if (Deno) return Deno.serve({ ...where, onListen() {}, onError: failed }, fetch).addr.port;
  const [{ createAdaptorServer }, { WebSocketServer }] = [
    await import("@hono/node-server"),
    await import("ws"),
  ];
  return createAdaptorServer({ fetch, websocket: { server: new WebSocketServer({ noServer: true }) } });
}

const hono =
  (load) =>
  async ({ optionsWith, begin }) => {
    const { Hono, upgradeWebSocket, websocket } = await load();
    // Bun empties a request that it has upgraded, but Hono has read the path by then.
    const app = new Hono()
      .use(forHono(optionsWith((c) => c.req.path)))
      .onError((_, c) => c.text("failed", 500));
    app.get("*", async (c) => {
      const cell = await begin(c.req.path, c.req.raw);
      return cell.kind === "upgrade" ? upgradeWebSocket(c, {}) : responseOf(cell);
    });
    return serve(app.fetch, websocket);
  };

/** Hono 5 has no helpers for Bun and Deno, so there the route calls the runtime itself. */
function upgradeWebSocket(c) {
  if (Deno) return Deno.upgradeWebSocket(c.req.raw).response;
  c.env.upgrade(c.req.raw);
  return new Response(null);
}

export const webHosts = {
  Hono: hono(async () => ({
    ...(await import("hono")),
    ...(await import(Bun ? "hono/bun" : Deno ? "hono/deno" : "@hono/node-server")),
  })),
  "Hono 5": hono(async () => ({ ...(await import("../../newest/hono.mjs")), upgradeWebSocket })),
  fetch({ optionsWith, begin }) {
    const paths = new WeakMap();
    const route = forFetch(optionsWith((request) => paths.get(request)))(async (request, server) => {
      const cell = await begin(request.url, request);
      // @hono/node-server answers HEAD only when the body has ended.
      if (cell.kind === "head" && !Bun && !Deno) return new Response("first");
      if (cell.kind !== "upgrade") return responseOf(cell);
      return Deno ? Deno.upgradeWebSocket(request).response : void server.upgrade(request);
    });
    return serve((request, server) => paths.set(request, request.url) && route(request, server));
  },
};
