// A limiter's chart, under totals that are its legend. They show one step while the cursor is on it.
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Figures, LimiterDetail } from "../protocol.js";
import { count, SPAN_NAMES, sum, time } from "./format.js";
import { type Bars, createPlot, type Plot } from "./plot.js";
import { isByMinute } from "./steps.js";

export function Chart({ figures, detail }: { figures: Figures; detail: LimiterDetail }) {
  const { times, stepMs } = figures;
  const { admitted, refused, wouldRefuse } = detail;
  const inOutage = detail.outageAdmitted.map((number, step) => number + (detail.outageRefused[step] ?? 0));
  const bars: Bars = { times, stepMs, admitted, refused, wouldRefuse, inOutage };
  const parent = useRef<HTMLDivElement>(null);
  const plot = useRef<Plot>(null);
  const [step, setStep] = useState<number>();

  useLayoutEffect(() => {
    plot.current = createPlot(parent.current as HTMLElement, bars, setStep);
    return plot.current.destroy;
  }, []);
  useLayoutEffect(() => plot.current?.draw(bars), [detail]);

  const last = times.length - 1;
  function move(event: KeyboardEvent): void {
    const from = step ?? last + 1;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    plot.current?.point(Math.min(Math.max(to, 0), last));
  }

  const at = step === undefined ? undefined : times[step];
  const period =
    at === undefined ? `Last ${SPAN_NAMES[figures.span]}` : `${time(at)} to ${time(at + stepMs)}`;
  const totals = [
    { name: "Admitted", style: "admitted", counts: admitted, isShown: true },
    { name: "Refused", style: "refused", counts: refused, isShown: true },
    { name: "Would refuse", style: "shadow", counts: wouldRefuse, isShown: sum(wouldRefuse) > 0 },
    { name: "Without Redis", style: "outage", counts: inOutage, isShown: sum(inOutage) > 0 },
  ]
    .filter(({ isShown }) => isShown)
    .map((total) => ({
      ...total,
      text: count(step === undefined ? sum(total.counts) : (total.counts[step] ?? 0)),
    }));
  return (
    <div class="chart">
      <div class="legend">
        <dl>
          {totals.map(({ name, style, text }) => (
            <div key={name}>
              <dt class={style}>{name}</dt>
              <dd>{text}</dd>
            </div>
          ))}
        </dl>
        <small>
          {period}
          {at === undefined && `, by the ${isByMinute(figures) ? "minute" : "hour"}`}
        </small>
      </div>
      <div
        ref={parent}
        class="plot"
        role="slider"
        tabIndex={0}
        aria-label="Chart of checks. The arrow keys move through time"
        aria-valuemin={0}
        aria-valuemax={last}
        aria-valuenow={step ?? last}
        aria-valuetext={`${period}: ${totals.map(({ name, text }) => `${name} ${text}`).join(", ")}`}
        onKeyDown={move}
        onBlur={() => plot.current?.point(undefined)}
      />
    </div>
  );
}
