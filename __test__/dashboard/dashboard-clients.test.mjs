// Looking a client up in the dashboard, and resetting it.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import { chargeInFormat3, weekInTokyo } from "../support/accounts.mjs";
import { call, serve, startCommand } from "../support/dashboard.mjs";
import { freshName, LONG, limiterOn, storeFor } from "../support/kit.mjs";
import { restrict, startCluster, startRedis, startSentinel } from "../support/servers.mjs";

const servers = await Promise.all([startRedis(), startRedis(), startCluster(), startSentinel()]);
const [redis, restricted, cluster, { sentinel }] = servers;
await restrict(restricted);
after(() => Promise.all(servers.map((server) => server.stop())));

const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const inRedis = (options) => (t) => storeFor(t, { prefix: freshName(), ...options });
const names = (rows) => rows.map(({ tier }) => tier).sort();

async function pageOn(t, store) {
  const url = await serve(t, dashboard({ store, authorize: () => true, author: () => "ann" }));
  return async (name, input) => (await call(url, name, input)).json;
}

for (const [where, open, hidden] of [
  ["in memory", () => memoryStore(), ["300d@user"]],
  ["on one server", inRedis({ url: redis.url }), []],
  ["on a cluster", inRedis({ cluster: cluster.urls }), []],
  ["behind Sentinel", inRedis({ sentinel: { name: "main", nodes: [sentinel.url] } }), []],
  ["under the released ACL", inRedis({ url: restricted.url, prefix: "cooper:rl" }), ["300d@user"]],
]) {
  test(`${where}, a client is looked up and reset by its id, and what was not reached is named`, async (t) => {
    const store = open(t);
    const limits = [
      { window: LONG, max: 5 },
      { name: "quota", period: "month", anchor: "2020-01-17", max: 9 },
      { window: LONG, max: 5, per: "user" },
    ];
    const [limiter, ask] = [limiterOn(store, { name: "api", limits }), await pageOn(t, store)];
    await limiter.consume("abc", { cost: 3, by: { user: "abc" } });
    const { rule } = await ask("add", { type: "ban", client: "abc", limiter: "api", replaces: null });
    const { conflict } = await ask("add", { type: "ban", client: "abc", limiter: "api", replaces: null });
    await store.rules.add({ type: "ban", client: "other" });
    const { verdicts, rules, history } = await ask("lookUp", { client: ABC, by: { user: "abc" } });
    assert.deepEqual(
      verdicts[0].tiers.map(({ name, used, limit }) => `${name}: ${used} of ${limit}`).sort(),
      ["300d: 3 of 5", "300d@user: 3 of 5", "quota: 3 of 9"],
    );
    const ids = [
      verdicts[0].refusedBy.rule,
      conflict.current,
      ...rules,
      ...history.map((change) => change.rule),
    ];
    assert.deepEqual(
      ids.map(({ id, author }) => [id, author]),
      Array(4).fill([rule.id, "ann"]),
    );
    await ask("lift", { id: rule.id });
    const { figures, history: all } = await ask("overview", { span: "15m" });
    assert.deepEqual(
      [figures.limiters[0].name, figures.cannotCount, all.rows[0].action],
      ["api", undefined, "lifted"],
    );

    const { parts, unread } = await ask("parts", { client: ABC });
    assert.deepEqual([names(unread), names([...parts, ...unread])], [hidden, ["300d@user"]]);
    const reset = async (only) => {
      const { unread, periodsLeft } = await ask("reset", { client: ABC, ...only });
      return [
        names(unread),
        periodsLeft,
        (await limiter.usage("abc", { by: { user: "abc" } })).map((tier) => tier.used),
      ];
    };
    assert.deepEqual(await reset({}), [hidden, ["quota"], [0, 3, 3 * hidden.length]]);
    assert.deepEqual(await reset({ tier: "quota" }), [[], [], [0, 0, 3 * hidden.length]]);
  });

  test(`${where}, a reset ends this process's remembered refusal, and voids an earlier refund`, async (t) => {
    const store = open(t);
    const [limiter, ask] = [limiterOn(store, { name: "plain" }), await pageOn(t, store)];
    for (const [key, client] of [
      ["abc", "abc"],
      [{ ip: "2001:db8::1" }, "2001:db8::9"],
    ]) {
      const first = await limiter.consume(key, { cost: 5 });
      assert.equal((await limiter.consume(key)).allowed, false);
      assert.deepEqual(names((await ask("reset", { client })).cleared), ["300d"]);
      assert.equal((await limiter.consume(key, { cost: 3 })).allowed, true);
      await limiter.refund(first);
      assert.equal((await limiter.usage(key))[0].used, 3);
    }
  });
}

