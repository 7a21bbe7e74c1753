// One round of a load. Each contender gets a new process and new servers, and warms up. Then all take short turns.
// The round ends by checking that Redis counted what each admitted.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { serverVersion, startCluster } from "../__test__/support/servers.mjs";
import { program, start } from "./children.mjs";
import { startRedisAt } from "./distance.mjs";
import { viaFront } from "./front.mjs";
import { startLedger } from "./ledger.mjs";
import { CEILING, NO_LIMITER } from "./loads.mjs";
import { onCooper } from "./preload.mjs";
import { keepLoading } from "./wrk.mjs";

const POLL_MS = 100;
/** After a pause, an app is at full speed again within this. */
const RESUME_MS = 20;

const sum = async (servers, read) => (await Promise.all(servers.map(read))).reduce((a, b) => a + b, 0);

const starters = {
  memory: async () => [],
  redis: async ({ distanceMs }) => [await startRedisAt(distanceMs)],
  cluster: async () => (await startCluster()).primaries,
};

/** What the servers have done so far. Times are in microseconds. */
async function redisWork(servers) {
  const infos = await Promise.all(servers.map(({ admin }) => admin.info("all")));
  const all = (pattern) => [...infos.join().matchAll(pattern)].reduce((sum, [, n]) => sum + Number(n), 0);
  const scripts = all(/cmdstat_eval(?:sha)?:calls=(\d+)/g);
  return {
    cpu: all(/used_cpu_(?:sys|user):(\S+)/g) * 1e6,
    scriptCpu: all(/cmdstat_eval(?:sha)?:calls=\d+,usec=(\d+)/g),
    scripts,
    // A contender sends either scripts or bare commands, and Redis counts a script's own commands too.
    calls: scripts || all(/cmdstat_(?:incr|incrby|expire):calls=(\d+)/g),
  };
}

/** Redis's figures for each of the `checks` since `before`. */
async function redisFigures(servers, before, checks) {
  const after = await redisWork(servers);
  const spent = (field) => after[field] - before[field];
  if (after.calls === 0) return {};
  return {
    redisCpu: spent("cpu") / checks,
    calls: spent("calls") / checks,
    ...(spent("scripts") > 0 && {
      scriptCpu: spent("scriptCpu") / checks,
      scriptMs: spent("scriptCpu") / spent("scripts") / 1000,
    }),
  };
}

async function inProcess(name, load, { servers, defer }) {
  const ledger = load.ledger && (await startLedger());
  if (ledger) defer(ledger.stop);
  const worker = start("worker.mjs", { name, load: { ...load, ledgerUrl: ledger?.url } }, load.runtime);
  defer(worker.stop);
  const warm = await worker.next();
  await ledger?.caughtUp(warm.admitted);
  async function turn(seconds) {
    const before = await redisWork(servers);
    const figures = await (ledger ? ledger.measure(worker, seconds) : worker.ask({ seconds }));
    return {
      ...figures,
      ...(await redisFigures(servers, before, figures.checks)),
      bytesPerKey: warm.bytesPerKey,
    };
  }
  async function audit() {
    const { asked, admitted, peeked } = await worker.ask("finish");
    assert.equal(admitted, load.refuses ? load.keys * load.max : asked, `${name} admitted wrongly`);
    if (servers.length === 0) return;
    const counted = peeked ?? (await sum(servers, (server) => server.total()));
    // The peers count their refusals too.
    const isRight = load.refuses && !name.startsWith("ours") ? counted >= admitted : counted === admitted;
    assert(isRight, `${name} miscounted: ${counted} for ${admitted}`);
  }
  return { turn, audit };
}

async function overHttp(name, load, { servers, defer }) {
  const app = start("http-server.mjs", { name, load });
  defer(app.stop);
  const wrk = keepLoading(`http://127.0.0.1:${await app.next()}`, load);
  defer(wrk.stop);
  await sleep(load.warmUpSeconds * 1000);
  while ((await app.ask()).arrived < load.keys) await sleep(POLL_MS);
  wrk.pause();
  async function turn(seconds) {
    wrk.resume();
    await sleep(RESUME_MS);
    const [first, before] = await Promise.all([app.ask(), redisWork(servers)]);
    await sleep(seconds * 1000);
    const last = await app.ask();
    wrk.pause();
    const checks = last.served - first.served;
    const rate = (checks / (last.ms - first.ms)) * 1000;
    return {
      rate,
      appCpu: (last.cpu - first.cpu) / checks,
      ...(await redisFigures(servers, before, checks)),
    };
  }
  async function audit() {
    await wrk.stop();
    const { arrived, served } = await app.ask("finish");
    assert.equal(served, arrived, `${name} refused or failed some requests`);
    if (servers.length === 0 || name === NO_LIMITER) return;
    assert.equal(await servers[0].total(), served, `${name} miscounted`);
    assert.equal((await servers[0].counters()).length, load.keys, `${name} did not count each client apart`);
  }
  return { turn, audit };
}

/** Pipelined INCR from a C client: what this Redis can do at best. */
function ceiling(_, load, { servers }) {
  const checks = 500_000;
  const tool = `${/valkey/i.test(serverVersion()) ? "valkey" : "redis"}-benchmark`;
  const args = `-h 127.0.0.1 -p ${servers[0].port} -t incr -r ${load.keys} -c 2 -P 128 -n ${checks} --csv`;
  async function turn() {
    const before = await redisWork(servers);
    const csv = await program(tool, args.split(" "), "It comes with the server.");
    return {
      rate: Number(/"INCR","([\d.]+)"/.exec(csv)[1]),
      ...(await redisFigures(servers, before, checks)),
    };
  }
  return { turn };
}

function kindOf(name, load) {
  if (name === CEILING) return ceiling;
  if (load.cooper) return onCooper;
  if (load.front) return viaFront;
  return load.host ? overHttp : inProcess;
}

async function enter({ name, settings }, defer) {
  const servers = await starters[settings.on](settings);
  for (const server of servers) defer(server.stop);
  const urls = servers.map((server) => server.url);
  const entrant = await kindOf(name, settings)(name, { ...settings, urls }, { servers, defer });
  return { ...entrant, turns: [], roundTripMs: servers[0]?.roundTripMs };
}

/** A mean, since a median would hide work that comes now and then, such as a garbage collection. */
function meanOf(turns) {
  const mean = (figure) => {
    const values = turns.map((turn) => turn[figure]).filter(Number.isFinite);
    return values.length > 0 ? values.reduce((a, b) => a + b) / values.length : undefined;
  };
  return Object.fromEntries(turns.flatMap(Object.keys).map((figure) => [figure, mean(figure)]));
}

/** Resolves to each contender's figures, once all that the round started has ended. */
export async function round(contenders, { turns, turnSeconds }) {
  const [entrants, stops] = [[], []];
  try {
    for (const contender of contenders) entrants.push(await enter(contender, (stop) => stops.unshift(stop)));
    for (let pass = 0; pass < turns; pass++) {
      for (const entrant of entrants.map((_, place) => entrants[(place + pass) % entrants.length]))
        entrant.turns.push(await entrant.turn(turnSeconds));
    }
    for (const { audit } of entrants) await audit?.();
    return entrants.map(({ turns, roundTripMs }) => ({ ...meanOf(turns), roundTripMs }));
  } finally {
    for (const stop of stops) await stop();
  }
}
