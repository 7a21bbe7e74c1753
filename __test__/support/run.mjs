// Apps for `cooper-rate-limit run`, with the packed package installed and the stand-in `cooper` command on PATH.
import { execFileSync, spawnSync } from "node:child_process";
import { cpSync, mkdirSync, readFileSync, realpathSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { HOST, send } from "./front.mjs";
import { root, start, tool, writeFiles } from "./programs.mjs";
import { scratchFolder, until } from "./servers.mjs";
import { installSdk } from "./worker.mjs";

/** The folder's name has a space, since the preload's path travels in variables that spaces divide. */
function installPacked() {
  const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
  // Packed from a copy with no `prepare`, which would build.
  const staged = writeFiles(scratchFolder(), {
    "package.json": JSON.stringify({ ...manifest, scripts: {} }),
  });
  for (const name of manifest.files) cpSync(join(root, name), join(staged, name), { recursive: true });
  const tarball = execFileSync("npm", ["pack", "--silent"], { cwd: staged, encoding: "utf8" }).trim();
  const modules = join(scratchFolder(), "my apps", "node_modules");
  const installed = join(modules, "cooper-rate-limit");
  mkdirSync(installed, { recursive: true });
  execFileSync("tar", ["-xzf", join(staged, tarball), "-C", installed, "--strip-components=1"]);
  for (const name of Object.keys(manifest.dependencies))
    cpSync(join(root, "node_modules", name), join(modules, name), { recursive: true });
  return installed;
}

export const installed = installPacked();
let apps = 0;

/** An app beside the installed package. Its PATH makes Cooper choose `runtime`. */
export function cooperApp(files, runtime = "node") {
  const folder = join(installed, "../..", `app-${++apps}`);
  const dependencies = { "cooper-rate-limit": "*", "cooper-stack": "*" };
  const manifest = JSON.stringify({ type: "module", dependencies });
  installSdk(writeFiles(folder, { "package.json": manifest, "cooper.config.ts": "", ...files }));
  const programs = {
    cooper: join(folder, "node_modules/cooper-stack/bin/cooper.js"),
    node: process.execPath,
    ...(runtime !== "node" && { [runtime]: realpathSync(tool(runtime)) }),
  };
  mkdirSync(join(folder, "node_modules/.bin"));
  for (const [name, file] of Object.entries(programs))
    symlinkSync(file, join(folder, "node_modules/.bin", name));
  return folder;
}

/** The processes in the group that `pid` leads, without those that have ended and wait to be reaped. */
const groupOf = (pid) =>
  String(spawnSync("ps", ["-A", "-o", "pgid=,stat=,args="]).stdout)
    .split("\n")
    .filter((line) => new RegExp(`^\\s*${pid}\\s+[^Z\\s]`).test(line));

/** `limits` shortens the waits of `run`, which the command line cannot. */
export function startRun(t, folder, { args = [], env, limits } = {}) {
  const flags = ["--port", "0", "--host", HOST, ...args];
  const direct = `require(${JSON.stringify(join(installed, "dist/run/command.js"))})
    .run(${JSON.stringify(flags)}, ${JSON.stringify(limits)}).then(({ exit }) => { process.exitCode = exit; })`;
  const command = limits ? ["-e", direct] : [join(installed, "dist/cli/main.js"), "run", ...flags];
  const PATH = join(folder, "node_modules/.bin");
  const run = start([process.execPath, ...command], { cwd: folder, env: { PATH, ...env } });
  t.after(() => {
    run.child.kill("SIGTERM");
    return run.ended;
  });
  const sees = (pattern) =>
    until(() => pattern.exec(run.stderr), String(pattern)).catch((error) => {
      throw new Error(`${error.message} in:\n${run.stderr}`);
    });
  return Object.assign(run, {
    sees,
    /** What we wrote to stderr, without Cooper's lines. */
    messages: () => [...run.stderr.matchAll(/^cooper-rate-limit: (.*)/gm)].map(([, message]) => message),
    async nothingLeft() {
      const [, pid] = await sees(/cooper: process (\d+)/);
      await until(() => groupOf(pid).length === 0, "Cooper's processes to end");
    },
  });
}

/** Resolves when the app is served. */
export async function serve(t, folder, options) {
  const run = startRun(t, folder, options);
  const [, url, port, cooperPort] = await run.sees(
    /The app is at (http:\S+:(\d+))\. Cooper's own port, (\d+)/,
  );
  /** `route` is "POST /auth/login". */
  async function call(route, { from = HOST, to = port, ...rest } = {}) {
    const [method, path] = route.split(" ");
    const response = await send(to, { method, path, localAddress: from, ...rest });
    return { ...response, json: JSON.parse(response.text) };
  }
  async function statuses(route, count, options) {
    const seen = [];
    while (seen.length < count) seen.push((await call(route, options)).status);
    return seen;
  }
  return Object.assign(run, { url, cooperPort, call, statuses });
}
