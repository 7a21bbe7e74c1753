// Cross-builds the Linux binaries into native/: all four, or the targets given. It needs zig on PATH.
import { manifest } from "./binaries.mjs";
import { run } from "./run.mjs";

/** The oldest that Rust supports. Amazon Linux 2 has 2.26, and Debian 11 has 2.31. */
const OLDEST_GLIBC = "2.17";

const chosen = process.argv.slice(2);
const all = manifest.napi.targets.filter((target) => target.includes("-linux-"));

for (const target of chosen.length > 0 ? chosen : all) {
  run("rustup", ["target", "add", target]);
  const versioned = target.endsWith("-gnu") ? `${target}.${OLDEST_GLIBC}` : target;
  run("node", ["scripts/build.mjs", "--target", versioned, "--cross-compile"]);
}
