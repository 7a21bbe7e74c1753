// Four stores share one quota under each mix of options. The ledger must equal their books, and so must Redis.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import fc from "fast-check";
import { LONG, sleep, together } from "../support/kit.mjs";
import { ANCHOR, becomes, listed, startLedgers } from "../support/ledger.mjs";
import { SEED, sweep } from "../support/sweep.mjs";

const { scene } = await startLedgers();
const [STORES, CUSTOMERS, STEPS] = [4, 3, sweep(30, 600)];
const quota = { name: "quota", period: "month", anchor: ANCHOR, max: sweep(250, 5000) };
const by = { user: "ann" };

const MIXES = {
  "overage and thresholds": {
    limits: [{ ...quota, overage: 50, thresholds: [0.5, 1, "refused"] }],
    onThreshold() {},
  },
  "a window that refuses, and a lockout": {
    limits: [{ window: "100ms", max: 20, algorithm: "sliding-log" }, quota],
    lockout: "100ms",
  },
  "a cap on concurrent work": { limits: [{ concurrent: 2 }, quota] },
  "a second period for each user, in another zone": {
    limits: [
      { window: LONG, max: 1e6 },
      { ...quota, name: "seat", per: "user", timeZone: "Asia/Tokyo" },
      quota,
    ],
    by,
  },
  "a billing system's bounds": {
    limits: [{ ...quota, anchor: async () => ({ startsAt: ANCHOR, endsAt: new Date(+ANCHOR + 2.5e9) }) }],
  },
  "a ban, an exemption and an override": {
    limits: [quota],
    rules: [
      { type: "ban", client: "0" },
      { type: "exempt", client: "1" },
      { type: "override", client: "2", max: 60 },
    ],
  },
};

async function work(limiter, place, options, books) {
  const draws = fc.sample(fc.noBias(fc.nat()), { seed: SEED * 100 + place, numRuns: 5 * STEPS });
  const draw = (below) => draws.pop() % below;
  for (let step = 0; step < STEPS; step++, await sleep(3)) {
    const [customer, kind, cost, trueCost] = [draw(CUSTOMERS), draw(7), 1 + draw(9), draw(12)];
    const key = String(customer);
    const job = kind === 5 && { jobId: `${place}-${step}` };
    if (kind === 6) {
      await limiter.charge(key, { ...options, cost });
      books[customer] += cost;
      continue;
    }
    const terms = { ...options, ...job, cost, reserve: kind >= 4 };
    const decision = await (draw(2)
      ? limiter.consume(key, terms)
      : limiter.wait(key, { ...terms, timeout: "50ms" }));
    if (!decision.allowed) continue;
    if (kind === 2) await limiter.refund(decision);
    if (kind === 3 || kind === 4) await limiter.settle(decision, trueCost);
    if (job) await limiter.charge(key, { ...options, ...job, cost: trueCost });
    await limiter.release(decision);
    books[customer] += [cost, cost, 0][kind] ?? trueCost;
  }
}

describe("the ledger and Redis equal the callers' books", { concurrency: 3 }, () => {
  for (const [name, { by, rules = [], ...mix }] of Object.entries(MIXES)) {
    test(`with ${name}`, async (t) => {
      const { open, ledger, schema } = scene(t);
      const policy = { ...mix, name: schema };
      const [reader, books] = [open(policy, { ledger: undefined }), Array(CUSTOMERS).fill(0)];
      for (const rule of rules) await reader.store.rules.add({ ...rule, limiter: schema });
      const apps = Array.from({ length: STORES }, () => open(policy));
      await together(STORES, (place) => work(apps[place].limiter, place, { by }, books));
      const inRedis = () =>
        together(CUSTOMERS, async (key) => (await reader.limiter.usage(key, { by })).at(-1).used);
      await becomes(inRedis, books);
      await together(STORES, (place) => apps[place].store.close({ drain: "1m" }));
      const periods = policy.limits.filter(({ period }) => period);
      for (const [key, used] of books.entries()) {
        const rows = (await listed(ledger, { key })).map((row) => [row.used, row.reserved]);
        assert.deepEqual(
          rows,
          periods.map(() => [used, 0]),
        );
      }
      assert.deepEqual(await inRedis(), books);
    });
  }
});
