// Builds, then runs the JS and Rust tests. With arguments, it runs only those JS test files.
import { spawn } from "node:child_process";
import { readdirSync } from "node:fs";
import { constants, setPriority } from "node:os";
import { join } from "node:path";
import { findChromium } from "./chromium.mjs";
import { findServer, findTwemproxy } from "./redis-server.mjs";
import { root, run } from "./run.mjs";

const env = { TEST_REDIS_SERVER: findServer(), COOPER_VALKEY_URL: "", COOPER_CACHE_URL: "" };
const chosen = process.argv.slice(2);
const all = readdirSync(join(root, "__test__")).filter((name) => name.endsWith(".test.mjs"));

findTwemproxy();
if (chosen.length === 0) findChromium();
run("node", ["scripts/build.mjs"]);
run(env.TEST_REDIS_SERVER, ["--version"]);
// The JS tests spend much of their time waiting, so the Rust tests compile meanwhile. A failure shows when they are run.
const compiling =
  chosen.length === 0 && spawn("cargo", ["test", "--locked", "--no-run"], { cwd: root, stdio: "ignore" });
if (compiling?.pid) {
  setPriority(compiling.pid, constants.priority.PRIORITY_LOW);
  process.on("exit", () => compiling.kill());
}
const files = chosen.length > 0 ? chosen : all.map((name) => `__test__/${name}`);
run("node", ["--test", "--test-reporter=spec", "--test-concurrency=2", ...files], env);
if (compiling) run("cargo", ["test", "--locked"], env);
