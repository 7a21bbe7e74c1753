// Runs the package in other processes, under each runtime.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { root } from "../../scripts/run.mjs";
import { owned, scratchFolder } from "./servers.mjs";

export { root };
export const tool = (name) => join(root, "node_modules", ".bin", name);

export const runtimes = {
  node: [process.execPath],
  bun: [tool("bun"), "run", "--no-install"],
  deno: [tool("deno"), "run", "--allow-all"],
};

/** No child sees this machine's Redis, the test runner's channel or npm's settings, and none phones home. */
function environment(env) {
  const own = Object.entries(process.env).filter(
    ([name]) => !/^(COOPER_|NODE_TEST|REDISCLI|npm_(package|life|config_(local|global)_prefix))/.test(name),
  );
  return { ...Object.fromEntries(own), NO_COLOR: "1", DENO_NO_UPDATE_CHECK: "1", DO_NOT_TRACK: "1", ...env };
}

export function start([command, ...args], { cwd = root, env, timeout = 120_000 } = {}) {
  const child = owned(spawn(command, args, { cwd, env: environment(env), timeout, killSignal: "SIGKILL" }));
  const program = { child, stdout: "", stderr: "" };
  for (const stream of ["stdout", "stderr"])
    child[stream].setEncoding("utf8").on("data", (text) => (program[stream] += text));
  program.ended = once(child, "close").then(([code, signal]) =>
    Object.assign(program, { code: code ?? signal }),
  );
  return program;
}

/** A running program's memory, in megabytes. */
export const residentOf = ({ child }) =>
  Number(execFileSync("ps", ["-o", "rss=", "-p", `${child.pid}`])) / 1024;

export const exec = (command, options) => start(command, options).ended;

export function writeFiles(folder, files) {
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), text);
  }
  return folder;
}

/** A project with these files, in which the package and `packages` are installed as links. */
export function project(files, packages = []) {
  const dependencies = Object.fromEntries(
    ["cooper-rate-limit", "cooper-stack", ...packages].map((name) => [name, "*"]),
  );
  const folder = writeFiles(scratchFolder(), {
    "package.json": JSON.stringify({ type: "module", dependencies }),
    ...files,
  });
  const links = [
    ["cooper-rate-limit", root],
    ...packages.map((name) => [name, join(root, "node_modules", name)]),
  ];
  for (const [name, target] of links) {
    mkdirSync(dirname(join(folder, "node_modules", name)), { recursive: true });
    symlinkSync(target, join(folder, "node_modules", name), "junction");
  }
  return folder;
}

/** Starts a module that has the root's exports in scope. */
export function startScript(source, { runtime = "node", flags = [], env, files, packages, timeout } = {}) {
  const imports = 'import { rateLimit, createLimiter, redisStore, memoryStore } from "cooper-rate-limit";\n';
  const cwd = project({ "main.mjs": imports + source, ...files }, packages);
  return start([...runtimes[runtime], ...flags, "main.mjs"], { cwd, env, timeout });
}

/** Runs such a module to its end. `result` is the JSON that it printed. */
export async function script(source, options) {
  const program = await startScript(source, options).ended;
  if (program.code !== 0) throw new Error(`The script ended with ${program.code}:\n${program.stderr}`);
  return { ...program, result: program.stdout ? JSON.parse(program.stdout) : undefined };
}

export const cli = (args, options) =>
  exec([process.execPath, join(root, "dist/cli/main.js"), ...args], options);
