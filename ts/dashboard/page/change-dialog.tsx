// Chooses the dialog for a change.
import type { KnownLimiter } from "../protocol.js";
import { liftRule } from "./changes.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { visible } from "./format.js";
import type { Change } from "./intents.js";
import { ResetForm } from "./reset-form.js";
import { RuleForm } from "./rule-form.js";
import { ruleText } from "./words.js";

export function ChangeDialog({
  change,
  known,
  ...ending
}: DialogCallbacks & { change: Change; known: KnownLimiter[] }) {
  if (change.kind === "reset") return <ResetForm {...change} {...ending} known={known} />;
  if (change.kind !== "lift") return <RuleForm {...change} {...ending} known={known} />;
  const { rule } = change;
  const note = rule.note ? ` Its note is “${visible(rule.note)}”.` : "";
  return (
    <Confirmation
      {...ending}
      title="Lift this rule"
      effect={`This is the ${ruleText(rule)}.${note} It will end now.`}
      verb="Lift"
      perform={() => liftRule(rule)}
    />
  );
}
