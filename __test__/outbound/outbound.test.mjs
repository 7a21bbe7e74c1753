// `limitedFetch` with a function in place of the network: its options, its pauses, and each pair with another feature.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { limitedFetch } from "cooper-rate-limit/outbound";
import { codesIn, freshName, gate, inTurn, LONG, started, stderrOf, storeFor } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

/** Nothing is ever sent there. */
const API = "https://api.example";
const RATE = { window: LONG, max: 1000 };
const TOKENS = { window: LONG, max: 1000, unit: "tokens" };
const REFUSED = { code: "ERR_RATE_LIMIT_REFUSED" };
const answering = (status, headers) => async () => new Response("{}", { status, headers });

/** The fetch, and a limiter on the same counters. */
function pair(ofLimiter, own) {
  const shared = { name: freshName(), store: memoryStore(), ...ofLimiter };
  return [
    limitedFetch({ ...shared, fetch: answering(200), ...own }),
    createLimiter({ ...shared, lockout: "manual" }),
  ];
}

const usedOf = async (limiter, key = API, options = undefined) =>
  (await limiter.usage(key, options)).map(({ used }) => used);

/** How long such a response pauses its key, on a clock that stands still. */
async function pauseOf(status, headers) {
  const store = memoryStore({ clock: () => 1_800_000_000_000 });
  const [call, twin] = pair(
    { store, limits: [RATE, TOKENS] },
    { cost: { tokens: 50 }, fetch: answering(status, headers) },
  );
  assert.equal((await call(API)).status, status);
  const { retryAfterMs } = await twin.peek(API);
  await store.close();
  return retryAfterMs;
}

/** The server's clock is years behind ours. */
const date = "Sun, 06 Nov 2016 08:49:37 GMT";
const epoch = Date.parse(date) / 1000;
const openai = (unit, remaining, reset) => ({
  [`x-ratelimit-remaining-${unit}`]: remaining,
  [`x-ratelimit-reset-${unit}`]: reset,
});
const anthropic = (unit, remaining, reset = "2016-11-06T08:49:49Z") => ({
  date,
  [`anthropic-ratelimit-${unit}-remaining`]: remaining,
  [`anthropic-ratelimit-${unit}-reset`]: reset,
});
const github = (remaining, reset) => ({
  date,
  "x-ratelimit-remaining": remaining,
  "x-ratelimit-reset": reset,
});

test("each provider's headers pause the key for as long as they say, by the server's clock", async () => {
  for (const [status, headers, ms] of [
    [429, { "retry-after": "7" }, 7000],
    [503, { "retry-after": "1.5" }, 1500],
    [429, { "retry-after": "7", "retry-after-ms": "250.5" }, 251],
    [429, { "retry-after": "0" }, 100],
    [429, { date, "retry-after": "Sun, 06 Nov 2016 08:50:07 GMT" }, 30_000],
    [429, { date, "retry-after": "Sunday, 06-Nov-16 08:50:07 GMT" }, 30_000],
    [429, { date, "retry-after": "Sun Nov  6 08:50:07 2016" }, 30_000],
    [429, { "retry-after": "2", ...anthropic("requests", 0) }, 2000],
    [429, {}, 1000],
    [429, github(0, 9), 9000],
    [503, {}, 0],
    [200, { "retry-after": "7" }, 0],
    [200, { ratelimit: '"a;b, c";r=0;t=30, "day";r=5;t=900' }, 30_000],
    [200, { ratelimit: '"a";a=0;w=20' }, 20_000],
    [200, { ratelimit: '"a";r=1;t=30' }, 0],
    [200, { ratelimit: "limit=100, remaining=0, reset=5" }, 5000],
    [200, { "ratelimit-remaining": 0, "ratelimit-reset": 4 }, 4000],
    [200, openai("requests", 0, "6m0s"), 360_000],
    [200, openai("requests", 0, "1m2.345678s"), 62_345],
    [200, openai("requests", 0, "120.5ms"), 120],
    [200, openai("requests", 1, "6m0s"), 0],
    [200, { ...openai("requests", 0, "2s"), ...openai("tokens", 49, "3s") }, 3000],
    [200, openai("tokens", 50, "3s"), 0],
    ...["requests", "tokens", "input-tokens", "output-tokens"].map((unit) => [
      200,
      anthropic(unit, 0),
      12_000,
    ]),
    [200, anthropic("tokens", 49, "2016-11-06T09:49:49+01:00"), 12_000],
    [403, github(0, epoch + 60), 60_000],
    [200, github(0, (epoch + 60) * 1000), 60_000],
    [200, github(1, epoch + 60), 0],
  ])
    assert.equal(await pauseOf(status, headers), ms, JSON.stringify([status, headers]));
});

