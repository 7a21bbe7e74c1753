// Asks for a ban, an exemption or an override.
import { useState } from "preact/hooks";
import type { KnownLimiter, RuleInput, RuleType } from "../protocol.js";
import { CallFailed } from "./api.js";
import { addRule, type Outcome } from "./changes.js";
import { ACTIONS } from "./client-cells.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { Segments, SelectField, TextField } from "./controls.js";
import { foresee, obstaclesTo, Remarks, remarksOn, verdictsUnder } from "./foresight.js";
import { count, visible } from "./format.js";
import { useAnswer } from "./hooks.js";
import type { Subject } from "./intents.js";
import { liftObstacles } from "./lift-obstacles.js";
import { conflictText, nameOf, scopeText, usageText } from "./words.js";

const TYPES = { ban: ACTIONS.ban, exempt: ACTIONS.exempt, override: ACTIONS.override };
const LENGTHS: [string, string][] = [
  ["10m", "10 minutes"],
  ["30m", "30 minutes"],
  ["1h", "1 hour"],
  ["6h", "6 hours"],
  ["1d", "1 day"],
  ["7d", "7 days"],
  ["30d", "30 days"],
  ["", "Until it is lifted"],
];
const LIMITER_HINTS = {
  ban: "Leave it empty for every limiter.",
  exempt: "For an address, leave it empty for every limiter.",
  override: undefined,
};
const LONGEST_NOTE = 200;

/** A comma or a space may only part thousands. In much of the world "1,5" is one and a half. */
const limitIn = (typed: string): number | undefined =>
  /^(\d+|[1-9]\d{0,2}([,_\s]\d{3})+)$/.test(typed.trim()) ? Number(typed.replace(/\D/g, "")) : undefined;

function effectOf(rule: RuleInput, name: string): string {
  const length = LENGTHS.find(([value]) => value === rule.for)?.[1];
  const lasting = length ? `for ${length}` : "until the rule is lifted";
  if (rule.type === "exempt" && rule.everyone && rule.limiter)
    return `The limiter ${visible(rule.limiter)} will be switched off ${lasting}. It will refuse only those who are banned.`;
  const what = {
    ban: "will be refused",
    exempt: "will have no limit",
    override: `will have a limit of ${rule.max === undefined ? "…" : count(Number(rule.max))}`,
  };
  const scope = scopeText(rule.limiter) + (rule.tier ? `, tier ${visible(rule.tier)}` : "");
  return `${name} ${what[rule.type]} under ${scope}, ${lasting}.`;
}

interface RuleFormProps extends Subject, DialogCallbacks {
  kind: RuleType | "switchOff";
  known: KnownLimiter[];
}

export function RuleForm({ kind, who, known, onDone, onClose, ...first }: RuleFormProps) {
  const isSwitch = kind === "switchOff";
  const [type, setType] = useState(isSwitch ? "exempt" : kind);
  const [typed, setTyped] = useState("");
  const [typedLimiter, setLimiter] = useState(first.limiter ?? "");
  const [chosenTier, setTier] = useState(first.tier);
  const [max, setMax] = useState("");
  const [lasts, setLasts] = useState(isSwitch ? "10m" : "1h");
  const [note, setNote] = useState("");
  const [chosen, choose] = useState<string[]>([]);

  const [client, limiter] = [who?.id ?? (typed.trim() || undefined), typedLimiter.trim() || undefined];
  const tiers = known.find(({ name }) => name === limiter)?.tiers ?? [];
  const tier =
    type === "override" && tiers.length > 1
      ? (tiers.find((name) => name === chosenTier) ?? tiers[0])
      : undefined;
  const target: RuleInput = {
    type,
    ...(client === undefined ? { everyone: true } : { client }),
    limiter,
    tier,
  };
  const rule = {
    ...target,
    max: type === "override" ? limitIn(max) : undefined,
    for: lasts || undefined,
    note: note.trim() || undefined,
  };
  const [foresight, foreseeAgain] = useAnswer(foresee, target);
  const obstacles = obstaclesTo(rule, foresight?.view);
  const present = verdictsUnder(foresight?.view, limiter ?? "")
    .flatMap((verdict) => verdict.tiers)
    .find(({ name }) => name === (tier ?? name));

  async function perform(): Promise<Outcome> {
    if (type === "override" && rule.max === undefined)
      throw new Error(
        `The new limit “${visible(max)}” is not a whole number. Write one such as 15 or 1,500.`,
      );
    const seen = foresight ?? (await foreseeAgain());
    if (!foresight && remarksOn(rule, seen).length + obstaclesTo(rule, seen.view).length > 0)
      throw new Error("Nothing was changed yet. Read the remarks above, and then confirm again.");
    const added = await addRule(rule, seen.standing?.id ?? null, who).catch(async (error) => {
      if (!(error instanceof CallFailed && error.conflict)) throw error;
      await foreseeAgain();
      throw new Error(
        `Nothing was changed. ${conflictText(error.conflict, who?.label)} Confirm again to go ahead.`,
      );
    });
    if (type === "ban" || client === undefined) return added;
    return liftObstacles(
      added,
      obstacles.filter(({ id }) => chosen.includes(id)),
      who ?? { id: client },
      limiter,
    );
  }

  const asksWho = !who && !isSwitch;
  const nobody = type === "ban" ? "The client" : "Everyone";
  const stored = foresight?.view?.isAddress ? foresight.client : undefined;
  const title = who ? `${TYPES[type]} ${nameOf(who)}` : "New rule";
  return (
    <Confirmation
      title={isSwitch ? `Switch off ${visible(limiter ?? "")}` : title}
      subtitle={who?.label && visible(who.id)}
      effect={effectOf(rule, client === undefined ? nobody : nameOf(who ?? { id: stored ?? client }))}
      remarks={
        <Remarks
          remarks={foresight ? remarksOn(rule, foresight) : []}
          obstacles={obstacles}
          chosen={chosen}
          onChoose={choose}
        />
      }
      verb={isSwitch ? "Switch off" : TYPES[type]}
      isDangerous={type === "ban" || isSwitch}
      perform={perform}
      onDone={onDone}
      onClose={onClose}
    >
      {asksWho && <Segments label="Type" options={TYPES} value={type} onChange={setType} />}
      {asksWho && (
        <TextField
          label="Client"
          hint={`A key, an address, or a range such as 10.0.0.0/8.${type === "ban" ? "" : " Leave it empty for everyone."}`}
          required={type === "ban"}
          value={typed}
          onChange={setTyped}
        />
      )}
      {!isSwitch && (
        <TextField
          label="Limiter"
          hint={LIMITER_HINTS[type]}
          required={type === "override"}
          suggestions={known.map(({ name }) => name)}
          value={typedLimiter}
          onChange={setLimiter}
        />
      )}
      {type === "override" && (
        <div class="pair">
          {tier !== undefined && (
            <SelectField
              label="Tier"
              options={tiers.map((name) => [name, name])}
              value={tier}
              onChange={setTier}
            />
          )}
          <TextField
            label="New limit"
            hint={present && `It has used ${usageText(present)}.`}
            required
            autofocus={first.limiter !== undefined}
            inputMode="numeric"
            value={max}
            onChange={setMax}
          />
        </div>
      )}
      <SelectField label="Lasts" options={LENGTHS} value={lasts} onChange={setLasts} />
      <TextField
        label="Note"
        hint="Why, for whoever is on call next."
        maxLength={LONGEST_NOTE}
        value={note}
        onChange={setNote}
      />
    </Confirmation>
  );
}
