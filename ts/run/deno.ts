// Deno takes only `--require` from NODE_OPTIONS, and such a file cannot make the bridge wait. So this one runs the
// bridge in a second Deno, which has the preload on its command line.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { isWorker } from "./is-worker.js";

const HAS_PRELOAD = "COOPER_RATE_LIMIT_DENO";

if (process.versions.deno && isWorker() && !process.env[HAS_PRELOAD]) {
  const args = ["run", "--allow-all", "--preload", join(__dirname, "preload.mjs"), ...process.argv.slice(1)];
  const env = { ...process.env, [HAS_PRELOAD]: "1" };
  process.exit(spawnSync(process.execPath, args, { env, stdio: "inherit" }).status ?? 1);
}
