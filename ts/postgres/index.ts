// `cooper-rate-limit/postgres`: a ledger in the user's own database.
import { unavailable } from "../common/errors.js";
import { fields, Given, text } from "../options/read.js";
import type { LedgerWriter } from "../options/store.js";
import type { Ledger } from "../types.js";
import { Connections, causeOf, type Pool, type Query } from "./connection.js";
import { listPeriods, readFilter } from "./periods.js";
import { DEFAULT_SCHEMA, inSchema, prepareTables } from "./tables.js";

export type { Ledger, LedgerPeriod, PeriodFilter } from "../types.js";

export interface PostgresLedgerOptions {
  /** Where its tables are. The default is `"cooper_rate_limit"`. */
  schema?: string | undefined;
}

/** With a stricter isolation than Postgres's default, two writes of one account can conflict. */
const SERIALIZATION_FAILURE = "40001";
const MOST_CONFLICTS = 20;

function readPool(value: unknown): Pool {
  const pool = value as Partial<Pool> | null | undefined;
  if (typeof pool?.connect === "function" && typeof pool.totalCount === "number") return pool as Pool;
  const cause = typeof pool?.connect === "function" ? "it is one client, and not a pool" : "it is not a pool";
  return new Given("pool", value, undefined, true).refuse(
    cause,
    'Give new Pool({ connectionString }), from the package "pg"',
  );
}

function readSchema(given: Given): string {
  const schema = text(given, 'schema: "billing"').trim();
  if (/^(?!pg_)[a-z_][a-z0-9_-]{0,62}$/.test(schema)) return schema;
  return given.refuse(
    "a schema's name has up to 63 lower-case letters, digits, _ and -, and starts with no digit and not with pg_",
    'Write schema: "billing"',
  );
}

/**
 * Keeps every quota's count in Postgres, to send invoices from. Give it to a store as `ledger`.
 *
 * ```ts
 * const ledger = postgresLedger(new Pool({ connectionString }));
 * const store = redisStore({ url, ledger, hashKeys: false });
 * ```
 */
export function postgresLedger(pool: Pool, options?: PostgresLedgerOptions): Ledger {
  const given = fields(new Given("", options ?? {}), { names: ["schema"], example: '{ schema: "billing" }' });
  const schema = given.schema.or(DEFAULT_SCHEMA, readSchema);
  const connections = new Connections(readPool(pool));
  let isPrepared = false;

  async function run<Row>(sql: string, values: unknown[]): Promise<Row[]> {
    const attempt = async (query: Query, conflicts = 0): Promise<Row[]> => {
      if (!isPrepared) await prepareTables(query, schema);
      isPrepared = true;
      return query<Row>(inSchema(sql, schema), values).catch(async (error) => {
        if (error?.code === SERIALIZATION_FAILURE && conflicts < MOST_CONFLICTS)
          return attempt(query, conflicts + 1);
        isPrepared = false;
        // If the tables have changed, that is the better reason.
        if (error?.severity === "ERROR") await prepareTables(query, schema);
        throw error;
      });
    };
    return connections.use(attempt).catch((error) => {
      throw unavailable(`The ledger in Postgres cannot be used: ${causeOf(error)}.`);
    });
  }

  const ledger: Ledger & LedgerWriter = {
    periods(filter) {
      // A later release may have changed the tables since the last look. A write checks their version by itself.
      isPrepared = false;
      return listPeriods(run, readFilter(filter));
    },
    async record(batch) {
      const [row] = await run<{ reply: string }>("select cooper_rate_limit.quota_record($1) as reply", [
        batch,
      ]);
      return String(row?.reply);
    },
  };
  return ledger;
}
