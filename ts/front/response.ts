// Passes Cooper's response on. Only a refusal is read and changed.
import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from "node:http";

/** Cooper's refusal is about 90 bytes. This leaves room for a long message of the app's own. */
const LARGEST_REFUSAL = 16 * 1024;

/** Node writes these anew for the client's connection. */
const HOP_BY_HOP = new Set(["connection", "keep-alive", "proxy-connection", "trailer", "upgrade"]);

interface Refusal {
  body: Buffer;
  seconds: number;
}

/** The body with `error.retryAfter`, if it is a RATE_LIMITED error that tells the wait. */
function completed(body: Buffer): Refusal | undefined {
  let json: { error?: { code?: unknown; message?: unknown; retryAfter?: unknown } } | null;
  try {
    json = JSON.parse(body.toString());
  } catch {
    return undefined;
  }
  const error = json?.error;
  if (error?.code !== "RATE_LIMITED" || typeof error.message !== "string") return undefined;
  // The last one is the limiter's. An app's own message may come before it.
  const digits = [...error.message.matchAll(/Try again in (\d{1,15})s\./g)].at(-1)?.[1];
  if (digits === undefined) return undefined;
  const seconds = Number(digits);
  error.retryAfter ??= seconds;
  return { body: Buffer.from(JSON.stringify(json)), seconds };
}

/** The answer to HEAD has no body to take the wait from, and its Content-Length must stay. */
function mayBeRefusal({ statusCode, headers }: IncomingMessage, method: string | undefined): boolean {
  return (
    statusCode === 429 &&
    method !== "HEAD" &&
    /^application\/json\b/i.test(headers["content-type"] ?? "") &&
    (headers["content-encoding"] ?? "identity") === "identity" &&
    Number(headers["content-length"] ?? 0) <= LARGEST_REFUSAL
  );
}

function writeHead(from: IncomingMessage, to: ServerResponse, refusal?: Refusal): void {
  const headers: OutgoingHttpHeaders = {};
  for (const [name, value] of Object.entries(from.headers)) {
    if (!HOP_BY_HOP.has(name)) headers[name] = value;
  }
  // Node has taken the chunks apart, and makes its own for a client that can read them.
  if (headers["transfer-encoding"] === "chunked") delete headers["transfer-encoding"];
  if (refusal) {
    delete headers["transfer-encoding"];
    headers["content-length"] = refusal.body.length;
    headers["retry-after"] ??= String(refusal.seconds);
  }
  to.writeHead(from.statusCode ?? 502, from.statusMessage, headers);
}

/** Resolves to the whole body. One that is too large is put back into the stream, and gives undefined. */
function readSmall(from: IncomingMessage): Promise<Buffer | undefined> {
  return new Promise((resolve) => {
    const chunks: Buffer[] = [];
    let size = 0;
    const end = (): void => resolve(Buffer.concat(chunks));
    function collect(chunk: Buffer): void {
      chunks.push(chunk);
      size += chunk.length;
      if (size <= LARGEST_REFUSAL) return;
      from.off("data", collect).off("end", end).pause().unshift(Buffer.concat(chunks));
      resolve(undefined);
    }
    from.on("data", collect).once("end", end);
  });
}

/** httpxy destroys either side when the other breaks off. Rejects if Node will not write Cooper's head. */
export async function relay(from: IncomingMessage, to: ServerResponse): Promise<void> {
  const body = mayBeRefusal(from, to.req.method) ? await readSmall(from) : undefined;
  const refusal = body && completed(body);
  writeHead(from, to, refusal);
  if (body) {
    to.end(refusal?.body ?? body);
    return;
  }
  // A stream's first event may be long in coming, and its client waits for the head.
  if (from.headers["content-length"] === undefined) to.flushHeaders();
  from.pipe(to);
}
