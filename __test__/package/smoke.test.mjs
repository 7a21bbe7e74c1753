// What the release workflow runs on every platform. It needs no server.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { test } from "node:test";
import { createLimiter, memoryStore, redisStore } from "cooper-rate-limit";

test("the binary loads and counts, in memory and through its I/O thread", async (t) => {
  t.mock.method(console, "error", () => {});
  const rude = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  await once(rude, "listening");
  t.after(() => rude.close());
  for (const [store, source] of [
    [memoryStore(), "store"],
    [redisStore(`127.0.0.1:${rude.address().port}`), "outage"],
  ]) {
    const limiter = createLimiter({ name: "smoke", window: "1m", max: 1, algorithm: "token-bucket", store });
    const decisions = [await limiter.consume("a"), await limiter.consume("a")];
    assert.deepEqual(
      decisions.map((decision) => [decision.allowed, decision.source]),
      [
        [true, source],
        [false, source],
      ],
    );
    await store.close();
  }
});
