// The options of a tier with `period`.
import { native } from "../binary/native.js";
import type { Period, ThresholdEvent } from "../types.js";
import { type Amount, amount, isDerived } from "./amounts.js";
import { type Anchor, calendarOf, type NamedZone, readAnchor, readZone } from "./anchor.js";
import { choice, type Given, LARGEST_WHOLE, list, whole } from "./read.js";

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

type Threshold = ThresholdEvent["threshold"];

/** What a period has beside its length. A function gives each for one request or key. */
export interface PeriodSettings {
  anchor: Amount<unknown, Anchor | undefined>;
  zone: Amount<unknown, NamedZone | undefined>;
  overage: Amount<unknown, number>;
  thresholds: Threshold[];
}

export function readPeriod(given: Given): Period {
  const word = typeof given.value === "string" ? given.value.trim().toLowerCase() : "";
  if (Object.hasOwn(ADJECTIVES, word)) return ADJECTIVES[word] as Period;
  const single = word.replace(/^1\s*/, "") as Period;
  return PERIODS.includes(single)
    ? single
    : choice(given, PERIODS, '. For any other length, use window: "90d"');
}

/** A lookup that finds nothing must not move a customer to another period, so only `null` means the default. */
function orNone<T>(read: (given: Given) => T): (given: Given) => T | undefined {
  return (given) => {
    if (given.value === undefined && given.code === "ERR_RATE_LIMIT_BAD_RESULT")
      given.refuse("the period would start on another day", "Return null for a client that has the default");
    return given.or(undefined, read);
  };
}

function readOverage(given: Given): number {
  const { value } = given;
  if (value === Number.POSITIVE_INFINITY || (typeof value === "string" && /^\s*infinity\s*$/i.test(value)))
    return LARGEST_WHOLE;
  return given.or(0, () => whole(given, "500 or Infinity"));
}

function readThreshold(given: Given, hasOverage: boolean): Threshold {
  if (typeof given.value === "string" && given.value.trim().toLowerCase() === "refused") return "refused";
  const example = 'Write a fraction of max, such as 0.8 or "80%", or "refused"';
  const [, digits, percent] = /^\s*(\d*\.?\d+)\s*(%?)\s*$/.exec(String(given.value)) ?? [];
  const fraction = Number(percent ? `${digits}e-2` : digits);
  if (typeof given.value === "object" || !(fraction >= 1e-6))
    given.refuse("it is not a number above 0", example);
  if (fraction > 1 && !hasOverage) given.refuse("it is above max, and there is no overage", example);
  if (fraction > 10 && !percent) given.refuse("it could be a fraction or a percentage", example);
  return fraction <= 1000 ? fraction : given.refuse("it is over 1000 times max", example);
}

function readThresholds(given: Given, hasOverage: boolean): Threshold[] {
  // A comma in "0,8" may be a decimal one. Either way, 0 is refused.
  const items = typeof given.value === "number" ? [given] : list(given, "thresholds: [0.8, 1]");
  const thresholds = [...new Set(items.map((item) => readThreshold(item, hasOverage)))];
  if (thresholds.length > native.MAX_THRESHOLDS)
    given.refuse("it has too many", `Give at most ${native.MAX_THRESHOLDS}`);
  const rank = (each: Threshold): number => (each === "refused" ? Number.MAX_VALUE : each);
  return thresholds.sort((a, b) => rank(a) - rank(b));
}

/** As the engine takes it, with 0 for "refused". The last term keeps 0.07 from being one part too few. */
export const inParts = (threshold: Threshold): number =>
  threshold === "refused" ? 0 : Math.floor(threshold * native.THRESHOLD_PARTS + 1e-3);

export function readPeriodSettings(options: PeriodFields): PeriodSettings {
  const overage = amount(options.overage, readOverage);
  const { thresholds } = options;
  const isEmpty = Array.isArray(thresholds.value) && thresholds.value.length === 0;
  const anchor: PeriodSettings["anchor"] = amount(options.anchor, orNone(readAnchor));
  const zone: PeriodSettings["zone"] = amount(options.timeZone, orNone(readZone));
  // A fixed anchor that is wrong fails now, and not at the first check.
  if (!isDerived(anchor)) calendarOf(anchor, isDerived(zone) ? undefined : zone);
  return {
    anchor,
    zone,
    overage,
    thresholds: thresholds.absent || isEmpty ? [] : readThresholds(thresholds, overage !== 0),
  };
}
