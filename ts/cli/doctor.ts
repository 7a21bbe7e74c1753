// Finds what silently turns limiting off in a Cooper app, and says the fix.
import { existsSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { shown } from "../errors.js";
import { argument } from "../options/read.js";
import { DEFAULT_TIMEOUT_MS, readTimeout, urlFromEnvironment } from "../options/store.js";
import { writePreload } from "./preload.js";
import { Exit, type Report, UsageError } from "./report.js";
import {
  bridgesOf,
  builtInImports,
  type Finding,
  hiddenOptions,
  pathFrom,
  readSources,
  type Source,
  unloadedGlobals,
  wrongEntries,
} from "./sources.js";
import { checkStore, type StoreCheck } from "./store-check.js";
import type { Flags } from "./target.js";

/** `notes` takes what could not be checked. */
function retryAfter(root: string, notes: string[]): Finding[] {
  const [bridge] = bridgesOf(root);
  if (bridge === undefined) {
    notes.push("Cooper's SDK is not installed here, so Retry-After was not checked.");
    return [];
  }
  const manifest = join(root, "package.json");
  if (existsSync(manifest) && /cooper-rate-limit\s+front\b/.test(readFileSync(manifest, "utf8"))) {
    notes.push(
      "package.json runs the front, which adds Retry-After. Keep Cooper's own port closed to clients.",
    );
    return [];
  }
  if (readFileSync(bridge, "utf8").includes("retryAfter")) {
    notes.push(
      "The bridge passes retryAfter on. Cooper's server binary must too, and that cannot be seen from here.",
    );
    return [];
  }
  const fix =
    "Run cooper-rate-limit front before Cooper, and name that command in a script of package.json, where doctor can see it.";
  return [
    {
      check: "retry-after",
      problem: `${pathFrom(root, bridge)} drops retryAfter, so a 429 has no Retry-After header.`,
      fix,
    },
  ];
}

function missingUrl(sources: Source[]): StoreCheck {
  const inCode = sources.find((source) =>
    /\bredisStore\s*\(\s*([^\s){]|\{[^)]*(\b(url|cluster|sentinel)\b|\.\.\.))/.test(source.code),
  );
  if (inCode)
    return {
      findings: [],
      notes: [`${inCode.name} makes its own redisStore. Pass its address as --url to have Redis checked.`],
    };
  const problem = "Neither COOPER_VALKEY_URL nor COOPER_CACHE_URL is set, so each process counts alone.";
  const fix = "Set COOPER_VALKEY_URL where the app runs. cooper deploy does not.";
  return { findings: [{ check: "no-redis-url", problem, fix }], notes: [] };
}

export function doctor(folder: string, flags: Flags & { fix?: boolean; timeout?: string }): Report {
  const root = resolve(folder);
  const isCooperApp = existsSync(join(root, "services"));
  const hasUrl = flags.url !== undefined || urlFromEnvironment() !== undefined;
  if (!existsSync(root)) throw new UsageError(`There is no folder ${shown(folder)}.`);
  if (!isCooperApp && !hasUrl)
    throw new UsageError("Run doctor in a Cooper app, or give it a --url: there is no services folder here.");
  const timeout = argument("--timeout", flags.timeout).or(DEFAULT_TIMEOUT_MS, readTimeout);
  const fixed = isCooperApp && flags.fix ? writePreload(root, readSources(root)) : [];
  const sources = isCooperApp ? readSources(root) : [];
  const { findings: ofStore, notes, ...figures } = hasUrl ? checkStore(flags, timeout) : missingUrl(sources);
  if (!isCooperApp) notes.push("There is no services folder here, so only the store was checked.");
  if (flags.fix && fixed.length === 0) notes.push("There was no file to write.");
  const findings = [
    ...unloadedGlobals(sources),
    ...builtInImports(sources),
    ...wrongEntries(sources),
    ...hiddenOptions(sources),
    ...ofStore,
    ...(isCooperApp ? retryAfter(root, notes) : []),
  ];
  const lines = [
    ...fixed.map((done) => `Fixed: ${done}`),
    ...findings.flatMap(({ problem, fix }) => [`Problem: ${problem}`, `    Fix: ${fix}`, ""]),
    ...notes.map((note) => `Note: ${note}`),
    findings.length === 1 ? "1 problem found." : `${findings.length || "No"} problems found.`,
  ];
  return {
    exit: findings.length > 0 ? Exit.finding : Exit.done,
    json: { findings, notes, fixed, ...figures },
    lines,
  };
}
