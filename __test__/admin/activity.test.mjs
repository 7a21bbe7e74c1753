// Who was refused, by what and when.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { after, beforeEach, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/fetch";
import { codesIn, inTurn, joined, LONG, limiterOn, stderrOf, storeFor, together } from "../support/kit.mjs";
import { script } from "../support/programs.mjs";
import { dropLink } from "../support/proxy.mjs";
import { behindProxy, otherProcess, placesWith } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const totalOf = (points, name) => points.reduce((sum, point) => sum + point[name], 0);
const request = (key) => new Request("http://app.example", { headers: { key } });
const handlerOn = (store, options) =>
  rateLimit({ name: "web", window: LONG, max: 5, store, key: (req) => req.headers.get("key"), ...options })(
    () => new Response(),
  );

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    test("it gives the totals, what refused, and the heaviest clients", async (t) => {
      const store = open(t);
      const limits = [
        { name: "wide", window: "366d", max: 50 },
        { window: LONG, max: 5 },
      ];
      const limiter = limiterOn(store, { name: "api", limits, lockout: "manual" });
      const ban = await store.rules.add({ type: "ban", client: { ip: "2001:db8::/32" } });
      await limiter.block({ ip: "10.0.0.1" }, "1h");
      for (const [key, count] of [
        ["abc", 105],
        [{ ip: "2001:db8::1" }, 30],
        [{ ip: "10.0.0.1" }, 20],
      ])
        await inTurn(count, () => limiter.consume(key));
      await together(2000, (n) => limiter.consume(`light ${n}`));
      await limiter.peek("abc");
      await limiterOn(store, { name: "other" }).consume("abc");
      const [{ series, busiest, ...api }, ...others] = await store.activity({ since: "15m", limiter: "api" });
      assert.deepEqual(api, {
        limiter: "api",
        admitted: 2005,
        refused: 150,
        wouldRefuse: 0,
        refusedBy: [
          { cause: "tier", tier: "300d", count: 100 },
          { cause: "rule", rule: ban.id, count: 30 },
          { cause: "lock", count: 20 },
        ],
        outages: [],
        mostRefused: [
          { id: ABC, count: 100 },
          { id: "2001:db8::/56", count: 30 },
          { id: "10.0.0.1", count: 20 },
        ],
      });
      assert.deepEqual(
        [busiest.length, busiest.slice(0, 3).map((client) => client.id)],
        [10, api.mostRefused.map((client) => client.id)],
      );
      assert.deepEqual([series.length, totalOf(series, "refused"), others], [16, 150, []]);
      const byHour = await store.activity({ since: "2 days" });
      assert.deepEqual(
        byHour.map(({ limiter, admitted, series }) => [limiter, admitted, series.length]),
        [
          ["api", 2005, 49],
          ["other", 1, 49],
        ],
      );
    });

    test("a label is asked for only a few clients, is cut between characters, and may fail", async (t) => {
      const [store, stderr] = [open(t), stderrOf(t)];
      const labels = {
        abc: () => `\x1b${"é".repeat(99)}`,
        later: async () => 7,
        bad: () => assert.fail("no tenant"),
      };
      const asked = t.mock.fn((req) => labels[req.headers.get("key")]?.());
      const handle = handlerOn(store, { label: asked });
      for (const [key, count] of [
        ["abc", 400],
        ["later", 300],
        ["bad", 200],
      ])
        await together(count, () => handle(request(key)));
      await together(1000, (n) => handle(request(`light ${n}`)));
      const [{ mostRefused }] = await store.activity();
      assert.deepEqual(
        mostRefused.map(({ label, count }) => [label, count]),
        [
          [`\x1b${"é".repeat(31)}`, 395],
          ["7", 295],
          [undefined, 195],
        ],
      );
      assert(asked.mock.callCount() < 100);
      assert.deepEqual(codesIn(stderr), where === "in memory" ? ["HOOK_FAILED"] : []);
    });

    test("what a shadow limiter would have refused is told apart", async (t) => {
      const store = open(t);
      const handle = handlerOn(store, { shadow: true });
      await inTurn(8, () => handle(request("abc")));
      const [{ admitted, refused, wouldRefuse, mostRefused }] = await store.activity();
      assert.deepEqual([admitted, refused, wouldRefuse, mostRefused], [8, 0, 3, [{ id: ABC, count: 3 }]]);
    });

    test("in a flood the totals stay exact, and a client's count close", async (t) => {
      const store = open(t);
      const limiter = limiterOn(store);
      for (let n = 0; n < 200_000; n++) await limiter.consume(n % 4 ? "abc" : "other");
      const [{ admitted, refused, mostRefused }] = await store.activity();
      assert.deepEqual([admitted, refused, mostRefused[0].id], [10, 199_990, ABC]);
      assert(Math.abs(mostRefused[0].count - 150_000) < 9000, `${mostRefused[0].count}`);
    });

    test("clear() deletes it, unsent figures too", async (t) => {
      const store = open(t);
      const limiter = limiterOn(store);
      await limiter.consume("a");
      await store.activity();
      await limiter.consume("a");
      await store.clear();
      assert.deepEqual([await store.activity(), await redis.admin.keys("*")], [[], []]);
    });
  });
}

