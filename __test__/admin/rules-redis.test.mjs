// How rules reach other processes: on each topology, and through outages.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import {
  admitted,
  blockLoop,
  capOn,
  codesIn,
  foundSingle,
  inTurn,
  limiterOn,
  sleep,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { dropLink } from "../support/proxy.mjs";
import { ACL, LIST, underAcl, VERSION } from "../support/rules.mjs";
import { behindProxy, otherProcess, PATIENT } from "../support/scenes.mjs";
import { startCluster, startRedis, startTwemproxy, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const BAN = { type: "ban", client: "abc" };
/** A check that begins after this follows a change. */
const aSecond = () => sleep(1020);

for (const [where, setUp] of [
  ["one server", async () => [{ url: redis.url, ...(await underAcl([redis])) }, [redis]]],
  [
    "a cluster",
    async (t) => {
      const { urls, primaries } = await started(t, startCluster());
      return [{ url: urls[0], ...(await underAcl(primaries, "+cluster|slots", "+asking")) }, primaries];
    },
  ],
  [
    "twemproxy",
    async (t) => {
      const { url, backends } = await started(t, startTwemproxy({ shards: 4 }));
      for (const { admin } of backends)
        await admin.acl("SETUSER", "default", "-@all", ...ACL.filter((rule) => rule.startsWith("+")), "+acl");
      return [{ url, sharded: true }, backends];
    },
  ],
]) {
  test(`on ${where}, under the released ACL, operators lose no change and an app follows them`, async (t) => {
    const [[options, servers], stderr] = [await setUp(t), stderrOf(t)];
    const [app, ...operators] = ["10s", "11s", "12s"].map((timeout) => storeFor(t, { ...options, timeout }));
    const limiter = limiterOn(app, { name: "api" });
    await limiter.consume("k0");
    const rules = await together(40, (n) =>
      operators[n % 2].rules.add({ type: "ban", client: `k${n}`, for: n % 3 ? "1h" : undefined }),
    );
    await together(20, (n) => operators[n % 2].rules.remove(rules[n].id));
    await aSecond();
    const decisions = await together(40, (n) => limiter.consume(`k${n}`));
    assert.deepEqual(
      decisions.map((decision) => decision.allowed),
      rules.map((_, n) => n < 20),
    );
    assert.equal((await limiter.usage("k39"))[0].used, 0);
    await app.close();
    const [{ admitted, refused }] = await operators[0].activity();
    assert.deepEqual([admitted, refused, stderr], [21, 20, []]);
    for (const { admin } of servers) assert.deepEqual(await admin.acl("LOG"), []);
  });
}

test("a check is not locked out by an old max when the rules arrive as it is made", async (t) => {
  const operator = otherProcess(t, redis);
  stderrOf(t);
  const policy = { name: "api", limits: [{ window: "300d", max: 2 }, { concurrent: 9 }], lockout: "1h" };
  await together(2, () => limiterOn(operator, policy).consume("spent"));
  await operator.rules.add({ type: "override", client: "spent", limiter: "api", tier: "300d", max: 8 });
  const limiter = limiterOn(otherProcess(t, redis), policy);
  // The event loop does not turn, so each call takes in the replies that have come since the last.
  const decisions = await together(6, () => {
    blockLoop(30);
    return limiter.consume("spent");
  });
  assert.deepEqual([admitted(decisions), await redis.counters("*~lock")], [6, []]);
});

test("a check that finds the copy stale is charged only under the rules that decide it", async (t) => {
  const [operator, app] = [otherProcess(t, redis), otherProcess(t, redis)];
  stderrOf(t);
  const policy = { name: "api", limits: [{ window: "300d", max: 2 }, { concurrent: 9 }], lockout: "1h" };
  await together(2, () => limiterOn(operator, policy).consume("spent"));
  await operator.rules.add({ type: "override", client: "spent", limiter: "api", tier: "300d", max: 4 });
  await operator.rules.add(BAN);
  const limiter = limiterOn(app, policy);
  const [banned, waiter, ...raised] = await Promise.all([
    limiter.consume("abc"),
    limiter.wait("abc"),
    limiter.consume("spent"),
    limiter.consume("spent"),
  ]);
  assert.deepEqual([banned.source, waiter.source, admitted(raised)], ["rule", "rule", 2]);
  const used = async (key) => (await limiter.usage(key)).map((tier) => tier.used);
  assert.deepEqual(
    [await used("abc"), await used("spent"), await redis.counters("*~lock")],
    [[0, 0], [4, 4], []],
  );
  assert.equal(app.stats().checks, 4);
});

test("an exempt waiter reports its threshold, and a banned one is refused though its store is closing", async (t) => {
  const [operator, reported] = [otherProcess(t, redis), []];
  stderrOf(t);
  await operator.rules.add({ type: "exempt", client: "free", limiter: "api" });
  await operator.rules.add(BAN);
  const quota = { name: "quota", period: "year", max: 2, thresholds: [0.5] };
  const limiterFor = (store) =>
    limiterOn(store, { name: "api", limits: [quota], onThreshold: (key) => reported.push(key) });
  assert.deepEqual(
    [(await limiterFor(otherProcess(t, redis)).wait("free")).source, reported],
    ["rule", ["free"]],
  );
  const closing = otherProcess(t, redis);
  const run = assert.rejects(limiterFor(closing).run("abc", assert.fail), { code: "ERR_RATE_LIMIT_REFUSED" });
  await Promise.all([run, closing.close()]);
  assert.equal((await limiterFor(operator).usage("abc"))[0].used, 0);
});

test("a ban from during an outage is followed as soon as the outage is reported over", async (t) => {
  const { proxy, store } = await behindProxy(t, redis);
  const stderr = stderrOf(t);
  const limiter = limiterOn(store, { max: 1e6 });
  proxy.hooks.request = dropLink;
  await limiter.consume("abc");
  await otherProcess(t, redis).rules.add(BAN);
  proxy.hooks.request = undefined;
  await until(() => codesIn(stderr).includes("STORE_UP"), "the end of the outage");
  assert.equal((await limiter.consume("abc")).source, "rule");
});

test("a change reaches a share, a remembered refusal and a waiter of another process", PATIENT, async (t) => {
  const [operator, app] = [otherProcess(t, redis), otherProcess(t, redis)];
  stderrOf(t);
  const [leased, plain, cap] = [
    limiterOn(app, { lease: true, max: 1e6 }),
    limiterOn(app, { name: "plain", max: 1 }),
    capOn(app),
  ];
  await until(async () => (await leased.consume("abc")).source === "lease");
  await inTurn(2, () => plain.consume("spent"));
  const [hold, waiter] = [await cap.consume("abc"), cap.wait("abc")];
  await operator.rules.add(BAN);
  await operator.rules.add({ type: "override", limiter: "plain", max: 1e6 });
  for (const end = performance.now() + 1020; performance.now() < end; await sleep(5))
    await Promise.all([leased.consume("abc"), plain.consume("spent")]);
  const sources = [await leased.consume("abc"), await plain.consume("spent"), await waiter].map(
    (each) => each.source,
  );
  assert.deepEqual([sources, await cap.release(hold)], [["rule", "store", "rule"], true]);
});

test("the version is read twice a second at most, never while idle, and stats() counts none of it", async (t) => {
  const store = storeFor(t, { url: redis.url, activity: false });
  const limiter = limiterOn(store, { max: 1e6 });
  // With no rules, a read looks for each of their three keys.
  const readsSoFar = async () => ((await redis.calls("get")) - before) / 3;
  const [before, start] = [await redis.calls("get"), performance.now()];
  const checks = await inTurn(200, () => sleep(5).then(() => limiter.consume("a")));
  const [reads, took] = [await readsSoFar(), performance.now() - start];
  assert(reads >= 2 && reads <= 1 + took / 500, `${reads} reads in ${took} ms`);
  await aSecond();
  assert.deepEqual([await readsSoFar(), store.stats().batchSize.count], [reads, checks.length]);
  await store.rules.add(BAN);
  assert.equal((await limiterOn(storeFor(t, { url: redis.url, rules: false })).consume("abc")).allowed, true);
});

test("on a single server, a check after a quiet second takes one round trip, and is not charged if a ban has come", async (t) => {
  const { proxy, store } = await behindProxy(t, redis, { activity: false });
  const limiter = limiterOn(store);
  await store.rules.add({ type: "ban", client: "other" });
  await foundSingle(store);
  await limiter.consume("a");
  await aSecond();
  const sent = [];
  proxy.hooks.request = (chunk) => void sent.push(String(chunk));
  assert.deepEqual([(await limiter.consume("a")).remaining, sent.length], [3, 1]);
  await otherProcess(t, redis).rules.add(BAN);
  await aSecond();
  assert.deepEqual([(await limiter.consume("abc")).source, await redis.total(`*${ABC}*`)], ["rule", 0]);
});

test("a process's own changes are in its copy at once, and it never reads them back", async (t) => {
  const { proxy, store } = await behindProxy(t, redis, { activity: false });
  const limiter = limiterOn(store);
  let reads = 0;
  proxy.hooks.request = (chunk) => {
    reads += chunk.includes("\r\nread\r\n");
  };
  await limiter.peek("abc");
  const sources = await inTurn(20, async () => {
    const { id } = await store.rules.add(BAN);
    const { source } = await limiter.peek("abc");
    await store.rules.remove(id);
    return `${source} ${(await limiter.peek("abc")).source}`;
  });
  assert.deepEqual([new Set(sources), await store.rules.list(), reads], [new Set(["rule store"]), [], 0]);
});

test("in an outage the last copy holds, its rules end on time, and a change says that it was not made", async (t) => {
  const [{ proxy, store }, stderr] = [await behindProxy(t, redis), stderrOf(t)];
  const limiter = limiterOn(store);
  await store.rules.add(BAN);
  await store.rules.add({ type: "ban", client: "brief", for: "1s" });
  await limiter.consume("a");
  proxy.stop();
  await aSecond();
  assert.deepEqual(
    [(await limiter.consume("abc")).source, (await limiter.consume("brief")).source],
    ["rule", "outage"],
  );
  const UNAVAILABLE = { code: "ERR_RATE_LIMIT_UNAVAILABLE" };
  await assert.rejects(store.rules.add(BAN), { ...UNAVAILABLE, message: /^The rule was not stored/ });
  await assert.rejects(store.rules.list(), UNAVAILABLE);
  await assert.rejects(store.activity(), UNAVAILABLE);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN"]);
});

test("a change whose reply is lost says that it may have been made", async (t) => {
  const { proxy, store } = await behindProxy(t, redis);
  stderrOf(t);
  await limiterOn(store).consume("a");
  proxy.hooks.reply = dropLink;
  await assert.rejects(
    store.rules.add(BAN),
    /did not confirm the change, so the rule may or may not have been stored/,
  );
  assert.equal((await otherProcess(t, redis).rules.list()).length, 1);
});

test("a rule of a later release is passed over with one warning, and can be lifted", async (t) => {
  const [store, stderr] = [otherProcess(t, redis), stderrOf(t)];
  const line = (n, rule) =>
    `000000000000000${n}\t00000000000${n}\t0\t1800000000000\t${JSON.stringify(rule)}\n`;
  const lines = [
    { type: "throttle", range: "10.0.0.1" },
    { type: "ban", range: "10.0.0.1", path: "/a" },
    { type: "ban", key: ABC },
  ];
  await redis.admin.mset(
    VERSION,
    "1",
    LIST,
    `00003\t9007199254740992\t9007199254740992\n${lines.map((rule, n) => line(n, rule)).join("")}`,
  );
  const limiter = limiterOn(store);
  assert.deepEqual(
    [(await limiter.consume({ ip: "10.0.0.1" })).allowed, (await limiter.consume("abc")).allowed],
    [true, false],
  );
  assert.equal(await store.rules.remove("000000000000"), true);
  await limiter.consume("abc");
  assert.deepEqual([codesIn(stderr), (await store.rules.list()).length], [["RULE_UNUSABLE"], 2]);
});

test("rules that cannot be read leave the last copy, and rules that are lost come back, each with a warning", async (t) => {
  const [store, stderr] = [otherProcess(t, redis), stderrOf(t)];
  const limiter = limiterOn(store);
  await otherProcess(t, redis).rules.add(BAN);
  const sources = async () => [(await limiter.consume("abc")).source, (await limiter.consume("a")).source];
  assert.deepEqual(await sources(), ["rule", "store"]);
  await redis.admin.multi().del(VERSION).rpush(VERSION, "foreign").exec();
  await aSecond();
  assert.deepEqual([await sources(), codesIn(stderr)], [["rule", "store"], ["RULES_UNREAD"]]);
  await redis.admin.flushall();
  await aSecond();
  await sources();
  await until(() => stderr.length > 1, "the warning");
  assert.deepEqual(
    [await sources(), codesIn(stderr)],
    [
      ["rule", "store"],
      ["RULES_UNREAD", "DATA_LOST"],
    ],
  );
});

test("Redis takes 10,000 rules and no more, and a process that only adds one stays to see it stored", async (t) => {
  const store = otherProcess(t, redis);
  const line = (_, n) =>
    `${n.toString(16).padStart(16, "0")}\t${n.toString(16).padStart(12, "0")}\t0\t1\t{"type":"ban","range":"10.${n >> 8}.${n & 255}.0/24"}\n`;
  await redis.admin.mset(
    VERSION,
    "1",
    LIST,
    `09999\t9007199254740992\t9007199254740992\n${Array.from({ length: 9999 }, line).join("")}`,
  );
  await script(
    `redisStore({ url: "${redis.url}", timeout: "10s" }).rules.add({ type: "ban", client: "abc" });`,
  );
  await assert.rejects(store.rules.add({ type: "ban", client: "more" }), {
    code: "ERR_RATE_LIMIT_TOO_LARGE",
  });
  const limiter = limiterOn(store);
  const decisions = await Promise.all(
    ["abc", { ip: "10.39.14.9" }, { ip: "10.39.15.9" }].map((key) => limiter.consume(key)),
  );
  assert.deepEqual(
    decisions.map((decision) => decision.allowed),
    [false, false, true],
  );
});
