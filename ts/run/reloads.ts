// Notices Cooper's hot reloads, which come to the worker on stdin, as JSON lines among the requests.

const METHOD = Buffer.from('"invalidate"');
/** A request's body may hold the same words, but cannot start a line. */
const RELOAD = /^\{"id":\d+,"method":"invalidate"/;
/** Enough of a line to match `RELOAD`. */
const HEAD_LENGTH = 64;
const NEWLINE = 0x0a;

/** Calls `reload` just before the bridge reads each such line. */
export function onReload(reload: () => void): void {
  let unfinished = "";
  // Unlike `on`, this does not start the stream, so the bridge misses nothing.
  process.stdin.prependListener("data", (chunk: Buffer) => {
    if (unfinished === "" && chunk[chunk.length - 1] === NEWLINE && !chunk.includes(METHOD)) return;
    const lines = (unfinished + chunk.toString("latin1")).split("\n");
    unfinished = (lines.pop() as string).slice(0, HEAD_LENGTH);
    for (const line of lines) if (RELOAD.test(line)) reload();
  });
}
