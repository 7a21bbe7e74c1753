// These vectors are the lines and markers of docs/internals/stored-format.md.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { LONG, LONG_MS, storeFor } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const bucket = Math.floor(Date.now() / LONG_MS);
const ip = { ip: "203.0.113.7" };
const rate = { window: LONG, max: 5 };
const doubles = (...numbers) => Buffer.from(Float64Array.from(numbers).buffer).swap64();
const numbersIn = (bytes) => Array.from({ length: bytes.length / 8 }, (_, n) => bytes.readDoubleBE(n * 8));
const keysOf = (kind) => redis.admin.keys(`cooper:rl:${kind}:*`);
const limiterWith = (t, options) =>
  createLimiter({ store: storeFor(t, { url: redis.url, hashKeys: false }), ...options });

for (const [options, ask, costs, key] of [
  [{ name: "plain", ...rate }, { cost: 3 }, [3], `{cooper:rl:203.0.113.7:plain~300d:${bucket}}`],
  [{ name: "cap", concurrent: 1 }, {}, [1], "{cooper:rl:203.0.113.7:cap~concurrent}"],
  [
    { name: "tiers", limits: [{ concurrent: 1 }, rate] },
    { cost: 2 },
    [2, 1],
    "{203.0.113.7}:tiers~300d+concurrent~300d:0",
  ],
  [
    { name: "part", limits: [rate, { concurrent: 1, per: "user" }] },
    { by: { user: "ann" } },
    [1, 1],
    "{203.0.113.7}:part~300d+concurrent@user~concurrent@user~=ann",
  ],
]) {
  test(`a refused waiter takes a place in cooper:rl:turns:${key}, and gives it up when it leaves`, async (t) => {
    const [limiter, controller, start] = [limiterWith(t, options), new AbortController(), Date.now()];
    const first = await limiter.wait(ip, ask);
    assert.deepEqual(await keysOf("turns"), []);
    const second = assert.rejects(limiter.wait(ip, { ...ask, signal: controller.signal }));
    const line = `cooper:rl:turns:${key}`;
    const [process, lapses, since, ...rest] = numbersIn(await until(() => redis.admin.getBuffer(line)));
    assert(Number.isInteger(process) && process < 2 ** 52 && start <= since && since < lapses);
    assert.deepEqual(rest, [0, 1, ...costs]);
    await until(async () => (await redis.admin.pttl(line)) > 0);
    controller.abort();
    await second;
    await until(async () => (await keysOf("turns")).length === 0);
    await limiter.release(first);
  });
}

test("a stored place keeps room from waiters and not from consume, until it lapses", async (t) => {
  const [limiter, now] = [limiterWith(t, { name: "kept", ...rate }), Date.now()];
  const line = `cooper:rl:turns:{cooper:rl:203.0.113.7:kept~300d:${bucket}}`;
  const place = (lapses) => redis.admin.set(line, doubles(7, lapses, now - 1000, 0, 1, 3));
  const waits = async () => (await limiter.wait(ip, { timeout: "0ms" })).allowed;
  await place(now + 600_000);
  assert.deepEqual([await waits(), await waits(), await waits()], [true, true, false]);
  assert((await limiter.consume(ip, { cost: 0 })).allowed);
  await place(now - 1);
  assert(await waits());
});

test("a share leaves a marker, and another process's marker makes a refusal advise a second", async (t) => {
  const limiter = limiterWith(t, { name: "api", window: LONG, max: 1e6, lease: true });
  const marker = (client) => `cooper:rl:shares:{cooper:rl:${client}:api~300d:${bucket}}`;
  const [value, ttl] = await until(async () => {
    while ((await limiter.consume(ip)).source !== "lease");
    const read = await redis.admin.multi().get(marker(ip.ip)).pttl(marker(ip.ip)).exec();
    return read[0][1] && read.map(([, result]) => result);
  });
  assert.match(value, /^0e\d+$/);
  assert(ttl > 0 && ttl <= 1500);
  for (const [key, holder] of [["one", "0e7"], ["several", "0"], ["none"]]) {
    if (holder) await redis.admin.set(marker(`=${key}`), holder);
    await limiter.consume(key, { cost: 1e6 });
    assert.equal((await limiter.consume(key)).retryAfterMs <= 1000, holder !== undefined, key);
  }
});

test("the command line takes lines and markers for no counters, and clear() deletes them", async (t) => {
  for (const kind of ["turns", "shares"]) {
    await redis.admin.set(`cooper:rl:${kind}:{cooper:rl:203.0.113.7:a~300d:${bucket}}`, "1");
    await redis.admin.set(`cooper:rl:${kind}:{203.0.113.7}:a~300d+manual~300d:0`, "1");
  }
  assert.deepEqual(JSON.parse((await cli(["top", "--json", "--url", redis.url])).stdout).counters, []);
  await storeFor(t, redis.url).clear();
  assert.equal(await redis.admin.dbsize(), 0);
});
