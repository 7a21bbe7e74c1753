// What each rule does to a check, in memory and on Redis.
import assert from "node:assert/strict";
import { after, beforeEach, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/fetch";
import { admitted, capOn, codesIn, freshName, LONG, limiterOn, stderrOf, together } from "../support/kit.mjs";
import { onFakeTimers, PATIENT, placesWith, watch } from "../support/scenes.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const HOUR = 3_600_000;
const INVALID = { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT" };
const verdictOf = ({ allowed, source, limit }) => (source === "rule" ? (allowed ? "exempt" : "ban") : limit);

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    /** A store, and a limiter named "api" that activity has seen. */
    async function api(t, options) {
      const store = open(t);
      const limiter = limiterOn(store, { name: "api", ...options });
      await limiter.consume("somebody", { by: options?.by });
      return { store, limiter, add: store.rules.add, stderr: stderrOf(t) };
    }

    test("a ban refuses with the wait to its end, touches no counter, and ends when it is removed", async (t) => {
      const { store, limiter, add } = await api(t, { lockout: "1h" });
      await limiter.consume("acme");
      const rule = await add({ type: "ban", client: "acme", for: "2h", note: "scraper" });
      const { retryAfterMs, resetMs, refusedBy, ...decision } = await limiter.consume("acme", { cost: 5 });
      assert.deepEqual(refusedBy, { cause: "rule", rule: rule.id });
      assert.deepEqual(decision, { allowed: false, limit: 5, remaining: 0, source: "rule" });
      assert(retryAfterMs > 2 * HOUR - 30_000 && retryAfterMs <= 2 * HOUR + 1000 && resetMs === retryAfterMs);
      assert.deepEqual(
        [await limiter.peek("acme"), await limiter.wait("acme"), await limiter.peek("other")].map(verdictOf),
        ["ban", "ban", 5],
      );
      await assert.rejects(limiter.run("acme", assert.fail), /has a rule that bans this client/);
      assert.deepEqual(await store.rules.list(), [rule]);
      assert.deepEqual(
        [rule.client.id.length, rule.endsAt - rule.addedAt, rule.note],
        [33, 2 * HOUR, "scraper"],
      );

      const endless = await add({ type: "ban", client: { id: rule.client.id } });
      assert.deepEqual(
        [await store.rules.list(), (await limiter.consume("acme")).retryAfterMs],
        [[endless], HOUR],
      );
      assert.deepEqual(
        [await store.rules.remove(rule.id), await store.rules.remove(endless.id)],
        [false, true],
      );
      assert.equal((await limiter.consume("acme")).remaining, 3);
    });

    test("an override applies to what is spent, over the call's max and a remembered refusal", async (t) => {
      const { limiter, add } = await api(t);
      await together(8, () => limiter.consume("acme"));
      await add({ type: "override", client: "acme", limiter: "api", max: 7 });
      assert.equal(admitted(await together(5, () => limiter.consume("acme", { max: 100 }))), 2);
      assert.deepEqual(
        (await limiter.usage("acme")).map(({ used, limit }) => [used, limit]),
        [[7, 7]],
      );
    });

    test("an override sets one tier, keeps a burst and an overage, and is cut to what a log takes", async (t) => {
      const limits = [
        { name: "burst", window: LONG, algorithm: "token-bucket", max: 5, burst: 9 },
        { window: LONG, algorithm: "sliding-log", max: 5 },
        { name: "quota", period: "year", max: 5, overage: 2 },
        { concurrent: 5 },
      ];
      const { limiter, add, stderr } = await api(t, { limits });
      for (const [tier, max] of [
        ["burst", 50],
        ["300d.sl", 20_000],
        ["quota", 1],
        ["concurrent", 4],
      ])
        await add({ type: "override", limiter: "api", tier, max });
      const decisions = await together(4, () => limiter.consume("acme"));
      assert.deepEqual(
        [admitted(decisions), decisions[0].tiers.map((tier) => tier.limit)],
        [3, [9, 10_000, 1, 4]],
      );
      assert.deepEqual(
        codesIn(stderr.filter((line) => /cut to 10000/.test(line))),
        where === "in memory" ? ["RULE_UNUSABLE"] : [],
      );
    });

    test("an exempt check is counted only in periods, takes no slot, and passes a lock", async (t) => {
      const limits = [
        { window: LONG, max: 1 },
        { name: "quota", period: "year", max: 4, thresholds: [1] },
        { concurrent: 1 },
      ];
      const told = [];
      const { limiter, add } = await api(t, { limits, lockout: "1h", onThreshold: (key) => told.push(key) });
      await limiter.block("acme", "1h");
      await add({ type: "exempt", client: "acme", limiter: "api" });
      const decisions = await together(6, () => limiter.consume("acme"));
      const used = async () => (await limiter.usage("acme")).map((tier) => tier.used);
      assert.deepEqual(
        [decisions.map(verdictOf), await used(), told],
        [Array(6).fill("exempt"), [0, 6, 0], ["acme"]],
      );
      const changes = [
        limiter.refund(decisions[0]),
        limiter.settle(decisions[1], 10),
        limiter.release(decisions[2]),
      ];
      assert.deepEqual(
        [await Promise.all(changes), await used()],
        [
          [true, true, false],
          [0, 14, 0],
        ],
      );
    });

    test("the period before is read and restored without today's override", async (t) => {
      const anchor = new Date(Date.now() - HOUR);
      const { limiter, add } = await api(t, { limits: [{ name: "quota", period: "week", anchor, max: 20 }] });
      await add({ type: "override", limiter: "api", max: 500 });
      const at = new Date(anchor - 1);
      assert.equal(await limiter.restore("acme", { quota: 25 }, { at }), true);
      const figures = async (options) =>
        (await limiter.usage("acme", options)).map(({ used, limit }) => `${used}/${limit}`);
      assert.deepEqual([await figures({ at }), await figures()], [["25/20"], ["0/500"]]);
      await assert.rejects(limiter.restore("acme", { quota: 1 }, { at: "2001-01-01" }), /no longer kept/);
    });

    test("the refund of an exempt check frees nobody's units", async (t) => {
      const { limiter, add } = await api(t);
      await limiter.consume("acme", { cost: 3 });
      await add({ type: "exempt", limiter: "api" });
      assert.equal(await limiter.refund(await limiter.consume("acme")), false);
      assert.equal((await limiter.usage("acme"))[0].used, 3);
    });

    const override = (max, client) => ({ type: "override", limiter: "api", max, ...(client && { client }) });
    const [wide, narrow] = [{ ip: "10.0.0.0/8" }, { ip: "10.1.0.0/16" }];
    const exempt = (client, limiter) => ({ type: "exempt", limiter, ...(client && { client }) });
    const ban = (client, limiter) => ({ type: "ban", client, limiter });
    for (const [title, rules, expected] of [
      ["a range meets the address, whatever the key", [ban(wide)], "ban"],
      ["a ban is only for its limiter", [ban(wide, "other")], 5],
      ["a narrower exemption lifts a range's ban", [ban(wide), exempt(narrow)], "exempt"],
      ["an equal one does not", [ban(wide), exempt(wide)], "ban"],
      ["nor does a wider one", [ban(narrow), exempt(wide)], "ban"],
      [
        "nor one for the key or for everyone",
        [ban(wide), exempt("acme", "api"), exempt(undefined, "api")],
        "ban",
      ],
      ["no exemption lifts a key's ban", [ban("acme"), exempt({ ip: "10.1.2.3" })], "ban"],
      ["the key wins over a range", [override(1, "acme"), exempt({ ip: "10.1.2.3" })], 1],
      ["the longest prefix wins", [override(2, narrow), override(3, wide), override(4)], 2],
      ["a range wins over everyone", [exempt(undefined, "api"), override(3, wide)], 3],
      ["among equals, the one that names the limiter wins", [exempt(wide), override(3, wide)], 3],
      ["and then an exemption", [exempt(wide, "api"), override(3, wide)], "exempt"],
    ]) {
      test(title, async (t) => {
        const [store, seen] = [open(t), []];
        stderrOf(t);
        const options = { name: "api", window: LONG, max: 5, store, trustProxy: 1, key: () => "acme" };
        const handler = rateLimit({ ...options, onLimit: (_, decision) => seen.push(decision), cost: 9 })(
          () => new Response(),
        );
        for (const rule of rules) await store.rules.add(rule);
        const { status } = await handler(
          new Request("http://app.example", { headers: { "x-forwarded-for": "10.1.2.3" } }),
        );
        assert.equal(status === 200 ? "exempt" : verdictOf(seen[0]), expected);
      });
    }

    test("an address rule meets the whole of an IPv6 address, and the IPv4 address in a tunnel", async (t) => {
      const { limiter, add } = await api(t);
      for (const ip of ["2001:DB8::1", " ::ffff:192.0.2.9/120 "]) await add({ type: "ban", client: { ip } });
      const ips = ["2001:db8::1", "2001:db8::2", "[::ffff:192.0.2.1]:80", "2002:c000:204::1", "192.0.3.1"];
      const decisions = await Promise.all(
        [...ips.map((ip) => ({ ip })), "192.0.2.1"].map((key) => limiter.consume(key)),
      );
      assert.deepEqual(decisions.map(verdictOf), ["ban", 5, "ban", "ban", 5, 5]);
    });

    test("the headers show an override, skip comes before a ban, and shadow refuses nobody", async (t) => {
      const [store, limited] = [open(t), []];
      stderrOf(t);
      const ask = async (options) => {
        const limit = rateLimit({ name: "api", key: () => "acme", store, ...options });
        const { status, headers } = await limit(() => new Response())(new Request("http://app.example"));
        return [status, headers.get("ratelimit-policy"), headers.get("retry-after")];
      };
      const rate = { window: "1d", max: 5 };
      await store.rules.add({ type: "override", limiter: "api", max: 70 });
      for (const options of [rate, { ...rate, algorithm: "token-bucket", burst: 3 }])
        assert.deepEqual(await ask(options), [200, '"api";q=70;w=86400', null]);
      await store.rules.add({ type: "ban", client: "acme" });
      assert.deepEqual(await ask(rate), [429, '"api";q=70;w=86400', "3600"]);
      assert.equal((await ask({ ...rate, skip: () => true }))[0], 200);
      assert.equal(
        (await ask({ ...rate, shadow: true, onLimit: (_, { source }) => limited.push(source) }))[0],
        200,
      );
      assert.deepEqual(limited, ["rule"]);
    });

    test("a change reaches those who are waiting", PATIENT, async (t) => {
      const store = open(t);
      const cap = capOn(store, { name: "cap" });
      const keys = ["banned", "exempt", "raised"];
      const holds = await Promise.all(keys.map((key) => cap.consume(key)));
      const waits = keys.map((key) => cap.wait(key));
      const last = watch(cap.wait("raised"));
      await store.rules.add({ type: "ban", client: "banned" });
      await store.rules.add({ type: "exempt", client: "exempt", limiter: "cap" });
      await store.rules.add({ type: "override", client: "raised", limiter: "cap", max: 2 });
      assert.deepEqual((await Promise.all(waits)).map(verdictOf), ["ban", "exempt", 2]);
      const used = await Promise.all(keys.map(async (key) => (await cap.usage(key))[0].used));
      assert.deepEqual([used, last.done, holds.length], [[1, 1, 2], false, 3]);
    });

    test("clear() leaves the rules, and a closed store takes none", async (t) => {
      const { store, limiter, add } = await api(t);
      await add({ type: "ban", client: "acme" });
      await store.clear();
      assert.equal(verdictOf(await limiter.consume("acme")), "ban");
      const last = add({ type: "ban", client: "other" });
      await store.close();
      assert.equal((await last).type, "ban");
      for (const call of [() => add({ type: "ban", client: "a" }), store.rules.list, store.activity])
        await assert.rejects(call(), { code: "ERR_RATE_LIMIT_CLOSED" });
    });

    test("a limiter or a tier that activity has not seen gets a warning, and the rule is stored", async (t) => {
      const name = freshName();
      const { store, add, stderr } = await api(t, {
        name,
        limits: [
          { name: "burst", window: "1s", max: 5 },
          { window: "1h", max: 5 },
        ],
      });
      await add({ type: "exempt", limiter: `${name}x` });
      await add({ type: "override", limiter: name, tier: "brust", max: 1 });
      await add({ type: "override", limiter: name, max: 1 });
      await add({ type: "override", limiter: name, tier: "1h", max: 1 });
      assert.deepEqual(
        [codesIn(stderr), (await store.rules.list()).length],
        [Array(3).fill("RULE_TARGET"), 4],
      );
      assert.match(
        stderr.join("\n"),
        new RegExp(
          `It has seen "${name}".*\n.*no tier named "brust". Its tiers are "1h", "burst".*\n.*must name one`,
        ),
      );
    });
  });
}

