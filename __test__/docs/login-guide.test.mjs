// The code of docs/guides/login.md runs as printed, on a virtual clock, and guessers reach the figures that it states.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import express from "express";
import { inTurn, stderrOf, together } from "../support/kit.mjs";
import { project, root } from "../support/programs.mjs";

const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];
const page = readFileSync(join(root, "docs/guides/login.md"), "utf8");
const codeUnder = (heading) => new RegExp(`## ${heading}\\n.*?\`\`\`js\\n(.*?)\`\`\``, "s").exec(page)[1];
const stated = (guesser) => Number(new RegExp(`^\\| ${guesser} +\\| (\\d+)`, "m").exec(page)[1]);

/** Stands in for the package in login-limits.js, and only adds a store with a clock. */
const ON_CLOCK = `import * as ours from "cooper-rate-limit";
  export const clock = { now: Date.UTC(2030, 0, 1) };
  export const store = ours.memoryStore({ clock: () => clock.now });
  export const createLimiter = (options) => ours.createLimiter({ ...options, store });`;

const ADA = "ada@example.com";
const DEVICES = `export const isKnownDevice = async (email, token) => email === "${ADA}" && token === "laptop";`;

/** Each gives a function from an address and a body to "right", "wrong", or a refusal's wait in milliseconds. */
const HOSTS = {
  async "On Express"(t, protectLogin) {
    const app = express().set("trust proxy", 1).use(express.json());
    app.post("/", protectLogin, (req, res) => res.sendStatus(req.body.ok ? 200 : 401));
    const server = app.listen(0, "127.0.0.1");
    await once(server, "listening");
    t.after(() => server.close().closeAllConnections());
    return async (ip, body) => {
      const response = await fetch(`http://127.0.0.1:${server.address().port}`, {
        method: "POST",
        headers: { "content-type": "application/json", "x-forwarded-for": ip },
        body: JSON.stringify(body),
      });
      await response.text();
      if (response.status === 429) return response.headers.get("retry-after") * 1000;
      return { 200: "right", 401: "wrong" }[response.status] ?? assert.fail(`Got ${response.status}.`);
    };
  },
  "Under Cooper":
    (_, [first, second]) =>
    (ip, body) =>
      first({ ...body, ip, headers: {}, method: "POST", path: "/" }, (req) =>
        second(req, async () => ({ ok: body.ok })),
      ).then(
        ({ ok }) => (ok ? "right" : "wrong"),
        (error) => (error.retryAfter ? error.retryAfter * 1000 : Promise.reject(error)),
      ),
};

async function open(t, host, limits = codeUnder("The limits")) {
  // It warns that Cooper's SDK is not installed here.
  stderrOf(t);
  const folder = project({
    "on-clock.js": ON_CLOCK,
    "devices.js": DEVICES,
    "login-limits.js": limits.replace('"cooper-rate-limit"', '"./on-clock.js"'),
    "route.js": codeUnder(host),
  });
  const load = (name) => import(pathToFileURL(join(folder, `${name}.js`)));
  const send = await HOSTS[host](t, (await load("route")).protectLogin);
  // The limiter learns how a request ended just after it is answered.
  const login = (body, ip = "203.0.113.1") => send(ip, { email: ADA, ...body }).finally(nextTurn);
  return { login, ...(await load("on-clock")), ...(await load("login-limits")) };
}

const addressOf = (n) => `10.0.${n >> 8}.${n & 255}`;
/** The body and the address of each guesser's nth guess. */
const GUESSERS = {
  "One address, at one account": () => [{}],
  "Many addresses, at one account": (n) => [{ device: `forged-${n}` }, addressOf(n)],
  "One address, at many accounts": (n) => [{ email: `${n}@example.com` }],
};

