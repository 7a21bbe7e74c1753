// What Redis loses of the rules is put back, and what was lifted stays lifted.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import {
  codesIn,
  foundSingle,
  inTurn,
  limiterOn,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { ACL, CHANGES, format3, historyOf, LIST, oneOf, underAcl, VERSION } from "../support/rules.mjs";
import { behindProxy, PATIENT } from "../support/scenes.mjs";
import { startCluster, startRedis, startSentinel, startTwemproxy, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const [KEYS, login, old] = [[VERSION, LIST, CHANGES], await underAcl([redis]), format3(redis)];
let stores = 0;
/** Stores with equal options share one copy of the rules, so each gets a timeout of its own. */
const processOn = (t, options = { url: redis.url, ...login }) =>
  storeFor(t, { ...options, activity: false, timeout: `${20_000 + ++stores}ms` });

const ban = async (store, client, more) =>
  (await store.rules.add({ type: "ban", client, ...more }, { author: "ann" })).id;
/** A listing brings the process's copy up to date. */
const ids = async (store) => (await store.rules.list()).map((rule) => rule.id);
const isBanned = async (store, key) => (await limiterOn(store).peek(key)).source === "rule";

/** It gives a function that takes Redis back to now, as a failover to a replica that lags does. */
async function snapshot() {
  const values = await redis.admin.mget(KEYS);
  const pairs = KEYS.flatMap((key, place) => (values[place] === null ? [] : [key, values[place]]));
  return () => redis.admin.multi().del(KEYS).mset(pairs).exec();
}

/** Makes the rules' script see a time that is some weeks later. */
function skipWeeks(chunk) {
  const at = chunk.indexOf("local now = time[1] * 1000 +");
  if (at >= 0) chunk.write("local now = time[1] * 1001 +", at);
}

for (const [loss, setUp] of [
  [
    "an empty restart",
    async (t) => {
      const server = await started(t, startRedis({ config: [`user limiter ${ACL.join(" ")}`] }));
      return [{ url: server.url, ...login }, () => server.stop().then(server.start)];
    },
  ],
  [
    "eviction from a full Redis",
    async (t) => {
      const { url, admin } = await started(t, startRedis({ config: ["maxmemory-policy allkeys-random"] }));
      await underAcl([{ admin }]);
      async function evict() {
        await admin.config("SET", "maxmemory", 1);
        await until(async () => (await admin.exists(KEYS)) === 0, "the eviction");
        await admin.config("SET", "maxmemory", 0);
      }
      return [{ url, ...login }, evict];
    },
  ],
  [
    "the loss of a cluster's data",
    async (t) => {
      const { urls, primaries } = await started(t, startCluster());
      await underAcl(primaries, "+cluster|slots", "+asking");
      return [{ url: urls[0], ...login }, () => Promise.all(primaries.map(({ admin }) => admin.flushall()))];
    },
  ],
  [
    "the loss of the data behind twemproxy",
    async (t) => {
      const { url, backends } = await started(t, startTwemproxy());
      for (const { admin } of backends)
        await admin.acl(
          "SETUSER",
          "default",
          "-@all",
          ...ACL.filter((rule) => rule.startsWith("+")),
          "+flushall",
        );
      return [{ url }, () => Promise.all(backends.map(({ admin }) => admin.flushall()))];
    },
  ],
]) {
  test(`after ${loss}, an app's traffic puts the rules back`, PATIENT, async (t) => {
    const [[options, lose], stderr] = [await setUp(t), stderrOf(t)];
    const [operator, app] = [processOn(t, options), processOn(t, options)];
    const [kept, lifted] = [await ban(operator, "kept", { for: "1h" }), await ban(operator, "lifted")];
    await operator.rules.remove(lifted);
    await operator.close();
    assert.equal(await isBanned(app, "kept"), true);
    await lose();
    await until(async () => {
      assert.equal(await isBanned(app, "kept"), true);
      return stderr.some((line) => /lost 1 rule\. This process has put that back.*DATA_LOST/.test(line));
    }, "the write-back");
    const late = processOn(t, options);
    assert.deepEqual(
      [await ids(late), await historyOf(late)],
      [[kept], ["lifted by null", "added by ann", "added by ann"]],
    );
    const [listed] = await late.rules.add([{ type: "ban", client: "kept" }]);
    await oneOf([app, late], { type: "ban", client: "kept" }, listed.id);
  });
}

test("after a Sentinel failover to before a ban and a lift, both are put back", PATIENT, async (t) => {
  const [{ primary, replica, sentinel }, stderr] = [await started(t, startSentinel()), stderrOf(t)];
  const options = {
    sentinel: { name: "main", nodes: sentinel.url },
    ...(await underAcl([primary, replica], "+role")),
  };
  const app = processOn(t, options);
  const lifted = await ban(app, "lifted");
  await until(() => replica.admin.exists(VERSION), "the replica");
  // The replica cannot log in again, so it misses what follows.
  await replica.admin.config("SET", "masterauth", "wrong", "masteruser", "nobody");
  await primary.admin.client("KILL", "TYPE", "replica");
  const banned = await ban(app, "banned");
  await app.rules.remove(lifted);
  assert.deepEqual(await format3(replica).ids(), [lifted]);
  await primary.stop();
  await until(
    async () => {
      assert.deepEqual([await isBanned(app, "banned"), await isBanned(app, "lifted")], [true, false]);
      return stderr.some((line) => /lost 1 rule and the lift of 1 rule\. This process has put/.test(line));
    },
    "the write-back",
    20_000,
  );
  assert.deepEqual(await format3(replica).ids(), [banned]);
  const late = processOn(t, options);
  assert.deepEqual(await historyOf(late), ["lifted by null", "added by ann", "added by ann"]);
  const [listed] = await late.rules.add([{ type: "ban", client: "banned" }]);
  await oneOf([app, late], { type: "ban", client: "banned" }, listed.id);
});

for (const evicted of [[VERSION], [LIST], [CHANGES], [VERSION, LIST], [VERSION, CHANGES]]) {
  const names = evicted.map((key) => key.split(":").at(-1)).join(" and the ");
  test(`without the ${names}, a new process has the ban, and an old copy brings no lifted one back`, async (t) => {
    const [operator, stale, stderr] = [processOn(t), processOn(t), stderrOf(t)];
    const [kept, lifted] = [await ban(operator, "kept"), await ban(operator, "lifted")];
    await ids(stale);
    await operator.rules.remove(lifted);
    await redis.admin.del(evicted);
    const app = processOn(t);
    assert.deepEqual([await isBanned(app, "kept"), await isBanned(app, "lifted")], [true, false]);
    await until(async () => (await redis.admin.exists(KEYS)) === 3, "the rewrite");
    assert.deepEqual([await ids(stale), await old.ids(), stderr], [[kept], [kept], []]);
    await redis.admin.del(evicted);
    assert.deepEqual([await processOn(t).rules.remove(kept), await ids(stale)], [true, []]);
  });
}

test("a process that has read no rules follows the first ban, though its version is evicted at once", async (t) => {
  const [guarded, reading] = [processOn(t), processOn(t)];
  await foundSingle(guarded);
  await together(2, (n) => isBanned([guarded, reading][n], "abc"));
  await ban(processOn(t), "abc");
  await sleep(1020);
  await redis.admin.del(VERSION);
  assert.equal((await limiterOn(guarded).consume("abc")).source, "rule");
  await until(() => redis.admin.exists(VERSION), "the rewrite");
  await redis.admin.del(VERSION);
  assert.equal(await isBanned(reading, "abc"), true);
});

test("a rewrite undoes no change that came after its read, though the version is evicted before both", async (t) => {
  const { proxy, store } = await behindProxy(t, redis, { activity: false, timeout: "20s" });
  const first = await ban(store, "first");
  await redis.admin.del(VERSION);
  let second;
  const getInBetween = () => ban(processOn(t), "second").finally(() => redis.admin.del(VERSION));
  proxy.hooks.request = (chunk) => {
    if (chunk.includes("\r\nrewrite\r\n")) second ??= getInBetween();
    return second;
  };
  const third = await ban(store, "third");
  assert.deepEqual(await ids(processOn(t)), [first, await second, third]);
});

test("with only the version left, a new process reports the loss, and a running one repairs it", async (t) => {
  const [running, app, stderr] = [processOn(t), processOn(t), stderrOf(t)];
  const id = await ban(running, "abc");
  await isBanned(running, "abc");
  await redis.admin.del(LIST, CHANGES);
  await until(async () => (await isBanned(app, "abc")) === (await isBanned(running, "abc")), "the repair");
  assert.deepEqual([await old.ids(), codesIn(stderr)], [[id], ["DATA_LOST", "DATA_LOST"]]);
  assert.match(stderr[0], /has no copy/);
});

test("copies of different ages join to the latest rules, in any order and all at once", async (t) => {
  stderrOf(t);
  for (const order of [[0, 1, 2], [2, 1, 0], [1, 2, 0], "at once"]) {
    await redis.admin.flushall();
    const [operator, ...copies] = await together(4, () => processOn(t));
    const [lifted, kept] = [await ban(operator, "lifted"), await ban(operator, "kept")];
    await ban(operator, "replaced");
    await ids(copies[0]);
    await operator.rules.remove(lifted);
    const brief = await ban(operator, "brief");
    await ids(copies[1]);
    await operator.rules.remove(brief);
    const replacement = await ban(operator, "replaced", { for: "1h" });
    await ids(copies[2]);
    await redis.admin.flushall();
    if (order === "at once") await Promise.all(copies.map(ids));
    else await inTurn(3, (n) => ids(copies[order[n]]));
    for (const store of [processOn(t), ...copies]) assert.deepEqual(await ids(store), [kept, replacement]);
  }
});

test("a change made after a loss joins the rules that are put back, and a lost rule can be lifted", async (t) => {
  stderrOf(t);
  const app = processOn(t);
  const first = await ban(app, "first");
  const goBack = await snapshot();
  const [lost, lifted] = [await ban(app, "lost"), await ban(app, "lifted")];
  await goBack();
  const later = await ban(processOn(t), "later");
  assert.deepEqual([await app.rules.remove(lifted), await ids(processOn(t))], [true, [first, lost, later]]);
});

test("authors and the history come back, though a new process has rebuilt the changes from the list", async (t) => {
  const [app, stderr] = [processOn(t), stderrOf(t)];
  await inTurn(2, () => ban(app, "replaced"));
  await app.rules.remove(await ban(app, "lifted"), { author: "bob" });
  const [rules, history] = [await app.rules.list(), await historyOf(app)];
  await redis.admin.del(CHANGES);
  const later = await processOn(t).rules.add({ type: "ban", client: "later" });
  await ids(app);
  const late = processOn(t);
  assert.deepEqual(
    [await late.rules.list(), (await historyOf(late)).sort(), stderr],
    [[...rules, later], [...history, "added by null"].sort(), []],
  );
});

test("of two conditional changes right after a loss, exactly one is made", async (t) => {
  stderrOf(t);
  const [stores, rule] = [[processOn(t), processOn(t)], { type: "ban", client: "abc" }];
  let replaces = await ban(stores[0], "abc");
  for (const lost of [KEYS, [VERSION], [LIST], [CHANGES], [LIST, CHANGES], [VERSION, CHANGES]]) {
    await Promise.all(stores.map(ids));
    await redis.admin.del(lost);
    replaces = (await oneOf(stores, rule, replaces)).id;
    assert.deepEqual(await ids(processOn(t)), [replaces]);
  }
});

test("a process that has seen a replacement undoes it by no condition or lift, though Redis has lost it", async (t) => {
  stderrOf(t);
  const [app, rule] = [processOn(t), { type: "ban", client: "abc" }];
  const first = await ban(app, "abc");
  const goBack = await snapshot();
  const current = await app.rules.add(rule, { author: "bob" });
  await goBack();
  await assert.rejects(app.rules.add(rule, { replaces: first }), { current });
  await goBack();
  assert.equal(await app.rules.remove(first), false);
  await redis.admin.flushall();
  await assert.rejects(app.rules.add(rule, { replaces: null }), { current });
  assert.deepEqual(await processOn(t).rules.list(), [current]);
});

test("a copy that is over an hour old is not written back", async (t) => {
  const [{ proxy, store }, stderr] = [await behindProxy(t, redis, { activity: false }), stderrOf(t)];
  await ban(store, "abc");
  await redis.admin.flushall();
  proxy.hooks.request = skipWeeks;
  assert.deepEqual([await ids(store), await redis.admin.exists(KEYS)], [[], 0]);
  assert.match(stderr.join(), /lost 1 rule\. This process's copy is over an hour old/);
});

test("a host that wakes ends a ban by Redis's clock, though no check of it reaches Redis", async (t) => {
  const { proxy, store } = await behindProxy(t, redis, { activity: false });
  await ban(store, "abc", { for: "1h" });
  assert.equal(await isBanned(store, "abc"), true);
  proxy.hooks.request = skipWeeks;
  await until(async () => !(await isBanned(store, "abc")), "the end of the ban", 4000);
});

test("while Redis takes no writes the copy stays in force, and it is put back afterwards", async (t) => {
  const [app, stderr] = [processOn(t), stderrOf(t)];
  const id = await ban(app, "abc");
  t.after(() => redis.admin.config("SET", "min-replicas-to-write", 0));
  await redis.admin.multi().flushall().config("SET", "min-replicas-to-write", 1).exec();
  assert.deepEqual([await ids(app), await isBanned(app, "abc")], [[id], true]);
  assert.match(stderr.join(), /will put that back/);
  await redis.admin.config("SET", "min-replicas-to-write", 0);
  await until(async () => (await ids(app)) && (await old.ids()).includes(id), "the write-back");
});

test("on a full Redis a ban can be lifted, also one that format 3 wrote", async (t) => {
  const operator = processOn(t);
  const [first, second] = [await old.ban("first"), await old.ban("second")];
  t.after(() => redis.admin.config("SET", "maxmemory", 0));
  await redis.admin.config("SET", "maxmemory", 1);
  await assert.rejects(redis.admin.set("other", 1), /OOM/);
  assert.deepEqual([await operator.rules.remove(first), await ids(processOn(t))], [true, [second]]);
  assert.deepEqual([await operator.rules.remove(second), await ids(processOn(t))], [true, []]);
});

test("a process that a full Redis has put into an outage still changes and follows the rules", async (t) => {
  const [app, operator] = [processOn(t), processOn(t)];
  stderrOf(t);
  const id = await ban(app, "first");
  t.after(() => redis.admin.config("SET", "maxmemory", 0));
  await redis.admin.config("SET", "maxmemory", 1);
  assert.equal((await limiterOn(app).consume("other")).source, "outage");
  assert.deepEqual([await app.rules.remove(id), await isBanned(app, "first")], [true, false]);
  await ban(operator, "second");
  await until(() => isBanned(app, "second"), "the ban");
});

test("what format 3 lifts stays lifted, the last rule too, and is no loss", async (t) => {
  const [app, stale, stderr] = [processOn(t), processOn(t), stderrOf(t)];
  const theirs = await old.ban("theirs", 3_600_000);
  assert.equal(await isBanned(app, "theirs"), true);
  await until(async () => (await redis.admin.ttl(LIST)) === -1, "the rewrite");
  const ours = await ban(app, "ours");
  assert.deepEqual(
    [await old.ids(), await ids(stale)],
    [
      [theirs, ours],
      [theirs, ours],
    ],
  );
  await old.lift(ours);
  assert.deepEqual(
    [await ids(app), await redis.admin.ttl(LIST), await redis.admin.ttl(VERSION)],
    [[theirs], -1, -1],
  );
  await old.lift(theirs);
  assert.deepEqual([await ids(app), await ids(stale), await old.ids(), stderr], [[], [], [], []]);
  await redis.admin.flushall();
  assert.deepEqual([await ids(stale), await ids(app), stderr], [[], [], []]);
});

test("a rule that only format 3 has stored is not put back, since its lift leaves no trace", async (t) => {
  const [reader, id] = [processOn(t), await old.ban("abc")];
  assert.deepEqual(await ids(reader), [id]);
  await old.lift(id);
  assert.deepEqual([await ids(reader), await redis.admin.exists(KEYS)], [[], 0]);
});

test("a loss is repaired though format 3 writes first, and its replacement of a rule stands", async (t) => {
  stderrOf(t);
  const app = processOn(t);
  await ban(app, "replaced");
  const goBack = await snapshot();
  const lost = await ban(app, "lost");
  await goBack();
  const replacement = await old.ban("replaced", 3_600_000);
  assert.deepEqual(
    [await ids(app), await old.ids()],
    [
      [lost, replacement],
      [lost, replacement],
    ],
  );
  await redis.admin.flushall();
  const later = await old.ban("later");
  assert.deepEqual(await ids(app), [lost, replacement, later]);
});
