import assert from "node:assert/strict";
import { after, test } from "node:test";
import { LONG, limiterOn, storeFor, together } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { freePort, startCluster, startRedis, startSentinel } from "../support/servers.mjs";

const [redis, cluster, watched] = await Promise.all([startRedis(), startCluster(), startSentinel()]);
after(() => Promise.all([redis.stop(), cluster.stop(), watched.stop()]));

async function counters(...args) {
  const { code, stdout } = await cli(["--json", ...args]);
  return [
    code,
    ...JSON.parse(stdout).counters.map((row) =>
      [row.limiter, row.client, ...row.tiers.map((tier) => tier.used)].join(" "),
    ),
  ];
}

for (const [where, options, flags] of [
  ["one server", { url: redis.url }, ["--url", redis.url]],
  ["a cluster", { cluster: cluster.urls }, ["--url", cluster.urls[2]]],
  [
    "a sentinel's primary",
    { sentinel: { name: "main", nodes: watched.sentinel.url } },
    ["--sentinel", "main", "--url", watched.sentinel.url],
  ],
]) {
  test(`top, show and reset on ${where}`, async (t) => {
    const store = storeFor(t, options);
    const login = limiterOn(store, { name: "login", lockout: "1h" });
    const api = limiterOn(store, {
      name: "api",
      limits: [
        { window: "200d", max: 99, algorithm: "sliding-log" },
        { window: LONG, max: 99, algorithm: "token-bucket" },
      ],
    });
    await together(3000, (n) => login.consume({ ip: `10.0.${n >> 8}.${n & 255}` }));
    await login.consume({ ip: "10.0.0.9" }, { cost: 4 });
    for (const cost of [3, 3]) await login.consume({ ip: "203.0.113.7" }, { cost });
    await api.consume({ ip: "203.0.113.7" }, { cost: 7 });
    const both = ["api 203.0.113.7 7 7", "login 203.0.113.7 3"];
    assert.deepEqual(await counters("top", "--count", "2", ...flags), [0, ...both, "login 10.0.0.9 5"]);
    assert.deepEqual(await counters("show", " ::ffff:203.0.113.7 ", ...flags), [0, ...both]);
    await store.activity();
    assert.match(
      (await cli(["show", "203.0.113.7:443", ...flags])).stdout,
      /^login: would be refused by lock\n.* for (1h|59m\w*) more\.\n.*\n {2}300d +3 of 5 +\d+[dhms]\w*$/m,
    );
    assert.deepEqual(await counters("reset", "203.0.113.7", "--limiter", "login", ...flags), [0, both[1]]);
    assert.deepEqual(
      [
        (await login.peek({ ip: "203.0.113.7" })).remaining,
        (await api.peek({ ip: "203.0.113.7" })).remaining,
      ],
      [5, 92],
    );
    assert.deepEqual(await counters("show", "198.51.100.1", ...flags), [1]);
  });
}

test("a key is found as a person types it, and is never a pattern or an escape", async (t) => {
  const flags = ["--url", redis.url, "--prefix", "typed"];
  const [hashed, plain] = [true, false].map((hashKeys) =>
    limiterOn(storeFor(t, { url: redis.url, prefix: "typed", hashKeys }), {
      name: hashKeys ? "hashed" : "plain",
      ipv6Subnet: hashKeys ? 56 : 64,
    }),
  );
  for (const key of ["abc", "\x1b[2J\x9b*", "-x", { ip: "2001:db8:0:1::1" }])
    await Promise.all([hashed.consume(key), plain.consume(key)]);
  const digest = "ba7816bf8f01cfea414140de5dae2223";
  const networks = ["hashed 2001:db8::/56 1", "plain 2001:db8:0:1::/64 1"];
  for (const [typed, ...rows] of [
    ["abc\n", `hashed #${digest} 1`, "plain =abc 1"],
    [digest.toUpperCase(), `hashed #${digest} 1`],
    ["=abc", `hashed #${digest} 1`, "plain =abc 1"],
    ["[2001:DB8:0:1::9]:443", ...networks],
    ["2001:db8::/56", networks[0]],
    ["2001:db8::/32"],
    ["*"],
    ["a?c"],
  ]) {
    assert.deepEqual(await counters("show", typed, ...flags), [rows.length > 0 ? 0 : 1, ...rows], typed);
  }
  assert.equal((await counters("show", ...flags, "--", "-x")).length, 3);
  await redis.admin.rpush("typed:1.2.3.4:%1B%5B2J%C2%9B~1m.sl", Date.now());
  for (const json of [[], ["--json"]]) {
    const { stdout } = await cli(["top", ...json, ...flags]);
    assert.match(stdout, /1\.2\.3\.4/);
    assert.doesNotMatch(stdout, /[^\n -~]/);
  }
});

