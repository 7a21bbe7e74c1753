// Loads an HTTP server with wrk.
import assert from "node:assert/strict";
import { here, program } from "./children.mjs";

/** V8 takes longer to compile a server's hot code than a loop's. */
const SERVER_WARM_UP = 2;
/** Far longer than any round. */
const LONGEST_SECONDS = 3600;

/** It runs for whole seconds. */
export async function wrk(url, { keys, connections = 64 }, seconds, onStart) {
  const args = ["-t1", `-c${connections}`, `-d${Math.ceil(seconds)}s`, "-s", here("clients.lua"), url, keys];
  const output = await program("wrk", args, "Install it, or leave out the loads over HTTP.", onStart);
  assert(!output.includes("Non-2xx"), `Some requests failed:\n${output}`);
  return JSON.parse(output.trim().split("\n").at(-1));
}

export const warmUp = (url, load) => wrk(url, load, load.warmUpSeconds * SERVER_WARM_UP);

/** One long run, which can be paused. Its connections stay open, since V8 compiles a server again after some have closed. */
export function keepLoading(url, load) {
  let child;
  const ended = wrk(url, load, LONGEST_SECONDS, (started) => (child = started)).catch((error) => {
    if (child.signalCode !== "SIGKILL") throw error;
  });
  return {
    pause: () => child.kill("SIGSTOP"),
    resume: () => child.kill("SIGCONT"),
    stop: () => child.kill("SIGKILL") && ended,
  };
}
