// Ways for a request to end that only some hosts have. hosts.test.mjs has those that all share.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, get } from "node:http";
import { connect } from "node:net";
import { Readable } from "node:stream";
import { test } from "node:test";
import { createAdaptorServer } from "@hono/node-server";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { rateLimit as forFastify } from "cooper-rate-limit/fastify";
import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
import { rateLimit as forHono } from "cooper-rate-limit/hono";
import { rateLimit as forKoa } from "cooper-rate-limit/koa";
import { rateLimit as forNode } from "cooper-rate-limit/node";
import Fastify from "fastify";
import { Hono } from "hono";
import { timeout } from "hono/timeout";
import Koa3 from "koa";
import Koa2 from "koa2";
import { freshName, gate, inTurn, LONG, sleep, stderrOf } from "../support/kit.mjs";
import { runtimes, script } from "../support/programs.mjs";
import { until } from "../support/servers.mjs";

async function listen(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}/`;
}

/** A cap of one whose `ttl` no test outlasts. `settled` has the statuses that `settle` saw. */
function capOfOne() {
  const [cap, settled] = [{ name: freshName(), concurrent: 1, ttl: "1h", store: memoryStore() }, []];
  const isFree = async () => (await createLimiter(cap).peek("k")).allowed;
  const options = { ...cap, key: () => "k", settle: (_, { status }) => void settled.push(status) };
  return { options, settled, isFree, frees: () => until(isFree, "the slot") };
}

/** For longer than a quiet body would keep it. */
async function keepsSlotWhile(cap, write) {
  for (let n = 0; n < 12; n++) {
    write();
    await sleep(100);
    assert.equal(await cap.isFree(), false);
  }
}

/** Resolves to the server's response once its client has left. */
async function leftBy(t, options, begin) {
  const [limit, reached] = [forNode(options), gate()];
  const server = createServer((req, res) => limit(req, res, () => reached.wait(begin(res))));
  const client = get(await listen(t, server)).on("error", () => {});
  const [[, res]] = await Promise.all([once(server, "request"), reached.reached]);
  client.destroy();
  await once(res, "close");
  return res;
}

test("a loop that goes on writing keeps its slot, frees it once quiet, and is settled at its end", async (t) => {
  const cap = capOfOne();
  const res = await leftBy(t, cap.options, (res) => res.write("first"));
  await keepsSlotWhile(cap, () => res.write("more"));
  await cap.frees();
  assert.deepEqual(cap.settled, []);
  res.end();
  assert.deepEqual(cap.settled, [200]);
});

test("a handler that has sent no head keeps its slot, however quiet it is", async (t) => {
  const cap = capOfOne();
  const res = await leftBy(t, cap.options, () => {});
  await sleep(1200);
  assert.equal(await cap.isFree(), false);
  res.end();
  assert.deepEqual([await cap.isFree(), cap.settled], [true, [499]]);
});

for (const runtime of Object.keys(runtimes)) {
  test(`${runtime}: a pipeline after the client has left frees every slot, and a look at res.closed frees none`, async () => {
    const source = `
      import { once } from "node:events";
      import { createServer, get } from "node:http";
      import { PassThrough, pipeline, promises, Readable } from "node:stream";
      import { setTimeout as sleep } from "node:timers/promises";
      import { rateLimit as forNode } from "cooper-rate-limit/node";
      const body = () => new Readable({ read() {} });
      const seen = [];
      for (const send of [
        async (res) => pipeline(body(), res, () => {}),
        (res) => promises.pipeline(body(), res),
        (res) => promises.pipeline(body(), new PassThrough(), res),
      ]) {
        const settled = [];
        const caps = ["outer", "inner"].map((name) => ({ name, concurrent: 1, ttl: "1h", store: memoryStore() }));
        const [outer, inner] = caps.map((cap) => forNode({ ...cap, key: () => "k", settle: (_, { status }) => void settled.push(status) }));
        const free = () => Promise.all(caps.map(async (cap) => (await createLimiter(cap).peek("k")).allowed));
        const server = createServer((req, res) => outer(req, res, () => inner(req, res, () => server.emit("admitted", res))));
        await once(server.listen(0, "127.0.0.1"), "listening");
        const client = get("http://127.0.0.1:" + server.address().port).on("error", () => {});
        const [res] = await once(server, "admitted");
        client.destroy();
        await once(res, "close");
        void res.closed;
        await sleep(20);
        const before = await free();
        send(res).catch(() => {});
        while (settled.length < 2) await sleep(5);
        seen.push([before, await free(), settled]);
      }
      console.log(JSON.stringify(seen));
      process.exit();`;
    const expected = [
      [false, false],
      [true, true],
      [499, 499],
    ];
    assert.deepEqual((await script(source, { runtime, timeout: 20_000 })).result, Array(3).fill(expected));
  });
}

test("a quiet stream whose client stays keeps its slot", async () => {
  const cap = capOfOne();
  const route = forFetch(cap.options)(() => new Response(new ReadableStream()));
  const reader = (await route(new Request("http://localhost/"))).body.getReader();
  await sleep(1200);
  assert.equal(await cap.isFree(), false);
  await reader.cancel();
  assert.equal(await cap.isFree(), true);
});

for (const [kind, bodyOf] of Object.entries({ text: () => "late", "a stream": () => new ReadableStream() })) {
  test(`Hono's timeout() before the limiter: the slot is free when the handler has returned ${kind}`, async (t) => {
    const [cap, slow, stderr] = [capOfOne(), gate(), stderrOf(t)];
    const app = new Hono().use(timeout(10), forHono(cap.options));
    app.get("/", async (c) => c.body(await slow.wait().then(bodyOf)));
    const response = await fetch(await listen(t, createAdaptorServer({ fetch: app.fetch })));
    await response.text();
    assert.deepEqual([response.status, await cap.isFree()], [504, false]);
    slow.open();
    await cap.frees();
    assert.deepEqual(stderr, []);
  });
}

