// The refusal, the decision and the client's address, for every framework.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { redisStore } from "cooper-rate-limit";
import { frameworks, startSite } from "../support/frameworks.mjs";
import { freshName, inTurn, limiterOn, quickly, together } from "../support/kit.mjs";
import { startRedis, until } from "../support/servers.mjs";

const redis = await startRedis();
const store = redisStore({ url: redis.url, timeout: "10s" });
after(() => store.close().then(redis.stop));

for (const [title, framework] of Object.entries(frameworks)) {
  const site = (t, list) => startSite(t, framework, store, list);
  const refusal = async (t, options, headers) => {
    const { get, handled } = await site(t, { max: 0, window: "1m", ...options });
    return { ...(await get("/200", headers)), handled };
  };

  describe(title, () => {
    test("message is text, JSON, or a function's result, and text stays text", async (t) => {
      const echo = (req, { limit }) => `${framework.header(req, "name")} has ${limit}`;
      for (const [message, type, body] of [
        ["Slow down", "text/plain; charset=utf-8", "Slow down"],
        [{ code: 7 }, "application/json", '{"code":7}'],
        [echo, "text/plain; charset=utf-8", "<b> has 0"],
        [async () => ["é"], "application/json", '["é"]'],
      ]) {
        const { status, headers, body: sent } = await refusal(t, { message }, { name: "<b>" });
        assert.deepEqual(
          [status, headers["content-type"], headers["retry-after"], sent],
          [429, type, "60", body],
        );
      }
    });

    test("Retry-After fits a JavaScript timer, and the body has the true wait", async (t) => {
      const { headers, body } = await refusal(t, { window: "28d" });
      assert.deepEqual([headers["retry-after"], JSON.parse(body).error.retryAfter], ["2147483", 2_419_200]);
      const handled = await refusal(t, { window: "28d", handler: framework.handler(() => "no") });
      assert.equal(handled.headers["retry-after"], "2147483");
    });

    test("a message that fails gives the usual refusal", async (t) => {
      for (const message of [
        () => assert.fail(),
        () => Promise.reject(),
        () => undefined,
        () => ({ big: 1n }),
      ]) {
        const { status, body, handled } = await refusal(t, { message });
        assert.deepEqual([status, JSON.parse(body).error.code, handled], [429, "RATE_LIMITED", []]);
      }
    });

    test("handler answers, with the status and the headers already set", async (t) => {
      const { status, headers, body } = await refusal(t, {
        name: "own",
        handler: framework.handler(({ limit }) => `at ${limit}`),
      });
      assert.deepEqual(
        [status, headers["retry-after"], headers.ratelimit, body],
        [429, "60", '"own";r=0;t=60', "at 0"],
      );
    });

    test("what a handler throws goes to the host's error handling, and never lets the request through", async (t) => {
      for (const thrown of [Object.assign(new Error(), { code: "OURS" }), undefined, "route"]) {
        const throws = () => {
          throw thrown;
        };
        for (const handler of [throws, () => Promise.reject(thrown)]) {
          const { status, body, handled } = await refusal(t, { handler });
          assert.deepEqual([status, body, handled], [500, thrown?.code ?? "", []]);
        }
      }
    });

    test("the route sees the decision of the last limiter that it passed", async (t) => {
      const { get, decisions } = await site(t, [{ max: 9 }, { max: 5 }, { skip: () => true }]);
      await get();
      assert.deepEqual([decisions[0].limit, decisions[0].remaining, decisions[0].source], [5, 4, "store"]);
    });

    test("ipHeader names the client: the rightmost of a list, and only from trusted ranges", async (t) => {
      for (const [options, name, value, client] of [
        [{ ipHeader: " X-Real-IP " }, "x-real-ip", "6.6.6.6, 1.1.1.1", "1.1.1.1"],
        [{ ipHeader: "x-real-ip" }, "other", "1.1.1.1", "127.0.0.1"],
        [{ ipHeader: "x-real-ip", trustProxy: 1 }, "x-forwarded-for", "1.1.1.1", "1.1.1.1"],
        [{ ipHeader: "x-real-ip", trustProxy: "loopback" }, "x-real-ip", "1.1.1.1", "1.1.1.1"],
        [{ ipHeader: "x-real-ip", trustProxy: ["10.0.0.0/8"] }, "x-real-ip", "1.1.1.1", "127.0.0.1"],
        [
          { ipHeader: "forwarded" },
          "forwarded",
          'for="oops, proto=https;For="[2001:db8::1]:47"',
          "2001:db8::1",
        ],
        [{ ipHeader: "forwarded" }, "forwarded", "for=_hidden", "unknown"],
      ]) {
        const seen = [];
        await (await site(t, { ...options, skip: (_, ip) => !seen.push(ip) })).withHeader(name, value);
        assert.deepEqual(seen, [client], value);
      }
    });

    test("skip takes addresses and ranges", async (t) => {
      const { withHeader } = await site(t, { max: 0, trustProxy: 1, skip: "10.0.0.0/8, 2001:db8::1" });
      const clients = ["10.1.2.3", "[2001:db8::1]:80", "2001:db8::2", "64:ff9b::10.1.2.3", "junk"];
      assert.deepEqual(await withHeader("x-forwarded-for", ...clients), [200, 200, 429, 429, 429]);
    });

    test("t is the time until more quota, in every algorithm", async (t) => {
      const gains = await quickly(1000, async () => {
        const limits = ["token-bucket", "sliding-log"].map((algorithm) => ({
          window: "1h",
          max: 10,
          algorithm,
        }));
        const { get } = await site(t, [
          { ...limits[0], cost: 10 },
          { limits, cost: 4 },
        ]);
        return (await get()).headers.ratelimit.match(/r=\d+;t=\d+/g);
      });
      assert.deepEqual(gains, ["r=0;t=360", "r=6;t=360", "r=6;t=3600"]);
    });

    test("with count and a lockout, six right passwords at once lock nothing, and six wrong ones do", async (t) => {
      for (const [status, locked] of [
        [200, false],
        [401, true],
      ]) {
        const policy = { name: freshName(), window: "1h", max: 5, algorithm: "sliding-log", lockout: "9h" };
        const { get, held } = await site(t, { ...policy, count: "failures", key: () => "account" });
        const replies = Array.from({ length: 6 }, () => get(`/${status}/held`));
        assert.equal((await Promise.race(replies)).status, 429);
        held.open();
        await Promise.all(replies);
        const peek = () => limiterOn(store, policy).peek("account");
        await until(async () =>
          locked ? (await peek()).retryAfterMs > 3_600_000 : (await peek()).remaining === 5,
        );
        assert.equal((await get()).status, locked ? 429 : 200);
      }
    });

    test("with count and a lockout, a lone refusal locks at once", async (t) => {
      const { get } = await site(t, {
        window: "1h",
        algorithm: "sliding-log",
        lockout: "9h",
        count: "failures",
      });
      await together(2, () => get("/401"));
      const waits = await inTurn(2, async () => (await get()).headers["retry-after"]);
      assert(waits[1] > 3600, String(waits));
    });
  });
}
