// What the adapters that run on node:http read from its objects.
import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from "node:http";
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2";

export type AnyRequest = IncomingMessage | Http2ServerRequest;
export type AnyResponse = ServerResponse | Http2ServerResponse;

export function forwardedFor(req: { headers: IncomingHttpHeaders }): string | undefined {
  return req.headers["x-forwarded-for"]?.toString();
}

/** Calls `delivered` once the response has been sent, but not if the client hung up before that. */
export function whenDelivered(res: AnyResponse, delivered: () => void): void {
  const { socket } = res.req;
  (res as ServerResponse).prependOnceListener("finish", () => {
    // Over HTTP/2 the stream stands in for the socket. It is closed by now, and "finish" comes either way.
    if ("stream" in res ? res.writableEnded && !res.stream.aborted : !socket?.destroyed) delivered();
  });
}
