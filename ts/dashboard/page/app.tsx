// The whole page, and the state that its parts share.
import { useEffect, useRef, useState } from "preact/hooks";
import type { Client, Figures } from "../protocol.js";
import { ChangeDialog } from "./change-dialog.js";
import type { Outcome } from "./changes.js";
import { ClientDialog } from "./client-dialog.js";
import { setStoreTime } from "./clock.js";
import { zoneName } from "./format.js";
import { Header } from "./header.js";
import { HistoryPanel } from "./history.js";
import { useKeptFocus, useSettled } from "./hooks.js";
import { type Change, IntentContext, type Intents } from "./intents.js";
import { LimiterList } from "./limiter-list.js";
import { LimiterPanel } from "./limiter-panel.js";
import { Notices, useOutcomes } from "./notice.js";
import { usePlace } from "./place.js";
import { RulesPanel } from "./rules-panel.js";
import { Summary } from "./summary.js";
import { TroubleBanner, troubleOf } from "./trouble-banner.js";
import { usePolled } from "./use-polled.js";

/** Figures that could not be read again. They keep what was counted, and no longer say who is refused now. */
function aged(figures: Figures): Figures {
  const { refusals, detail } = figures;
  const past = (client: Client): Client => ({ ...client, isRefusedNow: false });
  return {
    ...figures,
    refusals: refusals.map((row) => ({ ...row, client: past(row.client) })),
    detail: detail && { ...detail, mostRefused: detail.mostRefused.map(past) },
  };
}

export function App() {
  const [{ span, limiter, who, client }, move] = usePlace();
  const [list, setList] = useState({ filter: "", rulePage: 0, historyPage: 0 });
  const [change, setChange] = useState<Change & { madeIn: string | undefined }>();
  const [changesMade, setChangesMade] = useState(0);
  const outcomes = useOutcomes();
  const { filter, ...pages } = list;
  const polled = usePolled(
    "overview",
    { span, limiter, ruleFilter: useSettled(filter), ...pages },
    changesMade,
  );
  const trouble = troubleOf(polled);
  const overview = trouble?.kind === "denied" || trouble?.kind === "origin" ? undefined : polled.answer;
  const lastFigures = useRef<Figures>(undefined);
  lastFigures.current = overview && (overview.figures ?? lastFigures.current);
  const figures = trouble && lastFigures.current ? aged(lastFigures.current) : lastFigures.current;
  if (figures) setStoreTime(figures.now);
  const isDown = polled.failure !== undefined;
  useKeptFocus();

  // The first limiter on show stays there, even when another takes its rank.
  const first = figures?.detail?.name;
  useEffect(() => {
    if (limiter === undefined && first !== undefined) move({ limiter: first });
  }, [first, limiter]);

  const intents: Intents = {
    lookUp: (who) => move({ who, client: undefined }),
    propose: (change) => setChange({ ...change, madeIn: client }),
    show: move,
  };

  function report(outcome: Outcome): void {
    outcomes.add(outcome);
    setChangesMade((made) => made + 1);
  }

  // Nothing behind an open dialog can be pressed, so a client's notices go inside its dialog.
  const notices = (
    <Notices
      outcomes={who ? outcomes.of(client) : outcomes.latest}
      isDown={isDown}
      onOutcome={report}
      onDismiss={outcomes.dismiss}
    />
  );
  return (
    <IntentContext.Provider value={intents}>
      <Header
        span={span}
        state={trouble ? "Not live" : overview ? "Live" : "Connecting"}
        isDown={isDown}
        hasControls={overview !== undefined}
      />
      <main>
        {trouble && <TroubleBanner trouble={trouble} oldAt={figures?.now} />}
        {!overview && !trouble && <p class="card empty">Loading…</p>}
        {overview && (
          // Every control in here needs the server and Redis, so all are off together.
          <fieldset disabled={isDown} class={isDown ? "panels stale" : "panels"}>
            {figures && (
              <div class={trouble ? "panels stale" : "panels"}>
                <Summary figures={figures} switchedOff={overview.switchedOff} isOld={trouble !== undefined} />
                {figures.detail && (
                  <div class="limiters">
                    <LimiterList
                      figures={figures}
                      switchedOff={overview.switchedOff}
                      chosen={figures.detail.name}
                    />
                    <LimiterPanel
                      figures={figures}
                      detail={figures.detail}
                      switchedOff={overview.switchedOff}
                    />
                  </div>
                )}
              </div>
            )}
            <RulesPanel
              rules={overview.rules}
              filter={filter}
              onFilter={(filter) => setList({ filter, rulePage: 0, historyPage: 0 })}
              onPage={(rulePage) => setList({ ...list, rulePage })}
            />
            <HistoryPanel
              history={overview.history}
              onPage={(historyPage) => setList({ ...list, historyPage })}
            />
          </fieldset>
        )}
      </main>
      <footer>
        Apps add their figures every 5 seconds. Clients' counts are estimates. Times are in {zoneName()}.
      </footer>
      {who ? (
        <ClientDialog key={who.id} who={who} span={span} changesMade={changesMade}>
          {notices}
        </ClientDialog>
      ) : (
        notices
      )}
      {change && (
        <ChangeDialog
          change={change}
          known={figures?.known ?? []}
          onDone={(outcome) => {
            // A slow change may end when another dialog is open.
            setChange((open) => (open === change ? undefined : open));
            report({ ...outcome, client: change.madeIn ?? outcome.client });
          }}
          onClose={() => setChange((open) => (open === change ? undefined : open))}
        />
      )}
    </IntentContext.Provider>
  );
}