test("it keeps an hour by the minute and two days by the hour, and one who comes late gets in", async () => {
  let now = Date.UTC(2030, 0, 1);
  const store = memoryStore({ clock: () => now });
  const limiter = createLimiter({ name: "api", window: "1s", max: 1e6, store });
  for (let minute = 0; minute < 60; minute++, now += 60_000) {
    for (let client = 0; client < 15; client++) await together(10, () => limiter.consume(client));
    if (minute >= 50) await together(90, () => limiter.consume("abc"));
  }
  const admittedBy = async (since) =>
    (await store.activity({ since }))[0]?.series.map((point) => point.admitted);
  assert.deepEqual(await admittedBy("11m"), [150, ...Array(10).fill(240), 0]);
  assert.deepEqual(
    [await admittedBy("2h"), (await store.activity({ since: "2h" }))[0].busiest[0]],
    [[0, 9900, 0], { id: ABC, count: 900 }],
  );
  now += 47 * 3_600_000;
  assert.deepEqual([await admittedBy("1h"), (await admittedBy("2d"))[0]], [undefined, 9900]);
  now += 3_600_000;
  assert.deepEqual(await store.activity({ since: "2d" }), []);
  await assert.rejects(store.activity({ since: "3d" }), /since is "3d": it is not from 1s to 2d/);
});

test("processes add their figures by themselves and at close(), and stay alive for neither", async (t) => {
  const source = (options, end) => `
    const store = redisStore({ url: "${redis.url}", timeout: "10s", hashKeys: false, ${options} });
    const limiter = createLimiter({ name: "api", window: "${LONG}", max: 5, store });
    for (let n = 0; n < 4; n++) await limiter.consume("a b");
    ${end}`;
  await limiterOn(storeFor(t, { url: redis.url, hashKeys: false }), { name: "api" }).consume("a b");
  for (const [options, end] of [
    ["", "await store.close()"],
    ["", "await store.close()"],
    ["", ""],
    ["activity: false", "await store.close()"],
  ])
    await script(source(options, end));
  const reader = otherProcess(t, redis);
  const [api] = await until(async () =>
    (await reader.activity())[0].admitted === 5 ? reader.activity() : false,
  );
  assert.deepEqual([api.refused, api.busiest], [4, [{ id: "=a%20b", count: 9 }]]);
  for (const key of await redis.admin.keys("*:activity:*")) {
    assert.match(key, /^cooper:rl:activity:\{all\}:(index|api:[mh]\d+)$/);
    assert((await redis.admin.ttl(key)) > 0);
  }
});

test("an outage shows once it is over, and a write whose reply was lost is not repeated", async (t) => {
  const { proxy, store } = await behindProxy(t, redis);
  stderrOf(t);
  const limiter = limiterOn(store);
  proxy.hooks.request = dropLink;
  await inTurn(7, () => limiter.consume("a"));
  await assert.rejects(store.activity());
  proxy.hooks.request = undefined;
  await joined(limiterOn(store, { name: "probe" }));
  const [{ outages }] = await store.activity();
  assert.deepEqual([totalOf(outages, "admitted"), totalOf(outages, "refused")], [5, 2]);

  await limiter.consume("b");
  proxy.hooks.reply = dropLink;
  await assert.rejects(store.activity());
  proxy.hooks.reply = undefined;
  await joined(limiterOn(store, { name: "probe" }));
  assert.equal((await store.activity())[0].admitted, 6);
});

