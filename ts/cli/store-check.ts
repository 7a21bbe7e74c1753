// What doctor finds by connecting to Redis.

import type { Scanner } from "../binary/native.js";
import { reasonOf } from "../common/errors.js";
import type { Finding } from "../run/sources.js";
import type { RedisStoreOptions } from "../types.js";
import { connect, pagesOf, scanning, Unreachable } from "./counters.js";
import { backendAt, type Flags, storeOptions } from "./target.js";

/** A check that has to connect first should need no more than this share of the timeout, since round trips vary. */
const SAFE_SHARE = 2 / 3;

export interface StoreCheck {
  findings: Finding[];
  notes: string[];
  /** To the furthest primary: a check on an open connection, and one that has to connect first. */
  roundTripMs?: number;
  firstCheckMs?: number;
}

/** Its address, its INFO and its `save` setting. Redis may deny either. */
type Server = [address: string, info: string | null, save: string | null];

const field = (info: string | null, name: string): string | undefined =>
  new RegExp(`^${name}:(\\S+)`, "m").exec(info ?? "")?.[1];

/** `undefined` if Redis may not be scanned. */
function holdsQuotas(scanner: Scanner): boolean | undefined {
  try {
    for (const page of pagesOf(scanner, {})) if (page.hasPeriods) return true;
    return false;
  } catch {
    return undefined;
  }
}

/** What a Redis that saves nothing would lose at a restart. */
const AT_RISK = {
  quotas: "a restart starts every customer from zero",
  rules:
    "its bans, overrides and exemptions are lost if it restarts while no app is running to put them back",
};

async function persistence(
  scanner: Scanner,
  options: RedisStoreOptions,
  servers: Server[],
  notes: string[],
): Promise<Finding[]> {
  const doubtful = servers.filter(([, info, save]) => field(info, "aof_enabled") !== "1" && !save);
  if (doubtful.length === 0) return [];
  const unsaved = doubtful.filter(([, info, save]) => field(info, "aof_enabled") === "0" && save !== null);
  const rules = await backendAt(options)
    .rules.list()
    .catch(() => undefined);
  const holds = {
    quotas: options.sharded ? undefined : holdsQuotas(scanner),
    rules: rules && rules.length > 0,
  };
  return (["quotas", "rules"] as const).flatMap((what) => {
    if (holds[what] === undefined)
      notes.push(
        `Redis would not ${what === "quotas" ? "answer SCAN" : "list the rules"}, so it is not known whether it holds ${what}.`,
      );
    if (!holds[what]) return [];
    if (unsaved.length < doubtful.length)
      notes.push(`Redis holds ${what}, and would not say whether it saves them to disk. Check that it does.`);
    return unsaved.map(([server]) => ({
      check: `${what}-not-saved`,
      problem: `Redis at ${server} holds ${what} and saves nothing to disk, so ${AT_RISK[what]}.`,
      fix: "Set appendonly yes.",
    }));
  });
}

function evictions([server, info]: Server, notes: string[]): Finding[] {
  const policy = field(info, "maxmemory_policy");
  if (info !== null && policy === undefined)
    notes.push(
      `Redis at ${server} gives no eviction policy in INFO, so eviction was not checked. Check that it never evicts keys: an evicted counter is a fresh budget.`,
    );
  if (policy === undefined || policy === "noeviction" || field(info, "maxmemory") === "0") return [];
  return [
    {
      check: "redis-evicts",
      problem: `Redis at ${server} evicts keys when it is full (${policy}), and an evicted counter is a fresh budget.`,
      fix: "Set maxmemory-policy to noeviction, or give the limiter a Redis of its own.",
    },
  ];
}

function distance(roundTripMs: number, firstCheckMs: number, timeoutMs: number): StoreCheck {
  const figures = `The round trip is ${roundTripMs} ms, and a check that has to connect first takes ${firstCheckMs} ms`;
  if (firstCheckMs <= timeoutMs * SAFE_SHARE)
    return {
      findings: [],
      notes: [`${figures}. A timeout of ${timeoutMs} ms suits that.`],
      roundTripMs,
      firstCheckMs,
    };
  const finding = {
    check: "short-timeout",
    problem: `${figures}. A timeout of ${timeoutMs} ms leaves too little to spare.`,
    fix: `Set timeout: "${Math.ceil(firstCheckMs / 50) * 100}ms" in redisStore, and pass it here as --timeout.`,
  };
  return { findings: [finding], notes: [], roundTripMs, firstCheckMs };
}

export async function checkStore(flags: Flags, timeoutMs: number): Promise<StoreCheck> {
  try {
    const options = storeOptions(flags);
    const scanner = connect(options);
    const [roundTrip = 0, connecting = 0] = scanning(() => scanner.probe());
    const tenths = (ms: number): number => Math.ceil(ms * 10) / 10;
    const result = distance(tenths(roundTrip), tenths(connecting + roundTrip), timeoutMs);
    const servers: Server[] = flags.sharded ? [["", null, null]] : JSON.parse(scanner.info());
    if (servers.some(([, info]) => info === null))
      result.notes.push("Redis would not answer INFO, so eviction was not checked.");
    result.findings.push(...servers.flatMap((server) => evictions(server, result.notes)));
    result.findings.push(...(await persistence(scanner, options, servers, result.notes)));
    return result;
  } catch (error) {
    const fix =
      error instanceof Unreachable
        ? "Correct the address or the credentials, or start Redis."
        : "Correct the URL.";
    return { findings: [{ check: "redis-unreachable", problem: reasonOf(error), fix }], notes: [] };
  }
}
