// Scans for the counters under one prefix.
import { CounterReader, type Entry, type Owner, tierOf } from "../counters/reader.js";
import { describeFault, faultIn } from "../diagnostics.js";
import { printable, shown } from "../errors.js";
import { displayName } from "../name.js";
import { native, type Scanner } from "../native.js";
import { readRedisOptions } from "../options/store.js";
import { type Handle, handleOf, openRedisStore } from "../store.js";
import type { RedisStoreOptions } from "../types.js";
import { UsageError } from "./report.js";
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

/** Whether a name is the one that was asked for, if any was. `seen` takes it. */
function passes(name: string | null | undefined, wanted: string | undefined, seen: Set<string>): boolean {
  if (name) seen.add(name);
  return wanted === undefined || name === wanted;
}

function listKnown(kind: string, wanted: string | undefined, seen: Set<string>): void {
  if (wanted === undefined || seen.size === 0 || seen.has(wanted)) return;
  const others = [...seen].sort().slice(0, 20).join(", ");
  console.error("%s", printable(`No ${kind} named ${shown(wanted)} has counters. These do: ${others}`));
}

export class Counters {
  readonly #scanner: Scanner;
  readonly #reader: CounterReader;
  readonly #limiter: string | undefined;
  readonly tier: string | undefined;

  constructor(options: RedisStoreOptions, only: { limiter?: string; tier?: string }) {
    if (options.sharded)
      throw new UsageError(
        "This needs SCAN, which a sharding proxy does not have. Run it on each server behind the proxy.",
      );
    this.#scanner = connect(options);
    this.#reader = new CounterReader(handleOf(openRedisStore(options)) as Handle);
    this.#limiter = only.limiter?.trim();
    this.tier = only.tier?.trim();
  }

  /** An owner with several keys comes once for each. */
  *pages(): Generator<Owner[]> {
    const [limiters, tiers] = [new Set<string>(), new Set<string>()];
    for (;;) {
      const page: Owner[] | null = JSON.parse(scanning(() => this.#scanner.nextPage()));
      if (page === null) break;
      const ofLimiter = page.filter((owner) => passes(displayName(owner.name), this.#limiter, limiters));
      yield ofLimiter.filter((owner) => passes(tierOf(owner)?.name, this.tier, tiers));
    }
    listKnown("limiter", this.#limiter, limiters);
    listKnown("tier", this.tier, tiers);
  }

  entry(owner: Owner): Promise<Entry> {
    return this.#reader.entry(owner);
  }

  async reset(owner: Owner): Promise<void> {
    const { period } = owner;
    return period
      ? scanning(() => this.#scanner.delete(period.server, period.key))
      : this.#reader.reset(owner);
  }
}
