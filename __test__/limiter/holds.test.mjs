// `concurrent` and `release`.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import {
  ALGORITHMS,
  admitted,
  capOn,
  codesIn,
  freshName,
  LONG,
  quickly,
  sleep,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script, startScript } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startCluster, startRedis, until } from "../support/servers.mjs";

const [redis, cluster] = await Promise.all([startRedis(), startCluster()]);
after(() => Promise.all([redis.stop(), cluster.stop()]));
const servers = [
  ["on Redis", { url: redis.url }],
  ["on a cluster", { cluster: cluster.urls }],
];
const free = async (limiter) => (await limiter.peek("k")).remaining;
const capIn = (store, options) =>
  `const limiter = createLimiter({ store: redisStore(${JSON.stringify({ timeout: "10s", ...store })}), ...${JSON.stringify(options)} });`;

for (const [where, options] of [["in memory"], ...servers]) {
  const open = (t) => (options ? storeFor(t, options) : memoryStore());
  describe(where, { concurrency: true }, () => {
    test("a slot is freed once, and only by its own decision", async (t) => {
      const limiter = capOn(open(t), { concurrent: 3 });
      const decisions = await together(5, () => limiter.consume("k"));
      assert.deepEqual([admitted(decisions), decisions[4].retryAfterMs], [3, 1000]);
      const [first] = decisions;
      assert.deepEqual(await Promise.all([{ ...first }, decisions[4], first, first].map(limiter.release)), [
        false,
        false,
        true,
        false,
      ]);
      const more = await together(2, () => limiter.consume("k"));
      assert.equal(admitted(more), 1);
      await Promise.all([...decisions, ...more].map(limiter.release));
      assert.equal(await free(limiter), 3);
    });

    test("a refusal for a slot starts no lockout, and neither refund nor reset ends a hold", async (t) => {
      const limiter = capOn(open(t), {
        limits: [{ window: LONG, max: 5 }, { concurrent: 1 }],
        lockout: "1h",
      });
      const left = async () => (await limiter.peek("k")).tiers.map((tier) => tier.remaining);
      const held = await limiter.consume("k");
      assert.equal((await limiter.consume("k")).retryAfterMs, 1000);
      assert.deepEqual(await left(), [4, 0]);
      await limiter.refund(held);
      assert.deepEqual(await left(), [5, 0]);
      await limiter.reset("k");
      assert.deepEqual(await left(), [5, 0]);
      await limiter.release(held);
      assert.deepEqual(await left(), [5, 1]);
    });

    test("a hold is renewed past its ttl", async (t) => {
      const limiter = capOn(open(t), { ttl: "400ms" });
      // A late renewal takes a lapsed hold back. So only a look soon after the ttl shows that one came in time.
      const seen = await quickly(600, async () => {
        const held = await limiter.consume("k");
        await sleep(420);
        const left = await free(limiter);
        const released = await limiter.release(held);
        return left === 0 && { released };
      });
      assert(seen.released);
    });
  });
}

for (const [where, options] of servers) {
  describe(`${where}, between processes`, { concurrency: true }, () => {
    test("three processes never pass the cap together", async () => {
      const shared = { name: freshName(), concurrent: 2 };
      const source = `${capIn(options, shared)}
        import { Redis } from "ioredis";
        const witness = new Redis(${redis.port}, "127.0.0.1"), key = "${shared.name}";
        await witness.incr(key + "ready");
        while ((await witness.get(key + "ready")) < 3) await new Promise((go) => setTimeout(go, 10));
        const work = async () => { const running = await witness.incr(key); await witness.decr(key); return running; };
        console.log(Math.max(...await Promise.all(Array.from({ length: 40 }, () => limiter.run("k", work)))));
        witness.disconnect();`;
      for (const { result } of await together(3, () => script(source, { packages: ["ioredis"] })))
        assert(result <= 2);
    });

    test("a killed holder's slot returns", async (t) => {
      const shared = { name: freshName(), concurrent: 1, ttl: "300ms" };
      const holder = startScript(
        `${capIn(options, shared)} globalThis.held = await limiter.consume("k"); setInterval(() => {}, 1000);`,
      );
      const limiter = capOn(storeFor(t, options), shared);
      await until(async () => (await free(limiter)) === 0);
      holder.child.kill("SIGKILL");
      assert(await limiter.run("k", () => true, { timeout: "20s" }));
    });

    test("a waiter sees a slot that another connection frees", async (t) => {
      const name = freshName();
      const [here, there] = ["10s", "11s"].map((timeout) =>
        capOn(storeFor(t, { ...options, timeout }), { name }),
      );
      const held = await there.consume("k");
      assert.equal((await here.consume("k")).allowed, false);
      await there.release(held);
      const mine = await here.consume("k");
      assert(mine.allowed);
      const waiting = there.run("k", () => true);
      await there.peek("k");
      await here.release(mine);
      assert(await waiting);
    });
  });
}

