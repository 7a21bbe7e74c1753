// Drives the stand-in for Cooper's worker, as Cooper's server drives the real one.
import { cpSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { project, runtimes, start } from "./programs.mjs";

export const IMPORTS = `
  import { api, cooper, CooperError } from "cooper-stack";
  import { rateLimit, createLimiter, redisStore } from "cooper-rate-limit";
  const route = (path, middleware, handler = (_, req) => req._rateLimit ?? null) =>
    api({ method: "POST", path, middleware }, handler);
`;

export function installSdk(folder, name = "cooper-stack") {
  cpSync(new URL("cooper-stack", import.meta.url), join(folder, "node_modules", name), { recursive: true });
  return folder;
}

/** An app with these files under services/, each with `IMPORTS` in scope. */
export function app(services) {
  const files = Object.entries(services).map(([name, text]) => [`services/${name}.js`, IMPORTS + text]);
  return installSdk(project(Object.fromEntries(files)));
}

export function startWorker(t, folder, { runtime = "node", url, sdk = "cooper-stack" } = {}) {
  const env = { COOPER_PROJECT_ROOT: folder, ...(url && { COOPER_VALKEY_URL: url }) };
  const program = start([...runtimes[runtime], `node_modules/${sdk}/dist/bridge.js`], { cwd: folder, env });
  // Reply 0 says that the worker is ready.
  const waiting = [() => {}];
  // Anything on stdout that is not a reply fails the test here.
  createInterface({ input: program.child.stdout }).on("line", (line) =>
    waiting[JSON.parse(line).id](JSON.parse(line)),
  );
  program.ended.then(() => {
    for (const settle of waiting) settle({ error: { statusCode: `ended: ${program.stderr}` } });
  });
  const send = (method, params) =>
    new Promise((resolve) =>
      program.child.stdin.write(`${JSON.stringify({ id: waiting.push(resolve) - 1, method, params })}\n`),
    );

  /** `target` is "file.export". */
  async function call(target, { ip = "203.0.113.7", headers, input = {} } = {}) {
    const [file, name] = target.split(".");
    headers ??= ip === null ? { host: "app" } : { host: "app", "x-forwarded-for": ip };
    const { result, error } = await send("call", {
      source: `services/${file}.js`,
      export: name,
      input,
      headers,
    });
    return { status: error?.statusCode ?? 200, result, error };
  }

  async function statuses(target, requests) {
    const seen = [];
    for (const request of Number.isInteger(requests) ? Array(requests) : requests)
      seen.push((await call(target, request)).status);
    return seen;
  }

  /** Closes stdin. The worker must then end by itself. */
  const stop = () => program.child.stdin.end() && program.ended;
  t.after(stop);
  return { call, statuses, stop, reload: () => send("invalidate") };
}
