// top, show and reset.

import {
  type Entry,
  isLive,
  type Owner,
  shownClient,
  tierOf,
  type Usage,
  weightOf,
} from "../counters/reader.js";
import { shown } from "../errors.js";
import { native } from "../native.js";
import type { Counters } from "./counters.js";
import { Exit, type Report, span, table } from "./report.js";

const needsHeading = ({ tiers }: Pick<Usage, "tiers">): boolean =>
  tiers.length > 1 || Boolean(tiers[0]?.name);

/** A row for each tier. TIER is left out where it would only repeat POLICY. */
function usageTable(entries: Entry[]): string[] {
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

const asJson = (entries: Entry[]): { counters: Usage[] } => ({
  counters: entries.map(({ headings: _, ...usage }) => usage),
});

/** By limiter, and within one the locked out and then the heaviest. */
function byLimiterThenWeight(a: Usage, b: Usage): number {
  return (
    a.limiter.localeCompare(b.limiter) ||
    a.policy.localeCompare(b.policy) ||
    Math.sign(b.lockedMs) - Math.sign(a.lockedMs) ||
    weightOf(b) - weightOf(a) ||
    a.client.localeCompare(b.client)
  );
}

export async function top(counters: Counters, count: number): Promise<Report> {
  // Only the leaders are kept from page to page, so memory does not grow with the keys.
  const leaders = new Map<string, Map<string, Entry>>();
  for (const page of counters.pages()) {
    for (const usage of (await Promise.all(page.map((owner) => counters.entry(owner)))).filter(isLive)) {
      const scope = JSON.stringify([usage.limiter, usage.policy]);
      const clients = leaders.get(scope) ?? new Map<string, Entry>();
      // A client whose anchor was changed has two counts for a while.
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

/** Whether a stored client is the one that a person means by this text. */
function matcher(typed: string): (client: string) => boolean {
  const trimmed = typed.trim();
  const forms = new Set([trimmed, ...native.storedForms(typed), ...native.storedForms(trimmed)]);
  // A shell takes the "#" of a pasted digest for a comment, so people leave it off.
  forms.add(`#${trimmed.replace(/^#/, "").toLowerCase()}`);
  const [, address = trimmed, typedLength] = /^(.*)\/(\d+)$/.exec(trimmed) ?? [];
  const exact = native.countedAddress(address, 128);
  return (client) => {
    if (forms.has(client) || (client === exact && address === trimmed)) return true;
    const [, network, length] = /^([\da-f:.]+)\/(\d+)$/.exec(client) ?? [];
    return (
      (typedLength ?? length) === length &&
      exact !== null &&
      network !== undefined &&
      native.countedAddress(address, Number(length)) === network
    );
  };
}

function find(counters: Counters, typed: string): Owner[] {
  const matches = matcher(typed);
  const found = new Map<string, Owner>();
  for (const page of counters.pages()) {
    for (const owner of page)
      if (matches(owner.client) || matches(shownClient(owner)))
        found.set(owner.period?.key ?? JSON.stringify(owner), owner);
  }
  return [...found.values()];
}

async function read(counters: Counters, owners: Owner[]): Promise<Entry[]> {
  return (await Promise.all(owners.map((owner) => counters.entry(owner))))
    .filter(isLive)
    .sort(byLimiterThenWeight);
}

const NO_COUNTERS = "That client has no counters. If the app sets a prefix, pass it as --prefix.";

function found(entries: Entry[], heading: string[]): Report {
  if (entries.length === 0) return { exit: Exit.finding, json: asJson([]), lines: [NO_COUNTERS] };
  return { exit: Exit.done, json: asJson(entries), lines: [...heading, ...usageTable(entries)] };
}

export async function show(counters: Counters, typed: string): Promise<Report> {
  return found(await read(counters, find(counters, typed)), []);
}

export async function reset(counters: Counters, typed: string): Promise<Report> {
  const all = find(counters, typed);
  const { tier } = counters;
  const owners = all.filter((owner) => tier !== undefined || !owner.period);
  const left = [
    ...new Set(all.filter((owner) => !owners.includes(owner)).map((owner) => shown(tierOf(owner)?.name))),
  ];
  const entries = await read(counters, owners);
  await Promise.all(owners.map((owner) => counters.reset(owner)));
  const notes =
    left.length > 0
      ? [`Periods were left as they are: ${left.sort().join(", ")}. To clear one, name it with --tier.`]
      : [];
  const heading = ["These were reset. Running apps see it within a second.", ...notes];
  if (entries.some(({ tiers }) => tiers.some((tier) => tier.algorithm === "concurrent" && tier.used > 0)))
    heading.push("Holds were left as they are. Each ends when it is released, or by its ttl.");
  if (entries.length === 0 && left.length > 0)
    return { exit: Exit.done, json: asJson([]), lines: ["There was nothing to reset.", ...notes] };
  return found(entries, heading);
}
