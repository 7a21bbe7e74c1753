// The rules in Redis, byte for byte.
import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";
import { inTurn, limiterOn } from "../support/kit.mjs";
import { CHANGES, format3, LIST, VERSION } from "../support/rules.mjs";
import { otherProcess } from "../support/scenes.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const LIST_START =
  '00001\t0000000000000001\t9007199254740992\nformat-4-marker-\t4\t01\t0\t{"type":"ban","range":"0.0.0.0"}\n';
const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const NOTE = 'a\tb\n"\ud800';
/** As format 3 wrote them. */
const FORMAT_3 = {
  version: "e1923bb5ec56c889",
  list:
    "00003\t9007199254740992\t9007199254740992\n" +
    '426a1f66c4072c47\t38c05a44b5dc\t0\t1798745376105\t{"type":"ban","key":"#ba7816bf8f01cfea414140de5dae2223","note":"a\\tb\\n\\"\\ud800"}\n' +
    '1396f3af18dd8349\tbe7d965f2660\t0\t1798745376116\t{"type":"override","range":"10.0.0.0/8","limiter":"é\\"pi","tier":"quota","max":7}\n' +
    '3b85cbaba5b6e5d1\t2bdd1900f80b\t0\t1798745376127\t{"type":"exempt","limiter":"search"}\n',
};
const LINES = FORMAT_3.list.split("\n").slice(1, -1);
const RULES = [
  { type: "ban", client: { id: ABC }, note: NOTE },
  { type: "override", client: { ip: "10.0.0.0/8" }, limiter: 'é"pi', tier: "quota", max: 7 },
  { type: "exempt", limiter: "search" },
];
const termsOf = ({ id, addedAt, endsAt, ...terms }) => terms;

test("the rules of format 3 are read whole, and each is replaced by an equal one", async (t) => {
  t.mock.method(console, "error", () => {});
  await redis.admin.mset(VERSION, FORMAT_3.version, LIST, FORMAT_3.list);
  const store = otherProcess(t, redis);
  const listed = await store.rules.list();
  assert.deepEqual(listed.map(termsOf), RULES);
  assert.deepEqual(
    listed.map(({ id, addedAt }) => [id, `${Number(addedAt)}`]),
    LINES.map((line) => line.split("\t")).map(([, id, , added]) => [id, added]),
  );
  assert.equal((await limiterOn(store).peek("abc")).source, "rule");
  const added = await inTurn(3, (n) => store.rules.add(RULES[n]));
  assert.deepEqual(
    [await store.rules.list(), await format3(redis).ids()],
    [added, added.map(({ id }) => id)],
  );
});

test("the changes of format 4 are read, and one of a later kind is passed over", async (t) => {
  const changes = [
    `~0\treplace\t\t\t${LINES[2]}`,
    `1\tadd\t\t\t${LINES[0]}`,
    `2\tadd\t\t"ann"\t${LINES[1]}`,
    `3\tlift\t"bob"\t\t${LINES[0]}`,
    `4\tother\t\t\t${LINES[2]}`,
  ];
  await redis.admin.mset(
    VERSION,
    "4:998:0123456789abcdef",
    LIST,
    `${LIST_START}${LINES[1]}\n`,
    CHANGES,
    `0\n${changes.join("\n")}\n`,
  );
  const { rules } = otherProcess(t, redis);
  assert.deepEqual((await rules.list()).map(termsOf), [{ ...RULES[1], author: "ann" }]);
  assert.deepEqual(
    (await rules.history()).map(({ action, author, rule }) => [action, author, rule.type]),
    [
      ["lifted", "bob", "ban"],
      ["added", "ann", "override"],
      ["added", null, "ban"],
      ["replaced", null, "exempt"],
    ],
  );
});

test("a rule and its lift are written as the format says, with no TTL", async (t) => {
  const store = otherProcess(t, redis);
  const { id, addedAt, endsAt } = await store.rules.add({ ...RULES[0], for: "1h" }, { author: "a\tn" });
  const [slot, , , , json] = LINES[0].split("\t");
  const line = `${slot}\t${id}\t${Number(endsAt)}\t${Number(addedAt)}\t${json}\n`;
  const changedAt = async () => /^(\d{16}):999:[\da-f]{16}$/.exec(await redis.admin.get(VERSION))[1];
  const added = `0\n${await changedAt()}\tadd\t\t"a\\tn"\t${line}`;
  assert.deepEqual(await redis.admin.mget(LIST, CHANGES), [LIST_START + line, added]);
  assert.deepEqual(
    await Promise.all([VERSION, LIST, CHANGES].map((key) => redis.admin.ttl(key))),
    [-1, -1, -1],
  );
  await store.rules.remove(id, { author: "bob" });
  assert.deepEqual(await redis.admin.mget(LIST, CHANGES), [
    `${LIST_START}----------------\t${id}\t1000000000000\t${Number(addedAt)}\t${json}\n`,
    `${added}${await changedAt()}\tlift\t"bob"\t"a\\tn"\t${line}`,
  ]);
});

test("lifts are bounded, and a copy from before the oldest brings nothing back", async (t) => {
  const [operator, stale] = [otherProcess(t, redis), otherProcess(t, redis)];
  const { id } = await stale.rules.add({ type: "ban", client: "first" });
  await operator.rules.remove(id);
  const at = Number.parseInt(await redis.admin.get(VERSION), 10);
  const hex = (n, digits) => n.toString(16).padStart(digits, "0");
  const lift = (_, n) =>
    `${at + 1 + n}\tlift\t\t\t${hex(n, 16)}\t${hex(n, 12)}\t0\t1\t{"type":"ban","key":"unknown"}\n`;
  await redis.admin.append(CHANGES, Array.from({ length: 1500 }, lift).join(""));
  // With no room left, the next new rule leads to a rewrite.
  await redis.admin.set(VERSION, `${at + 1500}:0:0123456789abcdef`);
  const last = await operator.rules.add({ type: "ban", client: "last" });
  const changes = await redis.admin.get(CHANGES);
  assert.deepEqual(
    [changes.includes(id), changes.split("\n").length, await stale.rules.list()],
    [false, 1003, [last]],
  );
});
