import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter, memoryStore, rateLimit, redisStore } from "cooper-rate-limit";
import fc from "fast-check";
import { admitted, codesIn, inTurn, limiterOn, stderrOf } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const store = memoryStore();
const base = { window: "1m", max: 5, store };

test("a window means what a person means by it", async () => {
  const meant = {
    "1 hour": 3.6e6,
    "1H": 3.6e6,
    " 10s ": 1e4,
    "1.5h": 5.4e6,
    "1h30m": 5.4e6,
    "500ms": 500,
    "366 days": 31_622_400_000,
  };
  for (const [window, ms] of Object.entries(meant)) {
    assert.equal(
      (await limiterOn(store, { window, algorithm: "sliding-log" }).consume("a")).resetMs,
      ms,
      window,
    );
  }
});

test("a 30-day window holds in memory", async () => {
  const limiter = limiterOn(store, { window: "30d", max: 1 });
  assert.equal(admitted(await inTurn(5, () => limiter.consume("a"))), 1);
});

test("numbers and words are read as they come from an environment variable", async () => {
  for (const max of ["5", " 5\n", 5n]) assert.equal((await limiterOn(store, { max }).peek("a")).limit, 5);
  const typed = { algorithm: "Token_Bucket", burst: "3", ipv6Subnet: "/64", onStoreError: " DENY " };
  assert.equal((await limiterOn(store, typed).peek("a")).limit, 3);
  for (const options of [
    { trustProxy: "2" },
    { trustProxy: "loopback, 10.0.0.0/8" },
    { shadow: "false", headers: "False" },
    { headers: "legacy,draft-10" },
  ]) {
    assert.equal(typeof rateLimit({ ...base, ...options }), "function");
  }
});

test("max: 0 refuses everything", async () => {
  const { allowed, retryAfterMs } = await limiterOn(store, { max: 0 }).consume("a");
  assert.deepEqual([allowed, retryAfterMs], [false, Infinity]);
});

const tier = { window: "1s", max: 1 };
const noTier = { window: undefined, max: undefined };
const refused = [
  [{ window: "1M" }, "window", /"1M".*minutes or months.*"1m"/],
  [{ window: 60 }, "window", /is 60: a number has no unit.*"10s"/],
  [{ window: "60000" }, "window", /"60000": a number has no unit/],
  [{ window: "0s" }, "window", /"0s".*100ms to 366d/],
  [{ window: "367d" }, "window", /100ms to 366d/],
  [{ window: "1 minuet" }, "window", /"1 minuet".*unit/],
  [{ window: "1 month" }, "window", /number of days/],
  [{ window: undefined }, "window", /missing.*"1m"/],
  ...[-1, 1.5, Number.NaN, "", "1,000", "5 requests", null, true].map((max) => [
    { max },
    "max",
    /whole number.*100/,
  ]),
  [{ max: Infinity }, "max", /use skip/],
  [{ max: undefined }, "max", /missing/],
  [{ max: 10_001, algorithm: "sliding-log" }, "max", /0 to 10000/],
  [{ algorithm: "leaky" }, "algorithm", /"token-bucket"/],
  [{ burst: 3 }, "burst", /only a token bucket/],
  [{ limits: [tier] }, "window", /limits is set too/],
  [{ ...noTier, limits: [] }, "limits", /lists nothing/],
  [{ ...noTier, limits: [tier, { window: "1000ms", max: 2 }] }, "limits", /two tiers/],
  [{ ...noTier, limits: [tier, { window: 5, max: 2 }] }, "limits[1].window", /no unit/],
  [{ lockout: 900 }, "lockout", /no unit/],
  [{ name: " " }, "name", /1 to 128/],
  [{ ipv6Subnet: 129 }, "ipv6Subnet", /1 to 128/],
  [{ key: "x-api-key" }, "key", /not a function/],
  [{ trustProxy: true }, "trustProxy", /any client could choose/],
  [{ trustProxy: ["10.0.0.0/33"] }, "trustProxy", /10.0.0.0\/33/],
  [{ trustProxy: "0.0.0.0/0" }, "trustProxy", /any client could choose/],
  [{ count: "errors" }, "count", /"failures"/],
  [{ headers: "draft-7" }, "headers[0]", /"draft-10"/],
  [{ store: "redis://:hunter2@cache" }, "store", /^store is a URL: .*redisStore/],
  [{ windowMs: 60_000 }, "windowMs", /Use window/, "UNKNOWN"],
  [{ keyGenerator: () => 1 }, "keyGenerator", /Use key/, "UNKNOWN"],
  [{ trustproxy: 1 }, "trustproxy", /Use trustProxy/, "UNKNOWN"],
  [{ path: "/" }, "path", /The options are window, max/, "UNKNOWN"],
];

