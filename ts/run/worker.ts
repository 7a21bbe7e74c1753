// What the preload does in Cooper's worker, before Cooper's own code starts there.
import { realpathSync } from "node:fs";
import { createRequire } from "node:module";
import { connect, type Socket } from "node:net";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { attempt, sdk, setDefaultTrust } from "../adapters/cooper-sdk.js";
import { reasonOf, report } from "../common/errors.js";
import { readTrust } from "../http/options.js";
import { argument } from "../options/read.js";
import { GlobalMiddleware } from "./global-middleware.js";
import { guard } from "./guard.js";
import { receive, SOCKET_VARIABLE, send, type WorkerSettings } from "./protocol.js";
import { redirectBuiltIn } from "./redirect.js";
import { onReload } from "./reloads.js";
import { watchStores } from "./stores.js";

/**
 * Loads the app's tsx for a Node that cannot load TypeScript. Cooper asks for it only with an SDK that is not
 * built, and Node would then load it after the preload.
 */
async function loadTsx(root: string): Promise<void> {
  const loadsTypeScript =
    process.versions.bun ?? process.versions.deno ?? Object(process.features).typescript;
  if (loadsTypeScript && !process.execArgv.includes("tsx")) return;
  for (const file of attempt(() => createRequire(join(root, "package.json")).resolve("tsx")))
    await import(pathToFileURL(file).href);
}

async function prepare(socket: Socket, { secret, url, trustProxy }: WorkerSettings): Promise<void> {
  const root = realpathSync(process.env.COOPER_PROJECT_ROOT || process.cwd());
  setDefaultTrust(readTrust(argument("--trust-proxy", trustProxy)));
  watchStores((stores) => send(socket, { type: "stores", stores }));
  await loadTsx(root);
  redirectBuiltIn();
  const host = await sdk();
  const middleware = new GlobalMiddleware(root, host, guard(host, secret, url));
  await middleware.load();
  onReload(() =>
    middleware.reload().catch((error) => {
      report("WARN_RATE_LIMIT_RELOAD_FAILED", `The global middleware stays as it was. ${reasonOf(error)}`);
    }),
  );
}

/** It resolves only if the worker may serve. Otherwise `run` reports why, and stops Cooper. */
export async function prepareWorker(): Promise<void> {
  const socket = connect(process.env[SOCKET_VARIABLE] as string);
  delete process.env[SOCKET_VARIABLE];
  // `run` closes the socket last, so it has been killed. Process 0 is this process group, which is Cooper's.
  socket.on("close", () => process.kill(0, "SIGINT"));
  const settings = await new Promise<WorkerSettings>((resolve) => receive(socket, resolve));
  try {
    await prepare(socket, settings);
  } catch (error) {
    send(socket, { type: "failed", message: reasonOf(error) });
    return new Promise(() => {});
  }
  send(socket, { type: "ready" });
  socket.unref();
}
