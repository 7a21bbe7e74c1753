// Every page and heading that a link, a message or a comment names exists.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { root } from "../support/programs.mjs";

const read = (name) => readFileSync(join(root, name), "utf8");
const filesIn = (folder, pattern) =>
  readdirSync(join(root, folder), { recursive: true })
    .filter((name) => pattern.test(name))
    .map((name) => join(folder, name));

const docs = filesIn("docs", /\.md$/);
const pages = ["README.md", "CHANGELOG.md", "examples/cooper/README.md", ...docs];
const sources = ["ts", "src", "scripts", "bench", "__test__"].flatMap((folder) =>
  filesIn(folder, /^(?!.*node_modules).*\.(ts|rs|lua|mjs)$/),
);

const anchorsOf = (page) =>
  [...read(page).matchAll(/^#+ (.*)/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-"),
  );

const linksOf = (page) =>
  [...read(page).matchAll(/\]\((?!http)([^)#]*)#?([^)]*)\)/g)].map(([, file, anchor]) => ({
    from: page,
    file: file ? join(dirname(page), file) : page,
    anchor,
  }));

const pathsIn = (source) =>
  [...read(source).matchAll(/\b(docs\/[\w/-]+\.(?:md|png|svg))#?([\w-]*)/g)].map(([, file, anchor]) => ({
    from: source,
    file,
    anchor,
  }));

const isBroken = ({ file, anchor }) =>
  !existsSync(join(root, file)) || (anchor !== "" && !anchorsOf(file).includes(anchor));

test("every link in the docs leads somewhere", () => {
  assert.deepEqual(pages.flatMap(linksOf).filter(isBroken), []);
});

test("every page that a message, a comment or a script names exists", () => {
  const named = [...sources, ...pages].flatMap(pathsIn);
  assert(named.some(({ from }) => from.startsWith("ts")));
  assert.deepEqual(named.filter(isBroken), []);
});
