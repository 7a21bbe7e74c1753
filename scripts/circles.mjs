// Fails if a file or a folder imports itself through others. Its arguments are the folders to check: src, ts or both.
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { fail, root, runTool } from "./run.mjs";

/** The compiler's own account, which has the imports of types too. */
function typeScriptImports(project) {
  const args = [
    join(root, "node_modules/typescript/bin/tsc"),
    "-p",
    project,
    "--listFilesOnly",
    "--explainFiles",
  ];
  const text = execFileSync(process.execPath, args, { cwd: root, encoding: "utf8", maxBuffer: 1 << 26 });
  return text.split(/^(?=\S)/m).flatMap((entry) => {
    const users = [...entry.matchAll(/Imported via .* from file '(.+?)'/g)];
    return users.map(([, user]) => [user, entry.split(/\r?\n/, 1)[0]]);
  });
}

/** Each gives pairs of a file and a file that it imports. */
const IMPORTS = {
  src: () => runTool("imports", ["src/lib.rs"]).map((line) => line.split("\t")),
  ts: () => [".", "ts/dashboard/page"].flatMap(typeScriptImports),
};

/** An import joins two entries of one folder: those in which the two files' paths part. */
function graphOf(imports) {
  const graph = new Map();
  for (const pair of imports) {
    const paths = pair.map((file) => file.split("/"));
    const depth = paths[0].findIndex((name, place) => name !== paths[1][place]);
    if (depth < 1) continue;
    const [from, to] = paths.map((path) => path.slice(0, depth + 1).join("/"));
    graph.set(from, (graph.get(from) ?? new Map()).set(to, pair));
  }
  return graph;
}

/** The imports of the shortest circle through `start`, if there is one. */
function circleThrough(graph, start) {
  const routes = new Map([[start, []]]);
  for (const [entry, route] of routes) {
    for (const [next, pair] of graph.get(entry) ?? []) {
      if (next === start) return [...route, pair];
      if (!routes.has(next)) routes.set(next, [...route, pair]);
    }
  }
}

const circles = new Set();
for (const folder of process.argv.slice(2)) {
  const imports = IMPORTS[folder]().filter((pair) => pair.every((file) => file.startsWith(`${folder}/`)));
  if (imports.length === 0) fail(`Found no imports in ${folder}/.`);
  const graph = graphOf(imports);
  for (const entry of graph.keys()) {
    const steps = circleThrough(graph, entry)?.map(([user, used]) => `  ${user} imports ${used}`);
    if (steps) circles.add(steps.sort().join("\n"));
  }
}
if (circles.size > 0) fail([...circles].map((steps) => `These imports form a circle:\n${steps}`).join("\n"));
