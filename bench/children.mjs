// The benchmark's other processes.
import assert from "node:assert/strict";
import { execFile, fork } from "node:child_process";
import { on } from "node:events";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { tool } from "../__test__/support/programs.mjs";
import { owned } from "../__test__/support/servers.mjs";

const RUNTIMES = {
  // V8 would shrink the heap of a contender that waits for its turn, which it does not do to a busy app.
  node: { execArgv: ["--expose-gc", "--no-memory-reducer"] },
  bun: { execPath: tool("bun"), execArgv: ["--no-install"] },
};

export const here = (name) => fileURLToPath(new URL(name, import.meta.url));

/** Resolves to its output. `onStart` gets its process. */
export async function program(name, args, advice, onStart) {
  try {
    const running = promisify(execFile)(name, args.map(String));
    owned(running.child);
    onStart?.(running.child);
    return (await running).stdout;
  } catch (cause) {
    throw new Error(`Could not run ${name}. ${advice}`, { cause });
  }
}

/** Redis did not answer within the store's timeout, so some checks were decided without it. */
export class Stalled extends Error {}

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
    if (/STORE_DOWN|STORE_LATE/.test(stderr)) throw new Stalled(stderr);
    return value[0];
  }
  function ask(message = "go") {
    child.send(message);
    return next();
  }
  return { next, ask, stop: () => child.kill() && closed };
}
