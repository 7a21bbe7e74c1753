// The promises that one process keeps by itself: a full store, a failing addon, and who counts as one client.
import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";
import { memoryStore, rateLimit } from "cooper-rate-limit";
import {
  codesIn,
  freshName,
  inTurn,
  LONG,
  limiterOn,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { cli, root, script } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

test("a memory store that is full of spent keys limits newcomers, and warns once", async () => {
  // In a process of its own, where the warning has not been given yet.
  const { result, stderr } = await script(`
    const limiter = createLimiter({ name: "a", window: "300d", max: 5, store: memoryStore({ maxKeys: 1000 }) });
    for (let n = 0; n < 1000; n++) await limiter.consume("spent" + n, { cost: 5 });
    const passed = [0, 0];
    for (let n = 0; n < 1000; n++) passed[n % 2] += (await limiter.consume("new" + (n % 2))).allowed;
    console.log(JSON.stringify(passed));`);
  assert.deepEqual([result, codesIn(stderr)], [[5, 5], ["STORE_FULL"]]);
});

test("a 30-day block outlasts a flood of keys that each go over their limit", async (t) => {
  stderrOf(t);
  for (const window of ["1h", LONG]) {
    const store = memoryStore({ maxKeys: 1000 });
    const limiter = limiterOn(store, { window, max: 1, lockout: "15m" });
    await limiter.block("blocked", "30d");
    await inTurn(20_000, (n) => together(2, () => limiter.consume(`k${n}`)));
    const { allowed, retryAfterMs } = await limiter.consume("blocked");
    assert.deepEqual(
      [allowed, retryAfterMs > 29 * 86_400_000, store.stats().localKeys <= 1000],
      [false, true, true],
      window,
    );
  }
});

test("closing a memory store frees its memory, with no collection", async () => {
  const { result } = await script(`
    const rss = () => process.memoryUsage.rss() / 2 ** 20;
    const before = rss();
    let made = 0;
    for (; made < 10_000 && rss() - before < 150; made++) {
      const store = memoryStore();
      await createLimiter({ name: "a", window: "1m", max: 5, store }).consume("a");
      await store.close();
    }
    console.log(made);`);
  assert.equal(result, 10_000, `it had grown by 150 MB after ${result} stores`);
});

/** Makes the next call into the addon throw whenever `failNext` is set. */
const FAILING_ADDON = `
  import { createRequire } from "node:module";
  const { Channel } = createRequire(import.meta.url)(${JSON.stringify(join(root, "native/binding.js"))});
  const { exchanger } = Channel.prototype;
  let failNext = false;
  Channel.prototype.exchanger = function (...args) {
    const exchange = exchanger.apply(this, args);
    return (...args) => {
      if (!failNext) return exchange(...args);
      failNext = false;
      throw new Error("the addon failed");
    };
  };`;

for (const [where, store] of [
  ["memory", "memoryStore()"],
  ["Redis", `redisStore({ url: "${redis.url}", timeout: "10s" })`],
]) {
  test(`on ${where}, a native call that throws rejects its checks, and the store goes on and closes`, async () => {
    const { result } = await script(
      `${FAILING_ADDON}
      const store = ${store}, limiter = createLimiter({ name: "failing", window: "300d", max: 5, store });
      await limiter.consume("first");
      // On Redis this one is in flight when the call fails. It must settle, either way.
      const earlier = limiter.consume("earlier").catch(() => {});
      await null;
      const failed = await Promise.allSettled([1, 2, 3].map(() => ((failNext = true), limiter.consume("failed"))));
      await earlier;
      const later = await Promise.all([1, 2, 3, 4].map(() => limiter.consume("later")));
      await store.close();
      console.log(JSON.stringify([failed.map(({ status }) => status), later.map(({ remaining }) => remaining), store.stats().pending]));`,
      { timeout: 8000 },
    );
    assert.deepEqual(result, [["rejected", "rejected", "rejected"], [4, 3, 2, 1], 0]);
  });
}

/** 192.0.2.1 and 192.0.2.2 in each form that carries an IPv4 client. */
const CARRIERS = {
  NAT64: ["64:ff9b::c000:201", "64:ff9b::c000:202"],
  "IPv4-compatible": ["::192.0.2.1", "::192.0.2.2"],
  Teredo: ["2001:0:4136:e378:8000:63bf:3fff:fdfe", "2001:0:4136:e378:8000:63bf:3fff:fdfd"],
  "6to4": ["2002:c000:201:ff00::9", "2002:c000:202::1"],
};

async function isOneClient(first, second) {
  const limiter = limiterOn(memoryStore(), { max: 1 });
  await limiter.consume({ ip: first });
  return !(await limiter.consume({ ip: second })).allowed;
}

for (const [form, [one, two]] of Object.entries(CARRIERS)) {
  test(`${form}: the client is the IPv4 address inside, on the command line too`, async (t) => {
    assert.deepEqual([await isOneClient(one, "192.0.2.1"), await isOneClient(one, two)], [true, false]);
    const prefix = freshName();
    await limiterOn(storeFor(t, { url: redis.url, prefix })).consume({ ip: one });
    for (const typed of [one, "192.0.2.1"]) {
      const { stdout } = await cli(["show", typed, "--json", "--url", redis.url, "--prefix", prefix]);
      assert.deepEqual(
        JSON.parse(stdout).counters.map(({ client }) => client),
        ["192.0.2.1"],
        typed,
      );
    }
  });
}

test("no other IPv6 address counts as an IPv4 one", async () => {
  for (const [address, lookalike, neighbour] of [
    ["::", "0.0.0.0", "::1"],
    ["::1", "0.0.0.1", "::"],
    ["64:ff9b:1::c000:201", "192.0.2.1", "64:ff9b:1::c000:202"],
    ["64:ff9b::1:c000:201", "192.0.2.1", "64:ff9b::1:c000:202"],
    ["::ffff:0:192.0.2.1", "192.0.2.1", "::ffff:0:192.0.2.2"],
    ["2001:db8::5efe:192.0.2.1", "192.0.2.1", "2001:db8::5efe:192.0.2.2"],
    ["2001:1::3fff:fdfe", "192.0.2.1", "2001:1::3fff:fdfd"],
  ]) {
    assert.deepEqual(
      [await isOneClient(address, lookalike), await isOneClient(address, neighbour)],
      [false, true],
      address,
    );
  }
});

test("trustProxy and skip do not take an IPv6 address for the IPv4 one inside", async (t) => {
  stderrOf(t);
  const seen = [];
  const limit = rateLimit({
    name: freshName(),
    window: LONG,
    max: 5,
    store: memoryStore(),
    trustProxy: ["192.0.2.0/24"],
    skip: (_, ip) => seen.push(ip) > 0,
  });
  const hops = ["192.0.2.1", ...Object.values(CARRIERS).map(([one]) => one)];
  for (const hop of hops) {
    const ip = `203.0.113.7, ${hop}`;
    await limit({ ip, headers: { "x-forwarded-for": ip } }, () => {});
  }
  // Only the plain address is a trusted proxy. Each of the others is the client, as it came.
  const canonical = (ip) => (ip.includes(":") ? new URL(`http://[${ip}]`).hostname : ip);
  assert.deepEqual(seen.map(canonical), ["203.0.113.7", ...hops.slice(1)].map(canonical));
});
