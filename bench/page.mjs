// Writes figures into docs/performance.md. A load that was not run keeps the table that it has there.
import { readFileSync, writeFileSync } from "node:fs";
import { run } from "../scripts/run.mjs";
import { loads } from "./loads.mjs";
import { chart, ranked, ratioTable } from "./report.mjs";

const PAGE = new URL("../docs/performance.md", import.meta.url);

const marked = (section) => new RegExp(`(?<=<!-- ${section} -->\\n).*?(?=<!-- end -->)`, "s");
const cells = (line) =>
  line
    .split("|")
    .slice(1, -1)
    .map((cell) => cell.trim());

/** The names and rates in a load's table. */
function rowsOf(block) {
  const lines = block.split("\n").filter((line) => line.startsWith("|"));
  return lines
    .slice(2)
    .map(cells)
    .map(([name, rate]) => ({ name, rate: Number(rate.replaceAll(",", "")) }));
}

/** `fresh` maps a load to its table, with any note below that. */
export function writePage(fresh, setting) {
  let page = readFileSync(PAGE, "utf8");
  const fill = (section, parts) => {
    page = page.replace(marked(section), () => `${parts.join("\n\n")}\n`);
  };
  const old = ["shared", "details"].flatMap((section) =>
    marked(section)
      .exec(page)[0]
      .split(/\n\n(?=\|)/),
  );
  const blockOf = (load) => fresh.get(load) ?? old.find((block) => cells(block)[0] === load.title)?.trim();
  const known = Object.values(loads).filter(blockOf);
  const [shared, timed] = [known.filter((load) => load.shared), known.filter((load) => !load.shared)];
  if (!page.includes(setting) && known.some((load) => !fresh.has(load)))
    console.error(
      "The page's other figures are from another machine or other versions. Run those loads too.",
    );
  fill("shared", shared.map(blockOf));
  if (timed.some((load) => fresh.has(load))) {
    const results = timed.map((load) => ranked(load, rowsOf(blockOf(load))));
    fill("details", timed.map(blockOf));
    fill("ratios", [setting, ratioTable(results)]);
    writeFileSync(new URL("performance.svg", PAGE), chart(results));
  }
  writeFileSync(PAGE, page);
  run("biome", ["format", "--write", "docs/performance.md"]);
}
