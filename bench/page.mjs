// Writes figures into docs/reference/performance.md. A load that was not run keeps what it has there.
import { readFileSync, writeFileSync } from "node:fs";
import { run } from "../scripts/run.mjs";
import { loads } from "./loads.mjs";
import { detailTable, ratioTable } from "./report.mjs";

const PAGE = new URL("../docs/reference/performance.md", import.meta.url);
/** These are only in the benchmark's own output. */
const DETAILS = /headers off|by address|^Ten times|^Bun, memory|^A monthly quota, 1 in/;

const marked = (section) => new RegExp(`(?<=<!-- ${section} -->\\n).*?(?=<!-- end -->)`, "s");
const titleOf = (row) => row.split("|")[1]?.trim();
const rowsOf = (text) => text.split("\n").filter((line) => line.startsWith("|"));

/** `results` are those of the timed loads, and `tables` maps each load for four processes to its table. */
export function writePage(results, tables, setting) {
  let page = readFileSync(PAGE, "utf8");
  const section = (name) => marked(name).exec(page)[0];
  const fill = (name, parts) => {
    page = page.replace(marked(name), () => `${parts.join("\n\n")}\n`);
  };
  if (!page.includes(setting) && results.length + tables.size < Object.keys(loads).length)
    console.error(
      "The page's other figures are from another machine or other versions. Run those loads too.",
    );

  for (const [name, mark] of Object.entries({ shared: "shared", outbound: "api" })) {
    const old = section(name).split(/\n\n(?=\|)/);
    const tableOf = (load) => tables.get(load) ?? old.find((table) => titleOf(table) === load.title)?.trim();
    fill(
      name,
      Object.values(loads)
        .filter((load) => load[mark])
        .map(tableOf)
        .filter(Boolean),
    );
  }

  const rows = [...rowsOf(section("ratios")), ...rowsOf(ratioTable(results))];
  const latest = new Map(rows.map((row) => [titleOf(row).replace(/^-+$/, "-"), row]));
  const shown = [...latest].filter(([title]) => !DETAILS.test(title)).map(([, row]) => row);
  if (results.length > 0) fill("ratios", [setting, shown.join("\n")]);
  const ledger = results.find(({ title }) => title === loads.ledger.title);
  if (ledger) fill("ledger", [detailTable(ledger)]);
  writeFileSync(PAGE, page);
  run("biome", ["format", "--write", "docs/reference/performance.md"]);
}
