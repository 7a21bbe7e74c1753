// The dashboard's handler and command over HTTP, with no browser.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { request } from "node:http";
import { connect, createServer as createHttp2Server } from "node:http2";
import { test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import express from "express";
import express4 from "express4";
import Fastify from "fastify";
import { ask, call, serve, startCommand } from "../support/dashboard.mjs";
import { codesIn, gate, inTurn, limiterOn, started, stderrOf, storeFor } from "../support/kit.mjs";
import { cli, start } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const BAN = { type: "ban", client: "203.0.113.7", for: "1h" };
const SPAN = { span: "15m" };
const READS = { overview: SPAN, lookUp: { client: "acme" }, parts: { client: "acme" }, preview: BAN };
const CHANGES = { add: BAN, lift: { id: "0123456789ab" }, reset: { client: "acme" } };
const JSON_TYPE = { "content-type": "application/json" };

const statusesOf = (url, calls, headers) =>
  Promise.all(
    Object.entries(calls).map(async ([name, input]) => (await call(url, name, input, headers)).status),
  );

async function setUp(t, { clock, ...options } = {}) {
  const store = memoryStore({ clock });
  const handler = dashboard({ store, authorize: () => true, ...options });
  return { store, handler, url: await serve(t, handler) };
}

/** A clock that stands still, so that a test's checks fall in one minute. */
function stillClock() {
  const clock = () => clock.now;
  clock.now = Date.UTC(2030, 0, 1, 12, 0, 30);
  return clock;
}

test("authorize is required, and a wrong option is refused without showing a password", (t) => {
  const stderr = stderrOf(t);
  const [store, authorize] = [memoryStore(), () => true];
  for (const [options, message] of [
    [undefined, /^authorize is missing/],
    [{ store }, /^authorize is missing/],
    [{ store, authorize: "hunter2" }, /not a function/],
    [{ store: "hunter2", authorize }, /not a store/],
    [{ store, authorize, readOnly: "perhaps" }, /not a boolean/],
    [{ store, authorize, readonly: true }, /Use readOnly/],
  ])
    assert.throws(() => dashboard(options), { code: /_OPTION$/, message });
  assert.doesNotMatch(stderr.join(), /hunter2/);
});

test("as a Cooper route or middleware it fails, names the command, and never calls authorize", async (t) => {
  const a = `
    import { dashboard } from "cooper-rate-limit/dashboard";
    const admin = dashboard({ authorize: () => console.error("asked") });
    export const asRoute = route("/a", [], admin), asMiddleware = route("/b", [admin]);`;
  const worker = startWorker(t, app({ a }));
  for (const target of ["a.asRoute", "a.asMiddleware"]) {
    const { status, error } = await worker.call(target);
    assert.equal(status, 500);
    assert.match(error.message, /npx cooper-rate-limit dashboard/);
  }
  assert.doesNotMatch((await worker.stop()).stderr, /asked/);
});

test("only a truthy result of authorize gets the page, data or a change", async (t) => {
  const stderr = stderrOf(t);
  const fail = () => {
    throw new Error("The password hunter2 is wrong");
  };
  for (const authorize of [() => false, () => {}, () => 0, async () => null, fail, async () => fail()]) {
    const { store, url } = await setUp(t, { authorize });
    assert.equal((await ask(url)).status, 403);
    assert.deepEqual(await statusesOf(url, { ...READS, ...CHANGES }), Array(7).fill(403));
    assert.deepEqual(await store.rules.list(), []);
  }
  assert.deepEqual(codesIn(stderr), ["HOOK_FAILED"]);
  assert.doesNotMatch(stderr.join(), /hunter2/);

  const { url } = await setUp(t, { authorize: async (req) => req.headers["x-admin"] });
  assert.deepEqual(await statusesOf(url, { ...READS, ...CHANGES }, { "x-admin": "ann" }), Array(7).fill(200));
});

test("an author that fails, or gives no name, does not stop a change", async (t) => {
  const stderr = stderrOf(t);
  const authors = [];
  for (const author of [
    async (req) => req.headers["x-user"],
    () => {},
    () => "x".repeat(201),
    () => assert.fail("hunter2"),
  ]) {
    const { url } = await setUp(t, { author });
    const { status, json } = await call(url, "add", BAN, { "x-user": "ann" });
    authors.push([status, json.rule.author]);
  }
  assert.deepEqual(authors, [[200, "ann"], ...Array(3).fill([200, undefined])]);
  assert.match(stderr.join(), /The change has no author/);
  assert.doesNotMatch(stderr.join(), /hunter2/);
});

test("a request from another origin gets no data and changes nothing, even under the app's open CORS", async (t) => {
  const { store, handler } = await setUp(t);
  const url = await serve(t, (req, res) => handler(req, res.setHeader("Access-Control-Allow-Origin", "*")));
  for (const headers of [
    { "sec-fetch-site": "cross-site" },
    { "sec-fetch-site": "same-site", origin: url },
    { origin: "http://other.test" },
    { origin: "http://127.0.0.1:1" },
    { origin: "null" },
    { origin: "http://other.test", "x-forwarded-host": "other.test" },
  ])
    assert.deepEqual(await statusesOf(url, { ...READS, ...CHANGES }, headers), Array(7).fill(403));
  for (const type of ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"])
    assert.equal((await call(url, "add", BAN, { "content-type": type })).status, 415);
  const preflight = await ask(url, { method: "OPTIONS" });
  assert.deepEqual([preflight.status, preflight.headers["access-control-allow-origin"]], [405, undefined]);
  assert.deepEqual(await store.rules.list(), []);

  // The second is a page behind a proxy that rewrites Host.
  for (const headers of [{ origin: url }, { origin: "https://app.test", "sec-fetch-site": "same-origin" }])
    assert.equal((await call(url, "add", BAN, headers)).status, 200);
});

test("the page may run only its own script, cannot be framed, and keeps its licences", async (t) => {
  const { headers, text } = await ask((await setUp(t)).url);
  const policy = headers["content-security-policy"].split("; ");
  const [, source] = /<script>(.*?)<\/script>/s.exec(text);
  assert(policy.includes(`script-src 'sha256-${createHash("sha256").update(source).digest("base64")}'`));
  for (const name of ["default-src", "frame-ancestors", "form-action", "base-uri"])
    assert(policy.includes(`${name} 'none'`));
  assert.deepEqual([headers["referrer-policy"], headers["cache-control"]], ["no-referrer", "no-store"]);
  assert.match(
    text,
    /preact.*Jason Miller.*Permission is hereby.*uplot.*Leon Sorokin.*Permission is hereby/s,
  );
});

test("a read-only dashboard refuses every change, however its name is spelt", async (t) => {
  const { store, url } = await setUp(t, { readOnly: true });
  const limiter = limiterOn(store, { max: 1 });
  await limiter.consume("acme");
  const rule = await store.rules.add({ type: "ban", client: "other" });
  assert.deepEqual(await statusesOf(url, READS), Array(4).fill(200));
  assert.deepEqual(
    await statusesOf(url, { ...CHANGES, lift: { id: rule.id }, " ADD": BAN }),
    Array(4).fill(403),
  );
  assert.deepEqual([await store.rules.list(), (await limiter.consume("acme")).allowed], [[rule], false]);
});

test("it works at any path on node:http and Express, whichever parser has read the body", async (t) => {
  const { handler, url } = await setUp(t);
  const parsers = [express.json(), express.text({ type: "*/*" }), express.raw({ type: "*/*" })];
  const apps = [
    express().use("/a/b", handler),
    ...parsers.map((parser) => express().use(parser).use("/a/b", handler)),
    // This parser sets req.body, and leaves JSON unread.
    express4()
      .use(express4.urlencoded({ extended: false }))
      .all("/a/b", handler),
  ];
  for (const base of [url, ...(await Promise.all(apps.map((app) => serve(t, app))))]) {
    for (const path of ["/a/b", "/a/b/", "/a/b?key=1"]) {
      assert.match((await ask(base + path)).text, /^<!doctype html>/);
      assert.equal((await call(base + path, "add", BAN)).json.rule.client, BAN.client);
    }
  }
});

test("it works on Fastify's raw objects, before and after Fastify has read the body", async (t) => {
  const { handler } = await setUp(t);
  const raw = (request, reply) => handler(request.raw, reply.hijack().raw);
  const app = Fastify().all("/late", raw).all("/early", { onRequest: raw }, assert.fail);
  const url = await app.listen({ port: 0, host: "127.0.0.1" });
  t.after(() => app.close());
  assert.equal((await call(`${url}/early`, "add", BAN)).status, 200);
  assert.equal((await call(`${url}/late`, "add", BAN)).status, 428);
  const copy = { "cooper-dashboard-call": encodeURIComponent(JSON.stringify({ call: "add", input: BAN })) };
  assert.equal((await call(`${url}/late`, "add", BAN, copy)).status, 200);
});

test("it works over HTTP/2", async (t) => {
  const server = createHttp2Server((await setUp(t)).handler).listen(0, "127.0.0.1");
  await once(server, "listening");
  const origin = `http://127.0.0.1:${server.address().port}`;
  const session = connect(origin);
  t.after(() => session.close(() => server.close()));
  const stream = session.request({ ":method": "POST", origin, ...JSON_TYPE });
  const chunks = await stream.end(JSON.stringify({ call: "add", input: BAN })).toArray();
  assert.equal(JSON.parse(Buffer.concat(chunks)).rule.type, "ban");
});

test("a long body is refused before it ends, and one that is cut short leaves nothing waiting", async (t) => {
  const { handler, url } = await setUp(t);
  for (const [headers, part] of [
    [{ "content-length": 1e9 }, "{"],
    [{}, " ".repeat(20_000)],
  ]) {
    const sending = request(url, { method: "POST", headers: { ...JSON_TYPE, ...headers } });
    sending.on("error", () => {}).write(part);
    const [response] = await once(sending, "response");
    assert.deepEqual([response.statusCode, response.headers.connection], [413, "close"]);
  }

  const [arrival, handled] = [gate(), []];
  const watched = await serve(t, (req, res) => handled.push(handler(req, res)) && arrival.wait());
  const leaving = request(watched, { method: "POST", headers: JSON_TYPE });
  leaving.on("error", () => {}).write("{");
  await arrival.reached;
  leaving.destroy();
  assert.deepEqual(await Promise.all(handled), [undefined]);
});

test("bad input gets a 400 that says what is wrong, and a missing client makes no rule for everyone", async (t) => {
  const { store, url } = await setUp(t);
  for (const body of ["", "{", "null", "[]", '{"call":"constructor"}', '{"call":"add"}'])
    assert.equal((await ask(url, { method: "POST", headers: JSON_TYPE, body })).status, 400, body);
  for (const [name, input, message] of [
    ["add", { ...BAN, client: "10.0.0.0/33" }, /not an address or a range/],
    ["add", { ...BAN, note: "x".repeat(201) }, /^The note .* is over 200 characters/],
    ["add", { type: "exempt", limiter: "api" }, /^Fill in the client/],
    ["add", { type: "exempt", limiter: "api", client: " ", everyone: true }, /is empty/],
    ["lift", { id: "all" }, /not a rule's id/],
    ["overview", { span: "1y" }, /not a choice/],
  ]) {
    const { status, json } = await call(url, name, input);
    assert.equal(status, 400);
    assert.match(json.error, message);
  }
  assert.deepEqual(await store.rules.list(), []);

  await store.close();
  const { status, json } = await call(url, "overview", SPAN);
  assert.deepEqual([status, json.error], [503, "The store is closed."]);
});

test("the overview puts those still refused first, each with the one cause", async (t) => {
  const clock = stillClock();
  const { store, url } = await setUp(t, { clock });
  const limiter = limiterOn(store, { name: "api", limits: [{ name: "quota", window: "300d", max: 1 }] });
  await inTurn(51, () => limiter.consume({ ip: "192.0.2.1" }));
  clock.now += 5 * 60_000;
  await store.rules.add({ type: "ban", client: { ip: "10.0.0.0/8" } });
  await store.rules.add({ type: "ban", client: { ip: "192.0.2.9" } });
  for (const [ip, times] of [
    ["192.0.2.2", 4],
    ["10.1.2.3", 2],
    ["192.0.2.9", 1],
  ])
    await inTurn(times, () => limiter.consume({ ip }));

  const { refusals } = (await call(url, "overview", SPAN)).json.figures;
  const causeOf = ({ lastRefusal }) => lastRefusal.tier ?? lastRefusal.rule.client;
  assert.deepEqual(
    refusals.map(({ client }) => [
      client.id,
      client.count,
      client.ruleTypes,
      causeOf(client),
      client.isRefusedNow,
    ]),
    [
      ["192.0.2.2", 3, [], "quota", true],
      ["10.1.2.3", 2, [], "10.0.0.0/8", true],
      ["192.0.2.9", 1, ["ban"], "192.0.2.9", true],
      ["192.0.2.1", 50, [], "quota", false],
    ],
  );
});

test("one client that many limiters refuse does not hide another client", async (t) => {
  const { store, url } = await setUp(t, { clock: stillClock() });
  const limiters = Array.from({ length: 6 }, () => limiterOn(store, { max: 1 }));
  for (const limiter of limiters) await inTurn(9, () => limiter.consume({ ip: "192.0.2.1" }));
  await inTurn(2, () => limiters[0].consume({ ip: "192.0.2.2" }));
  const { refusals } = (await call(url, "overview", SPAN)).json.figures;
  assert.deepEqual(
    refusals.slice(0, 2).map(({ client }) => client.id),
    ["192.0.2.1", "192.0.2.2"],
  );
});

test("with 200 limiters and 10,000 rules the overview stays small, and a filter finds one rule", async (t) => {
  stderrOf(t);
  const { store, url } = await setUp(t, { clock: stillClock() });
  await inTurn(200, (n) => limiterOn(store, { name: `route-${n}` }).consume("acme"));
  await store.rules.add(
    Array.from({ length: 10_000 }, (_, n) => ({ type: "ban", client: `key-${n}`, note: `Ticket ${n}.` })),
  );
  const { text, json } = await call(url, "overview", { span: "1h", rulePage: 9999 });
  assert(text.length < 100_000, `${text.length} bytes`);
  assert.deepEqual(
    [json.figures.limiters.length, json.rules.total, json.rules.page, json.rules.rows.at(-1).note],
    [200, 10_000, 399, "Ticket 0."],
  );
  for (const ruleFilter of ["ticket 77.", "key-77"]) {
    const { rows } = (await call(url, "overview", { ...SPAN, ruleFilter })).json.rules;
    assert.deepEqual(
      rows.map((rule) => rule.note),
      ["Ticket 77."],
    );
  }
});

test("the command prints only its URL, needs its token and a loopback name, and ends on SIGINT", async (t) => {
  const redis = await started(t, startRedis());
  const command = await startCommand(t, ["--url", redis.url]);
  const { origin, token, bearer } = command;
  assert.match(command.stdout, /^http:\/\/127\.0\.0\.1:\d+\/#token=[\w-]{32}\n$/);
  assert(!(await ask(origin)).text.includes(token));
  const { port } = new URL(origin);
  for (const headers of [
    {},
    { authorization: "Bearer " },
    { authorization: `Bearer ${token.slice(0, -1)}` },
    { authorization: `Bearer ${token}x` },
    { ...bearer, host: `other.test:${port}`, origin: `http://other.test:${port}` },
    { ...bearer, host: `127.0.0.1.other.test:${port}` },
    { ...bearer, origin: "http://other.test" },
  ])
    assert.deepEqual(await statusesOf(origin, { ...READS, ...CHANGES }, headers), Array(7).fill(403));
  assert.equal((await ask(origin, { headers: { host: `other.test:${port}` } })).status, 403);
  assert.deepEqual(await storeFor(t, redis.url).rules.list(), []);
  // An SSH tunnel has its own port.
  assert.equal((await call(origin, "add", BAN, { ...bearer, host: "localhost:9000" })).status, 200);

  const taken = await cli(["dashboard", "--url", redis.url, "--port", port]);
  assert.deepEqual([taken.code, taken.stdout], [2, ""]);
  assert.match(taken.stderr, /is in use/);

  // A request that never ends must not keep it alive.
  const endless = request(origin, {
    method: "POST",
    headers: { ...bearer, ...JSON_TYPE, expect: "100-continue" },
  });
  await once(
    endless.on("error", () => {}),
    "continue",
  );
  command.child.kill("SIGINT");
  assert.equal((await command.ended).code, 0);
  assert.equal(command.stdout, `${command.url}\n`);
});

test("the command starts while Redis is down, shows no password, obeys --read-only and ends on SIGTERM", async (t) => {
  const redis = await started(t, startRedis({ password: "hunter2" }));
  await redis.stop();
  const command = await startCommand(t, [
    "--url",
    redis.url.replace("//", "//:hunter2@"),
    "--json",
    "--read-only",
  ]);
  const { url, origin, bearer } = command;
  const overview = await call(origin, "overview", SPAN, bearer);
  const lookUp = await call(origin, "lookUp", READS.lookUp, bearer);
  assert.deepEqual([overview.status, lookUp.status], [503, 503]);

  await redis.start();
  await until(async () => (await call(origin, "overview", SPAN, bearer)).json.figures);
  assert.deepEqual(await statusesOf(origin, CHANGES, bearer), [403, 403, 403]);
  command.child.kill("SIGTERM");
  const { code, stdout, stderr } = await command.ended;
  assert.deepEqual([code, JSON.parse(stdout).url], [0, url]);
  assert.doesNotMatch(overview.text + lookUp.text + stdout + stderr, /hunter2/);
});

test("the command refuses a bad port, and any host", async () => {
  const run = (...flags) => cli(["dashboard", "--url", "unix:///nowhere", ...flags]);
  const [port, host] = await Promise.all([run("--port", "70000"), run("--host", "localhost")]);
  assert.deepEqual([port.code, host.code], [2, 2]);
  assert.match(port.stderr + host.stderr, /--port is "70000".*only on 127\.0\.0\.1/s);
});

test("the demo with --serve has a dashboard with traffic", async (t) => {
  const demo = start([process.execPath, "examples/demo.mjs", "--serve"]);
  t.after(() => demo.child.kill());
  const [, url] = await until(() => /(http:\S+\/dashboard\/\S+)\n/.exec(demo.stdout));
  await until(async () =>
    (await call(url, "overview", SPAN)).json.figures.limiters.some(({ name }) => name === "api"),
  );
  assert.equal((await ask(url.slice(0, -1))).status, 403);
});
