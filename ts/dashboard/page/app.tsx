// The whole page, and the state that its parts share.
import { useEffect, useMemo, useState } from "preact/hooks";
import type { Span } from "../protocol.js";
import { ChangeDialog } from "./change-dialog.js";
import type { Outcome } from "./changes.js";
import { ClientDialog } from "./client-dialog.js";
import { zoneName } from "./format.js";
import { Header } from "./header.js";
import { useKeptFocus, useSettled } from "./hooks.js";
import { type Change, IntentContext } from "./intents.js";
import { LimiterList } from "./limiter-list.js";
import { LimiterPanel } from "./limiter-panel.js";
import { Notice } from "./notice.js";
import { RulesPanel } from "./rules-panel.js";
import { TroubleBanner } from "./trouble-banner.js";
import { useOverview } from "./use-overview.js";
import { Verdict } from "./verdict.js";
import type { Who } from "./words.js";

export function App() {
  const [span, setSpan] = useState<Span>("15m");
  const [limiter, setLimiter] = useState<string>();
  const [ruleFilter, setRuleFilter] = useState("");
  const [rulePage, setRulePage] = useState(0);
  const [lookedUp, lookUp] = useState<Who>();
  const [change, propose] = useState<Change>();
  const [outcome, setOutcome] = useState<Outcome>();
  const [changesMade, setChangesMade] = useState(0);
  const [live, refresh] = useOverview({ span, limiter, ruleFilter: useSettled(ruleFilter), rulePage });
  const { figures, rules, trouble } = live;
  const intents = useMemo(() => ({ lookUp, propose }), []);
  useKeptFocus();

  // The first limiter on show stays there, even when another takes its rank.
  useEffect(() => setLimiter((chosen) => chosen ?? figures?.detail?.name), [figures]);

  function changed(result: Outcome): void {
    propose(undefined);
    setOutcome(result);
    setChangesMade((made) => made + 1);
    refresh();
  }

  function filterRules(text: string): void {
    setRuleFilter(text);
    setRulePage(0);
  }

  const notice = <Notice outcome={outcome} onUndone={changed} onDismiss={() => setOutcome(undefined)} />;
  return (
    <IntentContext.Provider value={intents}>
      <Header span={span} onSpan={setSpan} live={live} />
      <main>
        {trouble && (
          <TroubleBanner trouble={trouble} staleAt={live.areFiguresStale ? figures?.now : undefined} />
        )}
        {!figures && !trouble && <p class="card empty">Loading…</p>}
        {figures && !trouble && <Verdict figures={figures} onLimiter={setLimiter} onSpan={setSpan} />}
        {figures?.detail && (
          <div class={live.areFiguresStale ? "limiters stale" : "limiters"}>
            <LimiterList
              figures={figures}
              chosen={figures.limiters.find(({ name }) => name === limiter)?.name ?? figures.detail.name}
              onChoose={setLimiter}
            />
            <LimiterPanel figures={figures} detail={figures.detail} />
          </div>
        )}
        {rules && (
          <RulesPanel
            rules={rules}
            isStale={live.areRulesStale === true}
            filter={ruleFilter}
            onFilter={filterRules}
            onPage={setRulePage}
          />
        )}
      </main>
      <footer>
        Apps add their figures every 5 seconds. Clients' counts are estimates. Times are in {zoneName()}.
      </footer>
      {/* Nothing behind an open dialog can be pressed, so the notice goes inside it. */}
      {lookedUp ? (
        <ClientDialog who={lookedUp} changesMade={changesMade} onClose={() => lookUp(undefined)}>
          {notice}
        </ClientDialog>
      ) : (
        notice
      )}
      {change && (
        <ChangeDialog
          change={change}
          known={figures?.known ?? []}
          onDone={changed}
          onClose={() => propose(undefined)}
        />
      )}
    </IntentContext.Provider>
  );
}
