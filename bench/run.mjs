// npm run bench -- [load or group ...] [--rounds 5] [--seconds 1] [--warm-up 1] [--only <pattern>] [--write]
//                   [--baseline <a built checkout of another version>]
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { tool } from "../__test__/support/programs.mjs";
import { serverVersion } from "../__test__/support/servers.mjs";
import { program, Stalled } from "./children.mjs";
import { BASELINE, groups, loads } from "./loads.mjs";
import { measureOutbound } from "./outbound.mjs";
import { writePages } from "./page.mjs";
import {
  appTable,
  baselineTable,
  detailTable,
  distanceNote,
  ratioTable,
  scriptTable,
  summarise,
} from "./report.mjs";
import { round } from "./round.mjs";
import { measureShared } from "./shared.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "5" },
    seconds: { type: "string", default: "1" },
    "warm-up": { type: "string", default: "1" },
    only: { type: "string", default: "" },
    baseline: { type: "string" },
    write: { type: "boolean", default: false },
  },
});
const chosen =
  positionals.length > 0 ? positionals.flatMap((id) => groups.get(id) ?? id) : Object.keys(loads);
const unknown = chosen.find((id) => !Object.hasOwn(loads, id));
if (unknown)
  throw new Error(
    `There is no load "${unknown}". Choose from ${[...groups.keys(), ...Object.keys(loads)].join(", ")}.`,
  );
if (values.write && values.only)
  throw new Error("--write needs every contender of a load. Leave out --only.");
const warmUpSeconds = Number(values["warm-up"]);
/** Turns are short, so that a machine's slow spells fall on all contenders alike. */
const TURN_SECONDS = 0.1;
/** How often a round is tried on a machine that stalls. */
const TRIES = 3;

function contendersOf(load) {
  return load.run.flatMap((entry) => {
    const { name, label = name, against, ...changes } = typeof entry === "string" ? { name: entry } : entry;
    if (!label.match(values.only)) return [];
    const settings = { ...load, ...changes, warmUpSeconds };
    const current = { name, label, against, settings, rounds: [] };
    if (!values.baseline || !name.startsWith("ours") || settings.noBaseline) return [current];
    const old = { ...settings, baseline: values.baseline };
    return [current, { name, label: BASELINE + label, settings: old, rounds: [] }];
  });
}

async function steadyRound(contenders, { turnSeconds = TURN_SECONDS }) {
  const turns = Math.max(1, Math.round(values.seconds / turnSeconds));
  for (let tries = 1; ; tries++) {
    try {
      return await round(contenders, { turns, turnSeconds });
    } catch (error) {
      if (!(error instanceof Stalled) || tries === TRIES) throw error;
      console.error(`A round is run again, because Redis was late:\n${error.message}`);
    }
  }
}

async function measure(load) {
  const contenders = contendersOf(load);
  for (let done = 0; done < Number(values.rounds); done++) {
    for (const [place, figures] of (await steadyRound(contenders, load)).entries())
      contenders[place].rounds.push(figures);
  }
  return summarise(load, contenders);
}

const [results, sharedTables] = [[], new Map()];
for (const load of chosen.map((id) => loads[id])) {
  if (load.shared || load.api) {
    sharedTables.set(load, await (load.api ? measureOutbound : measureShared)(load, values.only));
    console.log(`${sharedTables.get(load)}\n`);
    continue;
  }
  const result = await measure(load);
  const note = `Medians of ${values.rounds} processes. ${distanceNote(result.roundTripMs)}`;
  results.push(result);
  console.log(`${detailTable(result)}\n\n${note.trim()}\n`);
}
const bun = (await program(tool("bun"), ["--version"], "Run npm install.")).trim();
const setting =
  `${cpus()[0].model.trim()}, ${cpus().length} cores, ${process.platform} ${process.arch}, Node ${process.versions.node}, ` +
  `Bun ${bun}, ${serverVersion().replace(" server v=", " ")}. Redis is on loopback unless a load gives a distance.`;
const tables = [appTable, ratioTable, scriptTable, baselineTable].map((tableOf) => tableOf(results));
console.log([setting, ...tables.filter(Boolean)].join("\n\n"));
if (values.write) writePages(results, sharedTables, setting);
