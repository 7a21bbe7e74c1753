// What the adapters that run on node:http read from its objects.
import type { IncomingHttpHeaders, ServerResponse } from "node:http";

export function forwardedFor(req: { headers: IncomingHttpHeaders }): string | undefined {
  return req.headers["x-forwarded-for"]?.toString();
}

/** Calls `delivered` once the response has been sent, but not if the client hung up before that. */
export function whenDelivered(res: ServerResponse, delivered: () => void): void {
  const { socket } = res.req;
  res.prependOnceListener("finish", () => {
    if (!socket?.destroyed) delivered();
  });
}
