// Several processes bill one quota while Redis fails. The simulator checks the same books under random faults.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { CUSTOMERS, startBilling, sum } from "../support/billing.mjs";
import { started } from "../support/kit.mjs";
import { LANES, MOST_COST, PROCESSES } from "../support/plan.mjs";
import { dropLink, startProxy } from "../support/proxy.mjs";
import {
  restrict,
  startCluster,
  startRedis,
  startSentinel,
  startTwemproxy,
  until,
} from "../support/servers.mjs";

/** For a fault that only a timeout reveals. Checks that miss it on a slow machine must be billed rightly too. */
const SHORT = "500ms";
/** What can be in flight when Redis loses an account: one call in each lane. */
const IN_FLIGHT = PROCESSES * LANES * MOST_COST;

// Each gives the options of a store, and the server that is to fail.

async function single(t, config) {
  const redis = await started(t, startRedis({ config }));
  return { redis, store: { url: redis.url } };
}

async function distant(t) {
  const { redis, store: reader } = await single(t);
  const proxy = await started(t, startProxy(redis.port, { reply: () => 5 }));
  return { redis, proxy, reader, store: { url: proxy.url } };
}

async function withReleasedAcl(t) {
  const servers = await single(t);
  await restrict(servers.redis);
  return servers;
}

async function cluster(t) {
  // A node that is slow or stalled must not take the whole cluster down.
  const { primaries, urls } = await started(t, startCluster({ config: ["cluster-node-timeout 60000"] }));
  const busiest = async () => {
    const sizes = await Promise.all(primaries.map(({ admin }) => admin.dbsize()));
    return primaries[sizes.indexOf(Math.max(...sizes))];
  };
  return { busiest, store: { cluster: urls } };
}

async function twemproxy(t) {
  const { url, backends } = await started(t, startTwemproxy());
  return { backends, store: { url } };
}

async function sentinel(t) {
  const servers = await started(t, startSentinel());
  return { ...servers, store: { sentinel: { name: "main", nodes: [servers.sentinel.url] } } };
}

// Each fault begins and ends while the load runs.

async function stall({ redis }, billing) {
  redis.freeze();
  await billing.outage().finally(redis.thaw);
}

const refuseWrites =
  (setting) =>
  async ({ redis }, billing) => {
    await redis.admin.config("SET", setting, 1);
    await billing.outage();
    await redis.admin.config("SET", setting, 0);
  };

async function loseReplies({ proxy }, billing) {
  let replies = 0;
  proxy.hooks.reply = (chunk, link) => (++replies % 5 ? 5 : dropLink(chunk, link));
  await billing.outage();
  delete proxy.hooks.reply;
}

async function overload({ redis }, billing) {
  redis.freeze();
  await billing.flood().finally(redis.thaw);
  assert(sum(await billing.counts("overload")) > 0);
}

async function failedOver({ sentinel, replica }, billing) {
  const address = () => sentinel.admin.call("SENTINEL", "get-master-addr-by-name", "main");
  await until(async () => (await address())[1] === `${replica.port}`, "the failover");
  const isUsedByAll = async () =>
    (await replica.admin.client("LIST")).match(/cmd=eval/g)?.length >= PROCESSES;
  await until(isUsedByAll, "every process to follow it");
  await billing.decidedBy("store");
}

async function failOverByCommand(servers, billing) {
  await servers.sentinel.admin.call("SENTINEL", "FAILOVER", "main");
  await failedOver(servers, billing);
}

async function crashAheadOfReplica(servers, billing) {
  // The replica cannot log in again, so it misses the writes from here on.
  await servers.replica.admin.config("SET", "masterauth", "wrong");
  await servers.primary.admin.client("KILL", "TYPE", "replica");
  await billing.decidedBy("store");
  await servers.primary.stop();
  await failedOver(servers, billing);
}

async function restartEmpty({ redis }, billing) {
  await redis.stop();
  await billing.outage();
  await redis.start();
}

/** With a policy of eviction, a Redis that has no room at all drops every key at once. */
async function evictAll({ redis }) {
  const limit = (bytes) => ["config", "SET", "maxmemory", bytes];
  const [, [, keysLeft]] = await redis.admin.pipeline([limit(1), ["dbsize"], limit(0)]).exec();
  assert.equal(keysLeft, 0);
}

/** Repairs are refused meanwhile, and none of them may be taken for one that could have run. */
async function evictAndStayFull(servers, billing) {
  await servers.redis.admin.config("SET", "maxmemory-policy", "volatile-lru");
  await servers.redis.admin.config("SET", "maxmemory-eviction-tenacity", 100);
  await refuseWrites("maxmemory")(servers, billing);
}

