// The end that `run` holds of its socket to the preload.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { receive, send, type WorkerMessage, type WorkerSettings } from "./protocol.js";

export interface WorkerLink {
  path: string;
  close(): void;
}

export type WorkerEvent = WorkerMessage | { type: "ended" };

export async function listenForWorker(
  settings: WorkerSettings,
  handle: (event: WorkerEvent) => void,
): Promise<WorkerLink> {
  // Only this user can enter the folder, and so ask for the secret.
  const folder = mkdtempSync(join(tmpdir(), "cooper-rl-"));
  const path = process.platform === "win32" ? `\\\\.\\pipe\\${randomUUID()}` : join(folder, "run");
  const sockets: Socket[] = [];
  const server = createServer((socket) => {
    sockets.push(socket);
    receive(socket, handle);
    socket.on("close", () => handle({ type: "ended" }));
    send(socket, settings);
  });
  function close(): void {
    server.close();
    for (const socket of sockets) socket.destroy();
    rmSync(folder, { recursive: true, force: true });
  }
  await once(server.listen(path), "listening").catch((error) => {
    close();
    throw error;
  });
  return { path, close };
}
