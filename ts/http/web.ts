// What the adapters that run on the web's Request and Response have in common.
import type { UnderlyingSource } from "node:stream/web";
import { type AnyRequest, onHangUp as onClose } from "./incoming.js";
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

/** @hono/node-server does not abort the signal of a pipelined request, so its socket is watched instead. */
export function onHangUp(request: Request, info: ServerInfo | undefined, leave: () => void): () => void {
  const { incoming } = unwrapped(info);
  if (incoming?.socket && "once" in incoming.socket) return onClose(incoming as AnyRequest, leave);
  const { signal } = request;
  signal.addEventListener("abort", leave);
  return () => signal.removeEventListener("abort", leave);
}

/** A handler that streams its body has ended when the body has. */
function watchBody(body: ReadableStream, ended: () => void, cancelled: () => void): ReadableStream {
  const reader = body.getReader();
  let isCancelled = false;
  const source: UnderlyingSource = {
    async pull(controller) {
      const { done, value } = await reader.read().catch((error) => {
        ended();
        throw error;
      });
      if (isCancelled) return;
      if (!done) return controller.enqueue(value);
      ended();
      controller.close();
    },
    cancel(reason) {
      isCancelled = true;
      cancelled();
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
  const stopListening = onHangUp(request, info, () => ending.clientLeft());
  const ended = (): void => {
    stopListening();
    ending.handlerEnded();
  };
  if (hasHungUp(request, info)) ending.clientLeft();
  let answer: Answer | Response | undefined;
  let streams = false;
  try {
    answer = await run();
    if (ending.outlivesResponse && request.method !== "HEAD" && isResponse(answer) && answer.body) {
      answer = new Response(
        watchBody(answer.body, ended, () => ending.clientLeft()),
        answer,
      );
      streams = true;
    }
    return answer;
  } finally {
    const response = isResponse(answer) ? answer : new Response(null, { status: 500 });
    tellStatus(ending, hasHungUp(request, info) ? undefined : response.status, response);
    if (!streams) ended();
  }
}
