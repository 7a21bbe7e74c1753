// A waiter goes before all of a lower priority, in every process.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/node";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { capOn, freshName, together } from "../support/kit.mjs";
import { nextTurn, otherProcess, PATIENT, placesWith, watch } from "../support/scenes.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

/** Each place in the line of the key "k", as the doubles that Redis holds. */
async function placesOf(name) {
  const [key] = await redis.admin.keys(`cooper:rl:turns:*:${name}~*`);
  const bytes = (key && (await redis.admin.getBuffer(key))) ?? Buffer.alloc(0);
  const place = (n) => Array.from({ length: 6 }, (_, field) => bytes.readDoubleBE(48 * n + 8 * field));
  return { key, places: Array.from({ length: bytes.length / 48 }, (_, n) => place(n)) };
}

for (const [where, open] of placesWith(redis)) {
  test(`${where}, waiters go by priority, and then in the order in which they came`, PATIENT, async (t) => {
    const [cap, order] = [capOn(open(t), { concurrent: 1 }), []];
    const held = await cap.consume("k");
    const priorities = ["low", undefined, "high", " LOW ", "normal", "high"];
    const runs = priorities.map((priority, n) => cap.run("k", () => order.push(n), { priority }));
    await cap.peek("k");
    await cap.release(held);
    await Promise.all(runs);
    assert.deepEqual(order, [2, 5, 1, 4, 0, 3]);
  });
}

test(
  "a slot goes to another process's urgent waiters first, though it was freed here",
  PATIENT,
  async (t) => {
    const [name, order] = [freshName(), []];
    const [here, there] = [0, 1].map(() => capOn(otherProcess(t, redis), { name, concurrent: 1 }));
    const held = await here.consume("k");
    const runs = [here, there].map((cap, n) =>
      together(3, () => cap.run("k", () => order.push(n), { priority: n ? "high" : undefined })),
    );
    await until(async () =>
      (await placesOf(name)).places.some(([, lapses, , , waiting]) => lapses % 1 && waiting === 3),
    );
    await here.release(held);
    await Promise.all(runs);
    assert.deepEqual(order, [1, 1, 1, 0, 0, 0]);
  },
);

test(
  "a place of format 3 counts as normal, and a dead process's holds up nobody once it lapses",
  PATIENT,
  async (t) => {
    const name = freshName();
    const cap = capOn(otherProcess(t, redis), { name, concurrent: 1 });
    const key = `cooper:rl:turns:{cooper:rl:203.0.113.7:${name}~concurrent}`;
    const setPlace = (lapses) =>
      redis.admin.set(key, Buffer.from(Float64Array.of(7, lapses, Date.now(), 0, 1, 1).buffer).swap64());
    async function isAdmitted(priority, timeout = "0ms") {
      const decision = await cap.wait({ ip: "203.0.113.7" }, { priority, timeout });
      await cap.release(decision);
      return decision.allowed;
    }
    await setPlace(Date.now() + 60_000);
    assert.deepEqual([await isAdmitted("low"), await isAdmitted("high")], [false, true]);
    await setPlace(Date.now() + 60_000.25);
    assert.deepEqual([await isAdmitted("normal"), await isAdmitted("high")], [false, true]);
    await setPlace(Date.now() + 200.25);
    assert.equal(await isAdmitted("low", "1m"), true);
  },
);

test(
  "a low waiter who starves for the whole key does not hold up an urgent one of its part",
  PATIENT,
  async () => {
    const limits = [{ concurrent: 1 }, { concurrent: 1, per: "user" }];
    const [limiter, order] = [createLimiter({ name: freshName(), limits, store: memoryStore() }), []];
    const held = await limiter.consume("k", { by: { user: "ann" } });
    const runs = [
      ["bob", "low"],
      ["cy", "normal"],
      ["bob", "high"],
    ].map(([user, priority]) => limiter.run("k", () => order.push(priority), { by: { user }, priority }));
    await limiter.release(held);
    await Promise.all(runs);
    assert.deepEqual(order, ["high", "normal", "low"]);
  },
);

test("a full line refuses its lowest priority first", PATIENT, async () => {
  const store = memoryStore();
  const cap = capOn(store, { concurrent: 1 });
  const held = await cap.consume("k");
  const join = (priority) => watch(cap.wait("k", { priority }).catch(() => "closed"));
  const [low, normal] = [join("low"), Array.from({ length: 9999 }, () => join())];
  const late = [join("low"), join(), join(), join("high")];
  await nextTurn();
  const refused = (waiter) => waiter.done && waiter.value.refusedBy.cause;
  assert.deepEqual([low, ...late].map(refused), ["line", "line", "line", "line", false]);
  assert.equal(normal.filter(refused).length, 0);
  await cap.release(held);
  await until(() => late[3].done);
  await store.close();
});

test("a middleware takes a priority from each request", PATIENT, async (t) => {
  const asked = [];
  const priority = (req) => asked.push(req.url) && req.headers["x-priority"];
  const site = await startSite(t, frameworks["Express 5"], memoryStore(), {
    concurrent: 1,
    wait: "1m",
    priority,
  });
  const responses = [];
  for (const [path, value] of [["/200/held"], ["/201", "low"], ["/202"], ["/203", "high"]]) {
    responses.push(site.get(path, value && { "x-priority": value }));
    await until(() => asked.includes(path));
  }
  assert.equal((await site.get("/200", { "x-priority": "urgent" })).status, 500);
  site.held.open();
  await Promise.all(responses);
  assert.deepEqual(site.handled, ["/200/held", "/203", "/202", "/201"]);
});

test("a priority that is unknown, or has no wait to order, is refused", async () => {
  const options = { name: freshName(), window: "1m", max: 1, store: memoryStore() };
  const limiter = createLimiter(options);
  await assert.rejects(limiter.wait("k", { priority: 1 }), /priority is 1.*"high" or "normal" or "low"/);
  await assert.rejects(limiter.consume("k", { priority: "high" }), /priority/);
  assert.throws(() => rateLimit({ ...options, priority: "high" }), /priority.*Add wait/);
});
