// Quotas that can be billed, in memory and in Redis: reservations, jobs, and a plan that is looked up by the key.
import assert from "node:assert/strict";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { after, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import {
  admitted,
  codesIn,
  freshName,
  inTurn,
  LONG,
  started,
  stderrOf,
  storeFor,
  together,
} from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

const DAY = 86_400_000;
/** No test sees this period end. */
const anchor = new Date(Date.now() - DAY);
const quota = (options) => ({ name: "quota", period: "month", anchor, max: 1000, ...options });
const burst = (options) => ({ window: LONG, max: 100, ...options });
const usedOf = async (limiter, ...args) => (await limiter.usage(...args)).map((tier) => tier.used);

/** `[used, reserved]` of the first tier. */
async function countOf(limiter, ...args) {
  const [{ used, reserved }] = await limiter.usage(...args);
  return [used, reserved];
}

for (const [where, open] of Object.entries({
  "in memory": () => memoryStore(),
  "in Redis": (t) => storeFor(t, { url: redis.url, prefix: freshName() }),
})) {
  /** `reports` gains "threshold used limit" for each call of `onThreshold`. */
  function plan(t, limits, options) {
    const [name, store, reports] = [freshName(), open(t), []];
    const report = (_, { threshold, used, limit }) => reports.push(`${threshold} ${used} ${limit}`);
    const onThreshold = limits.some((tier) => tier.thresholds) ? report : undefined;
    return { name, store, reports, limiter: createLimiter({ name, store, limits, onThreshold, ...options }) };
  }

  describe(where, () => {
    test("a reservation counts against the limit, and towards a threshold only as it is settled", async (t) => {
      const { limiter, reports } = plan(t, [quota({ thresholds: [0.8] })]);
      const first = await limiter.consume("a", { cost: 900, reserve: true });
      assert.deepEqual(await countOf(limiter, "a"), [900, 900]);
      assert.equal((await limiter.consume("a", { cost: 200, reserve: true })).allowed, false);
      assert.equal((await limiter.peek("a")).remaining, 100);
      await limiter.settle(first, 10);
      await limiter.refund(await limiter.wait("a", { cost: 900, reserve: true }));
      assert.deepEqual([await countOf(limiter, "a"), reports], [[10, 0], []]);
      await limiter.settle(await limiter.wait("a", { cost: 800, reserve: "true" }), 800);
      assert.deepEqual([await countOf(limiter, "a"), reports], [[810, 0], ["0.8 810 1000"]]);
    });

    test("a reservation becomes the cost when run ends, and can still be settled once", async (t) => {
      const { limiter, reports } = plan(t, [
        quota({ thresholds: 0.5 }),
        { concurrent: 1 },
        burst({ max: 5000 }),
      ]);
      const options = { cost: 300, reserve: true };
      await limiter.run("a", (decision) => limiter.settle(decision, 5), options);
      assert.deepEqual(await limiter.run("a", () => countOf(limiter, "a"), options), [305, 300]);
      let kept;
      function fail(decision) {
        kept = decision;
        throw new Error("the work failed");
      }
      await assert.rejects(limiter.run("a", fail, options), /the work failed/);
      assert.deepEqual([await countOf(limiter, "a"), reports], [[605, 0], ["0.5 605 1000"]]);
      assert.deepEqual([await limiter.settle(kept, 1), await limiter.settle(kept, 2)], [true, false]);
      assert.deepEqual(
        [await countOf(limiter, "a"), await usedOf(limiter, "a")],
        [
          [306, 0],
          [306, 0, 306],
        ],
      );
    });

    test("a reset of the period voids its reservations", async (t) => {
      const { limiter } = plan(t, [quota()]);
      const decision = await limiter.consume("a", { cost: 300, reserve: true });
      await limiter.reset("a", { tier: "quota" });
      await limiter.consume("a", { cost: 7, reserve: true });
      await limiter.refund(decision);
      assert.deepEqual(await countOf(limiter, "a"), [7, 7]);
    });

    test("a job's charge that gives no period a cost is refused, and does not end the job", async (t) => {
      const { limiter } = plan(t, [quota({ unit: "tokens" }), burst()]);
      await limiter.consume("a", { cost: { tokens: 10 }, reserve: true, jobId: "job" });
      for (const cost of [{ cost: 250 }, { cost: { tokens: undefined } }, {}])
        await assert.rejects(
          limiter.charge("a", { ...cost, jobId: "job" }),
          /no unit of a period.*tokens: 100/s,
        );
      await limiter.charge("a", { cost: { tokens: 250 }, jobId: "job" });
      assert.deepEqual(await countOf(limiter, "a"), [250, 0]);
    });

    test("a job is charged to the periods once, and its first charge replaces its estimate", async (t) => {
      const { limiter } = plan(t, [quota({ unit: "tokens" }), quota({ name: "jobs" }), burst()]);
      const accept = (key) => limiter.consume(key, { cost: { tokens: 900 }, reserve: true, jobId: "job-1" });
      const [first] = await inTurn(3, () => accept("a"));
      assert.deepEqual(
        [await usedOf(limiter, "a"), await countOf(limiter, "a")],
        [
          [900, 1, 3],
          [900, 900],
        ],
      );
      for (const tokens of [81, 500])
        assert.equal(await limiter.charge("a", { cost: { tokens }, jobId: "job-1" }), true);
      assert.equal((await accept("a")).allowed, true);
      await limiter.refund(first);
      const counts = (await limiter.usage("a")).map(({ used, reserved }) => [used, reserved]);
      assert.deepEqual(counts, [
        [81, 0],
        [1, 0],
        [3, undefined],
      ]);
      await accept("b");
      assert.deepEqual(await usedOf(limiter, "b"), [900, 1, 1]);
    });

    test("settle, refund, wait and run carry a decision's job", async (t) => {
      const { limiter } = plan(t, [quota({ per: "user" })]);
      const by = { user: "änn" };
      const job = (jobId) => ({ by, cost: 100, reserve: true, jobId });
      const [settled, refunded, ran] = ["é".repeat(64), "é".repeat(63), "{3}\r\n:"].map(job);
      await limiter.settle(await limiter.wait("a", settled), 7);
      await limiter.refund(await limiter.consume("a", settled));
      await limiter.refund(await limiter.consume("a", refunded));
      await inTurn(2, () => limiter.run("a", () => {}, ran));
      assert.deepEqual(await countOf(limiter, "a", { by }), [107, 0]);
      await limiter.consume("a", refunded);
      await limiter.charge("a", { by, cost: 20, jobId: settled.jobId });
      await limiter.charge("a", { by, cost: 0, jobId: ran.jobId });
      assert.deepEqual(await countOf(limiter, "a", { by }), [120, 100]);
    });

    test("a job that was charged is admitted again when the quota is spent, and a new one is not", async (t) => {
      const { limiter } = plan(t, [quota({ max: 10 })]);
      const ids = ["old", "new", "old", "new"];
      const decisions = await inTurn(4, (n) => limiter.consume("a", { cost: 10, jobId: ids[n] }));
      assert.deepEqual(
        decisions.map(({ allowed }) => allowed),
        [true, false, true, false],
      );
      assert.equal(admitted(await together(20, () => limiter.consume("b", { cost: 10, jobId: "x" }))), 20);
      assert.deepEqual([await usedOf(limiter, "a"), await usedOf(limiter, "b")], [[10], [10]]);
    });

    test("a job's repeat waits only for the other tiers, and starts no lock for the quota", async (t) => {
      const { limiter } = plan(t, [quota({ max: 1 }), { concurrent: 1 }], { lockout: "1h" });
      const first = await limiter.consume("a", { jobId: "job" });
      const { tiers } = await limiter.consume("a", { jobId: "job" });
      assert.deepEqual([tiers[0].remaining, tiers[0].retryAfterMs, tiers[1].retryAfterMs], [0, 0, 1000]);
      const running = limiter.run("a", () => "ran", { jobId: "job", timeout: "1m" });
      await limiter.release(first);
      assert.deepEqual([await running, await usedOf(limiter, "a")], ["ran", [1, 0]]);
    });

    test("an exempt client's reservations and jobs are billed as any other's", async (t) => {
      stderrOf(t);
      const { limiter, store, name } = plan(t, [quota({ max: 1 })]);
      await store.rules.add({ type: "exempt", client: "a", limiter: name });
      await limiter.peek("a");
      const decision = await limiter.consume("a", { cost: 50, reserve: true });
      await inTurn(2, () => limiter.consume("a", { cost: 100, reserve: true, jobId: "job" }));
      assert.deepEqual([decision.source, await countOf(limiter, "a")], ["rule", [150, 150]]);
      await limiter.settle(decision, 5);
      await limiter.charge("a", { cost: 10, jobId: "job" });
      assert.deepEqual(await countOf(limiter, "a"), [15, 0]);
    });

    test("thousands of charges at once are each recorded once, and so is a charge of 0", async (t) => {
      const { limiter } = plan(t, [quota()]);
      const results = await together(20_000, (n) => limiter.charge(n % 2, { cost: n % 4 }));
      assert(results.every(Boolean));
      assert.deepEqual([await usedOf(limiter, 0), await usedOf(limiter, 1)], [[10_000], [20_000]]);
    });

    test('"refused" is reported at the first refusal by its own tier, and once', async (t) => {
      const { limiter, reports } = plan(t, [quota({ unit: "tokens", thresholds: " Refused, 1" }), burst()]);
      await limiter.consume("a", { cost: { tokens: 1, requests: 101 } });
      await inTurn(3, () => limiter.consume("a", { cost: { tokens: 300 } }));
      assert.deepEqual(reports, []);
      assert.equal(admitted(await inTurn(3, () => limiter.consume("a", { cost: { tokens: 300 } }))), 0);
      assert.deepEqual(reports, ["refused 900 1000"]);
    });

    test("an override replaces a looked-up max, in thresholds and in the period's stored limit", async (t) => {
      stderrOf(t);
      const { limiter, store, name, reports } = plan(t, [quota({ max: async () => 10, thresholds: 0.8 })]);
      await store.rules.add({ type: "override", client: "a", limiter: name, max: 100 });
      await limiter.consume("a", { cost: 9 });
      await limiter.consume("a", { cost: 71 });
      assert.deepEqual(reports, ["0.8 80 100"]);
      await store.rules.remove((await store.rules.list())[0].id);
      await limiter.charge("a");
      await limiter.restore("a", { quota: 90 });
      const at = new Date(+anchor + 1);
      const read = await inTurn(3, (n) => limiter.usage("a", [{}, { at }, { at, max: 95 }][n]));
      const figures = read.map(([{ limit, remaining }]) => [limit, remaining]);
      assert.deepEqual(figures, [
        [10, 0],
        [100, 10],
        [95, 5],
      ]);
    });

    test("max and concurrent may be functions of the key, which a call's max replaces", async (t) => {
      const keys = [];
      async function max(key) {
        keys.push(key);
        return key === 7 ? "3" : 1;
      }
      const { limiter } = plan(t, [burst({ max }), { concurrent: (key) => (key === 7 ? 2 : 9) }], {
        lockout: "manual",
      });
      assert.equal(admitted(await together(4, () => limiter.consume(7))), 2);
      const limitsOf = (tiers) => tiers.map(({ limit }) => limit);
      const ip = { ip: "203.0.113.7" };
      assert.deepEqual(limitsOf((await limiter.peek(ip)).tiers), [1, 9]);
      assert.deepEqual(limitsOf(await limiter.usage(7)), [3, 2]);
      assert.deepEqual(limitsOf(await limiter.run("b", ({ tiers }) => tiers)), [1, 9]);
      assert.deepEqual([await limiter.charge("b"), await limiter.block("c", "1m")], [true, true]);
      assert.deepEqual(keys.splice(0), [7, 7, 7, 7, ip, 7, "b", "b", "c"]);
      assert.deepEqual(limitsOf((await limiter.peek(7, { max: [5, 6] })).tiers), [5, 6]);
      await limiter.reset(7);
      assert.deepEqual(keys, []);
    });

    test("a looked-up max holds under a lease and under overshoot, where reserve changes nothing", async (t) => {
      for (const options of [{ lease: true }, { overshoot: 5 }]) {
        const { limiter } = plan(t, [burst({ max: async (key) => key })], options);
        for (const max of [40, 70])
          assert.equal(admitted(await inTurn(80, () => limiter.consume(max, { reserve: true }))), max);
      }
    });

    test("a bad call or a bad lookup is refused by its cause, and charges nothing", async (t) => {
      const lookups = { good: 5, none: undefined, null: null, half: 1.5, word: "lots", endless: Infinity };
      function max(key) {
        if (key === "throws") throw new Error("the plans are down");
        return key === "rejects" ? Promise.reject(new Error("the plans are down")) : lookups[key];
      }
      const { limiter, name, store } = plan(t, [quota({ max })]);
      const calls = ["consume", "wait", "charge"].map((method) => limiter[method]);
      calls.push((key, options) => limiter.run(key, assert.fail, options));
      const code = "ERR_RATE_LIMIT_INVALID_ARGUMENT";
      for (const call of calls) {
        for (const key of ["throws", "rejects"]) await assert.rejects(call(key), /the plans are down/);
        for (const key of Object.keys(lookups).slice(1))
          await assert.rejects(call(key), {
            code: "ERR_RATE_LIMIT_BAD_RESULT",
            message: /max returned .*not a whole number/,
          });
        for (const [jobId, message] of [
          ["", /jobId is "": it is empty/],
          [" ", /it is empty/],
          ["é".repeat(65), /it has 130 bytes/],
          ["x".repeat(100_000), /it has 100000 bytes/],
          [42, /jobId is 42: it is not a string/],
          [{}, /it is not a string/],
          [null, /it is not a string/],
          [undefined, /jobId is missing/],
        ])
          await assert.rejects(call("good", { jobId }), { code, message });
      }
      const windowed = createLimiter({ name: freshName(), store, ...burst() });
      for (const [call, message] of [
        [() => limiter.consume("good", { reserve: 9000 }), /reserve is 9000: it is not a boolean/],
        [() => limiter.charge("good", { reserve: true }), /"reserve" is not an option/],
        [() => limiter.peek("good", { jobId: "job" }), /"jobId" is not an option/],
        [() => limiter.charge("good", { cost: undefined }), /cost is missing/],
        [() => limiter.charge("good", { cost: null }), /it is not a cost/],
        [() => limiter.charge("good", { cost: { requests: undefined } }), /it names no unit/],
        [() => limiter.reset("good"), /tier is missing.*\{ tier: "quota" \}/],
        [() => windowed.consume("good", { jobId: "job" }), /only a period remembers a job/],
        [() => windowed.charge("good", { jobId: "job" }), /only a period remembers a job/],
      ])
        await assert.rejects(call, { code, message });
      const reader = createLimiter({ name, store, limits: [quota()] });
      for (const key of [...Object.keys(lookups), "throws", "rejects"])
        assert.deepEqual(await usedOf(reader, key), [0]);
      assert.deepEqual(await usedOf(windowed, "good"), [0]);
    });

    test("a reset that names no tier still lifts the lock of a limiter with only periods", async (t) => {
      const { limiter } = plan(t, [quota()], { lockout: "manual" });
      await limiter.block("a", "1h");
      assert.deepEqual([await limiter.reset("a"), (await limiter.consume("a")).allowed], [true, true]);
    });

    test("a check whose lookup outlasts its store or its signal rejects", async (t) => {
      const { limiter, store } = plan(t, [quota({ max: async () => 5 })]);
      const controller = new AbortController();
      const waiting = limiter.wait("a", { signal: controller.signal, reserve: true, jobId: "job" });
      controller.abort();
      await assert.rejects(waiting, { name: "AbortError" });
      assert.deepEqual(await usedOf(limiter, "a"), [0]);
      await Promise.all([
        assert.rejects(limiter.consume("a"), { code: "ERR_RATE_LIMIT_CLOSED" }),
        store.close(),
      ]);
    });

    test("the decision channel gives the cost in each unit", async (t) => {
      const messages = [];
      const listen = ({ cost, units }) => messages.push({ cost, units });
      subscribe("cooper-rate-limit:decision", listen);
      t.after(() => unsubscribe("cooper-rate-limit:decision", listen));
      await plan(t, [quota({ unit: "tokens" }), burst()]).limiter.consume("a", { cost: { tokens: 900 } });
      assert.deepEqual(messages, [{ cost: 1, units: { tokens: 900 } }]);
    });
  });
}

test("another process repeats and ends a job, and its first check reports thresholds by an override", async (t) => {
  stderrOf(t);
  const [prefix, options] = [freshName(), { name: "jobs", period: "month", anchor, max: 100 }];
  const store = storeFor(t, { url: redis.url, prefix });
  const limiter = createLimiter({ ...options, store });
  await store.rules.add({ type: "override", client: "a", limiter: "jobs", max: 1000 });
  await limiter.consume("a", { cost: 900, reserve: true, jobId: "job" });
  const { result } = await script(`
    const reports = [], store = redisStore({ url: "${redis.url}", prefix: "${prefix}", timeout: "10s" });
    const onThreshold = (_, event) => reports.push(event);
    const limiter = createLimiter({ ...${JSON.stringify(options)}, thresholds: [0.8], onThreshold, store });
    const first = await limiter.consume("a", { cost: 90 });
    const again = await limiter.consume("a", { cost: 900, reserve: true, jobId: "job" });
    const isCharged = await limiter.charge("a", { cost: 12, jobId: "job" });
    console.log(JSON.stringify([first.allowed, again.allowed, isCharged, reports]));`);
  assert.deepEqual(
    [result, await countOf(limiter, "a")],
    [
      [true, true, true, []],
      [102, 0],
    ],
  );
});

test("a charge that gave false is sent again by close, which warns of what Redis still lacks", async (t) => {
  const [stderr, server] = [stderrOf(t), await started(t, startRedis())];
  const make = (store) => createLimiter({ ...quota(), store });
  const [saved, lost] = ["saved", "lost"].map((prefix) => storeFor(t, { url: server.url, prefix }));
  await together(2, (n) => make([saved, lost][n]).consume("a"));
  await server.admin.config("SET", "min-replicas-to-write", "1");
  assert.deepEqual(await together(2, (n) => make([saved, lost][n]).charge("a", { cost: 40 + n })), [
    false,
    false,
  ]);
  await lost.close();
  await server.admin.config("SET", "min-replicas-to-write", "0");
  await saved.close({ drain: "10s" });
  const warnings = stderr.filter((line) => codesIn(line).includes("CHARGES_LOST"));
  assert.deepEqual(
    warnings.map((line) => /\d+ units/.exec(line)[0]),
    ["41 units"],
  );
  assert.deepEqual(await usedOf(make(storeFor(t, { url: server.url, prefix: "saved" })), "a"), [41]);
});
