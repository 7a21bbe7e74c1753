// The few responses that are the front's own. They have the shape of Cooper's errors.
import { type ServerResponse, STATUS_CODES } from "node:http";
import type { Socket } from "node:net";

interface Answer {
  status: number;
  body: string;
}

function error(status: number, code: string, message: string): Answer {
  return { status, body: JSON.stringify({ error: { code, message } }) };
}

export const BAD_TARGET = error(400, "BAD_REQUEST", "The request names no path.");
export const NO_TUNNELS = error(501, "NOT_IMPLEMENTED", "CONNECT is not served.");
export const BAD_GATEWAY = error(502, "BAD_GATEWAY", "The server did not answer.");

export function answer(res: ServerResponse, { status, body }: Answer): void {
  const headers = { "Content-Type": "application/json", "Content-Length": body.length };
  res.writeHead(status, STATUS_CODES[status], headers).end(body);
}

/** For CONNECT and upgrades, where Node hands over the bare socket. */
export function answerOnSocket(socket: Socket, { status, body }: Answer): void {
  socket.on("error", () => {});
  socket.write(
    `HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\nConnection: close\r\n` +
      `Content-Type: application/json\r\nContent-Length: ${body.length}\r\n\r\n${body}`,
  );
  socket.destroySoon();
}
