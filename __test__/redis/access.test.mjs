// Passwords, ACLs, databases, sockets and TLS.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { certificates } from "../support/certificates.mjs";
import {
  ALGORITHMS,
  codesIn,
  gate,
  joined,
  limiterOn,
  sleep,
  sourceWith,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { cli, root, script } from "../support/programs.mjs";
import { nextTurn } from "../support/scenes.mjs";
import { freePort, startRedis, until } from "../support/servers.mjs";

async function redisFor(t, options) {
  const redis = await startRedis(options);
  t.after(redis.stop);
  return redis;
}

test("a password with @ works percent-encoded, as it is, or as an option", async (t) => {
  const { port } = await redisFor(t, { password: "p@ss" });
  const host = `127.0.0.1:${port}`;
  for (const options of [
    `redis://:p%40ss@${host}`,
    `redis://default:p@ss@${host}`,
    { url: host, password: "p@ss" },
  ]) {
    assert.equal(await sourceWith(t, options), "store");
  }
});

test("a wrong password is named once, is never shown, and is tried again", async (t) => {
  const [stderr, redis] = [stderrOf(t), await redisFor(t, { password: "old" })];
  const limiter = limiterOn(storeFor(t, `redis://:hunter2@127.0.0.1:${redis.port}`));
  assert.equal((await limiter.consume("a")).source, "outage");
  await sleep(600);
  await redis.admin.config("SET", "requirepass", "hunter2");
  await joined(limiter, 2000);
  assert.equal(await sourceWith(t, redis.url), "outage");
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN", "STORE_UP", "STORE_DOWN"]);
  for (const line of [stderr[0], stderr[2]]) assert.match(line, /rejected the username or password/);
  assert.doesNotMatch(stderr.join(), /hunter2/);
});

test("a missing password is named when the first batch is too long for a client that has not logged in", async (t) => {
  const stderr = stderrOf(t);
  // What Valkey 9 answers. The test server may be another version.
  const reply = "-ERR Protocol error: unauthenticated multibulk length\r\n";
  const server = createServer((socket) => socket.on("error", () => {}).once("data", () => socket.end(reply)));
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close());
  // With rules, their read is the first command. Without, that is one of the checks.
  for (const rules of [true, false]) {
    const store = storeFor(t, { url: `127.0.0.1:${server.address().port}`, rules });
    const limiter = limiterOn(store);
    await together(100, (n) => limiter.consume(n));
    await store.close();
    assert.deepEqual(codesIn(stderr), ["STORE_DOWN"]);
    assert.match(stderr.pop(), /rejected the username or password/);
  }
});

test("a server that repeats the password in its error does not get it into the log", async (t) => {
  const [stderr, redis] = [stderrOf(t), await redisFor(t, { config: ['rename-command AUTH ""'] })];
  assert.equal(await sourceWith(t, { url: redis.url, password: "hunter2".repeat(40) }), "outage");
  assert.deepEqual([codesIn(stderr), /hunter2/.test(stderr)], [["STORE_DOWN"], false]);
});

test("the ACL that the docs give is enough for every operation", async (t) => {
  const redis = await redisFor(t);
  const [, rules] = /^ACL SETUSER limiter (.*)$/m.exec(
    readFileSync(join(root, "docs/guides/redis.md"), "utf8"),
  );
  await redis.admin.acl("SETUSER", "limiter", ...rules.split(" "));
  const store = storeFor(t, { url: `${redis.url}/2`, username: "limiter", password: "secret" });
  for (const algorithm of ALGORITHMS) {
    for (const lockout of [undefined, "1m"]) {
      const limiter = limiterOn(store, { algorithm, lockout, window: "200ms" });
      await limiter.consume("a");
      await sleep(120);
      await limiter.refund((await together(2, () => limiter.consume("a", { cost: 2 })))[0]);
      await sleep(120);
      await together(9, () => limiter.consume("a"));
      assert.deepEqual([(await limiter.peek("a")).source, await limiter.reset("a")], ["store", true]);
    }
  }
  assert.deepEqual([store.stats().outageDecisions, await redis.admin.acl("LOG")], [0, []]);
});

