// One process of an app that bills by a quota. It keeps its own books, from the answers alone. billing.mjs drives it:
// each line on stdin is a call of `commands`, and each line on stdout is a result.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { createLimiter, redisStore } from "cooper-rate-limit";
import fc from "fast-check";
import { LANES, MOST_COST, planOf } from "./plan.mjs";

const { place, seed, customers, anchor, onStoreError, jobs, ...options } = JSON.parse(process.argv[2]);
const pool = options.database && new (await import("pg")).Pool({ connectionString: options.database });
const ledger = pool && (await import("cooper-rate-limit/postgres")).postgresLedger(pool);
const store = redisStore({ ...options.store, ledger });
const limiter = createLimiter({ ...planOf(anchor), store, onStoreError });

/** A job stands in the books by its id, since several processes may run it. */
const books = { units: Array(customers).fill(0), jobs: {}, sources: {} };
const draws = fc.sample(fc.noBias(fc.nat()), { seed: seed * 100 + place, numRuns: 1009 });
let [drawn, jobsRun, isGoing, lanes] = [0, 0, false, []];
const draw = (below) => draws[drawn++ % draws.length] % below;
const pause = () => sleep(1 + draw(6));

async function consume(customer, tokens, more) {
  // Customer 0 soon uses up its quota, so that Redis refuses some checks too.
  const max = customer === 0 ? [1e6, 150] : undefined;
  const decision = await limiter.consume(customer, { cost: { tokens }, max, ...more });
  books.sources[decision.source] = (books.sources[decision.source] ?? 0) + 1;
  return decision;
}

async function check(customer, tokens) {
  if ((await consume(customer, tokens)).allowed) books.units[customer] += tokens;
}

/** Work that is admitted at one cost, and ends at another. */
const corrected = (reserve, end) => async (customer, tokens) => {
  const decision = await consume(customer, tokens, { reserve });
  if (!decision.allowed) return;
  await pause();
  const cost = await end(decision);
  books.units[customer] += cost;
};

async function settle(decision) {
  const tokens = draw(MOST_COST + 1);
  await limiter.settle(decision, { tokens });
  return tokens;
}

async function charge(customer, tokens) {
  await limiter.charge(customer, { cost: { tokens } });
  books.units[customer] += tokens;
}

/** With `jobs: "shared"` every process runs the same jobs, as after a retry. With "own" a job is only charged, by one. */
async function job(_, estimate) {
  const number = jobsRun++;
  const jobId = jobs === "shared" ? `job${number}` : `job${number}-${place}`;
  const [customer, tokens] = [number % customers, 1 + ((number * 7) % MOST_COST)];
  if (jobs === "shared" && !(await consume(customer, estimate, { reserve: true, jobId })).allowed) return;
  await pause();
  await limiter.charge(customer, { cost: { tokens }, jobId });
  books.jobs[jobId] = [customer, tokens];
}

const refund = (decision) => limiter.refund(decision).then(() => 0);
const WORK = [
  check,
  check,
  corrected(true, settle),
  corrected(false, settle),
  corrected(false, refund),
  charge,
  job,
];

async function lane() {
  for (; isGoing; await pause()) await WORK[draw(WORK.length)](draw(customers), 1 + draw(MOST_COST));
}

const commands = {
  start() {
    isGoing = true;
    lanes = Array.from({ length: LANES }, lane);
  },
  /** Ends the work that has begun. */
  async stop() {
    isGoing = false;
    await Promise.all(lanes);
    return books;
  },
  sources: () => books.sources,
  /** A process checks an account whenever it uses it. */
  useAll: () => Promise.all(books.units.map((_, customer) => limiter.usage(customer))),
  /** Makes so many checks at once, going through the customers from the last. */
  async burst(count) {
    await Promise.all(
      Array.from({ length: count }, (_, n) => check(customers - 1 - (n % customers), 1 + draw(MOST_COST))),
    );
  },
  /** Fills the store's queue with another limiter's checks, between two bursts. It ends when the second is answered. */
  async flood() {
    const other = createLimiter({ name: "other", window: "1h", max: 1e9, store });
    lanes.push(commands.burst(200));
    lanes.push(Promise.all(Array.from({ length: 100_000 }, () => other.consume("k"))));
    await commands.burst(200);
  },
};

const input = createInterface({ input: process.stdin }).on("line", async (line) => {
  const [command, argument] = JSON.parse(line);
  console.log(JSON.stringify((await commands[command](argument)) ?? null));
});

process.once("SIGTERM", async () => {
  input.close();
  process.stdin.destroy();
  console.log("null");
  await store.close({ drain: "20s" });
  await pool?.end();
});
