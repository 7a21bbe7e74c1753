// A client's periods never overlap, however its anchor, its zone or its billing system's bounds move.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { admitted, freshName, inTurn, sleep, stderrOf, storeFor } from "../support/kit.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

const [HOUR, DAY] = [3_600_000, 86_400_000];
const spend = async (limiter) => admitted(await inTurn(12, () => limiter.consume("a")));
const monthly = (store, options) =>
  createLimiter({ name: freshName(), store, period: "month", max: 10, ...options });

async function boundsOf(limiter, options) {
  const [{ startsAt, resetsAt }] = await limiter.usage("a", options);
  return [startsAt, resetsAt];
}

for (const [where, open] of Object.entries({
  "in memory": () => memoryStore(),
  "in Redis": (t) => storeFor(t, redis.url),
})) {
  describe(where, () => {
    test("a client who edits their zone, or whose anchor is always now, gets one quota", async (t) => {
      const zones = ["Pacific/Kiritimati", "Asia/Tokyo", "Europe/Berlin", "America/New_York"];
      const anchor = new Date(Date.now() - HOUR).toISOString().slice(0, -1);
      let timeZone = "UTC";
      const daily = monthly(open(t), { period: "day", anchor, timeZone: () => timeZone });
      const [first, bounds] = [await spend(daily), await boundsOf(daily)];
      for (timeZone of zones) assert.deepEqual([await spend(daily), await boundsOf(daily)], [0, bounds]);
      const drifting = monthly(open(t), { anchor: () => new Date(Date.now() - 1000) });
      const counts = await inTurn(3, () => sleep(2).then(() => spend(drifting)));
      assert.deepEqual([first, counts], [10, [10, 0, 0]]);
    });

    test("bounds name the present period, extend it, begin a new one, or are stale", async (t) => {
      const now = Date.now();
      const at = (days) => new Date(now + days * DAY);
      let bounds = { startsAt: at(-10), endsAt: at(20).toISOString(), plan: "pro" };
      const limiter = monthly(open(t), { anchor: async () => bounds });
      async function after(startsAt, endsAt) {
        bounds = { startsAt, endsAt };
        const count = await spend(limiter);
        // A refusal may be answered from memory. This check is admitted, and so stores the bounds.
        await limiter.consume("a", { cost: 0 });
        return [count, ...(await boundsOf(limiter))];
      }
      assert.equal(await spend(limiter), 10);
      assert.deepEqual(await after(new Date(+at(-10) + HOUR / 2), at(23)), [0, at(-10), at(23)]);
      assert.deepEqual(await after(at(-15), at(15)), [0, at(-10), at(23)]);
      assert.deepEqual(await after(at(1), at(31)), [0, at(-10), at(23)]);
      assert.deepEqual(await after(at(-1), at(29)), [10, at(-1), at(29)]);
      assert.deepEqual(await after(at(-10), at(23)), [0, at(-1), at(29)]);
      assert.deepEqual(await boundsOf(limiter, { at: at(-2) }), [at(-10), at(-1)]);
    });

    test("a past period is read as it was, and takes its own admissions' debts", async (t) => {
      const now = Date.now();
      const at = (days) => new Date(now + days * DAY);
      let plan = { max: 10, anchor: { startsAt: at(-10), endsAt: at(20) } };
      const limiter = monthly(open(t), { max: () => plan.max, anchor: () => plan.anchor });
      const stream = await limiter.consume("a", { cost: 4, reserve: true });
      await limiter.consume("a", { cost: 2, reserve: true, jobId: "job" });
      plan = { max: 50, anchor: { startsAt: new Date(Date.now() + 5), endsAt: at(30) } };
      await sleep(10);
      await limiter.consume("a");
      await limiter.settle(stream, 9);
      await limiter.charge("a", { cost: 3, jobId: "job" });
      const [[past], [present]] = [await limiter.usage("a", { at: at(-1) }), await limiter.usage("a")];
      const times = { startsAt: at(-10), resetsAt: plan.anchor.startsAt };
      assert.deepEqual(past, { name: "month", used: 12, reserved: 0, limit: 10, remaining: 0, ...times });
      assert.deepEqual([present.used, present.limit], [1, 50]);
    });

    test("a reset of the period takes its end from the present anchor", async (t) => {
      let anchor = new Date(Date.now() - HOUR);
      const limiter = monthly(open(t), { period: "day", anchor: () => anchor });
      await spend(limiter);
      anchor = new Date(anchor - 5 * HOUR);
      await limiter.reset("a", { tier: "day" });
      assert.deepEqual([await spend(limiter), +(await boundsOf(limiter))[1]], [10, +anchor + DAY]);
    });

    test("the zone in an anchor's text is the tier's zone", async (t) => {
      const [anchor, store] = ["2027-01-31T00:00+09:00[Asia/Tokyo]", open(t)];
      const right = await boundsOf(monthly(store, { anchor: "2027-01-31", timeZone: "Asia/Tokyo" }));
      for (const timeZone of [undefined, "asia/tokyo", () => null])
        assert.deepEqual(await boundsOf(monthly(store, { anchor, timeZone })), right);
    });
  });
}

