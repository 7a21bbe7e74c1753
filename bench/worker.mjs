// One contender under one load. It warms up, and then takes a turn each time that the parent asks.
import { setImmediate as nextTurn } from "node:timers/promises";
import { batches, contenders } from "./contenders.mjs";

/** One check in this many is timed, so that the clock costs every contender little. */
const SAMPLE = 61;
/** Leased checks and estimates are answered within the call, so a loop of them would let no timer run and no reply in. */
const LONGEST_TURN_MS = 0.5;

const { name, load } = JSON.parse(process.argv[2]);
// Parsing gives flat strings, as a request's headers are.
const address = (_, n) => `10.${(n >> 16) & 255}.${(n >> 8) & 255}.${n & 255}`;
const keys = JSON.parse(JSON.stringify(Array.from({ length: load.keys }, address)));

async function footprint() {
  for (let pass = 0; pass < 3; pass++) {
    globalThis.gc();
    await new Promise((resolve) => setTimeout(resolve, 60));
  }
  const { rss, heapUsed, heapTotal } = process.memoryUsage();
  // What V8 has reserved and not used is not the limiter's.
  return name.startsWith("ours") ? rss - heapTotal + heapUsed : heapUsed;
}

const { check, allowed, close } = await contenders[name](load);
let [checks, admitted] = [0, 0];

/** Keeps `inFlight` checks going for `ms`, and for at least `least` checks. */
async function drive(ms, least = 0) {
  const [start, first, latencies] = [performance.now(), checks, []];
  let going = true;
  let turnBegan = start;
  /** Every client waits for it, since one that went on would keep the event loop from turning. */
  let pause;
  function resume() {
    pause = undefined;
    turnBegan = performance.now();
  }
  async function client() {
    while (going) {
      if (pause) await pause;
      const n = checks++;
      const began = n % SAMPLE === 0 ? performance.now() : 0;
      try {
        // A stride that shares no factor with the count visits every key, and not in the order of insertion.
        if (allowed(await check(keys[(n * 7919) % keys.length]))) admitted++;
      } catch (refusal) {
        if (!load.refuses) throw refusal;
      }
      if (began === 0) continue;
      const now = performance.now();
      latencies.push(now - began);
      if ((load.leases || load.overshoot) && now - turnBegan > LONGEST_TURN_MS)
        pause ??= nextTurn().then(resume);
      if (now - start >= ms && checks - first >= least) going = false;
    }
  }
  await Promise.all(Array.from({ length: load.inFlight }, client));
  return {
    checks: checks - first,
    ms: performance.now() - start,
    latencies: latencies.sort((a, b) => a - b),
  };
}

async function measure(seconds) {
  const before = process.cpuUsage();
  const { checks, ms, latencies } = await drive(seconds * 1000);
  const { user, system } = process.cpuUsage(before);
  const [p50, p99] = [0.5, 0.99].map((share) => latencies[Math.floor(latencies.length * share)]);
  return { checks, rate: (checks / ms) * 1000, p50, p99, appCpu: (user + system) / checks };
}

/** Through a new store, which knows only what Redis has. A few hundred at a time, so that none is refused for load. */
async function peekAll() {
  const { counted } = await contenders[name]({ ...load, overshoot: undefined, ledgerUrl: undefined });
  let sum = 0;
  for (let first = 0; first < keys.length; first += 500)
    for (const count of await Promise.all(keys.slice(first, first + 500).map(counted))) sum += count;
  return sum;
}

async function finish() {
  // It sends the last charges of estimates, and gives back unused shares.
  await close?.();
  return { asked: checks, admitted, peeked: load.peeks ? await peekAll() : undefined };
}

/** What has gone to the ledger since the last call. */
function written() {
  const sizes = batches.splice(0).map((batch) => JSON.parse(batch).accounts.length);
  return { admitted, statements: sizes.length, accounts: sizes.reduce((sum, size) => sum + size, 0) };
}

const empty = load.weigh && (await footprint());
await drive(load.warmUpSeconds * 1000, keys.length);
process.send({ admitted, bytesPerKey: load.weigh ? ((await footprint()) - empty) / keys.length : undefined });
process.on("message", async (ask) =>
  process.send(await (ask.seconds ? measure(ask.seconds) : ask.written ? written() : finish())),
);
