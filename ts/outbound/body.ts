// Finds out when a response's body is over, without changing what its caller reads.
import { clearTimeout, setTimeout } from "node:timers";
import { onAbort } from "../common/signals.js";

/** A short body ends within this much, so it frees its slot even if nobody reads it. */
const READ_AHEAD_BYTES = 16_384;

const NO_BODY_STATUSES = [101, 204, 205, 304];

type Bytes = ReadableStream<Uint8Array>;
type Reader = ReadableStreamDefaultReader<Uint8Array>;

export interface Watcher {
  chunk(bytes: Uint8Array): void;
  /** Called once, when the body has ended, failed or been cancelled. */
  ended(isWhole: boolean): void;
  /** The caller has asked for nothing in `idleMs`. It may still read on later. */
  idle(): void;
  idleMs: number;
  signal: AbortSignal | undefined;
}

/** The runtime would close the connection of a body that is garbage collected, but our reader has locked that body. */
const dropped = new FinalizationRegistry<Reader>((reader) => void reader.cancel().catch(() => {}));

export const hasBody = (response: Response): response is Response & { body: Bytes } =>
  response.body !== null && !NO_BODY_STATUSES.includes(response.status);

/** A response with another body. The constructor cannot set `url` or `redirected`, and refuses a status such as 999. */
export function withBody(original: Response, body: Bytes | null): Response {
  const { status, statusText, headers, ok, url, redirected, type } = original;
  const init = {
    headers,
    status: status >= 200 && status <= 599 ? status : 500,
    statusText: /^[ -~]*$/.test(statusText) ? statusText : "",
  };
  function likeOriginal(response: Response): Response {
    const clone = (): Response => likeOriginal(Response.prototype.clone.call(response));
    for (const [name, value] of Object.entries({
      status,
      statusText,
      headers,
      ok,
      url,
      redirected,
      type,
      clone,
    }))
      Object.defineProperty(response, name, { value, configurable: true });
    return response;
  }
  return likeOriginal(new Response(body, init));
}

/** The side that faces the server. Nothing here may refer to the caller's stream, or that could not be collected. */
function readAhead(body: Bytes, watcher: Watcher): { reader: Reader; setReading(isReading: boolean): void } {
  const source = body.getReader();
  let hasEnded = false;
  let timer: NodeJS.Timeout | undefined;
  function setReading(isReading: boolean): void {
    clearTimeout(timer);
    if (!isReading && !hasEnded) timer = setTimeout(watcher.idle, watcher.idleMs).unref();
  }
  function end(isWhole: boolean): void {
    if (hasEnded) return;
    hasEnded = true;
    clearTimeout(timer);
    stopListening?.();
    watcher.ended(isWhole);
  }
  const stopListening = watcher.signal && onAbort(watcher.signal, () => end(false));
  source.closed.catch(() => end(false));
  setReading(false);
  if (watcher.signal?.aborted) end(false);
  const stream = new ReadableStream<Uint8Array>(
    {
      async pull(controller) {
        const { done, value } = await source.read();
        if (done) {
          end(true);
          return controller.close();
        }
        if (!hasEnded) watcher.chunk(value);
        controller.enqueue(value);
      },
      cancel(reason) {
        end(false);
        return source.cancel(reason);
      },
    },
    new ByteLengthQueuingStrategy({ highWaterMark: READ_AHEAD_BYTES }),
  );
  return { reader: stream.getReader(), setReading };
}

/** The stream to give the caller in place of `body`. It is a byte stream, as the body of a `fetch` is. */
export function watchBody(body: Bytes, watcher: Watcher): Bytes {
  const { reader, setReading } = readAhead(body, watcher);
  const stream = new ReadableStream({
    type: "bytes",
    async pull(controller) {
      watcher.signal?.throwIfAborted();
      setReading(true);
      let next = await reader.read();
      while (next.value?.byteLength === 0) next = await reader.read();
      setReading(false);
      // A byte stream takes a chunk's memory from its owner, so it gets a copy.
      if (next.value) return controller.enqueue(new Uint8Array(next.value));
      controller.close();
      (controller.byobRequest as ReadableStreamBYOBRequest | undefined)?.respond(0);
    },
    cancel: (reason) => reader.cancel(reason),
  });
  dropped.register(stream, reader);
  return stream;
}
