// Real servers that are set up by the rules of hosted services.
import assert from "node:assert/strict";
import { test } from "node:test";
import { redisStore } from "cooper-rate-limit";
import {
  admitted,
  codesIn,
  inTurn,
  joined,
  limiterOn,
  sleep,
  sourcesOf,
  sourceWith,
  started,
  stderrOf,
  storeFor,
  together,
  windowNow,
} from "../support/kit.mjs";
import { cli, script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startCluster, startRedis, startTwemproxy, until } from "../support/servers.mjs";

test("a server that refuses scripts with no keys counts, and is joined again after an outage", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis())];
  const request = (chunk, link) => {
    if (!/\r\n\$1\r\n0\r\n/.test(chunk)) return;
    link.client.write("-ERR Lua scripts without any input keys are not supported.\r\n");
    return false;
  };
  const proxy = await started(t, startProxy(redis.port, { request }));
  const store = storeFor(t, proxy.url);
  await until(() => store.stats().connection === "connected");
  await redis.stop();
  await until(async () => (await limiterOn(store).consume("a")).source === "outage");
  await redis.start();
  await until(() => store.stats().connection === "connected");
  assert.deepEqual(
    [(await limiterOn(store).consume("a")).source, codesIn(stderr)],
    ["store", ["STORE_DOWN", "STORE_UP"]],
  );
});

test("ERR CROSSSLOT is read as CROSSSLOT", async (t) => {
  const redis = await started(t, startRedis({ config: ["cluster-enabled yes"] }));
  await redis.admin.cluster("ADDSLOTS", [...Array(16384).keys()]);
  await until(async () => (await redis.admin.cluster("INFO")).includes("cluster_state:ok"));
  let reworded = 0;
  const reply = (chunk, link) => {
    const text = chunk.toString("latin1").replaceAll("-CROSSSLOT", () => ++reworded && "-ERR CROSSSLOT");
    link.client.write(text, "latin1");
    return false;
  };
  const proxy = await started(t, startProxy(redis.port, { reply }));
  const store = storeFor(t, proxy.url);
  await until(() => store.stats().connection === "connected");
  // The probe for shards reaches a single server, as it does on a service that is split into shards later.
  proxy.port = (await started(t, startRedis())).port;
  await until(() =>
    limiterOn(store)
      .peek("a")
      .then(() => proxy.connections === 2 && proxy.links.size === 1),
  );
  const limiter = limiterOn(store);
  const decisions = await together(60, (n) => limiter.consume(n % 10));
  assert.deepEqual([admitted(decisions), sourcesOf(decisions), reworded > 0], [50, ["store"], true]);
});

test("a cluster whose nodes give ? as their endpoint counts", async (t) => {
  const cluster = await started(t, startCluster({ config: ["cluster-preferred-endpoint-type hostname"] }));
  assert.equal((await cluster.nodes[0].admin.cluster("SLOTS"))[0][2][0], "?");
  for (const where of [{ cluster: cluster.urls }, { url: cluster.urls[0] }]) {
    const limiter = limiterOn(storeFor(t, where));
    assert.deepEqual(sourcesOf(await together(30, (n) => limiter.consume(n))), ["store"]);
  }
});

test("twemproxy, with sharded: true", async (t) => {
  const [stderr, { url, backends }] = [stderrOf(t), await started(t, startTwemproxy())];
  // Two stores, so that the second has to ask Redis what the first has cached.
  const stores = ["9s", "10s"].map((timeout) => storeFor(t, { url, sharded: true, timeout }));

  await t.test("admits exactly max, on both servers", async () => {
    for (const algorithm of ["fixed-window", "sliding-log"]) {
      const limiter = limiterOn(stores[0], { algorithm, max: 10 });
      assert.equal(admitted(await together(600, (n) => limiter.consume(n % 20))), 200);
      await Promise.all(backends.map((backend) => backend.admin.script("FLUSH")));
    }
    for (const backend of backends) assert((await backend.admin.dbsize()) > 0);
  });

  await t.test("keeps tiers and a lockout when a window turns", async () => {
    const limits = [
      { window: "200ms", max: 100 },
      { window: "300d", max: 3 },
    ];
    const [here, there] = stores.map((store) => limiterOn(store, { name: "turns", limits, lockout: "1h" }));
    await together(20, (n) => here.block(`blocked${n}`, "1h"));
    const passed = await inTurn(5, async () => {
      for (const window = windowNow(200); windowNow(200) === window; ) await sleep(20);
      return admitted(await together(40, (n) => there.consume(n < 20 ? n : `blocked${n - 20}`)));
    });
    assert.deepEqual([passed, stderr], [[20, 20, 20, 0, 0], []]);
  });

  await t.test("explains a client in show", async () => {
    await limiterOn(stores[0], { name: "shown" }).consume("acme", { cost: 5 });
    await stores[0].activity();
    const { stdout } = await cli(["show", "acme", "--limiter", "shown", "--sharded", "--url", url]);
    assert.match(stdout, /^shown: would be refused by tier 300d\n.*5 of 5.*no SCAN/s);
  });

  await t.test("passes doctor, and top says that it has no SCAN", async () => {
    const [doctor, top] = await together(2, (n) =>
      cli([...[["doctor", "--timeout", "9s"], ["top"]][n], "--sharded", "--url", url]),
    );
    assert.deepEqual([doctor.code, top.code, /needs SCAN/.test(top.stderr)], [0, 2, true]);
  });
});

