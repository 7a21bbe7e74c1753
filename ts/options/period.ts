// The options of a tier with `period`.
import { types } from "node:util";
import { native } from "../binary/native.js";
import type { Period } from "../types.js";
import type { Moment } from "../wire/request.js";
import { type Amount, amount } from "./amounts.js";
import { choice, type Given, LARGEST_WHOLE, list, text, whole } from "./read.js";

export const PERIOD_OPTIONS = ["period", "timeZone", "anchor", "overage", "thresholds"] as const;
type PeriodFields = Record<(typeof PERIOD_OPTIONS)[number], Given>;

const PERIODS = ["day", "week", "month", "year"] as const;
const ADJECTIVES: Readonly<Record<string, Period>> = {
  daily: "day",
  weekly: "week",
  monthly: "month",
  yearly: "year",
  annual: "year",
  annually: "year",
};

const DATE_FORM = 'Write a Date, or ISO text such as "2027-01-31" or "2027-01-31T09:30:00Z"';
/** Epoch seconds that are taken for milliseconds fall in the first weeks of 1970. */
const SECONDS_FOR_MILLISECONDS = [1e9, 1e10] as const;

const NO_ANCHOR: Moment = { time: Number.NaN, isLocal: false };
export const UTC = 0;

/** What a period has beside its length. A function gives each for one request or key. */
export interface PeriodSettings {
  anchor: Amount<unknown, Moment>;
  zone: Amount<unknown, number>;
  overage: Amount<unknown, number>;
  thresholds: number[];
}

export const DEFAULT_PERIOD = { anchor: NO_ANCHOR, zone: UTC, overage: 0, thresholds: [] };

export function readPeriod(given: Given): Period {
  const word = typeof given.value === "string" ? given.value.trim().toLowerCase() : "";
  if (Object.hasOwn(ADJECTIVES, word)) return ADJECTIVES[word] as Period;
  const single = word.replace(/^1\s*/, "") as Period;
  return PERIODS.includes(single)
    ? single
    : choice(given, PERIODS, '. For any other length, use window: "90d"');
}

export function readMoment(given: Given): Moment {
  const { value } = given;
  if (typeof value === "string") return given.parsed(() => native.parseMoment(value), DATE_FORM);
  if (typeof value === "number" || typeof value === "bigint")
    given.refuse("a number may be seconds or milliseconds", `${DATE_FORM}. For seconds, new Date(n * 1000)`);
  if (!types.isDate(value)) return given.refuse("it is not a date", DATE_FORM);
  const time = value.getTime();
  if (Number.isNaN(time)) given.refuse("it is an Invalid Date", DATE_FORM);
  if (time < native.EARLIEST || time > native.LATEST)
    given.refuse("it is not in the years 1 to 8999", DATE_FORM);
  return { time, isLocal: false };
}

/** A lookup that finds nothing must not move a customer to another period, so only `null` means the default. */
function orDefault<T>(fallback: T, read: (given: Given) => T): (given: Given) => T {
  return (given) => {
    if (given.value === undefined && given.code === "ERR_RATE_LIMIT_BAD_RESULT")
      given.refuse("the period would start on another day", "Return null for a client that has the default");
    return given.or(fallback, read);
  };
}

function readAnchor(given: Given): Moment {
  const anchor = readMoment(given);
  const [least, most] = SECONDS_FOR_MILLISECONDS;
  if (types.isDate(given.value) && anchor.time >= least && anchor.time < most && anchor.time % 60_000 !== 0)
    given.refuse(
      "it is a time early in 1970, as when seconds are taken for milliseconds",
      "Write new Date(n * 1000)",
    );
  return anchor;
}

/** By their names as they were given. There are about 600 zones, and any further spelling is read each time. */
const zones = new Map<unknown, number>();
const MOST_SPELLINGS = 2000;

function readZone(given: Given): number {
  const example = 'an IANA name such as "America/New_York" or "UTC"';
  const zone =
    zones.get(given.value) ??
    given.parsed(native.parseZone.bind(undefined, text(given, example)), `Write ${example}`);
  if (zones.size < MOST_SPELLINGS) zones.set(given.value, zone);
  return zone;
}

function readOverage(given: Given): number {
  const { value } = given;
  if (value === Number.POSITIVE_INFINITY || (typeof value === "string" && /^\s*infinity\s*$/i.test(value)))
    return LARGEST_WHOLE;
  return given.or(0, () => whole(given, "500 or Infinity"));
}

function readThreshold(given: Given, hasOverage: boolean): number {
  const example = 'Write a fraction of max, such as 0.8 or "80%"';
  const [, digits, percent] = /^\s*(\d*\.?\d+)\s*(%?)\s*$/.exec(String(given.value)) ?? [];
  const fraction = Number(percent ? `${digits}e-2` : digits);
  if (typeof given.value === "object" || !(fraction >= 1e-6))
    given.refuse("it is not a number above 0", example);
  if (fraction > 1 && !hasOverage) given.refuse("it is above max, and there is no overage", example);
  if (fraction > 10 && !percent) given.refuse("it could be a fraction or a percentage", example);
  return fraction <= 1000 ? fraction : given.refuse("it is over 1000 times max", example);
}

function readThresholds(given: Given, hasOverage: boolean): number[] {
  // A comma in "0,8" may be a decimal one. Either way, 0 is refused.
  const items = typeof given.value === "number" ? [given] : list(given, "thresholds: [0.8, 1]");
  const fractions = [...new Set(items.map((item) => readThreshold(item, hasOverage)))];
  if (fractions.length > native.MAX_THRESHOLDS)
    given.refuse("it has too many", `Give at most ${native.MAX_THRESHOLDS}`);
  return fractions.sort((a, b) => a - b);
}

/** As the engine takes it. The last term keeps 0.07 from being one part too few. */
export const inParts = (fraction: number): number => Math.floor(fraction * native.THRESHOLD_PARTS + 1e-3);

export function readPeriodSettings(options: PeriodFields): PeriodSettings {
  const overage = amount(options.overage, readOverage);
  const { thresholds } = options;
  const isEmpty = Array.isArray(thresholds.value) && thresholds.value.length === 0;
  return {
    anchor: amount(options.anchor, orDefault(NO_ANCHOR, readAnchor)),
    zone: amount(options.timeZone, orDefault(UTC, readZone)),
    overage,
    thresholds: thresholds.absent || isEmpty ? [] : readThresholds(thresholds, overage !== 0),
  };
}
