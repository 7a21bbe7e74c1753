// Builds, then runs the Rust and JS tests. With arguments, it runs only those JS test files.
import { readdirSync } from "node:fs";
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
if (chosen.length === 0) run("cargo", ["test", "--locked"], env);
const files = chosen.length > 0 ? chosen : all.map((name) => `__test__/${name}`);
run("node", ["--test", "--test-reporter=spec", "--test-concurrency=2", ...files], env);
