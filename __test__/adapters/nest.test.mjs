// The storage for @nestjs/throttler, in real Nest apps on Express and on Fastify.
import "reflect-metadata";
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Catch, Controller, Get, Module, UseFilters } from "@nestjs/common";
import { APP_GUARD, NestFactory } from "@nestjs/core";
import { ExpressAdapter } from "@nestjs/platform-express";
import { FastifyAdapter } from "@nestjs/platform-fastify";
import {
  SkipThrottle,
  Throttle,
  ThrottlerException,
  ThrottlerGuard,
  ThrottlerModule,
  ThrottlerStorageService,
} from "@nestjs/throttler";
import { memoryStore } from "cooper-rate-limit";
import { throttlerStorage } from "cooper-rate-limit/nest";
import { admitted, codesIn, inTurn, LONG_MS, stderrOf, storeFor, together } from "../support/kit.mjs";
import { startRedis } from "../support/servers.mjs";

const MINUTE = 60_000;
const START = Date.UTC(2030, 0, 1);

const redis = await startRedis();
after(() => redis.stop());

class Filter {
  catch(error, host) {
    host.switchToHttp().getResponse().status(503).send({ filtered: error.getStatus() });
  }
}
Catch(ThrottlerException)(Filter);

/** Each route's decorators. */
const ROUTES = {
  plain: [],
  other: [],
  strict: [Throttle({ default: { limit: 1, ttl: 10_000 } })],
  free: [SkipThrottle()],
  blocking: [Throttle({ default: { limit: 1, blockDuration: 5 * MINUTE } })],
  unblocking: [Throttle({ default: { limit: 1, blockDuration: 0 } })],
  filtered: [Throttle({ default: { limit: 0 } }), UseFilters(Filter)],
};

/** Resolves to `get(route)`, which gives a response's status, headers and text. */
async function serve(t, Adapter, storage, throttlers = [{ ttl: MINUTE, limit: 2 }]) {
  class Routes {}
  for (const [name, decorators] of Object.entries(ROUTES)) {
    // Nest's key holds the handler's name.
    Object.assign(Routes.prototype, { [name]: () => "ok" });
    const method = Object.getOwnPropertyDescriptor(Routes.prototype, name);
    Reflect.decorate([Get(name), ...decorators], Routes.prototype, name, method);
  }
  Controller()(Routes);
  class App {}
  Module({
    imports: [ThrottlerModule.forRoot({ throttlers, storage })],
    controllers: [Routes],
    providers: [{ provide: APP_GUARD, useClass: ThrottlerGuard }],
  })(App);
  const app = await NestFactory.create(App, new Adapter(), { logger: false, abortOnError: false });
  t.after(() => app.close());
  await app.listen(0, "127.0.0.1");
  const url = await app.getUrl();
  return async (route) => {
    const response = await fetch(`${url}/${route}`);
    return { status: response.status, ...Object.fromEntries(response.headers), text: await response.text() };
  };
}

function onClock(t, options) {
  const clock = { now: START };
  const store = memoryStore({ clock: () => clock.now });
  t.after(() => store.close());
  return { clock, storage: throttlerStorage({ store, ...options }) };
}

const statuses = async (get, route, count) => inTurn(count, async () => (await get(route)).status);
const refusal = (response) => [response.status, response["retry-after"]];

