// npm run bench -- [load ...] [--rounds 7] [--seconds 0.3] [--warm-up 1] [--only <pattern>] [--write]
//                   [--baseline <a built checkout of another version>]
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { tool } from "../__test__/support/programs.mjs";
import { serverVersion } from "../__test__/support/servers.mjs";
import { program } from "./children.mjs";
import { enter } from "./entrant.mjs";
import { BASELINE, loads } from "./loads.mjs";
import { measureOutbound } from "./outbound.mjs";
import { writePage } from "./page.mjs";
import { baselineTable, detailTable, distanceNote, ratioTable, summarise } from "./report.mjs";
import { measureShared } from "./shared.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "7" },
    seconds: { type: "string", default: "0.3" },
    "warm-up": { type: "string", default: "1" },
    only: { type: "string", default: "" },
    baseline: { type: "string" },
    write: { type: "boolean", default: false },
  },
});
const chosen = positionals.length > 0 ? positionals : Object.keys(loads);
const unknown = chosen.find((id) => !Object.hasOwn(loads, id));
if (unknown)
  throw new Error(`There is no load "${unknown}". The loads are ${Object.keys(loads).join(", ")}.`);
if (values.write && (values.only || values.baseline))
  throw new Error("--write needs every contender of a load, and no others. Leave out --only and --baseline.");
const warmUpSeconds = Number(values["warm-up"]);
const secondsOf = (load) => Math.max(Number(values.seconds), load.leastSeconds ?? 0);

async function measure(load) {
  const entrants = [];
  for (const entry of load.run) {
    const { name, label = name, ...changes } = typeof entry === "string" ? { name: entry } : entry;
    if (!label.match(values.only)) continue;
    const hasBaseline =
      values.baseline &&
      name.startsWith("ours") &&
      !load.front &&
      !(load.isNew || changes.isNew) &&
      !changes.overshoot;
    for (const baseline of hasBaseline ? [undefined, values.baseline] : [undefined]) {
      const entrant = await enter(name, { ...load, ...changes, warmUpSeconds, baseline });
      entrants.push({
        label: baseline ? BASELINE + label : label,
        against: changes.against,
        rounds: [],
        ...entrant,
      });
    }
  }
  for (let turn = 0; turn < Number(values.rounds); turn++) {
    // Rounds are short and interleaved, so that a machine's slow spells fall on all alike.
    for (const { round, rounds } of entrants.map((_, place) => entrants[(place + turn) % entrants.length]))
      rounds.push(await round(secondsOf(load)));
  }
  await Promise.all(entrants.map(({ leave }) => leave()));
  return summarise(load, entrants);
}

const [results, sharedTables] = [[], new Map()];
for (const load of chosen.map((id) => loads[id])) {
  if (load.shared || load.api) {
    sharedTables.set(load, await (load.api ? measureOutbound : measureShared)(load, values.only));
    console.log(`${sharedTables.get(load)}\n`);
    continue;
  }
  const result = await measure(load);
  const seconds = load.http || load.front ? Math.ceil(values.seconds) : secondsOf(load);
  const note = `Medians of ${values.rounds} rounds of ${seconds} s. ${distanceNote(result.roundTripMs)}`;
  results.push(result);
  console.log(`${detailTable(result)}\n\n${note.trim()}\n`);
}
const bun = (await program(tool("bun"), ["--version"], "Run npm install.")).trim();
const setting =
  `${cpus()[0].model.trim()}, ${cpus().length} cores, ${process.platform} ${process.arch}, Node ${process.versions.node}, ` +
  `Bun ${bun}, ${serverVersion().replace(" server v=", " ")}. Redis is on loopback unless a load gives a distance.`;
console.log(results.length > 0 ? `${setting}\n\n${ratioTable(results)}` : setting);
if (values.baseline) console.log(`\n${baselineTable(results)}`);
if (values.write) writePage(results, sharedTables, setting);
