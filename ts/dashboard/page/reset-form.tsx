// Asks which of a client's counters to reset.
import { useState } from "preact/hooks";
import type { KnownLimiter } from "../protocol.js";
import { call } from "./api.js";
import { resetClient } from "./changes.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { SelectField } from "./controls.js";
import { banObstacle, bansOn, Remarks, verdictsUnder } from "./foresight.js";
import { visible } from "./format.js";
import { useAnswer } from "./hooks.js";
import type { Subject } from "./intents.js";
import { liftObstacles } from "./lift-obstacles.js";
import { BLINDNESS, nameOf, scopeText, usageText, type Who } from "./words.js";

interface ResetFormProps extends Subject, DialogCallbacks {
  who: Who;
  known: KnownLimiter[];
}

const optionsOf = (all: string, names: string[]): [string, string][] => [
  ["", all],
  ...names.map((name): [string, string] => [name, name]),
];

export function ResetForm({ who, known, onDone, onClose, ...first }: ResetFormProps) {
  const [chosenLimiter, setLimiter] = useState(first.limiter ?? "");
  const [chosenTier, setTier] = useState(first.tier);
  const [chosen, choose] = useState<string[]>([]);
  const [view] = useAnswer((input) => call("lookUp", input), { client: who.id });
  const limiter = chosenLimiter || undefined;
  const tiers = known.find(({ name }) => name === limiter)?.namedTiers ?? [];
  const tier = tiers.find((name) => name === chosenTier);

  const effect = tier
    ? `The count of ${nameOf(who)} in tier ${visible(tier)} of ${scopeText(limiter)} goes back to 0.`
    : `${nameOf(who)} gets whole budgets and no lockout under ${scopeText(limiter)}. Billing periods and rules stay as they are.`;
  const remarks = verdictsUnder(view, limiter).flatMap((verdict) =>
    verdict.tiers.flatMap((each) => {
      const [name, isReset] = [
        visible(`${each.name} of ${verdict.limiter}`),
        tier ? each.name === tier : !each.isPeriod,
      ];
      if (isReset && each.isPeriod)
        return `The tier ${name} is a billing period. It has used ${usageText(each)}, and that will not be billed.`;
      return !isReset && each.isFull
        ? `The tier ${name} will still refuse it: it has used ${usageText(each)}.`
        : [];
    }),
  );
  const obstacles = bansOn(view, limiter).map(banObstacle);
  const perform = async () =>
    liftObstacles(
      await resetClient(who, { limiter, tier }),
      obstacles.filter(({ id }) => chosen.includes(id)),
      who,
      limiter,
    );
  return (
    <Confirmation
      title={`Reset ${nameOf(who)}`}
      subtitle={who.label && visible(who.id)}
      effect={`${effect} This cannot be undone.`}
      remarks={
        <Remarks
          remarks={view?.blindness ? [BLINDNESS[view.blindness], ...remarks] : remarks}
          obstacles={obstacles}
          chosen={chosen}
          onChoose={choose}
        />
      }
      verb="Reset"
      isDangerous
      perform={perform}
      onDone={onDone}
      onClose={onClose}
    >
      <SelectField
        label="Limiter"
        options={optionsOf(
          "Every limiter",
          known.map(({ name }) => name),
        )}
        value={chosenLimiter}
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