test("rules end on time, for checks and for waiters", async (t) => {
  const { store, pass } = onFakeTimers(t);
  const limiter = createLimiter({ name: "api", window: "1h", max: 2, store });
  await limiter.consume("lowered");
  await store.rules.add({ type: "ban", client: "banned", for: "10s" });
  await store.rules.add({ type: "override", client: "lowered", limiter: "api", max: 1, for: "10s" });
  const waiter = watch(limiter.wait("lowered"));
  await pass(9950);
  assert.deepEqual([(await limiter.consume("banned")).retryAfterMs, waiter.done], [50, false]);
  await pass(50);
  assert.deepEqual(
    [(await limiter.consume("banned")).allowed, waiter.value.allowed, await store.rules.list()],
    [true, true, []],
  );
});

test("a rule that cannot be meant is refused by name, and nothing is stored", async () => {
  const { rules } = memoryStore();
  for (const [rule, message] of [
    [{ type: "ban" }, /client is missing/],
    [{ type: "block", client: "a" }, /"ban" or "override" or "exempt"/],
    ...["10.0.0.0/33", "10.0.0.256", "10.0.0.*", "10.0.0.1-10.0.0.9", ""].map((ip) => [
      { type: "ban", client: { ip } },
      /not an address or a range/,
    ]),
    [{ type: "ban", client: "10.0.0.0/8" }, /Write \{ ip: "10.0.0.0\/8" \}/],
    [{ type: "ban", client: { id: "acme" } }, /not an id/],
    [{ type: "ban", client: `#${"9f".repeat(16)}` }, /never an id\. Write \{ id: "#9f/],
    [{ type: "ban", client: "a", max: 5 }, /only an override/],
    [{ type: "ban", client: "a", for: 60 }, /a number has no unit/],
    [{ type: "ban", client: "a", note: "x".repeat(201) }, /over 200 characters/],
    [{ type: "exempt" }, /a client, a limiter or both/],
    [{ type: "exempt", client: "a" }, /the client types the key/],
    ...[undefined, null].map((client) => [{ type: "exempt", limiter: "api", client }, /leave client out/]),
    [{ type: "override", max: 5 }, /limiter is missing/],
    [{ type: "override", limiter: "api" }, /max is missing/],
  ])
    await assert.rejects(rules.add(rule), { ...INVALID, message });
  await assert.rejects(rules.remove("acme"), INVALID);
  assert.deepEqual(await rules.list(), []);
});

test("there are at most 10,000 rules, and one may still be replaced", async () => {
  const { rules } = memoryStore();
  await together(10_000, (n) => rules.add({ type: "ban", client: n }));
  await assert.rejects(rules.add({ type: "ban", client: "more" }), { code: "ERR_RATE_LIMIT_TOO_LARGE" });
  await rules.add({ type: "ban", client: 7, note: "again" });
  assert.equal((await rules.list()).length, 10_000);
});
