// Builds other platforms' binaries into native/, with zig as the C compiler and the linker.
import { execFileSync, spawnSync } from "node:child_process";
import { copyFileSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { binaryFor, manifest, record, sourceHash } from "./binaries.mjs";
import { fail, install, root, run, runTool } from "./run.mjs";

/** The oldest that Rust supports. Amazon Linux 2 has 2.26, and Debian 11 has 2.31. */
const OLDEST_GLIBC = "2.17";
/** The first for Apple silicon, and the oldest that Node 22 supports. zig's default is 13. */
const OLDEST_MACOS = "11.0";
/** zig drops Rust's list of exports, and then exports every symbol. A DLL can have only 65,535. */
const WINDOWS_EXPORTS = {
  CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS: "-C link-arg=scripts/windows-exports.def",
};

const works = (command, ...args) => spawnSync(command, args).status === 0;

/** Nothing here can load a macOS binary, so it is read. A faulty one is deleted, or `npm pack` would take it. */
function checkIfForMacOS(binary, target) {
  if (!target.endsWith("-apple-darwin")) return;
  const path = join(root, "native", binary);
  const problems = runTool("mach-o", [target], readFileSync(path));
  if (problems.length === 0) return console.error(`native/${binary} passes the checks for macOS.`);
  rmSync(path);
  fail(problems.map((problem) => `native/${binary} ${problem}.`).join("\n"));
}

async function buildWithNapi(target) {
  run("rustup", ["target", "add", target]);
  const versioned = target.endsWith("-linux-gnu") ? `${target}.${OLDEST_GLIBC}` : target;
  run("node", ["scripts/build.mjs", "--target", versioned, "--cross-compile"], {
    MACOSX_DEPLOYMENT_TARGET: OLDEST_MACOS,
  });
  checkIfForMacOS(await binaryFor(target), target);
}

/**
 * With MinGW, napi insists on linking libnode, which node.exe does not come with. An empty one does, since the
 * `dyn-symbols` feature finds Node-API in the running program.
 */
function emptyLibnode(folder) {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, "libnode.dll"), "");
  writeFileSync(join(folder, "libnode.a"), "!<arch>\n");
  return folder;
}

/**
 * napi would download Microsoft's SDK, whose licence must be accepted. MinGW needs none, and zig has it. Node-API is
 * plain C, so Node loads such a binary too. It gets the msvc name, which is the one that the loader looks for.
 */
async function buildForWindows(target) {
  const [mingw, source, binary] = [target.replace(/msvc$/, "gnu"), sourceHash(), await binaryFor(target)];
  run("rustup", ["target", "add", mingw]);
  if (!works("cargo", "zigbuild", "--help")) run("cargo", ["install", "--locked", "cargo-zigbuild"]);
  const metadata = execFileSync("cargo", ["metadata", "--no-deps", "--format-version=1"], { cwd: root });
  const output = join(JSON.parse(metadata).target_directory, mingw);
  const LIBNODE_PATH = emptyLibnode(join(output, "libnode"));
  run("cargo", ["zigbuild", "--release", "--locked", "--target", mingw], {
    LIBNODE_PATH,
    ...WINDOWS_EXPORTS,
  });
  mkdirSync(join(root, "native"), { recursive: true });
  copyFileSync(join(output, "release", "cooper_rate_limit.dll"), join(root, "native", binary));
  record([binary], { source, cross: true });
}

/** Builds the targets that the command line names, or else `defaults`. */
export async function crossBuild(defaults) {
  const targets = process.argv.length > 2 ? process.argv.slice(2) : defaults;
  const known = manifest.napi.targets;
  // Rust has more Linux targets than are released, and the loader finds those too.
  const unknown = targets.find((target) => !known.includes(target) && !target.includes("-linux-"));
  if (unknown) fail(`${unknown} is not a target. The targets are ${known.join(", ")}.`);
  install();
  const isWindows = (target) => target.includes("-windows-");
  for (const target of targets) await (isWindows(target) ? buildForWindows : buildWithNapi)(target);
  // Only a build through napi writes the loader and the JS.
  if (targets.every(isWindows)) run("node", ["scripts/build.mjs"]);
}
