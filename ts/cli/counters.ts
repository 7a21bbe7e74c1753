// The counters under one prefix. Rust scans for their keys, and they are then read and reset as an app does.
import { Counter } from "../counter.js";
import { describeFault, faultIn } from "../diagnostics.js";
import { printable, shown } from "../errors.js";
import { displayName, type Name } from "../name.js";
import { native, type Scanner } from "../native.js";
import { describePolicy, largestMax } from "../options/limit.js";
import { DEFAULT_PERIOD } from "../options/period.js";
import { readRedisOptions } from "../options/store.js";
import type { Policy, TierPolicy } from "../policy.js";
import { Quotas } from "../quotas.js";
import { Form, type Parts } from "../request.js";
import { type Handle, handleOf, openRedisStore } from "../store.js";
import type { RedisStoreOptions } from "../types.js";
import { UsageError } from "./report.js";
import { withFlagNames } from "./target.js";

export class Unreachable extends Error {}

/** One client of one limiter. */
export interface Owner {
  client: string;
  name: Name;
  policy: Policy;
  /** For a tier with `per`: its place, and the part as it stands in the key. */
  part: [number, string] | null;
  /** For a period, which the scanner has read already. */
  period: { server: number; key: string; used: number; resetMs: number } | null;
}

export interface Usage {
  limiter: string;
  policy: string;
  client: string;
  /** 0 unless it is locked out. */
  lockedMs: number;
  tiers: TierCount[];
}

interface TierCount extends Pick<TierPolicy, "algorithm" | "name" | "period"> {
  windowMs: number;
  used: number;
  resetMs: number;
}

/** A usage with what only its table needs: for each tier its heading, or nothing if it has an entry of its own. */
export interface Entry extends Usage {
  headings: (string | undefined)[];
}

/** Whether an owner's key is that of a named tier, which is reached with no other. */
export const tierOf = ({ policy: { tiers, lockout } }: Owner): TierPolicy | undefined =>
  tiers.length === 1 && lockout === null && tiers[0]?.name ? tiers[0] : undefined;

export const shownClient = ({ client, policy, part }: Owner): string =>
  part ? `${client} ${policy.tiers[part[0]]?.per}:${part[1]}` : client;

const partsOf = ({ policy, part }: Owner): Parts =>
  part ? policy.tiers.map((_, place) => (place === part[0] ? part[1] : undefined)) : undefined;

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
  readonly #store: Handle;
  readonly #limiter: string | undefined;
  readonly tier: string | undefined;
  readonly #byScope = new Map<string, Counter>();

  constructor(options: RedisStoreOptions, only: { limiter?: string; tier?: string }) {
    if (options.sharded)
      throw new UsageError(
        "This needs SCAN, which a sharding proxy does not have. Run it on each server behind the proxy.",
      );
    this.#scanner = connect(options);
    this.#store = handleOf(openRedisStore(options)) as Handle;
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

  /** Redis does not hold `max`, so this asks with the largest. */
  async entry(owner: Owner): Promise<Entry> {
    const counter = this.#counter(owner);
    const { policy, label, tierLabels, quotas } = counter.limit;
    const ask = { form: Form.stored, key: owner.client, cost: 1, max: policy.tiers.map(largestMax) };
    const measures = owner.period
      ? [{ used: owner.period.used, ends: owner.period.resetMs, now: 0, lock: 0 }]
      : await counter.measure({ ...ask, parts: partsOf(owner), quota: quotas?.blank });
    if (measures === false) throw new Unreachable("A counter could not be read.");
    // A part and a named tier each have an entry of their own.
    const isOwn = ({ per, name }: TierPolicy, place: number): boolean =>
      owner.part ? owner.part[0] === place : !per && (!name || tierOf(owner) !== undefined);
    const tiers = policy.tiers.map((tier, place) => {
      const { window, algorithm, name, period } = tier;
      const { used = 0, ends = 0, now = 0 } = (isOwn(tier, place) && measures[place]) || {};
      return {
        windowMs: window,
        algorithm,
        used,
        resetMs: ends - now,
        ...(name && { name }),
        ...(period && { period }),
      };
    });
    return {
      limiter: counter.name,
      policy: label,
      client: shownClient(owner),
      lockedMs: owner.part ? 0 : (measures[0]?.lock ?? 0),
      tiers,
      headings: policy.tiers.map((tier, place) =>
        isOwn(tier, place) ? (tier.name ?? tierLabels[place]) : undefined,
      ),
    };
  }

  async reset(owner: Owner): Promise<void> {
    const { period, client } = owner;
    if (period) return scanning(() => this.#scanner.delete(period.server, period.key));
    const done = await this.#counter(owner).reset({ form: Form.stored, key: client, parts: partsOf(owner) });
    if (!done) throw new Unreachable("A counter could not be reset.");
  }

  #counter({ name, policy }: Owner): Counter {
    const scope = JSON.stringify([name, policy]);
    let known = this.#byScope.get(scope);
    if (known === undefined) {
      const limit = { ...describePolicy(policy), listed: true, ipv6Subnet: 128, store: this.#store };
      const quotas = new Quotas(
        policy.tiers.map((tier) => (tier.period ? DEFAULT_PERIOD : undefined)),
        undefined,
      );
      known = new Counter({ ...limit, onStoreError: "deny", quotas }, name);
      this.#byScope.set(scope, known);
    }
    return known;
  }
}
