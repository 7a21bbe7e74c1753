// Turns rounds into tables.
import { BASELINE, CEILING } from "./loads.mjs";

const FIGURES = {
  p50: "p50 ms",
  p99: "p99 ms",
  appCpu: "App µs",
  redisCpu: "Redis µs",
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
const isOurs = (row) => row.name.startsWith("ours");

const spreadOf = (row) => `±${Math.round(row.spread * 100)}%`;

export const distanceNote = (ms) => (ms ? `The measured round trip is ${ms.toFixed(2)} ms.` : "");

export function summarise(load, entrants) {
  const rows = entrants.map(({ label, against, rounds }) => {
    const all = (figure) => rounds.map((round) => round[figure]);
    const figures = ["rate", ...Object.keys(FIGURES)];
    const row = Object.fromEntries(figures.map((figure) => [figure, quantile(all(figure), 0.5)]));
    const middleHalf = quantile(all("rate"), 0.75) - quantile(all("rate"), 0.25);
    return { ...row, name: label, against, spread: middleHalf / 2 / row.rate };
  });
  const roundTrips = entrants.map((entrant) => entrant.roundTripMs);
  return { ...ranked(load, rows), roundTripMs: quantile(roundTrips, 0.5) };
}

/** The fastest first, with the row that ours is compared with. */
function ranked(load, rows) {
  rows.sort((a, b) => b.rate - a.rate);
  const isRival = (row) =>
    load.against
      ? row.name === load.against
      : !isOurs(row) && row.name !== CEILING && !row.name.startsWith(BASELINE);
  return { ...load, rows, best: rows.find(isRival) };
}

function ratios(loads) {
  return loads.flatMap(({ title, rows, best }) =>
    rows.filter(isOurs).flatMap((row) => {
      const rival = row.against ? rows.find(({ name }) => name === row.against) : best;
      const full = title + row.name.replace(/^ours(, Cooper middleware)?/, "");
      return rival ? [{ title: full, row, best: rival, ratio: row.rate / rival.rate }] : [];
    }),
  );
}

export function ratioTable(loads) {
  const line = ({ title, row, best, ratio }) => [
    title,
    digits(row.rate),
    best.name,
    digits(best.rate),
    `**${ratio.toFixed(2)}**`,
  ];
  return table([["Load", "Checks/s", "Compared with", "Its checks/s", "Ratio"], ...ratios(loads).map(line)]);
}

export function baselineTable(loads) {
  const lines = loads.flatMap(({ title, rows }) =>
    rows.flatMap((row) => {
      const old = rows.find(({ name }) => name === BASELINE + row.name);
      return old
        ? [[`${title}: ${row.name}`, (row.rate / old.rate).toFixed(2), spreadOf(row), spreadOf(old)]]
        : [];
    }),
  );
  return table([["Load", "Ratio to the baseline", "Spread", "The baseline's"], ...lines]);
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