test("a header that is garbage, negative or in the past counts as absent, and a huge one pauses for an hour", async () => {
  const unreadable = [
    "",
    "soon 3000",
    "-5",
    "-5s",
    "NaN",
    "Infinity",
    "0x10",
    "1e9",
    "5, 5",
    '"',
    "é",
    "Mon 99:99:99 x",
  ];
  for (const text of [
    ...unreadable,
    "Sun, 06 Nov 2016 08:00:00 GMT",
    "2016-11-06T08:00:00Z",
    `${epoch - 5}`,
  ]) {
    const headers = {
      ...github(0, text),
      ...openai("tokens", 0, text),
      "retry-after": text,
      ratelimit: text,
    };
    assert.deepEqual([await pauseOf(200, headers), await pauseOf(429, headers)], [0, 1000], text);
  }
  for (const text of unreadable)
    assert.equal(await pauseOf(200, { ...github(text, 60), date: text }), 0, text);
  for (const ratelimit of [
    '"a";r=0;t=-5',
    '"a";r=-1;t=5',
    '"a";r=0;t="5"',
    '"a";r=0',
    "remaining=(0), reset=5",
  ])
    assert.equal(await pauseOf(200, { ratelimit }), 0, ratelimit);
  for (const text of ["86400", "9".repeat(400), "9999-01-01T00:00:00Z", "99999h"])
    assert.deepEqual(
      [await pauseOf(429, { "retry-after": text }), await pauseOf(200, github(0, text))],
      [3.6e6, 3.6e6],
    );
});

test("no header raises a limit, or shortens a pause", async () => {
  const [limited] = pair(
    { window: LONG, max: 1 },
    { timeout: "0ms", fetch: answering(200, github(5000, 1)) },
  );
  await limited(API);
  await assert.rejects(limited(API), REFUSED);

  const [late, pauses] = [gate(), ["600", "1"]];
  const fetch = async () => {
    const pause = pauses.shift();
    if (pause === "1") late.open();
    await late.wait();
    return answering(429, { "retry-after": pause })();
  };
  const [call, twin] = pair(RATE, { fetch });
  await Promise.all([call(API), call(API)]);
  assert((await twin.peek(API)).retryAfterMs > 500_000);
});

test("a pause holds in another process, for that key alone", async (t) => {
  const shared = { name: freshName(), ...RATE, timeout: "1s" };
  await limitedFetch({
    ...shared,
    store: storeFor(t, redis.url),
    fetch: answering(429, { "retry-after": "600" }),
  })(API);
  const { result } = await script(`import { limitedFetch } from "cooper-rate-limit/outbound";
    const store = redisStore({ url: "${redis.url}", timeout: "10s" });
    const call = limitedFetch({ ...${JSON.stringify(shared)}, store, fetch: async () => new Response() });
    const outcome = (url) => call(url).then(({ status }) => status, ({ decision }) => decision.refusedBy.cause);
    console.log(JSON.stringify([await outcome("${API}/other"), await outcome("https://other.example")]));`);
  assert.deepEqual(result, ["lock", 200]);
});

test("with Redis down it follows onStoreError, and a pause holds in the process that saw it", async (t) => {
  stderrOf(t);
  const dying = await started(t, startRedis());
  const store = storeFor(t, dying.url);
  const make = (onStoreError, fetch) =>
    pair({ store, onStoreError, window: LONG, max: 2 }, { timeout: "0ms", fetch })[0];
  const outcomes = (call) =>
    inTurn(3, () =>
      call(API).then(
        ({ status }) => status,
        ({ decision }) => decision.allowed,
      ),
    );
  const pausing = answering(429, { "retry-after": "600" });
  const pausedBefore = make("allow", pausing);
  await pausedBefore(API);
  await dying.stop();
  assert.deepEqual(await outcomes(make("local", answering(200))), [200, 200, false]);
  assert.deepEqual(await outcomes(make("allow", answering(200))), [200, 200, 200]);
  assert.deepEqual(await outcomes(make("deny", answering(200))), [false, false, false]);
  for (const mode of ["local", "allow"])
    assert.deepEqual(await outcomes(make(mode, pausing)), [429, false, false]);
  assert.deepEqual(await outcomes(pausedBefore), [false, false, false]);
});

test("no path, query or credential gets into Redis, an error or a warning", async (t) => {
  const stderr = stderrOf(t);
  const store = storeFor(t, { url: redis.url, prefix: "plain", hashKeys: false });
  const url = "https://user:secret@api.example/secret?key=secret";
  const init = { headers: { authorization: "Bearer secret" } };
  const [call] = pair(
    { store, ...RATE },
    { timeout: "0ms", fetch: answering(429, { "retry-after": "600" }) },
  );
  await call(url, init);
  const refusal = await call(url, init).catch((error) => error);

  const broken = async () => new Response(new ReadableStream({ pull: (body) => body.error(new Error(url)) }));
  const [settling] = pair({ store, ...RATE }, { fetch: broken, settle: (_, response) => response.json() });
  await assert.rejects((await settling(url, init)).text());
  const keys = await redis.admin.keys("plain*");
  assert.match(keys.join(), /api\.example/);
  assert.doesNotMatch(JSON.stringify([keys, refusal.message, refusal, await store.activity()]), /secret/);
  assert.deepEqual([refusal.code, stderr], [REFUSED.code, []]);
});

