// npm run bench -- [load ...] [--rounds 15] [--seconds 0.5] [--only <pattern>] [--write]
import { readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { serverVersion } from "../__test__/support/servers.mjs";
import { run } from "../scripts/run.mjs";
import { enter } from "./entrant.mjs";
import { loads } from "./loads.mjs";
import { chart, detailTable, ratioTable, summarise } from "./report.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "15" },
    seconds: { type: "string", default: "0.5" },
    only: { type: "string", default: "" },
    write: { type: "boolean", default: false },
  },
});
const chosen = positionals.length > 0 ? positionals : Object.keys(loads);
const unknown = chosen.find((id) => !Object.hasOwn(loads, id));
if (unknown)
  throw new Error(`There is no load "${unknown}". The loads are ${Object.keys(loads).join(", ")}.`);

async function measure(load) {
  const entrants = [];
  for (const entry of load.run) {
    const { name, label = name, ...changes } = typeof entry === "string" ? { name: entry } : entry;
    if (label.match(values.only))
      entrants.push({ label, rounds: [], ...(await enter(name, { ...load, ...changes })) });
  }
  for (let turn = 0; turn < Number(values.rounds); turn++) {
    // Rounds are short and interleaved, so that a machine's slow spells fall on all alike.
    for (const { round, rounds } of entrants.map((_, place) => entrants[(place + turn) % entrants.length]))
      rounds.push(await round(Number(values.seconds)));
  }
  await Promise.all(entrants.map(({ leave }) => leave()));
  return summarise(load, entrants);
}

const results = [];
for (const id of chosen) {
  results.push(await measure(loads[id]));
  console.log(`${detailTable(results.at(-1))}\n`);
}
const setting =
  `${cpus()[0].model.trim()}, ${cpus().length} cores, ${process.platform} ${process.arch}, Node ${process.versions.node}, ` +
  `${serverVersion().replace(" server v=", " ")} on loopback. Medians of ${values.rounds} rounds of ${values.seconds} s.`;
const ratios = `${setting}\n\n${ratioTable(results)}`;
console.log(ratios);

if (values.write) {
  const page = new URL("../docs/performance.md", import.meta.url);
  const sections = { ratios, details: results.map(detailTable).join("\n\n") };
  const fill = (_, name) => `<!-- ${name} -->\n${sections[name]}\n<!-- end -->`;
  writeFileSync(
    page,
    readFileSync(page, "utf8").replace(/<!-- (ratios|details) -->[\s\S]*?<!-- end -->/g, fill),
  );
  writeFileSync(new URL("performance.svg", page), chart(results));
  run("biome", ["format", "--write", "docs/performance.md"]);
}
