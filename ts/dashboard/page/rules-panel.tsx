// The rules in force, a page at a time.
import type { Page, ShownRule } from "../protocol.js";
import { Pager, Search } from "./controls.js";
import { count } from "./format.js";
import { useIntents } from "./intents.js";
import { RuleTable } from "./rule-table.js";
import { isReadOnly } from "./settings.js";

interface RulesPanelProps {
  rules: Page<ShownRule>;
  filter: string;
  onFilter(text: string): void;
  onPage(page: number): void;
}

export function RulesPanel({ rules, filter, onFilter, onPage }: RulesPanelProps) {
  const { propose } = useIntents();
  return (
    <section id="rules" class="card" aria-label="Rules" tabindex={-1}>
      <div class="bar">
        <h2>
          Rules <span class="tally">{count(rules.total)}</span>
        </h2>
        <div class="tools">
          <Search label="Filter rules" value={filter} onInput={onFilter} />
          {!isReadOnly && (
            <button type="button" onClick={() => propose({ kind: "ban" })}>
              New rule
            </button>
          )}
        </div>
      </div>
      {rules.matching > 0 ? (
        <RuleTable rules={rules.rows} />
      ) : (
        <p class="empty">
          {rules.total > 0 ? "No rule matches." : "No bans, overrides or exemptions are in force."}
        </p>
      )}
      <Pager page={rules} onPage={onPage} />
    </section>
  );
}
