import { isMainThread } from "node:worker_threads";
import { SOCKET_VARIABLE } from "./protocol.js";

/** Every Bun, Node and Deno that Cooper or the app starts inherits the preload, which must leave those alone. */
export const isWorker = (): boolean =>
  isMainThread && SOCKET_VARIABLE in process.env && /[\\/]bridge\.[jt]s$/.test(process.argv[1] ?? "");
