// `doctor --fix`: writes the file that makes Cooper load a global limiter at start.
import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { preloadImport, type Source, unloadedFiles } from "../run/sources.js";

/** What it did, if anything. */
export function writePreload(root: string, sources: Source[]): string[] {
  const unloaded = unloadedFiles(sources);
  if (unloaded.length === 0) return [];
  const taken = readdirSync(join(root, "services")).map((name) => name.toLowerCase().replace(/\..*/, ""));
  let stem = "preload";
  for (let number = 2; taken.includes(stem); number++) stem = `preload-${number}`;
  const lines = [
    "// Cooper loads this file at start because of these characters: middleware(",
    ...unloaded.map(preloadImport),
  ];
  writeFileSync(join(root, "services", `${stem}.ts`), `${lines.join("\n")}\n`, { flag: "wx" });
  return [
    `Wrote services/${stem}.ts, which imports ${unloaded.map(({ name }) => name).join(" and ")}. Restart Cooper.`,
  ];
}
