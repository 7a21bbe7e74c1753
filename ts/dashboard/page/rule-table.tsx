// Rules, each with a way to lift it.
import type { ShownRule } from "../protocol.js";
import { ActionsHeading, ClientLink, RuleBadge } from "./client-cells.js";
import { count, time, visible } from "./format.js";
import { useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";
import { byText, ruleText, whoIn } from "./words.js";

function Row({ rule }: { rule: ShownRule }) {
  const { propose } = useIntents();
  const { type, limiter, tier, max, note, author, addedAt, endsAt } = rule;
  const who = whoIn(rule);
  return (
    <tr>
      <th scope="row">{who ? <ClientLink who={who} /> : "Everyone"}</th>
      <td class="wide">
        <RuleBadge type={type ?? "unknown"} /> {max !== undefined && <strong>limit {count(max)} </strong>}
        <span class="muted">under</span> {limiter ? <bdi>{visible(limiter)}</bdi> : "every limiter"}
        {tier && <span class="muted">, tier {visible(tier)}</span>}
      </td>
      <td class="wide note">{note && <bdi>{visible(note)}</bdi>}</td>
      <td class="wide muted" title={`Rule ${rule.id}`}>
        <span class="narrow">Added at </span>
        {time(addedAt)}
        <bdi>{byText(author)}</bdi>
      </td>
      <td class="time">{endsAt ? `Until ${time(endsAt)}` : "Until lifted"}</td>
      <td class="corner">
        {!isReadOnly && (
          <div class="actions">
            <button
              type="button"
              aria-label={`Lift the ${ruleText(rule)}`}
              onClick={() => propose({ kind: "lift", rule })}
            >
              Lift
            </button>
          </div>
        )}
      </td>
    </tr>
  );
}

export function RuleTable({ rules }: { rules: ShownRule[] }) {
  return (
    <table class="rows" aria-label="Rules">
      <thead>
        <tr>
          <th>Who</th>
          <th>Rule</th>
          <th>Note</th>
          <th>Added</th>
          <th>End</th>
          <ActionsHeading />
        </tr>
      </thead>
      <tbody>
        {rules.map((rule) => (
          <Row key={rule.id} rule={rule} />
        ))}
      </tbody>
    </table>
  );
}
