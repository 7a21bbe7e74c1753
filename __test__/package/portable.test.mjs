// What depends on the operating system: sockets, threads, timers, TLS, files and child processes.
// Windows has no Redis to start, so TEST_REDIS_URL may name one. Each test has a key prefix of its own.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer, get } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { after, test } from "node:test";
import { createServer as createTlsServer } from "node:tls";
import { certificates } from "../support/certificates.mjs";
import {
  ALGORITHMS,
  admitted,
  capOn,
  gate,
  joined,
  limiterOn,
  sleep,
  sourcesOf,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { cli, exec, root, start, writeFiles } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { CLOSED, memoryFor, PATIENT, watch } from "../support/scenes.mjs";
import { scratchFolder, startRedis, until } from "../support/servers.mjs";

async function findRedis() {
  const url = process.env.TEST_REDIS_URL;
  if (!url) return startRedis();
  const port = /^redis:\/\/127\.0\.0\.1:(\d+)$/.exec(url)?.[1];
  assert(port, "TEST_REDIS_URL must be redis://127.0.0.1:<port>");
  return { url, port: Number(port), stop() {} };
}

const redis = await findRedis();
after(redis.stop);
const pki = certificates();

/** A log has no window's end to cross, and its keys are gone after a minute. */
const FIVE = { window: "1m", max: 5, algorithm: "sliding-log" };
const freshPrefix = () => `test:${randomUUID()}`;
const onRedis = (t, options) => storeFor(t, { url: redis.url, prefix: freshPrefix(), ...options });

async function listening(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => void server.close());
  return server.address().port;
}

/** The URL of a TLS endpoint before Redis, as a hosted service has. */
async function overTls(t, options) {
  const identity = { cert: pki.read("server.crt"), key: pki.read("server.key"), ca: pki.read("ca.crt") };
  const server = createTlsServer({ ...identity, ...options }, (client) => {
    const upstream = connect(redis.port, "127.0.0.1");
    const end = () => client.destroy() && upstream.destroy();
    for (const socket of [client, upstream]) socket.on("error", end).on("close", end);
    client.pipe(upstream).pipe(client);
  });
  return `rediss://127.0.0.1:${await listening(t, server)}`;
}

const sourceOver = async (t, url, tls) =>
  (await limiterOn(onRedis(t, { url, tls }), FIVE).consume("k")).source;

for (const [place, open] of [
  ["in memory", (t) => memoryFor(t)],
  ["on Redis", onRedis],
]) {
  test(`each algorithm admits exactly its limit ${place}`, async (t) => {
    const store = open(t);
    for (const algorithm of ALGORITHMS) {
      const limiter = limiterOn(store, { max: 50, algorithm });
      const decisions = await together(500, () => limiter.consume("k"));
      await limiter.reset("k");
      assert.equal(admitted(decisions), 50, algorithm);
      assert(!sourcesOf(decisions).includes("outage"), algorithm);
    }
  });

  test(`wait resolves when there is room, and no sooner, ${place}`, PATIENT, async (t) => {
    const limiter = limiterOn(open(t), { window: "200ms", max: 1, algorithm: "sliding-log" });
    const began = performance.now();
    assert.equal(admitted(await together(2, () => limiter.wait("k"))), 2);
    // Windows moves its clocks in steps of 16 ms.
    assert(performance.now() - began >= 180);
  });

  test(`run fills a cap and never passes it ${place}`, PATIENT, async (t) => {
    const [limiter, full] = [capOn(open(t), { concurrent: 3 }), gate()];
    let [running, most] = [0, 0];
    async function job(n) {
      most = Math.max(most, ++running);
      if (running === 3) full.open();
      await full.wait().then(() => sleep(5));
      running--;
      return n;
    }
    const results = await together(12, (n) => limiter.run("k", () => job(n)));
    assert.deepEqual([results, most], [[...Array(12).keys()], 3]);
  });

  test(`a close with drain turns waiters away and waits for the holder ${place}`, PATIENT, async (t) => {
    const store = open(t);
    const limiter = capOn(store);
    const held = await limiter.consume("k");
    const turnedAway = assert.rejects(limiter.wait("k"), CLOSED);
    const closing = store.close({ drain: "1m" });
    const closed = watch(closing);
    await turnedAway;
    await sleep(30);
    assert.deepEqual([closed.done, await limiter.release(held)], [false, true]);
    await closing;
  });
}

test("a dropped connection is replaced, and the count goes on", PATIENT, async (t) => {
  stderrOf(t);
  const proxy = await startProxy(redis.port);
  const limiter = limiterOn(onRedis(t, { url: proxy.url.replace("127.0.0.1", "localhost") }), FIVE);
  t.after(proxy.stop);
  await limiter.consume("k", { cost: 3 });
  proxy.drop();
  await joined(limiter);
  assert.deepEqual([(await limiter.consume("k")).remaining, proxy.connections], [1, 2]);
});

test("a process and its worker thread share a budget, and end by themselves", PATIENT, async () => {
  const count = `(async ({ createLimiter, redisStore }) => {
    const store = redisStore({ url: "${redis.url}", prefix: "${freshPrefix()}", timeout: "10s" });
    console.log(String((await createLimiter({ name: "n", store, ...${JSON.stringify(FIVE)} }).consume("k")).remaining));
  })(require("cooper-rate-limit"))`;
  // Only the worker has loaded the addon when it ends, so the system is free to unload it.
  const main = `const { Worker } = require("node:worker_threads");
    new Worker(${JSON.stringify(count)}, { eval: true }).on("exit", () => ${count});`;
  const { code, stdout, stderr } = await exec([process.execPath, "-e", main]);
  assert.deepEqual([code, stdout], [0, "4\n3\n"], stderr);
});

