// Loads on which several processes call one API through OpenAI's SDK.
import { setTimeout as sleep } from "node:timers/promises";
import { startApi } from "../__test__/support/apis.mjs";
import { startRedis } from "../__test__/support/servers.mjs";
import { digits, table } from "./report.mjs";
import { now, percent, startWorkers, total } from "./shared.mjs";

/** The start is left out, because the budget is full then, and the code is cold. */
const SETTLING_MS = 2000;
const MEASURED_MS = 5000;

async function measure(load, api, tellAll) {
  const mark = () => ({ at: now(), calls: api.calls.length, remaining: api.remaining() });
  await tellAll("start");
  await sleep(SETTLING_MS);
  const from = mark();
  await sleep(MEASURED_MS);
  const to = mark();
  const seconds = (to.at - from.at) / 1000;
  const isMeasured = (time) => time >= from.at && time < to.at;
  const byProcess = await tellAll("calls");
  const ended = byProcess.map((own) => own.filter((call) => isMeasured(call.ended)));
  const counts = ended.map((own) => own.filter((call) => !call.failed).length);
  const requests = api.calls.slice(from.calls, to.calls);
  const served = requests.filter(({ status }) => status === 200).length;
  const fairness = { "Least served process": percent(Math.min(...counts) / total(counts)) };

  if (load.rate) {
    // What is still in the server's bucket at the end is not lost.
    const refill = load.api.max * seconds - (to.remaining - from.remaining);
    return {
      "Rate used": percent(served / refill),
      "Got a 429": percent(1 - served / requests.length),
      Failed: percent(1 - total(counts) / ended.flat().length),
      ...fairness,
    };
  }
  const rate = { "Calls/s": digits(served / seconds) };
  if (!load.urgentEveryMs) return { ...rate, ...fairness };
  // A call that is still in line counts with what it has waited so far.
  const waits = byProcess[0]
    .filter(({ began }) => isMeasured(began))
    .map(({ began, sent = now() }) => sent - began)
    .sort((a, b) => a - b);
  const wait = (share) => `${digits(waits[Math.ceil(waits.length * share) - 1])} ms`;
  return { ...rate, "High's wait, median": wait(0.5), "99th percentile": wait(0.99) };
}

/** The load's table. Its contenders take one Redis in turn. */
export async function measureOutbound(load, only) {
  const [server, rows] = [await startRedis(), []];
  for (const name of load.run.filter((name) => name.match(only))) {
    const api = await startApi("openai", load.api);
    const { tellAll, stop } = await startWorkers(
      "outbound-worker.mjs",
      { name, load, baseURL: api.url },
      server,
    );
    rows.push({ [load.title]: name, ...(await measure(load, api, tellAll)) });
    await stop();
    api.stop();
  }
  await server.stop();
  return rows.length === 0 ? "" : table([Object.keys(rows[0]), ...rows.map(Object.values)]);
}
