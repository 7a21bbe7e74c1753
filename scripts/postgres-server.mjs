// Finds the Postgres and the PgBouncer that the ledger's tests start, and installs those that are missing.
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { findOrInstall } from "./find-program.mjs";

const INSTALLS = [
  [
    "apt-get",
    "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postgresql pgbouncer",
  ],
  ["dnf", "dnf install -y postgresql-server; dnf install -y pgbouncer"],
  ["apk", "apk add postgresql pgbouncer"],
  ["pacman", "pacman -S --noconfirm postgresql pgbouncer"],
  ["brew", "brew install postgresql@17 pgbouncer && brew link postgresql@17"],
];

/** Debian keeps each version's programs here, off the PATH. */
const DEBIAN = "/usr/lib/postgresql";

function placesOf(program) {
  const versions = existsSync(DEBIAN) ? readdirSync(DEBIAN).sort((a, b) => b - a) : [];
  return [program, ...versions.map((version) => join(DEBIAN, version, "bin", program))];
}

/** `program` is "postgres" or "initdb". `TEST_POSTGRES_BIN` names the folder of another version's. */
export const findPostgres = (program = "postgres") =>
  process.env.TEST_POSTGRES_BIN
    ? join(process.env.TEST_POSTGRES_BIN, program)
    : findOrInstall(() => placesOf(program), INSTALLS);

export const findPgBouncer = () => findOrInstall(() => ["pgbouncer", "/usr/sbin/pgbouncer"], INSTALLS);
