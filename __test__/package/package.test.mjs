// The package as users get it: packed, installed outside the checkout, bundled, and read by TypeScript.
import assert from "node:assert/strict";
import { chmodSync, cpSync, existsSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { binaryFor, defaultTarget } from "../../scripts/binaries.mjs";
import { exec, root, runtimes, tool, writeFiles } from "../support/programs.mjs";
import { scratchFolder, startRedis } from "../support/servers.mjs";
import { sweep } from "../support/sweep.mjs";

async function ok(command, options) {
  const { code, stdout, stderr } = await exec(command, { timeout: 1_200_000, ...options });
  assert.equal(code, 0, `${command.join(" ")}\n${stdout}${stderr}`);
  return stdout;
}

const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));

/** The files that a commit would hold. */
async function copyOfSource() {
  const copy = scratchFolder();
  const names = (await ok(["git", "ls-files", "--cached", "--others", "--exclude-standard"]))
    .trim()
    .split("\n");
  for (const name of names.filter((name) => existsSync(join(root, name))))
    cpSync(join(root, name), join(copy, name));
  return copy;
}

// Packed from a copy with no `prepare`, since npm 10 runs that even with --ignore-scripts.
const staged = writeFiles(await copyOfSource(), {
  "package.json": JSON.stringify({ ...manifest, scripts: {} }),
});
for (const built of ["dist", "native"]) cpSync(join(root, built), join(staged, built), { recursive: true });
const tarball = join(staged, (await ok(["npm", "pack", "--silent"], { cwd: staged })).trim());

const SERVE = `
  const limit = rateLimit({ window: "300d", max: 1, store: memoryStore() });
  const server = createServer((req, res) => limit(req, res, () => res.end())).listen(0, "127.0.0.1", async () => {
    const status = async () => (await fetch("http://127.0.0.1:" + server.address().port)).status;
    console.log([await status(), await status()].join(" "));
    process.exit();
  });`;
const USERS = {
  "user.mjs": `import { createServer } from "node:http"; import { memoryStore } from "cooper-rate-limit";
    import { rateLimit } from "cooper-rate-limit/node"; ${SERVE}`,
  "user.cjs": `const { createServer } = require("node:http"), { memoryStore } = require("cooper-rate-limit");
    const { rateLimit } = require("cooper-rate-limit/node"); ${SERVE}`,
};

async function installed(spec, options) {
  const cwd = writeFiles(scratchFolder(), { "package.json": "{}", ...USERS });
  await ok(["npm", "install", "--no-audit", "--no-fund", "--prefer-offline", spec], { cwd, ...options });
  return cwd;
}

// Rust's folders are left out of PATH.
const withoutRust = {
  PATH: process.env.PATH.split(":")
    .filter((folder) => !existsSync(join(folder, "cargo")) || existsSync(join(folder, "npm")))
    .join(":"),
};
const app = await installed(tarball, { env: withoutRust });

test("the tarball installs with its two dependencies alone, without Rust, and limits a request from ESM and CommonJS on each runtime", async () => {
  assert.deepEqual(
    readdirSync(join(app, "node_modules")).filter((name) => !name.startsWith(".")),
    ["cooper-rate-limit", "forwarded-parse", "structured-headers"],
  );
  for (const runtime of Object.values(runtimes)) {
    for (const user of Object.keys(USERS))
      assert.equal(await ok([...runtime, user], { cwd: app }), "200 429\n");
  }
  assert.equal(
    await ok([join(app, "node_modules/.bin/cooper-rate-limit"), "--version"]),
    `${manifest.version}\n`,
  );
});

/**
 * Wraps rustc. It checks the clone's source and runs its macros, but leaves out the addon's machine code, which takes
 * minutes. `npm test` has just built that from the same source, so it copies that library.
 */
