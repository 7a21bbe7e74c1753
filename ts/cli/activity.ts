// activity.
import { activityOf, type Detail, type Report } from "../admin/activity/report.js";
import { type CommandResult, Exit, table } from "../common/command.js";
import { printable, shown } from "../common/errors.js";
import type { Backend } from "../store/backend.js";
import { causeText, countText as count, timeText } from "./explanation.js";

const NO_TRAFFIC =
  "No checks in that time. An app adds its figures every 5 seconds. If it sets a prefix, pass that as --prefix.";

function section(detail: Detail, { now }: Report): string[] {
  const time = (at: Date): string =>
    at
      .toISOString()
      .slice(at.getUTCDate() === now.getUTCDate() ? 11 : 5, 16)
      .replace("T", " ");
  const clients = (heading: string, list: Detail["busiest"]): string[][] => [
    [heading, "LABEL", "COUNT", "FIRST", "LAST"],
    ...list.map((each) => [
      each.id,
      printable(each.label ?? "-"),
      count(each.count),
      time(each.firstAt),
      time(each.lastAt),
    ]),
  ];
  const { limiter, admitted, refused, wouldRefuse, outages } = activityOf(detail);
  const inShadow = wouldRefuse > 0 ? `, and ${count(wouldRefuse)} that shadow would have refused` : "";
  const causes = detail.refusedBy.map((each) => [
    causeText(each),
    "",
    count(each.count),
    time(each.firstAt),
    time(each.lastAt),
  ]);
  const lastRefusals = [
    ["LAST REFUSED", "BY"],
    ...detail.mostRefused.map(({ lastRefusal: last }) =>
      last ? [timeText(last.at, now), causeText(last.refusedBy)] : ["-", "-"],
    ),
  ];
  const refusals = [
    ["REFUSED BY", "", "COUNT", "FIRST", "LAST"],
    ...causes,
    [],
    ...clients("MOST REFUSED", detail.mostRefused).map((row, place) => [
      ...row,
      ...(lastRefusals[place] ?? []),
    ]),
    [],
  ];
  const inOutage = (point: (typeof outages)[number]): string =>
    `  ${time(point.at)}: Redis was not deciding. onStoreError admitted ${count(point.admitted)} and refused ${count(point.refused)}.`;
  return [
    `${limiter}: ${count(admitted)} admitted, ${count(refused)} refused${inShadow}`,
    ...outages.map(inOutage),
    ...table([...(causes.length > 0 ? refusals : []), ...clients("BUSIEST", detail.busiest)]).map((line) =>
      `  ${line}`.trimEnd(),
    ),
    "",
  ];
}

function asJson(detail: Detail): object {
  const mostRefused = detail.mostRefused.map(({ id, label, count, lastRefusal }) => ({
    id,
    label,
    count,
    lastRefusal,
  }));
  return { ...activityOf(detail), mostRefused };
}

export async function activity(
  backend: Backend,
  { since, limiter }: { since?: string; limiter?: string },
): Promise<CommandResult> {
  const figures = await backend.activity({ since, limiter });
  const names = [...new Set(figures.known.map((each) => each.limiter))].sort();
  if (limiter !== undefined && names.length > 0 && !names.includes(limiter.trim()))
    console.error(
      "%s",
      printable(
        `Activity has seen no limiter named ${shown(limiter)}. It has seen ${names.slice(0, 20).join(", ")}`,
      ),
    );
  const refusalsOf = (detail: Detail): number => detail.refusedBy.reduce((all, each) => all + each.count, 0);
  const sections = figures.limiters
    .toSorted((a, b) => refusalsOf(b) - refusalsOf(a))
    .flatMap((detail) => section(detail, figures));
  const lines =
    sections.length > 0
      ? [...sections, `Times are in UTC. It is now ${figures.now.toISOString().slice(11, 16)}.`]
      : [NO_TRAFFIC];
  return { exit: Exit.done, json: { activity: figures.limiters.map(asJson) }, lines };
}
