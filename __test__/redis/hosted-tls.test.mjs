// Real TLS servers that are set up by the rules of hosted services.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { redisStore } from "cooper-rate-limit";
import { certificates } from "../support/certificates.mjs";
import { gate, inTurn, limiterOn, sourceWith, stderrOf, storeFor, together } from "../support/kit.mjs";
import { cli, runtimes, script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startCluster, startRedis, until } from "../support/servers.mjs";

const { path, only, read } = certificates();
const ca = read("ca.crt");

async function serving(name, options) {
  const redis = await startRedis({ config: only(name), ...options });
  after(redis.stop);
  return Object.assign(redis, { url: `rediss://localhost:${redis.port}`, host: `127.0.0.1:${redis.port}` });
}
const [selfSigned, signed, old] = await Promise.all(
  ["localhost", "server", "old"].map((name) => serving(name)),
);

test("a certificate from openssl req -x509 connects as its own ca, and no other does", async (t) => {
  const stderr = stderrOf(t);
  assert.equal(await sourceWith(t, { url: selfSigned.url, tls: { ca: read("localhost.crt") } }), "store");
  for (const [url, tls, remedy] of [
    [selfSigned.url, { ca: read("twin.crt") }, /tls\.ca.*tls\.rejectUnauthorized: false/],
    [selfSigned.url, true, /tls\.ca/],
    [selfSigned.host, { ca: read("localhost.crt") }, /tls\.servername/],
    [signed.url, { ca }, /tls\.servername/],
  ]) {
    assert.equal(await sourceWith(t, { url, tls }), "outage");
    assert.match(stderr.pop(), remedy);
  }
});

test("rejectUnauthorized: false takes any certificate, as Heroku needs", async (t) => {
  for (const { url } of [selfSigned, old])
    assert.equal(await sourceWith(t, { url, tls: { rejectUnauthorized: "false" } }), "store");
});

test("with no system roots, what the runtime trusts is trusted", async () => {
  const source = `const store = redisStore({ url: "rediss://${signed.host}", timeout: "9s" });
    console.log(JSON.stringify((await createLimiter({ name: "a", window: "1m", max: 9, store }).consume("a")).source));`;
  const bare = { SSL_CERT_FILE: path("none"), SSL_CERT_DIR: path("none") };
  const extra = Object.keys(runtimes).map((runtime) =>
    script(source, { runtime, env: { ...bare, NODE_EXTRA_CA_CERTS: path("ca.crt") } }),
  );
  const builtIn = `import tls from "node:tls"; tls.getCACertificates = () => [${JSON.stringify(String(ca))}]; ${source}`;
  const runs = await Promise.all([...extra, script(builtIn, { env: bare }), script(source, { env: bare })]);
  assert.deepEqual(
    runs.map((run) => run.result),
    ["store", "store", "store", "store", "outage"],
  );
});

test("a cluster that announces addresses counts on every node with tls.servername, from the command line too", async (t) => {
  const cluster = await startCluster({ config: [...only("named"), "tls-cluster yes"] });
  t.after(cluster.stop);
  const limiter = limiterOn(storeFor(t, { url: cluster.urls[0], tls: { ca, servername: "cache.example" } }));
  await together(60, (n) => limiter.consume(n));
  assert.equal(await cluster.total(), 60);
  const flags = [
    ["--ca", path("ca.crt"), "--servername", "cache.example"],
    ["--insecure"],
    ["--ca", path("ca.crt")],
    ["--tls"],
  ];
  const runs = await together(4, (n) => cli(["show", "7", "--url", cluster.urls[0], ...flags[n]]));
  assert.deepEqual(
    runs.map((run) => run.code),
    [0, 0, 3, 3],
  );
  assert.match(
    runs[2].stderr + runs[3].stderr,
    /Set --servername.*--ca, or turn the check off with --insecure/s,
  );
});

test("the command line goes through a sentinel with TLS and a password of its own", async (t) => {
  const primary = await serving("server", { password: "main-secret" });
  const watch = ["tls-replication yes", `sentinel monitor main 127.0.0.1 ${primary.port} 1`];
  const sentinel = await startRedis({
    sentinel: true,
    password: "own",
    config: [...only("server"), ...watch],
  });
  t.after(sentinel.stop);
  const url = `rediss://:own@127.0.0.1:${sentinel.port}`;
  assert.equal(
    await sourceWith(t, {
      sentinel: { name: "main", nodes: [url] },
      password: () => "main-secret",
      tls: { ca },
    }),
    "store",
  );
  const flags = ["--sentinel", "main", "--url", url, "--ca", path("ca.crt")];
  for (const command of [
    ["show", "a"],
    ["doctor", "--timeout", "9s"],
  ])
    assert.equal((await cli([...command, ...flags], { env: { REDISCLI_AUTH: "main-secret" } })).code, 0);
});

test("nothing that asks for TLS is sent in plain text", async (t) => {
  stderrOf(t);
  const firstBytes = [];
  const request = (chunk, link) => void firstBytes.push(chunk[0]) ?? (link.drop() && false);
  const proxy = await startProxy(signed.port, { request });
  t.after(proxy.stop);
  const cluster = [proxy.url, proxy.url.replace("redis:", "rediss:")];
  for (const options of [
    `${proxy.url}?tls=true`,
    `${proxy.url}/?ssl=1`,
    { url: `${proxy.url}?tls`, tls: false },
    { cluster },
  ])
    assert.equal(await sourceWith(t, options), "outage");
  const HANDSHAKE = 22;
  assert.deepEqual([firstBytes.length >= 4, [...new Set(firstBytes)]], [true, [HANDSHAKE]]);
  assert.throws(() => redisStore({ url: signed.socket, tls: true }), /a Unix socket has no TLS/);
});

test("after TLS's one round trip a check is counted with no more, on a first connection and after an idle one", async (t) => {
  const redis = await serving("server", { password: "secret" });
  let counted;
  // Only the handshake's answer passes until Redis has counted.
  const proxy = await startProxy(redis.port, {
    request: (_, link) => {
      link.requests = (link.requests ?? 0) + 1;
    },
    reply: (_, link) => (link.requests > 1 ? counted.wait() : undefined),
  });
  t.after(proxy.stop);
  counted = gate();
  // With rules, a first check would wait for their version.
  const store = storeFor(t, { url: `${proxy.url}/2`, password: "secret", tls: { ca }, rules: false });
  const limiter = limiterOn(store, { onStoreError: "deny" });
  await redis.admin.select(2);
  const sources = await inTurn(3, async (n) => {
    const decision = limiter.consume("a");
    await until(async () => (await redis.total()) === n + 1);
    counted.open();
    const { source } = await decision;
    counted = gate();
    proxy.drop();
    await until(() => store.stats().connection === "idle");
    return source;
  });
  assert.deepEqual(sources, ["store", "store", "store"]);
});
