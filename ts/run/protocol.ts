// What `run` and the preload in Cooper's worker say to each other, as JSON lines on a local socket.
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import type { RecordedStore } from "./record.js";

/** The environment variable that holds the socket's path. */
export const SOCKET_VARIABLE = "COOPER_RATE_LIMIT_SOCKET";

/** The one message from `run`. The secret travels here, so that no process has it in its environment. */
export interface WorkerSettings {
  secret: string;
  /** The front's URL. */
  url: string;
  trustProxy: string | string[];
}

export type WorkerMessage =
  { type: "ready" } | { type: "failed"; message: string } | { type: "stores"; stores: RecordedStore[] };

export function send(socket: Socket, message: WorkerSettings | WorkerMessage): void {
  socket.write(`${JSON.stringify(message)}\n`);
}

/** An error closes the socket, and each side acts on that. */
export function receive<Message>(socket: Socket, handle: (message: Message) => void): void {
  socket.on("error", () => {});
  createInterface({ input: socket })
    .on("error", () => {})
    .on("line", (line) => handle(JSON.parse(line)));
}
