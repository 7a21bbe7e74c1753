// Makes the ledger's tables at first use, and checks their version.
import type { Query } from "./connection.js";
import { LEDGER_SQL } from "./sql.js";

export const DEFAULT_SCHEMA = "cooper_rate_limit";
const VERSION = 1;
/** Any number that no other program takes as an advisory lock. It spells "cooperrl". */
const SETUP_LOCK = "7165068008998859372";

/** `schema` is a checked name. */
export function inSchema(sql: string, schema: string): string {
  return sql.replaceAll(DEFAULT_SCHEMA, `"${schema}"`);
}

async function hasTables(query: Query, schema: string): Promise<boolean> {
  // Unlike to_regclass, this sees what another connection has made since the transaction began.
  const sql = "select from pg_catalog.pg_tables where schemaname = $1 and tablename = 'quota_ledger'";
  return (await query(sql, [schema])).length > 0;
}

export async function prepareTables(query: Query, schema: string): Promise<void> {
  if (!(await hasTables(query, schema))) {
    await query(`begin isolation level read committed; select pg_advisory_xact_lock(${SETUP_LOCK})`);
    if (!(await hasTables(query, schema))) await query(inSchema(LEDGER_SQL, schema));
    await query("commit");
  }
  const sql =
    "select max(version) as version, getdatabaseencoding() as encoding from cooper_rate_limit.quota_ledger";
  const [found] = await query<{ version: string; encoding: string }>(inSchema(sql, schema));
  if (Number(found?.version) !== VERSION)
    throw new Error(
      `its tables have version ${found?.version}, and this release knows only ${VERSION}. Upgrade cooper-rate-limit`,
    );
  if (found?.encoding !== "UTF8" && found?.encoding !== "SQL_ASCII")
    throw new Error(
      `its database has the encoding ${found?.encoding}, which cannot hold every key. Use UTF8`,
    );
}
