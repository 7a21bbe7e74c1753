// Reads a call's JSON, whether or not the host has read the body already.
import { finished, type Readable } from "node:stream";
import { type AnyRequest, header } from "../http/incoming.js";
import { BODY_TAKEN, CALL_HEADER } from "./protocol.js";
import { Rejection } from "./rejection.js";

/** A call is a few hundred bytes. This leaves room for a long key. */
const MOST_BYTES = 16_384;

const tooLarge = (): Rejection => new Rejection(413, `The request is over ${MOST_BYTES} bytes.`);

function readStream(req: AnyRequest): Promise<string> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = [];
    let size = 0;
    req.on("data", (chunk: Buffer | string) => {
      size += Buffer.byteLength(chunk);
      if (size <= MOST_BYTES) chunks.push(Buffer.from(chunk));
      else reject(tooLarge());
    });
    finished(req as Readable, (error) =>
      error
        ? reject(new Rejection(400, "The request was cut short."))
        : resolve(Buffer.concat(chunks).toString()),
    );
    req.resume();
  });
}

/** Express's parsers leave an object, a string or a Buffer as `req.body`. */
function textLeftOn(req: AnyRequest): string {
  const { body } = req as { body?: unknown };
  if (typeof body === "string" || Buffer.isBuffer(body)) return body.toString();
  if (body !== undefined) return JSON.stringify(body);
  const copy = header(req, CALL_HEADER);
  if (copy === undefined)
    throw new Rejection(
      BODY_TAKEN,
      `The app has read the request's body. Send the call in ${CALL_HEADER} too.`,
    );
  return decodeURIComponent(copy);
}

export async function readJson(req: AnyRequest): Promise<unknown> {
  if (Number(header(req, "content-length")) > MOST_BYTES) throw tooLarge();
  try {
    const text = req.readableEnded ? textLeftOn(req) : await readStream(req);
    if (Buffer.byteLength(text) > MOST_BYTES) throw tooLarge();
    return JSON.parse(text);
  } catch (error) {
    // The parser's own message quotes the body.
    throw error instanceof Rejection ? error : new Rejection(400, "The request is not JSON.");
  }
}
