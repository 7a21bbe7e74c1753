// The formatters, the linters and the type checker. The type checker needs a build before it.
import { install, run, TOOLS } from "./run.mjs";

install();
run("cargo", ["fmt", "--check"]);
run("cargo", ["clippy", "--locked", "--all-targets", "--", "-D", "warnings"]);
run("cargo", ["fmt", "--check", TOOLS[0]]);
run("cargo", ["clippy", "--locked", ...TOOLS, "--", "-D", "warnings"]);
run("node", ["scripts/circles.mjs", "src", "ts"]);
run("biome", ["ci", "--error-on-warnings"]);
run("tsc", ["--noEmit"]);
run("tsc", ["--project", "ts/dashboard/page"]);