test("a key that is not ours, or a 201st limiter, costs one warning and no check", async (t) => {
  const [store, stderr] = [otherProcess(t, redis), stderrOf(t)];
  for (const count of [200, 1]) {
    await together(count, () => limiterOn(store).consume("a"));
    assert.equal((await store.activity()).length, 200);
  }
  await redis.admin
    .multi()
    .del("cooper:rl:activity:{all}:index")
    .rpush("cooper:rl:activity:{all}:index", "foreign")
    .exec();
  await limiterOn(store).consume("a");
  await assert.rejects(store.activity(), /WRONGTYPE/);
  assert.deepEqual(
    [(await limiterOn(store).consume("a")).source, codesIn(stderr)],
    ["store", ["NO_ACTIVITY"]],
  );
});

test("the index and a bucket are stored as the format says", async (t) => {
  const store = otherProcess(t, redis);
  const name = 'é "a":b(*)';
  const limits = [
    { name: "wide", window: "366d", max: 50 },
    { window: LONG, max: 5 },
  ];
  await limiterOn(store, { name, limits, ipv6Subnet: 64 }).consume("abc", { cost: 6 });
  await store.activity();
  const [start, escaped] = ["cooper:rl:activity:{all}:", encodeURIComponent(name)];
  const line = JSON.stringify({
    name: { text: name, derived: false },
    policy: "300d+wide=366d",
    tiers: ["wide", "300d"],
    ipv6Subnet: 64,
    hashKeys: true,
    limits: [
      { max: 5, overage: 0 },
      { max: 50, overage: 0 },
    ],
  });
  assert.equal((await redis.admin.get(`${start}index`)).replace(/^\d+/, ""), `\t${escaped}\t${line}\n`);
  const minute = (await redis.admin.keys("*")).find((key) => key.startsWith(`${start}${escaped}:m`));
  const hex = (text) => Buffer.from(text).toString("hex");
  const sized = (bytes) => (bytes.length / 2).toString(16).padStart(2, "0") + bytes;
  const entry = (kind, id, label = "") => `0${kind}${"0000000001".repeat(2)}${sized(id)}${sized(label)}`;
  const stored = await redis.admin.getBuffer(minute);
  const time = stored.subarray(-14).toString();
  assert(/^\d{14}$/.test(time) && Math.abs(time - Date.now()) < 30_000, time);
  const [client, lineId] = [`23${ABC.slice(1)}`, createHash("sha256").update(line).digest("hex").slice(0, 8)];
  const entries = [
    entry(0, hex("r")),
    entry(1, hex("tier:300d")),
    entry(2, client),
    entry(3, client),
    // Without the space, format 3 would show this label as the client's.
    entry(4, client + hex(" "), hex(`${time}tier:300d`)),
    entry(5, hex(lineId), hex(time)),
  ];
  assert.equal(stored.toString("hex"), entries.join(""));
});

test("a limiter takes at most 360 KB, with the longest ids and labels", async (t) => {
  const store = storeFor(t, { url: redis.url, hashKeys: false });
  const handle = handlerOn(store, { label: () => "y".repeat(99) });
  await inTurn(300, (n) => handle(request(String(n % 30).padEnd(64, "x"))));
  const [{ busiest }] = await store.activity();
  assert.deepEqual([busiest[0].id.length, busiest[0].label.length], [65, 64]);
  const keys = await redis.admin.keys("*:activity:*");
  const largest = Math.max(...(await Promise.all(keys.map((key) => redis.admin.memory("USAGE", key)))));
  assert(largest > 3000 && largest * (61 + 49 + 1) <= 360_000, `${largest} bytes a bucket`);
});

test("a clock that throws rejects activity(), and leaves no promise pending", async () => {
  const store = memoryStore({ clock: () => assert.fail("no time") });
  await assert.rejects(store.activity(), /no time/);
  await store.close();
});
