// top, show and reset.
import { native } from "../native.js";
import { type Counters, type Owner, shownClient, type Usage } from "./counters.js";
import { Exit, type Report, table } from "./report.js";

function span(ms: number): string {
  const seconds = Math.ceil(ms / 1000);
  const parts = { d: seconds / 86_400, h: (seconds / 3600) % 24, m: (seconds / 60) % 60, s: seconds % 60 };
  const shown = Object.entries(parts).filter(([, count]) => count >= 1);
  return (
    shown
      .slice(0, 2)
      .map(([unit, count]) => Math.floor(count) + unit)
      .join("") || "-"
  );
}

function usageTable(usages: Usage[]): string[] {
  const row = ({ limiter, policy, client, tiers, lockedMs }: Usage): string[] => [
    limiter,
    policy,
    client,
    tiers.map((tier) => tier.used).join(" / "),
    tiers.map((tier) => span(tier.resetMs)).join(" / "),
    span(lockedMs),
  ];
  return table([["LIMITER", "POLICY", "CLIENT", "USED", "ENDS IN", "LOCKED FOR"], ...usages.map(row)]);
}

const weight = (usage: Usage): number => Math.max(...usage.tiers.map((tier) => tier.used));
const isLive = (usage: Usage): boolean => usage.lockedMs > 0 || weight(usage) > 0;

/** By limiter, and within one the locked out and then the heaviest. */
function byLimiterThenWeight(a: Usage, b: Usage): number {
  return (
    a.limiter.localeCompare(b.limiter) ||
    a.policy.localeCompare(b.policy) ||
    Math.sign(b.lockedMs) - Math.sign(a.lockedMs) ||
    weight(b) - weight(a) ||
    a.client.localeCompare(b.client)
  );
}

export async function top(counters: Counters, count: number): Promise<Report> {
  // Only the leaders are kept from page to page, so memory does not grow with the keys.
  const leaders = new Map<string, Map<string, Usage>>();
  for (const page of counters.pages()) {
    for (const usage of (await Promise.all(page.map((owner) => counters.usage(owner)))).filter(isLive)) {
      const scope = JSON.stringify([usage.limiter, usage.policy]);
      leaders.set(scope, (leaders.get(scope) ?? new Map<string, Usage>()).set(usage.client, usage));
    }
    for (const clients of leaders.values()) {
      for (const { client } of [...clients.values()].sort(byLimiterThenWeight).slice(count))
        clients.delete(client);
    }
  }
  const all = [...leaders.values()].flatMap((clients) => [...clients.values()]).sort(byLimiterThenWeight);
  return {
    exit: Exit.done,
    json: { counters: all },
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

async function find(counters: Counters, typed: string): Promise<{ owners: Owner[]; usages: Usage[] }> {
  const matches = matcher(typed);
  const found = new Map<string, Owner>();
  for (const page of counters.pages()) {
    for (const owner of page)
      if (matches(owner.client) || matches(shownClient(owner))) found.set(JSON.stringify(owner), owner);
  }
  const owners = [...found.values()];
  const usages = await Promise.all(owners.map((owner) => counters.usage(owner)));
  return { owners, usages: usages.filter(isLive).sort(byLimiterThenWeight) };
}

function found(usages: Usage[], heading: string[]): Report {
  if (usages.length > 0)
    return { exit: Exit.done, json: { counters: usages }, lines: [...heading, ...usageTable(usages)] };
  const lines = ["That client has no counters. If the app sets a prefix, pass it as --prefix."];
  return { exit: Exit.finding, json: { counters: [] }, lines };
}

export async function show(counters: Counters, typed: string): Promise<Report> {
  return found((await find(counters, typed)).usages, []);
}

export async function reset(counters: Counters, typed: string): Promise<Report> {
  const { owners, usages } = await find(counters, typed);
  await Promise.all(owners.map((owner) => counters.reset(owner)));
  const heading = ["These were reset. Running apps see it within a second."];
  if (usages.some(({ tiers }) => tiers.some((tier) => tier.algorithm === "concurrent" && tier.used > 0)))
    heading.push("Holds were left as they are. Each ends when it is released, or by its ttl.");
  return found(usages, heading);
}