test("= makes a key of an address, for reset as for ban", async (t) => {
  const flags = ["--url", redis.url, "--prefix", "marked"];
  const limiter = limiterOn(storeFor(t, { url: redis.url, prefix: "marked" }), { name: "n" });
  await limiter.consume("10.0.0.1", { cost: 2 });
  await limiter.consume({ ip: "10.0.0.1" });
  const { rule } = JSON.parse((await cli(["ban", "=10.0.0.1", "--json", ...flags])).stdout);
  assert.deepEqual(await counters("reset", "=10.0.0.1", ...flags), [0, `n ${rule.client.id} 2`]);
  assert.deepEqual(await counters("show", "10.0.0.1", ...flags), [0, "n 10.0.0.1 1"]);
});

test("it scans, and touches nothing outside the prefix", async (t) => {
  for (const prefix of ["a*", "ab", "a*:sub"])
    await limiterOn(storeFor(t, { url: redis.url, prefix }), { name: "n" }).consume({ ip: "1.2.3.4" });
  await redis.admin.set("a*:1.2.3.4:notes", "kept");
  const keysCalls = await redis.calls("keys");
  const { code } = await cli(["reset", "1.2.3.4", "--prefix", "a*"], {
    env: { COOPER_CACHE_URL: redis.url },
  });
  assert.deepEqual([code, await redis.calls("keys")], [0, keysCalls]);
  const left = (await redis.admin.keys("a*")).map((key) => key.replace(/:n~.*/, "")).sort();
  assert.deepEqual(left, ["a*:1.2.3.4:notes", "a*:sub:1.2.3.4", "ab:1.2.3.4"]);
});

test("exit codes tell a wrong command line from a Redis that cannot be used", async () => {
  const dead = `redis://:hunter2@127.0.0.1:${await freePort()}`;
  for (const [args, code, message] of [
    [["--help"], 0, /Exit codes/],
    [["--version"], 0, /^\d+\.\d+\.\d+/],
    [[], 2, /No command/],
    [["tpo"], 2, /"tpo" is not a command/],
    [["unban", "a"], 2, /find its id with rules/],
    [["ban", "a", "1h"], 2, /--for 1h/],
    // The bad prefix is read next, so nothing connects even if the port is accepted.
    [["top", "--url", "6379", "--prefix", "{"], 2, /a port with no host/],
    [["show"], 2, /needs an address or a key/],
    [["top", "--frob"], 2, /--frob/],
    [["reset", "a", "--read-only", "--url", redis.url], 2, /reset does not take --read-only.*dashboard/],
    [["--timeout", "1h", "ban", "a", "--url", redis.url], 2, /ban does not take --timeout/],
    [["front", "--to", "4000", "--url", dead], 2, /front does not take --url/],
    [["run", "--limiter", "api"], 2, /--limiter/],
    [["top", "--count", "0", "--url", redis.url], 2, /--count/],
    [["top", `--url ${dead}`], 2, /a URL/],
    [["reset", "a", "--url", ""], 2, /--url is empty/],
    [["top", "--url", redis.url, "--limiter", "logn"], 0, /These do: api, login/],
    [["top"], 2, /COOPER_VALKEY_URL/],
    [["top", "--url", dead], 3, /cannot be reached/],
    [["top", "--json", "--url", dead], 3, /"error": "Redis at/],
  ]) {
    const ended = await cli(args);
    assert.equal(ended.code, code, String(args));
    assert.match(ended.stdout + ended.stderr, message);
    assert.doesNotMatch(ended.stdout + ended.stderr, /hunter2/);
  }
});

test("a password in the URL wins over REDISCLI_AUTH", async (t) => {
  const { port, stop } = await startRedis({ password: "right" });
  t.after(stop);
  for (const [login, REDISCLI_AUTH] of [
    [":right@", "wrong"],
    ["", "right"],
  ]) {
    assert.equal(
      (await cli(["top", "--url", `redis://${login}127.0.0.1:${port}`], { env: { REDISCLI_AUTH } })).code,
      0,
    );
  }
});
