// Runs the tests that pass on Linux, macOS and Windows alike. It builds nothing, so it tests the binary that is there.
import { run } from "./run.mjs";

/** These need only Node, OpenSSL's command and one Redis. The others start, stop or freeze servers of their own. */
const PORTABLE = ["package/smoke", "limiter/fake-timers", "limiter/calendar", "package/portable"];

const files = PORTABLE.map((name) => `__test__/${name}.test.mjs`);
run("node", ["--test", "--test-reporter=spec", ...files], { COOPER_VALKEY_URL: "", COOPER_CACHE_URL: "" });
