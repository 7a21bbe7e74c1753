// The promises of docs/reference/outages.md where they are hardest to keep: at a distance, in an outage, in a failover.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  admitted,
  gate,
  inTurn,
  limiterOn,
  sleep,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startCluster, startRedis, startSentinel, until } from "../support/servers.mjs";

const outcome = ({ allowed, source }) => `${allowed ? "admitted" : "refused"} by ${source}`;
const outcomes = (decisions) => [...new Set(decisions.map(outcome))].sort();

test("checks on a slot that answers TRYAGAIN from 10 ms away are each answered in time", async (t) => {
  stderrOf(t);
  const cluster = await started(t, startCluster());
  const slot = await cluster.nodes[0].admin.cluster("KEYSLOT", "1.2.3.4");
  const [from, to] = [0, 1].map((next) => cluster.primaries[(Math.floor(slot / 5461) + next) % 3]);
  let tryAgains = 0;
  function reply(chunk) {
    if (chunk.includes("TRYAGAIN")) tryAgains++;
    return 10;
  }
  const proxy = await started(t, startProxy(from.port, { reply }));
  const limiter = limiterOn(storeFor(t, { url: proxy.url, timeout: "250ms" }), { lockout: "1m", max: 1e9 });
  const check = () => limiter.consume({ ip: "1.2.3.4" });
  await until(async () => (await check()).source === "store");
  // The counter exists and the lock does not, so Redis takes the client's keys to be half moved.
  await to.admin.cluster("SETSLOT", slot, "IMPORTING", from.id);
  await from.admin.cluster("SETSLOT", slot, "MIGRATING", to.id);
  // One at a time, since other traffic would wake a check that has no timer.
  for (let n = 0; n < 16; n++) {
    const answer = await Promise.race([check(), sleep(3000, { source: "nobody" }, { ref: false })]);
    // Wakes it, so that the store can close.
    if (answer.source === "nobody") check();
    assert.equal(answer.source, "outage");
  }
  assert(tryAgains > 0);
});

test("a check is sent while an earlier call to a distant server is still out", async (t) => {
  const redis = await started(t, startRedis());
  const proxy = await started(t, startProxy(redis.port, { reply: () => 30 }));
  const limiter = limiterOn(storeFor(t, proxy.url), { max: 1e9 });
  await inTurn(10, () => limiter.consume("history"));
  const replies = gate();
  const requests = [];
  proxy.hooks.reply = replies.wait;
  proxy.hooks.request = (chunk) => void requests.push(chunk);
  const first = limiter.consume({ ip: "1.1.1.1" });
  // The first leaves in a promise job, so the second follows it closely, in a batch of its own.
  await null;
  const second = limiter.consume({ ip: "2.2.2.2" });
  await until(() => Buffer.concat(requests).includes("2.2.2.2"), "the second request", 5000).finally(
    replies.open,
  );
  assert.deepEqual(outcomes(await Promise.all([first, second])), ["admitted by store"]);
});

for (const [event, options, disturb, cost = 1] of [
  ["a refund in vain", {}, async (limiter, charge) => assert.equal(await limiter.refund(charge), false)],
  [
    "a failed block that is shorter than the wait",
    { lockout: "100ms" },
    async (limiter) => {
      assert.equal(await limiter.block("a", "200ms"), false);
      await sleep(250);
    },
  ],
  ["a change of cost on a sliding log", { algorithm: "sliding-log" }, () => {}, 2],
]) {
  test(`after Redis dies, a refusal stands through ${event}`, async (t) => {
    stderrOf(t);
    const redis = await started(t, startRedis());
    const limiter = limiterOn(storeFor(t, redis.url), options);
    const decisions = await inTurn(6, () => limiter.consume("a"));
    assert.equal(admitted(decisions), 5);
    await redis.stop();
    await disturb(limiter, decisions[0]);
    assert.deepEqual(outcomes(await inTurn(6, () => limiter.consume("a", { cost }))), ["refused by cache"]);
  });
}

