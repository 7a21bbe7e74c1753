// Holds, waiting, settling and parts in every middleware.
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { after, describe, test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { freshName, LONG, storeFor, together } from "../support/kit.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const redis = await startRedis();
after(redis.stop);
const TOKENS = { window: LONG, max: 100, unit: "tokens" };

/** Sends the requests on one connection. `hangUp` resolves once the server has seen it close. */
async function dial({ server }, ...paths) {
  const socket = connect(server.address().port, "127.0.0.1").on("error", () => {});
  socket.write(paths.map((path) => `GET ${path} HTTP/1.1\r\nHost: localhost\r\n\r\n`).join(""));
  const [{ socket: accepted }] = await once(server, "request");
  const hangUp = () =>
    new Promise((closed) => accepted.on("close", () => setImmediate(closed)) && socket.destroy());
  return { socket, hangUp };
}

for (const [host, framework] of Object.entries(frameworks)) {
  for (const [where, open] of [
    ["in memory", () => memoryStore()],
    ["on Redis", (t) => storeFor(t, redis.url)],
  ]) {
    /** `left` gives what remains in each tier. */
    async function start(t, limits, options) {
      const [store, name] = [open(t), freshName()];
      const site = await startSite(t, framework, store, { name, limits, key: () => "k", ...options });
      const twin = createLimiter({ name, limits, store });
      const left = async () => (await twin.peek("k")).tiers.map((tier) => tier.remaining).join();
      return { ...site, left, leaves: (text) => until(async () => (await left()) === text, text, 5000) };
    }

    describe(`${host}, ${where}`, () => {
      test("a slot is held until the handler ends or fails", async (t) => {
        const site = await start(t, [{ concurrent: 2 }]);
        const held = site.get("/200/held");
        await site.held.reached;
        assert.deepEqual(await site.statuses(200, "throw", 404), [200, 500, 404]);
        await site.leaves("1");
        const other = site.get("/throw/held");
        await site.leaves("0");
        const { status, headers } = await site.get();
        assert.deepEqual([status, headers["retry-after"]], [429, "1"]);
        assert.match(headers["ratelimit-policy"], /;q=2;qu="concurrent-requests"$/);
        site.held.open();
        await Promise.all([held, other, site.leaves("2")]);
      });

      test("hanging up frees nothing, and settle runs with 499 once the handler has ended", async (t) => {
        const seen = [];
        const settle = (_, { status }) => seen.push(status) && { tokens: 60 };
        const site = await start(t, [TOKENS, { concurrent: 1 }], { cost: { tokens: 10 }, settle });
        const client = await dial(site, "/200/held");
        await site.held.reached;
        await client.hangUp();
        assert.deepEqual([await site.left(), seen], ["90,0", []]);
        site.held.open();
        await site.leaves("40,1");
        assert.deepEqual(seen, [499]);
      });

      test("a streamed body holds its slot until it ends or fails", async (t) => {
        const site = await start(t, [{ concurrent: 1 }]);
        for (const end of [
          (body) => body.push(null),
          (body) => body.destroy(new Error("the source failed")),
        ]) {
          const response = await fetch(`${site.url}/stream`);
          assert.equal(await site.left(), "0");
          end(site.streams.pop());
          await response.text().catch(() => {});
          await site.leaves("1");
        }
      });

      test("a client that leaves a streamed body frees its slot, once the handler has ended", async (t) => {
        const site = await start(t, [{ concurrent: 2 }]);
        const during = await dial(site, "/stream");
        await once(during.socket, "data");
        await during.hangUp();
        const before = await dial(site, "/stream/held");
        await site.held.reached;
        await before.hangUp();
        await site.leaves("1");
        site.held.open();
        await site.leaves("2");
      });

      test("wait delays a request, and a client that hangs up leaves the line", async (t) => {
        const site = await start(t, [{ window: LONG, max: 9 }, { concurrent: 1 }], { wait: "1m" });
        const held = site.get("/200/held");
        await site.held.reached;
        await (await dial(site, ...Array(12).fill("/202"))).hangUp();
        const patient = site.get("/201");
        await once(site.server, "request");
        site.held.open();
        assert.deepEqual([(await held).status, (await patient).status], [200, 201]);
        await site.leaves("7,1");
        assert.deepEqual([site.handled, site.stderr], [["/200/held", "/201"], []]);
      });

      test("units and parts come from the request, and the headers tell the tiers apart", async (t) => {
        const site = await start(t, [TOKENS, { window: LONG, max: 1, per: "user" }], {
          name: "llm",
          key: () => host,
          cost: { tokens: () => 10 },
          by: { user: (req) => framework.header(req, "x-user") },
          settle: (_, { status }) => ({ tokens: status / 10 }),
          wait: "1s",
        });
        assert.deepEqual(await site.withHeader("x-user", "ann", "ann"), [200, 429]);
        const { headers } = await site.get("/200", { "x-user": "bob" });
        assert.match(headers.ratelimit, /^"llm-[^"]*tokens";r=70;t=\d+, "llm-[^"]*user";r=0;t=\d+$/);
        const { status, body } = await site.get();
        assert.deepEqual([status, body], [500, "ERR_RATE_LIMIT_BAD_RESULT"]);
      });

      if (where === "in memory") {
        test("handlers that never end lose their slots a ttl after the client left, pipelined ones too", async (t) => {
          const site = await start(t, [{ concurrent: 2, ttl: "100ms" }]);
          const client = await dial(site, "/200/held", "/200/held");
          await until(() => site.handled.length === 2);
          await client.hangUp();
          await site.leaves("2");
          site.held.open();
        });
      }
    });
  }
}

test("Cooper's middleware holds, waits, settles and counts parts", async (t) => {
  const source = `
    let running = 0;
    const limit = rateLimit({
      limits: [{ window: "300d", max: 100, unit: "tokens" }, { window: "300d", max: 2, per: "user" }, { concurrent: 1 }],
      name: "metered", cost: { tokens: 1 }, by: { user: (req) => req.headers.user }, wait: "1m",
      settle: (_, { failed }) => ({ tokens: failed ? 0 : 20 }),
    });
    export const x = route("/x", [limit], async () => {
      const together = ++running;
      await new Promise((done) => setTimeout(done, 5));
      running--;
      return together;
    });
    export const y = route("/y", [limit], async () => { throw new Error("the route failed"); });`;
  const { call } = startWorker(t, app({ a: source }), { runtime: "node", url: redis.url });
  const as = (user, route = "a.x") => call(route, { headers: { user } });
  assert.match((await as("eve", "a.y")).error.message, /the route failed/);
  const answers = await together(3, () => as("ann"));
  assert.deepEqual(answers.map(({ result, error }) => result ?? error.statusCode).sort(), [1, 1, 429]);
  assert.equal((await as("bob")).result, 1);
  await until(async () => (await redis.total("*:metered~*tokens:*")) === 60, "the settlements", 5000);
});
