// Checks that are answered from an estimate, and charged just afterwards.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/fetch";
import {
  admitted,
  foundSingle,
  inTurn,
  joined,
  LONG,
  limiterOn,
  sleep,
  sourcesOf,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { dropLink } from "../support/proxy.mjs";
import { behindProxy, otherProcess } from "../support/scenes.mjs";
import { startCluster, startRedis, startTwemproxy, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const ALGORITHMS = ["fixed-window", "sliding-window", "sliding-log", "token-bucket"];
/** With no rules to read, a pause in a test sends no check to Redis. */
const NO_RULES = { rules: false };

/** A limiter whose store has heard from every server. */
async function warm(store, options) {
  await joined(limiterOn(store));
  await until(() => store.stats().connection === "connected");
  // The engine learns that every server is connected when it takes in this reply.
  await joined(limiterOn(store));
  return limiterOn(store, { overshoot: 5, ...(options?.limits ? {} : { max: 100 }), ...options });
}

const confirmed = (store) => until(() => store.stats().pending === 0);
const usedOf = async (limiter, key, options) => (await limiter.usage(key, options)).map((tier) => tier.used);

for (const algorithm of ALGORITHMS) {
  test(`${algorithm}: five checks are answered at once, the rest wait, and one process is exact`, async (t) => {
    const store = storeFor(t, { url: redis.url, ...NO_RULES });
    const limiter = await warm(store, { algorithm, max: 20 });
    const first = await together(8, () => limiter.consume("a"));
    assert.deepEqual(
      first.map(({ source, remaining }) => `${source} ${remaining}`),
      first.map((_, n) => `${n < 5 ? "estimate" : "store"} ${19 - n}`),
    );
    const rest = (await inTurn(10, () => together(7, () => limiter.consume("a")))).flat();
    assert.deepEqual([admitted(rest), await usedOf(limiter, "a")], [12, [20]]);
    assert(rest.every((decision) => decision.allowed || decision.source !== "estimate"));
    assert.equal((await limiter.wait("b")).source, "store");
  });

  test(`${algorithm}: an estimate is refunded and settled, before its charge has left or after`, async (t) => {
    const store = storeFor(t, { url: redis.url, ...NO_RULES });
    const limiter = await warm(store, { algorithm });
    const decisions = await together(4, (n) => limiter.consume("a", { cost: n + 1 }));
    assert.deepEqual([sourcesOf(decisions), await limiter.refund(decisions[1])], [["estimate"], true]);
    assert.deepEqual(
      [
        await limiter.settle(decisions[3], 1),
        await limiter.settle(decisions[0], 95),
        await usedOf(limiter, "a"),
      ],
      [true, true, [99]],
    );
    assert.deepEqual(
      [(await limiter.consume("a", { cost: 2 })).allowed, (await limiter.consume("a")).allowed],
      [false, true],
    );
  });

  test(`${algorithm}: each process lets at most five more through, whatever they cost, and they stay charged`, async (t) => {
    const stores = [1, 2, 3].map((n) => storeFor(t, { url: redis.url, timeout: `${10 + n}s`, ...NO_RULES }));
    const limiters = await Promise.all(stores.map((store) => warm(store, { name: "api", algorithm })));
    await limiters[0].consume("a", { cost: 100 });
    await confirmed(stores[0]);
    const rounds = await inTurn(4, () =>
      Promise.all(limiters.map((limiter) => together(9, () => limiter.consume("a", { cost: 7 })))),
    );
    assert.deepEqual([admitted(rounds.flat(2)), await usedOf(limiters[0], "a")], [10, [170]]);
  });
}

test("tiers, units and parts are estimated together, on a cluster and behind a proxy too", async (t) => {
  const [cluster, proxy] = await Promise.all([started(t, startCluster()), started(t, startTwemproxy())]);
  for (const options of [{ url: redis.url }, { cluster: cluster.urls }, { url: proxy.url, sharded: true }]) {
    const store = storeFor(t, { ...options, ...NO_RULES });
    const limits = [
      { window: LONG, max: 50, unit: "tokens", algorithm: "token-bucket" },
      { window: LONG, max: 2, per: "user" },
    ];
    const limiter = await warm(store, { limits });
    const ask = (user) => limiter.consume("a", { cost: { tokens: 10 }, by: { user } });
    const decisions = await Promise.all(["ann", "ann", "ann", "bob"].map(ask));
    assert.deepEqual(
      decisions.map(({ allowed, source }) => allowed && source),
      ["estimate", "estimate", false, "estimate"],
    );
    assert.deepEqual(await usedOf(limiter, "a", { by: { user: "bob" } }), [30, 1]);
  }
});

test("charges leave together, with no further call, and clear() deletes them too", async (t) => {
  const store = storeFor(t, { url: redis.url, activity: false, ...NO_RULES });
  await foundSingle(store);
  const limiter = await warm(store);
  const before = await redis.calls("eval", "evalsha");
  for (let n = 0; n < 50; n++) await limiter.consume(n);
  await until(async () => (await redis.total()) === 50);
  assert((await redis.calls("eval", "evalsha")) - before <= 25);
  await together(50, (n) => limiter.consume(n));
  await store.clear();
  assert.deepEqual([await redis.total(), (await limiter.consume(0)).remaining], [0, 99]);
});

test("a reset is seen at once, and rules come first", async (t) => {
  const store = otherProcess(t, redis);
  const limiter = await warm(store, { name: "api" });
  await limiter.consume("a", { cost: 90 });
  await limiter.reset("a");
  assert.equal((await limiter.consume("a")).remaining, 99);
  await store.rules.add({ type: "override", limiter: "api", max: 2 });
  await store.rules.add({ type: "ban", client: "b" });
  assert.deepEqual(
    await inTurn(2, async () =>
      admitted([...(await together(5, () => limiter.consume("a"))), await limiter.consume("b")]),
    ),
    [1, 0],
  );
});

test("an unsent charge keeps the process alive, and close() sends it", async () => {
  for (const end of ["", "await store.close(); process.exit();"]) {
    const { result } = await script(`
      const store = redisStore({ url: "${redis.url}", timeout: "10s", rules: false });
      const limiter = createLimiter({ name: "api", window: "${LONG}", max: 9, overshoot: 5, store });
      await limiter.consume("a");
      console.log(JSON.stringify((await limiter.consume("a")).source));
      ${end}`);
    assert.equal(result, "estimate");
  }
  assert.equal(await redis.total(), 4);
});

for (const [onStoreError, inOutage] of [
  ["local", 6],
  ["allow", 9],
  ["deny", 0],
]) {
  test(`"${onStoreError}" decides once Redis is known to be down, and charges that never left are sent when it is back`, async (t) => {
    stderrOf(t);
    const store = storeFor(t, { url: redis.url, ...NO_RULES });
    const limiter = await warm(store, { onStoreError, max: 6, algorithm: "token-bucket" });
    // A server that will not write says so, which proves that nothing was charged.
    await redis.admin.config("SET", "min-replicas-to-write", "1");
    t.after(() => redis.admin.config("SET", "min-replicas-to-write", "0"));
    assert.deepEqual(sourcesOf(await together(3, () => limiter.consume("a"))), ["estimate"]);
    await until(() => store.stats().connection === "down");
    const decisions = await inTurn(9, () => limiter.consume("b"));
    assert.deepEqual([sourcesOf(decisions), admitted(decisions)], [["outage"], inOutage]);
    await redis.admin.config("SET", "min-replicas-to-write", "0");
    await until(() =>
      usedOf(limiter, "a").then(
        ([used]) => used === 3,
        () => false,
      ),
    );
  });
}

test("a charge whose reply was lost is not sent again, and its checks stay unconfirmed", async (t) => {
  stderrOf(t);
  const { proxy, store } = await behindProxy(t, redis, { activity: false, ...NO_RULES });
  const limiter = await warm(store, { onStoreError: "deny" });
  proxy.hooks.reply = dropLink;
  await together(4, () => limiter.consume("a"));
  await confirmed(store);
  proxy.hooks.reply = undefined;
  await joined(limiterOn(store));
  await sleep(300);
  assert.equal(await redis.total(), 4);
  assert.deepEqual(
    (await together(2, () => limiter.consume("a"))).map((decision) => decision.source),
    ["estimate", "store"],
  );
});

test("a middleware gives an estimate's figures, and refunds it", async (t) => {
  const store = storeFor(t, { url: redis.url, ...NO_RULES });
  await joined(limiterOn(store));
  const limit = rateLimit({
    name: "api",
    window: LONG,
    max: 9,
    overshoot: "5",
    count: "failures",
    key: () => "a",
    store,
  });
  const ask = (status) => limit(() => new Response(null, { status }))(new Request("http://app.example"));
  assert.match((await ask(401)).headers.get("ratelimit"), /^"api";r=8;t=\d+$/);
  await ask(200);
  await until(async () => (await limit.usage(new Request("http://app.example")))[0].used === 1);
});

test("it is refused by name where a count must be exact, and changes nothing in memory", async (t) => {
  stderrOf(t);
  const [store, rate] = [memoryStore(), { window: "1m", max: 50 }];
  for (const [name, options] of [
    ["lease", { ...rate, lease: true }],
    ["lockout", { ...rate, lockout: "manual" }],
    ["concurrent", { limits: [rate, { concurrent: 2 }] }],
    ["period", { period: "month", max: 5 }],
  ]) {
    const make = (overshoot) => createLimiter({ name, store, overshoot, ...options });
    assert.throws(() => make(5), { option: "overshoot", message: new RegExp(`${name} is set too`) });
    make(0);
  }
  assert.throws(
    () => createLimiter({ name: "a", store, ...rate, overshoot: true }),
    /overshoot is true: it is not a whole number/,
  );
  assert.equal((await limiterOn(store, { overshoot: 5 }).consume("a")).source, "store");
});

test("estimates take under 150 bytes a key, and past their bound a new key waits for Redis", async () => {
  const { result } = await script(
    `const store = redisStore({ url: "${redis.url}", timeout: "20s", rules: false, activity: false });
    const limiter = createLimiter({ name: "api", window: "${LONG}", max: 1, overshoot: 5, store });
    async function fill(from, to) {
      for (let n = from; n < to; n += 1000) await Promise.all(Array.from({ length: 1000 }, (_, i) => limiter.consume({ ip: "10." + ((n + i) >> 16) + "." + ((n + i) >> 8 & 255) + "." + ((n + i) & 255) })));
      await limiter.peek("last");
      gc();
      const { rss, heapTotal } = process.memoryUsage();
      return rss - heapTotal;
    }
    const [before, after] = [await fill(0, 50_000), await fill(50_000, 502_000)];
    const [first, second] = [await limiter.consume("new"), await limiter.consume("new")];
    console.log(JSON.stringify([(after - before) / 450_000, first.source, second.allowed, (await limiter.consume({ ip: "10.0.9.9" })).allowed]));`,
    { flags: ["--expose-gc"] },
  );
  assert(result[0] < 150, `${result[0]} bytes a key`);
  assert.deepEqual(result.slice(1), ["store", false, false]);
});