test("a dropped hold is warned of and lapses, and a kept one keeps no process alive", async () => {
  const source = `${capIn({ url: redis.url }, { name: "dropped", concurrent: 1, ttl: "150ms" })}
    await (async () => void (await limiter.consume("k")))();
    const timer = setInterval(gc, 10);
    globalThis.held = await limiter.wait("k", { timeout: "20s" });
    clearInterval(timer);
    console.log(held.allowed);`;
  const { result, stderr } = await script(source, { flags: ["--expose-gc"] });
  assert.deepEqual([result, codesIn(stderr)], [true, ["HOLD_DROPPED"]]);
});

test("close leaves a live hold to its ttl", async (t) => {
  const [store, name] = [storeFor(t, redis.url), freshName()];
  const limiter = capOn(store, { name });
  const held = await limiter.consume("k");
  await store.close();
  assert.deepEqual(
    [await limiter.release(held), await free(capOn(storeFor(t, redis.url), { name }))],
    [false, 0],
  );
});

test("through an outage", { concurrency: true }, async (t) => {
  stderrOf(t);
  /** `direct` sees what Redis holds, while `limiter` is cut off between `cut` and `mend`. */
  async function start(t, options) {
    const [proxy, name] = [await startProxy(redis.port), freshName()];
    t.after(proxy.stop);
    const [limiter, direct] = [proxy.url, redis.url].map((url) =>
      capOn(storeFor(t, url), { name, ttl: "5m", ...options }),
    );
    const cut = () =>
      Object.assign(proxy.hooks, { request: (_, link) => link.drop() && false }) && proxy.drop();
    return { proxy, limiter, direct, cut, mend: () => delete proxy.hooks.request };
  }
  await Promise.all([
    t.test("holds count here, and Redis learns of those that began and ended meanwhile", async (t) => {
      const { limiter, direct, cut, mend } = await start(t, { concurrent: 3 });
      const [kept, ...ended] = await together(3, () => limiter.consume("k"));
      cut();
      const refused = await limiter.consume("k");
      assert.deepEqual([refused.allowed, refused.source], [false, "outage"]);
      assert.deepEqual(await Promise.all(ended.map(limiter.release)), [false, false]);
      const begun = await limiter.consume("k");
      assert.deepEqual([begun.allowed, begun.remaining, await free(direct)], [true, 1, 0]);
      mend();
      await until(async () => (await free(direct)) === 1);
      await Promise.all([kept, begun].map(limiter.release));
      await until(async () => (await free(direct)) === 3);
    }),
    t.test('"allow" admits past the cap, and Redis learns of those holds too', async (t) => {
      const { limiter, direct, cut, mend } = await start(t, { onStoreError: "allow" });
      cut();
      const holds = await together(3, () => limiter.consume("k"));
      assert.equal(admitted(holds), 3);
      mend();
      await until(async () => (await free(direct)) === 0);
      await Promise.all(holds.map(limiter.release));
      await until(async () => (await free(direct)) === 1);
    }),
    t.test('"deny" refuses, and frees a slot that Redis gave but whose reply was lost', async (t) => {
      const { proxy, limiter, direct } = await start(t, { onStoreError: "deny" });
      await limiter.run("k", () => {});
      proxy.hooks.reply = (_, link) => link.drop() && false;
      const { allowed, source } = await limiter.consume("k");
      assert.deepEqual([allowed, source], [false, "outage"]);
      delete proxy.hooks.reply;
      await until(async () => (await free(direct)) === 1);
    }),
  ]);
});

test("only holds need more than the ACL of the first release", async (t) => {
  const stderr = stderrOf(t);
  const rule =
    "+eval +evalsha +time +get +set +setrange +del +incr +incrby +decrby +pexpire +llen +lindex +rpush +rpop +ltrim +lrem +select";
  const forHolds = "+zadd +zcount +zrem +zremrangebyscore +pttl";
  async function storeAs(username, rules) {
    await redis.admin.acl("SETUSER", username, "on", ">secret", "~cooper:rl:*", ...rules.split(" "));
    return storeFor(t, `redis://${username}:secret@127.0.0.1:${redis.port}`);
  }
  const [old, current] = [await storeAs("old", rule), await storeAs("current", `${rule} ${forHolds}`)];
  for (const algorithm of ALGORITHMS) {
    const tier = { window: LONG, max: 5, algorithm };
    const limiter = capOn(old, {
      limits: [
        { ...tier, unit: "tokens" },
        { ...tier, per: "user" },
      ],
      lockout: "manual",
    });
    const by = { user: "ann" };
    for (const tokens of [0, 9])
      assert(await limiter.settle(await limiter.wait("k", { cost: { tokens: 2 }, by }), { tokens }));
    await Promise.all([limiter.block("k", "1m"), limiter.reset("k", { by }), limiter.reset("k")]);
  }
  const limiter = capOn(current, { ttl: "150ms" });
  const before = await redis.calls("zadd");
  await limiter.run("k", () => until(async () => (await redis.calls("zadd")) > before + 1));
  assert.deepEqual([await redis.admin.acl("LOG"), stderr], [[], []]);

  assert.equal(await capOn(old, { name: "denied" }).run("k", ({ source }) => source), "outage");
  assert.match(stderr[0], /by its ACL/);
  assert.deepEqual(await redis.admin.keys("*denied*"), []);
});
