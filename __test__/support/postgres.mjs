// Starts a real Postgres and a real PgBouncer on loopback, and ends them with this process.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, mkdirSync, mkdtempSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import pg from "pg";
import { findPgBouncer, findPostgres } from "../../scripts/postgres-server.mjs";
import { root } from "../../scripts/run.mjs";
import { freePort, until } from "./servers.mjs";

const SETTINGS = {
  listen_addresses: "127.0.0.1",
  unix_socket_directories: "",
  fsync: "off",
  full_page_writes: "off",
  shared_buffers: "32MB",
  dynamic_shared_memory_type: "mmap",
};

const output = (program, ...args) => execFileSync(program, args, { encoding: "utf8" }).trim();

/** Neither server runs as root. */
const owner =
  process.getuid?.() === 0
    ? { uid: Number(output("id", "-u", "nobody")), gid: Number(output("id", "-g", "nobody")) }
    : {};

const [running, folders] = [new Set(), []];

process.on("exit", () => {
  // On SIGQUIT Postgres ends its own children and frees its shared memory. SIGKILL would leave both.
  for (const child of running) child.kill("SIGQUIT");
  for (const folder of folders) rmSync(folder, { recursive: true, force: true, maxRetries: 10 });
});

/** A new folder that belongs to the servers' user, after `fill` has written in it. */
function ownedFolder(fill) {
  const folder = mkdtempSync(join(tmpdir(), "crl-pg-"));
  folders.push(folder);
  fill?.(folder);
  if (owner.uid) output("chown", "-R", `${owner.uid}:${owner.gid}`, folder);
  return folder;
}

/** An empty data folder, which `initdb` makes once for each version. */
function template() {
  const initdb = findPostgres("initdb");
  const cache = join(root, "node_modules", ".cache");
  const kept = join(cache, `postgres-${/\d+/.exec(output(initdb, "--version"))}`);
  if (existsSync(kept)) return kept;
  const made = ownedFolder();
  const args = ["-D", made, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"];
  execFileSync(initdb, [...args, "--wal-segsize=1"], { ...owner, cwd: made });
  mkdirSync(cache, { recursive: true });
  const copy = mkdtempSync(`${kept}-`);
  cpSync(made, copy, { recursive: true });
  try {
    renameSync(copy, kept);
  } catch (error) {
    // Another test file may have been first.
    rmSync(copy, { recursive: true });
    if (!existsSync(kept)) throw error;
  }
  return kept;
}

/** Runs one statement on a connection of its own, and gives its rows. */
export async function queryAt(url, text, values) {
  const client = new pg.Client(url).on("error", () => {});
  try {
    await client.connect();
    return (await client.query(text, values)).rows;
  } finally {
    await client.end();
  }
}

/** The same database at another port, such as a proxy's. */
export const atPort = (url, port) => Object.assign(new URL(url), { port }).href;

async function startServer({ program, args, folder, port, stopSignal }) {
  const url = `postgres://postgres@127.0.0.1:${port}/postgres`;
  let child;
  const server = {
    port,
    url,
    async start() {
      const started = spawn(program, args, { ...owner, cwd: folder, stdio: ["ignore", "ignore", "pipe"] });
      child = started.on("exit", () => running.delete(started));
      running.add(child);
      let log = "";
      child.stderr.on("data", (text) => (log = (log + text).slice(-2000)));
      await until(() => {
        if (child.exitCode !== null) throw new Error(`${program} did not start:\n${log}`);
        return queryAt(url, "select").catch(() => false);
      }, `${program} to start`);
    },
    async stop() {
      if (running.has(child) && child.kill(stopSignal)) await once(child, "exit");
    },
    restart: () => server.stop().then(server.start),
  };
  await server.start();
  return server;
}

/**
 * Gives `{ url, port, start, stop, restart, createDatabase }`. The user "postgres" needs no password.
 * `stop` is a crash: it cuts every connection, and the next start recovers what was committed.
 */
export async function startPostgres({ settings, hba } = {}) {
  const port = await freePort();
  const folder = ownedFolder((folder) => {
    cpSync(template(), folder, { recursive: true });
    if (hba) writeFileSync(join(folder, "pg_hba.conf"), hba.join("\n"));
  });
  const args = Object.entries({ ...SETTINGS, port, ...settings }).map(
    ([name, value]) => `--${name}=${value}`,
  );
  const server = await startServer({
    program: findPostgres(),
    args: ["-D", folder, ...args],
    folder,
    port,
    stopSignal: "SIGQUIT",
  });
  let databases = 0;
  /** Gives the URL of a new, empty database. */
  async function createDatabase(options = "") {
    const name = `db${++databases}`;
    await queryAt(server.url, `create database ${name} ${options}`);
    return new URL(`/${name}`, server.url).href;
  }
  return Object.assign(server, { createDatabase });
}

/** In transaction mode, before every database of `postgres`. Each transaction gets the next of a few connections. */
export async function startPgBouncer(postgres) {
  const port = await freePort();
  const lines = [
    "[databases]",
    `* = host=127.0.0.1 port=${postgres.port} user=postgres`,
    "[pgbouncer]",
    "listen_addr = 127.0.0.1",
    `listen_port = ${port}`,
    "unix_socket_dir =",
    "auth_type = any",
    "pool_mode = transaction",
    "default_pool_size = 3",
    "server_round_robin = 1",
    "server_login_retry = 1",
  ];
  const folder = ownedFolder((folder) =>
    writeFileSync(join(folder, "pgbouncer.ini"), `${lines.join("\n")}\n`),
  );
  return startServer({
    program: findPgBouncer(),
    args: ["pgbouncer.ini"],
    folder,
    port,
    stopSignal: "SIGKILL",
  });
}
