// Puts a Redis at a distance, behind the proxy of delay.rs.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import { owned, scratchFolder, startRedis } from "../__test__/support/servers.mjs";
import { here, program } from "./children.mjs";

const PINGS = 101;

let binary;
/** By distance. Every contender gets the same delay. */
const delays = new Map();

async function compile() {
  const file = join(scratchFolder(), "delay.exe");
  await program("rustc", ["-O", "--edition=2021", "-o", file, here("delay.rs")], "Install Rust.");
  return file;
}

/** The median, in milliseconds. */
async function roundTrip(port) {
  const [socket, times] = [connect({ host: "127.0.0.1", port, noDelay: true }), []];
  while (times.length < PINGS) {
    const began = performance.now();
    socket.write("PING\r\n");
    await once(socket, "data");
    times.push(performance.now() - began);
  }
  socket.destroy();
  return times.sort((a, b) => a - b)[PINGS >> 1];
}

async function startProxy(server, delayMs) {
  binary ??= await compile();
  const args = [server.port, Math.round(delayMs * 1000)].map(String);
  const child = owned(spawn(binary, args, { stdio: ["ignore", "pipe", "inherit"] }));
  const port = Number(await once(child.stdout, "data"));
  return { port, roundTripMs: await roundTrip(port), stop: () => child.kill() };
}

/** Loopback and the proxy take time of their own, which comes off the delay. */
async function delayFor(server, ms) {
  const trial = await startProxy(server, ms);
  trial.stop();
  return Math.max(0, ms - (trial.roundTripMs - ms));
}

/** A Redis whose `url` has a round trip of `ms`. With none, it is on plain loopback. */
export async function startRedisAt(ms) {
  const server = await startRedis();
  if (!ms) return server;
  if (!delays.has(ms)) delays.set(ms, await delayFor(server, ms));
  const { port, roundTripMs, stop } = await startProxy(server, delays.get(ms));
  return {
    ...server,
    url: `redis://127.0.0.1:${port}`,
    roundTripMs,
    stop: () => Promise.all([stop(), server.stop()]),
  };
}
