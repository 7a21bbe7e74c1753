// What `npm pack` does with the binaries in native/. The scripts are real, and the compilers are stand-ins.
import assert from "node:assert/strict";
import { chmodSync, cpSync, existsSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { binaryFor, defaultTarget, manifest } from "../../scripts/binaries.mjs";
import { exec, root, writeFiles } from "../support/programs.mjs";
import { scratchFolder } from "../support/servers.mjs";

const [HOST, OTHER] = [defaultTarget(), "aarch64-unknown-linux-musl"];
const [own, other] = [await binaryFor(HOST), await binaryFor(OTHER)];
const names = await Promise.all(
  manifest.napi.targets.map(async (target) => [target, await binaryFor(target)]),
);

/** Its binary holds the arguments and the source that it was built from. */
const NAPI = `#!/bin/sh
  binary=${own}
  case "$*" in ${names.map(([target, name]) => `*${target}*) binary=${name};;`).join(" ")} esac
  mkdir -p native && touch native/binding.js native/binding.d.ts
  echo "$* $(cat src/lib.rs)" > native/$binary`;
/** It builds what napi cannot. Its last argument is the target. */
const CARGO = `#!/bin/sh
  case "$*" in
    metadata*) echo '{ "target_directory": "'$PWD'/out" }';;
    *--target*) for last; do :; done; mkdir -p out/$last/release; echo "$*" > out/$last/release/cooper_rate_limit.dll;;
  esac`;
const TOOLS = {
  "bin/cargo": CARGO,
  "bin/rustup": '#!/bin/sh\necho "$3" >> added',
  "node_modules/.bin/napi": NAPI,
  "node_modules/.bin/tsc": "#!/bin/sh\nmkdir -p dist/postgres && touch dist/index.d.ts dist/types.d.ts",
};

function checkout() {
  const cwd = scratchFolder();
  for (const name of [
    "scripts",
    "package.json",
    "package-lock.json",
    "Cargo.toml",
    "Cargo.lock",
    "build.rs",
    "ts/postgres",
  ])
    cpSync(join(root, name), join(cwd, name), { recursive: true });
  writeFiles(cwd, { ...TOOLS, "node_modules/.package-lock.json": "{}", "src/lib.rs": "first" });
  for (const name of Object.keys(TOOLS)) chmodSync(join(cwd, name), 0o755);
  symlinkSync(join(root, "node_modules/@napi-rs"), join(cwd, "node_modules/@napi-rs"));
  const env = { PATH: `${join(cwd, "bin")}:${process.env.PATH}` };
  const build = (script, ...targets) =>
    exec([process.execPath, `scripts/${script}.mjs`, ...targets], { cwd, env });
  const builtFrom = (name) => readFileSync(join(cwd, "native", name), "utf8");
  const pack = () => exec(["npm", "pack", "--dry-run", "--json"], { cwd });
  const packed = async () => {
    const { code, stdout, stderr } = await pack();
    assert.equal(code, 0, stderr);
    return [...stdout.matchAll(/"native\/(.*\.node)"/g)].map((match) => match[1]).sort();
  };
  return { cwd, build, builtFrom, pack, packed };
}

test("build:all puts every platform in the tarball, and builds Windows with MinGW", async () => {
  const { cwd, build, builtFrom, packed } = checkout();
  const built = await build("build-all");
  assert.equal(built.code, 0, built.stderr);
  assert.deepEqual(await packed(), names.map(([, name]) => name).sort());
  assert.match(builtFrom("cooper-rate-limit.darwin-arm64.node"), /aarch64-apple-darwin --cross-compile/);
  assert.match(builtFrom("cooper-rate-limit.win32-x64-msvc.node"), /^zigbuild --release .*-windows-gnu$/m);
  assert.deepEqual(
    readFileSync(join(cwd, "added"), "utf8").trim().split("\n"),
    names.map(([target]) => target.replace("msvc", "gnu")),
  );
});

test("a mistyped target is refused before any is built", async () => {
  const { cwd, build } = checkout();
  const { code, stderr } = await build("build-all", OTHER, "darwin-arm64");
  assert.deepEqual([code, existsSync(join(cwd, "native"))], [1, false]);
  assert.match(stderr, /darwin-arm64 is not a target.* aarch64-apple-darwin/);
});

test("a tarball keeps cross-built binaries, and refuses those from other source", async () => {
  const { cwd, build, builtFrom, pack, packed } = checkout();
  const built = await build("build-linux", HOST, OTHER);
  assert.equal(built.code, 0, built.stderr);
  assert.deepEqual(await packed(), [own, other].sort());
  assert.match(builtFrom(own), /-gnu\.2\.17 --cross-compile .* first/);

  writeFiles(cwd, { "src/lib.rs": "second" });
  const refused = await pack();
  assert.notEqual(refused.code, 0);
  assert(refused.stderr.includes(`${other} was not built from this source`), refused.stderr);

  rmSync(join(cwd, "native", other));
  assert.deepEqual(await packed(), [own]);
  assert.match(builtFrom(own), /second/);
});
