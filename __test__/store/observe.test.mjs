import assert from "node:assert/strict";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { test } from "node:test";
import { memoryStore, rateLimit } from "cooper-rate-limit";
import { inTurn, limiterOn, stderrOf, storeFor, together } from "../support/kit.mjs";
import { startRedis, until } from "../support/servers.mjs";

function listen(t, name) {
  const messages = [];
  const listener = (message) => messages.push(message);
  subscribe(`cooper-rate-limit:${name}`, listener);
  t.after(() => unsubscribe(`cooper-rate-limit:${name}`, listener));
  return messages;
}

test("stats count each kind of answer, and outages are published", async (t) => {
  stderrOf(t);
  const [redis, outages] = [await startRedis(), listen(t, "outage")];
  t.after(redis.stop);
  const store = storeFor(t, redis.url);
  const limiter = limiterOn(store);
  await until(() => store.stats().connection === "connected");
  await together(6, () => limiter.consume("a"));
  await redis.stop();
  await until(() => store.stats().connection === "idle");
  await limiter.consume("b");
  // In an outage the cache gives a known refusal however old it is.
  await limiter.consume("a");
  const { batchSize, latencyMs, ...counts } = store.stats();
  const expected = {
    checks: 8,
    refusals: 2,
    cacheHits: 1,
    outageDecisions: 1,
    overloadDecisions: 0,
    pending: 0,
    localKeys: 1,
    connection: "down",
  };
  assert.deepEqual(counts, expected);
  assert.deepEqual([batchSize.max, latencyMs.count, latencyMs.p50 > 0], [6, 1, true]);
  await redis.start();
  await until(() => outages.length === 2);
  assert.deepEqual(
    outages.map(({ type, server }) => [type, server]),
    ["down", "up"].map((type) => [type, `127.0.0.1:${redis.port}`]),
  );
  assert(/unreachable|dropped/.test(outages[0].cause) && outages[1].downMs > 0);
});

test("each decision is published with its limiter, and never with its client", async (t) => {
  stderrOf(t);
  const [store, messages] = [memoryStore(), listen(t, "decision")];
  const limiter = limiterOn(store, { name: "api" });
  const decisions = await inTurn(2, () => limiter.consume("secret", { cost: 3 }));
  await limiter.peek("secret");
  assert.deepEqual(
    messages.splice(0),
    decisions.map((decision) => ({ limiter: "api", decision, cost: 3, shadow: false })),
  );
  await rateLimit({ name: "trial", window: "1m", max: 0, shadow: true, store })(
    { ip: "1.2.3.4", headers: {} },
    () => {},
  );
  assert.deepEqual(
    messages.map(({ limiter, shadow, decision }) => [limiter, shadow, decision.allowed]),
    [["trial", true, false]],
  );
  assert.deepEqual([store.stats().connection, store.stats().checks], ["memory", 3]);
});
