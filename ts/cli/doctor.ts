// Finds what silently turns limiting off in a Cooper app, and says the fix.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { type CommandResult, Exit, UsageError } from "../common/command.js";
import { shown } from "../common/errors.js";
import { argument } from "../options/read.js";
import { DEFAULT_TIMEOUT_MS, readTimeout } from "../options/store.js";
import { appRoot, type RunRecord, readRecord } from "../run/record.js";
import {
  bridgesOf,
  builtInImports,
  type Finding,
  hiddenOptions,
  pathFrom,
  readSources,
  type Source,
  scriptsWith,
  USE_RUN,
  unloadedGlobals,
  wrongEntries,
} from "../run/sources.js";
import { writePreload } from "./preload.js";
import { checkStore, type StoreCheck } from "./store-check.js";
import { describe, type Flags, namesRedis, passwordAdvice, recordedTargets } from "./target.js";

const RUN_COMMAND = /\bcooper-rate-limit(@\S+)?\s+run\b/;

/** `notes` takes what could not be checked. */
function retryAfter(root: string, notes: string[]): Finding[] {
  const [bridge] = bridgesOf(root);
  if (bridge === undefined) {
    notes.push("Cooper's SDK is not installed here, so Retry-After was not checked.");
    return [];
  }
  if (scriptsWith(root, /cooper-rate-limit\s+front\b/).length > 0) {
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
  const fix = `${USE_RUN} Or start cooper-rate-limit front before Cooper, from a script in package.json.`;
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
  const problem =
    "Neither COOPER_VALKEY_URL nor COOPER_CACHE_URL is set here, so Redis was not found. With neither, each process counts alone.";
  const fix = `${USE_RUN} Or set COOPER_VALKEY_URL, here and where the app runs. cooper deploy does not.`;
  return { findings: [{ check: "no-redis-url", problem, fix }], notes: [] };
}

/** Checks each Redis that an app under `run` counts in. */
async function storesUnderRun(
  record: RunRecord | undefined,
  flags: Flags,
  timeout: number,
): Promise<StoreCheck> {
  if (!record?.ready)
    return {
      findings: [],
      notes: [`The app is ${record ? "still starting" : "not running"}, so its Redis was not checked.`],
    };
  const targets = recordedTargets(record, flags);
  if (targets.length === 0) {
    const problem = "The app has no Redis, so it counts in its own memory.";
    const fix = "See why Cooper's Valkey did not start, or set COOPER_VALKEY_URL for run.";
    return { findings: [{ check: "no-redis-url", problem, fix }], notes: [] };
  }
  const checks = await Promise.all(
    targets.map(async (target): Promise<StoreCheck> => {
      if (target.lacksPassword)
        return { findings: [], notes: [`${passwordAdvice(target)} It was not checked.`] };
      const check = await checkStore(target, timeout);
      return { ...check, notes: [`The app counts in ${describe(target)}.`, ...check.notes] };
    }),
  );
  return {
    ...checks[0],
    findings: checks.flatMap((check) => check.findings),
    notes: checks.flatMap((check) => check.notes),
  };
}

/** How the app is known to start through `run`. It is empty for an app that does not. */
function runNotes(root: string, record: RunRecord | undefined): string[] {
  const scripts = scriptsWith(root, RUN_COMMAND);
  if (record === undefined && scripts.length === 0) return [];
  const plain = scriptsWith(root, /\bcooper\s+run\b/).filter((name) => !scripts.includes(name));
  return [
    record
      ? `The app is running under cooper-rate-limit run, at ${record.url}.`
      : `The script ${shown(scripts[0])} starts the app with cooper-rate-limit run.`,
    ...plain.map(
      (name) => `The script ${shown(name)} starts Cooper without it. Write cooper-rate-limit run there.`,
    ),
  ];
}

export async function doctor(
  folder: string,
  flags: Flags & { fix?: boolean; timeout?: string },
): Promise<CommandResult> {
  if (!existsSync(folder)) throw new UsageError(`There is no folder ${shown(folder)}.`);
  const root = appRoot(folder);
  const isCooperApp = existsSync(join(root, "services"));
  const hasUrl = namesRedis(flags);
  if (!isCooperApp && !hasUrl)
    throw new UsageError("Run doctor in a Cooper app, or give it a --url: there is no services folder here.");
  const timeout = argument("--timeout", flags.timeout).or(DEFAULT_TIMEOUT_MS, readTimeout);
  const found = readRecord(root);
  const record = found?.running ? found : undefined;
  const notes = runNotes(root, record);
  const underRun = notes.length > 0;
  const byHand = isCooperApp && !underRun;
  const fixed = byHand && flags.fix ? writePreload(root, readSources(root)) : [];
  const sources = isCooperApp ? readSources(root) : [];
  const withoutUrl = async (): Promise<StoreCheck> =>
    underRun ? storesUnderRun(record, flags, timeout) : missingUrl(sources);
  const {
    findings: ofStore,
    notes: storeNotes,
    ...figures
  } = await (hasUrl ? checkStore(flags, timeout) : withoutUrl());
  notes.push(...storeNotes);
  if (!isCooperApp) notes.push("There is no services folder here, so only the store was checked.");
  if (flags.fix && fixed.length === 0) notes.push("There was no file to write.");
  const findings = [
    ...(byHand ? [...unloadedGlobals(sources), ...builtInImports(sources)] : []),
    ...wrongEntries(sources),
    ...hiddenOptions(sources),
    ...ofStore,
    ...(byHand ? retryAfter(root, notes) : []),
  ];
  if (byHand && findings.length > 0)
    notes.push(
      "doctor sees that an app uses run while it is running, or when a script in package.json has it.",
    );
  const lines = [
    ...fixed.map((done) => `Fixed: ${done}`),
    ...findings.flatMap(({ problem, fix }) => [`Problem: ${problem}`, `    Fix: ${fix}`, ""]),
    ...notes.map((note) => `Note: ${note}`),
    findings.length === 1 ? "1 problem found." : `${findings.length || "No"} problems found.`,
  ];
  return {
    exit: findings.length > 0 ? Exit.finding : Exit.done,
    json: { findings, notes, fixed, underRun, ...figures },
    lines,
  };
}
