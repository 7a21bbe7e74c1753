// Makes each change, and says what it did.
import type { Calls, NewRule, RuleType, ShownRule } from "../protocol.js";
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

/** Adds a rule again, with the end that it had. */
async function restore({
  type,
  client,
  label,
  limiter,
  tier,
  max,
  note,
  endsAt,
}: ShownRule): Promise<Outcome> {
  const leftMs = endsAt && Math.round(endsAt - storeTime());
  if (leftMs !== undefined && leftMs < SHORTEST_MS) return { text: "That rule would have ended by now." };
  const whom = client === undefined ? { everyone: true } : { client };
  const rest = { limiter, tier, max, note, for: leftMs === undefined ? undefined : `${leftMs}ms` };
  const { rule } = await call("add", { type: type as RuleType, ...whom, ...rest });
  return { text: `Restored the ${ruleText({ ...rule, label })}. ${FOLLOWED}` };
}

export async function addRule(input: NewRule, label: string | undefined): Promise<Outcome> {
  const { rule, replaced, warnings } = await call("add", input);
  // A key that was typed reads better than its digest.
  const name = label ?? (input.client?.startsWith("#") ? undefined : input.client);
  const added = { ...rule, label: rule.client?.startsWith("#") ? name : label };
  const old = replaced && { ...replaced, label: added.label };
  async function undo(): Promise<Outcome> {
    const { text } = await liftRule(added);
    return old ? restore(old) : { text };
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
  const { cleared } = await call("reset", { client: who.id, ...only });
  if (cleared.length === 0) return { text: `${nameOf(who)} had nothing to reset.` };
  const tiers = new Set(cleared.map(({ limiter, tier }) => visible(`${limiter} (${tier})`)));
  return { text: `Reset ${nameOf(who)} under ${[...tiers].join(", ")}.` };
}
