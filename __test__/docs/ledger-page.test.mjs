import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { postgresLedger } from "cooper-rate-limit/postgres";
import pg from "pg";
import { queryAt, startPostgres } from "../support/postgres.mjs";
import { root } from "../support/programs.mjs";

const read = (name) => readFileSync(join(root, name), "utf8");

test("the SQL file and the reference's grants are enough for an app, and with only select for a reader", async (t) => {
  const postgres = await startPostgres();
  const page = read("docs/reference/ledger.md");
  const [[, file], [, grants]] = [/cooper-rate-limit\/(\S+\.sql)/.exec(page), /```sql\n(.*?)```/s.exec(page)];
  const forReader = grants.replaceAll("to app", "to reader").replace(", insert, update, delete", "");
  await queryAt(
    postgres.url,
    `${read(file)}; create role app login; create role reader login; ${grants} ${forReader}`,
  );
  const [app, reader] = ["app", "reader"].map(
    (user) => new pg.Pool({ connectionString: postgres.url.replace("postgres@", `${user}@`) }),
  );
  t.after(() => Promise.all([app.end(), reader.end()]).then(postgres.stop));

  const store = memoryStore({ ledger: postgresLedger(app), hashKeys: false });
  const limiter = createLimiter({ name: "api", period: "year", max: 100, store });
  await limiter.charge("ann", { cost: 7, jobId: "export-1" });
  await store.close({ drain: "20s" });
  const listed = [];
  for await (const { key, used } of postgresLedger(reader).periods()) listed.push({ key, used });
  const { rows } = await reader.query("select key, used::integer from cooper_rate_limit.quota_periods");
  assert.deepEqual([listed, rows], Array(2).fill([{ key: "ann", used: 7 }]));
});
