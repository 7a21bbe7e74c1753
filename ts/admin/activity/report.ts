// Asks src/admin for the activity of a span, and turns its times into Dates. src/activity/report.rs has the same types.

import { unavailable } from "../../common/errors.js";
import { displayName, type Name } from "../../common/name.js";
import { argument, duration, fields, label } from "../../options/read.js";
import { describeFault, type Fault } from "../../queue/diagnostics.js";
import type { ActiveClient, Activity, ActivityPoint, RefusalCause, RefusedBy } from "../../types.js";
import { ActionFailed, type Actions } from "../actions.js";

const DEFAULT_SINCE_MS = 15 * 60_000;

/** One policy of one limiter, as the index has it. */
export interface Known {
  name: Name;
  /** Its name as people write it. */
  limiter: string;
  policy: string;
  tiers: string[];
  ipv6Subnet: number;
  hashKeys: boolean;
}

type Totals = Record<"admitted" | "refused" | "wouldRefuse", number>;
export type Point = { at: Date } & Totals & Record<"outageAdmitted" | "outageRefused", number>;

/** The first and the last step in which it was among the heaviest. */
interface Seen {
  firstAt: Date;
  lastAt: Date;
}

export interface SeenClient extends ActiveClient, Seen {
  /** Missing if it was not refused, or only by a process of format 3. */
  lastRefusal?: { at: Date; refusedBy: RefusedBy } | undefined;
}

/** More than `store.activity()` gives, for the command line and the dashboard. */
export interface Detail extends Totals {
  limiter: string;
  tiers: string[];
  series: Point[];
  /** The present minute and the one before, whatever the span is. */
  lastMinutes: Point[];
  refusedBy: (RefusalCause & Seen)[];
  /** Those refused in the last minute come first. */
  mostRefused: SeenClient[];
  busiest: SeenClient[];
}

export interface Report {
  /** By the store's clock. */
  now: Date;
  stepMs: number;
  /** Those with checks in the span, by name. */
  limiters: Detail[];
  /** Every policy of the last two days. */
  known: Known[];
  /** For each of those policies, the tiers that were given a name. */
  namedTiers: Record<string, string[]>;
}

const withDisplayName = (known: Known): Known => ({ ...known, limiter: displayName(known.name) });

function withDates(detail: Detail): Detail {
  const dated = <Item extends Seen>(item: Item): Item => ({
    ...item,
    firstAt: new Date(item.firstAt),
    lastAt: new Date(item.lastAt),
  });
  const datedClient = ({ lastRefusal, ...client }: SeenClient): SeenClient => ({
    ...dated(client),
    ...(lastRefusal && { lastRefusal: { ...lastRefusal, at: new Date(lastRefusal.at) } }),
  });
  const datedPoint = (point: Point): Point => ({ ...point, at: new Date(point.at) });
  return {
    ...detail,
    series: detail.series.map(datedPoint),
    lastMinutes: detail.lastMinutes.map(datedPoint),
    refusedBy: detail.refusedBy.map(dated),
    mostRefused: detail.mostRefused.map(datedClient),
    busiest: detail.busiest.map(datedClient),
  };
}

export async function readReport(actions: Actions, options: unknown): Promise<Report> {
  const { since, limiter } = fields(argument("", options ?? {}), {
    names: ["since", "limiter"],
    example: '{ since: "15m" }',
  });
  try {
    const { now, stepMs, limiters, known, namedTiers } = await actions.perform<Report>({
      action: "readActivity",
      sinceMs: since.or(DEFAULT_SINCE_MS, (given) => duration(given, "1s", "2d")),
      limiter: limiter.or(undefined, (given) => label(given, '"api"')),
    });
    return {
      now: new Date(now),
      stepMs,
      limiters: limiters.map(withDates),
      known: known.map(withDisplayName),
      namedTiers,
    };
  } catch (error) {
    throw error instanceof ActionFailed ? unavailable(`Activity cannot be read. ${error.message}.`) : error;
  }
}

/** Why Redis cannot count, if it answers and takes no writes. In a cluster it asks the server that has the activity. */
export async function probe(actions: Actions): Promise<string | undefined> {
  const fault = await actions.perform<Fault | null>({ action: "probe" }).catch((error) => {
    throw error instanceof ActionFailed ? unavailable(`${error.message}.`) : error;
  });
  return fault ? `${describeFault(fault)}.` : undefined;
}

/** The part of a report that `store.activity()` gives. */
export function activityOf(detail: Detail): Activity {
  const { limiter, admitted, refused, wouldRefuse, series } = detail;
  const plain = <Item extends Seen & { count: number }>({
    firstAt: _,
    lastAt: __,
    count,
    ...which
  }: Item) => ({
    ...which,
    count,
  });
  const client = ({ id, label, count }: SeenClient): ActiveClient => ({ id, ...(label && { label }), count });
  const inOutage = ({ at, outageAdmitted: admitted, outageRefused: refused }: Point): ActivityPoint[] =>
    admitted + refused > 0 ? [{ at, admitted, refused }] : [];
  return {
    limiter,
    admitted,
    refused,
    wouldRefuse,
    refusedBy: detail.refusedBy.map(plain),
    series: series.map(({ at, admitted, refused }) => ({ at, admitted, refused })),
    outages: series.flatMap(inOutage),
    mostRefused: detail.mostRefused.map(client),
    busiest: detail.busiest.map(client),
  };
}
