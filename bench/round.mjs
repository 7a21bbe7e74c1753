// One round of one contender, in a new process with new servers. It ends by checking that Redis counted what was admitted.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { serverVersion, startCluster } from "../__test__/support/servers.mjs";
import { program, start } from "./children.mjs";
import { startRedisAt } from "./distance.mjs";
import { viaFront } from "./front.mjs";
import { startLedger } from "./ledger.mjs";
import { CEILING, NO_LIMITER } from "./loads.mjs";
import { onCooper } from "./preload.mjs";
import { underLoad } from "./wrk.mjs";

const POLL_MS = 100;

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
  const { seconds } = load;
  const before = await redisWork(servers);
  const figures = await (ledger ? ledger.measure(worker, seconds) : worker.ask({ seconds }));
  const redis = await redisFigures(servers, before, figures.checks);

  const { asked, admitted, peeked } = await worker.ask("finish");
  assert.equal(admitted, load.refuses ? load.keys * load.max : asked, `${name} admitted wrongly`);
  if (servers.length > 0) {
    const counted = peeked ?? (await sum(servers, (server) => server.total()));
    // The peers count their refusals too.
    const isRight = load.refuses && !name.startsWith("ours") ? counted >= admitted : counted === admitted;
    assert(isRight, `${name} miscounted: ${counted} for ${admitted}`);
  }
  return { ...figures, ...redis, bytesPerKey: warm.bytesPerKey };
}

/** One run of wrk both warms the app up and is measured, since V8 would compile again after its connections had closed. */
async function overHttp(name, load, { servers, defer }) {
  const app = start("http-server.mjs", { name, load });
  defer(app.stop);
  const figures = await underLoad(`http://127.0.0.1:${await app.next()}`, load, async () => {
    await sleep(load.warmUpSeconds * 1000);
    while ((await app.ask()).served < load.keys) await sleep(POLL_MS);
    const [first, before] = await Promise.all([app.ask(), redisWork(servers)]);
    await sleep(load.seconds * 1000);
    const last = await app.ask();
    const checks = last.served - first.served;
    const redis = await redisFigures(servers, before, checks);
    return {
      rate: (checks / (last.ms - first.ms)) * 1000,
      appCpu: (last.cpu - first.cpu) / checks,
      ...redis,
    };
  });

  const { served } = await app.ask("finish");
  const [redis] = servers;
  if (redis && name !== NO_LIMITER) {
    assert.equal(await redis.total(), served, `${name} miscounted`);
    assert.equal((await redis.counters()).length, load.keys, `${name} did not count each client apart`);
  }
  return figures;
}

/** Pipelined INCR from a C client: what this Redis can do at best. */
async function ceiling(_, load, { servers }) {
  const checks = 500_000;
  const tool = `${/valkey/i.test(serverVersion()) ? "valkey" : "redis"}-benchmark`;
  const args = `-h 127.0.0.1 -p ${servers[0].port} -t incr -r ${load.keys} -c 2 -P 128 -n ${checks} --csv`;
  const before = await redisWork(servers);
  const csv = await program(tool, args.split(" "), "It comes with the server.");
  return { rate: Number(/"INCR","([\d.]+)"/.exec(csv)[1]), ...(await redisFigures(servers, before, checks)) };
}

function kindOf(name, load) {
  if (name === CEILING) return ceiling;
  if (load.cooper) return onCooper;
  if (load.front) return viaFront;
  return load.host ? overHttp : inProcess;
}

/** Resolves to the round's figures, once all that it started has ended. */
export async function round(name, load) {
  const servers = await starters[load.on](load);
  const stops = servers.map((server) => server.stop);
  const defer = (stop) => stops.unshift(stop);
  try {
    const urls = servers.map((server) => server.url);
    const figures = await kindOf(name, load)(name, { ...load, urls }, { servers, defer });
    return { ...figures, roundTripMs: servers[0]?.roundTripMs };
  } finally {
    for (const stop of stops) await stop();
  }
}
