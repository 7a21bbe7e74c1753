// The formatters, the linters and the type checker. The type checker needs a build before it.
import { install, run } from "./run.mjs";

install();
run("cargo", ["fmt", "--check"]);
run("cargo", ["clippy", "--locked", "--all-targets", "--", "-D", "warnings"]);
run("biome", ["ci", "--error-on-warnings"]);
run("tsc", ["--noEmit"]);
run("tsc", ["--project", "ts/dashboard/page"]);
