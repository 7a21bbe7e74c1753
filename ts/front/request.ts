// What the front changes in a request.
import type { IncomingMessage } from "node:http";

/** These concern the client's connection to the front alone. Node has already answered `Expect`. */
const HOP_BY_HOP = ["keep-alive", "proxy-connection", "te", "trailer", "expect"];

export const isWebSocket = (req: IncomingMessage): boolean =>
  req.method === "GET" && req.headers.upgrade?.toLowerCase() === "websocket";

/** "http://any.host/a?b" gives "/a?b". A path stays as it is, even one that starts with "//". */
function pathOf(target: string): string | undefined {
  if (target.startsWith("/")) return target;
  const rest = /^https?:\/\/[^/?]*\/?(.*)$/i.exec(target)?.[1];
  return rest === undefined ? undefined : `/${rest}`;
}

/** Makes the request ready for Cooper. False if it names no path, or its client has gone. */
export function prepare(req: IncomingMessage): boolean {
  const { headers, socket } = req;
  const path = pathOf(req.url ?? "");
  // A socket that listens for both families writes an IPv4 client as "::ffff:203.0.113.7".
  const address = socket.remoteAddress?.replace(/^::ffff:(?=\d+\.)/, "");
  if (path === undefined || address === undefined) return false;
  req.url = path;
  // httpxy's `xfwd` would keep a header that the client sent, and append nothing.
  const earlier = headers["x-forwarded-for"];
  headers["x-forwarded-for"] = earlier ? `${printableAscii(String(earlier))}, ${address}` : address;
  for (const name of HOP_BY_HOP) delete headers[name];
  return true;
}

/** Cooper drops a header with any other byte in it, and would drop the address that was appended too. */
function printableAscii(text: string): string {
  return text.replace(/[^\t -~]/g, "?");
}

/** The request's line and headers as they were sent, less `Upgrade`. */
export function headWithoutUpgrade({ method, url, httpVersion, rawHeaders }: IncomingMessage): Buffer {
  let head = `${method} ${url} HTTP/${httpVersion}\r\n`;
  for (let at = 0; at < rawHeaders.length; at += 2) {
    if (rawHeaders[at]?.toLowerCase() !== "upgrade") head += `${rawHeaders[at]}: ${rawHeaders[at + 1]}\r\n`;
  }
  return Buffer.from(`${head}\r\n`, "latin1");
}