test("a bad option is refused at creation, with its name, its value and a right form, on stderr too", (t) => {
  const stderr = stderrOf(t);
  for (const [options, option, message, kind = "INVALID"] of refused) {
    assert.throws(() => rateLimit({ ...base, ...options }), {
      code: `ERR_RATE_LIMIT_${kind}_OPTION`,
      option,
      message,
    });
    assert.deepEqual(codesIn(stderr.splice(0)), [`${kind}_OPTION`], option);
  }
  assert.throws(() => rateLimit(), { option: "options", message: /window: "1m", max: 100/ });
  assert.throws(() => createLimiter(base), { option: "name", message: /missing/ });
  assert.throws(() => createLimiter({ ...base, name: "a", max: {} }), { option: "max" });
  assert.throws(() => memoryStore({ maxKeys: 0 }), { option: "maxKeys" });
});

test("a bad store option is refused without showing a password", (t) => {
  const stderr = stderrOf(t);
  for (const [options, option, message] of [
    ["http://:hunter2@127.0.0.1", "url", /redis, rediss/],
    ["redis://:hunter2/x@127.0.0.1", "url", /percent-encoded/],
    ["redis://user:1#hunter2@127.0.0.1", "url", /percent-encoded/],
    ["127.0.0.1:6380,password=hunter2,ssl=True", "url", /not a host/],
    ["redis://:hunter2@127.0.0.1/zero", "url", /database number/],
    ["", "url", /missing.*COOPER_VALKEY_URL/],
    [{ url: "127.0.0.1:1", cluster: ["redis://:hunter2@127.0.0.1:1"] }, "url", /cluster is set too/],
    [{ sentinel: { nodes: ["127.0.0.1:1"] } }, "sentinel.name", /missing/],
    [{ url: "127.0.0.1:1", tls: { ca: "./hunter2.pem" } }, "tls", /no PEM certificate.*not their paths/],
    [{ url: "127.0.0.1:1", prefix: "{app}" }, "prefix", /hash tag/],
    [{ url: "127.0.0.1:1", timeout: 250 }, "timeout", /no unit/],
    [{ host: "127.0.0.1", password: "hunter2" }, "host", /Use url/],
  ]) {
    assert.throws(() => redisStore(options), { option, message });
  }
  assert.doesNotMatch(stderr.join(), /hunter2/);
});

test("no value of any option gives anything but a limiter or a coded refusal", (t) => {
  stderrOf(t);
  const names =
    "window max algorithm burst limits lockout name ipv6Subnet onStoreError key trustProxy cost skip count shadow headers";
  const anything = fc.anything({
    withBigInt: true,
    withNullPrototype: true,
    withSparseArray: true,
    stringUnit: "binary",
  });
  const property = fc.property(fc.constantFrom(...names.split(" ")), anything, (name, value) => {
    try {
      return typeof rateLimit({ ...base, [name]: value }) === "function";
    } catch (error) {
      return /^ERR_RATE_LIMIT_(INVALID|UNKNOWN)_OPTION$/.test(error.code) && !/\p{Cc}/u.test(error.message);
    }
  });
  fc.assert(property, { seed: 1, numRuns: 3000 });
});

test("the default store follows Cooper's variables", async (t) => {
  const redis = await startRedis({ password: "p@ss/word" });
  t.after(redis.stop);
  const url = `:p%40ss%2Fword@127.0.0.1:${redis.port}`;
  const source = `
    const limiters = ["a", "b"].map((name) => createLimiter({ name, window: "300d", max: 5 }));
    console.log((await limiters[0].consume("k")).remaining);`;
  for (const [env, remaining, warnings] of [
    [{ COOPER_VALKEY_URL: `redis://${url}`, COOPER_CACHE_URL: "127.0.0.1:1" }, 4, []],
    [{ COOPER_VALKEY_URL: "", COOPER_CACHE_URL: ` ${url}\n` }, 3, []],
    [{ COOPER_VALKEY_URL: " " }, 4, ["MEMORY_STORE"]],
  ]) {
    const { result, stderr } = await script(source, { env });
    assert.deepEqual([result, codesIn(stderr)], [remaining, warnings]);
  }
});

test("one name with two policies gets one warning", (t) => {
  const stderr = stderrOf(t);
  for (const options of [{ max: 1 }, { max: 2, window: "60s" }, { window: "1h" }, { window: "2h" }]) {
    createLimiter({ ...base, name: "twice", ...options });
  }
  assert.deepEqual(codesIn(stderr), ["TWO_POLICIES"]);
  assert.match(stderr[0], /1m and 1h/);
});
