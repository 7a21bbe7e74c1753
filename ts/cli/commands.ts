// top and reset.

import {
  type Entry,
  type Filter,
  isLive,
  readCounters,
  resetCounters,
  type Usage,
  weightOf,
} from "../admin/counters.js";
import { native } from "../binary/native.js";
import { type CommandResult, Exit, span, table } from "../common/command.js";
import { shown } from "../common/errors.js";
import type { RedisStoreOptions } from "../types.js";
import { findKeys } from "./counters.js";
import { rulesNaming } from "./rules.js";
import { backendAt } from "./target.js";

const needsHeading = ({ tiers }: Pick<Usage, "tiers">): boolean =>
  tiers.length > 1 || Boolean(tiers[0]?.name);

/** A row for each tier. TIER is left out where it would only repeat POLICY. */
export function usageTable(entries: Entry[]): string[] {
  const namesTiers = entries.some(needsHeading);
  const row = (before: string[], tier: string, after: string[]): string[] => [
    ...before,
    ...(namesTiers ? [tier] : []),
    ...after,
  ];
  const rows = entries.flatMap(({ limiter, policy, client, tiers, headings, lockedMs }) => {
    const own = tiers.flatMap(({ used, resetMs }, place) =>
      headings[place]
        ? [
            row([limiter, policy], needsHeading({ tiers }) ? headings[place] : "", [
              client,
              String(used),
              span(resetMs),
              span(lockedMs),
            ]),
          ]
        : [],
    );
    return own.length > 0 ? own : [row([limiter, policy], "lock", [client, "-", "-", span(lockedMs)])];
  });
  return table([row(["LIMITER", "POLICY"], "TIER", ["CLIENT", "USED", "ENDS IN", "LOCKED FOR"]), ...rows]);
}

/** Fields come from an action in the order of the alphabet. This order is easier to read. */
export const asJson = (entries: Entry[]): { counters: Usage[] } => ({
  counters: entries.map(({ limiter, policy, client, lockedMs, tiers }) => ({
    limiter,
    policy,
    client,
    lockedMs,
    tiers: tiers.map(({ windowMs, algorithm, used, resetMs, ...names }) => ({
      windowMs,
      algorithm,
      used,
      resetMs,
      ...names,
    })),
  })),
});

/** By limiter, and within one the locked out and then the heaviest. */
export function byLimiterThenWeight(a: Usage, b: Usage): number {
  return (
    a.limiter.localeCompare(b.limiter) ||
    a.policy.localeCompare(b.policy) ||
    Math.sign(b.lockedMs) - Math.sign(a.lockedMs) ||
    weightOf(b) - weightOf(a) ||
    a.client.localeCompare(b.client)
  );
}

export async function top(options: RedisStoreOptions, filter: Filter, count: number): Promise<CommandResult> {
  const { actions } = backendAt(options);
  // Only the leaders are kept from page to page, so memory does not grow with the keys.
  const leaders = new Map<string, Map<string, Entry>>();
  for (const keys of findKeys(options, filter)) {
    for (const usage of (await readCounters(actions, { keys })).entries.filter(isLive)) {
      const scope = JSON.stringify([usage.limiter, usage.policy]);
      const clients = leaders.get(scope) ?? new Map<string, Entry>();
      // A quota's account and its count of format 3 may be on different pages. Only the count's entry has both.
      const other = clients.get(usage.client);
      leaders.set(
        scope,
        clients.set(usage.client, other && weightOf(other) > weightOf(usage) ? other : usage),
      );
    }
    for (const clients of leaders.values()) {
      for (const { client } of [...clients.values()].sort(byLimiterThenWeight).slice(count))
        clients.delete(client);
    }
  }
  const all = [...leaders.values()].flatMap((clients) => [...clients.values()]).sort(byLimiterThenWeight);
  return {
    exit: Exit.done,
    json: asJson(all),
    lines: all.length > 0 ? usageTable(all) : ["No counters."],
  };
}

const NO_COUNTERS = "That client has no counters. If the app sets a prefix, pass it as --prefix.";

export async function reset(
  options: RedisStoreOptions,
  filter: Filter,
  client: string,
): Promise<CommandResult> {
  const keys = [...findKeys(options, { ...filter, client })].flat();
  const backend = backendAt(options);
  const { entries: all, periodsLeft } = await resetCounters(backend.actions, { keys }, filter);
  const entries = all.filter(isLive).sort(byLimiterThenWeight);
  const typed = native.readClient("word", client.trim());
  const ids = [...("id" in typed ? [typed.id] : []), ...all.map((entry) => entry.client)];
  // The reset has been made by now, so a failure here must not hide its result.
  const rules = await rulesNaming(backend, ids, filter.limiter).catch(() => ["The rules could not be read."]);
  const left = periodsLeft.map(shown);
  const notes =
    left.length > 0
      ? [`Periods were left as they are: ${left.join(", ")}. To clear one, name it with --tier.`]
      : [];
  const heading = ["These were reset. Running apps see it within a second.", ...notes];
  if (entries.some(({ tiers }) => tiers.some((tier) => tier.algorithm === "concurrent" && tier.used > 0)))
    heading.push("Holds were left as they are. Each ends when it is released, or by its ttl.");
  if (entries.length === 0 && left.length > 0)
    return { exit: Exit.done, json: asJson([]), lines: ["There was nothing to reset.", ...notes, ...rules] };
  if (entries.length === 0) return { exit: Exit.finding, json: asJson([]), lines: [NO_COUNTERS, ...rules] };
  return { exit: Exit.done, json: asJson(entries), lines: [...heading, ...usageTable(entries), ...rules] };
}
