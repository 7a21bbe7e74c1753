// Cuts an activity report down to what the page draws: a summary of each limiter, and one limiter in full.
import type { Detail, Point, Report } from "../admin/activity/report.js";
import type {
  Cause,
  Client,
  Counted,
  Figures,
  KnownLimiter,
  LimiterDetail,
  RefusedClient,
  Span,
} from "./protocol.js";
import type { RuleIndex } from "./rule-index.js";

/** As many as can be read at a glance. */
const MOST_REFUSALS = 5;

type Total = Exclude<keyof Point, "at">;

const column = ({ series }: Detail, name: Total): number[] => series.map((point) => point[name]);
const total = ({ series }: Detail, name: Total): number =>
  series.reduce((sum, point) => sum + point[name], 0);

function counted({ count, firstAt, lastAt }: { count: number; firstAt: Date; lastAt: Date }): Counted {
  return { count, firstAt: Number(firstAt), lastAt: Number(lastAt) };
}

function clientOf(client: Detail["busiest"][number], limiter: string, rules: RuleIndex): Client {
  const { id, label } = client;
  return { ...counted(client), id, label, ruleTypes: rules.typesOn(id, limiter) };
}

function causesOf({ refusedBy }: Detail, rules: RuleIndex): Cause[] {
  return refusedBy.map((each) => ({
    ...counted(each),
    cause: each.cause,
    tier: each.tier,
    ruleId: each.rule,
    rule: each.rule === undefined ? undefined : rules.withId(each.rule),
  }));
}

/** False if the cause was at another time, or is a ban of someone else. */
function couldApply({ firstAt, lastAt, ruleId }: Cause, client: Client, rules: RuleIndex): boolean {
  if (firstAt > client.lastAt || lastAt < client.firstAt) return false;
  return ruleId === undefined || rules.mayHaveMet(ruleId, client.id);
}

/** Those who are still being refused come first. The last step has only just begun, so the one before counts too. */
function refusalsOf({ limiters, now, stepMs }: Report, rules: RuleIndex): RefusedClient[] {
  const isRecent = ({ lastAt }: { lastAt: Date }): number =>
    Number(Number(now) - Number(lastAt) < 2 * stepMs);
  const ranked = limiters
    .filter((detail) => total(detail, "refused") > 0)
    .flatMap((detail) => detail.mostRefused.map((refused) => ({ detail, refused })))
    .sort((a, b) => isRecent(b.refused) - isRecent(a.refused) || b.refused.count - a.refused.count);
  // One client that many limiters refuse must not hide all the others.
  const firstRows = new Map(ranked.toReversed().map((row) => [row.refused.id, row]));
  const isRepeat = (row: (typeof ranked)[number]): number => Number(firstRows.get(row.refused.id) !== row);
  return ranked
    .toSorted((a, b) => isRecent(b.refused) - isRecent(a.refused) || isRepeat(a) - isRepeat(b))
    .slice(0, MOST_REFUSALS)
    .map(({ detail, refused }) => {
      const client = clientOf(refused, detail.limiter, rules);
      const causes = causesOf(detail, rules).filter((cause) => couldApply(cause, client, rules));
      return { limiter: detail.limiter, client, causes: causes.sort((a, b) => b.lastAt - a.lastAt) };
    });
}

function detailOf(detail: Detail, rules: RuleIndex): LimiterDetail {
  return {
    name: detail.limiter,
    tiers: detail.tiers,
    admitted: column(detail, "admitted"),
    refused: column(detail, "refused"),
    wouldRefuse: column(detail, "wouldRefuse"),
    outageAdmitted: column(detail, "outageAdmitted"),
    outageRefused: column(detail, "outageRefused"),
    refusedBy: causesOf(detail, rules),
    mostRefused: detail.mostRefused.map((client) => clientOf(client, detail.limiter, rules)),
    busiest: detail.busiest.map((client) => clientOf(client, detail.limiter, rules)),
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

export function figuresOf(report: Report, rules: RuleIndex, span: Span, wanted: string | undefined): Figures {
  const more = (name: Total, a: Detail, b: Detail): number => total(b, name) - total(a, name);
  const ranked = report.limiters.toSorted(
    (a, b) => more("refused", a, b) || more("wouldRefuse", a, b) || more("admitted", a, b),
  );
  const chosen = ranked.find((detail) => detail.limiter === wanted) ?? ranked[0];
  const times = chosen?.series.map((point) => Number(point.at)) ?? [];
  const inOutage = (point: Point | undefined): number =>
    point ? point.outageAdmitted + point.outageRefused : 0;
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
    })),
    detail: chosen && detailOf(chosen, rules),
    refusals: refusalsOf(report, rules),
    inOutage: times.map((_, step) => ranked.reduce((sum, { series }) => sum + inOutage(series[step]), 0)),
    known: knownLimiters(report),
  };
}
