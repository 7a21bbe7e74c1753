// The files of docs/guides/quotas.md run as they are printed, on Express and under Cooper.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { pathToFileURL } from "node:url";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import express from "express";
import { codesIn, started, storeFor } from "../support/kit.mjs";
import { queryAt, startPostgres } from "../support/postgres.mjs";
import { project, root, startScript, writeFiles } from "../support/programs.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import { cooperApp, serve } from "../support/run.mjs";
import { startRedis, until } from "../support/servers.mjs";

const guide = readFileSync(join(root, "docs/guides/quotas.md"), "utf8");
const files = Object.fromEntries(
  [...guide.matchAll(/```js\n\/\/ (\S+)\n(.*?)```/gs)].map(([, ...file]) => file),
);

const postgres = await startPostgres();
after(postgres.stop);
const STORE = "redisStore({ ";

/** A new copy of the guide's app, with one customer. It counts in memory, on a clock that the test moves, and has an empty ledger. */
async function startApp(t, day) {
  const clock = { now: Date.parse(day) };
  const [mails, invoices] = [[], new Map()];
  process.env.DATABASE_URL = await postgres.createDatabase();
  const tenant = { id: "acme", plan: "free", period: null };
  Object.assign(globalThis, {
    guideStore: (options) => memoryStore({ ...options, clock: () => clock.now }),
    async saveInvoice({ tenantId, startsAt, used, overage }) {
      const id = `${tenantId} ${startsAt.toISOString().slice(5, 10)}`;
      if (!invoices.has(id)) invoices.set(id, `${id} ${used} ${overage}`);
    },
    findTenant: async (id) => ({ acme: tenant, globex: { plan: "free", period: "2027-01-28" } })[id],
    saveTenant: async (id, changes) => Object.assign(await findTenant(id), changes),
    mail: (id, { threshold, used, limit }) => mails.push(`${id} ${threshold} ${used} ${limit}`),
    estimate: (body) => body.estimate,
  });
  const folder = project({ ...files, "plan.js": files["plan.js"].replace(STORE, "guideStore({ ") }, ["pg"]);
  const app = {};
  for (const name of Object.keys(files).filter((name) => !name.startsWith("services/")))
    Object.assign(app, await import(pathToFileURL(join(folder, name))));
  t.after(() => app.store.close().then(() => app.pool.end()));

  const site = express().use(express.json(), (req, _, next) => Object.assign(req, { tenant }) && next());
  site.use("/v1", app.metered, (req, res) => res.json(Object.assign(res.locals, req.body)));
  const server = site.get("/usage", app.usagePage).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${server.address().port}`;
  async function post(estimate, tokens) {
    // A second later, so that the burst has room.
    clock.now += 1000;
    const body = JSON.stringify({ estimate, tokens });
    const reply = await fetch(`${url}/v1`, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body,
    });
    await reply.text();
    return reply.status;
  }
  const page = async () => (await (await fetch(`${url}/usage`)).json())[1];
  const goTo = (day) => Object.assign(clock, { now: Date.parse(day) });
  function subscribe(...days) {
    const [current_period_start, current_period_end] = days.map((day) => Date.parse(day) / 1000);
    return app.onSubscription("acme", { items: { data: [{ current_period_start, current_period_end }] } });
  }
  /** Runs the invoice job once the ledger has all that was charged, which `usage` waits for. */
  async function bill() {
    await Promise.all(["acme", "globex"].map((id) => app.plan.usage(id)));
    await app.sendInvoices(clock.now);
    return [...invoices.values()];
  }
  return { ...app, tenant, mails, post, page, goTo, subscribe, bill };
}

test("requests are billed as they are settled, with one mail at 80% and one at the cut-off, until an upgrade", async (t) => {
  const { post, page, mails, tenant } = await startApp(t, "2027-02-10");
  assert.deepEqual([await post(9000, 100), mails], [200, []]);
  assert.deepEqual(
    [await post(100, 7900), await post(1500), await post(600), await post(600)],
    [200, 200, 429, 429],
  );
  await until(() => mails.length >= 2, "the mails, which wait for the ledger");
  assert.deepEqual(mails, ["acme 0.8 8000 10000", "acme refused 9500 10000"]);
  tenant.plan = "pro";
  assert.equal(await post(600), 200);
  assert.deepEqual(await page(), {
    name: "quota",
    used: 10_100,
    reserved: 0,
    limit: 1_000_000,
    remaining: 989_900,
    startsAt: "2027-02-01T00:00:00.000Z",
    resetsAt: "2027-03-01T00:00:00.000Z",
  });
});

test("a job is billed once, at its first charge, however often it is repeated", async (t) => {
  const { acceptJob, finishJob, page, mails } = await startApp(t, "2027-02-10");
  const job = { id: "export-1", tenantId: "acme", tokens: 9000 };
  const count = () => page().then(({ used, reserved }) => [used, reserved]);
  assert.deepEqual([await acceptJob(job), await acceptJob(job), await count()], [true, true, [9000, 9000]]);
  await finishJob(job, 812);
  await acceptJob(job);
  await finishJob(job, 900);
  assert.deepEqual([await count(), mails], [[812, 0], []]);
  assert.equal(await acceptJob({ ...job, id: "export-2", tokens: 9500 }), false);
});

test("a late webhook gives no second quota, a new cycle begins a period, and a year is cut into months", async (t) => {
  const { subscribe, goTo, post, page } = await startApp(t, "2027-02-10");
  const period = () =>
    page().then(({ used, startsAt, resetsAt }) => [used, startsAt.slice(5, 10), resetsAt.slice(5, 10)]);
  await subscribe("2027-01-31", "2027-02-28");
  await post(4000);
  assert.deepEqual(await period(), [4000, "01-31", "02-28"]);
  goTo("2027-02-28T01:00Z");
  await post(10_000);
  await subscribe("2027-02-28", "2027-03-31");
  assert.equal(await post(1), 429);
  goTo("2027-03-29");
  assert.deepEqual([await post(1), await period()], [429, [10_000, "02-28", "03-31"]]);
  await subscribe("2027-03-29", "2028-03-29");
  assert.deepEqual([await post(1), await period()], [200, [1, "03-29", "04-29"]]);
});

test("the invoice job bills every customer once, waits for a period's jobs, and reads its limit as it was", async (t) => {
  // Reservations lapse by Postgres's own clock, so these days are far ahead.
  const app = await startApp(t, "2087-02-27T23:00Z");
  const job = { id: "export-1", tenantId: "acme", tokens: 10 };
  await app.subscribe("2087-01-31", "2087-02-28");
  app.tenant.plan = "pro";
  const rule = await app.store.rules.add({
    type: "override",
    client: "acme",
    limiter: "api",
    tier: "quota",
    max: 1_200_000,
  });
  await app.post(100, 1_200_200);
  await app.acceptJob(job);
  await app.plan.consume("globex", { cost: { tokens: 30 } });
  assert.deepEqual(await app.bill(), []);
  const [, query] = /```sql\n(.*?)```/s.exec(guide);
  assert.deepEqual((await app.pool.query(query)).rows, [{ key: "acme", overage: "210" }]);

  app.goTo("2087-02-28T01:00Z");
  await app.store.rules.remove(rule.id);
  await app.subscribe("2087-02-28", "2087-03-31");
  app.tenant.plan = "free";
  await app.post(7);
  assert.deepEqual(await app.bill(), ["globex 01-28 30 0"]);
  await app.finishJob(job, 50);
  const both = ["globex 01-28 30 0", "acme 01-31 1200250 250"];
  assert.deepEqual([await app.bill(), await app.bill(), (await app.page()).used], [both, both, 7]);
});

test("a saved count is put back once, into its own period, and a fresh start clears the present one", async (t) => {
  const { recover, startAfresh, post, page, goTo, bill } = await startApp(t, "2027-02-10");
  await post(1, 100);
  const saved = { ...(await page()), used: 10_250 };
  goTo("2027-03-02");
  await post(42);
  assert.deepEqual([await recover("acme", saved), await recover("acme", saved)], [true, true]);
  assert.deepEqual([await bill(), (await page()).used], [["acme 02-01 10250 250"], 42]);
  assert.deepEqual([await startAfresh("acme"), (await page()).used], [true, 0]);
});

/** The reader's own functions, for a process of its own. */
const OWN = `Object.assign(globalThis, {
  findTenant: async () => ({ plan: "free", period: null }),
  tenantIdOf: async (credential) => ({ "Bearer k1": "acme", "Bearer k2": "globex" })[credential],
  estimate: (body) => body.estimate,
  answer: async ({ tokens }) => ({ tokens }),
  mail: (id, { threshold }) => console.error("mail", id, threshold),
});`;

test("after SIGTERM in an outage, the process stays until Redis and the ledger have its charges", async (t) => {
  const redis = await started(t, startRedis());
  const proxy = await started(t, startProxy(redis.port, { request: dropLink }));
  const source = `${OWN}
    const { createServer } = await import("node:http");
    const [{ finishJob }, { closeOnSigterm }] = [await import("./jobs.js"), await import("./shutdown.js")];
    closeOnSigterm(createServer().listen(0, "127.0.0.1").on("close", () => console.log("closing")));
    await finishJob({ id: "export-1", tenantId: "acme" }, 812);
    console.log("charged");`;
  const env = { COOPER_VALKEY_URL: proxy.url, DATABASE_URL: await postgres.createDatabase() };
  const app = startScript(source, { files, env, packages: ["pg"] });
  t.after(() => app.child.kill("SIGKILL"));
  await until(() => app.stdout.includes("charged"), "the charge");
  app.child.kill("SIGTERM");
  await until(() => app.stdout.includes("closing"), "the signal");
  // More tries than a close with no drain would make.
  const before = proxy.connections;
  await until(() => proxy.connections > before + 4, "further tries");
  delete proxy.hooks.request;
  const { code, stderr } = await app.ended;
  assert.deepEqual([code, codesIn(stderr).includes("CHARGES_LOST")], [0, false]);
  const limits = [{ name: "quota", period: "month", unit: "tokens", max: 0 }];
  const store = storeFor(t, { url: redis.url, hashKeys: false });
  const [{ used }] = await createLimiter({ name: "api", limits, store }).usage("acme");
  const rows = await queryAt(env.DATABASE_URL, "select key, used from cooper_rate_limit.quota_periods");
  assert.deepEqual([used, rows], [812, [{ key: "acme", used: "812" }]]);
});

test("under `run`, a route is billed to its credential's customer, whose handler reads that by its principal", async (t) => {
  const redis = await started(t, startRedis());
  const auth = `import { authHandler } from "cooper-stack";
    ${OWN}
    authHandler(async (token) => ({ tenantId: await tenantIdOf("Bearer " + token) }));`;
  // A long timeout, so that a busy machine is no outage.
  const plan = files["plan.js"]
    .replace(STORE, `${STORE}timeout: "10s", `)
    .replace("DATABASE_URL", "COOPER_DB_MAIN_URL");
  const folder = cooperApp({ ...files, "plan.js": plan, "services/auth.js": auth });
  symlinkSync(join(root, "node_modules/pg"), join(folder, "node_modules/pg"), "junction");
  const env = { STAND_IN_VALKEY_URL: redis.url, COOPER_DB_MAIN_URL: await postgres.createDatabase() };
  const run = await serve(t, folder, { env });
  const as = (token, body) => ({
    headers: { authorization: `Bearer ${token}` },
    body: body && JSON.stringify(body),
  });
  const chat = async (token, body) => (await run.call("POST /v1/chat", as(token, body))).status;
  const used = (token) =>
    until(async () => {
      const [, quota] = (await run.call("GET /usage", as(token))).json;
      return quota.reserved === 0 && [quota.used];
    });
  assert.equal(await chat("k1", { estimate: 100, tokens: 9000, tenantId: "globex" }), 200);
  assert.deepEqual([await used("k1"), await used("k2")], [[9000], [0]]);
  assert.deepEqual([await chat("k1", { estimate: 2000 }), await chat("k3", { estimate: 1 })], [429, 500]);
  await run.sees(/mail acme 0.8\n[\s\S]*mail acme refused\n/);

  writeFiles(folder, { "services/auth.js": `${auth}\n` });
  await run.sees(/cooper: reloaded/);
  assert.deepEqual([await chat("k1", { estimate: 100, tokens: 50 }), await used("k1")], [200, [9050]]);
});
