// What the ledger's tests share: a Postgres and a Redis for a whole file, and a ledger of its own for each test.
import assert from "node:assert/strict";
import { after } from "node:test";
import { isDeepStrictEqual } from "node:util";
import { createLimiter } from "cooper-rate-limit";
import { postgresLedger } from "cooper-rate-limit/postgres";
import pg from "pg";
import { freshName, sleep, storeFor } from "./kit.mjs";
import { startPostgres } from "./postgres.mjs";
import { startRedis, until } from "./servers.mjs";

export const DAY = 86_400_000;
/** A month from here holds the whole of any test. */
export const ANCHOR = new Date(Math.floor(Date.now() / 1000) * 1000 - DAY);
export const QUOTA = { name: "api", period: "month", anchor: ANCHOR, max: 100 };

const pools = [];

/** It is ended with the file, since a store needs it until it has closed. */
export function poolAt(connectionString, options) {
  pools.push(new pg.Pool({ connectionString, idleTimeoutMillis: 2000, ...options }).on("error", () => {}));
  return pools.at(-1);
}

export async function listed(ledger, filter) {
  const periods = [];
  for await (const period of ledger.periods(filter)) periods.push(period);
  return periods;
}

export const usedIn = async (ledger, filter) => (await listed(ledger, filter)).map(({ used }) => used);

/** Waits until `read` gives `expected`, and otherwise fails with what it last gave. */
export async function becomes(read, expected) {
  let last;
  async function isMet() {
    last = await read().catch((error) => error);
    return isDeepStrictEqual(last, expected) || sleep(50);
  }
  await until(isMet).catch(() => assert.deepEqual(last, expected));
}

export async function startLedgers(options) {
  const [postgres, redis] = await Promise.all([startPostgres(options), startRedis()]);
  after(async () => {
    await Promise.all([postgres.stop(), redis.stop()]);
    await Promise.all(pools.map((pool) => pool.end()));
  });
  const shared = poolAt(postgres.url);

  /** A ledger in a new schema, and a new prefix in Redis. */
  function scene(t, { pool = shared, schema = freshName(), store: common } = {}) {
    const [ledger, prefix] = [postgresLedger(pool, { schema }), `app-${schema}`];
    let opened = 0;
    /** Stores with different timeouts share nothing, so each acts as another process. */
    function open(quota, options) {
      const timeout = `${10_000 + opened++}ms`;
      const store = storeFor(t, { url: redis.url, prefix, ledger, timeout, ...common, ...options });
      const limiter = createLimiter({ ...(quota?.limits ? { name: "api" } : QUOTA), store, ...quota });
      return { limiter, store };
    }
    /** Does `work` in such a process, and closes it. */
    async function once(work, quota, options) {
      const { limiter, store } = open(quota, options);
      return work(limiter).finally(() => store.close({ drain: "1m" }));
    }
    async function loseRedis() {
      for (const key of await redis.admin.keys(`${prefix}:*`)) await redis.admin.del(key);
    }
    const sql = async (text, values) =>
      (await shared.query(text.replaceAll("cooper_rate_limit", schema), values)).rows;
    return { ledger, schema, prefix, open, once, loseRedis, sql, used: (filter) => usedIn(ledger, filter) };
  }

  return { postgres, redis, scene };
}

/** The start of a script whose `ledger` is that of a scene. */
export const scriptWith = (url, schema) => `
  import pg from "pg";
  import { postgresLedger } from "cooper-rate-limit/postgres";
  const pool = new pg.Pool({ connectionString: ${JSON.stringify(url)}, allowExitOnIdle: true });
  const ledger = postgresLedger(pool, { schema: "${schema}" });
  const quota = ${JSON.stringify({ ...QUOTA, max: 1e12 })};
`;
