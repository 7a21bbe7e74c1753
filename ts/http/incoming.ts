// What the adapters that run on node:http read from its objects.
import type { EventEmitter } from "node:events";
import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from "node:http";
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2";
import type { Host } from "./gate.js";
import type { Refusal } from "./response.js";

export type AnyRequest = IncomingMessage | Http2ServerRequest;
export type AnyResponse = ServerResponse | Http2ServerResponse;

export function header(req: { headers?: IncomingHttpHeaders }, name: string): string | undefined {
  return req.headers?.[name]?.toString();
}

/** Addresses that are kept for documentation. More of them than any app has proxies. */
const MADE_UP_CHAIN = Array.from({ length: 16 }, (_, hop) => `192.0.2.${hop + 1}`);

/** Asks the framework's own `ip` getter about a made-up request. Fastify's getter reads it from `raw`. */
function believesAnyChain(req: object): boolean {
  const socket = { remoteAddress: "203.0.113.1" };
  const raw = { headers: { "x-forwarded-for": MADE_UP_CHAIN.join(", ") }, socket, connection: socket };
  const fields = { ...raw, raw };
  try {
    return Object.create(req, Object.getOwnPropertyDescriptors(fields)).ip === MADE_UP_CHAIN[0];
  } catch {
    // Some other framework's getter, which needs a real request.
    return false;
  }
}

/** By the prototype of an app's requests, which each app of Express and Fastify has for itself. */
const trustingApps = new WeakMap<object, boolean>();

/** An app is asked only once. Each made-up request has a new shape, and many would slow the getter for real ones. */
function trustsAll(req: object): boolean {
  const app: object = Object.getPrototypeOf(req) ?? req;
  if (!trustingApps.has(app)) trustingApps.set(app, believesAnyChain(req));
  return trustingApps.get(app) === true;
}

/** If another middleware, a timeout for one, has answered or begun to, the response is only ended. */
export function send(res: AnyResponse, { status, headers, body }: Refusal): void {
  if (!res.headersSent) {
    res.statusCode = status;
    for (const [name, value] of Object.entries(headers)) res.setHeader(name, value);
    (res as ServerResponse).end(body);
  } else if (!res.writableEnded) {
    res.end();
  }
}

/** Over HTTP/2 the stream stands in for the socket. */
export function isGone(res: AnyResponse): boolean {
  return "stream" in res ? res.stream.destroyed : res.req.socket?.destroyed === true;
}

/** One listener for each connection, since a client may pipeline many requests, and Node warns of more than ten. */
const leavers = new WeakMap<EventEmitter, Set<() => void>>();

export function onHangUp(req: AnyRequest, leave: () => void): () => void {
  const connection: EventEmitter = "stream" in req ? req.stream : req.socket;
  const all = leavers.get(connection) ?? new Set();
  if (!leavers.has(connection)) {
    leavers.set(connection, all);
    connection.once("close", () => {
      for (const leave of all) leave();
    });
  }
  all.add(leave);
  return () => all.delete(leave);
}

/** A request of node:http, or a framework's wrapper round one. */
export interface NodeRequest {
  headers: IncomingHttpHeaders;
  socket: { remoteAddress?: string | undefined; destroyed: boolean } | undefined;
  ip?: string | undefined;
  /** Fastify's. */
  raw?: AnyRequest;
}

/** How to read the requests of node:http, Express, Fastify and Nest. */
export const nodeHost: Host<NodeRequest> = {
  isRequest: (req) => typeof (req.raw?.on ?? (req as AnyRequest).on) === "function",
  peer: (req) => req.socket?.remoteAddress,
  hungUp: (req) => req.socket?.destroyed,
  ip: (req) => req.ip,
  trustsAll,
  header,
  onHangUp: (req, leave) => onHangUp(req.raw?.socket ? req.raw : (req as AnyRequest), leave),
};