/** Each plan repeats its steps: so many guesses at once, and then a pause. */
const STOPPING_SHORT = [[4, 15 * MINUTE]];
const ALL_AT_ONCE = [[30, 0]];
const AT_EDGES = [
  [1, 15 * MINUTE - 1],
  [3, 1],
  [4, 15 * MINUTE],
];
const AT_THE_DAYS_EDGE = [[1, DAY - HOUR], ...Array(10).fill(STOPPING_SHORT[0])];
const NAMED_PLANS = [STOPPING_SHORT, ALL_AT_ONCE, AT_EDGES, AT_THE_DAYS_EDGE];
const STEADY_PLANS = [1, 3, 5, 6].flatMap((size) =>
  [MINUTE, 15 * MINUTE - 1, 30 * MINUTE, 4 * HOUR].map((pause) => [[size, pause]]),
);

/** The most guesses that were checked in any 24 hours of two days. A refused guesser waits as long as it is asked to. */
async function play({ login, clock, store }, guess, plan) {
  await store.clear();
  const [times, end] = [[], clock.now + 2 * DAY];
  for (let step = 0, sent = 0; clock.now < end; step++) {
    const [size, pause] = plan[step % plan.length];
    const answers = await together(size, () => login(...guess(sent++)));
    for (const answer of answers) if (answer === "wrong") times.push(clock.now);
    assert(times.length < 1000, "Nothing stops the guesser.");
    clock.now += Math.max(pause, ...answers.filter(Number.isFinite));
  }
  return Math.max(...times.map((from) => times.filter((time) => time >= from && time < from + DAY).length));
}

for (const host of Object.keys(HOSTS)) {
  describe(host, () => {
    for (const [guesser, guess] of Object.entries(GUESSERS)) {
      test(`${guesser}: the best plan gets the stated guesses, and none gets more`, async (t) => {
        const site = await open(t, host);
        // The hosts share their limits, so the search runs on the one that needs no socket.
        const plans = host === "Under Cooper" ? [...NAMED_PLANS, ...STEADY_PLANS] : [AT_EDGES];
        const results = await inTurn(plans.length, (n) => play(site, guess, plans[n]));
        assert.equal(Math.max(...results), stated(guesser));
      });
    }

    test("each fifth failure locks for longer, and right passwords neither lock nor clear", async (t) => {
      const { login, clock } = await open(t, host);
      for (const lock of [30 * MINUTE, 4 * HOUR, DAY, DAY]) {
        assert.deepEqual(await inTurn(4, () => login({ email: " Ada@example.com" })), Array(4).fill("wrong"));
        assert.deepEqual(await inTurn(2, () => login({ ok: true })), ["right", "right"]);
        assert.equal(await login({}), "wrong");
        clock.now += lock - MINUTE;
        assert.equal(await login({ ok: true }), MINUTE);
        clock.now += MINUTE;
      }
    });

    test("a stranger's lock spares a known device, and a password reset lifts it", async (t) => {
      const { login, unlock } = await open(t, host);
      const lockOut = (body) => inTurn(5, (n) => login(body, addressOf(n)));
      await lockOut({});
      assert.equal(await login({ ok: true, device: "new" }), 30 * MINUTE);
      assert.equal(await login({ ok: true, device: "laptop" }), "right");
      await unlock("Ada@example.com");
      assert.equal(await login({ ok: true }), "right");
      for (const device of [undefined, "laptop"]) {
        assert.deepEqual(await lockOut({ device }), Array(5).fill("wrong"));
        assert.equal(await login({ ok: true, device }), 30 * MINUTE);
      }
    });
  });
}

test("with no daily tier, a guesser who stops short gets as many guesses as the page warns of", async (t) => {
  const site = await open(t, "Under Cooper", codeUnder("The limits").replace(/^ +\{ window: "1d".*\n/m, ""));
  assert.equal(
    await play(site, GUESSERS["Many addresses, at one account"], STOPPING_SHORT),
    Number(/leaves (\d+) guesses a day/.exec(page)[1]),
  );
});
