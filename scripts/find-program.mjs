// Finds a server's program, and installs it through the machine's package manager if it is missing.
import { spawnSync } from "node:child_process";

const runs = (program) => spawnSync(program, ["--version"]).error === undefined;

/**
 * `list` gives the names and paths to try, and `installs` has a command for each package manager.
 * The command's exit code is ignored, since a package may fail to start its system service, which no test uses.
 */
export function findOrInstall(list, installs) {
  const found = list().find(runs);
  if (found) return found;
  const [name] = list();
  if (process.platform === "win32") {
    throw new Error(
      `The tests cannot start ${name} on Windows. Work in WSL, or set TEST_REDIS_URL and run npm run test:portable.`,
    );
  }
  const [manager, command] = installs.find(([manager]) => runs(manager)) ?? installs[0];
  const sudo = manager === "brew" || process.getuid?.() === 0 ? [] : ["sudo", "-n"];
  const [program, ...args] = [...sudo, "sh", "-c", command];
  spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  const installed = list().find(runs);
  if (installed) return installed;
  const advice = sudo.length > 0 ? `sudo sh -c '${command}'` : command;
  throw new Error(`${name} cannot be run. Install it with: ${advice}`);
}
