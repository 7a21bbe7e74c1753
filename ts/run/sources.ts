// What doctor finds by reading a Cooper app's source, the way Cooper itself reads it.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, relative, resolve } from "node:path";
import { SDK_NAMES } from "../adapters/cooper-sdk.js";

export interface Finding {
  check: string;
  problem: string;
  fix: string;
}

/** The first remedy for every finding that `run` solves. */
export const USE_RUN = "Start the app with npx cooper-rate-limit run, in place of cooper run.";

export interface Source {
  /** From the app's root, with forward slashes. */
  name: string;
  path: string;
  text: string;
  /** The text with its comments blanked. */
  code: string;
}

/** Cooper reads every folder under services/. Elsewhere these hold no part of the running app. */
const SKIPPED = /^(dist|build|coverage|tests?|__tests?__|\..*)$/;
const STRING_OR_COMMENT =
  /("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`(?:\\.|[^`\\])*`)|\/\/.*|\/\*[\s\S]*?\*\//g;
const SDK = `["'](?:${SDK_NAMES.join("|")})`;

const blanked = (text: string): string => text.replace(/[^\n]/g, " ");

/** With forward slashes on Windows too, as imports have. */
export const pathFrom = (folder: string, path: string): string =>
  relative(folder, path).replaceAll("\\", "/");

export function readSources(root: string, folder = root): Source[] {
  return readdirSync(folder, { withFileTypes: true }).flatMap((entry) => {
    const path = join(folder, entry.name);
    const skipped =
      entry.name === "node_modules" ||
      (SKIPPED.test(entry.name) && !/^services\b/.test(relative(root, folder)));
    if (entry.isDirectory()) return skipped ? [] : readSources(root, path);
    if (!entry.isFile() || !/(?<!\.(d|test|spec))\.[cm]?[jt]sx?$/.test(entry.name)) return [];
    const text = readFileSync(path, "utf8");
    const code = text.replace(STRING_OR_COMMENT, (match, string) => string ?? blanked(match));
    return { name: pathFrom(root, path), path, text, code };
  });
}

const at = (source: Source, index: number): string =>
  `${source.name}:${source.code.slice(0, index).split("\n").length}`;
const stem = (path: string): string => path.replace(/\.[cm]?[jt]sx?$/, "");

function importsOf(source: Source, all: Source[]): Source[] {
  const untyped = source.code.replace(/\b(?:import|export)\s+type\b[^;]*?from\s*["'][^"']*["']/g, "");
  // TypeScript also drops an import whose names are never used as values. Those with capitals are taken for types.
  const code = untyped.replace(
    /\bimport\s*\{(?:\s*(?:type\s+\w+|[A-Z][a-z]\w*)\s*,?)+\s*\}\s*from\s*["'][^"']*["']/g,
    "",
  );
  return [...code.matchAll(/\b(?:import|from|require)\s*\(?\s*["'](\.[^"']*)["']/g)].flatMap(
    ([, specifier = ""]) => {
      const target = stem(resolve(dirname(source.path), specifier));
      return all.filter(({ path }) => stem(path) === target || stem(path) === join(target, "index"));
    },
  );
}

const USE = /\bcooper\s*\.\s*use\s*\(/;

/** Whether Cooper loads it at start. */
const preloaded = ({ name, text }: Source): boolean =>
  /^services\/.*\.[jt]s$/.test(name) && /middleware\(|authHandler/.test(text);

function withImports(first: Source[], all: Source[]): Set<Source> {
  const loaded = new Set(first);
  for (const source of loaded) for (const imported of importsOf(source, all)) loaded.add(imported);
  return loaded;
}

/** What `run` loads: the files that call `cooper.use`, after those through which Cooper would, since they set the order. */
export function filesForGlobals(sources: Source[]): Source[] {
  const callers = sources.filter(({ code }) => USE.test(code));
  const leadsToCaller = (source: Source): boolean =>
    [...withImports([source], sources)].some((loaded) => callers.includes(loaded));
  return [...new Set([...sources.filter(preloaded).filter(leadsToCaller), ...callers])];
}

/** The files that call `cooper.use`, and that Cooper does not load at start. */
export function unloadedFiles(sources: Source[]): Source[] {
  const loaded = withImports(sources.filter(preloaded), sources);
  return sources.filter((source) => USE.test(source.code) && !loaded.has(source));
}

/** The line that imports it from a file in services/. */
export function preloadImport(source: Source): string {
  const specifier = pathFrom("services", source.name);
  return `import ${JSON.stringify(specifier.replace(/^(?!\.\.\/)/, "./"))};`;
}

export function unloadedGlobals(sources: Source[]): Finding[] {
  return unloadedFiles(sources).map((source) => ({
    check: "unloaded-global",
    problem: `${at(source, source.code.search(USE))} calls cooper.use, but Cooper does not load that file at start, so it limits nothing.`,
    fix: `${USE_RUN} Or run doctor --fix, or add services/preload.ts with the comment "// middleware(" and the line: ${preloadImport(source)}`,
  }));
}

export function builtInImports(sources: Source[]): Finding[] {
  const bySubpath = `${SDK}/rateLimit["']`;
  const fromRoot = `\\{[^{}]*\\brateLimit\\b[^{}]*\\}\\s*(?:from|=\\s*(?:require|await\\s+import)\\s*\\()\\s*${SDK}["']`;
  return sources.flatMap((source) => {
    const index = source.code.search(new RegExp(`${bySubpath}|${fromRoot}`));
    if (index < 0) return [];
    return {
      check: "built-in-limiter",
      problem: `${at(source, index)} imports Cooper's built-in limiter, whose limiters share their counters.`,
      fix: `${USE_RUN} Or import rateLimit from "cooper-rate-limit".`,
    };
  });
}

export function wrongEntries(sources: Source[]): Finding[] {
  return sources.flatMap((source) => {
    const index = source.code.search(/["']cooper-rate-limit\/(node|fastify|hono|koa|fetch|nest)["']/);
    if (index < 0 || !source.name.startsWith("services/")) return [];
    return {
      check: "wrong-entry",
      problem: `${at(source, index)} imports another framework's limiter, which Cooper cannot call.`,
      fix: 'Import rateLimit from "cooper-rate-limit".',
    };
  });
}

/** The options of the object that starts at `open`, without anything nested in them. */
function topLevel(code: string, open: number): { text: string; end: number } {
  const bare = code.slice(open).replace(STRING_OR_COMMENT, blanked);
  let [depth, text] = [0, ""];
  for (const c of bare.split("")) {
    if ("}])".includes(c) && --depth === 0) break;
    text += depth === 1 ? c : " ";
    if ("{[(".includes(c)) depth++;
  }
  return { text, end: open + text.length };
}

/** Cooper reads a route's options only as far as the first "}". */
export function hiddenOptions(sources: Source[]): Finding[] {
  return sources.flatMap((source) =>
    [...source.code.matchAll(/export\s+const\s+(\w+)\s*=\s*api\s*\(\s*\{/g)].flatMap((match) => {
      const open = match.index + match[0].length - 1;
      const { text, end } = topLevel(source.code, open);
      const cut = source.code.indexOf("}", open);
      const hidden = text.slice(cut - open).match(/\b(method|path|auth|stream)(?=\s*:)/g);
      if (cut >= end || !hidden) return [];
      return {
        check: "hidden-options",
        problem: `${at(source, cut)}: an inline object hides ${hidden.join(" and ")} of the route ${match[1]} from Cooper.`,
        fix: "Move middleware to the end of the route's options, or keep the limiter in a const.",
      };
    }),
  );
}

/** The names of the scripts in package.json whose command matches. */
export function scriptsWith(root: string, command: RegExp): string[] {
  try {
    const { scripts } = JSON.parse(readFileSync(join(root, "package.json"), "utf8").trim());
    return Object.keys(scripts).filter((name) => command.test(scripts[name]));
  } catch {
    // There is no package.json, or it has no scripts that npm could run.
    return [];
  }
}

/** The bridges that Cooper's server could start for this app, best first. */
export function bridgesOf(root: string): string[] {
  const here = SDK_NAMES.flatMap((sdk) =>
    ["dist/bridge.js", "src/bridge.ts"].map((file) => join(root, "node_modules", sdk, file)),
  );
  return [
    ...here.filter((file) => existsSync(file)),
    ...(dirname(root) === root ? [] : bridgesOf(dirname(root))),
  ];
}
