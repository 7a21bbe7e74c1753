// Tiers with `unit` and `per`.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { admitted, inTurn, LONG, limiterOn, storeFor, together } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { startCluster, startRedis, startTwemproxy } from "../support/servers.mjs";

const [redis, cluster, twemproxy] = await Promise.all([startRedis(), startCluster(), startTwemproxy()]);
after(() => Promise.all([redis.stop(), cluster.stop(), twemproxy.stop()]));

const PER_USER = { window: LONG, max: 2, per: "user" };
const GATEWAY = [
  { window: LONG, max: 9 },
  { window: LONG, max: 100, unit: "tokens" },
  PER_USER,
  { concurrent: 3 },
];
const ask = (user, tokens) => ({ cost: { tokens }, by: { user } });
const left = async (limiter, user, key = "k") =>
  (await limiter.peek(key, { by: { user } })).tiers.map((tier) => tier.remaining);

for (const [where, options] of [
  ["in memory"],
  ["on Redis, with plain keys", { url: redis.url, hashKeys: false }],
  ["on a cluster", { cluster: cluster.urls }],
  ["behind twemproxy", { url: twemproxy.url, sharded: true }],
]) {
  const open = (t) => (options ? storeFor(t, options) : memoryStore());
  describe(where, () => {
    test("all tiers are charged or none, and the decision tells them apart", async (t) => {
      const limiter = limiterOn(open(t), { limits: GATEWAY });
      const asks = [
        ask("ann", 10),
        ask("ann", 95),
        ask("ann", 10),
        ask("ann", 10),
        ask("bob", 5),
        ask("bob", 5),
      ];
      const decisions = await inTurn(asks.length, (n) => limiter.consume("k", asks[n]));
      assert.deepEqual(
        decisions.map(({ tiers }) => tiers.findIndex((tier) => tier.retryAfterMs > 0)),
        [-1, 1, -1, 2, -1, 3],
      );
      assert.deepEqual(
        decisions[0].tiers.map(({ unit, per, concurrent }) => unit ?? per ?? concurrent),
        [undefined, "tokens", "user", true],
      );
      assert.deepEqual(await left(limiter, "bob"), [6, 75, 1, 0]);
      await limiter.settle(decisions[4], { tokens: 50 });
      await limiter.refund(decisions[0]);
      await Promise.all(decisions.map(limiter.release));
      assert.deepEqual(await left(limiter, "ann"), [7, 40, 1, 3]);
    });

    test("parts share the whole key's budget, whichever tier comes first", async (t) => {
      const limiter = limiterOn(open(t), { limits: [PER_USER, { window: "200d", max: 9 }] });
      assert.equal(admitted(await together(30, (user) => limiter.consume("k", { by: { user } }))), 9);
    });

    test("no text in by reaches another counter", async (t) => {
      const limiter = limiterOn(open(t), { ...PER_USER, max: 1 });
      const texts = [
        "a",
        "A",
        " a",
        "a~b",
        "b",
        "a:1",
        "}",
        "{a}",
        "=a",
        "%61",
        "a\0",
        "\ud800",
        "\ufffd",
        "lock",
        "x".repeat(999),
      ];
      const pairs = texts.flatMap((key) => texts.map((user) => [key, { by: { user } }]));
      const round = async () => admitted(await Promise.all(pairs.map((pair) => limiter.consume(...pair))));
      assert.deepEqual([await round(), await round()], [pairs.length, 0]);
    });

    test("a part's refusal starts no lockout, and reset clears the whole key or the part that it names", async (t) => {
      const limiter = limiterOn(open(t), { limits: [{ window: LONG, max: 4 }, PER_USER], lockout: "1h" });
      const users = ["ann", "ann", "ann", "ann", "bob", "bob", "eve"];
      assert.equal(
        admitted(await inTurn(users.length, (n) => limiter.consume("k", { by: { user: users[n] } }))),
        4,
      );
      await limiter.reset("k", { by: { user: "ann" } });
      assert.equal((await limiter.peek("k", { by: { user: "ann" } })).allowed, false);
      await limiter.reset("k");
      assert.deepEqual(
        [await left(limiter, "ann"), await left(limiter, "bob")],
        [
          [4, 2],
          [4, 0],
        ],
      );
      assert((await limiter.consume("k", { by: { user: "ann" } })).allowed);
    });
  });
}

test("a missing or unknown part or unit is an error that names it", async () => {
  const limiter = limiterOn(memoryStore(), { limits: GATEWAY });
  const code = "ERR_RATE_LIMIT_INVALID_ARGUMENT";
  for (const [options, message] of [
    [{ cost: { tokens: 1 } }, /by\.user/],
    [ask("", 1), /by\.user/],
    [ask({}, 1), /by\.user/],
    [{ ...ask("ann", 1), by: { user: "ann", team: "a" } }, /"team"/],
    [{ by: { user: "ann" } }, /"tokens"/],
    [{ ...ask("ann", 1), cost: { tokens: 1, bytes: 1 } }, /"bytes"/],
  ]) {
    for (const method of ["consume", "wait"])
      await assert.rejects(limiter[method]("k", options), { code, message });
  }
  await assert.rejects(limiter.peek("k"), { code, message: /by\.user/ });
  await assert.rejects(limiter.reset("k", { by: { user: undefined } }), { code, message: /by\.user/ });
  await assert.rejects(limiter.consume("k", ask("x".repeat(70_000), 1)), /65,?536/);
  assert.deepEqual(await left(limiter, "ann"), [9, 100, 2, 3]);
});

test("the command line gives each part a row, resets one or all, and leaves holds", async (t) => {
  const limiter = limiterOn(storeFor(t, { url: redis.url, prefix: "cli", hashKeys: false }), {
    limits: GATEWAY,
  });
  const held = await Promise.all(["ann", "bob"].map((user) => limiter.consume("k", ask(user, 10))));
  const run = async (...args) => (await cli([...args, "--url", redis.url, "--prefix", "cli"])).stdout;
  const rows = JSON.parse(await run("show", "k", "--json")).counters.map(
    ({ client, tiers }) => `${client} ${tiers.map((tier) => tier.used).sort()}`,
  );
  assert.deepEqual(rows, ["=k 0,2,2,20", "=k user:=ann 0,0,0,1", "=k user:=bob 0,0,0,1"]);
  await run("reset", "=k user:=ann");
  assert.deepEqual(
    [await left(limiter, "ann"), await left(limiter, "bob")],
    [
      [7, 80, 2, 1],
      [7, 80, 1, 1],
    ],
  );
  assert.match(await run("reset", "k"), /Holds were left/);
  assert.deepEqual(await left(limiter, "bob"), [9, 100, 2, 1]);
  await Promise.all(held.map(limiter.release));
});