test("each part's quota has one row with format 3's count, and a reset clears both", async (t) => {
  const [store, { tier, label, ends }] = [storeFor(t, { url: redis.url, hashKeys: false }), weekInTokyo()];
  const limiter = limiterOn(store, { name: "api", limits: [{ ...tier, name: "seat", per: "user" }] });
  const ask = await pageOn(t, store);
  await chargeInFormat3(redis.admin, `cooper:rl:{=acme}:api~seat=week@user~=ann:${label}`, 40, ends);
  for (const user of ["ann", "bob"]) await limiter.consume("acme", { cost: 3, by: { user } });
  const rows = async () =>
    (await ask("parts", { client: "acme" })).parts.map(({ part, used }) => `${part} ${used}`);
  assert.deepEqual((await rows()).sort(), ["user:=ann 43", "user:=bob 3"]);
  await ask("reset", { client: "acme", tier: "seat" });
  assert.deepEqual(await rows(), []);
  assert.equal((await limiter.consume("acme", { by: { user: "ann" } })).remaining, 99);
});

const QUOTA_AND_RATE = [
  { window: LONG, max: 5 },
  { name: "quota", period: "month", max: 9 },
];

for (const [where, open, clients] of [
  ["in memory", () => memoryStore(), ["abc", ABC]],
  ["with hashKeys: false", inRedis({ url: redis.url, hashKeys: false }), ["abc", "=abc", ABC]],
  ["with activity: false", inRedis({ url: redis.url, activity: false }), ["abc", ABC]],
  ["with neither", inRedis({ url: redis.url, activity: false, hashKeys: false }), ["abc"]],
]) {
  test(`${where}, a client and its quota are reset by each name that the page may have for it`, async (t) => {
    const store = open(t);
    const [limiter, ask] = [
      limiterOn(store, { name: "api", limits: QUOTA_AND_RATE }),
      await pageOn(t, store),
    ];
    for (const client of clients) {
      await limiter.consume("abc", { cost: 3 });
      const { id, isSeen } = await ask("lookUp", { client });
      const cleared = [
        await ask("reset", { client }),
        await ask("reset", { client, limiter: "api", tier: "quota" }),
      ];
      assert.deepEqual(
        [
          id,
          isSeen,
          cleared.map((each) => names(each.cleared)),
          (await limiter.usage("abc")).map((tier) => tier.used),
        ],
        [ABC, true, [["300d"], ["quota"]], [0, 0]],
      );
    }
  });
}

test("it says when it cannot find counts: with no limiter known, or with only the id of a key that is stored as text", async (t) => {
  const prefix = freshName();
  const store = storeFor(t, { url: redis.url, prefix, activity: false, hashKeys: false });
  await limiterOn(store, { name: "api" }).consume("abc");
  const { origin, bearer } = await startCommand(t, ["--url", redis.url, "--prefix", prefix]);
  const ask = await pageOn(t, store);
  for (const name of ["lookUp", "reset"]) {
    assert.equal((await call(origin, name, { client: "abc" }, bearer)).json.blindness, "noLimiters");
    assert.equal((await ask(name, { client: ABC })).blindness, "needsKey");
  }
});
