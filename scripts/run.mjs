// What the build, test and lint scripts share. It imports no package, since it runs before the install.
import { spawnSync } from "node:child_process";
import { existsSync, statSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("..", import.meta.url));
const tools = join(root, "node_modules", ".bin");

/** Runs a command in the project's root, and ends this script if it fails. */
export function run(command, args, env = {}) {
  const PATH = tools + delimiter + process.env.PATH;
  // On Windows, npm and the packages' commands are batch files. Only a shell runs those, and it splits at spaces.
  const shell =
    process.platform === "win32" && (command === "npm" || existsSync(join(tools, `${command}.cmd`)));
  const [program, ...rest] = shell
    ? [[command, ...args.map((arg) => `"${arg}"`)].join(" ")]
    : [command, ...args];
  const { status, error } = spawnSync(program, rest, {
    cwd: root,
    // Output goes to stderr, because npm reads stdout from `prepare` in `npm pack --json`.
    stdio: ["ignore", process.env.npm_lifecycle_event === "prepare" ? 2 : 1, 2],
    env: { ...process.env, PATH, ...env },
    shell,
  });
  if (error) console.error(`Could not run ${command}: ${error.message}`);
  if (status !== 0) process.exit(status ?? 1);
}

/** Points cargo at scripts/tools. */
export const TOOLS = ["--manifest-path=scripts/tools/Cargo.toml", "--target-dir=target/tools"];

/** Builds and runs one of the programs in scripts/tools, and returns the lines that it prints. */
export function runTool(name, args, input) {
  const cargo = ["run", "--quiet", "--locked", ...TOOLS, "--bin", name, "--", ...args];
  const { status, stdout } = spawnSync("cargo", cargo, { cwd: root, input, stdio: ["pipe", "pipe", 2] });
  if (status !== 0) fail(`Could not run scripts/tools/src/bin/${name}.rs.`);
  return String(stdout).split(/\r?\n/).filter(Boolean);
}

/** Installs a folder's packages if they are missing or older than its lock file. */
export function install(folder = root) {
  const installed = join(folder, "node_modules", ".package-lock.json");
  const current = () => statSync(installed).mtimeMs >= statSync(join(folder, "package-lock.json")).mtimeMs;
  if (process.env.npm_lifecycle_event === "prepare" || (existsSync(installed) && current())) return;
  run("npm", ["ci", "--include=dev", "--prefix", folder]);
}

/** Ends this script with a message. */
export function fail(message) {
  console.error(message);
  process.exit(1);
}
