// What the adapters that run on the web's Request and Response have in common.
import type { Ending } from "./mount.js";

/** What @hono/node-server, `Bun.serve` and `Deno.serve` each pass beside the request. */
export interface ServerInfo {
  incoming?: { socket?: { remoteAddress?: string; destroyed?: boolean } };
  requestIP?(request: Request): { address: string } | null;
  remoteAddr?: { hostname?: string };
  server?: ServerInfo;
}

const unwrapped = (info: ServerInfo | null | undefined): ServerInfo => info?.server ?? info ?? {};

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

/** Runs the route's handler, and tells `ending` how that ends. One that gives no response has failed. */
export async function watch<Answer>(
  request: Request,
  info: ServerInfo | undefined,
  ending: Ending<Response>,
  run: () => Answer | PromiseLike<Answer>,
): Promise<Answer | Response> {
  // @hono/node-server makes the signal only when it is first read, and it must exist to be aborted.
  hasHungUp(request, info);
  let answer: Answer | undefined;
  try {
    answer = await run();
    return answer;
  } finally {
    const response = isResponse(answer) ? answer : new Response(null, { status: 500 });
    ending.answered(hasHungUp(request, info) ? undefined : response.status, response);
  }
}