test("TLS trusts the given CA, shows a client certificate, and refuses an unknown CA", async (t) => {
  const stderr = stderrOf(t);
  const [open, mutual] = [await overTls(t), await overTls(t, { requestCert: true })];
  const [ca, cert, key] = ["ca.crt", "client.crt", "client.key"].map(pki.read);
  assert.equal(await sourceOver(t, open, { ca }), "store");
  assert.equal(await sourceOver(t, mutual, { ca, cert, key }), "store");
  // With no `ca`, it reads the system's roots.
  assert.equal(await sourceOver(t, open), "outage");
  await until(() => /failed the TLS certificate check/.test(stderr.join()));
});

test("PEM text is read as Windows tools write it", async (t) => {
  const url = await overTls(t, { requestCert: true });
  for (const [form, written] of [
    ["CRLF", (pem) => pem.replace(/\r?\n/g, "\r\n")],
    ["a byte order mark", (pem) => Buffer.from(`\ufeff${pem}`)],
    ["UTF-16, as from > in PowerShell", (pem) => Buffer.from(`\ufeff${pem}`, "utf16le")],
    ["CRLF spelled out", (pem) => pem.replace(/\r?\n/g, "\\r\\n")],
  ]) {
    const [ca, cert, key] = ["ca.crt", "client.crt", "client.key"].map((name) =>
      written(`${pki.read(name)}`),
    );
    assert.equal(await sourceOver(t, url, { ca, cert, key }), "store", form);
  }
});

test("a file in NODE_EXTRA_CA_CERTS may start with a byte order mark", async (t) => {
  const flags = ["top", "--url", await overTls(t), "--prefix", freshPrefix()];
  const cwd = writeFiles(scratchFolder(), { "ca.pem": `\ufeff${pki.read("ca.crt")}` });
  const { code, stderr } = await cli(flags, { env: { NODE_EXTRA_CA_CERTS: join(cwd, "ca.pem") } });
  assert.equal(code, 0, stderr);
});

test("a Unix socket's path is an address, except on Windows, where the error says so", (t) => {
  stderrOf(t);
  const open = () => storeFor(t, `/${randomUUID()}/redis.sock`);
  if (process.platform === "win32") assert.throws(open, /Unix socket cannot be used on Windows/);
  else assert.doesNotThrow(open);
});

test("the command line shows and resets a client, over TLS", async (t) => {
  const prefix = freshPrefix();
  const limiter = limiterOn(onRedis(t, { prefix }), FIVE);
  await limiter.consume("zoë 東京", { cost: 4 });
  const flags = ["--json", "--prefix", prefix, "--url", await overTls(t), "--ca", pki.path("ca.crt")];
  for (const command of [["top"], ["reset", "zoë 東京"]]) {
    const { code, stdout, stderr } = await cli([...command, ...flags]);
    assert.deepEqual([code, JSON.parse(stdout).counters?.[0].tiers[0].used], [0, 4], stderr);
  }
  assert.equal((await cli(["show", "zoë 東京", ...flags])).code, 1);
});

test("doctor names files with forward slashes, and its fix works", async () => {
  const app = writeFiles(join(scratchFolder(), "my app"), {
    "lib/deep/limits.ts": "\ufeff// Limits\r\ncooper.use(limiter);\r\n",
    "services/route.ts": "",
    "node_modules/cooper/dist/bridge.js": "",
  });
  async function doctor(...flags) {
    const { stdout } = await cli(["doctor", app, "--json", "--url", redis.url, "--timeout", "20s", ...flags]);
    return JSON.parse(stdout).findings.map(({ problem }) => problem.split(" ")[0]);
  }
  const bridge = "node_modules/cooper/dist/bridge.js";
  assert.deepEqual(await doctor(), ["lib/deep/limits.ts:2", bridge]);
  assert.deepEqual(await doctor("--fix"), [bridge]);
  assert.match(
    readFileSync(join(app, "services/preload.ts"), "utf8"),
    /import "\.\.\/lib\/deep\/limits\.ts";/,
  );
});

test("the front lets a request finish after Ctrl+Break", PATIENT, async (t) => {
  const held = gate();
  const cooper = createServer((req, res) => held.wait().then(() => res.end(req.headers["x-forwarded-for"])));
  const flags = ["--to", `${await listening(t, cooper)}`, "--port", "0", "--host", "127.0.0.1"];
  // Node cannot send this signal, so the front's own process raises it.
  const raise = 'process.stdin.on("end", () => process.emit("SIGBREAK")).resume();';
  const preload = join(writeFiles(scratchFolder(), { "raise.cjs": raise }), "raise.cjs");
  const front = start([process.execPath, "-r", preload, join(root, "dist/cli/main.js"), "front", ...flags]);
  t.after(() => front.child.kill("SIGKILL"));
  const url = await until(() => /Listening on (\S+),/.exec(front.stderr)?.[1]);
  const answer = once(get(url, { agent: false }), "response").then(([response]) => text(response));
  await held.reached;
  front.child.stdin.end();
  await until(() => front.stderr.includes("Draining"));
  held.open();
  assert.deepEqual([await answer, (await front.ended).code], ["127.0.0.1", 0]);
});
