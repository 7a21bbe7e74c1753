// Looking a client up in the dashboard, and resetting it.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import { chargeInFormat3, weekInTokyo } from "../support/accounts.mjs";
import { call, serve } from "../support/dashboard.mjs";
import { freshName, LONG, limiterOn, storeFor } from "../support/kit.mjs";
import { startCluster, startRedis } from "../support/servers.mjs";

const [redis, cluster] = await Promise.all([
  startRedis({ config: ["user blind on >secret ~* +@all -scan"] }),
  startCluster(),
]);
after(() => Promise.all([redis.stop(), cluster.stop()]));

const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const inRedis = (options) => (t) => storeFor(t, { prefix: freshName(), ...options });
const names = (rows) => rows.map(({ tier }) => tier).sort();

async function pageOn(t, store) {
  const url = await serve(t, dashboard({ store, authorize: () => true }));
  return async (name, input) => (await call(url, name, input)).json;
}

for (const [where, open, hidden] of [
  ["in memory", () => memoryStore(), ["300d@user"]],
  ["on one server", inRedis({ url: redis.url }), []],
  ["on a cluster", inRedis({ cluster: cluster.urls }), []],
  [
    "without SCAN",
    inRedis({ url: redis.url, username: "blind", password: "secret" }),
    ["300d@user", "quota"],
  ],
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
    const rule = await store.rules.add({ type: "ban", client: "abc" });
    await store.rules.add({ type: "ban", client: "other" });
    const { tiers, unread, rules } = await ask("lookUp", { client: ABC });
    assert.deepEqual(
      tiers.map(({ tier, used }) => `${tier} ${used}`).sort(),
      ["300d", "300d@user", "quota"].filter((tier) => !hidden.includes(tier)).map((tier) => `${tier} 3`),
    );
    assert.deepEqual([names(unread), rules.map(({ id }) => id)], [hidden, [rule.id]]);
    const reset = async (only) => [
      names((await ask("reset", { client: ABC, ...only })).unread),
      (await limiter.usage("abc", { by: { user: "abc" } })).map((tier) => tier.used),
    ];
    const [part, quota] = ["300d@user", "quota"].map((tier) => hidden.filter((each) => each === tier));
    assert.deepEqual(await reset({}), [part, [0, 3, 3 * part.length]]);
    assert.deepEqual(await reset({ tier: "quota" }), [quota, [0, 3 * quota.length, 3 * part.length]]);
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
    (await ask("lookUp", { client: "acme" })).tiers.map(({ part, used }) => `${part} ${used}`);
  assert.deepEqual((await rows()).sort(), ["user:=ann 43", "user:=bob 3"]);
  await ask("reset", { client: "acme", tier: "seat" });
  assert.deepEqual(await rows(), []);
  assert.equal((await limiter.consume("acme", { by: { user: "ann" } })).remaining, 99);
});
