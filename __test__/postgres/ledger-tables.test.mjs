// The ledger as a table: what names a row, how rows are listed and pruned, and what it refuses.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { inspect } from "node:util";
import { createLimiter, memoryStore, redisStore } from "cooper-rate-limit";
import { postgresLedger } from "cooper-rate-limit/postgres";
import pg from "pg";
import { inTurn, started, together } from "../support/kit.mjs";
import { ANCHOR, listed, poolAt, scriptWith, startLedgers, usedIn } from "../support/ledger.mjs";
import { atPort, queryAt } from "../support/postgres.mjs";
import { cli, script } from "../support/programs.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import { sweep } from "../support/sweep.mjs";

const { postgres, redis, scene } = await startLedgers({
  hba: ["host all guarded 127.0.0.1/32 scram-sha-256", "host all all 127.0.0.1/32 trust"],
});
const PASSWORD = "hunter2";
const as = (username, password = "") => Object.assign(new URL(postgres.url), { username, password }).href;

const KEYS = [
  `'; drop table quota_totals; --`,
  `"a"\\ $1 $$ {b},%41`,
  "a\0b",
  "a\uFFFDb",
  "\\u0000",
  "cooper_rate_limit",
  "名前 🎉",
  " a\n",
  "é".repeat(512),
];

