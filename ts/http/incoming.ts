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

export function onHangUp(req: AnyRequest, leave: () => void): () => void {
  const source: EventEmitter = "stream" in req ? req.stream : req.socket;
  source.on("close", leave);
  return () => source.off("close", leave);
}

/** Tells `ending` how the response ends. Its status counts if its head left before the client did. */
export function watch<Response>(
  res: AnyResponse,
  response: Response,
  ending: Ending<Response> | undefined,
): void {
  if (ending === undefined) return;
  const ended = (): void => {
    (res as ServerResponse).off("finish", ended).off("close", ended);
    tellStatus(ending, res.headersSent ? res.statusCode : undefined, response);
    if (res.writableEnded || !ending.outlivesResponse) return void ending.handlerEnded();
    ending.clientLeft();
    // With the client gone no event says that the handler has ended, so its call to `end` has to.
    const { end } = res;
    res.end = function (this: AnyResponse, ...args: unknown[]) {
      ending.handlerEnded();
      return Reflect.apply(end, this, args);
    };
  };
  if (isGone(res)) ended();
  else (res as ServerResponse).prependListener("finish", ended).on("close", ended);
}
