// Builds, then runs the JS and Rust tests. With arguments, it runs only those JS test files.
import { spawn } from "node:child_process";
import { readdirSync } from "node:fs";
import { constants, setPriority } from "node:os";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { findChromium } from "./chromium.mjs";
import { findServer, findTwemproxy } from "./redis-server.mjs";
import { install, root, run } from "./run.mjs";

/** These run a second time, on the newest Node, Hono and Nest. */
const HOST_TESTS = ["hosts", "endings", "flow-middleware", "frameworks", "nest", "nest-guard"];
const newest = join(root, "__test__", "newest");

const env = { TEST_REDIS_SERVER: findServer(), COOPER_VALKEY_URL: "", COOPER_CACHE_URL: "" };
const chosen = process.argv.slice(2);
const all = readdirSync(join(root, "__test__"), { recursive: true })
  .filter((name) => name.endsWith(".test.mjs") && !name.includes("node_modules"))
  .sort();

findTwemproxy();
if (chosen.length === 0) findChromium();
run("node", ["scripts/build.mjs"]);
install(newest);
run(env.TEST_REDIS_SERVER, ["--version"]);
// The JS tests spend much of their time waiting, so the Rust tests compile meanwhile. A failure shows when they are run.
const compiling =
  chosen.length === 0 && spawn("cargo", ["test", "--locked", "--no-run"], { cwd: root, stdio: "ignore" });
if (compiling?.pid) {
  setPriority(compiling.pid, constants.priority.PRIORITY_LOW);
  process.on("exit", () => compiling.kill());
}

function runTests(node, files, extraEnv) {
  // The tests start `npm` and the packages' commands, which take their Node from PATH.
  const PATH = [join(root, "node_modules", ".bin"), dirname(node), process.env.PATH].join(delimiter);
  const flags = ["--test", "--test-reporter=spec", "--test-concurrency=2"];
  run(node, ["--version"]);
  run(node, [...flags, ...files], { ...env, PATH, ...extraEnv });
}

const files = chosen.length > 0 ? chosen : all.map((name) => `__test__/${name}`);
runTests(resolve(process.env.TEST_NODE || process.execPath), files);

const hostFiles = files.filter((file) => HOST_TESTS.includes(basename(file, ".test.mjs")));
if (hostFiles.length > 0) {
  runTests(join(newest, "node_modules/node/bin/node"), hostFiles, {
    NODE_OPTIONS: `--import=${pathToFileURL(join(newest, "register.mjs"))}`,
    TEST_NEWEST: "1",
  });
}
if (compiling) run("cargo", ["test", "--locked"], env);
