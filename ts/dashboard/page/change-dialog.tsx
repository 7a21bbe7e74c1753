// Chooses the dialog for a change.
import type { KnownLimiter } from "../protocol.js";
import { liftRule, withVerdict } from "./changes.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { visible } from "./format.js";
import type { Change } from "./intents.js";
import { ResetForm } from "./reset-form.js";
import { RuleForm } from "./rule-form.js";
import { fullRuleText, whoIn } from "./words.js";

export function ChangeDialog({
  change,
  known,
  ...ending
}: DialogCallbacks & { change: Change; known: KnownLimiter[] }) {
  if (change.kind === "reset") return <ResetForm {...change} {...ending} known={known} />;
  if (change.kind !== "lift") return <RuleForm {...change} {...ending} known={known} />;
  const { rule } = change;
  const banned = rule.type === "ban" ? whoIn(rule) : undefined;
  const perform = () =>
    liftRule(rule).then((outcome) => (banned ? withVerdict(outcome, banned, rule.limiter) : outcome));
  const isSwitch = rule.type === "exempt" && rule.client === undefined;
  return (
    <Confirmation
      {...ending}
      title={isSwitch ? `Switch on ${visible(rule.limiter ?? "")}` : "Lift this rule"}
      effect={`This is the ${fullRuleText(rule)} It will end now.`}
      verb={isSwitch ? "Switch on" : "Lift"}
      perform={perform}
    />
  );
}
