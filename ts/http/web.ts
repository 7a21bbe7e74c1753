// What the adapters that run on the web's Request and Response have in common.
import type { UnderlyingSource } from "node:stream/web";
import { type Ending, tellStatus } from "./mount.js";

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

export function onHangUp({ signal }: Request, leave: () => void): () => void {
  signal.addEventListener("abort", leave);
  return () => signal.removeEventListener("abort", leave);
}

/** A handler that streams its body has ended when the body has. */
function watchBody(body: ReadableStream, ending: Ending<Response>): ReadableStream {
  const reader = body.getReader();
  let isCancelled = false;
  const source: UnderlyingSource = {
    async pull(controller) {
      const { done, value } = await reader.read().catch((error) => {
        ending.handlerEnded();
        throw error;
      });
      if (isCancelled) return;
      if (!done) return controller.enqueue(value);
      ending.handlerEnded();
      controller.close();
    },
    cancel(reason) {
      isCancelled = true;
      ending.clientLeft();
      return reader.cancel(reason);
    },
  };
  // Reading one chunk ahead finds the end of a body that is already whole, even if nobody reads it.
  return new ReadableStream(source, { highWaterMark: 2 });
}

/** Runs the route's handler, and tells `ending` how that ends. One that gives no response has failed. */
export async function watch<Answer>(
  request: Request,
  info: ServerInfo | undefined,
  ending: Ending<Response>,
  run: () => Answer | PromiseLike<Answer>,
): Promise<Answer | Response> {
  // @hono/node-server makes the signal only when it is first read, and it must exist to be aborted.
  onHangUp(request, () => ending.clientLeft());
  if (hasHungUp(request, info)) ending.clientLeft();
  let answer: Answer | Response | undefined;
  let streams = false;
  try {
    answer = await run();
    if (ending.outlivesResponse && request.method !== "HEAD" && isResponse(answer) && answer.body) {
      answer = new Response(watchBody(answer.body, ending), answer);
      streams = true;
    }
    return answer;
  } finally {
    const response = isResponse(answer) ? answer : new Response(null, { status: 500 });
    tellStatus(ending, hasHungUp(request, info) ? undefined : response.status, response);
    if (!streams) ending.handlerEnded();
  }
}
