// Authors, conditional changes, lists and the history, in memory and on Redis. rules-loss has what a loss does to them.
import assert from "node:assert/strict";
import { after, beforeEach, describe, test } from "node:test";
import { handleOf } from "../../dist/store/store.js";
import { codesIn, inTurn, limiterOn, stderrOf, storeFor, together } from "../support/kit.mjs";
import { CHANGES, format3, historyOf, oneOf, underAcl } from "../support/rules.mjs";
import { behindProxy, otherProcess, PATIENT, placesWith } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const BAN = { type: "ban", client: "abc" };
const [INVALID, TOO_LARGE] = ["ERR_RATE_LIMIT_INVALID_ARGUMENT", "ERR_RATE_LIMIT_TOO_LARGE"];
const bans = (length, start = "k") => Array.from({ length }, (_, n) => ({ type: "ban", client: start + n }));
const failureOf = (promise) => promise.then(assert.fail, (error) => error);

for (const [where, open] of placesWith(redis)) {
  describe(where, () => {
    test("the history says who added, replaced and lifted a rule, and a name stays text", async (t) => {
      const [store, ann] = [open(t), 'a\tb\r\n\0\x1b[2J"\\%s\ud800é'.padEnd(200, "\0")];
      const { rules } = store;
      await limiterOn(store).consume("abc");
      const first = await rules.add(BAN, { author: ann });
      assert.deepEqual([first.author, await rules.list()], [ann, [first]]);
      assert.deepEqual((await store.explain("abc"))[0].rules, [first]);
      const second = await rules.add({ ...BAN, for: "1h" }, { author: "bob" });
      await rules.remove(second.id, { author: ann });
      const third = await rules.add(BAN, { author: "" });
      assert.deepEqual(await Promise.all([third.id, first.id].map(rules.remove)), [true, false]);
      const history = await rules.history();
      assert.deepEqual(
        history.map(({ at, ...change }) => change),
        [
          { author: null, action: "lifted", rule: third },
          { author: null, action: "added", rule: third },
          { author: ann, action: "lifted", rule: second },
          { author: "bob", action: "replaced", rule: second },
          { author: ann, action: "added", rule: first },
        ],
      );
      assert.deepEqual(["author" in third, history[4].at], [false, first.addedAt]);
    });

    test("a conditional change is made only over what it names, and a conflict says who changed that", async (t) => {
      const { rules } = open(t);
      const unknown = await failureOf(rules.add(BAN, { replaces: "0123456789ab" }));
      assert.deepEqual(
        [unknown.code, unknown.current, unknown.change],
        ["ERR_RATE_LIMIT_CONFLICT", null, undefined],
      );
      const first = await rules.add(BAN, { replaces: null });
      const second = await rules.add(BAN, { author: "bob\n", replaces: ` ${first.id.toUpperCase()} ` });
      const [latest] = await rules.history();
      for (const replaces of [null, first.id]) {
        const { current, change, message } = await failureOf(rules.add(BAN, { replaces }));
        assert.deepEqual([current, change], [second, latest]);
        assert(message.includes(`by "bob\\n" at ${latest.at.toISOString()}`), message);
      }
      await assert.rejects(rules.add({ ...BAN, client: "other" }, { replaces: second.id }), {
        current: null,
      });
      await rules.remove(second.id, { author: "cy" });
      await assert.rejects(rules.add(BAN, { replaces: second.id }), {
        current: null,
        message: /lifted by "cy"/,
      });
      const brief = await rules.add({ ...BAN, for: "100ms" }, { replaces: null });
      await until(async () => (await rules.list()).length === 0, "the end of the ban");
      await assert.rejects(rules.add(BAN, { replaces: brief.id }), { current: null, message: /has ended/ });
      await rules.add(BAN, { replaces: null });
      assert.equal((await rules.history()).length, 5);
    });

    test("a preview gives the rule as it would be stored and what it would replace, and stores nothing", async (t) => {
      const [store, stderr] = [open(t), stderrOf(t)];
      const keeper = handleOf(store).backend.rules;
      const standing = await store.rules.add(BAN, { author: "ann" });
      const ofKey = await keeper.preview(BAN);
      assert.deepEqual([ofKey.rule.client, ofKey.standing, ofKey.warnings], [standing.client, standing, []]);
      const ofRange = await keeper.preview({ type: "ban", client: { ip: "198.51.100.0/2" }, limiter: "apy" });
      assert.deepEqual([ofRange.rule.client, ofRange.standing], [{ ip: "192.0.0.0/2" }, null]);
      assert.match(ofRange.warnings.join(), /no limiter named "apy". It has seen none yet.$/);
      assert.deepEqual([await store.rules.list(), stderr], [[standing], []]);
    });

    test("a list is added whole, with each warning once, or is refused by name and changes nothing", async (t) => {
      const [store, stderr] = [open(t), stderrOf(t)];
      const { rules } = store;
      const standing = await rules.add(BAN);
      const ranges = ["10.1.2.3/8", "10.0.0.0/8"].map((ip) => ({ type: "ban", client: { ip } }));
      for (const [given, options, code, message] of [
        [[BAN, { ...BAN, for: "soon" }], {}, INVALID, /^rules\[1\]\.for is "soon"/],
        [[BAN, undefined], {}, INVALID, /^rules\[1\] is missing/],
        [[ranges[0], BAN, ranges[1]], {}, INVALID, /^rules\[0\] and rules\[2\] have the same/],
        [[BAN], { replaces: null }, INVALID, /^replaces is null: .* this is a list/],
        [bans(10_001), {}, TOO_LARGE, /10000 rules/],
        [BAN, { author: "a".repeat(201) }, INVALID, /^author is .* over 200 characters/],
        [BAN, { author: 7 }, INVALID, /^author is 7/],
        [BAN, { replaces: standing }, INVALID, /^replaces is an object/],
      ])
        await assert.rejects(rules.add(given, options), { code, message });
      await assert.rejects(rules.remove(standing.id, { replaces: null }), { code: INVALID });
      assert.deepEqual([await rules.add([]), await historyOf(store)], [[], ["added by null"]]);
      const mistyped = bans(2).map((rule) => ({ ...rule, limiter: where }));
      const added = await rules.add([...mistyped, BAN, ranges[0]], { author: "ann" });
      assert.equal((await limiterOn(store).peek({ ip: "10.9.9.9" })).source, "rule");
      assert.deepEqual(
        [await rules.list(), await historyOf(store), codesIn(stderr)],
        [
          added,
          ["added by ann", "replaced by ann", "added by ann", "added by ann", "added by null"],
          ["RULE_TARGET"],
        ],
      );
    });

    test(
      "a list of 10,000 fills the store, and the history keeps the last 1,000 of it",
      PATIENT,
      async (t) => {
        const { rules } = open(t);
        const added = await rules.add(bans(10_000));
        await assert.rejects(rules.add([...bans(1), BAN]), { code: TOO_LARGE });
        const [replacement] = await rules.add(bans(1));
        assert.deepEqual(
          (await rules.history()).map(({ rule }) => rule.id),
          [...added.slice(-999), replacement].map(({ id }) => id).reverse(),
        );
      },
    );
  });
}

