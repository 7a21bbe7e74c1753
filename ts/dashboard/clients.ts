// One client's counters and rules, as the page shows them.

import type { ReadClient } from "../admin/clients.js";
import { type Entry, type Filter, readCounters, resetCounters } from "../admin/counters.js";
import type { Backend } from "../store/backend.js";
import type { Calls, ClientUsage, UsageRow } from "./protocol.js";
import { PAGE_SIZE, shownRule } from "./rule-index.js";

function rowsOf({ limiter, client, lockedMs, tiers, headings }: Entry): UsageRow[] {
  const [, part] = client.split(" ");
  const rows = tiers.flatMap(({ used, resetMs: wholeInMs, period, algorithm }, place) => {
    // Nobody knows when a hold will end.
    const resetMs = algorithm === "concurrent" ? 0 : wholeInMs;
    const tier = headings[place];
    return tier
      ? [{ limiter, tier, ...(part && { part }), isPeriod: Boolean(period), used, resetMs, lockedMs }]
      : [];
  });
  const lock = { limiter, tier: "lock", isPeriod: false, used: 0, resetMs: 0, lockedMs };
  return rows.length === 0 && lockedMs > 0 ? [lock] : rows;
}

/** Its rules are those that name the client, a range that it is in, or everyone. */
export async function lookUp(backend: Backend, { selector, id }: ReadClient): Promise<ClientUsage> {
  const [{ entries, unread }, rules] = await Promise.all([
    readCounters(backend.actions, { client: selector }),
    backend.rules.list(selector),
  ]);
  return {
    id,
    isRange: entries.length === 0 && id.includes("/"),
    tiers: entries.flatMap(rowsOf),
    unread,
    rules: rules
      .slice(-PAGE_SIZE)
      .reverse()
      .map((rule) => shownRule(rule)),
    ruleCount: rules.length,
  };
}

export async function reset(
  backend: Backend,
  { selector }: ReadClient,
  filter: Filter,
): Promise<Calls["reset"]["output"]> {
  const { entries, unread } = await resetCounters(backend.actions, { client: selector }, filter);
  return { cleared: entries.flatMap(rowsOf).filter((row) => row.used > 0 || row.lockedMs > 0), unread };
}
