// Records which source each file in native/ was built from, so that a current cross-built binary is kept
// and a stale one is never packed. It imports no package, since it runs before the install.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { root } from "./run.mjs";

const folder = join(root, "native");
const recordFile = join(folder, "built.json");
const sha256 = (data) => createHash("sha256").update(data).digest("hex");
const hashOf = (...path) => sha256(readFileSync(join(...path)));
const records = () => (existsSync(recordFile) ? JSON.parse(readFileSync(recordFile, "utf8")) : {});

export const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));

/** A hash of all that `napi build` reads. The loader that it writes holds the version and the package names. */
export function sourceHash() {
  const sources = readdirSync(join(root, "src"), { recursive: true }).map(
    (name) => `src/${name.replaceAll("\\", "/")}`,
  );
  const files = ["Cargo.toml", "Cargo.lock", "build.rs", ...sources.sort()]
    .filter((name) => statSync(join(root, name)).isFile())
    .map((name) => [name, hashOf(root, name)]);
  return sha256(JSON.stringify([manifest.version, manifest.napi, files]));
}

/** The target of a build that names none. */
export function defaultTarget() {
  return (
    process.env.CARGO_BUILD_TARGET ??
    /^host: (\S+)/m.exec(execFileSync("rustc", ["-vV"], { encoding: "utf8" }))[1]
  );
}

/** The file that napi writes for a target. A glibc version, as in `…-gnu.2.17`, is no part of the name. */
export async function binaryFor(target) {
  const { parseTriple } = await import("@napi-rs/cli");
  return `${manifest.napi.binaryName}.${parseTriple(target.split(".")[0]).platformArchABI}.node`;
}

export const binaries = () =>
  existsSync(folder) ? readdirSync(folder).filter((name) => name.endsWith(".node")) : [];

/** `details` is `{ source, cross }`: the source's hash, and whether a cross toolchain linked the files. */
export function record(names, details) {
  const added = names.map((name) => [name, { ...details, sha256: hashOf(folder, name) }]);
  writeFileSync(recordFile, `${JSON.stringify({ ...records(), ...Object.fromEntries(added) }, null, 2)}\n`);
}

/** The file's record, if it was built from this source and has not been replaced since. */
export function currentRecord(name, source) {
  const found = records()[name];
  const intact = found && existsSync(join(folder, name)) && found.sha256 === hashOf(folder, name);
  return intact && found.source === source ? found : undefined;
}
