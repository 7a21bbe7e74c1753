// Turns rounds into tables.
import { BASELINE, CEILING, HEADERS_ALONE, MINIMAL_SCRIPT, NO_LIMITER } from "./loads.mjs";

const FIGURES = {
  p50: "p50 ms",
  p99: "p99 ms",
  appCpu: "App µs",
  redisCpu: "Redis µs",
  scriptCpu: "Script µs",
  calls: "Calls/check",
  scriptMs: "Script ms",
  statements: "Statements/s",
  accounts: "Accounts/s",
  postgresCpu: "Postgres µs/account",
  bytesPerKey: "Bytes/key",
  busyMb: "MB",
  idleMb: "MB, 10,000 idle",
};

function quantile(values, share) {
  const [sorted, place] = [values.toSorted((a, b) => a - b), (values.length - 1) * share];
  return values[0] === undefined ? undefined : (sorted[Math.floor(place)] + sorted[Math.ceil(place)]) / 2;
}

export const digits = (value) =>
  value === undefined
    ? ""
    : Number(value.toPrecision(3)).toLocaleString("en-US", { maximumFractionDigits: 6 });
export const table = (rows) =>
  rows
    .toSpliced(
      1,
      0,
      rows[0].map(() => "---"),
    )
    .map((row) => `| ${row.join(" | ")} |`)
    .join("\n");
/** Empty if it has no lines. */
const tableUnder = (heads, lines) => (lines.length > 0 ? table([heads, ...lines]) : "");
const bold = (ratio) => `**${ratio.toFixed(2)}**`;

const isOurs = (row) => row.name.startsWith("ours");
const isPeer = (row) =>
  !isOurs(row) && ![CEILING, NO_LIMITER, HEADERS_ALONE].includes(row.name) && !row.name.startsWith(BASELINE);

const spreadOf = (row) => `±${Math.round(row.spread * 100)}%`;

export const distanceNote = (ms) => (ms ? `The measured round trip is ${ms.toFixed(2)} ms.` : "");

/** One row for each contender, the fastest first. */
export function summarise(load, contenders) {
  const rows = contenders.map(({ label, against = load.against, rounds }) => {
    const all = (figure) => rounds.map((round) => round[figure]).filter((value) => value !== undefined);
    const figures = ["rate", "roundTripMs", ...Object.keys(FIGURES)];
    const row = Object.fromEntries(figures.map((figure) => [figure, quantile(all(figure), 0.5)]));
    const middleHalf = quantile(all("rate"), 0.75) - quantile(all("rate"), 0.25);
    return { ...row, name: label, against, rounds, spread: middleHalf / 2 / row.rate };
  });
  const roundTrips = rows.map((row) => row.roundTripMs);
  return { ...load, rows: rows.sort((a, b) => b.rate - a.rate), roundTripMs: quantile(roundTrips, 0.5) };
}

/** Taken within each round, since the machine's speed changes from one to the next. */
function ratio(row, rival, figure = "rate") {
  const ratios = row.rounds.map((round, place) => round[figure] / rival.rounds[place][figure]);
  return quantile(ratios, 0.5);
}

/** Each of our rows, with the row that `rivalOf` picks for it. */
function pairs(loads, rivalOf) {
  return loads.flatMap(({ title, rows }) =>
    rows.filter(isOurs).flatMap((row) => {
      const [rival, variant] = [rivalOf(rows, row), row.name.replace(/^ours(, Cooper middleware)?/, "")];
      return rival ? [{ title: title + variant, rows, row, rival }] : [];
    }),
  );
}

const named = (name) => (rows) => rows.find((row) => row.name === name);
const usualRival = (rows, { against }) => (against ? named(against)(rows) : rows.find(isPeer));

function apps(loads) {
  const all = pairs(
    loads.filter((load) => load.isApp),
    usualRival,
  );
  return all
    .map((pair) => ({ ...pair, bare: named(NO_LIMITER)(pair.rows), floor: named(HEADERS_ALONE)(pair.rows) }))
    .filter(({ bare }) => bare);
}

export function headlineTable(loads) {
  return tableUnder(
    ["App", "Against its usual limiter", "Against no limiter"],
    apps(loads).map(({ title, row, rival, bare }) => [
      title,
      bold(ratio(row, rival)),
      ratio(row, bare).toFixed(2),
    ]),
  );
}

export function appTable(loads) {
  return tableUnder(
    [
      "Requests/s",
      "Ours",
      "Spread",
      "Its usual limiter",
      "No limiter",
      "Against the usual",
      "Against none",
      "Headers alone",
    ],
    apps(loads).map(({ title, row, rival, bare, floor }) => [
      title,
      digits(row.rate),
      spreadOf(row),
      digits(rival.rate),
      digits(bare.rate),
      bold(ratio(row, rival)),
      ratio(row, bare).toFixed(2),
      floor ? ratio(floor, bare).toFixed(2) : "",
    ]),
  );
}

export function ratioTable(loads) {
  const all = pairs(
    loads.filter((load) => !load.isApp),
    usualRival,
  );
  return tableUnder(
    ["Load", "Checks/s", "Compared with", "Ratio", "Processes"],
    all.map(({ title, row, rival }) => [
      title,
      digits(row.rate),
      rival.name.replace(/^ours$/, "our fixed window"),
      bold(ratio(row, rival)),
      row.rounds.length,
    ]),
  );
}

export function scriptTable(loads) {
  return tableUnder(
    ["Load", "µs in the script", "Ratio", "µs in all", "Ratio"],
    pairs(loads, named(MINIMAL_SCRIPT)).map(({ title, row, rival }) => [
      title,
      digits(row.scriptCpu),
      bold(ratio(row, rival, "scriptCpu")),
      digits(row.redisCpu),
      ratio(row, rival, "redisCpu").toFixed(2),
    ]),
  );
}

export function baselineTable(loads) {
  return tableUnder(
    ["Load", "Ratio to the baseline", "Spread", "The baseline's"],
    pairs(loads, (rows, { name }) => named(BASELINE + name)(rows)).map(({ title, row, rival }) => [
      title,
      ratio(row, rival).toFixed(2),
      spreadOf(row),
      spreadOf(rival),
    ]),
  );
}

export function detailTable({ title, rows }) {
  const shown = Object.keys(FIGURES).filter((figure) => rows.some((row) => row[figure] !== undefined));
  const line = (row) => [
    row.name,
    digits(row.rate),
    spreadOf(row),
    ...shown.map((figure) => digits(row[figure])),
  ];
  return table([[title, "Checks/s", "Spread", ...shown.map((figure) => FIGURES[figure])], ...rows.map(line)]);
}
