// What the build, test and lint scripts share. It imports no package, since it runs before the install.
import { spawnSync } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("..", import.meta.url));

/** Runs a command in the project's root, and ends this script if it fails. */
export function run(command, args, env = {}) {
  const PATH = join(root, "node_modules", ".bin") + delimiter + process.env.PATH;
  const { status, error } = spawnSync(command, args, {
    cwd: root,
    // Output goes to stderr, because npm reads stdout from `prepare` in `npm pack --json`.
    stdio: ["ignore", process.env.npm_lifecycle_event === "prepare" ? 2 : 1, 2],
    env: { ...process.env, PATH, ...env },
    shell: process.platform === "win32",
  });
  if (error) console.error(`Could not run ${command}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}

/** Installs the packages if they are missing or older than the lock file. */
export function install() {
  const installed = join(root, "node_modules", ".package-lock.json");
  const current = () => statSync(installed).mtimeMs >= statSync(join(root, "package-lock.json")).mtimeMs;
  if (process.env.npm_lifecycle_event === "prepare" || (existsSync(installed) && current())) return;
  run("npm", ["ci", "--include=dev"]);
}
