// How a request ends where the handler returns the web's Response.
import { finished, type Readable } from "node:stream";
import type { UnderlyingSource } from "node:stream/web";
import { clearTimeout, setTimeout } from "node:timers";
import { type Ending, SWITCHING_PROTOCOLS, tellStatus } from "./mount.js";
import { hasHungUp, isResponse, isSent, onHangUp, type ServerInfo, unwrapped } from "./web.js";

/** A body that nobody has begun to read by then was dropped, as by a timeout round the handler. */
const DROPPED_AFTER_MS = 1000;

/** The digests of what Next's `redirect()`, `notFound()`, `forbidden()` and `unauthorized()` throw. */
const NEXT_STATUS = /^NEXT_(?:REDIRECT;.*|HTTP_ERROR_FALLBACK);([2-5]\d\d);?$/s;

/** What the host will make of a handler's throw. */
function responseTo(error: unknown): Response {
  if (error instanceof Response) return error;
  const { digest } = Object(error);
  const status = digest === "NEXT_NOT_FOUND" ? 404 : NEXT_STATUS.exec(String(digest))?.[1];
  return new Response(null, { status: Number(status ?? 500) });
}

/** Reading one chunk ahead finds the end of a body that is already whole, even if nobody reads it. */
function readThrough(body: ReadableStream, ended: (isCancelled: boolean) => void): ReadableStream {
  const reader = body.getReader();
  let isCancelled = false;
  const source: UnderlyingSource = {
    async pull(controller) {
      const { done, value } = await reader.read().catch((error) => {
        ended(false);
        throw error;
      });
      if (isCancelled) return;
      if (!done) return controller.enqueue(value);
      ended(false);
      controller.close();
    },
    cancel(reason) {
      isCancelled = true;
      ended(true);
      return reader.cancel(reason);
    },
  };
  return new ReadableStream(source, { highWaterMark: 2 });
}

/** One request, from its admission to the end of its body. */
class RequestWatch {
  #hasClientLeft: boolean;
  #hasReturned = false;
  #dropped: NodeJS.Timeout | undefined;
  readonly #stopListening: () => void;
  /** Read at once, since Bun empties a request that it has upgraded. */
  readonly #asksForSocket: boolean;

  constructor(
    private readonly request: Request,
    private readonly info: ServerInfo,
    private readonly ending: Ending<Response>,
  ) {
    this.#asksForSocket = request.headers.has("sec-websocket-key");
    this.#hasClientLeft = hasHungUp(request, info);
    if (this.#hasClientLeft) ending.clientLeft();
    this.#stopListening = onHangUp(request, info, () => {
      this.#hasClientLeft = true;
      if (this.#hasReturned) this.#end(true);
      else ending.clientLeft();
    });
  }

  /** It gives the response to send. A handler that gives none has failed, unless it has upgraded its request. */
  returned<Answer>(answer: Answer): Answer | Response {
    const status = this.#isUpgraded(answer) ? SWITCHING_PROTOCOLS : isResponse(answer) ? answer.status : 500;
    this.#tell(status, isResponse(answer) ? answer : new Response(null, { status }));
    const hasBody = status !== SWITCHING_PROTOCOLS && this.request.method !== "HEAD" && !this.#hasClientLeft;
    if (hasBody && this.ending.outlivesResponse && isResponse(answer)) return this.#watchBody(answer);
    this.#end(false);
    return answer;
  }

  threw(error: unknown): void {
    const response = responseTo(error);
    this.#tell(response.status, response);
    this.#end(false);
  }

  /** After an upgrade, a handler under Bun returns nothing, and Hono's helper returns an empty 200. */
  #isUpgraded(answer: unknown): boolean {
    if (!this.#asksForSocket) return false;
    if (!isResponse(answer)) return this.info.upgrade !== undefined;
    return answer.status === 200 && answer.body === null;
  }

  #tell(status: number, response: Response): void {
    this.#hasReturned = true;
    // Deno aborts the signal of a request that it upgrades, just as if the client had left.
    const isSignalTrue = !(this.info.completed && status === SWITCHING_PROTOCOLS);
    this.#hasClientLeft = isSignalTrue && (this.#hasClientLeft || hasHungUp(this.request, this.info));
    tellStatus(this.ending, this.#hasClientLeft ? undefined : status, response);
  }

  /** Bun and Deno take a response's type, length and ranges from its body, so there the body is not wrapped. */
  #watchBody(response: Response): Response {
    const ended = (): void => this.#end(this.#hasClientLeft);
    if (this.info.completed) {
      this.info.completed.then(ended, ended);
      return response;
    }
    let body = isSent(response) ? null : response.body;
    if (body === null) {
      ended();
      return response;
    }
    this.#dropped = setTimeout(() => body?.locked || this.#end(true), DROPPED_AFTER_MS).unref();
    if (process.versions.bun) {
      finished(body as unknown as Readable, ended);
      return response;
    }
    body = readThrough(body, (isCancelled) => this.#end(isCancelled));
    return new Response(body, response);
  }

  #end(isCancelled: boolean): void {
    this.#stopListening();
    clearTimeout(this.#dropped);
    if (isCancelled) this.ending.bodyCancelled();
    else this.ending.handlerEnded();
  }
}

/** Runs the route's handler, and tells `ending` how that ends. */
export async function watch<Answer>(
  request: Request,
  info: ServerInfo | undefined,
  ending: Ending<Response>,
  run: () => Answer | PromiseLike<Answer>,
): Promise<Answer | Response> {
  const watched = new RequestWatch(request, unwrapped(info), ending);
  try {
    return watched.returned(await run());
  } catch (error) {
    watched.threw(error);
    throw error;
  }
}
