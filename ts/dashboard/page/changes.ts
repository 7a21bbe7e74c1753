// Makes each change, and says what it did.
import type { Calls, RuleInput, RuleType, ShownRule } from "../protocol.js";
import { call } from "./api.js";
import { storeTime } from "./clock.js";
import { visible } from "./format.js";
import { nameOf, ruleText, type Who } from "./words.js";

export interface Outcome {
  text: string;
  warnings?: string[];
  undo?: () => Promise<Outcome>;
}

const FOLLOWED = "Running apps follow within a second.";
/** The shortest time that a rule may last. */
const SHORTEST_MS = 100;

const hasEnded = ({ endsAt }: ShownRule): boolean =>
  endsAt !== undefined && endsAt - storeTime() < SHORTEST_MS;

/** Adds a rule again, with the end that it had. */
async function restore(old: ShownRule): Promise<Outcome> {
  if (hasEnded(old)) return { text: "That rule would have ended by now." };
  const { type, client, label, limiter, tier, max, note, endsAt } = old;
  const whom = client === undefined ? { everyone: true } : { client };
  const left = endsAt === undefined ? undefined : `${Math.round(endsAt - storeTime())}ms`;
  const { rule } = await call("add", {
    type: type as RuleType,
    ...whom,
    limiter,
    tier,
    max,
    note,
    for: left,
  });
  return { text: `Restored the ${ruleText({ ...rule, label })}. ${FOLLOWED}` };
}

export async function addRule(input: RuleInput, label: string | undefined): Promise<Outcome> {
  const { rule, replaced, warnings } = await call("add", input);
  // A key that was typed reads better than its digest.
  const name = label ?? (input.client?.startsWith("#") ? undefined : input.client);
  const added = { ...rule, label: rule.client?.startsWith("#") ? name : label };
  const old = replaced && { ...replaced, label: added.label };
  async function undo(): Promise<Outcome> {
    // The old rule replaces the new one, so the client is never without either.
    if (old && !hasEnded(old)) return restore(old);
    return { text: (await liftRule(added)).text };
  }
  const replacing = old ? ` It replaces the ${ruleText(old)}.` : "";
  return { text: `Added the ${ruleText(added)}.${replacing} ${FOLLOWED}`, warnings, undo };
}

export async function liftRule(shown: ShownRule): Promise<Outcome> {
  const { rule } = await call("lift", { id: shown.id });
  if (!rule) return { text: "That rule had already ended, or someone else lifted it." };
  return { text: `Lifted the ${ruleText(shown)}. ${FOLLOWED}`, undo: () => restore(shown) };
}

export async function resetClient(who: Who, only: Omit<Calls["reset"]["input"], "client">): Promise<Outcome> {
  const { cleared, unread } = await call("reset", { client: who.id, ...only });
  const listed = (rows: typeof unread): string =>
    [...new Set(rows.map(({ limiter, tier }) => visible(`${limiter} (${tier})`)))].join(", ");
  const done = cleared.length > 0 ? [`Reset ${nameOf(who)} under ${listed(cleared)}.`] : [];
  const missed =
    unread.length > 0
      ? [`Not reset: ${listed(unread)}. Periods and parts need a store in Redis, and +scan in its ACL.`]
      : [];
  return { text: [...done, ...missed].join(" ") || `${nameOf(who)} had nothing to reset.` };
}
