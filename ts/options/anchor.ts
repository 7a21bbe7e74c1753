// Where a client's periods start: `anchor` and `timeZone`, which are read apart and then checked together.
import { types } from "node:util";
import { native } from "../binary/native.js";
import { shown } from "../common/errors.js";
import type { Moment, PeriodTerms } from "../wire/request.js";
import { type Given, text } from "./read.js";

const DATE_FORM = 'Write a Date, or ISO text such as "2027-01-31" or "2027-01-31T09:30:00Z"';
/** Epoch seconds that are taken for milliseconds fall in the first months of 1970. */
const SECONDS_FOR_MILLISECONDS = [1e9, 1e10] as const;

/** The engine's number for the default zone. */
export const UTC = 0;
export const NO_ANCHOR: Moment = { time: Number.NaN, isLocal: false };

/** A zone that an option names, with the engine's number for it. */
export interface NamedZone {
  given: Given;
  name: string;
  number: number;
}

export interface Anchor {
  given: Given;
  starts: Moment;
  /** Set if the anchor is a billing system's own period. */
  ends?: Moment;
  /** Those that its texts name, as "2027-01-31T00:00+09:00[Asia/Tokyo]" does. */
  zones: NamedZone[];
}

/** `zone` is the name in the text's brackets, if it has them. */
export function readMoment(given: Given): Moment & { zone?: string | undefined } {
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

/** In epoch milliseconds. */
export const instantIn = (zone: number, { time, isLocal }: Moment): number =>
  isLocal ? native.localToInstant(time, zone) : time;

/** By their names as they were given. There are about 600 zones, and any further spelling is read each time. */
const zones = new Map<string, number>();
const MOST_SPELLINGS = 2000;
const ZONE_FORM = 'an IANA name such as "America/New_York" or "UTC"';

function zoneNamed(name: string, given: Given): NamedZone {
  const number = zones.get(name) ?? given.parsed(() => native.parseZone(name), `Write ${ZONE_FORM}`);
  if (zones.size < MOST_SPELLINGS) zones.set(name, number);
  return { given, name, number };
}

export const readZone = (given: Given): NamedZone => zoneNamed(text(given, ZONE_FORM), given);

function readInstantAnchor(given: Given): Anchor {
  const starts = readMoment(given);
  const [least, most] = SECONDS_FOR_MILLISECONDS;
  if (types.isDate(given.value) && starts.time >= least && starts.time < most)
    given.refuse(
      "it is a time early in 1970, as when seconds are taken for milliseconds",
      "Write new Date(n * 1000)",
    );
  return { given, starts, zones: starts.zone ? [zoneNamed(starts.zone, given)] : [] };
}

export function readAnchor(given: Given): Anchor {
  const { value } = given;
  if (typeof value !== "object" || value === null || types.isDate(value)) return readInstantAnchor(given);
  if (!("startsAt" in value || "endsAt" in value))
    given.refuse("it is not a date", `${DATE_FORM}, or { startsAt, endsAt } with two of those`);
  const bound = (name: string): Anchor => readInstantAnchor(given.part(`.${name}`, Reflect.get(value, name)));
  const [first, last] = [bound("startsAt"), bound("endsAt")];
  return { given, starts: first.starts, ends: last.starts, zones: [...first.zones, ...last.zones] };
}

/** The zone that `timeZone` and the anchor's texts agree on. */
function zoneOf(anchor: Anchor | undefined, timeZone: NamedZone | undefined): number {
  const first = timeZone ?? anchor?.zones[0];
  const other = anchor?.zones.find((zone) => zone.number !== first?.number);
  if (!first || !other) return first?.number ?? UTC;
  // The error is about a function's result, if just one of the two is that.
  const [culprit, rival] =
    first.given.code === other.given.code || other.given.code.endsWith("_RESULT")
      ? [other, first]
      : [first, other];
  return culprit.given.refuse(
    `${rival.given.name} names another zone, ${shown(rival.name)}`,
    "Name one zone in both, or leave it out of one",
  );
}

/** Both as the engine takes them. It refuses two zones, and bounds that do not end after they start. */
export function calendarOf(
  anchor: Anchor | undefined,
  timeZone: NamedZone | undefined,
): Pick<PeriodTerms, "anchor" | "zone"> {
  const zone = zoneOf(anchor, timeZone);
  if (!anchor?.ends) return { anchor: anchor?.starts ?? NO_ANCHOR, zone };
  const [time, ends] = [instantIn(zone, anchor.starts), instantIn(zone, anchor.ends)];
  if (ends <= time) {
    const [from, to] = [time, ends].map((each) => new Date(each).toISOString());
    anchor.given.refuse(
      `its endsAt, ${to}, is not after its startsAt, ${from}`,
      "Give the start and the end of the present billing period",
    );
  }
  return { anchor: { time, isLocal: false, ends }, zone };
}
