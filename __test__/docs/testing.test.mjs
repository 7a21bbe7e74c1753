// The examples of docs/guides/testing.md run as printed, each under its own runner.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { exec, project, root, tool } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const page = readFileSync(join(root, "docs/guides/testing.md"), "utf8");
/** Each example's first line is its file's name. */
const files = Object.fromEntries(
  [...page.matchAll(/```js\n(\/\/ (\S+)\n.*?)```/gs)].map(([, code, name]) => [name, code]),
);

/** Jest's own modules are outside its sandbox, so their promises, errors and bytes are of another realm. */
const SANDBOXED = `
  const { readFile } = require("node:fs/promises");
  const { rootCertificates } = require("node:tls");
  const { createLimiter, redisStore } = require("cooper-rate-limit");
  test("values from Node's own modules are read", async () => {
    const password = () => readFile("password.txt", "utf8");
    const store = redisStore({ url: new URL(process.env.REDIS_URL), password, timeout: "10s" });
    const limiter = createLimiter({ name: "jest", window: "1m", max: 1, store });
    expect((await limiter.consume("a")).source).toBe("store");
    await store.close();
    const [pem] = rootCertificates;
    const ca = [Buffer.from(pem), new TextEncoder().encode(pem), Uint8Array.from(Buffer.from(pem))];
    await redisStore({ url: process.env.REDIS_URL, tls: { ca } }).close();
  });`;

const cwd = project({ ...files, "sandboxed.test.cjs": SANDBOXED, "password.txt": "sesame" }, [
  "express",
  "vitest",
]);

async function passes(command, env) {
  const { code, stdout, stderr } = await exec(command, { cwd, env });
  assert.equal(code, 0, stdout + stderr);
  return stdout + stderr;
}

const nodeTest = (file, env) => passes([process.execPath, "--test", "--test-reporter=tap", file], env);
const jest = (file, env) =>
  passes([tool("jest"), "--detectOpenHandles", "--transform={}", "--no-watchman", file], env);

test("every example on the page is one that runs here", () => {
  const tests = ["node", "vitest", "jest", "redis"].map((name) => `${name}.test.js`);
  assert.deepEqual(Object.keys(files), ["app.js", "serve.js", ...tests]);
  assert.equal(page.match(/```js/g).length, Object.keys(files).length);
});

test("the node:test example passes", async () => {
  assert.match(await nodeTest("node.test.js"), /^# pass 2$/m);
});

test("the Vitest example passes", async () => {
  assert.match(await passes([tool("vitest"), "run", "vitest.test.js"]), /Tests +2 passed/);
});

test("the Jest example passes, and leaves no open handle", async () => {
  const output = await jest("jest.test.js", { NODE_OPTIONS: "--experimental-vm-modules" });
  assert.match(output, /Tests: +2 passed/);
  assert.doesNotMatch(output, /open handle/);
});

test("the Redis example passes, and leaves no key", async (t) => {
  const redis = await startRedis();
  t.after(() => redis.stop());
  assert.match(await nodeTest("redis.test.js", { REDIS_URL: redis.url }), /^# pass 2$/m);
  assert.equal(await redis.admin.dbsize(), 0);
});

test("a Redis store takes options from Jest's sandbox, and leaves no open handle once closed", async (t) => {
  const redis = await startRedis({ password: "sesame" });
  t.after(() => redis.stop());
  const output = await jest("sandboxed.test.cjs", { REDIS_URL: redis.url });
  assert.match(output, /Tests: +1 passed/);
  assert.doesNotMatch(output, /open handle/);
});
