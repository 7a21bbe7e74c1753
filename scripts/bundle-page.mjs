// Bundles the dashboard's page into dist/dashboard/bundle.js, as one string. So the handler reads no file.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { build } from "esbuild";
import { fail, root } from "./run.mjs";

const { outputFiles, metafile } = await build({
  absWorkingDir: root,
  entryPoints: ["ts/dashboard/page/main.tsx", "ts/dashboard/page/styles/main.css"],
  outdir: "dist",
  bundle: true,
  minify: true,
  target: ["chrome111", "firefox115", "safari16.4"],
  metafile: true,
  write: false,
});

/** The licence of each package that is in the bundle. */
function notices() {
  const names = Object.keys(metafile.inputs).flatMap((path) => /node_modules\/([^/]+)/.exec(path)?.[1] ?? []);
  const notice = (name) => {
    const read = (file) => readFileSync(join(root, "node_modules", name, file), "utf8").replaceAll("\r", "");
    return `/*! ${name} ${JSON.parse(read("package.json")).version}\n\n${read("LICENSE").trim()}\n*/\n`;
  };
  return [...new Set(names)].sort().map(notice).join("");
}

const output = (extension) => outputFiles.find((file) => file.path.endsWith(extension)).text;
// A style that a script adopts is not inline, so no Content-Security-Policy forbids it.
const styling = `{const sheet = new CSSStyleSheet(); sheet.replaceSync(${JSON.stringify(output(".css"))}); document.adoptedStyleSheets = [sheet];}\n`;
// The notices are inside the string, where an app's own bundler cannot strip them.
const script = notices() + styling + output(".js");
if (/<\/script|<!--/i.test(script)) fail("The page's bundle has text that would end its element.");

mkdirSync(join(root, "dist/dashboard"), { recursive: true });
writeFileSync(
  join(root, "dist/dashboard/bundle.js"),
  `"use strict";\nexports.script = ${JSON.stringify(script)};\n`,
);
