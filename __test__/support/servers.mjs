// Starts real servers on loopback, each in a folder of its own, and ends them with this process.
import { spawn, spawnSync } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import { findServer, findTwemproxy } from "../../scripts/redis-server.mjs";

let found;
/** Not looked for until it is needed, since the portable tests import this file on Windows, which has no Redis. */
const binary = () => (found ??= findServer());
const running = new Set();
const scratch = mkdtempSync(join(tmpdir(), "crl-"));

process.on("exit", () => {
  for (const child of running) child.kill("SIGKILL");
  rmSync(scratch, { recursive: true, force: true, maxRetries: 3 });
});
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));

export const scratchFolder = () => mkdtempSync(join(scratch, "f"));
export const serverVersion = () => /^.* v=\S+/.exec(spawnSync(binary(), ["--version"]).stdout)[0];

/** Ends the child when this process ends. */
export function owned(child) {
  running.add(child);
  child.on("exit", () => running.delete(child));
  return child;
}

/** Resolves to the first truthy result. */
export async function until(condition, what = String(condition), limitMs = 20_000) {
  for (const deadline = performance.now() + limitMs; performance.now() < deadline; await sleep(15)) {
    const result = await condition();
    if (result) return result;
  }
  throw new Error(`Gave up waiting for ${what}`);
}

async function isFree(port) {
  const server = createServer().listen(port, "127.0.0.1");
  const free = await once(server, "listening").then(Boolean, () => false);
  await new Promise((closed) => server.close(closed));
  return free;
}

/** Servers that start at the same time must not be given the same port. */
const givenPorts = new Set();

/** Below the ports that the kernel hands out, with a cluster's bus port, 10,000 higher, free too. */
export async function freePort() {
  for (;;) {
    const port = randomInt(12_000, 22_000);
    if (givenPorts.has(port)) continue;
    givenPorts.add(port);
    if ((await isFree(port)) && (await isFree(port + 10_000))) return port;
  }
}

/** `config` is lines of redis.conf, in which `$PORT` is the port. The admin client connects through a Unix socket. */
export async function startRedis({ config = [], port, password, sentinel = false } = {}) {
  port ??= await freePort();
  const folder = scratchFolder();
  const [file, socket] = [join(folder, "redis.conf"), join(folder, "s")];
  const lines = [`port ${port}`, "bind 127.0.0.1", `unixsocket ${socket}`, `dir ${folder}`];
  if (!sentinel) lines.push('save ""', "repl-diskless-sync-delay 0");
  if (password) lines.push(`requirepass ${JSON.stringify(password)}`);
  writeFileSync(file, [...lines, ...config].join("\n").replaceAll("$PORT", port));
  let child;
  const server = {
    port,
    socket,
    url: `redis://127.0.0.1:${port}`,
    async start() {
      const args = sentinel ? [file, "--sentinel"] : [file];
      child = owned(spawn(binary(), args, { stdio: ["ignore", "pipe", "inherit"] }));
      let log = "";
      child.stdout.on("data", (text) => (log = (log + text).slice(-2000)));
      await until(async () => {
        if (child.exitCode !== null) throw new Error(`${binary()} did not start:\n${log}`);
        server.admin = new Redis({
          path: socket,
          password,
          lazyConnect: true,
          retryStrategy: null,
          protocol: 2,
        });
        server.admin.on("error", () => {});
        return server.admin.connect().then(
          () => true,
          () => false,
        );
      });
      // A sentinel closes every client of a server that it reconfigures.
      server.admin.options.retryStrategy = () => 20;
    },
    async stop() {
      server.admin.disconnect();
      if (running.has(child) && child.kill("SIGKILL")) await once(child, "exit");
    },
    freeze: () => child.kill("SIGSTOP"),
    thaw: () => child.kill("SIGCONT"),
    /** The sum of the fixed-window counters that match. */
    async total(pattern = "*") {
      const keys = await server.counters(pattern);
      const counts = await server.admin.pipeline(keys.map((key) => ["get", key])).exec();
      return counts.reduce((sum, [, count]) => sum + Number(count), 0);
    },
    /** Its keys, but for those of rules and activity. */
    counters: async (pattern = "*") =>
      (await server.admin.keys(pattern)).filter((key) => !key.includes(":{all}:")),
    /** How often it has run these commands. */
    async calls(...commands) {
      const stats = await server.admin.info("commandstats");
      const count = (name) => Number(new RegExp(`cmdstat_${name}:calls=(\\d+)`).exec(stats)?.[1] ?? 0);
      return commands.reduce((sum, name) => sum + count(name), 0);
    },
  };
  await server.start();
  return server;
}

