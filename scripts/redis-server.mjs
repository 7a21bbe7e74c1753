// Finds the server that the tests and the benchmark start, and installs one if there is none.
import { spawnSync } from "node:child_process";

const runs = (program) => spawnSync(program, ["--version"]).error === undefined;

const INSTALLS = [
  ["apt-get", "apt-get update && apt-get install -y --no-install-recommends redis-server"],
  ["dnf", "dnf install -y valkey || dnf install -y redis"],
  ["apk", "apk add redis"],
  ["pacman", "pacman -S --noconfirm valkey"],
  ["brew", "brew install redis"],
];

/** `TEST_REDIS_SERVER` names another binary. */
export function findServer() {
  const find = () => process.env.TEST_REDIS_SERVER || ["redis-server", "valkey-server"].find(runs);
  if (find()) return find();
  const [manager, command] = INSTALLS.find(([manager]) => runs(manager)) ?? INSTALLS[0];
  const sudo = manager === "brew" || process.getuid?.() === 0 ? [] : ["sudo", "-n"];
  const [program, ...args] = [...sudo, "sh", "-c", command];
  spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  if (find()) return find();
  const advice = sudo.length > 0 ? `sudo sh -c '${command}'` : command;
  throw new Error(`Neither redis-server nor valkey-server is on PATH. Install one with: ${advice}`);
}
