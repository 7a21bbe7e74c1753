// Periods against Temporal, which shares no code and no zone data with the calendar that the package uses.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Temporal } from "@js-temporal/polyfill";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import fc from "fast-check";
import { stderrOf } from "../support/kit.mjs";
import { SEED, sweep } from "../support/sweep.mjs";

let now = 0;
const store = memoryStore({ clock: () => now });

/** The start and the end of the period that `time` falls in. */
async function spanAt(time, options) {
  now = new Date(time).getTime();
  const [{ startsAt, resetsAt }] = await createLimiter({ name: "a", max: 1, store, ...options }).usage("a");
  return [startsAt, resetsAt].map((date) => date.toISOString().replace(":00.000Z", "Z"));
}

// Among them are zones that change their clocks at midnight, by half an hour, and by a whole day.
const ZONES = [
  "UTC",
  "Europe/Berlin",
  "America/New_York",
  "America/Sao_Paulo",
  "America/Havana",
  "Asia/Kathmandu",
  "Australia/Lord_Howe",
  "Pacific/Apia",
  "Asia/Beirut",
];

function expectedSpan(time, { period, anchor, timeZone }) {
  const instant = anchor instanceof Date && Temporal.Instant.fromEpochMilliseconds(anchor.getTime());
  const origin = instant
    ? instant.toZonedDateTimeISO(timeZone).toPlainDateTime()
    : Temporal.PlainDateTime.from(anchor ?? "1996-01-01");
  const start = (n) =>
    (instant && n === 0 ? instant : origin.add({ [`${period}s`]: n }).toZonedDateTime(timeZone))
      .epochMilliseconds;
  let n =
    Math.floor((time - start(0)) / 86_400_000 / { day: 1, week: 7, month: 30.44, year: 365.25 }[period]) - 2;
  while (start(n + 1) <= time) n++;
  return [start(n), start(n + 1)];
}

test("a period starts and ends where Temporal says, for any anchor, zone and time", async () => {
  const anyTime = fc.integer({ min: Date.UTC(2005, 0, 1), max: Date.UTC(2024, 0, 1) });
  const local = fc
    .tuple(
      fc.integer({ min: 2004, max: 2025 }),
      fc.integer({ min: 1, max: 12 }),
      fc.constantFrom(1, 15, 28, 29, 30, 31),
      fc.constantFrom(0, 0, 1, 2, 23),
      fc.constantFrom(0, 30),
    )
    .map(([year, month, day, hour, minute]) =>
      Temporal.PlainDateTime.from({ year, month, day, hour, minute }).toString(),
    );
  const options = fc.record({
    period: fc.constantFrom("day", "day", "week", "month", "year"),
    timeZone: fc.constantFrom(...ZONES),
    anchor: fc.oneof(
      fc.constant(undefined),
      local,
      anyTime.map((time) => new Date(time)),
    ),
  });
  const property = async (options, drawn, isNearChange) => {
    const zoned = Temporal.Instant.fromEpochMilliseconds(drawn).toZonedDateTimeISO(options.timeZone);
    const change = zoned.getTimeZoneTransition("previous");
    const time = isNearChange && change?.year > 2000 ? change.epochMilliseconds : drawn;
    const [starts, ends] = expectedSpan(time, options);
    for (const each of [time, starts - 1, starts, ends - 1, ends])
      assert.deepEqual((await spanAt(each, options)).map(Date.parse), expectedSpan(each, options));
  };
  await fc.assert(fc.asyncProperty(options, anyTime, fc.boolean(), property), {
    seed: SEED,
    numRuns: sweep(300, 6000),
  });
});

for (const [what, time, options, span] of [
  [
    "31 January gives 28 February",
    "2027-02-10",
    { period: "month", anchor: "2027-01-31" },
    ["2027-01-31T00:00Z", "2027-02-28T00:00Z"],
  ],
  [
    "and then 31 March",
    "2027-02-28",
    { period: "month", anchor: "2027-01-31" },
    ["2027-02-28T00:00Z", "2027-03-31T00:00Z"],
  ],
  [
    "a leap year has 29 February",
    "2028-02-28",
    { period: "month", anchor: "2027-01-31" },
    ["2028-01-31T00:00Z", "2028-02-29T00:00Z"],
  ],
  [
    "a year from 29 February",
    "2031-03-01",
    { period: "year", anchor: "2028-02-29" },
    ["2031-02-28T00:00Z", "2032-02-29T00:00Z"],
  ],
  [
    "an anchor in the future",
    "2027-03-01",
    { period: "month", anchor: "2030-08-31" },
    ["2027-02-28T00:00Z", "2027-03-31T00:00Z"],
  ],
  ["a week starts on Monday", "2027-01-03", { period: "week" }, ["2026-12-28T00:00Z", "2027-01-04T00:00Z"]],
  [
    "a day with no midnight",
    "2018-11-04T12:00Z",
    { period: "day", timeZone: "America/Sao_Paulo" },
    ["2018-11-04T03:00Z", "2018-11-05T02:00Z"],
  ],
  [
    "a day with two",
    "2023-11-05T05:00Z",
    { period: "day", timeZone: "America/Havana" },
    ["2023-11-05T04:00Z", "2023-11-06T05:00Z"],
  ],
  [
    "a day that was skipped",
    "2011-12-30T10:00Z",
    { period: "day", timeZone: "Pacific/Apia" },
    ["2011-12-30T10:00Z", "2011-12-31T10:00Z"],
  ],
])
  test(what, async () => assert.deepEqual(await spanAt(time, options), span));

