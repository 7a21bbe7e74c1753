// How a request ends on node:http's response, under any framework.
import type { ServerResponse } from "node:http";
import type { Readable } from "node:stream";
import { setImmediate, setTimeout } from "node:timers";
import { type AnyResponse, isGone, onHangUp } from "./incoming.js";
import { type Ending, SWITCHING_PROTOCOLS, tellStatus } from "./mount.js";

/** A handler that writes nothing for this long to a client who has left is taken to have stopped. */
const QUIET_MS = 1000;

/**
 * What the framework shows of the handler. Express shows nothing, so there only its calls on the response tell. Once a
 * handler has returned, the framework owns the body, and cancels it if the client leaves.
 */
type Handler = "hidden" | "running" | "returned";

/** Has `method` go through `around`, which calls the original with `run`. */
function intercept(target: object, method: string, around: (run: () => unknown) => unknown): void {
  const original = Reflect.get(target, method);
  Reflect.set(target, method, function (this: unknown, ...args: unknown[]) {
    return around(() => Reflect.apply(original, this, args));
  });
}

/** Tells `ending` how a response ends. Its status counts if its head left before the client did. */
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
    private handler: Handler = "hidden",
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
  handlerReturned(handler: Exclude<Handler, "running"> = "returned"): void {
    this.handler = handler;
    if (this.#hasBodyEnded) this.ending.handlerEnded();
    else if (this.#hasClientLeft) this.#lookForEnd();
  }

  /** No event says that a handler has ended if its client has left, or is slow to read. Its own calls have to. */
  #watchCalls(): void {
    const { res } = this;
    intercept(res, "end", (run) => {
      const hasHead = res.headersSent || !isGone(res);
      const result = run();
      this.#bodyEnded(hasHead);
      return result;
    });
    // A body that fails halfway is destroyed. So is one whose client has left, while its work may go on.
    intercept(res, "destroy", (run) => {
      if (!isGone(res)) this.#bodyEnded(res.headersSent);
      return run();
    });
    for (const method of ["write", "writeHead"]) {
      intercept(res, method, (run) => {
        this.#restartQuiet();
        return run();
      });
    }
    (res as ServerResponse).on("pipe", (source: Readable) => {
      this.#source = source;
      source.once("close", () => this.#lookForEnd());
      if (this.#hasClientLeft) this.#lookForEnd();
    });
  }

  #bodyEnded(hasHead: boolean): void {
    tellStatus(this.ending, hasHead ? this.res.statusCode : undefined, this.response);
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
    if (isUpgraded) tellStatus(ending, SWITCHING_PROTOCOLS, this.response);
    if (isUpgraded || res.writableEnded || !ending.outlivesResponse)
      return void this.#bodyEnded(res.headersSent);
    tellStatus(ending, res.headersSent ? res.statusCode : undefined, this.response);
    this.#hasClientLeft = true;
    ending.clientLeft();
    this.#lookForEnd();
  };

  #restartQuiet(): void {
    if (!this.#hasClientLeft || this.handler !== "hidden") return;
    this.#quiet ??= setTimeout(() => this.ending.freeSlot(), QUIET_MS).unref();
    this.#quiet.refresh();
  }

  /** Called when the client has left, or the body's source has closed. Streams pass such news on within a turn. */
  #lookForEnd(): void {
    const { res, ending } = this;
    if (this.#hasClientLeft && this.handler === "returned") ending.freeSlot();
    if (res.headersSent) this.#restartQuiet();
    setImmediate(() => {
      const source = this.#source?.destroyed && !this.#source.readableEnded ? this.#source : undefined;
      const isOver = {
        running: false,
        hidden: this.#hasClientLeft && source,
        returned: this.#hasClientLeft || (source && res.headersSent),
      }[this.handler];
      if (!isOver) return;
      // `settle` waits for a source that is still cleaning up.
      if (source?.closed === false) ending.freeSlot();
      else this.#bodyEnded(res.headersSent);
    });
  }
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
}
