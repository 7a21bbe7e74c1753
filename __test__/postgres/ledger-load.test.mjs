// Several processes bill one quota while Redis and Postgres fail. The ledger must equal their books, and Redis the ledger.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { postgresLedger } from "cooper-rate-limit/postgres";
import { startBilling } from "../support/billing.mjs";
import { codesIn, started, together } from "../support/kit.mjs";
import { becomes, listed, poolAt, scriptWith, startLedgers } from "../support/ledger.mjs";
import { atPort, queryAt, startPgBouncer, startPostgres } from "../support/postgres.mjs";
import { script, startScript } from "../support/programs.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import {
  restrict,
  startCluster,
  startRedis,
  startSentinel,
  startTwemproxy,
  until,
} from "../support/servers.mjs";

const { postgres, redis, scene } = await startLedgers();
const packages = ["pg"];

/** Ends the load and the processes. `database` is a way to the ledger on which nothing fails. */
async function assertExact(billing, database) {
  const answered = await billing.stop();
  const ledger = postgresLedger(poolAt(database));
  const inLedger = () =>
    together(answered.length, async (key) => {
      const periods = await listed(ledger, { key });
      return periods.map(({ used, reserved }) => ({ used, reserved }));
    });
  const expected = answered.map((used) => [{ used, reserved: 0 }]);
  await becomes(inLedger, expected);
  await billing.useAll();
  const inRedis = async () => (await billing.read()).map(({ used }) => used);
  await becomes(inRedis, answered);
  await billing.terminate();
  await billing.assertBilled(answered);
  assert.deepEqual(await inLedger(), expected);
}

async function restartEmpty(server, billing) {
  await server.stop();
  await billing.outage();
  await server.start();
  await billing.decidedBy("store");
}

describe("the ledger equals what callers were answered, and Redis agrees", { concurrency: 2 }, () => {
  test("through an empty restart, a full Redis, a crash of Postgres, lost commits and two deploys", async (t) => {
    const [own, redis] = await Promise.all([started(t, startPostgres()), started(t, startRedis())]);
    const proxy = await started(t, startProxy(own.port));
    const database = atPort(own.url, new URL(proxy.url).port);
    const billing = startBilling(t, { store: { url: redis.url }, database });
    await billing.start();
    await restartEmpty(redis, billing);

    let cut = 0;
    proxy.hooks.reply = (chunk, link) =>
      chunk.includes('"periods"') && ++cut % 2 ? dropLink(chunk, link) : 0;
    await redis.admin.config("SET", "maxmemory", 1);
    await billing.outage();
    await redis.admin.config("SET", "maxmemory", 0);
    await until(() => cut >= 6, "replies to be cut");
    await billing.replaceAll();
    delete proxy.hooks.reply;

    await own.stop();
    await until(() => billing.warnings().includes("LEDGER_DOWN"));
    await billing.decidedBy("store");
    await Promise.all([billing.replaceAll(), own.start(), redis.admin.flushall()]);
    await billing.decidedBy("store");
    await assertExact(billing, own.url);
  });

  test("through PgBouncer, with a deploy, and then a failover to a replica that is behind", async (t) => {
    const [{ primary, replica, sentinel }, bouncer, database] = await Promise.all([
      started(t, startSentinel()),
      started(t, startPgBouncer(postgres)),
      postgres.createDatabase(),
    ]);
    const store = { sentinel: { name: "main", nodes: [sentinel.url] }, hashKeys: false };
    const billing = startBilling(t, { store, database: atPort(database, bouncer.port) });
    await billing.start();
    await billing.replaceAll();
    await primary.admin.set("deployed", "");
    await until(() => replica.admin.exists("deployed"), "the replica to catch up");
    // The replica cannot log in again, so it misses the writes from here on.
    await replica.admin.config("SET", "masterauth", "wrong");
    await primary.admin.client("KILL", "TYPE", "replica");
    await billing.decidedBy("store");
    await primary.stop();
    await until(async () => (await replica.admin.role())[0] === "master", "the failover");
    await billing.decidedBy("store");
    await assertExact(billing, atPort(database, bouncer.port));
  });

  for (const [name, start] of Object.entries({
    "a cluster": async (t) => {
      const { primaries, urls } = await started(t, startCluster({ config: ["cluster-node-timeout 60000"] }));
      return [primaries, { cluster: urls }];
    },
    twemproxy: async (t) => {
      const { backends, url } = await started(t, startTwemproxy());
      return [backends, { url }];
    },
  })) {
    test(`on ${name} under the released ACL, when its data and every process are lost`, async (t) => {
      const [[servers, store], database] = await Promise.all([start(t), postgres.createDatabase()]);
      await Promise.all(servers.map(restrict));
      for (const { admin } of store.cluster ? servers : [])
        await admin.acl("SETUSER", "default", "+cluster|slots", "+asking");
      const billing = startBilling(t, { store, database, jobs: "own" });
      await billing.start();
      await billing.replaceAll();
      await Promise.all(servers.map(({ admin }) => admin.flushall()));
      await billing.decidedBy("store");
      await assertExact(billing, database);
    });
  }
});

