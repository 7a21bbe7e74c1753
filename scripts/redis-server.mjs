// Finds the servers that the tests and the benchmark start, and installs those that are missing.
import { spawnSync } from "node:child_process";

const runs = (program) => spawnSync(program, ["--version"]).error === undefined;

const INSTALLS = [
  ["apt-get", "apt-get update && apt-get install -y --no-install-recommends redis-server nutcracker"],
  ["dnf", "dnf install -y valkey || dnf install -y redis; dnf install -y nutcracker"],
  ["apk", "apk add redis twemproxy"],
  ["pacman", "pacman -S --noconfirm valkey"],
  ["brew", "brew install redis twemproxy"],
];

function findOrInstall(programs) {
  const found = programs.find(runs);
  if (found) return found;
  if (process.platform === "win32") {
    throw new Error(
      `There is no ${programs[0]} for Windows. Work in WSL, or set TEST_REDIS_URL and run npm run test:portable.`,
    );
  }
  const [manager, command] = INSTALLS.find(([manager]) => runs(manager)) ?? INSTALLS[0];
  const sudo = manager === "brew" || process.getuid?.() === 0 ? [] : ["sudo", "-n"];
  const [program, ...args] = [...sudo, "sh", "-c", command];
  spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  if (programs.some(runs)) return programs.find(runs);
  const advice = sudo.length > 0 ? `sudo sh -c '${command}'` : command;
  throw new Error(`Neither ${programs.join(" nor ")} can be run. Install one with: ${advice}`);
}

/** `TEST_REDIS_SERVER` names another binary. */
export const findServer = () =>
  process.env.TEST_REDIS_SERVER || findOrInstall(["redis-server", "valkey-server"]);
export const findTwemproxy = () => findOrInstall(["nutcracker", "/usr/sbin/nutcracker"]);
