// Scans for the counters under one prefix.
import type { Filter } from "../admin/counters.js";
import { native, type Scanner } from "../binary/native.js";
import { UsageError } from "../common/command.js";
import { printable, shown } from "../common/errors.js";
import { readRedisOptions } from "../options/store.js";
import { describeFault, faultIn } from "../queue/diagnostics.js";
import type { RedisStoreOptions } from "../types.js";
import { withFlagNames } from "./target.js";

export class Unreachable extends Error {}

/** Runs a call to the scanner, which throws its fault as JSON. */
export function scanning<T>(call: () => T): T {
  try {
    return call();
  } catch (error) {
    const fault = faultIn(error);
    throw new Unreachable(`${withFlagNames(describeFault(fault))}.`, { cause: fault });
  }
}

export function connect(options: RedisStoreOptions): Scanner {
  const { json } = readRedisOptions(options);
  return scanning(() => new native.Scanner(json));
}

function listKnown(kind: string, wanted: string | undefined, seen: Set<string>): void {
  if (wanted === undefined || seen.size === 0 || seen.has(wanted)) return;
  const others = [...seen].sort().slice(0, 20).join(", ");
  console.error("%s", printable(`No ${kind} named ${shown(wanted)} has counters. These do: ${others}`));
}

/** `client` is as a person typed it. */
type Search = Filter & { client?: string };

interface Page {
  keys: string[];
  hasPeriods: boolean;
  limiters: string[];
  tiers: string[];
}

export function* pagesOf(scanner: Scanner, search: Search): Generator<Page> {
  for (;;) {
    const page: Page | null = JSON.parse(scanning(() => scanner.nextPage(JSON.stringify(search))));
    if (page === null) return;
    yield page;
  }
}

/** The keys that a search finds, a page at a time. At the end it warns of a limiter or a tier that has no counters. */
export function* findKeys(options: RedisStoreOptions, search: Search): Generator<string[]> {
  if (options.sharded)
    throw new UsageError(
      "This needs SCAN, which a sharding proxy does not have. Run it on each server behind the proxy.",
    );
  const [limiters, tiers] = [new Set<string>(), new Set<string>()];
  for (const page of pagesOf(connect(options), search)) {
    for (const name of page.limiters) limiters.add(name);
    for (const name of page.tiers) tiers.add(name);
    yield page.keys;
  }
  listKnown("limiter", search.limiter, limiters);
  listKnown("tier", search.tier, tiers);
}
