// A middleware with `wait` and `lockout`: a request that a rate of the whole key finally refuses starts the lock.
import assert from "node:assert/strict";
import { once } from "node:events";
import { after, describe, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { freshName, LONG, together } from "../support/kit.mjs";
import { nextTurn, PATIENT, placesWith, watch } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
const RATE = { window: LONG, max: 2 };
const SLOT = { concurrent: 1 };

for (const [where, open] of placesWith(redis)) {
  /** `twin` shares the middleware's budget. With so large a `max`, only a lock can refuse its `peek`. */
  async function start(t, limits, options) {
    const shared = { name: freshName(), limits, lockout: "1h", store: open(t) };
    const middleware = { ...shared, key: () => "k", wait: "1m", ...options };
    const site = await startSite(t, frameworks["Express 5"], shared.store, middleware);
    const twin = createLimiter(shared);
    const by = options?.by && { user: "nobody" };
    const isLocked = async () => !(await twin.peek("k", { by, max: limits.map(() => 1000) })).allowed;
    /** Resolves once the request has reached the middleware. */
    async function send(init) {
      const arrived = once(site.server, "request");
      const response = watch(fetch(`${site.url}/200`, init));
      const [, res] = await arrived;
      await nextTurn();
      return { response, res };
    }
    return { ...site, twin, isLocked, send };
  }

  describe(where, () => {
    test(
      "a request whose wait would be too long starts the lock, and its refusal says so",
      PATIENT,
      async (t) => {
        const site = await start(t, [{ window: "10m", max: 2, algorithm: "sliding-log" }]);
        assert.deepEqual(await site.statuses(200, 200), [200, 200]);
        const { status, headers } = await site.get();
        assert.deepEqual([status, await site.isLocked()], [429, true]);
        assert(headers["retry-after"] > 3500, `Retry-After is ${headers["retry-after"]}`);
      },
    );

    test(
      "a request that waits for a slot and is then refused by a rate starts the lock",
      PATIENT,
      async (t) => {
        const site = await start(t, [RATE, SLOT]);
        const held = await site.twin.consume("k");
        const { response } = await site.send();
        await site.twin.settle(held, 2);
        await site.twin.release(held);
        await until(() => response.done);
        assert.deepEqual([response.value.status, await site.isLocked()], [429, true]);
      },
    );

    test("requests that wait for a rate and are admitted start no lock", PATIENT, async (t) => {
      const site = await start(t, [{ window: "100ms", max: 1, algorithm: "sliding-log" }]);
      const statuses = await together(3, async () => (await site.get()).status);
      assert.deepEqual([statuses, await site.isLocked()], [[200, 200, 200], false]);
    });

    test("a refusal for a slot starts no lock", PATIENT, async (t) => {
      const site = await start(t, [RATE, SLOT], { wait: "30ms" });
      const held = await site.twin.consume("k");
      assert.deepEqual([(await site.get()).status, await site.isLocked()], [429, false]);
      await site.twin.release(held);
    });

    test("a refusal by a user's own tier starts no lock", PATIENT, async (t) => {
      const site = await start(t, [RATE, { window: LONG, max: 1, per: "user" }], {
        by: { user: () => "ann" },
      });
      assert.deepEqual([await site.statuses(200, 200), await site.isLocked()], [[200, 429], false]);
    });

    test("a refusal for a place in line starts no lock", PATIENT, async (t) => {
      const site = await start(t, [RATE], { wait: "30ms" });
      await site.twin.consume("k");
      const ahead = watch(site.twin.wait("k", { cost: 2 }));
      await site.twin.peek("k");
      assert.deepEqual([(await site.get()).status, await site.isLocked(), ahead.done], [429, false, false]);
    });

    test("hanging up while a rate holds the request up starts no lock", PATIENT, async (t) => {
      const site = await start(t, [{ window: "10m", max: 1, algorithm: "sliding-log" }], { wait: "20m" });
      await site.twin.consume("k");
      const controller = new AbortController();
      const { res } = await site.send({ signal: controller.signal });
      controller.abort();
      await once(res, "close");
      await nextTurn();
      assert.deepEqual([await site.isLocked(), site.handled], [false, []]);
    });

    test("with count, failures lock and successes do not", PATIENT, async (t) => {
      const site = await start(t, [RATE], { count: "failures" });
      for (let n = 0; n < 3; n++) {
        assert.deepEqual(await site.statuses(200), [200]);
        await until(async () => (await site.twin.peek("k")).remaining === 2);
      }
      assert.deepEqual(await site.statuses(401, 401, 401), [401, 401, 429]);
      await until(site.isLocked, "the lock", 5000);
    });

    /** Two requests are in flight and have taken the budget, and a third is refused. Then the two end. */
    async function refuseDuring(t, status) {
      const site = await start(t, [RATE], { count: "failures" });
      const inFlight = together(2, () => site.get(`/${status}/held`));
      await until(() => site.handled.length === 2);
      const during = [(await site.get()).status, await site.isLocked()];
      site.held.open();
      await inFlight;
      assert.deepEqual(during, [429, false]);
      return site;
    }

    test("with count, a refusal locks once the requests in flight have failed", PATIENT, async (t) => {
      const site = await refuseDuring(t, 401);
      await until(site.isLocked, "the lock", 5000);
    });

    test("with count, a refusal locks nothing if the requests in flight succeed", PATIENT, async (t) => {
      const site = await refuseDuring(t, 200);
      await until(async () => (await site.twin.peek("k")).remaining === 2, "the refunds", 5000);
      assert.deepEqual([await site.statuses(200), await site.isLocked()], [[200], false]);
    });
  });
}