test("dates, zones and periods as people type them give what the clean form gives", async () => {
  const clean = { period: "month", timeZone: "America/New_York", anchor: "2027-01-31T09:30:00" };
  for (const [name, forms] of Object.entries({
    period: ["Month", " month ", "monthly", "1 month", "MONTHLY"],
    timeZone: ["america/new_york", " America/New York\n", "US/Eastern", () => "America/New_York"],
    anchor: [
      "2027-01-31 14:30:00 UTC",
      "2027-01-31 15:30:00 +0100",
      " 2027-01-31 09:30 ",
      "2027-01-31t09:30",
      "2027-01-31 14:30:00+00",
      "2027-01-31T14:30:00.000Z",
      "2027-01-31T15:30+0100",
      "2027-01-31T09:30[America/New_York]",
      new Date("2027-01-31T14:30Z"),
      async () => "2026-10-31T09:30",
    ],
  })) {
    for (const form of forms)
      assert.deepEqual(
        await spanAt("2027-03-20", { ...clean, [name]: form }),
        ["2027-02-28T14:30Z", "2027-03-31T13:30Z"],
        String(form),
      );
  }
});

test("a bad date, zone, threshold or pair is refused with its cause and a right form", (t) => {
  stderrOf(t);
  const window = { period: undefined, window: "1m" };
  for (const [options, option, message] of [
    [{ anchor: 1_800_000_000 }, "anchor", /seconds or milliseconds.*"2027-01-31"/],
    [{ anchor: "1800000000000" }, "anchor", /seconds or milliseconds/],
    [{ anchor: new Date(1_800_000_123) }, "anchor", /seconds are taken for milliseconds/],
    [{ anchor: "01/02/2027" }, "anchor", /can be read in two ways/],
    [{ anchor: "2027-02-30" }, "anchor", /no such date/],
    [{ anchor: "2027-01-31 9am" }, "anchor", /not an ISO time/],
    [{ anchor: "Jan 31, 2027" }, "anchor", /not an ISO date/],
    [{ anchor: "" }, "anchor", /not an ISO date/],
    [{ anchor: new Date("x") }, "anchor", /Invalid Date/],
    [{ anchor: new Date(8e15) }, "anchor", /years 1 to 8999/],
    [{ timeZone: "Berlin" }, "timeZone", /no IANA time zone.*"America\/New_York"/],
    [{ timeZone: "+02:00" }, "timeZone", /summer time/],
    [{ timeZone: "EST" }, "timeZone", /summer time/],
    [{ timezone: "UTC" }, "timezone", /Use timeZone/],
    [{ period: "30d" }, "period", /"month".*window/],
    [{ thresholds: [80] }, "thresholds[0]", /above max.*0\.8 or "80%"/],
    [{ thresholds: [80], overage: 5 }, "thresholds[0]", /a fraction or a percentage/],
    [{ thresholds: "0,8" }, "thresholds[0]", /above 0/],
    [{ thresholds: [1, 2, 3, 4, 5, 6, 7, 8, 9].map((n) => n / 10) }, "thresholds", /at most 8/],
    [{ overage: -1 }, "overage", /500 or Infinity/],
    [{ onThreshold() {} }, "onThreshold", /no tier has thresholds/],
    [{ window: "1m" }, "window", /period is set too/],
    [{ algorithm: "sliding-window" }, "algorithm", /period is set too/],
    [{ burst: 5 }, "burst", /period is set too/],
    [{ lease: true }, "lease", /period is set too/],
    [{ concurrent: 2, max: undefined }, "period", /concurrent is set too/],
    ...["anchor", "timeZone", "overage", "thresholds"].map((name) => [
      { ...window, [name]: 1 },
      name,
      /only a period/,
    ]),
    [{ ...window, window: "1 month" }, "window", /number of days.*period: "month".*"30d"/],
    [{ ...window, window: "1y" }, "window", /period: "year"/],
    [
      {
        period: undefined,
        max: undefined,
        limits: ["1s", "1m"].map((window) => ({ name: "a", window, max: 1 })),
      },
      "limits[0].name",
      /that name too/,
    ],
    [
      { period: undefined, max: undefined, limits: [{ name: "a b", period: "day", max: 1 }] },
      "limits[0].name",
      /one word/,
    ],
  ]) {
    assert.throws(() => createLimiter({ name: "a", period: "month", max: 5, store, ...options }), {
      option,
      message,
    });
  }
});