test("under the released ACL, of two conditional changes one is made, and lists lose no other change", async (t) => {
  const login = await underAcl([redis]);
  const stores = ["10s", "11s"].map((timeout) => storeFor(t, { url: redis.url, ...login, timeout }));
  let replaces = null;
  await inTurn(10, async () => {
    replaces = (await oneOf(stores, BAN, replaces)).id;
  });
  const added = await together(12, (n) =>
    stores[n % 2].rules.add(n % 3 ? bans(3, `${n} `) : bans(1, `${n} `)[0]),
  );
  const ids = [replaces, ...added.flat().map(({ id }) => id)];
  assert.deepEqual((await format3(redis).ids()).sort(), ids.sort());
  assert.deepEqual(await stores[0].rules.history(), await stores[1].rules.history());
  assert.deepEqual(await redis.admin.acl("LOG"), []);
});

test("a list that other changes keep overtaking says so, and none of it comes later", async (t) => {
  const { proxy, store } = await behindProxy(t, redis, { activity: false, timeout: "20s" });
  const other = otherProcess(t, redis);
  proxy.hooks.request = (chunk) => (chunk.includes("\r\nrewrite\r\n") ? other.rules.add(BAN) : undefined);
  await assert.rejects(store.rules.add(bans(2)), {
    code: "ERR_RATE_LIMIT_UNAVAILABLE",
    message: /kept changing/,
  });
  proxy.hooks.request = undefined;
  assert.equal((await store.rules.list()).length, 1);
});

test("Redis keeps 1,000 changes beside the rules, however often they are replaced", async (t) => {
  const { rules } = otherProcess(t, redis);
  await inTurn(6, (n) => rules.add(bans(400), { author: `${n}` }));
  const authors = (await otherProcess(t, redis).rules.history()).map(({ author }) => author);
  assert.equal(authors.join(""), "5".repeat(400) + "4".repeat(400) + "3".repeat(200));
  assert.equal((await redis.admin.get(CHANGES)).split("\n").length, 1002);
});

test("format 3 follows rules that have authors, and its own changes are in the history with none", async (t) => {
  const [store, old] = [otherProcess(t, redis), format3(redis)];
  const [kept, lifted] = await store.rules.add(bans(3), { author: "ann" });
  const replacement = await old.ban("k2");
  await old.lift(lifted.id);
  const last = await otherProcess(t, redis).rules.add(BAN, { author: "bob" });
  assert.deepEqual(await old.ids(), [kept.id, replacement, last.id]);
  assert.deepEqual(
    [(await store.rules.list()).map(({ author }) => author), (await historyOf(store)).slice(0, 4)],
    [
      ["ann", undefined, "bob"],
      ["added by bob", "lifted by null", "replaced by null", "added by ann"],
    ],
  );
});
