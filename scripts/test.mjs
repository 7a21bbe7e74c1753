// Builds, then runs the JS and Rust tests. With arguments, it runs only those JS test files.
import { readdirSync } from "node:fs";
import { basename, delimiter, dirname, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { findChromium } from "./chromium.mjs";
import { runJob, runJobs } from "./jobs.mjs";
import { findPgBouncer, findPostgres } from "./postgres-server.mjs";
import { findServer, findTwemproxy } from "./redis-server.mjs";
import { fail, install, root, run } from "./run.mjs";

/** The tests spend over half their time waiting for servers and timers, so this many suit two cores. */
const AT_ONCE = 3;
/** These start first, so that none is left to run alone at the end. Each run ends by naming its slowest. */
const SLOWEST = [
  "topology",
  "package",
  "flood",
  "hosts",
  "dashboard-browser",
  "outage",
  "quotas-load",
  "ledger-load",
  "run",
];
/** These run a second time, on the newest Node, Hono and Nest. */
const HOST_TESTS = ["hosts", "endings", "flow-middleware", "frameworks", "nest", "nest-guard"];
const newest = join(root, "__test__", "newest");

const env = { TEST_REDIS_SERVER: findServer(), COOPER_VALKEY_URL: "", COOPER_CACHE_URL: "" };
const chosen = process.argv.slice(2);
const isWhole = chosen.length === 0;
const all = readdirSync(join(root, "__test__"), { recursive: true })
  .filter((name) => name.endsWith(".test.mjs") && !name.includes("node_modules"))
  .map((name) => `__test__/${name}`)
  .sort();

const among = (names) => (file) => names.includes(basename(file, ".test.mjs"));

/** A job for each file, since `node --test` would start them in the order of their names. */
function jobsOn(node, files, { note = "", ...extraEnv } = {}) {
  // The tests start `npm` and the packages' commands, which take their Node from PATH.
  const PATH = [join(root, "node_modules", ".bin"), dirname(node), process.env.PATH].join(delimiter);
  run(node, ["--version"]);
  return files.map((file) => ({
    name: file + note,
    command: [node, "--test-reporter=spec", file],
    env: { ...env, PATH, ...extraEnv },
  }));
}

findTwemproxy();
findPostgres();
findPgBouncer();
if (isWhole) findChromium();
run("node", ["scripts/build.mjs"]);
install(newest);
run(env.TEST_REDIS_SERVER, ["--version"]);

const files = isWhole ? [...new Set([...all.filter(among(SLOWEST)), ...all])] : chosen;
const jobs = [
  ...jobsOn(resolve(process.env.TEST_NODE || process.execPath), files),
  ...jobsOn(join(newest, "node_modules/node/bin/node"), files.filter(among(HOST_TESTS)), {
    note: " on the newest hosts",
    NODE_OPTIONS: `--import=${pathToFileURL(join(newest, "register.mjs"))}`,
    TEST_NEWEST: "1",
  }),
];

const began = performance.now();
const rust = isWhole
  ? [{ name: "cargo test", command: ["cargo", "test", "--locked"], env, yields: true }]
  : [];
const results = (await Promise.all([runJobs(jobs, AT_ONCE), ...rust.map(runJob)])).flat();

const slowest = results.toSorted((a, b) => b.seconds - a.seconds).slice(0, 10);
console.log(
  `The slowest:\n${slowest.map(({ name, seconds }) => `  ${Math.round(seconds)} s  ${name}`).join("\n")}`,
);
const failed = results.filter(({ passed }) => !passed).map(({ name }) => name);
console.log(
  `${results.length - failed.length} of ${results.length} passed in ${Math.round((performance.now() - began) / 1000)} s.`,
);
if (failed.length > 0) fail(`These failed:\n  ${failed.join("\n  ")}`);
