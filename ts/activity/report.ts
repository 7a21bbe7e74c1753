// Sums up the archive for a span of time.
import { ActionFailed, fewAtOnce } from "../admin/actions.js";
import { unavailable } from "../errors.js";
import { argument, duration, fields, label } from "../options/read.js";
import type { ActiveClient, Activity, ActivityPoint, RefusalCause } from "../types.js";
import { type Archive, HOURS, type Known, MINUTES } from "./archive.js";
import { type Bucket, Kind, sum, TOP, Total } from "./bucket.js";

export type Point = { at: Date } & Record<keyof typeof Total, number>;

/** The first and the last step in which it was among the heaviest. */
interface Seen {
  firstAt: Date;
  lastAt: Date;
}

/** More than `store.activity()` gives, for the command line and the dashboard. */
export interface Detail {
  limiter: string;
  tiers: string[];
  series: Point[];
  refusedBy: (RefusalCause & Seen)[];
  mostRefused: (ActiveClient & Seen)[];
  busiest: (ActiveClient & Seen)[];
}

export interface Report {
  /** By the store's clock. */
  now: Date;
  stepMs: number;
  /** Those with checks in the span, by name. */
  limiters: Detail[];
  /** Every policy of the last two days. */
  known: Known[];
}

function causeOf(id: string): Omit<RefusalCause, "count"> {
  const [, cause, which] = /^(\w+):(.*)$/s.exec(id) ?? [];
  return (cause ? { cause, [cause]: which } : { cause: id }) as Omit<RefusalCause, "count">;
}

function detailOf(limiter: string, tiers: string[], buckets: Bucket[], times: Date[]): Detail {
  const all = sum(buckets);
  const labels = new Map(all.filter((entry) => entry.label).map((entry) => [entry.id, entry.label]));
  function heaviest<Named>(kind: number, name: (id: string) => Named): (Named & Seen & { count: number })[] {
    const ranked = all.filter((entry) => entry.kind === kind).sort((a, b) => b.count - a.count);
    return ranked.slice(0, TOP).map(({ id, count }) => {
      const seen = times.filter((_, place) =>
        buckets[place]?.some((entry) => entry.kind === kind && entry.id === id),
      );
      return { ...name(id), count, firstAt: seen[0] as Date, lastAt: seen.at(-1) as Date };
    });
  }
  const client = (id: string): Omit<ActiveClient, "count"> => {
    const label = labels.get(id);
    return label ? { id, label } : { id };
  };
  const series = buckets.map((bucket, place) => {
    const total = (id: string): number =>
      bucket.find((entry) => entry.kind === Kind.total && entry.id === id)?.count ?? 0;
    const totals = Object.entries(Total).map(([name, id]) => [name, total(id)]);
    return { at: times[place], ...Object.fromEntries(totals) };
  });
  return {
    limiter,
    tiers,
    series,
    refusedBy: heaviest(Kind.cause, causeOf),
    mostRefused: heaviest(Kind.refused, client),
    busiest: heaviest(Kind.busy, client),
  };
}

export interface Query {
  sinceMs: number;
  limiter: string | undefined;
}

export function readQuery(given: unknown): Query {
  const { since, limiter } = fields(argument("", given ?? {}), {
    names: ["since", "limiter"],
    example: '{ since: "15m" }',
  });
  return {
    sinceMs: since.or(15 * MINUTES.ms, (given) => duration(given, "1s", "2d")),
    limiter: limiter.or(undefined, (given) => label(given, '"api"')),
  };
}

export async function readReport(archive: Archive, { sinceMs, limiter }: Query): Promise<Report> {
  const scale = sinceMs <= HOURS.ms ? MINUTES : HOURS;
  try {
    const { now, known } = await archive.index();
    const first = Math.floor((now - sinceMs) / scale.ms);
    const numbers = Array.from(
      { length: Math.floor(now / scale.ms) - first + 1 },
      (_, place) => first + place,
    );
    const times = numbers.map((number) => new Date(number * scale.ms));
    const names = [...new Set(known.map((each) => each.limiter))].filter(
      (name) => name === (limiter ?? name),
    );
    const details = await fewAtOnce(names.sort(), async (name) => {
      const buckets = await archive.read(name, scale, numbers);
      const tiers = [...new Set(known.flatMap((each) => (each.limiter === name ? each.tiers : [])))];
      return buckets.some((bucket) => bucket.length > 0) ? [detailOf(name, tiers, buckets, times)] : [];
    });
    return { now: new Date(now), stepMs: scale.ms, limiters: details.flat(), known };
  } catch (error) {
    throw error instanceof ActionFailed ? unavailable(`Activity cannot be read. ${error.message}.`) : error;
  }
}

/** What `store.activity()` gives. */
export function activityOf({ limiter, series, refusedBy, mostRefused, busiest }: Detail): Activity {
  const total = (name: keyof typeof Total): number => series.reduce((all, point) => all + point[name], 0);
  const plain = <Item extends Seen>({ firstAt: _, lastAt: __, ...rest }: Item): Omit<Item, keyof Seen> =>
    rest;
  const inOutage = ({ at, outageAdmitted: admitted, outageRefused: refused }: Point): ActivityPoint[] =>
    admitted + refused > 0 ? [{ at, admitted, refused }] : [];
  return {
    limiter,
    admitted: total("admitted"),
    refused: total("refused"),
    wouldRefuse: total("wouldRefuse"),
    refusedBy: refusedBy.map(plain),
    series: series.map(({ at, admitted, refused }) => ({ at, admitted, refused })),
    outages: series.flatMap(inOutage),
    mostRefused: mostRefused.map(plain),
    busiest: busiest.map(plain),
  };
}
