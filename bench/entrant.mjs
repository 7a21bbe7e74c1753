// One contender, warmed up, with a process and servers of its own. After each round it checks that Redis has
// counted every check.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { serverVersion, startCluster, until } from "../__test__/support/servers.mjs";
import { program, start } from "./children.mjs";
import { startRedisAt } from "./distance.mjs";
import { viaFront } from "./front.mjs";
import { startLedger } from "./ledger.mjs";
import { CEILING, NO_LIMITER } from "./loads.mjs";
import { onCooper } from "./preload.mjs";
import { warmUp, wrk } from "./wrk.mjs";

/** Unused shares go back within a second of going quiet. The rest is for a busy machine. */
const SHARES_BACK_MS = 3000;

/** The last charges of estimates leave within 5 ms. */
const chargesIn = (load) => load.overshoot && sleep(100);

const sum = async (servers, read) => (await Promise.all(servers.map(read))).reduce((a, b) => a + b, 0);

const starters = {
  memory: async () => [],
  redis: async ({ distanceMs }) => [await startRedisAt(distanceMs)],
  cluster: async () => (await startCluster()).primaries,
};

/** In microseconds. */
function redisCpu(servers) {
  return sum(servers, async ({ admin }) => {
    const [, system, user] = /used_cpu_sys:(\S+)\s+used_cpu_user:(\S+)/.exec(await admin.info("cpu"));
    return (Number(system) + Number(user)) * 1e6;
  });
}

/** How long a script call has held the server on average, in milliseconds. */
async function scriptMs({ admin }) {
  const [, micros] = /cmdstat_evalsha:.*usec_per_call=([\d.]+)/.exec(await admin.info("commandstats")) ?? [];
  return micros && micros / 1000;
}

/** Commands that clients sent. A contender sends either scripts or bare commands, and Redis counts a script's own too. */
function redisCalls(servers) {
  return sum(
    servers,
    async ({ calls }) => (await calls("eval", "evalsha")) || calls("incr", "incrby", "expire"),
  );
}

/** A share is charged before it is used, so Redis is ahead until the unused ones are back. */
function assertCounted(name, load, counted, admitted) {
  const mayBeAhead = load.leases || load.refuses;
  assert(
    mayBeAhead ? counted >= admitted : counted === admitted,
    `${name} miscounted: ${counted} for ${admitted}`,
  );
}

function sharesBack(name, [server], admitted) {
  const what = `Redis to count exactly the ${admitted} that ${name} admitted`;
  return until(async () => (await server.total()) === admitted, what, SHARES_BACK_MS);
}

async function inProcess(name, load, servers) {
  const ledger = load.ledger ? await startLedger() : undefined;
  const worker = start("worker.mjs", { name, load: { ...load, ledgerUrl: ledger?.url } }, load.runtime);
  const { bytesPerKey } = await worker.next();
  await ledger?.caughtUp((await worker.ask()).admitted);
  async function round(seconds) {
    const [before, callsBefore] = [await redisCpu(servers), await redisCalls(servers)];
    const result = await (ledger ? ledger.measure(worker, seconds) : worker.ask({ seconds }));
    await chargesIn(load);
    const cpu = (await redisCpu(servers)) - before;
    const calls = load.distanceMs && ((await redisCalls(servers)) - callsBefore) / result.checks;
    const { asked, admitted, counted: peeked } = await worker.ask();
    assert.equal(admitted, load.refuses ? load.keys * load.max : asked, `${name} admitted wrongly`);
    if (servers.length === 0) return { ...result, bytesPerKey };
    const counted = peeked ?? (await sum(servers, (server) => server.total()));
    assertCounted(name, load, counted, admitted);
    return { ...result, calls, redisCpu: cpu / result.checks, scriptMs: await scriptMs(servers[0]) };
  }
  const stop = () => Promise.all([worker.stop(), ledger?.stop()]);
  return { round, admitted: async () => (await worker.ask()).admitted, stop };
}

async function overHttp(name, load, servers) {
  const server = start("http-server.mjs", { name, load });
  const url = `http://127.0.0.1:${await server.next()}`;
  await warmUp(url, load);
  async function round(seconds) {
    const [earlier, before] = [await server.ask(), await redisCpu(servers)];
    const figures = await wrk(url, load, seconds);
    await chargesIn(load);
    const [{ served, cpu }, after] = [await server.ask(), await redisCpu(servers)];
    assertCounted(name, load, await servers[0].total(), name.startsWith(NO_LIMITER) ? 0 : served);
    const checks = served - earlier.served;
    const appCpu = (cpu.user + cpu.system - earlier.cpu.user - earlier.cpu.system) / checks;
    return { ...figures, appCpu, redisCpu: (after - before) / checks };
  }
  return { round, admitted: async () => (await server.ask()).served, stop: server.stop };
}

/** Pipelined INCR from a C client: what this Redis can do at best. */
function ceiling(_, load, servers) {
  const checks = 500_000;
  const tool = `${/valkey/i.test(serverVersion()) ? "valkey" : "redis"}-benchmark`;
  const args = `-h 127.0.0.1 -p ${servers[0].port} -t incr -r ${load.keys} -c 2 -P 128 -n ${checks} --csv`;
  async function round() {
    const before = await redisCpu(servers);
    const csv = await program(tool, args.split(" "), "It comes with the server.");
    const cpu = (await redisCpu(servers)) - before;
    return { rate: Number(/"INCR","([\d.]+)"/.exec(csv)[1]), redisCpu: cpu / checks };
  }
  return { round, stop() {} };
}

function kindOf(name, load) {
  if (name === CEILING) return ceiling;
  if (load.cooper) return onCooper;
  if (load.front) return viaFront;
  return load.http ? overHttp : inProcess;
}

export async function enter(name, load) {
  const servers = await starters[load.on](load);
  const { round, admitted, stop } = await kindOf(name, load)(
    name,
    { ...load, urls: servers.map((server) => server.url) },
    servers,
  );
  async function leave() {
    if (load.leases) await sharesBack(name, servers, await admitted());
    await Promise.all([stop(), ...servers.map((server) => server.stop())]);
  }
  return { round, leave, roundTripMs: servers[0]?.roundTripMs };
}
