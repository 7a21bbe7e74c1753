// Under load only checks are shed, and one that is shed keeps no slot.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import {
  admitted,
  capOn,
  freshName,
  gate,
  LONG,
  limiterOn,
  sleep,
  sourcesOf,
  stderrOf,
  together,
} from "../support/kit.mjs";
import { behindProxy, otherProcess, PATIENT } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

/** One limiter with this tier, a slot and a manual lockout: on `store`, and in a process with no proxy in its way. */
function inTwoProcesses(t, store, tier) {
  const policy = { name: freshName(), limits: [tier, { concurrent: 1, ttl: "1h" }], lockout: "manual" };
  return {
    name: policy.name,
    limiter: limiterOn(store, policy),
    direct: limiterOn(otherProcess(t, redis), policy),
  };
}

/** `change` settles, releases, resets and blocks. `inRedis` tells which of those another process sees. */
async function changesOn(t, store) {
  const { limiter, direct } = inTwoProcesses(t, store, {
    window: LONG,
    max: 1e6,
    algorithm: "sliding-window",
  });
  const held = await limiter.consume("k");
  await limiter.consume("spent", { cost: 500 }).then(limiter.release);
  const change = () =>
    Promise.all([
      limiter.settle(held, 1000),
      limiter.release(held),
      limiter.reset("spent"),
      limiter.block("blocked", "1h"),
    ]);
  async function inRedis() {
    const [own, spent, blocked] = await Promise.all(["k", "spent", "blocked"].map((key) => direct.peek(key)));
    return {
      settled: own.tiers[0].remaining === 1e6 - 1000,
      released: own.tiers[1].remaining === 1,
      reset: spent.tiers[0].remaining === 1e6,
      blocked: !blocked.allowed,
    };
  }
  return { change, inRedis };
}

test("a settlement, release, reset and block get past a full queue", PATIENT, async (t) => {
  const { store, holdReplies } = await behindProxy(t, redis, { timeout: "25s" });
  const [{ change, inRedis }, flooded] = [await changesOn(t, store), limiterOn(store)];
  const replies = holdReplies();
  const flood = Array.from({ length: 100_100 }, () => flooded.consume("k"));
  assert.equal((await flood.at(-1)).source, "overload");
  const told = change();
  replies.open();
  await Promise.all(flood);
  assert.deepEqual(
    [await told, await inRedis()],
    [[true, true, true, true], { settled: true, released: true, reset: true, blocked: true }],
  );
});

test(
  "a block, settlement and release reach a distant Redis behind a backlog on their key",
  PATIENT,
  async (t) => {
    const { proxy, store } = await behindProxy(t, redis, { timeout: "2s" });
    const { name, limiter, direct } = inTwoProcesses(t, store, {
      window: LONG,
      max: 10_000,
      algorithm: "sliding-log",
    });
    const held = await limiter.consume("k");
    proxy.hooks.reply = () => 350;
    // Checks this expensive are sent a few at a time. The slot refuses them, so they cost Redis little.
    const flood = together(8000, (n) => limiter.consume("k", { cost: 9000 + (n % 2) }));
    const told = Promise.all([limiter.block("k", "1h"), limiter.settle(held, 1000), limiter.release(held)]);
    // Those that are shed once the block is known are refused by it.
    assert(sourcesOf(await flood).some((source) => source === "overload" || source === "cache"));
    await told;
    const [log, lock, slots] = await Promise.all(
      [".sl", "~lock", "~concurrent"].map((end) => redis.admin.keys(`*:${name}~*${end}`)),
    );
    assert.deepEqual(
      [await redis.admin.llen(log[0]), lock.length, slots, (await direct.peek("k")).allowed],
      [1000, 1, [], false],
    );
  },
);

test("a slot that Redis gave to a check that was then shed is released", PATIENT, async (t) => {
  stderrOf(t);
  const { limiter, slots, kept } = await until(async () => {
    const [{ proxy, store }, name] = [await behindProxy(t, redis, { timeout: "2s" }), freshName()];
    const limiter = capOn(store, { name, ttl: "1h", onStoreError: "deny" });
    const slots = async () => (await redis.admin.keys(`*:${name}~*`)).length;
    await limiter.run("k", () => {});
    // These are more than may be in flight. The first are answered in time, and those that follow them too late.
    const [first, later] = [gate(), gate()];
    proxy.hooks.reply = first.wait;
    const flood = together(6000, (n) => limiter.consume(n));
    await sleep(300);
    proxy.hooks.reply = later.wait;
    first.open();
    const decisions = await flood;
    const wereShed = (await slots()) > admitted(decisions) && !sourcesOf(decisions).includes("outage");
    later.open();
    return wereShed && { slots, limiter, kept: decisions.filter((decision) => decision.allowed) };
  }, "checks that are shed after Redis gave them slots");
  await until(async () => (await slots()) === kept.length, "the release of their slots", 10_000);
  await Promise.all(kept.map(limiter.release));
  assert.equal(await slots(), 0);
});
