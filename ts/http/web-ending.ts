// How a request ends where the handler returns the web's Response.
import { finished, type Readable } from "node:stream";
import type { UnderlyingSource } from "node:stream/web";
import { clearTimeout, setTimeout } from "node:timers";
import { type Ending, QUIET_MS, reportStatus, SWITCHING_PROTOCOLS } from "./mount.js";
import { hasHungUp, isResponse, isSent, onHangUp, type ServerInfo, unwrapped } from "./web.js";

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
function readThrough(
  body: ReadableStream,
  passed: () => void,
  ended: (isCancelled: boolean) => void,
): ReadableStream {
  const reader = body.getReader();
  let isCancelled = false;
  const source: UnderlyingSource = {
    async pull(controller) {
      const { done, value } = await reader.read().catch((error) => {
        ended(false);
        throw error;
      });
      if (isCancelled) return;
      passed();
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

/** To read `completed` makes a promise, whose rejection would end the process if nobody handled it. */
const isDeno = (info: ServerInfo): boolean => "completed" in info;

/** One request, from its admission to the end of its body. */
class RequestWatch {
  #hasClientLeft: boolean;
  #hasReturned = false;
  /** Under Node, a body's end shows in the stream that it is read through. */
  readonly #readsThrough: boolean;
  #quiet: NodeJS.Timeout | undefined;
  readonly #stopListening: () => void;
  /** Read at once, since Bun empties a request that it has upgraded. */
  readonly #asksForSocket: boolean;

  constructor(
    private readonly request: Request,
    private readonly info: ServerInfo,
    private readonly ending: Ending<Response>,
  ) {
    this.#asksForSocket = request.headers.has("sec-websocket-key");
    this.#readsThrough = !isDeno(info) && !process.versions.bun;
    this.#hasClientLeft = hasHungUp(request, info);
    if (this.#hasClientLeft) ending.clientLeft();
    this.#stopListening = onHangUp(request, info, () => {
      this.#hasClientLeft = true;
      this.#quiet?.refresh();
      if (this.#hasReturned && !this.#readsThrough) this.#end(true);
      else ending.clientLeft();
    });
  }

  /** It gives the response to send. A handler that gives none has failed, unless it has upgraded its request. */
  returned<Answer>(answer: Answer): Answer | Response {
    const status = this.#isUpgraded(answer) ? SWITCHING_PROTOCOLS : isResponse(answer) ? answer.status : 500;
    this.#report(status, isResponse(answer) ? answer : new Response(null, { status }));
    const hasBody = status !== SWITCHING_PROTOCOLS && this.request.method !== "HEAD" && isResponse(answer);
    const mayGoOn = this.#readsThrough || !this.#hasClientLeft;
    if (hasBody && mayGoOn && this.ending.outlivesResponse) return this.#watchBody(answer);
    this.#end(false);
    return answer;
  }

  threw(error: unknown): void {
    const response = responseTo(error);
    this.#report(response.status, response);
    this.#end(false);
  }

  /** After an upgrade, a handler under Bun returns nothing, and Hono's helper returns an empty 200. */
  #isUpgraded(answer: unknown): boolean {
    if (!this.#asksForSocket) return false;
    if (!isResponse(answer)) return this.info.upgrade !== undefined;
    return answer.status === 200 && answer.body === null;
  }

  #report(status: number, response: Response): void {
    this.#hasReturned = true;
    // Deno aborts the signal of a request that it upgrades, just as if the client had left.
    const isSignalTrue = !(isDeno(this.info) && status === SWITCHING_PROTOCOLS);
    this.#hasClientLeft = isSignalTrue && (this.#hasClientLeft || hasHungUp(this.request, this.info));
    reportStatus(this.ending, this.#hasClientLeft ? undefined : status, response);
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
    // A host may drop a body unread, as after a timeout, or forget to cancel it when the client leaves.
    const isRead = (): unknown => body?.locked && !this.#hasClientLeft;
    this.#quiet = setTimeout(() => isRead() || this.#end(true), QUIET_MS).unref();
    if (!this.#readsThrough) {
      finished(body as unknown as Readable, ended);
      return response;
    }
    body = readThrough(
      body,
      () => this.#hasClientLeft && this.#quiet?.refresh(),
      (isCancelled) => this.#end(isCancelled),
    );
    return new Response(body, response);
  }

  #end(isCancelled: boolean): void {
    this.#stopListening();
    clearTimeout(this.#quiet);
    if (isCancelled) this.ending.bodyCancelled();
    else this.ending.handlerEnded();
  }
}

/** Runs the route's handler, and reports to `ending` how that ends. */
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
