// Reads and resets counters as an app does, given only what their keys say. For the command line and the dashboard.
import { Counter } from "../counter.js";
import { unavailable } from "../errors.js";
import type { Name } from "../name.js";
import { describePolicy, largestMax } from "../options/limit.js";
import { DEFAULT_PERIOD } from "../options/period.js";
import type { Policy, TierPolicy } from "../policy.js";
import { Quotas } from "../quotas.js";
import { Form, type Parts } from "../request.js";
import type { Handle } from "../store.js";

/** One client of one limiter. */
export interface Owner {
  client: string;
  name: Name;
  policy: Policy;
  /** For a tier with `per`: its place, and the part as it stands in the key. */
  part: [number, string] | null;
  /** For a period, which the scanner has read already. */
  period: { server: number; key: string; used: number; resetMs: number } | null;
  /** A store in memory finds a counter only by the key as the app gives it. */
  inMemory?: { form: Form; key: string; ipv6Subnet: number } | undefined;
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

export const weightOf = (usage: Usage): number => Math.max(...usage.tiers.map((tier) => tier.used));
export const isLive = (usage: Usage): boolean => usage.lockedMs > 0 || weightOf(usage) > 0;

const keyOf = ({ client, inMemory }: Owner): { form: Form; key: string } =>
  inMemory ?? { form: Form.stored, key: client };

export class CounterReader {
  readonly #byScope = new Map<string, Counter>();

  constructor(private readonly store: Handle) {}

  /** Redis does not hold `max`, so this asks with the largest. */
  async entry(owner: Owner): Promise<Entry> {
    const counter = this.#counter(owner);
    const { policy, label, tierLabels, quotas } = counter.limit;
    const ask = { ...keyOf(owner), cost: 1, max: policy.tiers.map(largestMax) };
    const measures = owner.period
      ? [{ used: owner.period.used, ends: owner.period.resetMs, now: 0, lock: 0 }]
      : await counter.measure({ ...ask, parts: partsOf(owner), quota: quotas?.blank });
    if (measures === false) throw unavailable("A counter could not be read.");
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

  /** Not for a period, whose key must be deleted by its name. */
  async reset(owner: Owner): Promise<void> {
    const done = await this.#counter(owner).reset({ ...keyOf(owner), parts: partsOf(owner) });
    if (!done) throw unavailable("A counter could not be reset.");
  }

  #counter({ name, policy, inMemory }: Owner): Counter {
    const ipv6Subnet = inMemory?.ipv6Subnet ?? 128;
    const scope = JSON.stringify([name, policy, ipv6Subnet]);
    let known = this.#byScope.get(scope);
    if (known === undefined) {
      const limit = { ...describePolicy(policy), listed: true, ipv6Subnet, store: this.store };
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
