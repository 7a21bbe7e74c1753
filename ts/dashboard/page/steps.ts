// Reads time out of a series' steps.
import type { Figures } from "../protocol.js";
import { time } from "./format.js";

export const MINUTE_MS = 60_000;

export const isByMinute = ({ stepMs }: Figures): boolean => stepMs === MINUTE_MS;

/** What began in the first step may have begun before it. A step of an hour gives only a rough start. */
export function since(firstAt: number, figures: Figures): string {
  if (firstAt <= (figures.times[0] ?? 0)) return `${time(firstAt)} or earlier`;
  return isByMinute(figures) ? time(firstAt) : `the hour from ${time(firstAt)}`;
}

/** When the step ended. The last step ends when the figures were read. */
export const until = (lastAt: number, { stepMs, now }: Figures): string =>
  time(Math.min(lastAt + stepMs, now));

/** The stretches in which `counts` is above 0, such as "14:02 to 14:05". */
export function stretches(counts: number[], figures: Figures): string[] {
  const starts = figures.times.filter((_, step) => counts[step] && !counts[step - 1]);
  const ends = figures.times.filter((_, step) => counts[step] && !counts[step + 1]);
  return starts.map((start, place) => `${time(start)} to ${time((ends[place] ?? start) + figures.stepMs)}`);
}
