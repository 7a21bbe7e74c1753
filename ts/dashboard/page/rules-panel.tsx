// The rules in force, a page at a time.
import type { RulePage } from "../protocol.js";
import { Search } from "./controls.js";
import { count } from "./format.js";
import { useIntents } from "./intents.js";
import { RuleTable } from "./rule-table.js";
import { isReadOnly } from "./settings.js";

interface RulesPanelProps {
  rules: RulePage;
  isStale: boolean;
  filter: string;
  onFilter(text: string): void;
  onPage(page: number): void;
}

function Pager({ rules: { page, pageSize, matching }, onPage }: Pick<RulesPanelProps, "rules" | "onPage">) {
  const end = Math.min((page + 1) * pageSize, matching);
  // A button that is `disabled` would drop the focus.
  const turn = (text: string, to: number, isPossible: boolean) => (
    <button type="button" aria-disabled={!isPossible} onClick={() => isPossible && onPage(to)}>
      {text}
    </button>
  );
  return (
    <div class="bar ruled">
      <span class="muted">
        {count(page * pageSize + 1)} to {count(end)} of {count(matching)}
      </span>
      <div class="tools">
        {turn("Newer", page - 1, page > 0)}
        {turn("Older", page + 1, end < matching)}
      </div>
    </div>
  );
}

export function RulesPanel({ rules, isStale, filter, onFilter, onPage }: RulesPanelProps) {
  const { propose } = useIntents();
  return (
    <section class={isStale ? "card stale" : "card"} aria-label="Rules" tabindex={-1}>
      <div class="bar">
        <h2>
          Rules <span class="tally">{count(rules.total)}</span>
        </h2>
        <div class="tools">
          {(rules.total > 0 || filter) && <Search label="Filter rules" value={filter} onInput={onFilter} />}
          {!isReadOnly && (
            <button type="button" onClick={() => propose({ kind: "ban" })}>
              New rule
            </button>
          )}
        </div>
      </div>
      {rules.matching > 0 ? (
        <RuleTable rules={rules.rules} />
      ) : (
        <p class="empty">
          {rules.total > 0 ? "No rule matches." : "No bans, overrides or exemptions are in force."}
        </p>
      )}
      {rules.matching > rules.pageSize && <Pager rules={rules} onPage={onPage} />}
    </section>
  );
}
