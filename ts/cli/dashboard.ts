// dashboard.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer, type Server } from "node:http";
import type { AddressInfo } from "node:net";
import { type CommandResult, Exit, UsageError } from "../common/command.js";
import { createHandler } from "../dashboard/handler.js";
import { argument, whole } from "../options/read.js";
import { type Handle, handleOf, openRedisStore } from "../store/store.js";
import { asThisUser } from "./rules.js";
import { type Flags, storeOptions } from "./target.js";

type DashboardFlags = Flags & { port?: string; "read-only"?: boolean };

/** Windows never sends SIGTERM. Its supervisors send Ctrl+C or Ctrl+Break, which are the other two. */
const SIGNALS = ["SIGTERM", "SIGINT", "SIGBREAK"] as const;

async function listen(server: Server, port: number): Promise<number> {
  try {
    await once(server.listen(port, "127.0.0.1"), "listening");
    return (server.address() as AddressInfo).port;
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    const fault = code === "EADDRINUSE" ? "is in use" : `cannot be used (${code})`;
    throw new UsageError(`Port ${port} ${fault}. Choose another --port, or leave it out for a free one.`);
  }
}

/** It resolves once it is listening. The server then keeps the process alive, until one of `SIGNALS`. */
export async function dashboard(flags: DashboardFlags): Promise<CommandResult> {
  const wanted = argument("--port", flags.port).or(0, (given) => whole(given, 8080, 0, 65_535));
  const [token, readOnly] = [randomBytes(24).toString("base64url"), flags["read-only"] === true];
  const store = openRedisStore(storeOptions(flags));
  const server = createServer(
    createHandler({
      store: handleOf(store) as Handle,
      readOnly,
      access: { token },
      author: () => asThisUser().author,
    }),
  );
  const port = await listen(server, wanted);

  async function stop(): Promise<void> {
    // With no listener left, a second signal ends the process at once.
    for (const signal of SIGNALS) process.off(signal, stop);
    server.close();
    // A change that is on its way to Redis is finished first.
    await store.close();
    server.closeAllConnections();
  }
  for (const signal of SIGNALS) process.on(signal, stop);
  // Whatever reads the warnings may go away. That is no reason to stop serving.
  process.stderr.on("error", () => {});
  const power = readOnly ? "see who is refused" : "see who is refused, and change rules";
  console.error(`On this machine, anyone with this URL can ${power}. Ctrl-C stops the dashboard.`);
  const url = `http://127.0.0.1:${port}/#token=${token}`;
  return { exit: Exit.done, json: { url, port, token, readOnly }, lines: [url] };
}
