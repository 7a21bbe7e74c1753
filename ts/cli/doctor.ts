// Finds what silently turns limiting off in a Cooper app, and says the fix.
import { existsSync, readFileSync } from "node:fs";
import { join, relative, resolve } from "node:path";
import { reasonOf } from "../errors.js";
import { urlFromEnvironment } from "../options/store.js";
import { connect, scanning, Unreachable } from "./counters.js";
import { Exit, type Report, UsageError } from "./report.js";
import {
  bridgesOf,
  builtInImports,
  type Finding,
  hiddenOptions,
  readSources,
  type Source,
  unloadedGlobals,
  wrongEntries,
} from "./sources.js";
import { type Flags, storeOptions } from "./target.js";

/** `notes` takes what could not be checked. */
function retryAfter(root: string, notes: string[]): Finding[] {
  const [bridge] = bridgesOf(root);
  if (bridge === undefined) {
    notes.push("Cooper's SDK is not installed here, so Retry-After was not checked.");
    return [];
  }
  if (readFileSync(bridge, "utf8").includes("retryAfter")) {
    notes.push(
      "The bridge passes retryAfter on. Cooper's server binary must too, and that cannot be seen from here.",
    );
    return [];
  }
  const fix =
    "Pass retryAfter through Cooper's sdk/src/bridge.ts and crates/cooper-runtime/src/js.rs, as docs/cooper.md shows.";
  return [
    {
      check: "retry-after",
      problem: `${relative(root, bridge)} drops retryAfter, so a 429 has no Retry-After header.`,
      fix,
    },
  ];
}

function evictions(server: string, info: string): Finding[] {
  const field = (name: string): string | undefined => new RegExp(`^${name}:(\\S+)`, "m").exec(info)?.[1];
  const policy = field("maxmemory_policy") ?? "noeviction";
  if (policy === "noeviction" || field("maxmemory") === "0") return [];
  return [
    {
      check: "redis-evicts",
      problem: `Redis at ${server} evicts keys when it is full (${policy}), and an evicted counter is a fresh budget.`,
      fix: "Set maxmemory-policy to noeviction, or give the limiter a Redis of its own.",
    },
  ];
}

function redis(flags: Flags, sources: Source[], notes: string[]): Finding[] {
  if (flags.url === undefined && urlFromEnvironment() === undefined) {
    const inCode = sources.find((source) =>
      /\bredisStore\s*\(\s*([^\s){]|\{[^)]*(\b(url|cluster|sentinel)\b|\.\.\.))/.test(source.code),
    );
    if (inCode) {
      notes.push(`${inCode.name} makes its own redisStore. Pass its address as --url to have Redis checked.`);
      return [];
    }
    const problem = "Neither COOPER_VALKEY_URL nor COOPER_CACHE_URL is set, so each process counts alone.";
    return [
      {
        check: "no-redis-url",
        problem,
        fix: "Set COOPER_VALKEY_URL where the app runs. cooper deploy does not.",
      },
    ];
  }
  try {
    const scanner = connect(storeOptions(flags));
    scanning(() => scanner.probe());
    const servers: [string, string | null][] = JSON.parse(scanner.info());
    if (servers.some(([, info]) => info === null))
      notes.push("Redis would not answer INFO, so eviction was not checked.");
    return servers.flatMap(([server, info]) => evictions(server, info ?? ""));
  } catch (error) {
    const fix =
      error instanceof Unreachable
        ? "Correct the address or the credentials, or start Redis."
        : "Correct the URL.";
    return [{ check: "redis-unreachable", problem: reasonOf(error), fix }];
  }
}

export function doctor(folder: string, flags: Flags): Report {
  const root = resolve(folder);
  if (!existsSync(join(root, "services")))
    throw new UsageError("Run doctor in a Cooper app: there is no services folder here.");
  const sources = readSources(root);
  const notes: string[] = [];
  const findings = [
    ...unloadedGlobals(sources),
    ...builtInImports(sources),
    ...wrongEntries(sources),
    ...hiddenOptions(sources),
    ...redis(flags, sources, notes),
    ...retryAfter(root, notes),
  ];
  const lines = [
    ...findings.flatMap(({ problem, fix }) => [`Problem: ${problem}`, `    Fix: ${fix}`, ""]),
    ...notes.map((note) => `Note: ${note}`),
    findings.length === 1 ? "1 problem found." : `${findings.length || "No"} problems found.`,
  ];
  return { exit: findings.length > 0 ? Exit.finding : Exit.done, json: { findings, notes }, lines };
}
