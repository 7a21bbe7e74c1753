// Asks for a ban, an exemption or an override.
import { useState } from "preact/hooks";
import type { KnownLimiter, RuleInput, RuleType } from "../protocol.js";
import { addRule } from "./changes.js";
import { ACTIONS } from "./client-cells.js";
import { Confirmation, type DialogCallbacks } from "./confirmation.js";
import { Segments, SelectField, TextField } from "./controls.js";
import { visible } from "./format.js";
import type { Subject } from "./intents.js";
import { nameOf, scopeText } from "./words.js";

const TYPES = { ban: ACTIONS.ban, exempt: ACTIONS.exempt, override: ACTIONS.override };
const LENGTHS: [string, string][] = [
  ["15m", "15 minutes"],
  ["1h", "1 hour"],
  ["6h", "6 hours"],
  ["1d", "1 day"],
  ["7d", "7 days"],
  ["30d", "30 days"],
  ["", "Until it is lifted"],
];
const LONGEST_NOTE = 200;

function effectOf(rule: RuleInput, name: string): string {
  const what = {
    ban: "will be refused",
    exempt: "will be admitted with no limit",
    override: `will have a max of ${rule.max ?? "…"}`,
  };
  const length = LENGTHS.find(([value]) => value === rule.for)?.[1];
  const scope = scopeText(rule.limiter) + (rule.tier ? `, tier ${visible(rule.tier)}` : "");
  return `${name} ${what[rule.type]} under ${scope}, ${length ? `for ${length}` : "until the rule is lifted"}.`;
}

interface RuleFormProps extends Subject, DialogCallbacks {
  kind: RuleType;
  known: KnownLimiter[];
}

export function RuleForm({ kind, who, known, onDone, onClose, ...first }: RuleFormProps) {
  const [type, setType] = useState(kind);
  const [typed, setTyped] = useState("");
  const [limiter, setLimiter] = useState(first.limiter ?? "");
  const [chosenTier, setTier] = useState(first.tier);
  const [max, setMax] = useState("");
  const [lasts, setLasts] = useState("1h");
  const [note, setNote] = useState("");

  const tiers = known.find(({ name }) => name === limiter.trim())?.tiers ?? [];
  const tier = tiers.length > 1 ? (tiers.find((name) => name === chosenTier) ?? tiers[0]) : undefined;
  const client = who?.id ?? (typed.trim() || undefined);
  const rule: RuleInput = {
    type,
    ...(client === undefined ? { everyone: true } : { client }),
    ...(type === "override" && { tier, max: max.replace(/[,\s]/g, "") || undefined }),
    limiter: limiter.trim() || undefined,
    for: lasts || undefined,
    note: note.trim() || undefined,
  };
  const nobody = type === "ban" ? "The client" : "Everyone";
  return (
    <Confirmation
      title={who ? `${TYPES[type]} ${nameOf(who)}` : "New rule"}
      subtitle={who?.label && visible(who.id)}
      effect={effectOf(rule, client === undefined ? nobody : nameOf(who ?? { id: client }))}
      verb={TYPES[type]}
      isDangerous={type === "ban"}
      perform={() => addRule(rule, who?.label)}
      onDone={onDone}
      onClose={onClose}
    >
      {!who && <Segments label="Type" options={TYPES} value={type} onChange={setType} />}
      {!who && (
        <TextField
          label="Client"
          hint={`A key, an address, or a range such as 10.0.0.0/8.${type === "ban" ? "" : " Leave it empty for everyone."}`}
          required={type === "ban"}
          value={typed}
          onChange={setTyped}
        />
      )}
      <TextField
        label="Limiter"
        hint={
          {
            ban: "Leave it empty for every limiter.",
            exempt: "For an address, leave it empty for every limiter.",
            override: undefined,
          }[type]
        }
        required={type === "override"}
        suggestions={known.map(({ name }) => name)}
        value={limiter}
        onChange={setLimiter}
      />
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
          <TextField label="New max" required inputMode="numeric" value={max} onChange={setMax} />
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
