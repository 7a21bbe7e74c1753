// What doctor finds by connecting to Redis.
import { reasonOf } from "../errors.js";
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
    const servers: [string, string | null][] = flags.sharded ? [["", null]] : JSON.parse(scanner.info());
    if (servers.some(([, info]) => info === null))
      result.notes.push("Redis would not answer INFO, so eviction was not checked.");
    result.findings.push(...servers.flatMap(([server, info]) => evictions(server, info ?? "")));
    return result;
  } catch (error) {
    const fix =
      error instanceof Unreachable
        ? "Correct the address or the credentials, or start Redis."
        : "Correct the URL.";
    return { findings: [{ check: "redis-unreachable", problem: reasonOf(error), fix }], notes: [] };
  }
}
