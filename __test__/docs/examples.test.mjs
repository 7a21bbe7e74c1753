// Every js and ts block of the README and the docs compiles in strict TypeScript, against the built types.
// A fragment's free names are in support/example-names.d.ts.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { exec, project, root, tool } from "../support/programs.mjs";

const read = (name) => readFileSync(join(root, name), "utf8").replaceAll("\r\n", "\n");
const pages = [
  "README.md",
  ...readdirSync(join(root, "docs"), { recursive: true })
    .filter((name) => name.endsWith(".md"))
    .map((name) => `docs/${name.replaceAll("\\", "/")}`),
];

const LANGUAGES = ["js", "ts"];
const NOT_CODE = ["", "console", "http", "ini", "json", "sh", "sql", "text", "yaml"];

function blocksOf(page, text) {
  return [...text.matchAll(/^( *)```(\S*).*\n([\s\S]*?)^\1```$/gm)].map((match) => ({
    page,
    line: text.slice(0, match.index).split("\n").length,
    language: match[2],
    code: match[3],
  }));
}

const blocks = pages.flatMap((page) => blocksOf(page, read(page)));

/** A block as a module whose lines have the numbers that they have on its page. */
function fileOf({ page, line, language, code }) {
  // A js block must compile when it is pasted into TypeScript, unless it gives its types in comments.
  const extension = language === "js" && /\/\*\*.*@(import|param|type)\b/s.test(code) ? "js" : "ts";
  // Where the first line names the file, another block of the page may import it.
  const name = /^\/\/ (\S+)\.[jt]s\n/.exec(code)?.[1] ?? `line-${line}`;
  const host = /"cooper-rate-limit\/(fastify|hono|koa)"/.exec(code)?.[1] ?? "node";
  const free = ["app", "login"].filter((name) => !new RegExp(`(const|function) ${name}\\b`).test(code));
  const start = `export {}; const { ${free} } = hosts.${host};`;
  return [`${page}/${name}.${extension}`, start + "\n".repeat(line) + code];
}

/** The reader's own files, which a block imports. */
const OWN = {
  "docs/guides/login.md/devices.ts":
    "export declare function isKnownDevice(email: string, token: string): Promise<boolean>;",
  "docs/guides/recipes.md/jobs.ts": "export declare function doNextJob(): Promise<void>;",
};

const compilerOptions = {
  strict: true,
  exactOptionalPropertyTypes: true,
  checkJs: true,
  noEmit: true,
  allowImportingTsExtensions: true,
  experimentalDecorators: true,
  skipLibCheck: true,
  module: "nodenext",
  target: "es2022",
  types: ["node"],
  paths: Object.fromEntries(
    ["headers", "navigation", "server"].map((name) => [`next/${name}`, [`./next/${name}.ts`]]),
  ),
};

/** Each is wrong, and must be reported. Otherwise the check could pass by checking nothing. */
const WRONG = [
  ["js", 'createLimiter({ name: "a", window: 60, max: 5 });'],
  ["js", 'app.use(rateLimit({ window: "1m", max: 5, key: (req) => req.nothing }));'],
  ["js", "/** @param {string} key */ const check = (key) => limiter.consume(key, { costs: 2 });"],
  ["ts", "(await limiter.consume(key)).tiers.length;"],
].map(([language, code], place) => ({ page: "wrong.md", line: place + 1, language, code }));

const examples = blocks.filter(({ language }) => LANGUAGES.includes(language));
const files = Object.fromEntries([...examples, ...WRONG].map(fileOf));

test("every block in the docs is an example that is compiled, or is known not to be code", () => {
  const unknown = blocks.filter(({ language }) => ![...LANGUAGES, ...NOT_CODE].includes(language));
  assert.deepEqual(unknown, []);
  const fences = pages.flatMap((page) => read(page).match(/```[jt]s\b/g) ?? []);
  assert.equal(Object.keys(files).length - WRONG.length, fences.length);
});

test("every example compiles in strict TypeScript", async () => {
  const support = {
    "names.d.ts": read("__test__/support/example-names.d.ts"),
    "tsconfig.json": JSON.stringify({ compilerOptions }),
  };
  for (const name of readdirSync(join(root, "__test__/support/next")))
    support[`next/${name}`] = read(`__test__/support/next/${name}`);
  const { devDependencies } = JSON.parse(read("package.json"));
  const cwd = project({ ...files, ...OWN, ...support }, [...Object.keys(devDependencies), "@jest/globals"]);
  const { stdout, stderr } = await exec([tool("tsc"), "--pretty", "false"], { cwd });
  const errors = (stdout + stderr).split(/\n(?=\S)/);
  const isExpected = (error) => error.startsWith("wrong.md/");
  const unexpected = errors.filter((error) => !isExpected(error));
  assert(unexpected.length === 0, unexpected.join("\n"));
  assert.deepEqual(
    errors.map((error) => error.split("(")[0]),
    WRONG.map((block) => fileOf(block)[0]),
  );
});
