// One Cooper app on the tests' stand-in for Cooper: under `run`, or behind the same front with no preload.
import assert from "node:assert/strict";
import { mkdirSync, realpathSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { project, runtimes, start } from "../__test__/support/programs.mjs";
import { freePort, until } from "../__test__/support/servers.mjs";
import { installSdk } from "../__test__/support/worker.mjs";
import { here } from "./children.mjs";
import { NO_PRELOAD } from "./loads.mjs";
import { warmUp, wrk } from "./wrk.mjs";

const HOST = "127.0.0.1";
const CLI = [process.execPath, here("../dist/cli/main.js")];
const COOPER = [process.execPath, "node_modules/cooper-stack/bin/cooper.js", "run"];

/** It imports this package by name, so it is limited in the same way without the preload. wrk acts as a second proxy. */
const service = ({ max }) => `
  import { api } from "cooper-stack/api";
  import { rateLimit } from "cooper-rate-limit";
  const limit = rateLimit({ window: "300d", max: ${max}, trustProxy: 2 });
  export const hello = api({ method: "GET", path: "/", middleware: [limit] }, async () => ({ ok: true }));`;

/** Cooper chooses its worker's runtime from PATH, so the folder that it returns has only that one. */
function pathWith(runtime, app) {
  const folder = join(app, "node_modules/.bin");
  mkdirSync(folder);
  symlinkSync(realpathSync(runtimes[runtime][0]), join(folder, runtime));
  return folder;
}

async function commandsFor(name, port) {
  const listen = ["--port", `${port}`, "--host", HOST];
  if (name !== NO_PRELOAD) return [[...CLI, "run", ...listen, "--", ...COOPER]];
  const to = `${await freePort()}`;
  return [
    [...COOPER, "--port", to],
    [...CLI, "front", ...listen, "--to", to],
  ];
}

export async function onCooper(name, load, { servers: [redis], defer }) {
  const cwd = installSdk(project({ "cooper.config.ts": "", "services/hello.js": service(load) }));
  const env = { PATH: pathWith(load.runtime ?? "node", cwd), STAND_IN_VALKEY_URL: redis.url };
  const port = await freePort();
  const programs = (await commandsFor(name, port)).map((command) => start(command, { cwd, env, timeout: 0 }));
  defer(() => Promise.all(programs.map(({ child, ended }) => child.kill("SIGINT") && ended)));
  const url = `http://${HOST}:${port}`;
  const isServed = () =>
    fetch(url).then(
      ({ ok }) => ok,
      () => false,
    );
  await until(isServed, name);
  await warmUp(url, load);
  async function turn(seconds) {
    const before = await redis.total();
    const figures = await wrk(url, load, seconds);
    const counted = (await redis.total()) - before;
    assert(counted >= figures.requests, `${name} miscounted: ${counted} for ${figures.requests}`);
    return figures;
  }
  return { turn };
}