const EXACT = [
  ...["local", "allow", "deny"].map((onStoreError) => [
    `a stall under "${onStoreError}"`,
    single,
    stall,
    { onStoreError, timeout: SHORT },
  ]),
  ["lost replies", distant, loseReplies],
  ["overload", single, overload, { timeout: "25s" }],
  ["a full Redis", distant, refuseWrites("maxmemory")],
  ["too few replicas", distant, refuseWrites("min-replicas-to-write")],
  ["a sentinel's failover by command", sentinel, failOverByCommand],
  ["a sentinel's failover to a replica that is behind", sentinel, crashAheadOfReplica],
  ["a stall under the released ACL", withReleasedAcl, stall, { timeout: SHORT }],
  [
    "a stall of a cluster's node",
    cluster,
    async ({ busiest }, billing) => stall({ redis: await busiest() }, billing),
    { timeout: SHORT },
  ],
  [
    "a stall behind twemproxy",
    twemproxy,
    ({ backends }, billing) => stall({ redis: backends[0] }, billing),
    { timeout: SHORT },
  ],
];

/** At full tenacity Redis evicts all that it must before it runs the next command. */
const evicting = (policy) => (t) =>
  single(t, [`maxmemory-policy ${policy}`, "maxmemory-eviction-tenacity 100"]);
const LOSSES = [
  ["an empty restart", single, restartEmpty],
  ["volatile-lru", evicting("volatile-lru"), evictAll],
  ["allkeys-lru", evicting("allkeys-lru"), evictAll],
  ["an eviction that leaves Redis full", distant, evictAndStayFull],
  ["a flush under the released ACL", withReleasedAcl, ({ redis }) => redis.admin.flushall()],
  ["a flush of a cluster's node", cluster, async ({ busiest }) => (await busiest()).admin.flushall()],
  ["a flush behind twemproxy", twemproxy, ({ backends }) => backends[0].admin.flushall()],
];

async function runThrough(t, setUp, fault, { timeout = "10s", ...options } = {}) {
  const servers = await setUp(t);
  const billing = startBilling(t, { ...servers, store: { ...servers.store, timeout }, ...options });
  await billing.start();
  await fault(servers, billing);
  await billing.decidedBy("store");
  return billing;
}

// These wait for timeouts and elections, so a few run side by side.
describe("usage equals what callers were answered", { concurrency: 3 }, () => {
  for (const [name, ...scene] of EXACT)
    test(`after ${name}`, async (t) => (await runThrough(t, ...scene)).assertExact());

  test("after SIGTERM in an outage, if Redis is back while close() drains", async (t) => {
    const { redis, store } = await single(t);
    const billing = startBilling(t, { store });
    await billing.start();
    await redis.admin.config("SET", "maxmemory", 1);
    await billing.outage();
    const answered = await billing.stop();
    await billing.terminate();
    await redis.admin.config("SET", "maxmemory", 0);
    await billing.assertBilled(answered);
  });

  test("after other data has evicted the accounts of quiet customers, with a warning", async (t) => {
    const { redis, store } = await evicting("allkeys-lru")(t);
    const billing = startBilling(t, { store, jobs: "own" });
    await billing.start();
    await billing.burst(CUSTOMERS);
    await billing.stop();
    await redis.admin.config("SET", "maxmemory", "4mb");
    let filled = 0;
    await until(async () => {
      await redis.admin
        .pipeline(Array.from({ length: 500 }, () => ["set", filled++, Buffer.alloc(4000)]))
        .exec();
      return (await redis.admin.keys("*:account:*")).length === 0;
    }, "the eviction");
    await redis.admin.config("SET", "maxmemory", 0);
    // One customer's check finds the loss, and the others' accounts are then read too.
    await billing.burst(1);
    await billing.assertExact();
    assert(billing.warnings().includes("DATA_LOST"));
  });
});

// A job that is repeated after Redis has lost its key counts again, so here each job is charged once.
describe("usage lacks only what was in flight, is never over, and a warning is given", {
  concurrency: 3,
}, () => {
  for (const [name, setUp, fault] of LOSSES) {
    test(`after ${name}`, async (t) => {
      const billing = await runThrough(
        t,
        setUp,
        async (servers, billing) => {
          // Enough that a count which does not come back is missed.
          await billing.burst(CUSTOMERS * 10);
          await fault(servers, billing);
        },
        { jobs: "own" },
      );
      await billing.assertWithin(IN_FLIGHT);
      assert(billing.warnings().includes("DATA_LOST"));
    });
  }
});
