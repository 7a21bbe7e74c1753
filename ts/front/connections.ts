// The clients' connections, kept for draining. Node's own list leaves out WebSockets, and takes a connection
// that has sent nothing for a busy one.
import type { ServerResponse } from "node:http";
import type { Socket } from "node:net";

export class Connections {
  /** The last response in flight on each connection. Responses end in order, so it is the last to end. */
  private readonly open = new Map<Socket, ServerResponse | "idle" | "tunnel">();
  private draining = false;

  add(socket: Socket): void {
    if (this.open.has(socket)) return;
    this.open.set(socket, "idle");
    socket.once("close", () => this.open.delete(socket));
  }

  serve(socket: Socket, res: ServerResponse): void {
    this.open.set(socket, res);
    if (this.draining) res.shouldKeepAlive = false;
    res.once("finish", () => {
      if (this.open.get(socket) !== res) return;
      this.open.set(socket, "idle");
      if (this.draining) socket.destroySoon();
    });
  }

  tunnel(socket: Socket): void {
    this.open.set(socket, "tunnel");
  }

  /** Closes idle connections now, and each of the others when its response ends. */
  drain(): void {
    this.draining = true;
    for (const [socket, state] of this.open) {
      if (state === "idle") socket.destroySoon();
      else if (state !== "tunnel") state.shouldKeepAlive = false;
    }
  }

  /** Returns how many were still open. */
  cut(): number {
    const left = [...this.open.keys()].filter((socket) => !socket.destroyed);
    for (const socket of left) socket.destroy();
    return left.length;
  }
}
