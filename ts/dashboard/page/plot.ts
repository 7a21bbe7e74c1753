// Draws stacked bars with uPlot, in the page's colours.
import uPlot from "uplot";
import { shortCount } from "./format.js";

export interface Bars {
  times: number[];
  stepMs: number;
  admitted: number[];
  refused: number[];
  /** A part of `admitted`. */
  wouldRefuse: number[];
  /** Steps above 0 are shaded. */
  inOutage: number[];
}

export interface Plot {
  draw(bars: Bars): void;
  /** Puts the cursor on a step, or takes it away. */
  point(step: number | undefined): void;
  destroy(): void;
}

const HEIGHT = 200;

const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
).flat();
const MINUTE_STEPS = [1, 2, 5, 10, 15, 30, 60, 180, 360, 720, 1440].map((minutes) => minutes * 60_000);

const clock = uPlot.fmtDate("{HH}:{mm}");
const day = uPlot.fmtDate("{MMM} {D}");
const tickText = (at: number): string => (clock(new Date(at)) === "00:00" ? day : clock)(new Date(at));

/** Each series is a running total, and the shorter ones are drawn over the taller. */
function stacked({ times, admitted, refused, wouldRefuse }: Bars): uPlot.AlignedData {
  const above = (parts: number[], height: (step: number) => number) =>
    parts.map((part, step) => (part > 0 ? height(step) : null));
  return [
    times,
    above(refused, (step) => (admitted[step] ?? 0) + (refused[step] ?? 0)),
    above(wouldRefuse, (step) => admitted[step] ?? 0),
    admitted.map((number, step) => number - (wouldRefuse[step] ?? 0)),
  ];
}

export function createPlot(
  parent: HTMLElement,
  first: Bars,
  onPoint: (step: number | undefined) => void,
): Plot {
  let bars = first;
  const colour = (name: string) => (): string => getComputedStyle(parent).getPropertyValue(`--${name}`);
  const series = (name: string): uPlot.Series => ({
    fill: colour(name),
    width: 0,
    points: { show: false },
    paths: uPlot.paths.bars?.({ size: [0.74, 48] }),
  });
  const font = `12px ${getComputedStyle(parent).fontFamily}`;
  const axis = { stroke: colour("muted"), font, ticks: { show: false } };

  function shadeOutages(chart: uPlot): void {
    const { ctx, bbox } = chart;
    ctx.save();
    ctx.fillStyle = colour("outage-band")();
    for (const at of bars.times.filter((_, step) => bars.inOutage[step])) {
      const edge = (side: number): number =>
        Math.round(chart.valToPos(at + (side * bars.stepMs) / 2, "x", true));
      ctx.fillRect(edge(-1), bbox.top, edge(1) - edge(-1), bbox.height);
    }
    ctx.restore();
  }

  const options: uPlot.Options = {
    width: parent.clientWidth,
    height: HEIGHT,
    ms: 1,
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    scales: {
      x: { range: (_, from, to) => [from - bars.stepMs / 2, to + bars.stepMs / 2] },
      y: { range: (_, __, most) => [0, Math.max(most * 1.05, 4)] },
    },
    axes: [
      {
        ...axis,
        size: 28,
        space: 64,
        incrs: MINUTE_STEPS,
        grid: { show: false },
        values: (_, all) => all.map((at) => (at > Math.max(...bars.times) ? "" : tickText(at))),
      },
      {
        ...axis,
        size: 46,
        space: 36,
        incrs: WHOLE_STEPS,
        grid: { stroke: colour("line"), width: 1 },
        values: (_, all) => all.map(shortCount),
      },
    ],
    series: [{}, series("refused"), series("shadow"), series("admitted")],
    hooks: { drawClear: [shadeOutages], setCursor: [({ cursor }) => onPoint(cursor.idx ?? undefined)] },
  };
  const chart = new uPlot(options, stacked(bars), parent);

  const resizing = new ResizeObserver(() => chart.setSize({ width: parent.clientWidth, height: HEIGHT }));
  resizing.observe(parent);
  const scheme = matchMedia("(prefers-color-scheme: dark)");
  const repaint = (): void => chart.redraw();
  scheme.addEventListener("change", repaint);

  return {
    draw(next) {
      bars = next;
      chart.setData(stacked(bars));
    },
    point(step) {
      const at = step === undefined ? undefined : bars.times[step];
      chart.setCursor(at === undefined ? { left: -10, top: -10 } : { left: chart.valToPos(at, "x"), top: 1 });
    },
    destroy() {
      resizing.disconnect();
      scheme.removeEventListener("change", repaint);
      chart.destroy();
    },
  };
}
