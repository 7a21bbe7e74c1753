// Reads time out of a series' steps.
import type { Figures } from "../protocol.js";
import { time } from "./format.js";

const MINUTE_MS = 60_000;

export const isByMinute = ({ stepMs }: Figures): boolean => stepMs === MINUTE_MS;

/** The last step has only just begun, so the one before it counts too. An hour is too long to call "now". */
export const isNow = (at: number, figures: Figures): boolean =>
  isByMinute(figures) && figures.now - at < 2 * MINUTE_MS;

/** What began in the first step may have begun before it. */
export const since = (firstAt: number, { times }: Figures): string =>
  firstAt === times[0] ? `${time(firstAt)} or earlier` : time(firstAt);

/** "now", or when the step ended. */
export function until(lastAt: number, figures: Figures): string {
  const end = lastAt + figures.stepMs;
  if (isNow(lastAt, figures)) return "now";
  return end > figures.now ? "this hour" : time(end);
}

/** The stretches in which `counts` is above 0, such as "14:02 to 14:05". */
export function stretches(counts: number[], figures: Figures): string[] {
  const starts = figures.times.filter((_, step) => counts[step] && !counts[step - 1]);
  const ends = figures.times.filter((_, step) => counts[step] && !counts[step + 1]);
  return starts.map((start, place) => `${time(start)} to ${time((ends[place] ?? start) + figures.stepMs)}`);
}
