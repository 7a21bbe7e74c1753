// Runs several processes of billed-app.mjs on one quota, and compares their books with `usage`.
import assert from "node:assert/strict";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { isDeepStrictEqual } from "node:util";
import { createLimiter } from "cooper-rate-limit";
import { codesIn, sleep, storeFor, together } from "./kit.mjs";
import { PROCESSES, planOf } from "./plan.mjs";
import { root, start } from "./programs.mjs";
import { until } from "./servers.mjs";
import { SEED, sweep } from "./sweep.mjs";

/** How long a fault goes on after every process has met it. */
const SECONDS = sweep(0, 10);
export const CUSTOMERS = sweep(8, 200);
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function startApp(t, settings) {
  const command = [process.execPath, join(root, "__test__/support/billed-app.mjs"), JSON.stringify(settings)];
  const program = start(command, { timeout: SECONDS * 1000 + 120_000 });
  t.after(() => program.child.kill("SIGKILL"));
  const lines = createInterface({ input: program.child.stdout })[Symbol.asyncIterator]();
  async function result() {
    const { done, value } = await lines.next();
    assert(!done, `The app has ended:\n${program.stderr}`);
    return JSON.parse(value);
  }
  const call = (...line) => {
    program.child.stdin.write(`${JSON.stringify(line)}\n`);
    return result();
  };
  return { program, call, terminate: () => program.child.kill("SIGTERM") && result() };
}

/**
 * `store` is the apps' options, and `database` the URL of their ledger, if any.
 * `usage` is read through `reader`, by a store that never writes and so repairs nothing.
 */
export function startBilling(t, { store, reader = store, onStoreError, jobs = "shared", database }) {
  const anchor = new Date(Date.now() - 86_400_000).toISOString();
  const settings = { seed: SEED, customers: CUSTOMERS, anchor, onStoreError, jobs, database };
  let places = 0;
  const nextApp = () => startApp(t, { ...settings, place: places++, store: { timeout: "10s", ...store } });
  const apps = Array.from({ length: PROCESSES }, nextApp);
  /** The processes that were replaced, each with its books. */
  const retired = [];
  const all = (...line) => Promise.all(apps.map((app) => app.call(...line)));
  const counts = async (source) => (await all("sources")).map((sources) => sources[source] ?? 0);
  const limiter = createLimiter({ ...planOf(anchor), store: storeFor(t, { ...reader, timeout: "10s" }) });
  const read = () => together(CUSTOMERS, async (customer) => (await limiter.usage(customer)).at(-1));

  /** Waits until `source` has decided so many more checks in every process. */
  async function decidedBy(source, count = 25) {
    const before = await counts(source);
    const isMet = async () => (await counts(source)).every((now, place) => now >= before[place] + count);
    await until(isMet, `${count} checks from "${source}"`);
  }

  /** Ends the load. It gives the units that each customer's callers were answered. */
  async function stop() {
    const books = [...retired.map((app) => app.books), ...(await all("stop"))];
    const answered = books[0].units.map((_, customer) => sum(books.map(({ units }) => units[customer])));
    for (const [customer, units] of Object.values(Object.assign({}, ...books.map(({ jobs }) => jobs))))
      answered[customer] += units;
    const [checks, outage, overload] = [
      Object.values,
      (by) => [by.outage ?? 0],
      (by) => [by.overload ?? 0],
    ].map((pick) => sum(books.flatMap(({ sources }) => pick(sources))));
    t.diagnostic(`${sum(answered)} units, ${checks} checks: ${outage} in an outage, ${overload} shed`);
    return answered;
  }

  /** Resolves once every process has begun to close its store. */
  const terminate = () => Promise.all(apps.map((app) => app.terminate()));

  /** A deploy: each process finishes its work, closes its store, and is followed by a new one. */
  async function replaceAll() {
    await together(PROCESSES, async (place) => {
      const old = apps[place];
      retired.push({ ...old, books: await old.call("stop") });
      await old.terminate();
      apps[place] = nextApp();
      await Promise.all([apps[place].call("start"), old.program.ended]);
    });
  }

  /** Waits for the processes to end. Each customer's usage must then be short by no more than `mayLack` in all. */
  async function assertBilled(answered, mayLack = 0) {
    const ended = await Promise.all([...retired, ...apps].map(({ program }) => program.ended));
    const [stderr, usage] = [ended.map((program) => program.stderr).join(""), await read()];
    const short = usage.map(({ used }, customer) => answered[customer] - used);
    assert(
      short.every((units) => units >= 0) && sum(short) <= mayLack,
      `Each customer's usage is short by ${short}\n${stderr}`,
    );
    if (mayLack) t.diagnostic(`short by ${sum(short)} units, of the ${mayLack} that can be in flight`);
    assert.equal(sum(usage.map(({ reserved }) => reserved)), 0, "no reservation is left open");
    assert.deepEqual(new Set(ended.map(({ code }) => code)), new Set([0]), stderr);
    // What was in flight at a loss is in doubt, and is reported.
    assert(mayLack > 0 || !codesIn(stderr).includes("CHARGES_LOST"), stderr);
  }

  return {
    decidedBy,
    counts,
    stop,
    terminate,
    replaceAll,
    read,
    useAll: () => all("useAll"),
    assertBilled,
    start: () => all("start").then(() => decidedBy("store")),
    burst: (count) => all("burst", count),
    flood: () => apps[0].call("flood"),
    warnings: () => codesIn(apps.map(({ program }) => program.stderr).join("")),
    /** Lets a fault last until every process has met it, and then for `SECONDS`. */
    outage: () => decidedBy("outage").then(() => sleep(SECONDS * 1000)),
    /** Ends the load and the processes. The bill must become exact with no further call. */
    async assertExact() {
      const answered = await stop();
      const used = async () => (await read()).map((tier) => tier.used);
      // If it never does, `assertBilled` says what is wrong.
      await until(async () => isDeepStrictEqual(await used().catch(() => {}), answered)).catch(() => {});
      await terminate();
      await assertBilled(answered);
    },
    /** The same where so many units may be missing. Each process first uses every account, so that no repair is yet to come. */
    async assertWithin(mayLack) {
      const answered = await stop();
      await all("useAll");
      await terminate();
      await assertBilled(answered, mayLack);
    },
  };
}
