// Every limiter with traffic, each with a small chart.
import { useState } from "preact/hooks";
import type { Figures, LimiterSummary, ShownRule } from "../protocol.js";
import { Search } from "./controls.js";
import { shortCount, sum, visible } from "./format.js";
import { useIntents } from "./intents.js";

/** A shorter list is read faster than it is filtered. */
const FILTER_FROM = 8;

function Sparkline({ admitted, refused }: LimiterSummary) {
  const totals = admitted.map((number, step) => number + (refused[step] ?? 0));
  const most = Math.max(...totals, 1);
  const scaled = (number = 0): string => (number / most).toFixed(3);
  const bars = (heights: number[], floors: number[] = []): string =>
    heights
      .map((height, step) => `M${step} 1m0 -${scaled(floors[step])}v-${scaled(height)}h.8v${scaled(height)}z`)
      .join("");
  return (
    <svg viewBox={`0 0 ${totals.length} 1`} preserveAspectRatio="none" aria-hidden="true">
      <path class="refused" d={bars(refused, admitted)} />
      <path class="admitted" d={bars(admitted)} />
    </svg>
  );
}

function Totals({ admitted, refused, wouldRefuse }: LimiterSummary) {
  if (sum(refused) > 0) return <small class="refused">{shortCount(sum(refused))} refused</small>;
  if (wouldRefuse > 0) return <small class="shadow">would refuse {shortCount(wouldRefuse)}</small>;
  return <small>{shortCount(sum(admitted))} admitted</small>;
}

/** The list is one stop for Tab, and the arrow keys move in it. */
function moveFocus(event: KeyboardEvent): void {
  const button = event.currentTarget as HTMLElement;
  const next = { ArrowDown: button.nextElementSibling, ArrowUp: button.previousElementSibling }[event.key];
  if (!(next instanceof HTMLElement)) return;
  event.preventDefault();
  next.focus();
  next.click();
}

interface LimiterListProps {
  figures: Figures;
  switchedOff: ShownRule[];
  chosen: string;
}

export function LimiterList({ figures: { limiters }, switchedOff, chosen }: LimiterListProps) {
  const { show } = useIntents();
  const [filter, setFilter] = useState("");
  const shown = limiters.filter(({ name }) => name.toLowerCase().includes(filter.trim().toLowerCase()));
  const tabStop = shown.find(({ name }) => name === chosen) ?? shown[0];
  return (
    <nav id="limiters" class="card limiter-list" aria-label="Limiters" tabindex={-1}>
      <div class="bar">
        <h2>
          Limiters <span class="tally">{limiters.length}</span>
        </h2>
        {(limiters.length >= FILTER_FROM || filter) && (
          <Search label="Filter limiters" value={filter} onInput={setFilter} />
        )}
      </div>
      <div class="choices">
        {shown.map((limiter) => (
          <button
            type="button"
            key={limiter.name}
            aria-current={limiter.name === chosen}
            tabindex={limiter === tabStop ? 0 : -1}
            onClick={() => show({ limiter: limiter.name })}
            onKeyDown={moveFocus}
          >
            <span>
              <bdi>{visible(limiter.name)}</bdi>{" "}
              {switchedOff.some((rule) => rule.limiter === limiter.name) && (
                <span class="badge off">off</span>
              )}
            </span>
            <Totals {...limiter} />
            <Sparkline {...limiter} />
          </button>
        ))}
      </div>
      {shown.length === 0 && <p class="empty">No limiter has that in its name.</p>}
    </nav>
  );
}