test("a denied command or key is named as an ACL fault, and leaves no key without a TTL", async (t) => {
  const [stderr, redis] = [stderrOf(t), await redisFor(t)];
  for (const [place, rules] of [
    "~* +@all -eval",
    "~other:* +@all",
    "~* +@all -pexpire",
    "~* +@all -time",
  ].entries()) {
    const username = `user${place}`;
    await redis.admin.flushall();
    await redis.admin.acl("SETUSER", username, "on", ">secret", ...rules.split(" "));
    const limiter = limiterOn(storeFor(t, { url: redis.url, username, password: "secret" }));
    assert.deepEqual([(await limiter.consume("a")).source, await redis.admin.keys("*")], ["outage", []]);
    assert.match(stderr[0], /by its ACL/, rules);
    await redis.admin.acl("SETUSER", username, "~*", "+@all");
    await until(async () => (await limiter.consume("a")).source === "store");
    assert.deepEqual(codesIn(stderr.splice(0)), ["STORE_DOWN", "STORE_UP"]);
  }
});

test("an ACL that denies the rules' key with all others gets one warning, though the connection opens late", async (t) => {
  const [stderr, redis] = [stderrOf(t), await redisFor(t)];
  await redis.admin.acl("SETUSER", "stranger", "on", ">secret", "~other:*", "+@all");
  // A batch is sorted by a random hash of each limiter, so one limiter would prove little.
  for (let n = 0; n < 16; n++) {
    const login = gate();
    const password = () => login.wait().then(() => "secret");
    const store = storeFor(t, { url: redis.url, username: "stranger", password });
    const decision = limiterOn(store).consume("a");
    await Promise.all([login.reached, nextTurn()]);
    login.open();
    assert.deepEqual([(await decision).source, codesIn(stderr.splice(0))], ["outage", ["STORE_DOWN"]]);
    await store.close();
  }
});

test("a database number and a Unix socket are honoured", async (t) => {
  const redis = await redisFor(t);
  for (const url of [`${redis.url}/3`, `unix://${redis.socket}?db=4`, redis.socket])
    assert.equal(await sourceWith(t, url), "store");
  assert.deepEqual((await redis.admin.info("keyspace")).match(/db\d+:keys=\d+/g), [
    "db0:keys=1",
    "db3:keys=1",
    "db4:keys=1",
  ]);
});

test("TLS", async (t) => {
  const [{ path, read }, port] = [certificates(), await freePort()];
  const files = { cert: "server.crt", key: "server.key", "ca-cert": "ca.crt" };
  const config = Object.entries(files).map(([name, file]) => `tls-${name}-file ${path(file)}`);
  const redis = await redisFor(t, { config: [...config, `tls-port ${port}`, "tls-auth-clients no"] });
  const [url, ca] = [`rediss://127.0.0.1:${port}`, read("ca.crt")];

  await t.test("trusts the system's roots", async () => {
    const source = `console.log(JSON.stringify(await createLimiter({ name: "a", window: "1m", max: 1, store: redisStore({ timeout: "5s" }) }).consume("a")))`;
    const { result } = await script(source, {
      env: { COOPER_VALKEY_URL: url, SSL_CERT_FILE: path("ca.crt") },
    });
    assert.equal(result.source, "store");
  });

  await t.test("trusts a private CA, and carries a burst", async (t) => {
    const limiter = limiterOn(
      storeFor(t, { url: `127.0.0.1:${port}`, tls: { ca: [read("stranger.crt"), String(ca)] } }),
    );
    const decisions = await together(20_000, (n) => limiter.consume(`k${n}`));
    assert(decisions.every((decision) => decision.source === "store"));
  });

  await t.test("names a certificate that is unknown, for another host, or missing", async (t) => {
    const stderr = stderrOf(t);
    await redis.admin.config("SET", "tls-auth-clients", "yes");
    const stranger = { ca, cert: read("stranger.crt"), key: read("stranger.key") };
    for (const options of [
      { url },
      { url: `rediss://localhost:${port}`, tls: { ca } },
      { url, tls: { ca } },
      { url, tls: stranger },
    ]) {
      assert.equal(await sourceWith(t, options), "outage");
      await until(() => /certificate check/.test(stderr), "the cause", 2000);
      stderr.length = 0;
    }
  });

  await t.test("shows a client certificate, from the command line too", async (t) => {
    assert.equal(
      await sourceWith(t, { url, tls: { ca, cert: read("client.crt"), key: read("client.key") } }),
      "store",
    );
    const flags = [
      "--url",
      url,
      "--ca",
      path("ca.crt"),
      "--cert",
      path("client.crt"),
      "--key",
      path("client.key"),
    ];
    assert.equal((await cli(["show", "a", ...flags])).code, 0);
  });
});
