// The package under test: this checkout's, or that of the baseline, which then runs under the same script.
import { createRequire } from "node:module";
import { resolve } from "node:path";

const { baseline } = JSON.parse(process.argv[2]).load;

export const product = createRequire(baseline ? resolve(baseline, "package.json") : import.meta.url);
