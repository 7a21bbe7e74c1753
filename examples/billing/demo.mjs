// npm run demo:billing: a month of a paid API, from sign-up to invoice, on a Postgres that ends with this program.
// It counts in memory, on a clock that it moves. A real app has redisStore({ ledger, hashKeys: false }), and no clock.
import { once } from "node:events";
import { memoryStore } from "cooper-rate-limit";
import { postgresLedger } from "cooper-rate-limit/postgres";
import { Pool } from "pg";
import { startPostgres } from "../../__test__/support/postgres.mjs";
import { createApi, TABLES } from "./api.mjs";
import { makeInvoices } from "./invoices.mjs";

const postgres = await startPostgres();
const pool = new Pool({ connectionString: postgres.url });
const ledger = postgresLedger(pool);
await pool.query(TABLES);

let now;
const clock = () => now;
function goTo(day, what) {
  now = Date.parse(day);
  console.log(`\n${day}: ${what}`);
}

async function deploy() {
  const store = memoryStore({ ledger, hashKeys: false, clock });
  const server = createApi({ pool, store, clock }).listen(0, "127.0.0.1");
  await once(server, "listening");
  async function stop() {
    await once(server.close(), "close");
    await store.close({ drain: "20s" });
  }
  return { url: `http://127.0.0.1:${server.address().port}`, stop };
}

let api = await deploy();
const tokens = {};

function call(id, path, body) {
  const headers = { authorization: `Bearer ${tokens[id]}`, "content-type": "application/json" };
  return fetch(api.url + path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
}

async function signUp(id, plan) {
  tokens[id] = (await (await call(id, "/signup", { id, plan })).json()).token;
  console.log(`  ${id} is on the ${plan} plan`);
}

async function send(id, words) {
  const response = await call(id, "/v1/count", { text: "word ".repeat(words) });
  await response.text();
  console.log(`  ${id} sends ${words} words: ${response.status} ${response.statusText}`);
}

async function showUsage(id) {
  const { used, limit, resetsAt } = await (await call(id, "/v1/usage")).json();
  console.log(`  ${id} has used ${used} of ${limit}, until ${resetsAt.slice(0, 10)}`);
}

async function invoice() {
  const made = await makeInvoices({ pool, ledger, clock });
  for (const { customer, words, overage, cents } of made)
    console.log(`  ${customer}: ${words} words, ${overage} over the plan, $${(cents / 100).toFixed(2)}`);
  if (made.length === 0) console.log("  nothing new to bill");
}

goTo("2027-01-15", "two customers sign up");
await signUp("acme", "pro");
await signUp("globex", "free");

goTo("2027-01-20", "they use the API, and the free plan runs out");
await send("acme", 4000);
await send("globex", 800);
await send("globex", 300);

goTo("2027-02-01", "a deploy loses all that was in memory, and the ledger gives it back");
await api.stop();
api = await deploy();
await showUsage("acme");
await send("acme", 2500);
await api.stop();

goTo("2027-02-16", "their month has ended, and the invoice job runs");
await invoice();
goTo("2027-02-17", "it runs again");
await invoice();

await pool.end();
await postgres.stop();