/** Each starts servers whose `primary` can fail over to `replica`. `agreed` says whether all that can answer know. */
const topologies = {
  async sentinel(t) {
    const { primary, replica, sentinel } = await started(t, startSentinel());
    const ask = (command) => sentinel.admin.call("SENTINEL", command, "main");
    return {
      primary,
      replica,
      options: { sentinel: { name: "main", nodes: [sentinel.url] } },
      command: () => ask("FAILOVER"),
      agreed: async () => (await ask("get-master-addr-by-name"))[1] === `${replica.port}`,
    };
  },
  async cluster(t) {
    const { nodes, urls } = await started(t, startCluster({ replica: true }));
    const [primary, replica] = [nodes[0], nodes[3]];
    const knows = async ({ admin }) =>
      (await admin.cluster("SLOTS")).some(([first, , [, port]]) => first === 0 && port === replica.port) &&
      (await admin.cluster("INFO")).includes("cluster_state:ok");
    return {
      primary,
      replica,
      options: { cluster: urls },
      command: () => replica.admin.cluster("FAILOVER"),
      agreed: async () => (await Promise.all(nodes.slice(1).map(knows))).every(Boolean),
    };
  },
};

const failures = {
  "a crash": ({ primary }) => primary.stop(),
  "a freeze": ({ primary }) => primary.freeze(),
  "a command": ({ command }) => command(),
};

async function failOverWhileIdle(t, start, fail) {
  const servers = await start(t);
  const { primary, replica, options, agreed } = servers;
  const limiter = limiterOn(storeFor(t, { ...options, timeout: "5s" }));
  // Enough clients for every node of a cluster. None is refused yet, so none is in the refusal cache.
  const group = async (name, cost) =>
    outcomes(await together(30, (n) => limiter.consume(`${name}${n}`, { cost })));
  assert.deepEqual(await group("spent", 5), ["admitted by store"]);
  const keys = await primary.admin.dbsize();
  await until(async () => (await replica.admin.dbsize()) === keys, "the replica to catch up");
  await fail(servers);
  await Promise.all([until(agreed, "the failover"), sleep(3000)]);
  assert.deepEqual(await Promise.all([group("spent", 1), group("new", 1)]), [
    ["refused by store"],
    ["admitted by store"],
  ]);
  // After a failover by command the former primary would give the same answers.
  assert((await replica.admin.dbsize()) > keys, "the new primary must be the one that decides");
}

test("after a failover while the app is idle, the new primary refuses a spent client", {
  concurrency: true,
}, async (t) => {
  stderrOf(t);
  const cases = Object.entries(topologies).flatMap(([name, start]) =>
    Object.entries(failures).map(([cause, fail]) =>
      t.test(`${name}, after ${cause}`, (t) => failOverWhileIdle(t, start, fail)),
    ),
  );
  await Promise.all(cases);
});

test("one stale sentinel of three gives no second budget, wherever it is listed", async (t) => {
  stderrOf(t);
  const [former, current] = await together(2, () => started(t, startRedis()));
  // The stale one missed a failover. It watches the former primary, where it never hears the other two.
  const sentinels = await together(3, (n) => {
    const [{ port }, epoch] = n === 0 ? [former, 0] : [current, 1];
    const config = [
      `sentinel monitor main 127.0.0.1 ${port} 2`,
      `sentinel config-epoch main ${epoch}`,
      `sentinel current-epoch ${epoch}`,
    ];
    return started(t, startRedis({ sentinel: true, config }));
  });
  const passed = await together(3, async (shift) => {
    const nodes = sentinels.map((_, n) => sentinels[(n + shift) % 3].url);
    const limiter = limiterOn(storeFor(t, { sentinel: { name: "main", nodes } }), { max: 10 });
    // Over 4 s, in which the sentinels are asked several times.
    return admitted(await inTurn(80, () => sleep(50).then(() => limiter.consume("a"))));
  });
  assert.deepEqual([passed, await current.total(), await former.total()], [[10, 10, 10], 30, 0]);
});
