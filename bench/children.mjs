// The benchmark's other processes.
import assert from "node:assert/strict";
import { execFile, fork } from "node:child_process";
import { on } from "node:events";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { tool } from "../__test__/support/programs.mjs";
import { owned } from "../__test__/support/servers.mjs";

const RUNTIMES = {
  node: { execArgv: ["--expose-gc"] },
  bun: { execPath: tool("bun"), execArgv: ["--no-install"] },
};

export const here = (name) => fileURLToPath(new URL(name, import.meta.url));

/** Resolves to its output. */
export async function program(name, args, advice) {
  try {
    return (await promisify(execFile)(name, args.map(String))).stdout;
  } catch (cause) {
    throw new Error(`Could not run ${name}. ${advice}`, { cause });
  }
}

/** A script that answers each message with one. */
export function start(script, settings, runtime = "node") {
  const child = owned(fork(here(script), [JSON.stringify(settings)], { ...RUNTIMES[runtime], silent: true }));
  let stderr = "";
  child.stderr.on("data", (text) => (stderr += text));
  const messages = on(child, "message", { close: ["close"] });
  const closed = new Promise((resolve) => child.on("close", () => resolve({})));
  async function next() {
    const { value } = await Promise.race([messages.next(), closed]);
    assert(value, `${settings.name} ended early:\n${stderr}`);
    assert(!stderr.includes("STORE_DOWN"), stderr);
    return value[0];
  }
  function ask(message = "go") {
    child.send(message);
    return next();
  }
  return { next, ask, stop: () => child.kill() && closed };
}
