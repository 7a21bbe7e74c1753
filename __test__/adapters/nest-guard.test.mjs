// The guard for Nest, in real apps on Express and on Fastify, after a guard of the app's own.
import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import {
  Catch,
  ForbiddenException,
  HttpException,
  Post,
  Req,
  UnauthorizedException,
  UseFilters,
  UseGuards,
} from "@nestjs/common";
import { APP_GUARD } from "@nestjs/core";
import { rateLimit } from "cooper-rate-limit/nest";
import { freshName, gate, inTurn, LONG, storeFor } from "../support/kit.mjs";
import { nestApp } from "../support/nest.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);

const auth = {
  canActivate(context) {
    const req = context.switchToHttp().getRequest();
    if (!req.headers.authorization) throw new UnauthorizedException();
    req.user = { id: req.headers.authorization };
    return true;
  },
};

class Filter {
  catch(error, host) {
    host.switchToHttp().getResponse().status(503).send({ filtered: error.getStatus() });
  }
}
Catch(HttpException)(Filter);

for (const [host, isFastify] of Object.entries({ Express: false, Fastify: true })) {
  /** The route answers with what remains. A body with `hold` waits for `held`, and one with `wrong` gets 403. */
  async function serve(t, options, { decorators = [], isGlobal = false } = {}) {
    const [held, key] = [gate(), (req) => req.user?.id];
    const guard = rateLimit({ name: freshName(), store: storeFor(t, redis.url), key, ...options });
    async function handle({ body, rateLimit }) {
      if (body.hold) await held.wait();
      if (body.wrong) throw new ForbiddenException();
      return { left: rateLimit.remaining };
    }
    const guards = isGlobal ? [] : [UseGuards(auth, guard)];
    const route = { handle, decorators: [Post(), ...guards, ...decorators], parameters: [Req()] };
    const providers = isGlobal ? [auth, guard].map((useValue) => ({ provide: APP_GUARD, useValue })) : [];
    const app = await nestApp(isFastify, { route }, { providers });
    t.after(() => app.close());
    await app.listen(0, "127.0.0.1");
    const url = await app.getUrl();
    async function post(authorization, body = {}) {
      const headers = { authorization, "content-type": "application/json" };
      const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
      return {
        status: response.status,
        ...Object.fromEntries(response.headers),
        body: await response.json(),
      };
    }
    const statuses = (user, ...bodies) =>
      inTurn(bodies.length, async (n) => (await post(user, bodies[n])).status);
    return { post, statuses, held };
  }

  describe(host, () => {
    for (const isGlobal of [false, true]) {
      test(`${isGlobal ? "a global" : "a route's"} guard counts each user, and nobody whom the first guard refused`, async (t) => {
        const { post, statuses } = await serve(
          t,
          { name: `users-${host}-${isGlobal}`, window: LONG, max: 2 },
          { isGlobal },
        );
        assert.deepEqual(await statuses("", {}, {}, {}), [401, 401, 401]);
        const [first, , refused] = await inTurn(3, () => post("ann"));
        assert.deepEqual([first.body, (await post("bob")).body], [{ left: 1 }, { left: 1 }]);
        assert.match(first.ratelimit, /^"users-.*";r=1;t=\d+$/);
        assert.deepEqual([refused.status, refused.body.error.code], [429, "RATE_LIMITED"]);
        assert.equal(Math.min(refused.body.error.retryAfter, 2_147_483), Number(refused["retry-after"]));
      });
    }

    test("tiers, costs, a cap and settle work together", async (t) => {
      const { post, statuses, held } = await serve(t, {
        limits: [{ window: LONG, max: 100, unit: "tokens" }, { concurrent: 1 }],
        cost: { tokens: (req) => req.body.tokens },
        settle: (req) => req.body.used && { tokens: req.body.used },
      });
      const slow = post("ann", { tokens: 10, used: 60, hold: true });
      await held.reached;
      assert.deepEqual(
        [await statuses("ann", { tokens: 1 }), await statuses("bob", { tokens: 1 })],
        [[429], [201]],
      );
      held.open();
      assert.equal((await slow).status, 201);
      assert.deepEqual(await statuses("ann", { tokens: 41 }, { tokens: 40 }, { tokens: 1 }), [429, 201, 429]);
    });

    test("count sees the status that an exception became", async (t) => {
      const { statuses } = await serve(t, { window: LONG, max: 2, count: "failures" });
      const wrong = { wrong: true };
      assert.deepEqual(await statuses("ann", {}, {}, {}, wrong, wrong, {}), [201, 201, 201, 403, 403, 429]);
    });

    test("an exception filter answers a refusal, which keeps its Retry-After", async (t) => {
      const { post } = await serve(t, { window: LONG, max: 0 }, { decorators: [UseFilters(Filter)] });
      const refused = await post("ann");
      assert.deepEqual([refused.status, refused.body], [503, { filtered: 429 }]);
      assert.match(refused["retry-after"], /^\d+$/);
    });

    for (const [name, options, expected] of [
      ["message is text", { message: "Slow down." }, [429, { statusCode: 429, message: "Slow down." }]],
      ["message is an object", { message: { slow: true } }, [429, { slow: true }]],
      [
        "handler returns a body",
        { handler: (_, __, { limit, refusedBy }) => ({ limit, ...refusedBy }) },
        [429, { limit: 0, cause: "tier", tier: "300d" }],
      ],
      [
        "handler answers",
        { handler: (_, res) => res.status(503).send({ busy: true }) },
        [503, { busy: true }],
      ],
      [
        "handler throws",
        { handler: () => Promise.reject(new HttpException({ pay: true }, 402)) },
        [402, { pay: true }],
      ],
      [
        "key throws",
        { key: () => Promise.reject(new HttpException({ bad: true }, 422)) },
        [422, { bad: true }],
      ],
    ]) {
      test(`the route does not run if ${name}`, async (t) => {
        const { status, body } = await (await serve(t, { window: LONG, max: 0, ...options })).post("ann");
        assert.deepEqual([status, body], expected);
      });
    }
  });
}

test("outside HTTP the guard fails, and lets nothing through", async (t) => {
  const guard = rateLimit({ name: "rpc", window: LONG, max: 1, store: storeFor(t, redis.url) });
  await assert.rejects(
    guard.canActivate({ getType: () => "rpc" }),
    /is for HTTP routes, and was used for "rpc"/,
  );
});