const CHECK_ONLY = `#!/bin/sh
  for arg; do
    shift
    [ "$previous" = --out-dir ] && out=$arg
    [ "$arg" = cdylib ] && library=libcooper_rate_limit.so
    [ "$library" ] && [ "$arg" = --emit=dep-info,link ] && arg=--emit=dep-info,metadata
    set -- "$@" "$arg"
    previous=$arg
  done
  "$@" -C opt-level=0 || exit
  [ -z "$library" ] || [ -z "$out" ] || cp "${join(root, "native", await binaryFor(defaultTarget()))}" "$out/$library"`;

/** npm installs a clone's development packages, and most of those are for the tests and the benchmark. */
const FOR_THE_BUILD =
  /^(@napi-rs\/cli|typescript|esbuild|preact|uplot|fastify|hono|@types\/(node|koa)|content-disposition)$/;

test("a git URL installs, builds itself, and limits a request", async () => {
  const packages = Object.entries(manifest.devDependencies).filter(([name]) =>
    sweep(FOR_THE_BUILD.test(name), true),
  );
  const cwd = writeFiles(await copyOfSource(), {
    "package.json": JSON.stringify({ ...manifest, devDependencies: Object.fromEntries(packages) }),
  });
  const identity = [
    "-c",
    "user.name=test",
    "-c",
    "user.email=test@example.invalid",
    "-c",
    "commit.gpgsign=false",
  ];
  for (const args of [
    ["init", "-q"],
    ["add", "."],
    ["commit", "-qm", "test"],
  ])
    await ok(["git", ...identity, ...args], { cwd });
  // It reuses the dependencies that are compiled already.
  // In the checkout's own target folder, the next build would take the clone's library for its own.
  const target = scratchFolder();
  for (const name of ["release", join(defaultTarget(), "release")].filter((name) =>
    existsSync(join(root, "target", name)),
  ))
    cpSync(join(root, "target", name), join(target, name), { recursive: true, preserveTimestamps: true });
  const wrapper = join(
    writeFiles(scratchFolder(), { rustc: sweep(CHECK_ONLY, '#!/bin/sh\nexec "$@"') }),
    "rustc",
  );
  chmodSync(wrapper, 0o755);
  const user = await installed(`git+${pathToFileURL(cwd)}`, {
    env: { CARGO_TARGET_DIR: target, RUSTC_WRAPPER: wrapper },
  });
  assert.equal(await ok([process.execPath, "user.mjs"], { cwd: user }), "200 429\n");
});

test("the root exports only the public API, and no entry loads a framework", async () => {
  const source = `const names = ["", "/node", "/fastify", "/hono", "/outbound"].map((entry) => Object.keys(require("cooper-rate-limit" + entry)).sort());
    console.log(names.join(" "))`;
  assert.equal(
    await ok([process.execPath, "-e", source], { cwd: app }),
    "createLimiter,memoryStore,onWarning,rateLimit,redisStore rateLimit rateLimit rateLimit limitedFetch\n",
  );
});

test("publint and arethetypeswrong find nothing", async () => {
  assert.match(await ok([tool("publint"), "run", tarball, "--strict"]), /publint/);
  assert.match(await ok([tool("attw"), tarball, "--no-definitely-typed"]), /No problems found/);
});

test("a strict TypeScript user compiles under nodenext and bundler", async () => {
  const cwd = scratchFolder();
  cpSync(app, cwd, { recursive: true });
  // @types/koa compiles only beside content-disposition 1, which is why that is among the development packages.
  for (const name of ["@types", "express", "fastify", "hono", "koa"])
    symlinkSync(join(root, "node_modules", name), join(cwd, "node_modules", name));
  const user = readFileSync(new URL("../support/typed-user.ts", import.meta.url));
  writeFiles(cwd, { "user.mts": user, "user.cts": user });
  const strict = [
    "--noEmit",
    "--strict",
    "--exactOptionalPropertyTypes",
    "--target",
    "es2022",
    "--types",
    "node",
  ];
  assert.equal(
    await ok([tool("tsc"), ...strict, "--module", "nodenext", "user.mts", "user.cts"], { cwd }),
    "",
  );
  assert.equal(
    await ok([tool("tsc"), ...strict, "--module", "preserve", "--moduleResolution", "bundler", "user.mts"], {
      cwd,
    }),
    "",
  );
});

