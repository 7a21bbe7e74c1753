// Loads an HTTP server with wrk.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { here, program } from "./children.mjs";

/** V8 takes longer to compile a server's hot code than a loop's. */
const SERVER_WARM_UP = 2;

export async function wrk(url, { keys, connections = 64 }, seconds) {
  const args = ["-t1", `-c${connections}`, `-d${Math.ceil(seconds)}s`, "-s", here("clients.lua"), url, keys];
  const output = await program("wrk", args, "Install it, or leave out the loads over HTTP.");
  assert(!output.includes("Non-2xx"), `Some requests failed:\n${output}`);
  // The last requests are still being served.
  await sleep(50);
  return JSON.parse(output.trim().split("\n").at(-1));
}

export const warmUp = (url, load) => wrk(url, load, load.warmUpSeconds * SERVER_WARM_UP);