const RELEASED_ACL =
  "~cooper:rl:* +eval +evalsha +time +get +set +setrange +del +incr +incrby +decrby +pexpire +llen +lindex +rpush +rpop +ltrim +lrem +select +zadd +zcount +zrem +zremrangebyscore +pttl";

/** Leaves only that ACL to everyone but the server's admin client. */
export async function restrict({ admin }) {
  await admin.acl("SETUSER", "admin", "on", ">admin", "~*", "+@all");
  await admin.auth("admin", "admin");
  await admin.acl("SETUSER", "default", "resetkeys", "-@all", ...RELEASED_ACL.split(" "));
}

const stopAll = (servers) => Promise.all(servers.map((server) => server.stop()));
const several = (count, start) => Promise.all(Array.from({ length: count }, start));
const isSynced = async (replica) =>
  (await replica.admin.info("replication")).includes("master_link_status:up");

/** Three primaries. With `replica`, the first has one. */
export async function startCluster({ replica = false, config = [], password } = {}) {
  const settings = ["cluster-enabled yes", "cluster-node-timeout 1500", ...config];
  const nodes = await several(replica ? 4 : 3, () => startRedis({ config: settings, password }));
  const bounds = [0, 5461, 10922, 16384];
  for (const [place, node] of nodes.entries()) {
    node.id = await node.admin.cluster("MYID");
    await node.admin.cluster("SET-CONFIG-EPOCH", place + 1);
    if (place < 3) {
      const slots = Array.from(
        { length: bounds[place + 1] - bounds[place] },
        (_, slot) => bounds[place] + slot,
      );
      await node.admin.cluster("ADDSLOTS", slots);
    }
  }
  for (const [place, node] of nodes.entries()) {
    for (const other of nodes.slice(0, place)) await node.admin.cluster("MEET", "127.0.0.1", other.port);
  }
  for (const node of nodes)
    await until(async () => (await node.admin.cluster("INFO")).includes("cluster_state:ok"));
  if (replica) {
    await nodes[3].admin.cluster("REPLICATE", nodes[0].id);
    await until(() => isSynced(nodes[3]));
    for (const node of nodes) await until(async () => (await node.admin.cluster("NODES")).includes("slave"));
  }
  const primaries = nodes.slice(0, 3);
  return {
    nodes,
    primaries,
    urls: primaries.map((node) => node.url),
    total: async (pattern) =>
      (await Promise.all(primaries.map((node) => node.total(pattern)))).reduce((a, b) => a + b),
    stop: () => stopAll(nodes),
  };
}

/** A primary named "main", its replica and one sentinel. */
export async function startSentinel({ password } = {}) {
  const login = password ? [`masterauth ${password}`] : [];
  const primary = await startRedis({ password, config: login });
  const replica = await startRedis({ password, config: [...login, `replicaof 127.0.0.1 ${primary.port}`] });
  await until(() => isSynced(replica));
  const config = [
    `sentinel monitor main 127.0.0.1 ${primary.port} 1`,
    "sentinel down-after-milliseconds main 1000",
  ];
  if (password) config.push(`sentinel auth-pass main ${password}`);
  const sentinel = await startRedis({
    sentinel: true,
    config: [...config, "sentinel failover-timeout main 3000"],
  });
  await until(async () =>
    /master-link-status,ok/.test(await sentinel.admin.call("SENTINEL", "replicas", "main")),
  );
  return { primary, replica, sentinel, stop: () => stopAll([sentinel, replica, primary]) };
}

/** twemproxy before two servers. It has no hash tag, so it routes by the whole of a script's first key. */
export async function startTwemproxy({ shards = 2 } = {}) {
  const [backends, port, folder] = [
    await several(shards, () => startRedis()),
    await freePort(),
    scratchFolder(),
  ];
  const servers = backends.map((backend) => `   - 127.0.0.1:${backend.port}:1`);
  const pool = [
    "pool:",
    `  listen: 127.0.0.1:${port}`,
    "  redis: true",
    "  hash: md5",
    "  servers:",
    ...servers,
  ];
  writeFileSync(join(folder, "pool.yml"), `${pool.join("\n")}\n`);
  const args = ["-c", "pool.yml", "-a", "127.0.0.1", "-s", `${port + 10_000}`];
  const child = owned(spawn(findTwemproxy(), args, { cwd: folder, stdio: "ignore" }));
  await until(() => {
    const socket = connect(port, "127.0.0.1");
    return once(socket, "connect").then(
      () => socket.destroy(),
      () => false,
    );
  });
  return {
    backends,
    url: `127.0.0.1:${port}`,
    stop: () => Promise.all([child.kill("SIGKILL"), stopAll(backends)]),
  };
}