test("a middleware after the limiter that keeps calls from a dead response hides neither writes nor the end", async (t) => {
  const cap = capOfOne();
  const res = await leftBy(t, cap.options, (res) => {
    res.write("first");
    // As compression does, once its stream is backed up.
    Object.assign(res, { write() {}, end() {} });
  });
  await keepsSlotWhile(cap, () => res.write("more"));
  res.end();
  assert.deepEqual([await cap.isFree(), cap.settled], [true, [200]]);
});

test("a queued response's stream keeps its slot for as long as Koa reads it", async (t) => {
  const [cap, slow, body] = [capOfOne(), gate(), new Readable({ read() {} })];
  const app = new Koa3().use((ctx, next) => (ctx.path === "/first" ? new Promise(() => {}) : next()));
  app
    .use(forKoa(cap.options))
    .use(async (ctx) => Object.assign(ctx, { body: await slow.wait().then(() => body) }));
  const server = createServer(Object.assign(app, { silent: true }).callback());
  const client = connect(new URL(await listen(t, server)).port, "127.0.0.1");
  const responses = [];
  server.on("request", (_, res) => responses.push(res));
  client.write(["/first", "/"].map((path) => `GET ${path} HTTP/1.1\r\nHost: app\r\n\r\n`).join(""));
  const [[socket]] = await Promise.all([once(server, "connection"), slow.reached]);
  client.destroy();
  await new Promise((closed) => socket.on("close", closed));
  assert.equal(await cap.isFree(), false);
  slow.open();
  // Older Nodes leave a queued response open after a hang-up, so Koa pipes into it. Newer ones destroy it.
  if (!responses[1].destroyed) await keepsSlotWhile(cap, () => body.push("more"));
  await cap.frees();
  assert.deepEqual(cap.settled, [499]);
});

test("a body that its host goes on reading after a hang-up keeps its slot while it sends", async () => {
  const [cap, client, { readable, writable }] = [capOfOne(), new AbortController(), new TransformStream()];
  const route = forFetch(cap.options)(() => new Response(readable));
  const response = await route(new Request("http://localhost/", { signal: client.signal }));
  response.body.pipeTo(new WritableStream());
  client.abort();
  const writer = writable.getWriter();
  await keepsSlotWhile(cap, () => writer.write(new Uint8Array(1)));
  await cap.frees();
});

/** Resolves once the client has left the route's handler, which then waits for `slow`. */
async function leftInFastify(t, cap, slow, handler) {
  const app = Fastify().addHook("onRequest", forFastify(cap.options)).get("/", handler);
  const client = get(await listen(t, (await app.ready()).server)).on("error", () => {});
  const [[, res]] = await Promise.all([once(app.server, "request"), slow.reached]);
  client.destroy();
  await once(res, "close");
}

test("Fastify: a handler that returns nothing after its client has left frees its slot", async (t) => {
  const [cap, slow] = [capOfOne(), gate()];
  await leftInFastify(t, cap, slow, async (_, reply) => void reply.code(await slow.wait().then(() => 204)));
  assert.equal(await cap.isFree(), false);
  slow.open();
  await cap.frees();
});

test("Fastify: a handler that returns its reply keeps its slot until a callback sends that", async (t) => {
  const [cap, slow] = [capOfOne(), gate()];
  await leftInFastify(
    t,
    cap,
    slow,
    async (_, reply) => slow.wait().then(() => void reply.send("late")) && reply,
  );
  await sleep(50);
  assert.equal(await cap.isFree(), false);
  slow.open();
  await cap.frees();
});

const ofNext = (digest) => Object.assign(new Error("NEXT"), { digest });