test("the key is the origin unless one is given, and a URL that is not HTTP is not counted", async () => {
  const [call, twin] = pair(RATE, { key: (request) => request.headers.get("x-org") });
  for (const url of ["HTTPS://API.example:443/a", new URL(`${API}/b?c`), new Request(API), "data:,"])
    await call(url);
  await call(API, { headers: { "x-org": "acme" } });
  assert.deepEqual(
    [await usedOf(twin), await usedOf(twin, "acme"), await usedOf(twin, "null")],
    [[3], [1], [0]],
  );
  await assert.rejects(call("/relative"), TypeError);
});

test("a call that waits is sent with the URL and headers that it was given", async () => {
  const echo = async (url, { headers }) => new Response(`${url} ${headers.get("x-page")}`);
  const [call] = pair({ concurrent: 1 }, { fetch: echo });
  const [url, init] = [new URL(API), { headers: {} }];
  const calls = [1, 2].map(async (page) => {
    url.search = init.headers["x-page"] = `${page}`;
    return (await call(url, init)).text();
  });
  assert.deepEqual(await Promise.all(calls), [`${API}/?1 1`, `${API}/?2 2`]);
});

test("calls of a higher priority go first, also from another limitedFetch of that name", async () => {
  const [shared, sent] = [{ name: freshName(), store: memoryStore(), concurrent: 1 }, []];
  const fetch = async (url) => new Response(`${sent.push(new URL(url).pathname)}`);
  const [batch, twin] = pair(shared, { fetch, priority: "low" });
  const [chat] = pair(shared, { fetch, priority: ({ url }) => (url.endsWith("high") ? "high" : undefined) });
  const hold = await twin.consume(API);
  const calls = [batch(`${API}/low`), chat(`${API}/normal`), chat(`${API}/high`)];
  await nextTurn();
  await twin.release(hold);
  await Promise.all(calls);
  assert.deepEqual(sent, ["/high", "/normal", "/low"]);
});

test("a response is the very same object if nothing waits for its body", async () => {
  const response = new Response("{}");
  assert.equal(await pair(RATE, { fetch: async () => response })[0](API), response);
});

test("a body is read only a little ahead of its caller", async () => {
  let sent = 0;
  const body = new ReadableStream({ pull: (stream) => stream.enqueue(new Uint8Array(1024).fill(++sent)) });
  const [call, twin] = pair(
    { concurrent: 1 },
    { fetch: async () => new Response(body), settle: () => undefined },
  );
  const response = await call(API);
  await until(() => sent >= 16);
  assert.deepEqual([await usedOf(twin), sent < 20], [[1], true]);
  await response.body.cancel();
});

test("an abort just as the headers arrive frees the slot", async () => {
  const controller = new AbortController();
  async function fetch() {
    controller.abort();
    return new Response(new ReadableStream());
  }
  const [call, twin] = pair({ concurrent: 1 }, { fetch });
  const response = await call(API, { signal: controller.signal });
  assert.deepEqual(await usedOf(twin), [0]);
  await assert.rejects(response.text(), { name: "AbortError" });
});

test("a 2xx is settled, another status keeps only its request, and a rejection keeps its estimate", async () => {
  const settle = async (_, response) => ({ tokens: (await response.json()).used });
  for (const [fetch, used] of [
    [async () => Response.json({ used: 7 }), [1, 7, 0]],
    [async () => Response.json({ used: 7 }, { status: 500 }), [1, 0, 0]],
    [() => Promise.reject(new Error("No route.")), [1, 100, 0]],
  ]) {
    const [call, twin] = pair(
      { limits: [RATE, TOKENS, { concurrent: 1 }] },
      { cost: { tokens: 100 }, settle, fetch },
    );
    await call(API).catch(() => {});
    await until(async () => (await usedOf(twin))[2] === 0);
    assert.deepEqual(await usedOf(twin), used);
  }
});

test("a settle that fails, gives no cost or never returns leaves the estimate, the response and the slot", async (t) => {
  const stderr = stderrOf(t);
  for (const settle of [() => assert.fail("broken"), () => ({ tokens: -1 }), () => new Promise(() => {})]) {
    const [call, twin] = pair({ limits: [TOKENS, { concurrent: 1 }] }, { cost: { tokens: 100 }, settle });
    assert.equal(await (await call(API)).text(), "{}");
    await until(async () => (await usedOf(twin))[1] === 0);
    assert.deepEqual(await usedOf(twin), [100, 0]);
  }
  assert.deepEqual(codesIn(stderr), ["HOOK_FAILED"]);
});

