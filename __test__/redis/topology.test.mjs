// Clusters and sentinels, while they change under load.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  admitted,
  codesIn,
  joined,
  LONG,
  limiterOn,
  load,
  sleep,
  sourcesOf,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { freePort, startCluster, startRedis, startSentinel, until } from "../support/servers.mjs";

const HUGE = { max: 1e9 };
const sweep = async (limiter) => sourcesOf(await together(60, (n) => limiter.consume(`k${n}`)));
/** One check too many for each of 100 keys. A second one might be answered by the refusal cache. */
const overspend = (limiter) => together(600, (n) => limiter.consume(`k${n % 100}`));

/** Moves a slot key by key, with pauses in which clients meet ASK and TRYAGAIN. */
async function migrate(slot, from, to, all) {
  await to.admin.cluster("SETSLOT", slot, "IMPORTING", from.id);
  await from.admin.cluster("SETSLOT", slot, "MIGRATING", to.id);
  for (; await from.admin.cluster("COUNTKEYSINSLOT", slot); await sleep(25)) {
    const [key] = await from.admin.cluster("GETKEYSINSLOT", slot, 1);
    await from.admin.call("MIGRATE", "127.0.0.1", to.port, key, 0, 5000);
  }
  for (const node of new Set([to, from, ...all])) await node.admin.cluster("SETSLOT", slot, "NODE", to.id);
}

test("a plain URL that is a cluster node works, and so does a list with a dead seed and a password", async (t) => {
  const cluster = await started(t, startCluster({ password: "secret" }));
  const dead = `127.0.0.1:${await freePort()}`;
  for (const where of [{ url: cluster.urls[1] }, { cluster: `${dead}, ${cluster.urls[0]}` }]) {
    const limiter = limiterOn(storeFor(t, { ...where, password: "secret" }));
    const decisions = await overspend(limiter);
    assert.deepEqual([admitted(decisions), sourcesOf(decisions)], [500, ["store"]]);
  }
  assert.equal(await cluster.total(), 1000);
  for (const node of cluster.primaries) assert((await node.admin.dbsize()) > 0);
});

test("an endpoint that looks like one server but answers CROSSSLOT works", async (t) => {
  const redis = await started(t, startRedis({ config: ["cluster-enabled yes"] }));
  await redis.admin.cluster("ADDSLOTS", [...Array(16384).keys()]);
  await until(async () => (await redis.admin.cluster("INFO")).includes("cluster_state:ok"));
  await redis.admin.acl("SETUSER", "proxy", "on", ">p", "~*", "+@all", "-cluster");
  const limiter = limiterOn(storeFor(t, { url: redis.url, username: "proxy", password: "p" }), {
    lockout: "1m",
  });
  const decisions = await overspend(limiter);
  assert.deepEqual([admitted(decisions), sourcesOf(decisions)], [500, ["store"]]);
  // Only the probe for shards gets that answer, and it may come after the checks.
  await until(async () => /CROSSSLOT/.test(await redis.admin.info("errorstats")), "the probe for shards");
  assert.deepEqual(sourcesOf(await together(60, (n) => limiter.consume(`later${n}`))), ["store"]);
});

test("slots migrate under load, and every check is counted once", async (t) => {
  const cluster = await started(t, startCluster());
  const store = storeFor(t, { cluster: cluster.urls });
  const tiers = {
    name: "tiers",
    limits: [
      { window: LONG, ...HUGE },
      { window: "200d", ...HUGE },
    ],
  };
  const loads = [{ name: "single", ...HUGE }, tiers].map((options) => load(limiterOn(store, options), 12));
  const ofAll = (ask) => Promise.all(cluster.primaries.map(({ admin }) => ask(admin)));
  await until(async () => (await ofAll((admin) => admin.keys("*"))).flat().length === 36, "every key");
  async function migrateAll() {
    for (const [place, from] of cluster.primaries.entries()) {
      const slots = await Promise.all(
        (await from.admin.keys("*")).map((key) => from.admin.cluster("KEYSLOT", key)),
      );
      for (const slot of new Set(slots))
        await migrate(slot, from, cluster.primaries[(place + 1) % 3], cluster.primaries);
    }
    const errors = String(await ofAll((admin) => admin.info("errorstats")));
    return ["MOVED", "ASK", "TRYAGAIN"].every((code) => errors.includes(`errorstat_${code}:`));
  }
  await until(migrateAll, "the load to meet MOVED, ASK and TRYAGAIN");
  const [single, tiered] = await Promise.all(loads.map((each) => each.stop()));
  assert.deepEqual(
    [single, tiered],
    [{ store: await cluster.total("*single*") }, { store: (await cluster.total("*tiers*")) / 2 }],
  );
});

test("a slot that is stuck half-migrated fails its own checks in time, and no others", async (t) => {
  const [stderr, cluster] = [stderrOf(t), await started(t, startCluster())];
  const limiter = limiterOn(storeFor(t, { cluster: cluster.urls, timeout: "2s" }), {
    lockout: "1m",
    ...HUGE,
  });
  await limiter.consume({ ip: "1.2.3.4" });
  const slot = await cluster.nodes[0].admin.cluster("KEYSLOT", "1.2.3.4");
  const [from, to] = [0, 1].map((next) => cluster.primaries[(Math.floor(slot / 5461) + next) % 3]);
  await to.admin.cluster("SETSLOT", slot, "IMPORTING", from.id);
  await from.admin.cluster("SETSLOT", slot, "MIGRATING", to.id);
  assert.deepEqual(
    [(await limiter.consume({ ip: "1.2.3.4" })).source, await sweep(limiter), codesIn(stderr)],
    ["outage", ["store"], ["STORE_LATE"]],
  );
});

