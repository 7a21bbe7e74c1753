// These vectors are the stored format of docs/internals/stored-format.md. What a release stored, every later one reads.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { ALGORITHMS, LONG_MS, limiterOn, storeFor } from "../support/kit.mjs";
import { startScript } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const bucket = Math.floor(Date.now() / LONG_MS);
const doubles = (...numbers) => Buffer.from(Float64Array.from(numbers).buffer).swap64();
const ip = { ip: "203.0.113.7" };
const plain = { hashKeys: false };
const tiers = [
  { window: "300d", max: 5 },
  { window: "90m", max: 5, algorithm: "token-bucket" },
];

for (const [key, options, storeOptions, ...expected] of [
  [ip, {}, {}, `cooper:rl:203.0.113.7:v~300d:${bucket}`],
  [{ ip: "[2001:DB8:0:1ff::1]:443" }, {}, {}, `cooper:rl:2001:db8:0:100::/56:v~300d:${bucket}`],
  [{ ip: "junk" }, { window: "7200h" }, { prefix: "shop:" }, `shop:unknown:v~300d:${bucket}`],
  ["abc", {}, {}, `cooper:rl:#ba7816bf8f01cfea414140de5dae2223:v~300d:${bucket}`],
  ["a@b.c {é}:\n\ud800", {}, plain, `cooper:rl:=a@b.c%20%7B%C3%A9%7D%3A%0A%ED%A0%80:v~300d:${bucket}`],
  ["a".repeat(64), {}, plain, `cooper:rl:=${"a".repeat(64)}:v~300d:${bucket}`],
  ["a".repeat(65), {}, plain, `cooper:rl:#635361c48bb9eab14198e76ea8ab7f1a:v~300d:${bucket}`],
  [ip, { name: "@a b:~/é" }, {}, `cooper:rl:203.0.113.7:%40a%20b%3A%7E/%C3%A9~300d:${bucket}`],
  [ip, { name: "sw", window: "1m", algorithm: "sliding-window" }, {}, "cooper:rl:203.0.113.7:sw~1m.sw"],
  [ip, { name: "sl", window: "90.5s", algorithm: "sliding-log" }, {}, "cooper:rl:203.0.113.7:sl~90500ms.sl"],
  [ip, { name: "fr", window: "1m", algorithm: "first-request-window" }, {}, "cooper:rl:203.0.113.7:fr~1m.fr"],
  [
    ip,
    { lockout: ["30m", "240m", "1d"] },
    {},
    `cooper:rl:{203.0.113.7}:v~300d+lock30m-4h-1d~300d:${bucket}`,
    "cooper:rl:{203.0.113.7}:v~300d+lock30m-4h-1d~lock",
  ],
  [
    ip,
    { name: "api", limits: tiers, lockout: "15m" },
    {},
    `cooper:rl:{203.0.113.7}:api~90m.tb+300d+lock15m~300d:${bucket}`,
    "cooper:rl:{203.0.113.7}:api~90m.tb+300d+lock15m~90m.tb",
    "cooper:rl:{203.0.113.7}:api~90m.tb+300d+lock15m~lock",
  ],
]) {
  test(`it writes ${expected[0]}, with a TTL`, async (t) => {
    const limiter = limiterOn(storeFor(t, { url: redis.url, ...storeOptions }), { name: "v", ...options });
    for (const cost of [5, 1]) await limiter.consume(key, { cost });
    assert.deepEqual((await redis.counters()).sort(), expected);
    for (const name of expected) assert((await redis.admin.pttl(name)) > 0, name);
  });
}

const gateway = "cooper:rl:{203.0.113.7}:gateway~300d+300d.sl/tokens@user+concurrent+manual";
for (const [options, ask, storeOptions, ...expected] of [
  [{ name: "cap", concurrent: 1, ttl: "1m" }, {}, {}, "cooper:rl:203.0.113.7:cap~concurrent"],
  [
    { name: "each", concurrent: 1, per: "user" },
    { by: { user: "a b" } },
    plain,
    "cooper:rl:{203.0.113.7}:each~concurrent@user~concurrent@user~=a%20b",
  ],
  [
    { name: "unit", window: "300d", max: 5, unit: "tokens" },
    { cost: { tokens: 2 } },
    {},
    `cooper:rl:203.0.113.7:unit~300d/tokens:${bucket}`,
  ],
  [
    { name: "part", window: "300d", max: 5, per: "user" },
    { by: { user: "abc" } },
    {},
    `cooper:rl:{203.0.113.7}:part~300d@user~300d@user~#ba7816bf8f01cfea414140de5dae2223:${bucket}`,
  ],
  [
    {
      name: "gateway",
      lockout: "manual",
      limits: [
        { concurrent: 2 },
        tiers[0],
        { ...tiers[0], unit: "tokens", per: "user", algorithm: "sliding-log" },
      ],
    },
    { cost: { tokens: 1 }, by: { user: "ann" } },
    plain,
    `${gateway}~300d.sl/tokens@user~=ann`,
    `${gateway}~300d:${bucket}`,
    `${gateway}~concurrent`,
    `${gateway}~lock`,
  ],
]) {
  test(`it writes ${expected[0]}, with a TTL`, async (t) => {
    const limiter = createLimiter({ store: storeFor(t, { url: redis.url, ...storeOptions }), ...options });
    async function look() {
      if (options.lockout) await limiter.block(ip, "1m");
      assert.deepEqual((await redis.counters()).sort(), expected);
      for (const name of expected) assert((await redis.admin.pttl(name)) > 0, name);
    }
    await limiter.run(ip, look, ask);
  });
}

