// With `count: "failures"` and `lockout`, the failure that spends the budget starts the lock.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { freshName, limiterOn, storeFor, together } from "../support/kit.mjs";
import { underAcl } from "../support/rules.mjs";
import { otherProcess, PATIENT, placesWith } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
const MINUTE = 60_000;
const POLICY = { window: "10m", max: 3, algorithm: "first-request-window", lockout: ["30m", "4h", "1d"] };

/** With so large a `max`, only a lock can refuse the `peek` of `lockMinutes`. */
async function start(t, store, options, { name = freshName(), host = "Express 5" } = {}) {
  const shared = { ...POLICY, lockout: options?.lockout ?? POLICY.lockout, name, store };
  const site = await startSite(t, frameworks[host], store, {
    ...shared,
    key: () => "k",
    count: "failures",
    ...options,
  });
  const twin = createLimiter(shared);
  const lockMinutes = async () => Math.round((await twin.peek("k", { max: 1000 })).retryAfterMs / MINUTE);
  const used = async () => (await twin.usage("k"))[0].used;
  return { ...site, name, twin, lockMinutes, used, locked: () => until(lockMinutes) };
}

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    test(
      "the last failure starts the lock, and a right password in its place does not",
      PATIENT,
      async (t) => {
        const site = await start(t, open(t));
        assert.deepEqual(await site.statuses(401, 401, 200, 200, 401), [401, 401, 200, 200, 401]);
        await site.locked();
        const { status, headers } = await site.get();
        assert.deepEqual([status, Math.round(headers["retry-after"] / 60)], [429, 30]);
      },
    );

    test(
      "attempts at once get no more guesses than attempts in turn, and take one step",
      PATIENT,
      async (t) => {
        const site = await start(t, open(t));
        const statuses = await together(20, async () => (await site.get("/401/20")).status);
        await site.locked();
        assert.deepEqual(
          [statuses.filter((status) => status === 401).length, await site.lockMinutes()],
          [3, 30],
        );
      },
    );

    for (const [option, paths] of [
      [{ cost: 2 }, [401]],
      [{ count: (_, { status }) => status === 302 }, [302, 401, 302, 302]],
      [{ cost: () => 1 }, [401, 401, 401]],
      [{ wait: "1s" }, [401, 401, 401]],
      [{ settle: () => 3 }, [401, 429]],
      [{ cost: () => 2 }, [401, 429]],
      [{ count: "successes" }, [200, 200, 200, 429]],
    ]) {
      test(
        `with ${Object.entries(option)[0].join(": ")}, the last of ${paths} starts the lock`,
        PATIENT,
        async (t) => {
          const site = await start(t, open(t), option);
          for (const status of paths) {
            assert.equal(await site.lockMinutes(), 0);
            assert.equal((await site.get(`/${status === 429 ? 200 : status}`)).status, status);
          }
          await site.locked();
        },
      );
    }
  });
}

for (const host of Object.keys(frameworks)) {
  test(`on ${host}, a guesser who hangs up on the last attempt is locked`, PATIENT, async (t) => {
    const site = await start(t, memoryStore(), {}, { host });
    await site.statuses(401, 401);
    const leaving = new AbortController();
    const last = fetch(`${site.url}/401/held`, { signal: leaving.signal });
    await site.held.reached;
    leaving.abort();
    await assert.rejects(last);
    site.held.open();
    await site.locked();
  });
}

test("a failure starts the lock, though it is a new process's first check", PATIENT, async (t) => {
  const site = await start(t, otherProcess(t, redis), { max: 1 });
  assert.deepEqual(await site.statuses(401), [401]);
  await site.locked();
  assert.equal(await site.lockMinutes(), 30);
});

test(
  "right passwords that fill the budget lock nothing, though another process refuses meanwhile",
  PATIENT,
  async (t) => {
    const one = await start(t, otherProcess(t, redis));
    const other = await start(t, otherProcess(t, redis), {}, one);
    const working = together(3, () => one.get("/200/held"));
    await until(() => one.handled.length === 3);
    assert.equal((await other.get()).status, 429);
    one.held.open();
    await working;
    await until(async () => (await one.used()) === 0);
    assert.equal(await one.lockMinutes(), 0);
  },
);

for (const [lockout, isBlocked] of [["30m"], [POLICY.lockout], [POLICY.lockout, true]]) {
  const name = `under ${lockout}, a right password in another process ${isBlocked ? "leaves a block" : "takes back a failure's lock"}`;
  test(name, PATIENT, async (t) => {
    const one = await start(t, otherProcess(t, redis), { lockout });
    const other = await start(t, otherProcess(t, redis), { lockout }, one);
    const working = one.get("/200/held");
    await one.held.reached;
    await other.statuses(401, 401);
    await other.locked();
    if (isBlocked) await other.twin.block("k", "1m");
    one.held.open();
    await working;
    await until(async () => (await one.used()) === 2);
    if (!isBlocked) {
      await until(async () => (await one.lockMinutes()) === 0);
      assert.deepEqual(await one.statuses(401), [401]);
      await one.locked();
    }
    assert.equal(await one.lockMinutes(), 30);
  });
}

test("many processes take one step between them, under the released ACL, and a reset starts the list again", async (t) => {
  const [user, name] = [await underAcl([redis]), freshName()];
  const stores = [1, 2, 3, 4].map((n) => storeFor(t, { url: redis.url, timeout: `${10 + n}s`, ...user }));
  const limiters = stores.map((store) =>
    limiterOn(store, { ...POLICY, window: "100ms", lockout: ["100ms", "1h", "1d"], name }),
  );
  const goOver = () => together(40, (n) => limiters[n % 4].consume("k", { cost: 4 }));
  const lock = async () => {
    const [{ lockedUntil, lockStep }] = await stores[0].explain("k", { limiter: name });
    return [lockStep, lockedUntil && Math.round((lockedUntil - Date.now()) / MINUTE)];
  };
  await goOver();
  await until(async () => (await limiters[0].consume("k")).allowed);
  assert.deepEqual(await lock(), [1, null]);
  await until(async () => (await goOver()) && (await lock())[1]);
  await goOver();
  assert.deepEqual(await lock(), [2, 60]);
  await limiters[0].reset("k");
  assert.deepEqual(await lock(), [null, null]);
});

test("a list or a pair of options that cannot work is refused, with the right form", () => {
  const example = String.raw`\["30m", "4h", "1d"\]`;
  for (const [options, message] of [
    [{ lockout: [] }, `lockout.*lists nothing.*${example}`],
    [{ lockout: Array(9).fill("1h") }, `lockout.*too many.*at most 8.*${example}`],
    [{ lockout: ["1h", "2h", "30m"] }, String.raw`lockout\[2\].*shorter.*${example}`],
    [{ lockout: ["1h", "manual"] }, String.raw`lockout\[1\]`],
    [{ lockout: ["1h", 60] }, String.raw`lockout\[1\].*unit`],
    [{ lockout: "1h, 30m" }, "lockout.*shorter"],
    [{ lockout: undefined, overshoot: 5 }, "overshoot.*first-request-window"],
    [{ lease: true }, "lease.*first-request-window"],
    [{ burst: 5 }, "burst.*token bucket"],
  ]) {
    assert.throws(() => limiterOn(memoryStore(), { ...POLICY, ...options }), {
      message: new RegExp(message, "s"),
    });
  }
});
