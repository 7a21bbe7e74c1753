// Loads on which several processes share one key: they wait for turns or slots, or use up its budget.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { start } from "./children.mjs";
import { startRedisAt } from "./distance.mjs";
import { digits, distanceNote, table } from "./report.mjs";

const PROCESSES = 4;
/** Both are whole windows. The first is left out, because it starts with a full budget. */
const SETTLING_MS = 1000;
const MEASURED_MS = 4000;
const KEYS_USED_UP = 3;

export const now = () => Number(process.hrtime.bigint()) / 1e6;
export const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const percent = (share) => `${(share * 100).toFixed(1)}%`;

function mostAtOnce(spans) {
  const edges = spans.flatMap(({ began, ended = Number.MAX_VALUE }) => [
    [began, 1],
    [ended, -1],
  ]);
  let [running, most] = [0, 0];
  for (const [, step] of edges.sort(([a], [b]) => a - b)) {
    running += step;
    most = Math.max(most, running);
  }
  return most;
}

async function takeTurns(name, load, server, tellAll) {
  // Only redis-semaphore sends a command outside a script: its release.
  const calls = () => server.calls("eval", "evalsha", ...(name === "redis-semaphore" ? ["zrem"] : []));
  // Half a second past a fixed window's edge, so that no window's admissions straddle the start or the end.
  if (load.rate) await sleep((1500 - (Date.now() % 1000)) % 1000);
  await tellAll("start");
  // These two admit in bursts a whole second from their own start, so they need that half second too.
  await sleep(SETTLING_MS + (/reservoir|sliding log/.test(name) ? 500 : 0));
  const [from, before] = [now(), await calls()];
  await sleep(from + MEASURED_MS - now());
  const made = (await calls()) - before;
  const spans = await tellAll("spans");
  const isMeasured = ({ began }) => began >= from && began < from + MEASURED_MS;
  const counts = spans.map((own) => own.filter(isMeasured).length);
  const allowed = (load.rate ?? (load.concurrent * 1000) / load.workMs) * (MEASURED_MS / 1000);
  const most = load.concurrent && mostAtOnce(spans.flat());
  if (most && name.startsWith("ours")) assert(most <= load.concurrent, `${name} ran ${most} at once`);
  return {
    "Rate reached": percent(total(counts) / allowed),
    "Calls/admission": digits(made / total(counts)),
    "Least served process": percent(Math.min(...counts) / total(counts)),
    ...(most && { "Most at once": most }),
  };
}

async function useUp(name, load, server, tellAll) {
  const admitted = [];
  for (let key = 0; key < KEYS_USED_UP; key++) admitted.push(total(await tellAll("spend", key)));
  assert(Math.max(...admitted) <= load.max, `${name} admitted ${admitted}`);
  assert((await server.total()) >= total(admitted), `${name} admitted more than Redis counted`);
  await tellAll("close");
  assert.equal(await server.total(), total(admitted), `${name} miscounted`);
  return {
    "Least admitted": Math.min(...admitted).toLocaleString("en-US"),
    "Most admitted": Math.max(...admitted).toLocaleString("en-US"),
    "Least, of max": percent(Math.min(...admitted) / load.max),
    "Calls/admission": digits((await server.calls("eval", "evalsha")) / total(admitted)),
  };
}

/** Empties the server, and starts the processes of one contender. */
export async function startWorkers(script, settings, server) {
  await server.admin.multi().flushall().config("RESETSTAT").exec();
  const workers = [];
  // One at a time, since bottleneck's first process sets up its keys.
  while (workers.length < PROCESSES) {
    workers.push(start(script, { ...settings, url: server.url, place: workers.length }));
    if (workers.length === 1) await workers[0].next();
  }
  await Promise.all(workers.slice(1).map((worker) => worker.next()));
  return {
    tellAll: (...message) => Promise.all(workers.map(async ({ ask }) => (await ask(message)).result)),
    stop: () => Promise.all(workers.map((worker) => worker.stop())),
  };
}

/** The load's table. Its contenders take one Redis in turn. */
export async function measureShared(load, only) {
  const [server, rows] = [await startRedisAt(load.distanceMs), []];
  for (const name of load.run.filter((name) => name.match(only))) {
    const { tellAll, stop } = await startWorkers("shared-worker.mjs", { name, load }, server);
    rows.push({ [load.title]: name, ...(await (load.max ? useUp : takeTurns)(name, load, server, tellAll)) });
    await stop();
  }
  await server.stop();
  if (rows.length === 0) return "";
  return `${table([Object.keys(rows[0]), ...rows.map(Object.values)])}\n\n${distanceNote(server.roundTripMs)}`.trim();
}
