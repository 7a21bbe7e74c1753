// Several processes under load, through a proxy that drops, delays and silences, while Redis is paused and its
// scripts are flushed.
import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { sleep, together } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startProxy } from "../support/proxy.mjs";
import { startRedis } from "../support/servers.mjs";
import { SEED, sweep } from "../support/sweep.mjs";

const SECONDS = sweep(8, 60);
const [TIMEOUT, MAX, PROCESSES] = [250, 40, 3];
/** For the scheduler: seven programs may share two cores. */
const SLACK = 400;

// Each "once" key is asked for one time, so a count of 2 is a check that was sent twice. The "shared" keys
// change every half second, and all processes fight over them.
const client = (url, id) => `
  const store = redisStore({ url: "${url}", timeout: "${TIMEOUT}ms", hashKeys: false });
  const [once, shared] = [["once", 9], ["shared", ${MAX}]].map(([name, max]) => createLimiter({ name, window: "300d", max, store }));
  const report = { slowest: 0, sources: {}, asked: {}, admitted: {} };
  const add = (counts, key) => (counts[key] = (counts[key] ?? 0) + 1);
  const end = performance.now() + ${SECONDS * 1000};
  let turn = 0;
  await Promise.all(Array.from({ length: 8 }, async () => {
    for (; performance.now() < end; await new Promise((resolve) => setTimeout(resolve, 4))) {
      const [start, key] = [performance.now(), Math.floor(Date.now() / 500) + "-" + (++turn % 5)];
      add(report.asked, key);
      const [first, second] = await Promise.all([once.consume("${id}-" + turn), shared.consume(key)]);
      report.slowest = Math.max(report.slowest, performance.now() - start);
      add(report.sources, first.source);
      if (second.allowed && second.source !== "outage") add(report.admitted, key);
    }
  }));
  console.log(JSON.stringify(report));`;

test(`under random faults every check is answered in time and none is counted twice (seed ${SEED})`, async (t) => {
  const redis = await startRedis();
  const proxy = await startProxy(redis.port);
  t.after(() => Promise.all([proxy.stop(), redis.stop()]));
  const during = async (hook, behaviour, ms) => {
    proxy.hooks[hook] = behaviour;
    await sleep(ms);
    proxy.hooks[hook] = undefined;
  };
  const faults = [
    () => proxy.drop(),
    () => proxy.silence(),
    () => during("reply", (_, link) => link.drop() && false, 20),
    (ms) => during("reply", () => ms, 100),
    (ms) => during("request", () => ms, 100),
    (ms) => redis.admin.client("PAUSE", ms),
    (ms) => Promise.resolve(redis.freeze()).then(() => sleep(ms).then(redis.thaw)),
    () => redis.admin.script("FLUSH"),
  ];
  const everyFault = fc.shuffledSubarray(faults, { minLength: faults.length });
  const order = fc.sample(everyFault, { seed: SEED, numRuns: SECONDS }).flat();
  const spans = fc.sample(fc.noBias(fc.integer({ min: 20, max: 450 })), {
    seed: SEED,
    numRuns: order.length,
  });

  let running = true;
  const runs = together(PROCESSES, (id) =>
    script(client(proxy.url, id), { timeout: SECONDS * 1000 + 60_000 }),
  );
  runs.catch(() => {}).finally(() => (running = false));
  for (let step = 0; running && step < order.length; step++) {
    await sleep(450);
    await order[step](spans[step]);
  }
  const reports = (await runs).map((run) => run.result);

  const sum = (read) => reports.reduce((total, report) => total + (read(report) ?? 0), 0);
  const [decided, missed] = [sum((report) => report.sources.store), sum((report) => report.sources.outage)];
  const slowest = Math.max(...reports.map((report) => report.slowest));
  t.diagnostic(`${decided} checks decided by Redis, ${missed} in outages, slowest ${Math.round(slowest)} ms`);
  assert(decided > 100 && missed > 100, "the faults must bite, and leave room to work");
  assert(slowest < TIMEOUT + SLACK, `${slowest} ms`);
  const onceKeys = (await redis.admin.keys("*:once~*")).length;
  assert.equal(await redis.total("*:once~*"), onceKeys);
  assert(onceKeys >= decided && onceKeys <= decided + missed);
  const [bucket] = (await redis.admin.keys("*:shared~*"))[0].match(/\d+$/);
  for (const key of new Set(reports.flatMap((report) => Object.keys(report.asked)))) {
    const counted = Number(await redis.admin.get(`cooper:rl:=${key}:shared~300d:${bucket}`));
    const [asked, admitted] = [sum((report) => report.asked[key]), sum((report) => report.admitted[key])];
    assert(
      admitted <= counted && counted <= Math.min(asked, MAX),
      `${key}: ${admitted}, ${counted}, ${asked}`,
    );
  }
});
