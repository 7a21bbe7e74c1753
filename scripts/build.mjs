// Builds the release addon and the JS. Arguments go to `napi build`, as in `--target <triple>`.
import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { install, publicTypes, root, run } from "./run.mjs";

install();
const binding = ["--output-dir", "native", "--js", "binding.js", "--dts", "binding.d.ts"];
run("napi", ["build", "--release", "--platform", ...binding, ...process.argv.slice(2), "--", "--locked"]);
rmSync(join(root, "dist"), { recursive: true, force: true });
run("tsc", []);
writeFileSync(join(root, "index.d.ts"), publicTypes());