test("a killed process leaves the ledger short by at most its last batch, and never over", async (t) => {
  const { schema, prefix, used } = scene(t);
  const program = startScript(
    `${scriptWith(postgres.url, schema)}
    import { writeSync } from "node:fs";
    import { setTimeout as sleep } from "node:timers/promises";
    const store = redisStore({ url: "${redis.url}", prefix: "${prefix}", timeout: "10s", ledger });
    const limiter = createLimiter({ ...quota, store });
    for (let n = 0, total = 0; ; n++, await sleep(5)) {
      const cost = 1 + (n % 7);
      await limiter.consume("acme", { cost });
      writeSync(1, JSON.stringify([Date.now(), total += cost]) + "\\n");
    }`,
    { packages },
  );
  // A write has every check up to the moment when it left. Several are watched, to learn how far apart they leave.
  const totals = new Set();
  await until(async () => totals.add((await used())[0] ?? 0).add(0).size > 4, "four writes");
  const printed = program.stdout.length;
  await until(() => program.stdout.length > printed + 200);
  program.child.kill("SIGKILL");
  const answers = (await program.ended).stdout.trim().split("\n").map(JSON.parse);
  const [billed] = await used();
  const timeOf = (total) => answers.find((answer) => answer[1] === total)?.[0];
  assert(timeOf(billed), `${billed} is a total that callers had been answered`);
  const times = [...totals].slice(1).map(timeOf);
  const shortestGap = Math.min(...times.slice(1).map((time, n) => time - times[n]));
  t.diagnostic(
    `short by ${answers.at(-1)[1] - billed} units, the last ${answers.at(-1)[0] - timeOf(billed)} ms`,
  );
  assert(shortestGap < 1500, `writes were at least ${shortestGap} ms apart`);
});

test("twenty processes that start together on an empty database all work, in any order of keys", async () => {
  const database = await postgres.createDatabase();
  const source = (n) => `${scriptWith(database, "cooper_rate_limit")}
    import { once } from "node:events";
    const store = ${n % 2} ? memoryStore({ ledger }) : redisStore({ url: "${redis.url}", timeout: "25s", ledger });
    const limiter = createLimiter({ ...quota, store });
    console.log("ready");
    await once(process.stdin.resume(), "end");
    await Promise.all(Array.from({ length: 53 }, (_, key) => limiter.consume((key * ${n + 1}) % 53, { cost: 2 })));
    await store.close({ drain: "30s" });`;
  const programs = Array.from({ length: 20 }, (_, n) => startScript(source(n), { packages }));
  await until(() => programs.every(({ stdout, stderr }) => stdout || stderr), "the processes", 90_000);
  for (const { child } of programs) child.stdin.end();
  const ended = await Promise.all(programs.map((program) => program.ended));
  assert.deepEqual(
    ended.map(({ code, stderr }) => [code, stderr]),
    Array(20).fill([0, ""]),
  );
  const sums = await queryAt(
    database,
    "select used, count(*) from cooper_rate_limit.quota_periods group by 1",
  );
  assert.deepEqual(sums, [{ used: "40", count: "53" }]);
});

for (const [name, store] of [
  [
    "in Redis",
    (prefix) => `redisStore({ url: "${redis.url}", prefix: "${prefix}", timeout: "10s", ledger })`,
  ],
  ["in memory", () => "memoryStore({ ledger })"],
]) {
  test(`a script with a store ${name} that ends without close() writes its totals, or says what it dropped`, async (t) => {
    const { schema, prefix, used } = scene(t);
    const refusing = await started(t, startProxy(postgres.port, { request: dropLink }));
    const [written, dropped] = await Promise.all(
      [postgres.url, atPort(postgres.url, new URL(refusing.url).port)].map((url, n) =>
        script(
          `${scriptWith(url, schema)}
          const limiter = createLimiter({ ...quota, store: ${store(prefix)} });
          await limiter.consume("k${n}", { cost: 7 });
          await limiter.charge("k${n}", { cost: 5, jobId: "a" });`,
          { packages },
        ),
      ),
    );
    assert.deepEqual([await used(), written.stderr], [[12], ""]);
    assert.deepEqual(codesIn(dropped.stderr), ["LEDGER_DOWN", "CHARGES_LOST"]);
    assert.match(dropped.stderr, /charges of 12 units were dropped/);
  });
}

test("an app without a ledger loads neither pg nor the ledger's code", async () => {
  const { result } = await script(
    `import { createRequire } from "node:module";
    const store = redisStore({ url: "${redis.url}", timeout: "10s" });
    await createLimiter({ name: "plain", period: "month", max: 5, store }).consume("a");
    await store.close();
    console.log(JSON.stringify(Object.keys(createRequire(import.meta.url).cache)));`,
    { packages },
  );
  assert(result.some((file) => file.endsWith("dist/index.js")));
  assert.deepEqual(
    result.filter((file) => /node_modules\/pg|dist\/postgres/.test(file)),
    [],
  );
});
