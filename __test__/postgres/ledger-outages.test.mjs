// A Postgres that is down, hangs or loses data.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { codesIn, gate, inTurn, sourcesOf, started, stderrOf, together } from "../support/kit.mjs";
import { becomes, poolAt, QUOTA, startLedgers } from "../support/ledger.mjs";
import { atPort } from "../support/postgres.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { sweep } from "../support/sweep.mjs";

const { postgres, scene } = await startLedgers();

async function behindProxy(t) {
  const proxy = await startProxy(postgres.port);
  const it = scene(t, { pool: poolAt(atPort(postgres.url, new URL(proxy.url).port)) });
  // The stores close first.
  const stop = () => t.after(proxy.stop);
  const total = async () =>
    Number((await it.sql("select sum(used) from cooper_rate_limit.quota_periods"))[0].sum);
  return { ...it, proxy, total, stop };
}

test("no check waits for a Postgres that hangs, and nothing is lost", async (t) => {
  const { open, proxy, total, stop } = await behindProxy(t);
  const { limiter } = open();
  stop();
  await limiter.usage("acme");
  const replies = gate();
  proxy.hooks.reply = replies.wait;
  await limiter.consume("acme");
  await replies.reached;
  const decisions = await together(200, (n) => limiter.consume(n % 50, { cost: 3, reserve: true }));
  await Promise.all(decisions.map((decision) => limiter.settle(decision, 2)));
  assert.deepEqual(sourcesOf(decisions), ["store"]);
  replies.open();
  await becomes(total, 401);
});

test("usage gives up on a pool that has no free connection, and the totals are written later", async (t) => {
  const warnings = stderrOf(t);
  // With no timeout of the pool's own, this waits for the ledger's, which is 10 s.
  const pool = poolAt(postgres.url, { max: 1, connectionTimeoutMillis: sweep(1500, 0) });
  const [taken, { open, used }] = [await pool.connect(), scene(t, { pool })];
  const { limiter, store } = open();
  await limiter.consume("acme");
  await assert.rejects(limiter.usage("acme"), { code: "ERR_RATE_LIMIT_UNAVAILABLE" }).finally(taken.release);
  await store.close({ drain: "1m" });
  assert.deepEqual([await used(), codesIn(warnings)], [[1], ["LEDGER_DOWN", "LEDGER_UP"]]);
});

test("with Postgres down, checks go on, usage rejects, and totals wait with one warning", async (t) => {
  const warnings = stderrOf(t);
  const { open, proxy, total, stop } = await behindProxy(t);
  const reported = [];
  const { limiter } = open({ thresholds: [0.5], onThreshold: (key) => reported.push(key) });
  stop();
  proxy.hooks.request = dropLink;
  await limiter.consume("acme", { cost: 60 });
  await until(() => proxy.connections >= 2, "a second attempt");
  assert.equal((await limiter.consume("acme", { cost: 41 })).allowed, false);
  await assert.rejects(limiter.usage("acme"), { code: "ERR_RATE_LIMIT_UNAVAILABLE", message: /ledger/ });
  assert.deepEqual([codesIn(warnings), reported], [["LEDGER_DOWN"], []]);
  delete proxy.hooks.request;
  await until(() => reported.length > 0);
  assert.deepEqual(
    [await total(), codesIn(warnings), reported],
    [60, ["LEDGER_DOWN", "LEDGER_UP"], ["acme"]],
  );
  assert.equal((await limiter.usage("acme"))[0].used, 60);
});

test("totals reach the ledger while Redis is down", async (t) => {
  const warnings = stderrOf(t);
  const [{ open, used }, redis] = [scene(t), await started(t, startRedis())];
  const { limiter, store } = open({ onStoreError: "allow" }, { url: redis.url });
  await limiter.consume("acme", { cost: 5 });
  await redis.stop();
  assert.equal((await limiter.consume("acme", { cost: 7 })).source, "outage");
  await limiter.charge("acme", { cost: 1 });
  await becomes(used, [13]);
  await store.close();
  assert.deepEqual(codesIn(warnings), ["STORE_DOWN", "DATA_LOST"]);
  assert.match(warnings[1], /missed quota charges of 8 units.*changes no invoice/);
});

test("a ledger that has lost writes, as after a restored backup, gets a warning", async (t) => {
  const warnings = stderrOf(t);
  const { open, sql, used } = scene(t);
  const { limiter, store } = open();
  await limiter.consume("acme");
  await becomes(used, [1]);
  await sql("update cooper_rate_limit.quota_writers set sequence = sequence - 1");
  await limiter.consume("acme");
  await store.close();
  assert.deepEqual(codesIn(warnings), ["DATA_LOST"]);
});

test("what waits is bounded, and the warnings say how much was dropped", async (t) => {
  const warnings = stderrOf(t);
  const { ledger, proxy, total, stop } = await behindProxy(t);
  const store = memoryStore({ ledger });
  t.after(() => store.close());
  stop();
  const limiter = createLimiter({ ...QUOTA, max: 1e12, store });
  proxy.hooks.request = dropLink;
  // A new client takes two entries: its charge, and a read of what the ledger has.
  const rounds = 102;
  await inTurn(rounds, (round) =>
    together(1000, (n) => limiter.consume(`${round}-${n}`, { cost: 2 })).then(() => {}),
  );
  await until(() => codesIn(warnings).includes("CHARGES_LOST"));
  assert.match(warnings.join("\n"), /200000 totals and jobs wait for the ledger/);
  // To write all that has waited takes long.
  const comesBack = sweep(false, true);
  if (comesBack) delete proxy.hooks.request;
  await store.close(comesBack ? { drain: "5m" } : {});
  const dropped = [...warnings.join("\n").matchAll(/charges of (\d+) units/g)].map((match) =>
    Number(match[1]),
  );
  const written = comesBack ? await total() : 0;
  t.diagnostic(`${written} units were written, and ${dropped} dropped`);
  assert.equal(
    dropped.reduce((sum, units) => sum + units, written),
    rounds * 2000,
  );
});
