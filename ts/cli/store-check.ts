// What doctor finds by connecting to Redis.

import type { Owner } from "../counters/reader.js";
import { reasonOf } from "../errors.js";
import type { Scanner } from "../native.js";
import { connect, scanning, Unreachable } from "./counters.js";
import type { Finding } from "./sources.js";
import { type Flags, storeOptions } from "./target.js";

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
    for (;;) {
      const page: Owner[] | null = JSON.parse(scanner.nextPage());
      if (page === null || page.some((owner) => owner.period)) return page !== null;
    }
  } catch {
    return undefined;
  }
}

function persistence(scanner: Scanner, servers: Server[], notes: string[]): Finding[] {
  const doubtful = servers.filter(([, info, save]) => field(info, "aof_enabled") !== "1" && !save);
  const hasQuotas = doubtful.length > 0 && holdsQuotas(scanner);
  if (hasQuotas === undefined)
    notes.push("Redis would not answer SCAN, so it is not known whether it holds quotas.");
  if (!hasQuotas) return [];
  const unsaved = doubtful.filter(([, info, save]) => info !== null && save !== null);
  if (unsaved.length < doubtful.length)
    notes.push("Redis holds quotas, and would not say whether it saves them to disk. Check that it does.");
  return unsaved.map(([server]) => ({
    check: "quotas-not-saved",
    problem: `Redis at ${server} holds quotas and saves nothing to disk, so a restart starts every customer from zero.`,
    fix: "Set appendonly yes.",
  }));
}

function evictions([server, info]: Server): Finding[] {
  const policy = field(info, "maxmemory_policy") ?? "noeviction";
  if (policy === "noeviction" || field(info, "maxmemory") === "0") return [];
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

export function checkStore(flags: Flags, timeoutMs: number): StoreCheck {
  try {
    const scanner = connect(storeOptions(flags));
    const [roundTrip = 0, connecting = 0] = scanning(() => scanner.probe());
    const tenths = (ms: number): number => Math.ceil(ms * 10) / 10;
    const result = distance(tenths(roundTrip), tenths(connecting + roundTrip), timeoutMs);
    const servers: Server[] = flags.sharded ? [["", null, null]] : JSON.parse(scanner.info());
    if (servers.some(([, info]) => info === null))
      result.notes.push("Redis would not answer INFO, so eviction was not checked.");
    result.findings.push(...servers.flatMap(evictions));
    if (!flags.sharded) result.findings.push(...persistence(scanner, servers, result.notes));
    return result;
  } catch (error) {
    const fix =
      error instanceof Unreachable
        ? "Correct the address or the credentials, or start Redis."
        : "Correct the URL.";
    return { findings: [{ check: "redis-unreachable", problem: reasonOf(error), fix }], notes: [] };
  }
}
