// Loads an HTTP server with wrk.
import assert from "node:assert/strict";
import { here, program } from "./children.mjs";

/** V8 takes longer to compile a server's hot code than a loop's. */
const SERVER_WARM_UP = 2;
/** Far longer than any round. */
const LONGEST_SECONDS = 600;

/** It runs for whole seconds, or until `signal` aborts. */
export async function wrk(url, { keys, connections = 64 }, seconds, signal) {
  const args = ["-t1", `-c${connections}`, `-d${Math.ceil(seconds)}s`, "-s", here("clients.lua"), url, keys];
  const output = await program("wrk", args, "Install it, or leave out the loads over HTTP.", signal);
  assert(!output.includes("Non-2xx"), `Some requests failed:\n${output}`);
  return JSON.parse(output.trim().split("\n").at(-1));
}

export const warmUp = (url, load) => wrk(url, load, load.warmUpSeconds * SERVER_WARM_UP);

/** Keeps wrk running while `work` does, and resolves to the result of `work`. */
export async function underLoad(url, load, work) {
  const done = new AbortController();
  const loading = wrk(url, load, LONGEST_SECONDS, done.signal);
  const [result] = await Promise.all([work().finally(() => done.abort()), loading]);
  return result;
}
