// The address for code that has headers and no request.
import assert from "node:assert/strict";
import { test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { clientIp, rateLimit } from "cooper-rate-limit/fetch";
import { codesIn, LONG, stderrOf } from "../support/kit.mjs";

const forwarded = (chain) => new Headers({ "x-forwarded-for": chain });

test("it counts proxies from the right, and gives each form of an address as the clean one", () => {
  for (const form of ["203.0.113.7", " 203.0.113.7:4711 ", "::ffff:203.0.113.7"]) {
    assert.equal(clientIp(forwarded(`192.0.2.1, ${form}`), { trustProxy: 1 }), "203.0.113.7");
    assert.equal(clientIp(forwarded(`${form},192.0.2.1`), { trustProxy: "2" }), "203.0.113.7");
  }
  assert.equal(
    clientIp(new Headers({ "x-real-ip": "[2001:DB8::1]:80" }), { ipHeader: "X-Real-IP" }),
    "2001:db8::1",
  );
});

test("its result reaches the counter that a middleware keeps for that client, or for no address", async (t) => {
  stderrOf(t);
  const shared = { name: "login", window: LONG, max: 1, store: memoryStore() };
  const route = rateLimit({ ...shared, trustProxy: 1 })(() => new Response("ok"));
  for (const headers of [forwarded("203.0.113.7"), forwarded("2001:db8::1"), forwarded("nonsense")]) {
    const ip = clientIp(headers, { trustProxy: 1 });
    assert.equal((await createLimiter(shared).consume({ ip })).allowed, true, ip);
    assert.equal((await route(new Request("http://localhost/", { headers }))).status, 429, ip);
  }
});

test("with no address it gives unknown, and warns once", (t) => {
  const stderr = stderrOf(t);
  for (let n = 0; n < 3; n++) assert.equal(clientIp(new Headers(), { trustProxy: 1 }), "unknown");
  assert.deepEqual(codesIn(stderr), ["NO_ADDRESS"]);
});

test("a promise of headers, a wrong option and trust in everyone are refused by name", (t) => {
  stderrOf(t);
  assert.throws(() => clientIp(Promise.resolve(new Headers()), { trustProxy: 1 }), /await headers\(\)/);
  assert.throws(() => clientIp(new Headers(), { trustedProxy: 1 }), /trustedProxy/);
  assert.throws(() => clientIp(new Headers(), { trustProxy: true }), /trustProxy/);
});
