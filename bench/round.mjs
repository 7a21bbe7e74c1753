// Runs one contender for one round, and checks that Redis counted every check.
import assert from "node:assert/strict";
import { execFile, fork } from "node:child_process";
import { on } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { owned } from "../__test__/support/servers.mjs";

const here = (name) => fileURLToPath(new URL(name, import.meta.url));
const sum = async (servers, read) => (await Promise.all(servers.map(read))).reduce((a, b) => a + b, 0);

/** In microseconds. */
function redisCpu(servers) {
  return sum(servers, async ({ admin }) => {
    const [, system, user] = /used_cpu_sys:(\S+)\s+used_cpu_user:(\S+)/.exec(await admin.info("cpu"));
    return (Number(system) + Number(user)) * 1e6;
  });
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
  return { next, ask: () => child.send("go") && next(), stop: () => child.kill() };
}

async function inProcess(name, load, seconds, servers) {
  const worker = start("worker.mjs", { name, load, seconds });
  await worker.next();
  const before = await redisCpu(servers);
  await worker.ask();
  const cpu = (await redisCpu(servers)) - before;
  const result = await worker.ask();
  worker.stop();
  assert.equal(
    result.admitted,
    load.refuses ? load.keys * load.max : result.asked,
    `${name} admitted wrongly`,
  );
  if (servers.length > 0) {
    const counted = result.counted ?? (await sum(servers, (server) => server.total()));
    assert(
      load.refuses ? counted >= result.admitted : counted === result.asked,
      `${name} miscounted: ${counted}`,
    );
  }
  return { ...result, redisCpu: servers.length > 0 ? cpu / result.checks : undefined };
}

async function overHttp(name, load, seconds, servers) {
  const server = start("http-server.mjs", { name, load });
  const url = `http://127.0.0.1:${await server.next()}`;
  const wrk = (span) =>
    program(
      "wrk",
      ["-t1", "-c64", `-d${span}s`, "-s", here("clients.lua"), url],
      "Install it, or leave out http.",
    );
  await wrk(1);
  const [warm, before] = [await server.ask(), await redisCpu(servers)];
  const figures = JSON.parse((await wrk(Math.ceil(seconds))).trim().split("\n").at(-1));
  await sleep(50);
  const [{ served, cpu }, after] = [await server.ask(), await redisCpu(servers)];
  server.stop();
  assert.equal(await servers[0].total(), name === "no limiter" ? 0 : served, `${name} miscounted`);
  const checks = served - warm.served;
  const appCpu = (cpu.user + cpu.system - warm.cpu.user - warm.cpu.system) / checks;
  return { ...figures, appCpu, redisCpu: (after - before) / checks };
}

export async function round(name, load, seconds, servers) {
  await Promise.all(servers.map(({ admin }) => admin.flushall()));
  const settings = { ...load, urls: servers.map((server) => server.url) };
  return (load.http ? overHttp : inProcess)(name, settings, seconds, servers);
}

/** Pipelined INCR from a C client: what this Redis can do at best. */
export async function ceiling(server, isValkey) {
  const [checks, before] = [2_000_000, await redisCpu([server])];
  const args = [
    "-h",
    "127.0.0.1",
    "-p",
    server.port,
    "-t",
    "incr",
    "-r",
    10_000,
    "-c",
    2,
    "-P",
    128,
    "-n",
    checks,
  ];
  const csv = await program(
    `${isValkey ? "valkey" : "redis"}-benchmark`,
    [...args, "--csv"],
    "It comes with the server.",
  );
  return {
    rate: Number(/"INCR","([\d.]+)"/.exec(csv)[1]),
    redisCpu: ((await redisCpu([server])) - before) / checks,
  };
}
