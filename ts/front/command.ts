// `cooper-rate-limit front`: a reverse proxy that supplies the client's address and Retry-After.
import { type CommandResult, Exit } from "../common/command.js";
import { type FrontFlags, readFlags, urlOf } from "./flags.js";
import { log } from "./log.js";
import { startFront } from "./server.js";

/** Docker kills a process 10 s after SIGTERM. */
export const DRAIN_SECONDS = 8;
/** Windows never sends SIGTERM. Its supervisors send Ctrl+C or Ctrl+Break, which are the other two. */
export const SIGNALS = ["SIGTERM", "SIGINT", "SIGBREAK"] as const;

/** Serves until one of `SIGNALS`, and resolves when the last connection has closed. */
export async function front(flags: FrontFlags): Promise<CommandResult> {
  const settings = await readFlags(flags);
  const server = startFront(settings);
  let signals = 0;
  function stop(): void {
    const first = ++signals === 1;
    server.drain(first ? DRAIN_SECONDS * 1000 : 0);
    if (first) log(`Draining for up to ${DRAIN_SECONDS} s. A second signal stops at once.`);
  }
  for (const signal of SIGNALS) process.on(signal, stop);
  // Whatever reads the log may go away. That is no reason to stop serving.
  process.stderr.on("error", () => {});
  log(`Listening on ${server.url}, for Cooper at ${urlOf(settings.target)}. Close Cooper's port to clients.`);

  const cut = await server.closed;
  for (const signal of SIGNALS) process.off(signal, stop);
  log(cut === 0 ? "Stopped." : `Stopped. Connections cut: ${cut}.`);
  return { exit: Exit.done, json: { cut }, lines: [] };
}
