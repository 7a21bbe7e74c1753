// The counters under one prefix. Rust scans for their keys, and they are then read and reset as an app does.
import { Counter } from "../counter.js";
import { describeFault, faultIn } from "../diagnostics.js";
import { printable, shown } from "../errors.js";
import { displayName, type Name } from "../name.js";
import { native, type Scanner } from "../native.js";
import { describePolicy, largestMax, type Policy, type TierPolicy } from "../options/limit.js";
import { readRedisOptions } from "../options/store.js";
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
}

export interface Usage {
  limiter: string;
  policy: string;
  client: string;
  /** 0 unless it is locked out. */
  lockedMs: number;
  tiers: { windowMs: number; algorithm: TierPolicy["algorithm"]; used: number; resetMs: number }[];
}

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

export class Counters {
  readonly #scanner: Scanner;
  readonly #store: Handle;
  readonly #only: string | undefined;
  readonly #byScope = new Map<string, { counter: Counter; label: string }>();

  constructor(options: RedisStoreOptions, onlyLimiter: string | undefined) {
    if (options.sharded)
      throw new UsageError(
        "This needs SCAN, which a sharding proxy does not have. Run it on each server behind the proxy.",
      );
    this.#scanner = connect(options);
    this.#store = handleOf(openRedisStore(options)) as Handle;
    this.#only = onlyLimiter?.trim();
  }

  /** An owner with several keys comes once for each. */
  *pages(): Generator<Owner[]> {
    const seen = new Set<string>();
    for (;;) {
      const page: Owner[] | null = JSON.parse(scanning(() => this.#scanner.nextPage()));
      if (page === null) break;
      for (const { name } of page) seen.add(displayName(name));
      yield page.filter((owner) => this.#only === undefined || displayName(owner.name) === this.#only);
    }
    if (this.#only !== undefined && seen.size > 0 && !seen.has(this.#only)) {
      const others = [...seen].sort().slice(0, 20).join(", ");
      console.error(
        "%s",
        printable(`No limiter named ${shown(this.#only)} has counters. These do: ${others}`),
      );
    }
  }

  /** Redis does not hold `max`, so this peeks with the largest and takes what is left from it. */
  async usage(owner: Owner): Promise<Usage> {
    const { counter, label } = this.#counter(owner);
    const { tiers: policies } = owner.policy;
    const decision = await counter.peek({
      form: Form.stored,
      key: owner.client,
      cost: 1,
      max: policies.map(largestMax),
      parts: partsOf(owner),
    });
    if (decision.source !== "store") throw new Unreachable("A counter could not be read.");
    const tiers = policies.map(({ window, algorithm, per }, place) => {
      const { limit, remaining, resetMs } = decision.tiers?.[place] ?? decision;
      // A part has a row of its own.
      const isOwn = owner.part ? owner.part[0] === place : !per;
      return {
        windowMs: window,
        algorithm,
        used: isOwn ? limit - remaining : 0,
        resetMs: isOwn ? resetMs : 0,
      };
    });
    return {
      limiter: counter.name,
      policy: label,
      client: shownClient(owner),
      lockedMs: owner.part ? 0 : decision.retryAfterMs,
      tiers,
    };
  }

  async reset(owner: Owner): Promise<void> {
    const done = await this.#counter(owner).counter.reset(Form.stored, owner.client, partsOf(owner));
    if (!done) throw new Unreachable("A counter could not be reset.");
  }

  #counter({ name, policy }: Owner): { counter: Counter; label: string } {
    const scope = JSON.stringify([name, policy]);
    let known = this.#byScope.get(scope);
    if (known === undefined) {
      const limit = { ...describePolicy(policy), listed: true, ipv6Subnet: 128, store: this.#store };
      known = {
        counter: new Counter({ ...limit, onStoreError: "deny", seesPastLocks: true }, name),
        label: limit.label,
      };
      this.#byScope.set(scope, known);
    }
    return known;
  }
}