for (const [host, Adapter] of Object.entries({ Express: ExpressAdapter, Fastify: FastifyAdapter })) {
  test(`${host}: Nest's headers count down, and its refusal lasts for ttl`, async (t) => {
    const { clock, storage } = onClock(t);
    const get = await serve(t, Adapter, storage);
    clock.now += 15_000;
    const figures = (response) => ["limit", "remaining", "reset"].map((n) => response[`x-ratelimit-${n}`]);
    assert.deepEqual(figures(await get("plain")), ["2", "1", "45"]);
    assert.deepEqual(figures(await get("plain")), ["2", "0", "45"]);
    const refused = await get("plain");
    assert.deepEqual(refusal(refused), [429, "60"]);
    assert.equal(JSON.parse(refused.text).message, "ThrottlerException: Too Many Requests");
    assert.equal((await get("other")).status, 200);
    clock.now += MINUTE - 1;
    assert.deepEqual(refusal(await get("plain")), [429, "1"]);
    clock.now += 1;
    assert.deepEqual(await statuses(get, "plain", 3), [200, 200, 429]);
  });

  test(`${host}: @Throttle and @SkipThrottle hold, with no warning`, async (t) => {
    const stderr = stderrOf(t);
    const get = await serve(t, Adapter, onClock(t).storage);
    assert.deepEqual(await statuses(get, "free", 4), [200, 200, 200, 200]);
    assert.deepEqual([(await get("plain")).status, (await get("strict")).status], [200, 200]);
    assert.deepEqual(refusal(await get("strict")), [429, "10"]);
    assert.deepEqual(stderr, []);
  });

  test(`${host}: blockDuration outlasts the window, retries do not extend it, and 0 turns it off`, async (t) => {
    const { clock, storage } = onClock(t);
    const get = await serve(t, Adapter, storage);
    clock.now += 15_000;
    await Promise.all([get("blocking"), get("unblocking")]);
    assert.deepEqual(refusal(await get("blocking")), [429, "300"]);
    assert.deepEqual(refusal(await get("unblocking")), [429, "45"]);
    clock.now += 4 * MINUTE;
    assert.deepEqual(refusal(await get("blocking")), [429, "60"]);
    clock.now += MINUTE;
    assert.equal((await get("blocking")).status, 200);
  });

  test(`${host}: an exception filter answers a refusal, and a limit of 0 has a finite wait`, async (t) => {
    const get = await serve(t, Adapter, onClock(t).storage);
    const response = await get("filtered");
    assert.deepEqual([...refusal(response), response.text], [503, "60", '{"filtered":429}']);
  });

  test(`${host}: Retry-After fits a JavaScript timer`, async (t) => {
    const get = await serve(t, Adapter, onClock(t).storage, [{ ttl: 28 * 24 * 60 * MINUTE, limit: 1 }]);
    await get("plain");
    assert.deepEqual(refusal(await get("plain")), [429, "2147483"]);
  });

  test(`${host}: named throttlers count apart`, async (t) => {
    const { clock, storage } = onClock(t);
    const get = await serve(t, Adapter, storage, [
      { name: "short", ttl: 1000, limit: 1 },
      { name: "long", ttl: MINUTE, limit: 2 },
    ]);
    await get("plain");
    assert.equal((await get("plain"))["retry-after-short"], "1");
    clock.now += 1000;
    assert.equal((await get("plain")).status, 200);
    clock.now += 1000;
    assert.equal((await get("plain"))["retry-after-long"], "60");
  });
}

test("two apps on one Redis admit exactly the limit between them", async (t) => {
  const apps = await together(2, (n) => {
    // Unequal options, so that each has a connection of its own.
    const storage = throttlerStorage({ store: storeFor(t, { url: redis.url, timeout: `${10 + n}s` }) });
    return serve(t, [ExpressAdapter, FastifyAdapter][n], storage, [{ ttl: LONG_MS, limit: 7 }]);
  });
  const responses = await together(20, (n) => apps[n % 2]("plain"));
  assert.equal(admitted(responses.map(({ status }) => ({ allowed: status === 200 }))), 7);
  assert.equal(responses.filter(({ status }) => status === 429).length, 13);
});

