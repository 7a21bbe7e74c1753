// ledger.sql applies the usual entry by a shortcut. A copy without it shows what the result must be.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import fc from "fast-check";
import pg from "pg";
import { startPostgres } from "../support/postgres.mjs";
import { root } from "../support/programs.mjs";

const [DAY, STARTS] = [86_400_000, 1_800_000_000_000];
const NOON = STARTS + DAY / 2;

const mostly = (usual, ...others) =>
  fc.oneof({ arbitrary: usual, weight: 12 }, { arbitrary: fc.constantFrom(...others), weight: 1 });
const usually = (value, ...others) => mostly(fc.constant(value), ...others);
const time = fc.integer({ min: NOON, max: NOON + 20 });

const entry = fc.record({
  kind: usually("units", "read", "restore", "take_over"),
  starts: usually(STARTS, STARTS - DAY, STARTS + DAY / 4),
  ends: usually(STARTS + DAY, STARTS + 2 * DAY),
  is_given: fc.boolean(),
  birth: usually(5, 0, 6),
  reset_at: usually(0, 0, 0, NOON + 10),
  version: fc.nat(20),
  moment: mostly(time, NOON + DAY),
  time,
  since: time,
  until: time,
  quota: fc.constantFrom(null, 10, 20),
  is_check: fc.boolean(),
  is_current: fc.boolean(),
  units: mostly(fc.nat(9), -15, 200, Number.MAX_SAFE_INTEGER),
  reserved: usually(0, 2, -1),
  legacy: fc.nat(2),
});
const entries = usually(1, 2, 3).chain((length) => fc.array(entry, { minLength: length, maxLength: length }));

test("the shortcut for the usual entry gives the replies and the rows that the loop gives", async (t) => {
  const postgres = await startPostgres();
  const client = new pg.Client(postgres.url);
  t.after(() => client.end().then(postgres.stop));
  await client.connect();
  const sql = readFileSync(join(root, "dist/postgres/ledger.sql"), "utf8");
  for (const schema of ["whole", "loop_only"])
    await client.query(sql.replaceAll("cooper_rate_limit", schema));
  await client.query(`create or replace function loop_only.quota_add_usual(accounts jsonb, now bigint)
    returns table (place bigint, reply json) language sql as 'select 0::bigint, null::json where false'`);

  async function record(schema, batch) {
    const replies = await client.query(`select ${schema}.quota_record($1)::json -> 'periods' as periods`, [
      batch,
    ]);
    const totals = await client.query(`select * from ${schema}.quota_totals order by account, starts`);
    return [replies.rows, totals.rows];
  }
  async function countUsual(accounts) {
    await client.query("begin");
    const { rowCount } = await client.query("select from whole.quota_add_usual($1, 0)", [
      JSON.stringify(accounts),
    ]);
    await client.query("rollback");
    return rowCount;
  }

  let usual = 0;
  const batches = fc.sample(fc.array(entries, { minLength: 150, maxLength: 150 }), { seed: 1, numRuns: 12 });
  for (const [confirmed, drawn] of batches.entries()) {
    const names = { limiter: "api", tier: "month", client: "ann" };
    const accounts = drawn.map((entries, place) => ({ account: `a${1000 + place}`, ...names, entries }));
    const batch = { writer: 1, sequence: confirmed + 1, confirmed, now: NOON, prefix: "app", accounts };
    usual += await countUsual(accounts);
    assert.deepEqual(await record("whole", batch), await record("loop_only", batch));
  }
  assert(usual > 300, `only ${usual} entries took the shortcut`);
});