for (const [name, thrown, status] of [
  ["redirect()", ofNext("NEXT_REDIRECT;replace;/to;307;"), 307],
  ["a redirect to an address with semicolons", ofNext("NEXT_REDIRECT;push;/to;404;/x;308;"), 308],
  ["notFound()", ofNext("NEXT_HTTP_ERROR_FALLBACK;404"), 404],
  ["notFound() of Next 14", ofNext("NEXT_NOT_FOUND"), 404],
  ["a Response", Response.redirect("http://localhost/to", 303), 303],
  ["an error with another digest", ofNext("2849107;307;"), 500],
  ["nothing at all", undefined, 500],
]) {
  test(`a handler that throws ${name} is judged as a ${status}, and the host still gets the throw`, async () => {
    const seen = [];
    const count = (_, outcome) => seen.push(outcome.status) && outcome.failed;
    const options = { name: freshName(), window: LONG, max: 1, key: () => "k", store: memoryStore(), count };
    const route = forFetch(options)(() => Promise.reject(thrown));
    const call = () =>
      route(new Request("http://localhost/")).then(
        ({ status }) => status,
        (error) => error,
      );
    assert.deepEqual(await inTurn(2, call), [thrown, status < 400 ? thrown : 429]);
    assert.equal(seen[0], status);
  });
}

for (const [host, Koa] of Object.entries({ "Koa 2": Koa2, "Koa 3": Koa3 })) {
  test(`${host}: the headers outlast a throw in the route and in handler, and a shared error is unchanged`, async (t) => {
    const shared = Object.assign(new Error("no"), { status: 401, headers: { "www-authenticate": "Basic" } });
    const handler = (ctx) => ctx.throw(429);
    const limit = forKoa({ name: "api", window: LONG, max: 1, store: memoryStore(), handler });
    const app = Object.assign(new Koa(), { silent: true }).use(limit);
    const url = await listen(t, createServer(app.use(() => Promise.reject(shared)).callback()));
    const [failed, refused] = await inTurn(2, () => fetch(url));
    assert.deepEqual(
      [failed.status, failed.headers.get("www-authenticate"), refused.status],
      [401, "Basic", 429],
    );
    for (const { headers } of [failed, refused]) assert.match(headers.get("ratelimit"), /^"api";r=0/);
    assert.match(refused.headers.get("retry-after"), /^\d+$/);
    assert.deepEqual(shared.headers, { "www-authenticate": "Basic" });
  });
}

test("Bun: a missing file reaches the host's error handler, and its slot comes back", async () => {
  const source = `
    import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
    const limit = forFetch({ name: "files", concurrent: 1, ttl: "1h", wait: "1m", store: memoryStore() });
    const error = ({ code }) => new Response(code, { status: 404 });
    const { url } = Bun.serve({ hostname: "127.0.0.1", port: 0, error, fetch: limit(() => new Response(Bun.file("none"))) });
    console.log(JSON.stringify([await (await fetch(url)).text(), await (await fetch(url)).text()]));
    process.exit();`;
  assert.deepEqual((await script(source, { runtime: "bun" })).result, ["ENOENT", "ENOENT"]);
});

test("Deno: nothing is printed for a plain limiter, or for a cap under the flag that the docs give", async () => {
  const source = (options) => `
    import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
    const limit = forFetch({ name: "api", store: memoryStore(), ${options} });
    const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, limit(() => new Response("ok")));
    console.log(JSON.stringify(await (await fetch("http://127.0.0.1:" + server.addr.port)).text()));
    await server.shutdown();`;
  for (const [options, flags] of [
    ['window: "1m", max: 5', []],
    ["concurrent: 1", ["--unstable-no-legacy-abort"]],
  ]) {
    const { result, stderr } = await script(source(options), { runtime: "deno", flags });
    assert.deepEqual([result, stderr], ["ok", ""]);
  }
});

test("Deno: a client that resets its connection before a stream's head ends nothing but its request", async () => {
  const source = `
    import { connect } from "node:net";
    import { rateLimit as forFetch } from "cooper-rate-limit/fetch";
    const [settled, begun] = [Promise.withResolvers(), Promise.withResolvers()];
    const limit = forFetch({ name: "api", concurrent: 1, store: memoryStore(), settle: () => settled.resolve() });
    const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, limit(async ({ signal }) => {
      await new Promise((left) => begun.resolve(signal.addEventListener("abort", left)));
      return new Response(new ReadableStream());
    }));
    const client = connect(server.addr.port, "127.0.0.1");
    client.write("GET / HTTP/1.1\\r\\nHost: app\\r\\n\\r\\n");
    await begun.promise;
    client.resetAndDestroy();
    await settled.promise;
    await server.shutdown();
    console.log("true");`;
  assert.equal((await script(source, { runtime: "deno" })).result, true);
});
