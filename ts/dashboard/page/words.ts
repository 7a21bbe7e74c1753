// Causes, verdicts and rules in plain words.
import type { Blindness, Cause, Conflict, ShownRule, ShownTier, Verdict } from "../protocol.js";
import { count, exactTime, plural, shortId, time, visible } from "./format.js";

/** A client as a row or a person names it. */
export interface Who {
  /** What the handler is sent: an id, or the text that was typed. */
  id: string;
  label?: string | undefined;
}

export const nameOf = ({ id, label }: Who): string => (label ? visible(label) : shortId(id));

export const whoIn = ({ client, label }: ShownRule): Who | undefined =>
  client === undefined ? undefined : { id: client, label };

const CAUSES: Record<string, string> = {
  lock: "a lockout",
  line: "the queue of waiters",
  outage: "a Redis outage",
  overload: "overload",
};

export function causeText({ cause, tier, rule }: Cause): string {
  if (cause === "tier") return `tier ${visible(tier ?? "")}`;
  if (cause !== "rule") return CAUSES[cause] ?? visible(cause);
  const who = rule && whoIn(rule);
  return who ? `a ban of ${nameOf(who)}` : "a ban that has ended";
}

export const scopeText = (limiter: string | undefined): string =>
  limiter ? `the limiter ${visible(limiter)}` : "every limiter";

export const endText = ({ endsAt }: ShownRule): string => (endsAt ? `until ${time(endsAt)}` : "with no end");
export const byText = (author: string | undefined): string => (author ? ` by ${visible(author)}` : "");

/** Such as "ban of Acme under the limiter api, until 14:05". */
export function ruleText(rule: ShownRule): string {
  const { type, max = 0, limiter, tier } = rule;
  const kinds: Record<string, string> = {
    ban: "ban of",
    exempt: "exemption of",
    override: `limit of ${count(max)} for`,
  };
  const who = whoIn(rule);
  const scope = scopeText(limiter) + (tier ? `, tier ${visible(tier)}` : "");
  return `${kinds[type] ?? "rule for"} ${who ? nameOf(who) : "everyone"} under ${scope}, ${endText(rule)}`;
}

/** Ends a sentence with the rule and who added it, and then gives its note. */
export function fullRuleText(rule: ShownRule): string {
  const note = rule.note ? ` Its note is “${visible(rule.note)}”.` : "";
  return `${ruleText(rule)}, added${byText(rule.author)} at ${time(rule.addedAt)}.${note}`;
}

/** Who changed a rule, and what stands now. */
export function conflictText({ current, change }: Conflict, label: string | undefined): string {
  const who = (author: string | undefined): string => (author ? visible(author) : "Someone");
  if (current)
    return `${who(current.author)} added the ${ruleText({ ...current, label })}, at ${exactTime(current.addedAt)}.`;
  return change?.action === "lifted"
    ? `${who(change.author)} lifted that rule at ${exactTime(change.at)}.`
    : "That rule has ended.";
}

export const usageText = ({ used, limit }: ShownTier): string =>
  `${count(used)} of ${limit === null ? "an unknown limit" : count(limit)}`;

function reasonText({ refusedBy, lockedUntil, lockStep }: Verdict): string {
  if (!refusedBy) return "a full tier";
  if (refusedBy.cause !== "lock" || !lockedUntil) return causeText(refusedBy);
  return `${causeText(refusedBy)}${lockStep ? ` (step ${lockStep})` : ""} until ${exactTime(lockedUntil)}`;
}

/** What follows a limiter's name. */
export function verdictText(verdict: Verdict): string {
  if (verdict.allowed === null) return "may or may not have room: only the app knows";
  if (verdict.allowed)
    return verdict.rules.some((rule) => rule.type === "exempt") ? "exempts it" : "has room";
  return `${verdict.shadow ? "is a shadow, and would refuse" : "refuses"} it: ${reasonText(verdict)}`;
}

/** Such as "api (tier quota)", with each cause once. It is empty if no limiter refuses. */
export function refusalsText(verdicts: Verdict[]): string {
  const refusing = verdicts.filter(({ allowed, shadow }) => allowed === false && !shadow);
  const withLimiters = (reason: string): string => {
    const [first, ...others] = refusing.filter((verdict) => reasonText(verdict) === reason);
    const more = others.length > 0 ? ` and ${plural(others.length, "other limiter")}` : "";
    return `${visible(first?.limiter ?? "")}${more} (${reason})`;
  };
  return [...new Set(refusing.map(reasonText))].map(withLimiters).join(", ");
}

export const BLINDNESS: Record<Blindness, string> = {
  noLimiters:
    "This dashboard knows no limiter, so it cannot find counts. If the apps set activity: false, use the commands show and reset, or mount the dashboard in the app.",
  needsKey:
    "Some counts are stored under the key itself, and this is only its id. Look up the key to reach them.",
};
