// What a process knows outlives the loss of Redis, and it is notified when Redis has lost one of its holds.
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  capOn,
  codesIn,
  freshName,
  gate,
  LONG,
  limiterOn,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script, startScript } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { otherProcess, PATIENT } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

test(
  "a user whose own tier refused her stays refused in an outage, though another was admitted",
  PATIENT,
  async (t) => {
    stderrOf(t);
    const redis = await started(t, startRedis());
    const limiter = limiterOn(storeFor(t, redis.url), {
      limits: [
        { window: LONG, max: 100 },
        { window: LONG, max: 1, per: "user" },
      ],
    });
    const check = async (user) => (await limiter.consume("k", { by: { user } })).allowed;
    assert.deepEqual([await check("ann"), await check("ann"), await check("bob")], [true, false, true]);
    await redis.stop();
    assert.deepEqual([await check("ann"), await check("eve"), await check("ann")], [false, true, false]);
  },
);

test(
  "after Redis restarts empty, a process writes its holds again before it takes new ones",
  PATIENT,
  async (t) => {
    stderrOf(t);
    const [redis, name, work] = [await started(t, startRedis()), freshName(), gate()];
    const policy = { name, concurrent: 2, ttl: "1h" };
    const limiter = capOn(storeFor(t, redis.url), policy);
    let begun = 0;
    const jobs = together(5, () => limiter.run("k", () => ++begun && work.wait()));
    await until(() => begun === 2);
    await redis.stop();
    await redis.start();
    try {
      const direct = capOn(otherProcess(t, redis), policy);
      await until(async () => (await direct.peek("k")).remaining === 0, "two holds in Redis");
      // Its answer follows those of the waiters' checks so far.
      await until(async () => (await limiter.peek("other")).source === "store");
      assert.equal(begun, 2);
    } finally {
      work.open();
      await jobs;
    }
    assert.equal(begun, 5);
  },
);

test("a holder that stalls past its ttl is warned once", PATIENT, async (t) => {
  const redis = await started(t, startRedis());
  const policy = { name: freshName(), concurrent: 1, ttl: "200ms" };
  const holder = startScript(`
    const store = redisStore({ url: "${redis.url}", timeout: "20s" });
    const limiter = createLimiter({ ...${JSON.stringify(policy)}, store });
    await limiter.run("k", () => new Promise((done) => process.stdin.on("end", done).resume()));`);
  t.after(() => holder.child.kill("SIGKILL"));
  const limiter = capOn(storeFor(t, redis.url), { ...policy, ttl: "1h" });
  const isHeld = async () => !(await limiter.peek("k")).allowed;
  await until(isHeld);
  for (let stalls = 0; stalls < 2; stalls++) {
    holder.child.kill("SIGSTOP");
    await limiter.run("k", () => {});
    holder.child.kill("SIGCONT");
    await until(isHeld, "the renewal that takes the slot back");
  }
  holder.child.stdin.end();
  const { code, stderr } = await holder.ended;
  assert.deepEqual([code, codesIn(stderr)], [0, ["HOLD_LOST"]]);
  assert(stderr.includes(policy.name), "the warning names the limiter");
});

test("in memory too, a renewal that finds its hold lapsed warns once", PATIENT, async () => {
  const source = `
    let now = Date.UTC(2030, 0, 1);
    const limiter = createLimiter({ name: "a", concurrent: 1, ttl: "100ms", store: memoryStore({ clock: () => now }) });
    const held = await limiter.consume("k");
    for (let stalls = 0; stalls < 2; stalls++) {
      now += 1000;
      while ((await limiter.peek("k")).allowed) await new Promise((go) => setTimeout(go, 5));
    }
    console.log(await limiter.release(held));`;
  const { result, stderr } = await script(source, { timeout: 20_000 });
  assert.deepEqual([result, codesIn(stderr)], [true, ["HOLD_LOST"]]);
});

test("a URL that names a database that does not exist writes to no other", PATIENT, async (t) => {
  const stderr = stderrOf(t);
  const redis = await started(t, startRedis());
  // With the script loaded, a batch that is sent too early would run.
  const warming = limiterOn(storeFor(t, redis.url));
  await together(3, (n) => warming.consume(n));
  await redis.admin.flushall();
  // The refusal of the database is slow to come, so that a batch that does not wait for it has time to leave.
  const proxy = await startProxy(redis.port, { reply: () => 200 });
  t.after(proxy.stop);
  const store = storeFor(t, `${proxy.url}/99`);
  const limiter = limiterOn(store);
  const sources = await together(3, async (n) => (await limiter.consume(n)).source);
  await store.close();
  assert.deepEqual([sources, await redis.admin.keys("*")], [["outage", "outage", "outage"], []]);
  assert.deepEqual(codesIn(stderr), ["STORE_DOWN"]);
});