describe("a ledger's rows", { concurrency: 4 }, () => {
  for (const hashKeys of [false, true]) {
    for (const kind of ["Redis", "memory"]) {
      test(`in ${kind} with hashKeys: ${hashKeys}, each key and part stays text and has its own row`, async (t) => {
        const { ledger, open } = scene(t);
        const store = kind === "Redis" ? open({}, { hashKeys }).store : memoryStore({ ledger, hashKeys });
        const limits = [
          { name: "team", period: "month", anchor: ANCHOR, max: 100 },
          { name: "seat", period: "month", anchor: ANCHOR, max: 100, per: "user" },
        ];
        const limiter = createLimiter({ name: "api", limits, store });
        const long = ["a", "b"].map((end) => "x".repeat(60_000) + end);
        const keys = [...KEYS, ...long, { ip: "203.0.113.7" }, "203.0.113.7", { ip: "2001:db8::1" }, 42];
        const partOf = (n) => KEYS[n % KEYS.length];
        await together(keys.length, (n) =>
          limiter.consume(keys[n], { cost: n + 1, by: { user: partOf(n) } }),
        );
        await store.close();
        assert.equal((await listed(ledger)).length, 2 * keys.length);
        for (const [n, key] of keys.entries()) {
          const rows = await listed(ledger, { key });
          const [seat, team] = rows.toSorted((a, b) => a.tier.localeCompare(b.tier));
          assert.deepEqual([rows.length, team.used, seat.used, team.by], [2, n + 1, n + 1, null]);
          if (key.ip) assert.match(team.key, /^(203\.0\.113\.7$|2001:db8:)/);
          else assert.equal(team.key, hashKeys || long.includes(key) ? null : String(key));
          if (hashKeys || partOf(n).length > 64) assert.match(seat.by.user, /^#[\w-]+$/);
          else assert.deepEqual(seat.by, { user: partOf(n) });
        }
      });
    }
  }

  test("a period has every field, the view has the same, and client is the id that top prints", async (t) => {
    const { ledger, once, prefix, sql } = scene(t);
    const work = async (limiter) => {
      await limiter.consume("sk-secret", { cost: { tokens: 5 } });
      await limiter.consume("sk-secret", { cost: { tokens: 2 }, reserve: true, max: 70 });
      return (await limiter.usage("sk-secret"))[0];
    };
    const { name: tier, resetsAt: endsAt } = await once(work, { unit: "tokens" });
    const [{ client, ...period }] = await listed(ledger);
    const common = { prefix, limiter: "api", tier, unit: "tokens", key: null, by: null };
    assert.deepEqual(period, { ...common, startsAt: ANCHOR, endsAt, used: 7, reserved: 2, limit: 70 });
    assert.deepEqual(await sql("select * from cooper_rate_limit.quota_periods"), [
      { ...common, client, starts_at: ANCHOR, ends_at: endsAt, used: "7", reserved: "2", limit: "70" },
    ]);
    assert((await cli(["top", "--url", redis.url, "--prefix", prefix])).stdout.includes(client));
    assert(!inspect(await sql("select * from cooper_rate_limit.quota_accounts")).includes("secret"));
  });

  test("prefixes and limiters count apart, and each is a filter", async (t) => {
    const { once, used, prefix } = scene(t);
    const other = `other-${prefix}`;
    await once((limiter) => limiter.consume("acme", { cost: 1 }));
    await once((limiter) => limiter.consume("acme", { cost: 2 }), { name: "mail" });
    await once((limiter) => limiter.consume("acme", { cost: 4 }), {}, { prefix: other });
    const filters = [
      {},
      { prefix },
      { limiter: "api" },
      { limiter: "api", prefix: other },
      { key: "nobody" },
    ];
    const found = await Promise.all(filters.map(async (filter) => (await used(filter)).sort()));
    assert.deepEqual(found, [[1, 2, 4], [1, 2], [1, 4], [4], []]);
  });

  test("counts are exact to 2^53, whatever parsers and session settings the app has", async (t) => {
    const types = { getTypeParser: () => () => "spoilt" };
    const options =
      "-c default_transaction_isolation=serializable -c search_path=nowhere -c DateStyle=German";
    const { once, ledger, loseRedis } = scene(t, { pool: poolAt(postgres.url, { types, options }) });
    const max = 999_999_999_999_999;
    await once((limiter) => limiter.consume("acme", { cost: max - 8 }), { max });
    await together(6, () => once((limiter) => limiter.consume("acme"), { max }));
    const [{ used, limit, startsAt }] = await listed(ledger);
    assert.deepEqual([used, limit, startsAt], [max - 2, max, ANCHOR]);
    await loseRedis();
    assert.equal((await once((limiter) => limiter.usage("acme"), { max }))[0].used, max - 2);
    // No one cost is larger than that, but charges may pass the limit.
    await once((limiter) => inTurn(8, () => limiter.charge("acme", { cost: max })), { max });
    await once((limiter) => limiter.charge("acme", { cost: Number.MAX_SAFE_INTEGER - 9 * max + 1 }), { max });
    assert.deepEqual(await usedIn(ledger), [Number.MAX_SAFE_INTEGER - 1]);
  });

  test("a pool that asks for binary results gives the same", async (t) => {
    const { once, used } = scene(t, { pool: poolAt(postgres.url, { binary: true }) });
    await once((limiter) => limiter.consume("acme", { cost: 7 }));
    assert.deepEqual(await used(), [7]);
  });

  test("processes and jobs that are a week old are pruned, and their totals stay", async (t) => {
    const { once, sql, used } = scene(t);
    const charge = (n) => once((limiter) => limiter.charge("acme", { cost: 2, jobId: `job${n}` }));
    const sizes = () =>
      together(
        2,
        async (n) => (await sql(`select from cooper_rate_limit.quota_${["writers", "jobs"][n]}`)).length,
      );
    const age = (days) =>
      together(2, (n) =>
        sql(
          `update cooper_rate_limit.quota_${["writers", "jobs"][n]} set written_at = written_at - interval '${days} days'`,
        ),
      );
    await inTurn(3, charge);
    await age(6);
    await charge(3);
    assert.deepEqual(await sizes(), [4, 4]);
    await age(2);
    await charge(4);
    assert.deepEqual([await sizes(), await used()], [[2, 2], [10]]);
  });

  test("periods lists each row once, in steady memory, and reads rows in proportion", async (t) => {
    const rows = sweep(20_000, 1_000_000);
    const { schema, sql, once } = scene(t);
    await once((limiter) => limiter.consume("acme"));
    const copy = (table, changes) =>
      sql(`insert into cooper_rate_limit.${table}
        select copy.* from cooper_rate_limit.${table} one, generate_series(2, ${rows}) n,
          jsonb_populate_record(one, jsonb_build_object('account', 'copy' || n, ${changes})) copy`);
    await Promise.all([copy("quota_accounts", "'client', n::text"), copy("quota_totals", "'used', n")]);
    const { result } = await script(
      `${scriptWith(postgres.url, schema)}
      const [began, marks] = [performance.now(), []];
      let [count, sum] = [0, 0];
      for await (const { used } of ledger.periods({ limiter: "api" })) {
        sum += used;
        if (++count % ${rows / 4}) continue;
        gc();
        marks.push({ ms: Math.round(performance.now() - began), heap: process.memoryUsage().heapUsed });
      }
      await pool.query("select pg_stat_force_next_flush()").catch(() => {});
      await pool.end();
      console.log(JSON.stringify({ count, sum, marks }));`,
      { packages: ["pg"], flags: ["--expose-gc"], timeout: 600_000 },
    );
    const { count, sum, marks } = result;
    t.diagnostic(
      `${rows} rows, after each quarter: ${marks.map(({ ms, heap }) => `${ms} ms ${(heap / 1e6).toFixed(1)} MB`)}`,
    );
    assert.deepEqual([count, sum], [rows, (rows * (rows + 1)) / 2]);
    assert(marks.at(-1).heap - marks[0].heap < 1e6);
    const [{ read }] = await sql(`select sum(seq_tup_read + idx_tup_fetch) as read from pg_stat_user_tables
      where schemaname = 'cooper_rate_limit'`);
    assert(read > 0 && read < 5 * rows, `Postgres read ${read} rows`);
  });
});

describe("a ledger names the cause, and shows no password", { concurrency: 4 }, () => {
  const saying = (pattern) => (error) => {
    assert.match(error.message, pattern);
    assert.match(error.code, /^ERR_RATE_LIMIT_/);
    assert(!inspect(error, { depth: 9 }).includes(PASSWORD), error.message);
    return true;
  };

  test("for something that is not a pool, a ledger or a schema's name", () => {
    const url = as("postgres", PASSWORD);
    const pool = poolAt(url);
    for (const [make, pattern] of [
      [() => postgresLedger(), /pool is missing.*new Pool/],
      [() => postgresLedger(url), /not a pool/],
      [() => postgresLedger({ connectionString: url }), /not a pool/],
      [() => postgresLedger(Promise.resolve(pool)), /not a pool/],
      [() => postgresLedger(new pg.Client(url)), /one client, and not a pool/],
      [() => postgresLedger(pool, { shema: "a" }), /shema/],
      [() => postgresLedger(pool, url), /schema/],
      [() => postgresLedger(pool, { schema: 5 }), /schema/],
      ...["", 'a"; drop', "pg_x", "1a", "a.b", "a".repeat(64)].map((schema) => [
        () => postgresLedger(pool, { schema }),
        /schema/,
      ]),
      ...[pool, url, postgresLedger].flatMap((ledger) => [
        [() => memoryStore({ ledger }), /not a ledger.*postgresLedger\(pool\)/],
        [() => redisStore({ url: redis.url, ledger }), /not a ledger/],
      ]),
      [() => memoryStore({ hashKeys: false }), /hashKeys.*give a ledger/],
    ])
      assert.throws(make, saying(pattern), String(make));
  });

  test("for a bad filter", async (t) => {
    const { ledger } = scene(t);
    for (const [filter, pattern] of [
      [{ key: undefined }, /key/],
      [{ key: { ip: "nowhere" } }, /not a key/],
      [{ name: "api" }, /name/],
      [{ limiter: 5 }, /limiter/],
      [{ endedAfter: "last month" }, /endedAfter/],
      [{ endedBefore: new Date(Number.NaN) }, /endedBefore/],
      [{ endedAfter: "2027-02-01", endedBefore: "2027-01-01" }, /before endedAfter/],
    ])
      await assert.rejects(listed(ledger, filter), saying(pattern), inspect(filter));
  });

  test("for a database that cannot be used", async (t) => {
    await queryAt(postgres.url, "create role guarded login password 'another'");
    const cutting = await started(t, startProxy(postgres.port, { request: dropLink }));
    const url = as("postgres", PASSWORD);
    for (const [database, pattern] of [
      [as("guarded", PASSWORD), /password authentication failed for user "guarded"/],
      [`${url}_missing`, /database "postgres_missing" does not exist/],
      [atPort(url, new URL(cutting.url).port), /Connection terminated|ECONNRESET/],
      [await postgres.createDatabase("encoding 'LATIN1' template template0"), /encoding LATIN1.*Use UTF8/],
    ]) {
      // Several at once, since a failed connection must not be taken for a pool that hangs.
      const ledger = postgresLedger(poolAt(database));
      await inTurn(2, () => together(3, () => assert.rejects(listed(ledger), saying(pattern))));
    }
  });

  test("for tables of a newer version, also when they change under it", async (t) => {
    const { ledger, schema, sql } = scene(t);
    await listed(ledger);
    await sql("update cooper_rate_limit.quota_ledger set version = 2");
    const newer = saying(/version 2, and this release knows only 1\. Upgrade/);
    await assert.rejects(listed(postgresLedger(poolAt(postgres.url), { schema })), newer);
    await assert.rejects(listed(ledger), newer);
  });

  test("for a role that lacks a right, which needs none to create tables once they are there", async (t) => {
    await queryAt(postgres.url, "create role app login");
    const { ledger, schema, sql, once, used } = scene(t, { pool: poolAt(as("app", PASSWORD)) });
    await assert.rejects(listed(ledger), saying(/permission denied for database postgres\. Grant/));
    await listed(postgresLedger(poolAt(postgres.url), { schema }));
    await assert.rejects(listed(ledger), saying(/permission denied for schema/));
    await sql("grant usage on schema cooper_rate_limit to app");
    await assert.rejects(listed(ledger), saying(/permission denied for table quota_/));
    await sql("grant select, insert, update, delete on all tables in schema cooper_rate_limit to app");
    await once((limiter) => limiter.charge("acme", { cost: 3, jobId: "a" }));
    assert.deepEqual(await used(), [3]);
  });
});

test("a schema may have a reserved word or a hyphen for its name", async (t) => {
  for (const schema of ["user", "my-billing", "public"]) {
    const { once, used } = scene(t, { schema });
    await once((limiter) => limiter.charge("acme", { cost: 3, jobId: "a" }));
    assert.deepEqual(await used(), [3]);
  }
});
