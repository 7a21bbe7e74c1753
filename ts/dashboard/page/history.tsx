// Who changed which rule, and when.
import type { Page, ShownChange } from "../protocol.js";
import { Pager } from "./controls.js";
import { count, exactTime, visible } from "./format.js";
import { ruleText } from "./words.js";

const VERBS: Record<ShownChange["action"], string> = {
  added: "Added the",
  replaced: "Replaced a rule with the",
  lifted: "Lifted the",
};

export function HistoryTable({ changes }: { changes: ShownChange[] }) {
  return (
    <table class="rows" aria-label="History">
      <thead>
        <tr>
          <th>By</th>
          <th>Change</th>
          <th>Note</th>
          <th>When</th>
        </tr>
      </thead>
      <tbody>
        {changes.map(({ at, author, action, rule }) => (
          <tr key={`${action} ${rule.id}`}>
            <th scope="row">{author ? <bdi>{visible(author)}</bdi> : <span class="muted">No name</span>}</th>
            <td class="wide">
              {VERBS[action]} {ruleText(rule)}
            </td>
            <td class="wide note">{rule.note && <bdi>{visible(rule.note)}</bdi>}</td>
            <td class="time corner muted">{exactTime(at)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export function HistoryPanel({
  history,
  onPage,
}: {
  history: Page<ShownChange>;
  onPage(page: number): void;
}) {
  const { total, matching, rows } = history;
  return (
    <section id="history" class="card" aria-label="History" tabindex={-1}>
      <div class="bar">
        <h2>
          History <span class="tally">{count(total)}</span>
        </h2>
        {matching < total && <span class="muted">Only changes that match the filter of the rules</span>}
      </div>
      {matching > 0 ? (
        <HistoryTable changes={rows} />
      ) : (
        <p class="empty">{total > 0 ? "No change matches." : "No change to a rule is recorded."}</p>
      )}
      <Pager page={history} onPage={onPage} />
    </section>
  );
}
