// A plain URL may be a proxy that routes by key. The store counts as if it were, until a probe shows a single server.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  ALGORITHMS,
  admitted,
  inTurn,
  LONG,
  limiterOn,
  sourcesOf,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { startProxy } from "../support/proxy.mjs";
import { restrict, startRedis, startTwemproxy, until } from "../support/servers.mjs";

/** Checks 40 new clients at once, which is enough to start a probe. True if any call so far has had several clients. */
async function sharesCalls(store) {
  const limiter = limiterOn(store);
  assert.deepEqual(sourcesOf(await together(40, (n) => limiter.consume(n))), ["store"]);
  return store.stats().batchSize.max > 1;
}

/** A TCP proxy that counts the probes that have ended. A probe's connection starts with a script that has no key. */
async function watchProbes(t, port, onFirstCommand = () => {}) {
  const watched = { ended: 0 };
  function request(chunk, link) {
    if (!chunk.includes("$8\r\nreturn 1\r\n")) return;
    link.client.on("close", () => watched.ended++);
    return onFirstCommand(link);
  }
  return Object.assign(watched, await started(t, startProxy(port, { request })));
}

const portOf = (url) => Number(url.split(":").at(-1));

test("twemproxy admits exactly max with no option, from the first check, where sharded: true counts", async (t) => {
  const [stderr, { url, backends }] = [stderrOf(t), await started(t, startTwemproxy())];
  await Promise.all(backends.map(restrict));
  const rate = { window: LONG, max: 10 };
  const policies = [
    ...ALGORITHMS.map((algorithm) => ({
      ...rate,
      algorithm,
    })),
    { ...rate, lockout: "1h" },
    { limits: [{ window: "200d", max: 99 }, rate] },
    { limits: [{ ...rate, name: "named" }] },
    { limits: [{ period: "month", max: 10 }] },
    { limits: [{ concurrent: 10 }] },
  ];
  const [plain, sharded] = [storeFor(t, url), storeFor(t, { url, sharded: true })];
  for (const [n, policy] of policies.entries()) {
    const options = { name: `policy${n}`, ...policy };
    // Each round starts with another client, whose shard would get a call that they all shared.
    const round = (limiter, first) => together(60, (k) => limiter.consume((first + k) % 20));
    const [here, there] = [limiterOn(plain, options), limiterOn(sharded, options)];
    const decisions = (await inTurn(6, (first) => round(first % 3 === 2 ? there : here, first))).flat();
    assert.deepEqual([policy, admitted(decisions)], [policy, 200]);
  }
  for (const backend of backends) assert.deepEqual(await backend.admin.acl("LOG"), []);
  assert.deepEqual(stderr, []);
  await assert.rejects(plain.clear(), /sharding proxy, it has no SCAN/);
});

test("a single server is probed once, only after traffic, and then gets calls that clients share", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis())];
  await restrict(redis);
  const proxy = await started(t, startProxy(redis.port));
  const store = storeFor(t, proxy.url);
  const limiter = limiterOn(store);
  await inTurn(31, (n) => limiter.consume(n));
  assert.equal(proxy.connections, 1);
  await until(() => sharesCalls(store));
  await sharesCalls(store);
  assert.deepEqual(
    [proxy.connections, await redis.calls("set"), await redis.admin.keys("*probe*"), stderr],
    [2, 32, [], []],
  );
});

test("a proxy that runs a script with no key is found out by where keys go, and keeps none of them", async (t) => {
  const { url, backends } = await started(t, startTwemproxy());
  const probes = await watchProbes(t, portOf(url), (link) => !link.client.write(":1\r\n"));
  const store = storeFor(t, probes.url);
  await sharesCalls(store);
  await until(() => probes.ended);
  const left = await Promise.all(backends.map((backend) => backend.admin.keys("*probe*")));
  const written = await Promise.all(backends.map((backend) => backend.calls("set")));
  assert.deepEqual([await sharesCalls(store), left.flat(), written.sort()], [false, [], [0, 32]]);
});

test("twemproxy is no single server even while one shard has every key", async (t) => {
  const [stderr, { url }] = [stderrOf(t), await started(t, startTwemproxy({ shards: 1 }))];
  const probes = await watchProbes(t, portOf(url));
  const store = storeFor(t, probes.url);
  await sharesCalls(store);
  await until(() => probes.ended);
  assert.deepEqual([await sharesCalls(store), stderr], [false, []]);
});

test("a probe that finds Redis full is silent, and is made again", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis())];
  let fills = 1;
  const probes = await watchProbes(t, redis.port, () => redis.admin.config("SET", "maxmemory", fills));
  const store = storeFor(t, probes.url);
  const limiter = limiterOn(store);
  await inTurn(32, (n) => limiter.consume(n));
  await until(() => probes.ended);
  fills = 0;
  await redis.admin.config("SET", "maxmemory", 0);
  assert.equal(await sharesCalls(store), false);
  await until(() => sharesCalls(store));
  assert.deepEqual([probes.ended, stderr], [2, []]);
});

test("what a probe has shown ends with the connection, since the address may pass to a proxy", async (t) => {
  const [redis, twemproxy] = await Promise.all([started(t, startRedis()), started(t, startTwemproxy())]);
  const proxy = await started(t, startProxy(redis.port));
  const store = storeFor(t, proxy.url);
  await until(() => sharesCalls(store));
  proxy.port = portOf(twemproxy.url);
  proxy.drop();
  await until(() => store.stats().connection === "idle");
  const limiter = limiterOn(store, { max: 2 });
  const rounds = await inTurn(12, (first) => together(20, (n) => limiter.consume((first + n) % 20)));
  assert.deepEqual([admitted(rounds.flat()), store.stats().outageDecisions], [40, 0]);
});
