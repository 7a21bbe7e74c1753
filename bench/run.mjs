// npm run bench -- [load ...] [--rounds 5] [--seconds 1] [--only <pattern>] [--write]
import { readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { serverVersion, startCluster, startRedis } from "../__test__/support/servers.mjs";
import { loads } from "./loads.mjs";
import { CEILING, chart, detailTable, ratioTable, summarise } from "./report.mjs";
import { ceiling, round } from "./round.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    rounds: { type: "string", default: "5" },
    seconds: { type: "string", default: "1" },
    only: { type: "string", default: "" },
    write: { type: "boolean", default: false },
  },
});
const chosen = positionals.length > 0 ? positionals : Object.keys(loads);
const unknown = chosen.find((id) => !Object.hasOwn(loads, id));
if (unknown)
  throw new Error(`There is no load "${unknown}". The loads are ${Object.keys(loads).join(", ")}.`);

const starters = {
  memory: async () => [],
  redis: async () => [await startRedis()],
  cluster: async () => (await startCluster()).primaries,
};

async function measure(id) {
  const load = loads[id];
  const servers = await starters[load.on]();
  const names = [...load.run, ...(id === "redis" ? [CEILING] : [])].filter((name) => name.match(values.only));
  const rounds = Object.fromEntries(names.map((name) => [name, []]));
  for (let turn = 0; turn < Number(values.rounds); turn++) {
    // Rounds are interleaved, and each starts with another contender.
    for (const name of names.map((_, place) => names[(place + turn) % names.length])) {
      const result =
        name === CEILING
          ? ceiling(servers[0], /valkey/i.test(serverVersion()))
          : round(name, load, Number(values.seconds), servers);
      rounds[name].push(await result);
    }
  }
  await Promise.all(servers.map((server) => server.stop()));
  return summarise(load, rounds);
}

const results = [];
for (const id of chosen) {
  results.push(await measure(id));
  console.log(`${detailTable(results.at(-1))}\n`);
}
const setting =
  `${cpus()[0].model.trim()}, ${cpus().length} cores, ${process.platform} ${process.arch}, Node ${process.versions.node}, ` +
  `${serverVersion().replace(" server v=", " ")} on loopback. Medians of ${values.rounds} rounds of ${values.seconds} s.`;
console.log(`${setting}\n\n${ratioTable(results)}`);

if (values.write) {
  const page = new URL("../docs/performance.md", import.meta.url);
  const sections = {
    ratios: `${setting}\n\n${ratioTable(results)}`,
    details: results.map(detailTable).join("\n\n"),
  };
  const fill = (_, name) => `<!-- ${name} -->\n${sections[name]}\n<!-- end -->`;
  writeFileSync(
    page,
    readFileSync(page, "utf8").replace(/<!-- (ratios|details) -->[\s\S]*?<!-- end -->/g, fill),
  );
  writeFileSync(new URL("performance.svg", page), chart(results));
}
