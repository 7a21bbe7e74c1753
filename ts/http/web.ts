// What the adapters that run on the web's Request and Response read from them.
import { type AnyRequest, onHangUp as onClose } from "./incoming.js";

/** What @hono/node-server, `Bun.serve` and `Deno.serve` each pass beside the request. */
export interface ServerInfo {
  incoming?: { socket?: { remoteAddress?: string; destroyed?: boolean } };
  requestIP?(request: Request): { address: string } | null;
  upgrade?: unknown;
  remoteAddr?: { hostname?: string };
  /** Deno's: the response has been sent, or never will be. */
  completed?: Promise<void>;
  server?: ServerInfo;
}

export const unwrapped = (info: ServerInfo | null | undefined): ServerInfo => info?.server ?? info ?? {};

/** `null` if this host never shows a socket. */
export function peerOf(request: Request, given: ServerInfo | undefined): string | null | undefined {
  const info = unwrapped(given);
  if (!(info.incoming ?? info.requestIP ?? info.remoteAddr)) return null;
  return (
    info.incoming?.socket?.remoteAddress ?? info.requestIP?.(request)?.address ?? info.remoteAddr?.hostname
  );
}

export function hasHungUp(request: Request, info: ServerInfo | undefined): boolean {
  return request.signal.aborted || unwrapped(info).incoming?.socket?.destroyed === true;
}

/** By its shape, since frameworks bring classes of their own. */
export function isResponse(value: unknown): value is Response {
  return typeof (value as Response | undefined)?.headers?.get === "function";
}

/** An outer middleware, such as Hono's `timeout()`, may have sent the response already. */
export function isSent(response: Response): boolean {
  try {
    return response.body?.locked === true || response.bodyUsed;
  } catch {
    // @hono/node-server throws when asked for the body of one.
    return true;
  }
}

/** @hono/node-server does not abort the signal of a pipelined request, so its socket is watched instead. */
export function onHangUp(request: Request, info: ServerInfo | undefined, leave: () => void): () => void {
  const { incoming } = unwrapped(info);
  if (incoming?.socket && "once" in incoming.socket) return onClose(incoming as AnyRequest, leave);
  const { signal } = request;
  signal.addEventListener("abort", leave);
  return () => signal.removeEventListener("abort", leave);
}