test("holds are a sorted set of decimal ids, scored by when each ends", async (t) => {
  const [key, before] = ["cooper:rl:203.0.113.7:cap~concurrent", Date.now()];
  await redis.admin.zadd(key, before - 1, "1", before + 600_000, "2");
  const limiter = createLimiter({ name: "cap", store: storeFor(t, redis.url), concurrent: 3, ttl: "1m" });
  const held = await limiter.consume(ip);
  const [id, ends, ...others] = await redis.admin.zrange(key, 0, -1, "WITHSCORES");
  assert.deepEqual([held.remaining, others], [1, ["2", String(before + 600_000)]]);
  assert.match(id, /^\d+$/);
  assert(ends >= before + 60_000 && ends <= Date.now() + 60_000);
  await limiter.release(held);
  assert.deepEqual(await redis.admin.zrange(key, 0, -1), ["2"]);
});

test("a plain limiter stores one number, whether it waits, runs or settles into debt", async (t) => {
  const limiter = limiterOn(storeFor(t, redis.url), { name: "one" });
  await limiter.run(ip, (decision) => limiter.settle(decision, 8));
  const key = `cooper:rl:203.0.113.7:one~300d:${bucket}`;
  assert.deepEqual([await redis.counters(), await redis.admin.get(key)], [[key], "8"]);
});

test("it reads each algorithm's stored value", async (t) => {
  const [now, key] = [Date.now(), (scope) => `cooper:rl:203.0.113.7:${scope}`];
  await redis.admin.set(key(`fixed-window~300d:${bucket}`), "2");
  await redis.admin.set(key("sliding-window~300d.sw"), doubles(bucket, 1, 1));
  await redis.admin.rpush(key("sliding-log~300d.sl"), now - LONG_MS, now - 5, now - 5);
  await redis.admin.set(key("token-bucket~300d.tb"), doubles(now - LONG_MS / 5, 3, 0, 5, now + LONG_MS));
  await redis.admin.set(key("first-request-window~300d.fr"), doubles(2, now + 50_000));
  await redis.admin.set("cooper:rl:{203.0.113.7}:locked~300d+lock1m~lock", now + 50_000);
  await redis.admin.set("cooper:rl:{203.0.113.7}:list~1m+lock1m-1h-1d~lock", `${now - 50_000} 1 0`);
  const store = storeFor(t, redis.url);
  for (const algorithm of ALGORITHMS) {
    assert.equal(
      (await limiterOn(store, { name: algorithm, algorithm }).consume(ip)).remaining,
      2,
      algorithm,
    );
  }
  const { retryAfterMs } = await limiterOn(store, { name: "locked", lockout: "1m" }).consume(ip);
  assert(retryAfterMs > 30_000 && retryAfterMs <= 50_000);
  const list = limiterOn(store, { name: "list", window: "1m", lockout: ["1m", "1h", "1d"] });
  assert.equal((await list.consume(ip, { cost: 6 })).resetMs, 3_600_000);
});

test("the key ends with its window even if the process is killed after one request", async () => {
  const source = `await createLimiter({ name: "k", window: "300d", max: 5 }).consume("a"); process.kill(process.pid, "SIGKILL");`;
  await startScript(source, { env: { COOPER_VALKEY_URL: redis.url } }).ended;
  const key = await until(async () => (await redis.counters())[0]);
  assert(Math.abs(Date.now() + (await redis.admin.pttl(key)) - (bucket + 1) * LONG_MS) < 2000);
});

test("a deploy that changes the algorithm, the window or the lockout meets none of the old keys", async (t) => {
  t.mock.method(console, "error", () => {});
  const store = storeFor(t, redis.url);
  for (const algorithm of ALGORITHMS) {
    for (const change of [{}, { window: "200d" }, { lockout: "1m" }]) {
      const { source, remaining } = await limiterOn(store, { name: "deploy", algorithm, ...change }).consume(
        "a",
      );
      assert.deepEqual([source, remaining], ["store", 4]);
    }
  }
});
