// node bench/dashboard.mjs: how long the page takes to refresh in Chromium, with 200 busy limiters and 10,000 rules.
import { once } from "node:events";
import { createServer } from "node:http";
import { createLimiter, redisStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import { startRedis } from "../__test__/support/servers.mjs";
import { launchChromium } from "../scripts/chromium.mjs";

const [LIMITERS, RULES, CLIENTS, ROUNDS] = [200, 10_000, 12, 7];
const SPANS = ["15m", "1h", "2d"];

const redis = await startRedis();
const store = redisStore({ url: redis.url, timeout: "25s" });
const several = (length, make) => Array.from({ length }, (_, n) => make(n));

// Each limiter refuses more clients than activity lists, so every list is full.
for (let place = 0; place < LIMITERS; place++) {
  const limiter = createLimiter({ store, name: `route-${place}`, window: "1d", max: 1 });
  await Promise.all(several(3 * CLIENTS, (n) => limiter.consume(`client-${place}-${n % CLIENTS}`)));
}
await store.rules.add(
  several(RULES, (n) => ({ type: "ban", client: `key-${n}`, note: `Ticket ${n}` })),
  { author: "bench" },
);
await store.activity();

// Copies of that traffic stand for the last 60 minutes and 48 hours.
for (const key of await redis.admin.keys("*:activity:{all}:route-*")) {
  const [, stem, number] = /^(.*:[mh])(\d+)$/.exec(key);
  const bucket = await redis.admin.getBuffer(key);
  const copies = several(stem.endsWith("m") ? 60 : 48, (n) => [`${stem}${number - n - 1}`, bucket]);
  await redis.admin.mset(copies.flat());
}

let handler;
const newHandler = () => (handler = dashboard({ store, authorize: () => true }));
const server = createServer((req, res) => handler(req, res)).listen(0, "127.0.0.1");
await once(server, "listening");
const browser = await launchChromium();

/** In the page: from asking for a refresh until its answer has been drawn. */
function refresh() {
  const start = performance.now();
  return new Promise((resolve) => {
    const drawn = () =>
      requestAnimationFrame(() => requestAnimationFrame(() => resolve(performance.now() - start)));
    new PerformanceObserver((list, observer) => {
      if (!list.getEntries().some((entry) => entry.startTime >= start)) return;
      observer.disconnect();
      drawn();
    }).observe({ type: "resource" });
    document.dispatchEvent(new Event("visibilitychange"));
  });
}

console.log("| Span | Median refresh, ms | Slowest, ms |\n| --- | --- | --- |");
for (const span of SPANS) {
  newHandler();
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/#span=${span}`);
  await page.getByRole("heading", { name: `Limiters ${LIMITERS}` }).waitFor({ timeout: 120_000 });
  await page.getByRole("heading", { name: `Rules ${RULES.toLocaleString("en-US")}` }).waitFor();
  const times = [];
  for (let round = 0; round < ROUNDS; round++) {
    // A new handler has no report to reuse, so each round reads all activity.
    newHandler();
    times.push(Math.round(await page.evaluate(refresh)));
  }
  times.sort((a, b) => a - b);
  console.log(`| ${span} | ${times[ROUNDS >> 1]} | ${times.at(-1)} |`);
  await page.close();
}
await browser.close();
server.close();
await store.close();
await redis.stop();
