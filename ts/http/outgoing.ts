// How a request ends on node:http's response, under any framework.
import { subscribe } from "node:diagnostics_channel";
import type { ServerResponse } from "node:http";
import type { Readable } from "node:stream";
import { setImmediate, setTimeout } from "node:timers";
import { type AnyResponse, isGone, onHangUp } from "./incoming.js";
import { type Ending, QUIET_MS, reportStatus, SWITCHING_PROTOCOLS } from "./mount.js";
import { onRefusedPipeline } from "./refused-pipeline.js";

/**
 * What the framework shows of the handler. Express shows nothing, so there only its calls on the response are seen. Once a
 * handler has returned, the framework owns the body, and usually cancels it if the client leaves.
 */
type HandlerState = "hidden" | "running" | "returned";

/** Has `method` go through `around`, which calls the original with `run`. */
function intercept(target: object, method: string, around: (run: () => unknown) => unknown): void {
  const original = Reflect.get(target, method);
  Reflect.set(target, method, function (this: unknown, ...args: unknown[]) {
    return around(() => Reflect.apply(original, this, args));
  });
}

/** Reports to `ending` how a response ends. Its status counts if its head left before the client did. */
export class ResponseWatch<Response> {
  #hasClientLeft = false;
  #hasBodyEnded = false;
  /** The last stream that was piped into the response. */
  #source: Readable | undefined;
  #quiet: NodeJS.Timeout | undefined;
  #stopListening: (() => void) | undefined;
  /** For a request to upgrade: how much its socket had sent before. */
  readonly #sentBefore: number | undefined;

  constructor(
    private readonly res: AnyResponse,
    private readonly response: Response,
    private readonly ending: Ending<Response>,
    private handler: HandlerState = "hidden",
  ) {
    if (Reflect.get(res.req, "upgrade") === true) this.#sentBefore = res.req.socket.bytesWritten;
    if (ending.outlivesResponse) this.#watchCalls();
    if (isGone(res)) {
      this.#closed();
      return;
    }
    (res as ServerResponse).prependListener("finish", this.#closed).on("close", this.#closed);
    // These get no event of their own: HEAD over HTTP/2, and a response that is queued behind another.
    if ("stream" in res || (res.socket === null && res.req.socket))
      this.#stopListening = onHangUp(res.req, this.#closed);
  }

  /** With "hidden", the handler has returned but goes on writing the response by itself. */
  handlerReturned(handler: Exclude<HandlerState, "running"> = "returned"): void {
    this.handler = handler;
    if (this.#hasBodyEnded) this.ending.handlerEnded();
    else if (this.#hasClientLeft) this.#lookForEnd();
  }

  /** No event says that a handler has ended if its client has left, or is slow to read. Its own calls have to. */
  #watchCalls(): void {
    const { res } = this;
    this.#watchEnd();
    // A body that fails halfway is destroyed. So is one whose client has left, while its work may go on.
    intercept(res, "destroy", (run) => {
      if (!isGone(res)) this.#bodyEnded(res.headersSent);
      return run();
    });
    (res as ServerResponse).on("pipe", (source: Readable) => {
      this.#source = source;
      source.once("close", () => this.#lookForEnd());
      if (this.#hasClientLeft) this.#lookForEnd();
    });
  }

  #watchEnd(): void {
    const { res } = this;
    intercept(res, "end", (run) => {
      const hasHead = res.headersSent || !isGone(res);
      const result = run();
      this.#bodyEnded(hasHead);
      return result;
    });
  }

  /** A later middleware, such as compression, may have wrapped these methods, and passes no call on to a dead response. */
  #watchCallsAfterHangUp(): void {
    this.#watchEnd();
    // The next turn comes after the handler's `catch`, so `settle` sees what that does.
    onRefusedPipeline(this.res, () => setImmediate(() => this.#bodyEnded(false)));
    for (const method of ["write", "writeHead"]) {
      intercept(this.res, method, (run) => {
        this.#restartQuiet();
        return run();
      });
    }
  }

  #bodyEnded(hasHead: boolean): void {
    reportStatus(this.ending, hasHead ? this.res.statusCode : undefined, this.response);
    this.#hasBodyEnded = true;
    if (this.handler === "running" && this.ending.outlivesResponse) this.ending.clientLeft();
    else this.ending.handlerEnded();
  }

  readonly #closed = (): void => {
    const { res, ending } = this;
    (res as ServerResponse).off("finish", this.#closed).off("close", this.#closed);
    this.#stopListening?.();
    // A WebSocket library answers on the socket itself.
    const isUpgraded = !res.headersSent && res.req.socket?.bytesWritten > (this.#sentBefore ?? Infinity);
    if (isUpgraded) reportStatus(ending, SWITCHING_PROTOCOLS, this.response);
    if (isUpgraded || res.writableEnded || !ending.outlivesResponse)
      return void this.#bodyEnded(res.headersSent);
    reportStatus(ending, res.headersSent ? res.statusCode : undefined, this.response);
    this.#hasClientLeft = true;
    ending.clientLeft();
    this.#watchCallsAfterHangUp();
    this.#lookForEnd();
  };

  #restartQuiet(): void {
    if (!this.#hasClientLeft || this.handler === "running") return;
    const stopped = (): void => (this.handler === "hidden" ? this.ending.freeSlot() : this.#bodyEnded(false));
    this.#quiet ??= setTimeout(stopped, QUIET_MS).unref();
    this.#quiet.refresh();
  }

  /** Called when the client has left, or the body's source has closed. Streams pass such news on within a turn. */
  #lookForEnd(): void {
    const { res, ending } = this;
    if (res.headersSent || this.handler === "returned") this.#restartQuiet();
    setImmediate(() => {
      const source = this.#source?.readableEnded ? undefined : this.#source;
      const isOver = {
        running: false,
        hidden: this.#hasClientLeft && source?.destroyed,
        returned: source ? source.destroyed && (this.#hasClientLeft || res.headersSent) : this.#hasClientLeft,
      }[this.handler];
      if (!isOver) return;
      // `settle` waits for a source that is still cleaning up.
      if (source?.closed === false) ending.freeSlot();
      else this.#bodyEnded(res.headersSent);
    });
  }
}

/** By Fastify's reply: what to do when its async handler has returned. */
let returns: WeakMap<object, () => void> | undefined;

/** Fastify sends no reply for an async handler that returns nothing after its client has left. It reports only to this channel. */
function watchReturns(): WeakMap<object, () => void> {
  const watched = new WeakMap<object, () => void>();
  subscribe("tracing:fastify.request.handler:asyncEnd", (event) => watched.get(Object(event).reply)?.());
  return watched;
}

/** For Fastify's reply. A handler has returned when that is sent. */
export function watchReply<Reply>(reply: Reply & { raw: AnyResponse }, ending: Ending<Reply>): void {
  const watch = new ResponseWatch(reply.raw, reply, ending);
  if (!ending.outlivesResponse) return;
  intercept(reply, "send", (run) => {
    const result = run();
    watch.handlerReturned();
    return result;
  });
  returns ??= watchReturns();
  returns.set(reply, () => isGone(reply.raw) && !reply.raw.headersSent && watch.handlerReturned());
  // A handler that awaits its reply returns as soon as the client leaves, while its callbacks may still be at work.
  intercept(reply, "then", (run) => {
    returns?.delete(reply);
    return run();
  });
}