test("a password function is called for each new connection", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis({ password: "token-1" }))];
  let token = "token-1";
  const store = storeFor(t, { url: redis.url, password: async () => token });
  const limiter = limiterOn(store);
  await joined(limiter);
  token = "token-2";
  await redis.admin.config("SET", "requirepass", token);
  await redis.admin.client("KILL", "TYPE", "normal");
  await until(() => store.stats().connection === "idle");
  assert.deepEqual([(await limiter.consume("a")).source, stderr], ["store", []]);
  assert.equal(await sourceWith(t, { url: redis.url, password: () => "wrong" }), "outage");
});

test("a living connection logs in again with each new token, and the timer keeps no process alive", async (t) => {
  const redis = await started(t, startRedis());
  await redis.admin.acl("SETUSER", "app", "on", ">t0", ">t1", "~*", "+@all");
  const sent = [];
  const proxy = await started(
    t,
    startProxy(redis.port, {
      request: (chunk) => void sent.push(...(/AUTH\r\n.*?(t\d)/s.exec(chunk)?.slice(1) ?? [])),
    }),
  );
  const { result, stderr } = await script(`
    import timers from "node:timers";
    const { setInterval } = timers;
    let every, renew, minute = 0;
    timers.setInterval = (call, ms) => ((renew = call), (every = ms), setInterval(call, ms));
    const password = () => ["t0", "t0", "t1"][minute] ?? Promise.reject(new Error("the token service is down"));
    const store = redisStore({ url: "${proxy.url}", username: "app", password, timeout: "10s" });
    const limiter = createLimiter({ name: "a", window: "300d", max: 9, store }), sources = [];
    for (; minute < 4; minute++) {
      if (minute > 0) await new Promise((done) => (renew(), setImmediate(done)));
      sources.push((await limiter.consume("a")).source);
    }
    console.log(JSON.stringify([every, ...new Set(sources)]));`);
  assert.deepEqual([result, sent, proxy.connections], [[60_000, "store"], ["t0", "t1"], 1]);
  assert.match(stderr, /not renewed.*the token service is down.*HOOK_FAILED/);
});

test("a password function that throws, hangs or gives no text is an outage that says so, until it works", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis({ password: "hunter2" }))];
  for (const [broken, cause] of [
    [() => assert.fail("no credentials"), /password function failed: no credentials/],
    [() => new Promise(() => {}), /password function gave nothing within 300 ms/],
    [() => ({ token: "hunter2" }), /password function returned an object, not a string/],
  ]) {
    let give = broken;
    const limiter = limiterOn(storeFor(t, { url: redis.url, password: () => give(), timeout: "300ms" }));
    assert.equal((await limiter.consume("a")).source, "outage");
    give = () => "hunter2";
    await joined(limiter);
    assert.match(stderr[0], cause);
    assert.deepEqual(
      [/hunter2/.test(stderr), codesIn(stderr.splice(0))],
      [false, ["STORE_DOWN", "STORE_UP"]],
    );
  }
});

test("a URL's query gives the database and the login, and what we do not know is passed over", async (t) => {
  const [stderr, redis] = [stderrOf(t), await started(t, startRedis({ password: "a+b=" }))];
  assert.equal(await sourceWith(t, `${redis.url}?family=0&db=2&password=a+b=`), "store");
  assert.equal(await sourceWith(t, `${redis.url}/3?username=default&password=a%2Bb%3D`), "store");
  assert.deepEqual((await redis.admin.info("keyspace")).match(/db\d+/g), ["db2", "db3"]);
  assert.throws(() => redisStore(`${redis.url}/3?db=2`), /two values for db/);
  assert.throws(() => redisStore("redis://:hunter2@host?password=hunter3"), /two values for password/);
  assert.doesNotMatch(stderr.join(), /hunter/);
});

test("a first check that connecting makes too late is reported", async (t) => {
  const redis = await started(t, startRedis());
  const proxy = await started(t, startProxy(redis.port, { reply: () => false }));
  const { result, stderr } = await script(`
    const password = () => new Promise((give) => setTimeout(give, 150, "token"));
    const store = redisStore({ url: "${proxy.url}", password, timeout: "1s" });
    console.log(JSON.stringify((await createLimiter({ name: "a", window: "1m", max: 1, store }).consume("a")).source));`);
  assert.deepEqual([result, codesIn(stderr)], ["outage", ["STORE_DOWN"]]);
});
