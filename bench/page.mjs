// Writes figures into the performance page and the README. A load that was not run keeps what it has there.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { root, run } from "../scripts/run.mjs";
import { loads } from "./loads.mjs";
import { appTable, detailTable, headlineTable, ratioTable, scriptTable } from "./report.mjs";

const PAGE = "docs/reference/performance.md";

/** Replaces the text between a section's markers with what `change` makes of it. */
function rewrite(file, section, change) {
  const marked = new RegExp(`(?<=<!-- ${section} -->\\n).*?(?=<!-- end -->)`, "s");
  const text = readFileSync(join(root, file), "utf8");
  if (!marked.test(text)) throw new Error(`${file} has no <!-- ${section} -->.`);
  writeFileSync(
    join(root, file),
    text.replace(marked, (old) => `${change(old)}\n`),
  );
}

const titleOf = (row) => row.split("|")[1]?.trim();
const rowsOf = (text) => text.split("\n").filter((line) => line.startsWith("|"));

/** A row of `table` takes the place of the old one with its title. */
function merge(file, section, table) {
  rewrite(file, section, (old) => {
    const rows = [...rowsOf(old), ...rowsOf(table)];
    return [...new Map(rows.map((row) => [titleOf(row).replace(/^-+$/, "-"), row])).values()].join("\n");
  });
}

/** `results` are those of the timed loads, and `tables` maps each load for four processes to its table. */
export function writePages(results, tables, setting) {
  rewrite(PAGE, "setting", (old) => {
    if (old.trim() !== setting && results.length + tables.size < Object.keys(loads).length)
      console.error(
        "The page's other figures are from another machine or other versions. Run those loads too.",
      );
    return setting;
  });
  for (const [section, mark] of Object.entries({ shared: "shared", outbound: "api" })) {
    rewrite(PAGE, section, (text) => {
      const old = text.split(/\n\n(?=\|)/);
      const tableOf = (load) =>
        tables.get(load) ?? old.find((table) => titleOf(table) === load.title)?.trim();
      const all = Object.values(loads).filter((load) => load[mark]);
      return all.map(tableOf).filter(Boolean).join("\n\n");
    });
  }
  const listed = results.filter((load) => !load.unlisted);
  merge("README.md", "apps", headlineTable(listed));
  merge(PAGE, "apps", appTable(listed));
  merge(PAGE, "ratios", ratioTable(listed));
  merge(PAGE, "scripts", scriptTable(listed));
  const ledger = results.find(({ title }) => title === loads.ledger.title);
  if (ledger) rewrite(PAGE, "ledger", () => detailTable(ledger));
  run("biome", ["format", "--write", PAGE, "README.md"]);
}
