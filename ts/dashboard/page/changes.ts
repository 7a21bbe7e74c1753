// Makes each change, and says what it did. A change that meets someone else's stops, and asks.

import type { Calls, ClientView, Conflict, RuleInput, RuleType, ShownRule, TierName } from "../protocol.js";
import { CallFailed, call } from "./api.js";
import { storeTime } from "./clock.js";
import { verdictsUnder } from "./foresight.js";
import { visible } from "./format.js";
import { BLINDNESS, conflictText, nameOf, refusalsText, ruleText, type Who } from "./words.js";

export interface Outcome {
  text: string;
  warnings?: string[] | undefined;
  /** What the notice offers: an undo, or to go ahead after a conflict. */
  next?: { verb: string; perform(): Promise<Outcome> } | undefined;
  /** What was asked for was not done. */
  needsAttention?: boolean;
  /** The id of the client that it is about. */
  client?: string | undefined;
}

const FOLLOWED = "Running apps follow within a second.";
/** The shortest time that a rule may last. */
const SHORTEST_MS = 100;

const hasEnded = ({ endsAt }: ShownRule): boolean =>
  endsAt !== undefined && endsAt - storeTime() < SHORTEST_MS;

/** An undo offers no undo of its own, or a double click would make the change again. */
const undoBy = (undo: () => Promise<Outcome>): Outcome["next"] => ({
  verb: "Undo",
  perform: () =>
    undo().then((outcome) => (outcome.needsAttention ? outcome : { ...outcome, next: undefined })),
});

/** The input that makes this rule again, with no end. */
function inputOf({ type, client, limiter, tier, max, note }: ShownRule): RuleInput {
  return {
    type: type as RuleType,
    ...(client === undefined ? { everyone: true } : { client }),
    limiter,
    tier,
    max,
    note,
  };
}

function asking(rule: ShownRule, conflict: Conflict, question: string, next: Outcome["next"]): Outcome {
  const text = `Nothing was changed. ${conflictText(conflict, rule.label)} ${question}`;
  return { text, next, needsAttention: true, client: rule.client };
}

/** Adds a rule again, with the end that it had, if `replaces` is what stands in its place. */
async function restore(old: ShownRule, replaces: string | null): Promise<Outcome> {
  if (hasEnded(old)) return { text: "Nothing was changed. That rule would have ended by now." };
  const left = old.endsAt === undefined ? undefined : `${Math.round(old.endsAt - storeTime())}ms`;
  try {
    const { rule } = await call("add", { ...inputOf(old), for: left, replaces });
    return { text: `Restored the ${ruleText({ ...rule, label: old.label })}. ${FOLLOWED}` };
  } catch (error) {
    const conflict = error instanceof CallFailed && error.conflict;
    if (!conflict) throw error;
    const perform = () => restore(old, conflict.current?.id ?? null);
    return asking(old, conflict, `Restore the ${ruleText(old)} anyway?`, { verb: "Restore anyway", perform });
  }
}

export async function liftRule(shown: ShownRule): Promise<Outcome> {
  const { client, label } = shown;
  const { rule, change } = await call("lift", { id: shown.id });
  if (rule)
    return {
      text: `Lifted the ${ruleText(shown)}. ${FOLLOWED}`,
      next: undoBy(() => restore(shown, null)),
      client,
    };
  const { standing } = await call("preview", inputOf(shown));
  if (!standing) return { text: `Nothing was changed. ${conflictText({ change }, label)}`, client };
  const perform = () => liftRule({ ...standing, label });
  return asking(shown, { current: standing }, "Lift that one?", { verb: "Lift that one", perform });
}

/** `replaces` is the rule that the form showed in its place. If another is there by now, it rejects. */
export async function addRule(
  input: RuleInput,
  replaces: string | null,
  who: Who | undefined,
): Promise<Outcome> {
  const { rule, replaced, warnings } = await call("add", { ...input, replaces });
  // A key that was typed reads better than its digest.
  const typed = rule.client?.startsWith("#") && !/^[#=]/.test(input.client ?? "") ? input.client : undefined;
  const added = { ...rule, label: who?.label ?? typed };
  const old = replaced && { ...replaced, label: added.label };
  // The old rule replaces the new one, so the client is never without either.
  const undo = async () => (old && !hasEnded(old) ? restore(old, added.id) : liftRule(added));
  const replacing = old ? ` It replaces the ${ruleText(old)}.` : "";
  const text = `Added the ${ruleText(added)}.${replacing} ${FOLLOWED}`;
  return { text, warnings, next: undoBy(undo), client: rule.client };
}

export async function resetClient(who: Who, only: Omit<Calls["reset"]["input"], "client">): Promise<Outcome> {
  const { cleared, unread, periodsLeft, blindness } = await call("reset", { client: who.id, ...only });
  const listed = (rows: TierName[]): string =>
    [...new Set(rows.map(({ limiter, tier }) => visible(`${limiter} (${tier})`)))].join(", ");
  const warnings = [
    periodsLeft.length > 0 &&
      `Billing periods were left as they are: ${visible(periodsLeft.join(", "))}. To reset one, choose it as the tier.`,
    unread.length > 0 &&
      `Not reset: ${listed(unread)}. A tier with per needs a store in Redis, and +scan in its ACL.`,
    blindness && BLINDNESS[blindness],
  ].filter((warning) => typeof warning === "string");
  if (cleared.length > 0) return { text: `Reset ${nameOf(who)} under ${listed(cleared)}.`, warnings };
  if (warnings.length > 0) return { text: `${nameOf(who)} was not reset.`, warnings };
  return { text: `${nameOf(who)} had used nothing there, so nothing was reset.` };
}

/** The outcome of a change that was meant to let a client in, with what `explain` says of that client now. */
export async function withVerdict(outcome: Outcome, who: Who, limiter: string | undefined): Promise<Outcome> {
  const view: ClientView | undefined = await call("lookUp", { client: who.id }).catch(() => undefined);
  const refusals = view && refusalsText(verdictsUnder(view, limiter));
  const still = refusals ? [`${nameOf(who)} is still refused by ${refusals}.`] : [];
  return {
    ...outcome,
    warnings: [...still, ...(outcome.warnings ?? [])],
    client: view?.id ?? outcome.client,
  };
}
