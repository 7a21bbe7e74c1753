// One contender, warmed up, with a process and servers of its own. After each round it checks that Redis has
// counted every check.
import assert from "node:assert/strict";
import { execFile, fork } from "node:child_process";
import { on } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { start as startProgram } from "../__test__/support/programs.mjs";
import { owned, serverVersion, startCluster, startRedis, until } from "../__test__/support/servers.mjs";
import { CEILING, DIRECT, NO_LIMITER } from "./loads.mjs";

/** V8 takes a second or two to compile a server's hot code. */
const WARM_UP_SECONDS = 3;

const here = (name) => fileURLToPath(new URL(name, import.meta.url));
const sum = async (servers, read) => (await Promise.all(servers.map(read))).reduce((a, b) => a + b, 0);

const starters = {
  memory: async () => [],
  redis: async () => [await startRedis()],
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

async function program(name, args, advice) {
  try {
    return (await promisify(execFile)(name, args.map(String))).stdout;
  } catch (cause) {
    throw new Error(`Could not run ${name}. ${advice}`, { cause });
  }
}

function start(script, settings) {
  const child = owned(
    fork(here(script), [JSON.stringify(settings)], { execArgv: ["--expose-gc"], silent: true }),
  );
  let stderr = "";
  child.stderr.on("data", (text) => (stderr += text));
  const messages = on(child, "message", { close: ["close"] });
  async function next() {
    const { value } = await messages.next();
    assert(value, `${settings.name} ended early:\n${stderr}`);
    assert(!stderr.includes("STORE_DOWN"), stderr);
    return value[0];
  }
  return { next, ask: (message = "go") => child.send(message) && next(), stop: () => child.kill() };
}

async function inProcess(name, load, servers) {
  const worker = start("worker.mjs", { name, load, warmUpSeconds: WARM_UP_SECONDS });
  const { bytesPerKey } = await worker.next();
  async function round(seconds) {
    const before = await redisCpu(servers);
    const result = await worker.ask({ seconds });
    const cpu = (await redisCpu(servers)) - before;
    const { asked, admitted, counted: peeked } = await worker.ask();
    assert.equal(admitted, load.refuses ? load.keys * load.max : asked, `${name} admitted wrongly`);
    if (servers.length === 0) return { ...result, bytesPerKey };
    const counted = peeked ?? (await sum(servers, (server) => server.total()));
    assert(load.refuses ? counted >= admitted : counted === asked, `${name} miscounted: ${counted}`);
    return { ...result, redisCpu: cpu / result.checks, scriptMs: await scriptMs(servers[0]) };
  }
  return { round, stop: worker.stop };
}

async function wrk(url, seconds) {
  const args = ["-t1", "-c64", `-d${Math.ceil(seconds)}s`, "-s", here("clients.lua"), url];
  const output = await program("wrk", args, "Install it, or leave out http and front.");
  assert(!output.includes("Non-2xx"), `Some requests failed:\n${output}`);
  // The last requests are still being served.
  await sleep(50);
  return JSON.parse(output.trim().split("\n").at(-1));
}

async function overHttp(name, load, servers) {
  const server = start("http-server.mjs", { name, load });
  const url = `http://127.0.0.1:${await server.next()}`;
  await wrk(url, WARM_UP_SECONDS);
  async function round(seconds) {
    const [earlier, before] = [await server.ask(), await redisCpu(servers)];
    const figures = await wrk(url, seconds);
    const [{ served, cpu }, after] = [await server.ask(), await redisCpu(servers)];
    assert.equal(await servers[0].total(), name === NO_LIMITER ? 0 : served, `${name} miscounted`);
    const checks = served - earlier.served;
    const appCpu = (cpu.user + cpu.system - earlier.cpu.user - earlier.cpu.system) / checks;
    return { ...figures, appCpu, redisCpu: (after - before) / checks };
  }
  return { round, stop: server.stop };
}

/** A server with no limiter, reached directly or through `cooper-rate-limit front`. */
async function viaFront(name, load) {
  const server = start("http-server.mjs", { name: NO_LIMITER, load });
  let url = `http://127.0.0.1:${await server.next()}`;
  let front;
  if (name !== DIRECT) {
    const flags = ["--to", url, "--port", "0", "--host", "127.0.0.1"];
    front = startProgram([process.execPath, here("../dist/cli/main.js"), "front", ...flags], { timeout: 0 });
    [, url] = await until(() => /Listening on (\S+),/.exec(front.stderr), "the front");
  }
  await wrk(url, WARM_UP_SECONDS);
  function stop() {
    front?.child.kill();
    server.stop();
  }
  return { round: (seconds) => wrk(url, seconds), stop };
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

export async function enter(name, load) {
  const servers = await starters[load.on]();
  const kind = name === CEILING ? ceiling : load.front ? viaFront : load.http ? overHttp : inProcess;
  const { round, stop } = await kind(name, { ...load, urls: servers.map((server) => server.url) }, servers);
  return { round, leave: () => Promise.all([stop(), ...servers.map((server) => server.stop())]) };
}
