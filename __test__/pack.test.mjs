// What `npm pack` does with the binaries in native/. The scripts are real, and the compilers are stand-ins.
import assert from "node:assert/strict";
import { chmodSync, cpSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { binaryFor, defaultTarget } from "../scripts/binaries.mjs";
import { exec, root, writeFiles } from "./support/programs.mjs";
import { scratchFolder } from "./support/servers.mjs";

const [HOST, OTHER] = [defaultTarget(), "aarch64-unknown-linux-musl"];
const [own, other] = [await binaryFor(HOST), await binaryFor(OTHER)];

/** Its binary holds the arguments and the source that it was built from. */
const NAPI = `#!/bin/sh
  case "$*" in *${OTHER}*) binary=${other};; *) binary=${own};; esac
  mkdir -p native && touch native/binding.js native/binding.d.ts
  echo "$* $(cat src/lib.rs)" > native/$binary`;
const TOOLS = {
  "node_modules/.bin/napi": NAPI,
  "node_modules/.bin/rustup": "#!/bin/sh",
  "node_modules/.bin/tsc": "#!/bin/sh\nmkdir dist && touch dist/index.d.ts dist/types.d.ts",
};

test("a tarball keeps cross-built binaries, and refuses those from other source", async () => {
  const cwd = scratchFolder();
  for (const name of ["scripts", "package.json", "package-lock.json", "Cargo.toml", "Cargo.lock", "build.rs"])
    cpSync(join(root, name), join(cwd, name), { recursive: true });
  writeFiles(cwd, { ...TOOLS, "node_modules/.package-lock.json": "{}", "src/lib.rs": "first" });
  for (const name of Object.keys(TOOLS)) chmodSync(join(cwd, name), 0o755);
  symlinkSync(join(root, "node_modules/@napi-rs"), join(cwd, "node_modules/@napi-rs"));
  const builtFrom = (name) => readFileSync(join(cwd, "native", name), "utf8");
  const pack = () => exec(["npm", "pack", "--dry-run", "--json"], { cwd });
  const packed = async () => {
    const { code, stdout, stderr } = await pack();
    assert.equal(code, 0, stderr);
    return [...stdout.matchAll(/"native\/(.*\.node)"/g)].map((match) => match[1]).sort();
  };

  const built = await exec([process.execPath, "scripts/build-linux.mjs", HOST, OTHER], { cwd });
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