test("a period reserves the estimate until it is settled, or until the call ends without that", async () => {
  const held = gate();
  const fetch = (url) =>
    held.wait().then(() => (url.endsWith("ok") ? new Response("{}") : assert.fail("No route.")));
  const [call, twin] = pair(
    { period: "year", max: 1000, unit: "tokens" },
    { cost: { tokens: 100 }, settle: () => ({ tokens: 7 }), fetch },
  );
  const figures = async () => (await twin.usage(API)).flatMap(({ used, reserved }) => [used, reserved]);
  const first = call(`${API}/ok`);
  await held.reached;
  assert.deepEqual(await figures(), [100, 100]);
  held.open();
  await (await first).text();
  await assert.rejects(call(API), /No route/);
  assert.deepEqual(await figures(), [107, 0]);
});

test("by counts each part apart, and a pause holds for all of them", async () => {
  const fetch = (url) => answering(url.endsWith("pause") ? 429 : 200, { "retry-after": "600" })();
  const by = { user: (request) => request.headers.get("x-user") };
  const [call] = pair({ window: LONG, max: 1, per: "user" }, { by, fetch, timeout: "0ms" });
  const as = (user, path = "") =>
    call(API + path, { headers: { "x-user": user } }).then(
      ({ status }) => status,
      ({ decision }) => decision.refusedBy.cause,
    );
  assert.deepEqual(
    [await as("ann"), await as("ann"), await as("bob", "/pause"), await as("cy")],
    [200, "tier", 429, "lock"],
  );
  await assert.rejects(call(API), { code: "ERR_RATE_LIMIT_BAD_RESULT", message: /by\.user/ });
});

test("a pause stops a leased key too", async (t) => {
  const fetch = (url) => answering(url.endsWith("pause") ? 429 : 200, { "retry-after": "600" })();
  const [call, twin] = pair(
    { store: storeFor(t, redis.url), window: LONG, max: 1e6, lease: true },
    { fetch, timeout: "0ms" },
  );
  await until(async () => (await call(API)).ok && (await twin.consume(API)).source === "lease");
  await call(`${API}/pause`);
  await assert.rejects(call(API), REFUSED);
});

test("close rejects the calls that wait, and drain waits for a body and its settlement", async (t) => {
  const [store, shared] = [
    storeFor(t, redis.url),
    { name: freshName(), limits: [TOKENS, { concurrent: 1 }] },
  ];
  const { readable, writable } = new TransformStream();
  const settle = async (_, response) => ({ tokens: await response.json() });
  const [call] = pair(
    { ...shared, store },
    { cost: { tokens: 100 }, settle, fetch: async () => new Response(readable) },
  );
  const response = await call(API);
  const waiting = assert.rejects(call(API), { code: "ERR_RATE_LIMIT_CLOSED" });
  const closing = store.close({ drain: "1m" });
  await waiting;
  await new Blob(["7"]).stream().pipeTo(writable);
  await closing;
  const [, twin] = pair({ ...shared, store: storeFor(t, redis.url) }, { cost: { tokens: 0 } });
  assert.deepEqual([await response.text(), await usedOf(twin)], ["7", [7, 0]]);
});

test("a call in flight still gets its response after close", async () => {
  const store = memoryStore();
  const fetch = () => store.close().then(answering(429));
  const [call] = pair({ store, limits: [TOKENS, { concurrent: 1 }] }, { cost: { tokens: 1 }, fetch });
  assert.equal(await (await call(API)).text(), "{}");
});

test("an option that cannot work is refused by name", async (t) => {
  stderrOf(t);
  for (const [option, value, rest] of [
    ["lockout", "1m"],
    ["lockout", "manual"],
    ["overshoot", 5],
    ["timeout", 5000],
    ["wait", "5s"],
    ["key", {}],
    ["priority", "urgent"],
    ["cost", { tokens: () => 1 }],
    ["cost", undefined, { unit: "tokens" }],
    ["by", { user: "ann" }],
    ["settle", 5],
    ["fetch", "undici"],
    ["name", undefined],
  ])
    assert.throws(
      () => limitedFetch({ name: freshName(), store: memoryStore(), ...RATE, ...rest, [option]: value }),
      { option },
    );
  await assert.rejects(pair(RATE, { cost: () => -1 })[0](API), { code: "ERR_RATE_LIMIT_BAD_RESULT" });
  const [call, twin] = pair(
    { concurrent: 1 },
    { fetch: async () => ({ ok: true, headers: new Headers(), body: {} }) },
  );
  await assert.rejects(call(API), /not a web stream/);
  assert.deepEqual(await usedOf(twin), [0]);
});
