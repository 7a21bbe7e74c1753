// Starts Cooper in a process group of its own, and stops the whole group.
import { spawn, spawnSync } from "node:child_process";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { shown } from "../common/errors.js";
import { SOCKET_VARIABLE } from "./protocol.js";

export interface CooperProcess {
  /** Resolves when the command has ended or could not start, to a sentence that says which. */
  ended: Promise<string>;
  /** Resolves to false if Cooper outlasted `limitMs`, and was killed. */
  stop(limitMs: number): Promise<boolean>;
}

/** Windows has no process groups. There Cooper shares this console, and so gets its Ctrl+C. */
const HAS_GROUPS = process.platform !== "win32";

/** Cooper passes its environment on to the worker, and each runtime has its own way to name a preload in it. */
function environment(socketPath: string): NodeJS.ProcessEnv {
  const preload = join(__dirname, "preload.mjs");
  const { BUN_OPTIONS = "", NODE_OPTIONS = "" } = process.env;
  // A path may have spaces, and Bun and Deno each take only the quoting that it has here.
  const forBun = `"--preload=${preload}"`;
  const forDeno = `--require ${JSON.stringify(join(__dirname, "deno.js"))}`;
  return {
    ...process.env,
    [SOCKET_VARIABLE]: socketPath,
    BUN_OPTIONS: `${BUN_OPTIONS} ${forBun}`.trim(),
    NODE_OPTIONS: `${NODE_OPTIONS} --import ${pathToFileURL(preload)} ${forDeno}`.trim(),
  };
}

function cannotStart(program: string, { code }: NodeJS.ErrnoException): string {
  return code === "ENOENT"
    ? `The command ${shown(program)} was not found on PATH. Install Cooper, or put the command that starts it after --.`
    : `The command ${shown(program)} cannot be started (${code}).`;
}

export function startCooper(
  [program, ...args]: [string, ...string[]],
  port: number,
  socketPath: string,
): CooperProcess {
  const child = spawn(program, [...args, "--port", String(port)], {
    env: environment(socketPath),
    stdio: ["ignore", "inherit", "inherit"],
    detached: HAS_GROUPS,
  });
  const ended = new Promise<string>((resolve) => {
    child.on("error", (error) => resolve(cannotStart(program, error)));
    child.on("exit", (code, signal) => resolve(`Cooper ended with ${signal ?? `exit code ${code}`}.`));
  });

  /** The whole group gets it, as with Ctrl+C, so that it reaches a Cooper that a script has started. */
  function signal(name: "SIGINT" | "SIGKILL"): void {
    if (child.pid === undefined) return;
    try {
      if (HAS_GROUPS) process.kill(-child.pid, name);
      else if (name === "SIGKILL") spawnSync("taskkill", ["/pid", String(child.pid), "/t", "/f"]);
    } catch {
      // The group has no process left.
    }
  }
  const kill = (): void => signal("SIGKILL");
  process.on("exit", kill);

  async function stop(limitMs: number): Promise<boolean> {
    let inTime = true;
    signal("SIGINT");
    const timer = setTimeout(() => {
      inTime = false;
      kill();
    }, limitMs);
    await ended;
    clearTimeout(timer);
    kill();
    process.off("exit", kill);
    return inTime;
  }
  return { ended, stop };
}