test("a sliding log blocks when Nest's own storage does, and for as long", async (t) => {
  for (const blockDuration of [0, MINUTE, 3 * MINUTE]) {
    const { clock, storage } = onClock(t, { algorithm: "sliding-log" });
    const now = t.mock.method(Date, "now", () => clock.now);
    const theirs = new ThrottlerStorageService();
    for (let step = 0; step < 200; step++) {
      clock.now += ((step * 7) % 23) * 1000;
      const [ours, own] = await together(2, async (n) => {
        const record = await [storage, theirs][n].increment("k", MINUTE, 3, blockDuration, "default");
        return record.isBlocked ? { wait: record.timeToBlockExpire } : { hits: record.totalHits };
      });
      assert.deepEqual(ours, own, `blockDuration ${blockDuration}, step ${step}`);
    }
    theirs.onApplicationShutdown();
    now.mock.restore();
  }
});

test("a block that is shorter than the window frees nothing early", async (t) => {
  const { storage } = onClock(t);
  const [, second] = await inTurn(2, () => storage.increment("k", MINUTE, 1, 5000, "default"));
  assert.equal(second.timeToBlockExpire, 60);
});

test("an infinite limit refuses nothing, and a fraction is rounded down", async (t) => {
  const { storage } = onClock(t);
  const blocked = (limit) =>
    inTurn(2, async () => (await storage.increment("k", MINUTE, limit, MINUTE, "default")).isBlocked);
  assert.deepEqual(await blocked(Number.POSITIVE_INFINITY), [false, false]);
  assert.deepEqual(await blocked(1.5), [false, true]);
});

test("a ttl that keeps changing is warned of once, and loses no other count", async (t) => {
  const [stderr, { storage }] = [stderrOf(t), onClock(t)];
  await storage.increment("k", MINUTE, 1, 0, "default");
  await together(300, (n) => storage.increment("k", 1000 + n, 1, 0, "moving"));
  assert.deepEqual(codesIn(stderr), ["MANY_LIMITERS"]);
  assert.equal((await storage.increment("k", MINUTE, 1, 0, "default")).isBlocked, true);
});

test("bad options are refused at once, and a negative limit fails its requests", async (t) => {
  stderrOf(t);
  assert.throws(() => throttlerStorage({ ttl: 1000 }), /Use ttl in ThrottlerModule/);
  assert.throws(() => throttlerStorage({ store: {} }), { option: "store" });
  assert.throws(() => throttlerStorage({ algorithm: "leaky" }), { option: "algorithm" });
  const { storage } = onClock(t);
  await assert.rejects(storage.increment("k", MINUTE, -1, 0, "default"), /limit is -1/);
});

test("a ttl that was meant as seconds is served as the shortest window, with one warning", async (t) => {
  const [stderr, { clock, storage }] = [stderrOf(t), onClock(t)];
  const get = await serve(t, ExpressAdapter, storage, [{ ttl: 60, limit: 1 }]);
  assert.deepEqual(await statuses(get, "plain", 2), [200, 429]);
  clock.now += 100;
  assert.equal((await get("plain")).status, 200);
  assert.deepEqual(codesIn(stderr), ["ADJUSTED"]);
  assert.match(stderr[0], /ttl of 60, which is served as 100ms.*milliseconds/);
});

test("a ttl of years is served as the longest window", async (t) => {
  const [stderr, { storage }] = [stderrOf(t), onClock(t)];
  const records = await inTurn(2, () => storage.increment("k", 1e12, 1, 1e12, "years"));
  assert.deepEqual([records[0].isBlocked, records[1].timeToExpire], [false, 366 * 86_400]);
  assert.deepEqual(codesIn(stderr), ["ADJUSTED"]);
});

test("a limit that is too large for a sliding log is counted by a sliding window, with one warning", async (t) => {
  const [stderr, { storage }] = [stderrOf(t), onClock(t, { algorithm: "sliding-log" })];
  const records = await together(20_001, () => storage.increment("k", MINUTE, 20_000, 0, "large"));
  assert.equal(records.filter(({ isBlocked }) => isBlocked).length, 1);
  assert.deepEqual(codesIn(stderr), ["ADJUSTED"]);
});
