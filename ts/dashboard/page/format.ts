// Numbers and times as the page writes them. Times are in the browser's zone.
import type { Span } from "../protocol.js";
import { storeTime } from "./clock.js";

export const SPAN_NAMES: Record<Span, string> = { "15m": "15 minutes", "1h": "hour", "2d": "two days" };

const exact = new Intl.NumberFormat("en-US");
const rounded = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" } as const;
const timeOnly = new Intl.DateTimeFormat("en-US", clock);
const dayAndTime = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric", ...clock });
const withSeconds = new Intl.DateTimeFormat("en-US", { ...clock, second: "2-digit" });

export const sum = (numbers: number[]): number => numbers.reduce((all, number) => all + number, 0);
export const count = (number: number): string => exact.format(number);
export const shortCount = (number: number): string => rounded.format(number);
export const plural = (number: number, noun: string): string =>
  `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function percent(part: number, whole: number): string {
  const share = whole === 0 ? 0 : (100 * part) / whole;
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && share < 100 ? ">99.9%" : `${Number(share.toFixed(1))}%`;
}

const isToday = (at: number): boolean => new Date(at).toDateString() === new Date(storeTime()).toDateString();

/** With the day, unless that is today. */
export const time = (at: number): string => (isToday(at) ? timeOnly : dayAndTime).format(at);
/** The same, with the second if it is today. */
export const exactTime = (at: number): string => (isToday(at) ? withSeconds : dayAndTime).format(at);

export const zoneName = (): string => timeOnly.resolvedOptions().timeZone;

/** Its two largest units, such as "1h 5m". */
export function length(ms: number): string {
  const seconds = Math.max(Math.ceil(ms / 1000), 1);
  const whole = seconds < 600 ? seconds : Math.round(seconds / 60) * 60;
  const units = { d: whole / 86_400, h: (whole / 3600) % 24, m: (whole / 60) % 60, s: whole % 60 };
  return Object.entries(units)
    .filter(([, amount]) => amount >= 1)
    .slice(0, 2)
    .map(([unit, amount]) => Math.floor(amount) + unit)
    .join(" ");
}

/** Shows the characters that would hide or reorder text. */
export const visible = (text: string): string =>
  text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, (unit) => `\\u{${unit.charCodeAt(0).toString(16)}}`);

/** The first eight digits tell digests apart. */
export const shortId = (id: string): string =>
  /^#[\da-f]{32}$/.test(id) ? `${id.slice(0, 9)}…` : visible(id);
