// Causes and rules in plain words.
import type { Cause, ShownRule } from "../protocol.js";
import { count, shortId, time, visible } from "./format.js";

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

/** Such as "ban of Acme under the limiter api, until 14:05". */
export function ruleText(rule: ShownRule): string {
  const { type, max = 0, limiter, tier, endsAt } = rule;
  const kinds: Record<string, string> = {
    ban: "ban of",
    exempt: "exemption of",
    override: `max of ${count(max)} for`,
  };
  const who = whoIn(rule);
  const scope = scopeText(limiter) + (tier ? `, tier ${visible(tier)}` : "");
  const end = endsAt ? `until ${time(endsAt)}` : "with no end";
  return `${kinds[type] ?? "rule for"} ${who ? nameOf(who) : "everyone"} under ${scope}, ${end}`;
}
