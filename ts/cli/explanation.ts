// Puts what `explain` says into words. It works out no verdict of its own.
import { span, table } from "../common/command.js";
import type { ExplainedTier, Explanation, RefusedBy } from "../types.js";

export const countText = (number: number): string => number.toLocaleString("en-US");
export const causeText = ({ cause, tier, rule }: RefusedBy): string => [cause, tier ?? rule].join(" ").trim();

/** In UTC, to the second, with the date unless that is today's. */
export function timeText(at: Date, now: Date): string {
  const [day, time = ""] = at.toISOString().split(/[T.]/);
  return now.toISOString().startsWith(`${day}T`) ? time : `${day} ${time}`;
}

const chosen = ({ tiers }: Explanation, only: string | undefined): ExplainedTier[] =>
  tiers.filter(({ name }) => !only || name === only);

export const isInUse = (explanation: Explanation, tier: string | undefined): boolean =>
  explanation.lockedUntil !== null ||
  explanation.lockStep !== null ||
  chosen(explanation, tier).some(({ used }) => used > 0);

function verdictText({ allowed, refusedBy, tiers, shadow }: Explanation): string {
  if (allowed) return "would be admitted";
  if (allowed === null)
    return tiers.some(({ limit }) => limit === null)
      ? "the verdict cannot be known, since the app works out a limit for each check"
      : "the verdict cannot be known, since a lease or an overage may have room left";
  const refusal = refusedBy
    ? `would be refused by ${causeText(refusedBy)}`
    : "would be refused, though the cause cannot be known";
  return shadow ? `${refusal}, but shadow lets it through` : refusal;
}

function leftOut({ missingParts }: Explanation): string[] {
  return missingParts.map((part) => `The tiers per ${part} are left out. Add --by ${part}=<key>.`);
}

function details(explanation: Explanation, now: Date, tier: string | undefined): string[] {
  const left = (until: Date): string => span(Math.max(Number(until) - Number(now), 1));
  const rows = chosen(explanation, tier).map(({ name, used, limit, reserved, resetsAt }) => [
    name,
    `${countText(used)} of ${limit === null ? "an unknown limit" : countText(limit)}${reserved ? `, ${countText(reserved)} of them reserved` : ""}`,
    resetsAt && used > 0 ? left(resetsAt) : "-",
  ]);
  const { lockedUntil, lockStep } = explanation;
  return [
    ...(lockedUntil
      ? [`Locked until ${timeText(lockedUntil, now)} UTC, for ${left(lockedUntil)} more.`]
      : []),
    ...(lockStep ? [`Its last lockout was step ${lockStep} of the list.`] : []),
    ...(rows.length > 0 ? table([["TIER", "USED", "ENDS IN"], ...rows]) : []),
    ...leftOut(explanation),
  ];
}

const indented = (lines: string[]): string[] => lines.map((line) => `  ${line}`);

/** A section for each limiter in use, refusals first. The others share one section for each verdict. */
export function explanationLines(all: Explanation[], now: Date, tier: string | undefined): string[][] {
  const rank = ({ allowed }: Explanation): number => [false, null, true].indexOf(allowed);
  const sections: string[][] = [];
  const unused = new Map<string, { names: Set<string>; first: Explanation }>();
  for (const each of all.toSorted((a, b) => rank(a) - rank(b))) {
    if (all.length === 1 || isInUse(each, tier)) {
      sections.push([`${each.limiter}: ${verdictText(each)}`, ...indented(details(each, now, tier))]);
      continue;
    }
    const words = [verdictText(each), ...each.missingParts].join();
    const group = unused.get(words) ?? { names: new Set(), first: each };
    unused.set(words, group);
    group.names.add(each.limiter);
  }
  const ofUnused = [...unused.values()].map(({ names, first }) => [
    `${[...names].join(", ")} (nothing used): ${verdictText(first)}`,
    ...indented(leftOut(first)),
  ]);
  return [...sections, ...ofUnused];
}
