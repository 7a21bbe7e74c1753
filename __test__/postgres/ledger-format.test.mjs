// Version 1 of the ledger's tables, as docs/internals/stored-format.md describes them. A change here needs a new version.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { listed, startLedgers } from "../support/ledger.mjs";

const { scene } = await startLedgers();

const COLUMNS = {
  quota_accounts: `account text, prefix text, limiter text, tier text, unit text, client text, key text, per text, part text,
    exact text`,
  quota_jobs: `account text, job uuid, author int8, units int8, is_reserved bool, starts int8, time int8, until int8,
    reset_at int8, written_at timestamptz`,
  quota_ledger: "version int4, created_at timestamptz",
  quota_periods: `prefix text, limiter text, tier text, unit text, client text, key text, by jsonb, starts_at timestamptz,
    ends_at timestamptz, used int8, reserved int8, limit int8`,
  quota_totals: `account text, starts int8, ends int8, open_until int8, used int8, reserved jsonb, quota int8, quota_at int8,
    reset_at int8, restored int8, restored_at int8, birth int8, version int8, first_birth int8, taken int8, legacy int8,
    taken_at int8, marks jsonb`,
  quota_writers: "writer int8, sequence int8, written_at timestamptz",
};

const [STARTS, NOW, ENDS] = [Date.UTC(2100, 0, 1), Date.UTC(2100, 0, 15), Date.UTC(2100, 1, 1)];
const ACCOUNT = "cooper:rl:account:{=a%00b}:api~quota=month/tokens@user~=ann";

/** A check of 51 that passed the first threshold, the job "open" with an estimate of 20, and the job "done" at 4. */
const ROWS = `
  insert into cooper_rate_limit.quota_accounts values
    ('${ACCOUNT}', 'cooper:rl', 'api', 'quota', 'tokens', '=a%00b', 'a\uFFFDb', 'user', 'ann', '["a\\u0000b","ann"]');
  insert into cooper_rate_limit.quota_totals values
    ('${ACCOUNT}', ${STARTS}, ${ENDS}, ${ENDS}, 75, '{"1139904": 20}', 100, ${NOW}, 0, 0, 0, 2021027343032321, 3,
      2021027343032321, 0, 0, 0, '[[500000000, 100, 752597955479366]]');
  insert into cooper_rate_limit.quota_jobs values
    ('${ACCOUNT}', '2348f998-7442-1257-5d85-959674f9607a', 752597955479368, 20, true, ${STARTS}, ${NOW}, ${NOW}, 0, now()),
    ('${ACCOUNT}', 'a4c3ed04-a95a-3da1-4a9d-235c83d868be', 0, 4, false, ${STARTS}, ${NOW}, ${NOW}, 0, now());
  insert into cooper_rate_limit.quota_writers values (752597955479365, 2, now())`;

test("the tables have version 1, and its columns", async (t) => {
  const { ledger, sql } = scene(t);
  await listed(ledger);
  assert.deepEqual(await sql("select version from cooper_rate_limit.quota_ledger"), [{ version: 1 }]);
  const tables = await sql(`
    select table_name as name, string_agg(column_name || ' ' || udt_name, ', ' order by ordinal_position) as columns
    from information_schema.columns where table_schema = 'cooper_rate_limit' group by 1 order by 1`);
  assert.deepEqual(
    tables.map(({ name, columns }) => [name, columns]),
    Object.entries(COLUMNS).map(([name, columns]) => [name, columns.replace(/\s+/g, " ")]),
  );
});

test("rows that version 1 wrote are read whole: the count, its reservation, its jobs and its threshold", async (t) => {
  const { ledger, sql } = scene(t);
  await listed(ledger);
  await sql(ROWS);
  const [key, by, reported] = ["a\0b", { user: "ann" }, []];
  const period = {
    ...{ prefix: "cooper:rl", limiter: "api", tier: "quota", unit: "tokens", client: "=a%00b", key, by },
    ...{ startsAt: new Date(STARTS), endsAt: new Date(ENDS), used: 75, reserved: 20, limit: 100 },
  };
  assert.deepEqual(await listed(ledger, { key }), [period]);

  const store = memoryStore({ ledger, hashKeys: false, clock: () => NOW + 1000 });
  t.after(() => store.close());
  const limiter = createLimiter({
    name: "api",
    limits: [
      { name: "quota", period: "month", unit: "tokens", per: "user", max: 100, thresholds: [0.5, 0.8] },
    ],
    onThreshold: (_, { threshold }) => reported.push(threshold),
    store,
  });
  const [{ used, reserved }] = await limiter.usage(key, { by });
  assert.deepEqual([used, reserved], [75, 20]);
  await limiter.charge(key, { by, cost: { tokens: 4 }, jobId: "done" });
  await limiter.charge(key, { by, cost: { tokens: 30 }, jobId: "open" });
  await store.close({ drain: "1m" });
  assert.deepEqual([await listed(ledger), reported], [[{ ...period, used: 85, reserved: 0 }], [0.8]]);
});
