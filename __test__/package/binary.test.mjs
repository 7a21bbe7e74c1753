// A binary that cannot load gives the true cause.
import assert from "node:assert/strict";
import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import "cooper-rate-limit";
import { explainLoadFailure } from "../../dist/binary/explain.js";
import { exec, root, runtimes, tool, writeFiles } from "../support/programs.mjs";
import { scratchFolder } from "../support/servers.mjs";

const loaded = Object.keys(createRequire(import.meta.url).cache).find((path) => path.endsWith(".node"));
const platform = basename(loaded).split(".")[1];

const USER = `try {
  await import("cooper-rate-limit");
  console.log("loaded");
} catch (error) {
  console.log(error.code, error.message);
}`;

/** An app with a copy of the package that holds only this machine's binary. */
function app() {
  const cwd = writeFiles(scratchFolder(), { "package.json": "{}", "user.mjs": USER });
  const home = join(cwd, "node_modules/cooper-rate-limit");
  for (const name of ["package.json", "dist", "native/binding.js", `native/${basename(loaded)}`])
    cpSync(join(root, name), join(home, name), { recursive: true });
  cpSync(join(root, "node_modules/forwarded-parse"), join(home, "../forwarded-parse"), { recursive: true });
  const run = async (runtime, file = "user.mjs") => (await exec([...runtime, file], { cwd })).stdout;
  return { cwd, home, binary: join(home, "native", basename(loaded)), run };
}

function assertCause(printed, cause) {
  assert.match(printed, /^ERR_RATE_LIMIT_NO_BINARY /);
  assert.match(printed, cause);
}

test("a missing binary names this platform, those present and the remedy", async () => {
  const { cwd, home, binary, run } = app();
  rmSync(binary);
  assertCause(
    await run(runtimes.node),
    new RegExp(`no native binary for ${platform}\\. .*optional dependencies`),
  );
  writeFiles(home, { "native/cooper-rate-limit.win32-x64-msvc.node": "" });
  mkdirSync(join(cwd, "node_modules/@cooper-rate-limit/binding-darwin-arm64"), { recursive: true });
  for (const runtime of Object.values(runtimes))
    assertCause(await run(runtime), new RegExp(`for ${platform}, only for darwin-arm64, win32-x64-msvc\\.`));
});

test("the binary is found in its platform's package", async () => {
  const { cwd, binary, run } = app();
  const home = join(cwd, `node_modules/@cooper-rate-limit/binding-${platform}`);
  cpSync(join(root, "npm", platform), home, { recursive: true });
  cpSync(binary, join(home, basename(binary)));
  rmSync(binary);
  assert.equal(await run(runtimes.node), "loaded\n");
});

test("a bundle that was made without this platform's binary says so", async () => {
  const { cwd, binary, run } = app();
  rmSync(binary);
  await exec([tool("bun"), "build", "user.mjs", "--outdir", "out", "--target", "bun"], { cwd });
  assertCause(await run(runtimes.bun, "out/user.js"), new RegExp(`no native binary for ${platform}\\.`));
});

test("a binary for a later glibc names a version that this machine lacks", async () => {
  const { binary, run } = app();
  const bytes = readFileSync(binary, "latin1");
  assert(bytes.includes("GLIBC_2.17\0"), "this test needs a binary that is linked against glibc");
  writeFileSync(binary, bytes.replaceAll("GLIBC_2.17\0", "GLIBC_2.99\0"), "latin1");
  for (const runtime of Object.values(runtimes))
    assertCause(await run(runtime), /glibc is too old .* lacks version 2\.99/);
});

test("a damaged binary gives the system's reason", async () => {
  const { binary, run } = app();
  writeFileSync(binary, "This is no shared library. ".repeat(10));
  for (const runtime of Object.values(runtimes))
    assertCause(await run(runtime), /could not be loaded: .*invalid ELF header/);
});

test("a reason from Windows, which ends its lines with CRLF, stays on one line", () => {
  const cause = new Error("The specified module could not be found.\r\n\\\\?\\C:\\app\\addon.node");
  assert.match(explainLoadFailure(cause), /could not be loaded: The specified module could not be found\.$/);
});

test("the error under Deno names the permissions to give, and those are enough", async () => {
  const { run } = app();
  const deno = (flags) => run([tool("deno"), "run", "--no-prompt", ...flags]);
  const needed = ["--allow-ffi", "--allow-env", "--allow-read"];
  for (const flags of [["--allow-ffi"], ...needed.map((left) => needed.filter((flag) => flag !== left))])
    assertCause(await deno(flags), /Deno denied \w+ access.* --allow-ffi, --allow-env and --allow-read/);
  assert.equal(await deno(needed), "loaded\n");
});

test("a process with addons turned off gets an error that says so", async () => {
  const { run } = app();
  for (const runtime of [process.execPath, tool("bun")])
    assertCause(await run([runtime, "--no-addons"]), /addons are turned off/);
});

test("each entry point bundles for an edge runtime, and says there that it cannot run", async () => {
  const { cwd } = app();
  const entries = ["", "/node", "/fastify", "/hono", "/koa", "/fetch"];
  const imports = entries.map((entry, i) => `import * as entry${i} from "cooper-rate-limit${entry}";`);
  writeFiles(cwd, {
    "edge.mjs": `${imports.join("")} found.push(${entries.map((_, i) => `entry${i}`).join()});`,
  });
  const names = Object.keys(createRequire(import.meta.url)("cooper-rate-limit"));
  for (const condition of ["edge-light", "workerd"]) {
    const flags = ["--target=browser", "--format=iife", `--conditions=${condition}`];
    const found = [];
    runInNewContext((await exec([tool("bun"), "build", "edge.mjs", ...flags], { cwd })).stdout, { found });
    assert.equal(found.length, entries.length);
    for (const make of [...names.map((name) => found[0][name]), ...found.map((entry) => entry.rateLimit)])
      assert.throws(make, { code: "ERR_RATE_LIMIT_NO_BINARY", message: /edge runtime/ });
  }
});
