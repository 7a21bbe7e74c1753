// Asks which of a client's counters to reset.
import { useState } from "preact/hooks";
import type { KnownLimiter } from "../protocol.js";
import { resetClient } from "./changes.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { SelectField } from "./controls.js";
import { visible } from "./format.js";
import type { Subject } from "./intents.js";
import { nameOf, scopeText, type Who } from "./words.js";

interface ResetFormProps extends Subject, DialogCallbacks {
  who: Who;
  known: KnownLimiter[];
}

const optionsOf = (all: string, names: string[]): [string, string][] => [
  ["", all],
  ...names.map((name): [string, string] => [name, name]),
];

export function ResetForm({ who, known, onDone, onClose, ...first }: ResetFormProps) {
  const [limiter, setLimiter] = useState(first.limiter ?? "");
  const [chosenTier, setTier] = useState("");
  const tiers = known.find(({ name }) => name === limiter)?.namedTiers ?? [];
  const tier = tiers.find((name) => name === chosenTier);
  const limiters = known.map(({ name }) => name);
  const effect = tier
    ? `The count of ${nameOf(who)} in tier ${visible(tier)} of ${scopeText(limiter)} goes back to 0, even if that is a billing period.`
    : `${nameOf(who)} gets whole budgets and no lockout under ${scopeText(limiter)}. Billing periods and rules stay as they are.`;
  return (
    <Confirmation
      title={`Reset ${nameOf(who)}`}
      subtitle={who.label && visible(who.id)}
      effect={`${effect} This cannot be undone.`}
      verb="Reset"
      isDangerous
      perform={() => resetClient(who, { limiter: limiter || undefined, tier })}
      onDone={onDone}
      onClose={onClose}
    >
      <SelectField
        label="Limiter"
        options={optionsOf("Every limiter", limiters)}
        value={limiter}
        onChange={setLimiter}
      />
      {tiers.length > 0 && (
        <SelectField
          label="Tier"
          options={optionsOf("All but billing periods", tiers)}
          value={tier ?? ""}
          onChange={setTier}
        />
      )}
    </Confirmation>
  );
}