test("an app bundled as cooper build does it runs with no node_modules", async () => {
  const out = scratchFolder();
  await ok([tool("bun"), "build", "user.mjs", "--outdir", out, "--target", "bun"], { cwd: app });
  assert.equal(await ok([...runtimes.bun, "user.js"], { cwd: out }), "200 429\n");
});

test("the dashboard serves its page and its data from a bundle, with no node_modules", async () => {
  const out = scratchFolder();
  const source = `import { createServer } from "node:http"; import { memoryStore } from "cooper-rate-limit";
    import { dashboard } from "cooper-rate-limit/dashboard";
    const server = createServer(dashboard({ store: memoryStore(), authorize: () => true })).listen(0, "127.0.0.1", async () => {
      const url = "http://127.0.0.1:" + server.address().port, headers = { "content-type": "application/json" };
      const body = JSON.stringify({ call: "add", input: { type: "ban", client: "10.0.0.0/8" } });
      const page = await (await fetch(url)).text(), { rule } = await (await fetch(url, { method: "POST", headers, body })).json();
      console.log(["Nobody is being refused", "Leon Sorokin"].every((text) => page.includes(text)), rule.client);
      process.exit();
    });`;
  writeFiles(app, { "admin.mjs": source });
  await ok([tool("bun"), "build", "admin.mjs", "--minify", "--outdir", out, "--target", "bun"], { cwd: app });
  assert.equal(await ok([...runtimes.bun, "admin.js"], { cwd: out }), "true 10.0.0.0/8\n");
  assert.equal(await ok([...runtimes.deno, "admin.mjs"], { cwd: app }), "true 10.0.0.0/8\n");

  const edge =
    'try { require("cooper-rate-limit/dashboard").dashboard() } catch ({ code }) { console.log(code) }';
  assert.equal(
    await ok([process.execPath, "--conditions=workerd", "-e", edge], { cwd: app }),
    "ERR_RATE_LIMIT_NO_BINARY\n",
  );
});

test("the lock file names no registry", () => {
  assert.doesNotMatch(readFileSync(join(root, "package-lock.json"), "utf8"), /"resolved"/);
});

test("npm/ has a scoped package of this version for each target, and the release workflow builds each", () => {
  const platforms = readdirSync(join(root, "npm"));
  assert.equal(platforms.length, manifest.napi.targets.length);
  for (const platform of platforms) {
    const { name, version } = JSON.parse(readFileSync(join(root, "npm", platform, "package.json")));
    assert.deepEqual([name, version], [`${manifest.napi.packageName}-${platform}`, manifest.version]);
  }
  const workflow = readFileSync(join(root, ".github/workflows/release.yml"), "utf8");
  assert.deepEqual(
    [...workflow.matchAll(/\{ target: ([\w-]+)/g)].map((match) => match[1]),
    manifest.napi.targets,
  );
});

test("the demo prints the page's response, in memory and on Redis, twice in a row", async (t) => {
  const redis = await startRedis();
  t.after(redis.stop);
  for (const url of ["", redis.url, redis.url]) {
    const printed = await ok([process.execPath, "examples/demo.mjs"], { env: { COOPER_CACHE_URL: url } });
    assert.equal(printed.match(/200 OK/g).length, 5);
    assert.match(
      printed,
      /429 Too Many Requests\nRetry-After: (\d+)\nContent-Type: application\/json\n.*Try again in \1s.*"retryAfter": \1\n/s,
    );
  }
  assert((await redis.calls("incr")) >= 20);
});
