// What the adapters that run on node:http read from its objects.
import type { EventEmitter } from "node:events";
import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from "node:http";
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2";
import { type Ending, tellStatus } from "./mount.js";
import type { Refusal } from "./response.js";

export type AnyRequest = IncomingMessage | Http2ServerRequest;
export type AnyResponse = ServerResponse | Http2ServerResponse;

export function header(req: { headers?: IncomingHttpHeaders }, name: string): string | undefined {
  return req.headers?.[name]?.toString();
}

/** Addresses that are kept for documentation. More of them than any app has proxies. */
const MADE_UP_CHAIN = Array.from({ length: 16 }, (_, hop) => `192.0.2.${hop + 1}`);

/** Asks the framework's own `ip` getter about a made-up request. `wrap` puts that where the getter reads it. */
export function believesAnyChain(req: object, wrap: (message: object) => object): boolean {
  const socket = { remoteAddress: "203.0.113.1" };
  const fields = wrap({
    headers: { "x-forwarded-for": MADE_UP_CHAIN.join(", ") },
    socket,
    connection: socket,
  });
  try {
    return Object.create(req, Object.getOwnPropertyDescriptors(fields)).ip === MADE_UP_CHAIN[0];
  } catch {
    // Some other framework's getter, which needs a real request.
    return false;
  }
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

/** No event says that a handler has ended if its client has left, or is slow to read. Its own calls have to. */
function watchHandler(res: AnyResponse, ended: (hasHead: boolean) => void, streams: () => boolean): void {
  const { end, destroy } = res;
  res.end = function (this: AnyResponse, ...args: unknown[]) {
    const wasGone = isGone(res);
    const hasHead = res.headersSent || !wasGone;
    const result = Reflect.apply(end, this, args);
    if (!(wasGone && streams())) ended(hasHead);
    return result;
  };
  // A body that fails halfway is destroyed. So is one whose client has left, while its work may go on.
  res.destroy = function (this: AnyResponse, ...args: unknown[]) {
    if (!isGone(res)) ended(res.headersSent);
    return Reflect.apply(destroy, this, args);
  };
}

/**
 * Tells `ending` how the response ends. Its status counts if its head left before the client did. `streams` is for a
 * framework that calls `end` itself when the client has left, though the handler may still be feeding a stream.
 */
export function watch<Response>(
  res: AnyResponse,
  response: Response,
  ending: Ending<Response> | undefined,
  streams = (): boolean => false,
): void {
  if (ending === undefined) return;
  const tell = (hasHead: boolean): void => tellStatus(ending, hasHead ? res.statusCode : undefined, response);
  let stopListening: (() => void) | undefined;
  const closed = (): void => {
    (res as ServerResponse).off("finish", closed).off("close", closed);
    stopListening?.();
    tell(res.headersSent);
    if (res.writableEnded || !ending.outlivesResponse) ending.handlerEnded();
    else ending.clientLeft();
  };
  if (ending.outlivesResponse) {
    watchHandler(
      res,
      (hasHead) => {
        tell(hasHead);
        ending.handlerEnded();
      },
      streams,
    );
  }
  if (isGone(res)) return void closed();
  (res as ServerResponse).prependListener("finish", closed).on("close", closed);
  // A response that is queued behind another on its connection gets no event of its own.
  if (res.socket === null && res.req.socket) stopListening = onHangUp(res.req, closed);
}