for (const fail of ["stop", "freeze"]) {
  test(`a cluster's primary fails over under load (${fail}), and the other nodes go on counting`, async (t) => {
    const stderr = stderrOf(t);
    const cluster = await started(
      t,
      startCluster({ replica: true, config: ["cluster-require-full-coverage no"] }),
    );
    const store = storeFor(t, { cluster: [cluster.urls[0]], timeout: "1s" });
    const limiter = limiterOn(store, HUGE);
    await joined(limiter);
    const running = load(limiterOn(store, { name: "load", ...HUGE }), 60);
    await until(
      async () => (await cluster.nodes[3].admin.keys("*:load~*")).length,
      "the load to reach the replica",
    );
    // The replica waits until the outage has been seen.
    const holdBack = (answer) => cluster.nodes[3].admin.config("SET", "cluster-replica-no-failover", answer);
    await holdBack("yes");
    await cluster.nodes[0][fail]();
    assert.deepEqual([await sweep(limiter), store.stats().connection], [["outage", "store"], "degraded"]);
    await holdBack("no");
    await until(async () => (await cluster.nodes[3].admin.role())[0] === "master");
    await until(async () => String(await sweep(limiter)) === "store", "the new primary", 3000);
    const { store: decided, outage } = await running.stop();
    const counts = await Promise.all(cluster.nodes.slice(1).map((node) => node.total("*:load~*")));
    assert(counts[2] > 0 && counts[0] + counts[1] + counts[2] <= decided + outage);
    assert.deepEqual([codesIn(stderr), store.stats().connection], [["STORE_DOWN", "STORE_UP"], "connected"]);
  });
}

test("a planned cluster failover loses no check", async (t) => {
  const cluster = await started(t, startCluster({ replica: true }));
  const running = load(limiterOn(storeFor(t, { cluster: cluster.urls }), HUGE), 60);
  await until(() => cluster.nodes[3].admin.dbsize(), "the load to reach the replica");
  await cluster.nodes[3].admin.cluster("FAILOVER");
  await until(async () => (await cluster.nodes[3].admin.role())[0] === "master");
  await until(() => cluster.nodes[3].calls("eval", "evalsha"), "the load to reach the new primary");
  const sources = await running.stop();
  const counts = await Promise.all(cluster.nodes.slice(1).map((node) => node.total()));
  assert.deepEqual(sources, { store: counts[0] + counts[1] + counts[2] });
});

for (const how of ["a crash", "a command"]) {
  test(`a sentinel's failover after ${how} is followed without a restart`, async (t) => {
    stderrOf(t);
    const { primary, replica, sentinel } = await started(t, startSentinel({ password: "secret" }));
    const nodes = [`127.0.0.1:${await freePort()}`, sentinel.url];
    const store = storeFor(t, { sentinel: { name: "main", nodes }, password: "secret", timeout: "500ms" });
    const limiter = limiterOn(store);
    await joined(limiter);
    await together(5, () => limiter.consume("spent"));
    await until(async () => (await replica.total()) === 5);
    const running = load(limiterOn(store, HUGE), 10);
    await (how === "a crash" ? primary.stop() : sentinel.admin.call("SENTINEL", "FAILOVER", "main"));
    await until(
      async () =>
        (await sentinel.admin.call("SENTINEL", "get-master-addr-by-name", "main"))[1] === `${replica.port}`,
    );
    const marker = limiterOn(store, { name: "marker", ...HUGE });
    await until(() => marker.consume("a").then(() => replica.total("*marker*")), "the new primary", 3000);
    await running.stop();
    assert.deepEqual(await limiter.consume("spent").then(({ allowed, source }) => [allowed, source]), [
      false,
      "store",
    ]);
  });
}

test("with no sentinel or seed to ask, checks follow onStoreError, and the cause is named", async (t) => {
  const [stderr, { sentinel, primary }] = [stderrOf(t), await started(t, startSentinel())];
  for (const [options, cause] of [
    [{ sentinel: { name: "other", nodes: sentinel.url } }, /knows no primary "other"/],
    [{ cluster: [primary.url] }, /cluster support disabled/],
    [{ cluster: [`127.0.0.1:${await freePort()}`] }, /cannot be reached/],
  ]) {
    assert.deepEqual(await sweep(limiterOn(storeFor(t, options))), ["outage"]);
    assert.match(stderr.pop(), cause);
  }
  sentinel.freeze();
  const limiter = limiterOn(
    storeFor(t, { sentinel: { name: "main", nodes: sentinel.url }, timeout: "300ms" }),
  );
  assert.deepEqual(await sweep(limiter), ["outage"]);
  sentinel.thaw();
  await joined(limiter, 2000);
});

test("a slot that no node serves is reported, and so is its return", async (t) => {
  const config = ["cluster-enabled yes", "cluster-require-full-coverage no"];
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis({ config }))];
  const slots = [...Array(16384).keys()];
  await redis.admin.cluster("ADDSLOTS", slots.slice(0, 8192));
  await until(async () => (await redis.admin.cluster("INFO")).includes("cluster_state:ok"));
  const store = storeFor(t, { cluster: [redis.url] });
  const limiter = limiterOn(store, HUGE);
  assert.deepEqual([await sweep(limiter), store.stats().connection], [["outage", "store"], "degraded"]);
  await redis.admin.cluster("ADDSLOTS", slots.slice(8192));
  await until(async () => String(await sweep(limiter)) === "store");
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "STORE_UP"]);
  assert.match(stderr[0], /no node serves slot \d+/);
});
