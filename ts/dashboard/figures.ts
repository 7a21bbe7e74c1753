// Cuts an activity report down to what the page draws: a summary of each limiter, and one limiter in full.
import type { Detail, Point, Report, SeenClient } from "../admin/activity/report.js";
import type {
  Client,
  Counted,
  Figures,
  KnownLimiter,
  LimiterDetail,
  RefusedClient,
  Span,
} from "./protocol.js";
import type { Reading } from "./reports.js";
import type { RuleIndex } from "./rule-index.js";

/** Enough for any incident that a person can read, and it keeps the overview small. */
const MOST_REFUSALS = 50;
/** What the page means by "now". Activity ranks its clients by the same minute. */
const NOW_MS = 60_000;

type Total = Exclude<keyof Point, "at">;

const column = ({ series }: Detail, name: Total): number[] => series.map((point) => point[name]);
const total = ({ series }: Detail, name: Total): number =>
  series.reduce((sum, point) => sum + point[name], 0);

function counted({ count, firstAt, lastAt }: { count: number; firstAt: Date; lastAt: Date }): Counted {
  return { count, firstAt: Number(firstAt), lastAt: Number(lastAt) };
}

/** A process of format 3 records only the minute of a refusal, so that minute's end stands in for the time. */
const isRefusedNow = ({ lastRefusal, lastAt }: SeenClient, now: Date): boolean =>
  Number(now) - (lastRefusal ? Number(lastRefusal.at) : Number(lastAt) + NOW_MS) <= NOW_MS;

const isRefusingNow = ({ lastMinutes, mostRefused }: Detail, now: Date): boolean =>
  lastMinutes.some((point) => point.refused > 0) && mostRefused.some((client) => isRefusedNow(client, now));

function clientOf(client: SeenClient, detail: Detail, now: Date, rules: RuleIndex): Client {
  const { id, label, lastRefusal } = client;
  return {
    ...counted(client),
    id,
    label,
    ruleTypes: rules.typesOn(id, detail.limiter),
    isRefusedNow: detail.mostRefused.some((each) => each.id === id && isRefusedNow(each, now)),
    lastRefusal: lastRefusal && rules.refusal(lastRefusal),
  };
}

function refusalsOf({ limiters, now }: Report, rules: RuleIndex): Pick<Figures, "refusals" | "refusalCount"> {
  const ranked = limiters
    .filter((detail) => total(detail, "refused") > 0)
    .flatMap((detail) =>
      detail.mostRefused.map((client) => ({ detail, client, isNow: isRefusedNow(client, now) })),
    )
    .sort((a, b) => Number(b.isNow) - Number(a.isNow) || b.client.count - a.client.count);
  // One client that many limiters refuse must not hide all the others.
  const firstRows = new Map(ranked.toReversed().map((row) => [row.client.id, row]));
  const isRepeat = (row: (typeof ranked)[number]): number => Number(firstRows.get(row.client.id) !== row);
  const refusals = ranked
    .toSorted((a, b) => Number(b.isNow) - Number(a.isNow) || isRepeat(a) - isRepeat(b))
    .slice(0, MOST_REFUSALS)
    .map(
      ({ detail, client }): RefusedClient => ({
        limiter: detail.limiter,
        client: clientOf(client, detail, now, rules),
      }),
    );
  return { refusals, refusalCount: ranked.length };
}

function detailOf(detail: Detail, now: Date, rules: RuleIndex): LimiterDetail {
  return {
    name: detail.limiter,
    tiers: detail.tiers,
    admitted: column(detail, "admitted"),
    refused: column(detail, "refused"),
    wouldRefuse: column(detail, "wouldRefuse"),
    outageAdmitted: column(detail, "outageAdmitted"),
    outageRefused: column(detail, "outageRefused"),
    refusedBy: detail.refusedBy.map((each) => ({ ...counted(each), ...rules.cause(each) })),
    mostRefused: detail.mostRefused.map((client) => clientOf(client, detail, now, rules)),
    busiest: detail.busiest.map((client) => clientOf(client, detail, now, rules)),
  };
}

function knownLimiters({ known, namedTiers }: Report): KnownLimiter[] {
  const byName = new Map<string, KnownLimiter>();
  for (const { limiter: name, tiers, policy } of known) {
    const named = namedTiers[policy] ?? [];
    const earlier = byName.get(name);
    byName.set(name, {
      name,
      tiers: [...new Set([...(earlier?.tiers ?? []), ...tiers])],
      namedTiers: [...new Set([...(earlier?.namedTiers ?? []), ...named])],
    });
  }
  return [...byName.values()].sort((a, b) => a.name.localeCompare(b.name));
}

export function figuresOf(
  { report, cannotCount }: Reading,
  rules: RuleIndex,
  span: Span,
  wanted: string | undefined,
): Figures {
  const more = (name: Total, a: Detail, b: Detail): number => total(b, name) - total(a, name);
  const refusing = new Set(report.limiters.filter((detail) => isRefusingNow(detail, report.now)));
  const ranked = report.limiters.toSorted(
    (a, b) =>
      Number(refusing.has(b)) - Number(refusing.has(a)) ||
      more("refused", a, b) ||
      more("wouldRefuse", a, b) ||
      more("admitted", a, b),
  );
  const chosen = ranked.find((detail) => detail.limiter === wanted) ?? ranked[0];
  const times = chosen?.series.map((point) => Number(point.at)) ?? [];
  const inOutage = (point: Point | undefined): number =>
    point ? point.outageAdmitted + point.outageRefused : 0;
  const recent = ranked.flatMap((detail) => detail.lastMinutes);
  return {
    span,
    now: Number(report.now),
    stepMs: report.stepMs,
    times,
    limiters: ranked.map((detail) => ({
      name: detail.limiter,
      admitted: column(detail, "admitted"),
      refused: column(detail, "refused"),
      wouldRefuse: total(detail, "wouldRefuse"),
      isRefusingNow: refusing.has(detail),
    })),
    detail: chosen && detailOf(chosen, report.now, rules),
    ...refusalsOf(report, rules),
    inOutage: times.map((_, step) => ranked.reduce((sum, { series }) => sum + inOutage(series[step]), 0)),
    lastMinutes: {
      checks: recent.reduce((sum, point) => sum + point.admitted + point.refused, 0),
      inOutage: recent.reduce((sum, point) => sum + inOutage(point), 0),
    },
    cannotCount,
    known: knownLimiters(report),
  };
}