/** A monthly limiter on a clock that `goTo` moves. */
function onClock(options) {
  let now;
  const limiter = monthly(memoryStore({ clock: () => now }), options);
  function goTo(date) {
    now = Date.parse(date);
    return limiter;
  }
  const textsAt = async (date) => (await boundsOf(goTo(date))).map((each) => each.toISOString().slice(0, 13));
  return { goTo, textsAt };
}

test("an anchor that moves from 28 February to 31 March gives one quota for the month after", async () => {
  let anchor = "2027-02-28";
  const { goTo } = onClock({ anchor: () => anchor });
  assert.deepEqual([await spend(goTo("2027-03-01")), await spend(goTo("2027-03-28"))], [10, 10]);
  anchor = "2027-03-31";
  assert.deepEqual([await spend(goTo("2027-03-31")), await spend(goTo("2027-04-27"))], [0, 0]);
});

test("a month that is anchored in Tokyo ends on Tokyo's 31 March", async () => {
  const { textsAt } = onClock({ anchor: () => "2027-01-31T00:00+09:00[Asia/Tokyo]" });
  assert.deepEqual(await textsAt("2027-03-29"), ["2027-02-27T15", "2027-03-30T15"]);
});

test("long bounds are cut into periods, and bounds that have ended are an anchor at their end", async () => {
  const anchor = { startsAt: "2027-01-10", endsAt: "2027-04-20" };
  const { textsAt } = onClock({ anchor, timeZone: "Europe/Berlin" });
  assert.deepEqual(await inTurn(3, (n) => textsAt(["2027-02-11", "2027-04-15", "2027-04-21"][n])), [
    ["2027-02-09T23", "2027-03-09T23"],
    ["2027-03-09T23", "2027-04-19T22"],
    ["2027-04-19T22", "2027-05-19T22"],
  ]);
});

test("a bad anchor is refused by its cause, at start or from a function, and charges nothing", async (t) => {
  stderrOf(t);
  const [store, tokyo] = [memoryStore(), "2027-01-31T00:00+09:00[Asia/Tokyo]"];
  const seconds = new Date(1_800_000_000);
  for (const [anchor, message, timeZone] of [
    [seconds, /seconds are taken for milliseconds/],
    [{ startsAt: "2027-01-01", endsAt: seconds }, /anchor.endsAt .*seconds are taken for milliseconds/],
    [{ startsAt: 1_800_000_000, endsAt: 1_802_000_000 }, /anchor.startsAt .*seconds or milliseconds/],
    [{ startsAt: "2027-02-01", endsAt: "2027-01-01" }, /its endsAt, 2027-01-01.* is not after its startsAt/],
    [{ startsAt: "2027-02-01", endsAt: "2027-02-01T00:00Z" }, /is not after/],
    [{ startsAt: "2027-02-01" }, /anchor.endsAt (is missing|returned undefined)/],
    [{ start: "2027-01-01", end: "2027-02-01" }, /\{ startsAt, endsAt \}/],
    [{ startsAt: tokyo, endsAt: "2027-03-01[Europe/Paris]" }, /anchor.startsAt names another zone/],
    [tokyo, /timeZone names another zone, "UTC"/, "UTC"],
    ["2027-01-31T00:00+01:00[Asia/Tokyo]", /another offset/],
    ["2027-01-31T00:00+09:00[Asia/Tokio]", /no IANA time zone/],
  ]) {
    const name = freshName();
    assert.throws(() => monthly(store, { anchor, timeZone }), {
      code: "ERR_RATE_LIMIT_INVALID_OPTION",
      message,
    });
    const limiter = monthly(store, { name, anchor: async () => anchor, timeZone });
    await assert.rejects(limiter.consume("a"), { code: "ERR_RATE_LIMIT_BAD_RESULT", message });
    assert.equal((await monthly(store, { name }).usage("a"))[0].used, 0);
  }
  await assert.rejects(monthly(store, { anchor: tokyo, timeZone: () => "Europe/Paris" }).consume("a"), {
    code: "ERR_RATE_LIMIT_BAD_RESULT",
    message: /timeZone returned "Europe\/Paris": anchor names another zone, "Asia\/Tokyo"/,
  });
  assert.equal((await monthly(store, { anchor: "1970-01-21" }).consume("a")).allowed, true);
});
