// `cooper-rate-limit front`, between real sockets on loopback.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { Agent, createServer } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { readFlags, urlOf } from "../../dist/front/flags.js";
import {
  command,
  echo,
  frontFor,
  HOST,
  JSON_TYPE,
  listen,
  pair,
  raw,
  refusal,
  SWITCHED,
  send,
  UPGRADE,
} from "../support/front.mjs";
import { gate, inTurn, LONG, stderrOf } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { freePort, scratchFolder, until } from "../support/servers.mjs";
import { app, startWorker } from "../support/worker.mjs";

const twoAddresses = { skip: process.platform === "darwin" && "macOS has only 127.0.0.1 on loopback" };

test("each address has its own budget, and gets the response of Cooper's page", twoAddresses, async (t) => {
  const auth = `export const login = route("/auth/login", [rateLimit({ window: "${LONG}", max: 5 })]);`;
  const worker = startWorker(t, app({ auth }));
  // Like Cooper's server, this passes on neither the socket's address nor retryAfter.
  const cooper = createServer(async (req, res) => {
    const { status, error } = await worker.call("auth.login", { headers: req.headers });
    res.writeHead(status, JSON_TYPE).end(error ? refusal(error.message, error.code) : "{}");
  });
  const { port } = await command(t, (await listen(t, cooper)).port);
  for (const localAddress of ["127.0.0.2", "127.0.0.3"]) {
    const replies = await inTurn(6, (n) =>
      send(port, { method: "POST", localAddress, headers: { "x-forwarded-for": `203.0.113.${n}` } }),
    );
    assert.equal(replies.map((reply) => reply.status).join(), "200,200,200,200,200,429");
    const { headers, text } = replies[5];
    const { retryAfter } = JSON.parse(text).error;
    assert.equal(headers["retry-after"], String(Math.min(retryAfter, 2_147_483)));
    const message = `Rate limit exceeded. Try again in ${retryAfter}s.`;
    assert.equal(headers["content-type"], "application/json");
    assert.deepEqual(JSON.parse(text), { error: { code: "RATE_LIMITED", message, retryAfter } });
  }
});

test("the socket's address ends X-Forwarded-For, whatever the client sends", async (t) => {
  const { port } = await pair(t, echo);
  for (const [headers, expected] of [
    [{}, HOST],
    [{ "x-forwarded-for": "" }, HOST],
    [{ "x-forwarded-for": ["a, b", "c"] }, `a, b, c, ${HOST}`],
    [{ "x-forwarded-for": "caf\xe9" }, `caf?, ${HOST}`],
    [{ connection: "close, x-forwarded-for" }, HOST],
  ]) {
    const seen = JSON.parse((await send(port, { headers })).text).headers;
    assert.deepEqual([seen["x-forwarded-for"], seen.connection], [expected, "keep-alive"]);
  }
});

test("the wait is the last one in the message, with or without a Content-Length", async (t) => {
  const body = refusal("Trop tôt. Try again in 1s. Try again in 45s.");
  const { port } = await pair(t, (req, res) => {
    const length = req.url === "/sized" ? { "content-length": Buffer.byteLength(body) } : {};
    res.writeHead(429, { ...JSON_TYPE, ...length, "set-cookie": ["a=1", "b=2"] }).end(body);
  });
  for (const path of ["/sized", "/chunked"]) {
    const { headers, bytes, text } = await send(port, { path });
    assert.deepEqual([headers["retry-after"], JSON.parse(text).error.retryAfter], ["45", 45]);
    assert.deepEqual([headers["content-length"], headers["set-cookie"]], [`${bytes.length}`, ["a=1", "b=2"]]);
  }
  const head = await send(port, { path: "/sized", method: "HEAD" });
  assert.deepEqual([head.status, head.headers["content-length"]], [429, `${Buffer.byteLength(body)}`]);
});

test("Retry-After fits a JavaScript timer, and the body has the true wait", async (t) => {
  const error = { code: "RATE_LIMITED", message: "Try again in 2419200s." };
  const { port } = await pair(t, (req, res) => {
    const retryAfter = req.url === "/passed-on" ? 2_147_483 : undefined;
    res.writeHead(429, JSON_TYPE).end(JSON.stringify({ error: { ...error, retryAfter } }));
  });
  for (const path of ["/dropped", "/passed-on"]) {
    const { headers, text } = await send(port, { path });
    assert.deepEqual([headers["retry-after"], JSON.parse(text).error.retryAfter], ["2147483", 2_419_200]);
  }
});

test("any other response passes untouched", async (t) => {
  const [ours, large] = ["", "x".repeat(200_000)].map((text) => refusal(`${text}Try again in 45s.`));
  const cases = [
    [200, JSON_TYPE, ours],
    [429, { "content-type": "text/plain" }, ours],
    [429, { ...JSON_TYPE, "content-encoding": "gzip" }, gzipSync(ours)],
    [429, { ...JSON_TYPE, "content-length": large.length }, large],
    [429, JSON_TYPE, large],
    [429, JSON_TYPE, large.slice(-16_385)],
    [429, JSON_TYPE, refusal("Try again in 45s.", "QUOTA")],
    [429, JSON_TYPE, refusal("Slow down.")],
    [429, JSON_TYPE, refusal(45)],
    ...["", "null", "{", Buffer.from([255, 0])].map((body) => [429, JSON_TYPE, body]),
    [204, {}, ""],
  ];
  const { port } = await pair(t, (req, res) => {
    const [status, headers, body] = cases[req.url.slice(1)];
    res.writeHead(status, headers).end(body);
  });
  for (const [n, [status, , body]] of cases.entries()) {
    const reply = await send(port, { path: `/${n}` });
    assert.deepEqual([reply.status, reply.headers["retry-after"]], [status, undefined], `case ${n}`);
    assert(reply.bytes.equals(Buffer.from(body)), `case ${n}`);
  }
});

test("uploads and server-sent events stream", async (t) => {
  const { port } = await pair(t, (req, res) => {
    res.writeHead(200, { "content-type": "text/event-stream" }).flushHeaders();
    req.once("data", () => req.pipe(res));
  });
  const client = raw(port, "POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n-\r\n");
  await client.sees("text/event-stream");
  for (const event of ["data: 1", "data: 2"]) {
    client.socket.write(`7\r\n${event}\r\n`);
    await client.sees(event);
  }
});

test("a WebSocket carries the address and both directions, and closes with its client", async (t) => {
  const { cooper, port } = await pair(t);
  cooper.on("upgrade", (req, socket) => {
    socket.write(`${SWITCHED}<${req.headers["x-forwarded-for"]}>`);
    socket.pipe(socket);
  });
  const client = raw(port, `${UPGRADE}X-Forwarded-For: a\r\n\r\nearly`);
  await client.sees(`<a, ${HOST}>early`);
  client.socket.write("late");
  await client.sees("late");
  client.socket.resetAndDestroy();
  await until(() => cooper.sockets[0].destroyed);
});

test("a WebSocket that Cooper refuses gets Cooper's answer, and both its connections are closed", async (t) => {
  const { cooper, port } = await pair(t, echo);
  // Node reads no more requests from a connection that it has given to this listener.
  cooper.on("upgrade", (_, socket) =>
    socket.resume().write("HTTP/1.1 404 No\r\nContent-Length: 2\r\n\r\nno"),
  );
  const client = raw(port, `${UPGRADE}\r\n`);
  await client.closed;
  assert.match(client.text, /^HTTP\/1.1 404 .*\r\n\r\nno$/s);
  // Each of the front's threads has connections of its own, and there are at most eight.
  for (let n = 0; n < 8; n++) assert.equal((await send(port, { method: "POST" })).status, 200);
  await until(() => cooper.sockets[0].readableEnded);
});

test("requests with an offer of h2c, Expect, Trailer, HTTP/1.0 or pipelining are served", async (t) => {
  const { port } = await pair(t, echo);
  const post = (headers, body) =>
    `POST / HTTP/1.1\r\nHost: app\r\n${headers}Content-Length: 3\r\n\r\n${body}`;
  for (const text of [
    post("Connection: Upgrade\r\nUpgrade: h2c\r\n", "end"),
    post("Expect: 100-continue\r\n", "end"),
    post("Trailer: X-Sum\r\n", "end"),
    "POST / HTTP/1.0\r\nContent-Length: 3\r\n\r\nend",
    post("", "one") + post("", "end"),
  ]) {
    const client = raw(port, text);
    await client.sees('"body":"end"');
    assert.equal(client.text.split(`"x-forwarded-for":"${HOST}"`).length, text.split("POST").length);
  }
});

test("it talks to --to alone, whatever the request line or Host says", async (t) => {
  const other = await listen(t, createServer(echo));
  const { port } = await pair(t, echo);
  const host = `${HOST}:${other.port}`;
  for (const [path, expected] of [
    [`http://${host}/a?b`, "/a?b"],
    [`http://${host}?b`, "/?b"],
    [`//${host}/a`, `//${host}/a`],
    ["/a/../%2e//b", "/a/../%2e//b"],
  ]) {
    const { url, headers } = JSON.parse((await send(port, { path, headers: { host } })).text);
    assert.deepEqual([url, headers.host], [expected, host]);
  }
  assert.equal((await send(port, { method: "OPTIONS", path: "*" })).status, 400);
  const tunnel = raw(port, `CONNECT ${host} HTTP/1.1\r\nHost: ${host}\r\n\r\n`);
  await tunnel.closed;
  assert.match(tunnel.text, /^HTTP\/1.1 501 /);
  assert.equal(other.sockets.length, 0);
});

test("an https target is verified by its own name, and not by the client's Host", async (t) => {
  const cwd = scratchFolder();
  const make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -days 2";
  const name = `-subj /CN=cooper -addext subjectAltName=IP:${HOST}`;
  execFileSync("openssl", `${make} ${name}`.split(" "), { cwd, stdio: "pipe" });
  const [key, cert] = ["key", "cert"].map((file) => readFileSync(join(cwd, file)));
  const to = `https://${HOST}:${(await listen(t, createTlsServer({ key, cert }, echo))).port}`;
  const trusting = await command(t, to, { NODE_EXTRA_CA_CERTS: join(cwd, "cert") });
  assert.equal((await send(trusting.port, { headers: { host: "app.example" } })).status, 200);
  stderrOf(t);
  assert.equal((await send((await frontFor(t, to)).port)).status, 502);
});

test("connections are kept alive on both sides, each apart from the other", async (t) => {
  const { cooper, port } = await pair(t, (req, res) => {
    if (req.url === "/close") res.setHeader("connection", "close");
    res.end();
  });
  await inTurn(3, () => send(port));
  assert.equal(cooper.sockets.length, 1);
  const client = raw(port, "");
  for (const [n, path] of ["/close", "/", "/"].entries()) {
    client.socket.write(`GET ${path} HTTP/1.1\r\nHost: app\r\n\r\n`);
    await until(() => client.text.split("200 OK").length === n + 2);
  }
  assert.equal(cooper.sockets.length, 2);
});

test("when Cooper closes a connection as it is reused, a GET is sent again and a POST is not", async (t) => {
  stderrOf(t);
  const [used, seen] = [new Set(), []];
  const { port } = await pair(t, (req, res) => {
    seen.push(req.method);
    if (used.has(req.socket)) req.socket.destroy();
    else res.end();
    used.add(req.socket);
  });
  const replies = await inTurn(4, (n) => send(port, { method: n < 2 ? "GET" : "POST" }));
  assert.equal(replies.map((reply) => reply.status).join(), "200,200,200,502");
  assert.equal(seen.join(), "GET,GET,GET,POST,POST");
});

test("it answers 502 while Cooper is down, and logs that once, with nothing of the client's", async (t) => {
  const [stderr, to] = [stderrOf(t), await freePort()];
  t.mock.method(performance, "now", () => 0);
  const { port } = await frontFor(t, to);
  const agent = new Agent({ keepAlive: true, maxSockets: 1 });
  const down = await send(port, { agent, method: "POST", path: "/secret", body: Buffer.alloc(1_000_000) });
  assert.deepEqual([down.status, JSON.parse(down.text).error.code], [502, "BAD_GATEWAY"]);
  const socket = raw(port, `${UPGRADE}\r\n`);
  await socket.closed;
  assert.match(socket.text, /^HTTP\/1.1 502 /);
  await listen(t, createServer(echo), to);
  assert.equal((await send(port, { agent })).status, 200);
  assert.deepEqual(stderr, [
    `cooper-rate-limit: Cooper at http://${HOST}:${to} did not answer (ECONNREFUSED). Clients get 502 until it does.`,
  ]);
});

test("a response that breaks off does so for the client too, and a malformed one or half a refusal is a 502", async (t) => {
  stderrOf(t);
  const { port } = await pair(t, (req, res) => {
    if (req.url === "/bad") req.socket.end("HTTP/1.1 099 Odd\r\nContent-Length: 0\r\n\r\n");
    else res.writeHead(Number(req.url.slice(1)), JSON_TYPE).write("{", () => res.destroy());
  });
  await assert.rejects(send(port, { path: "/200" }), { code: "ECONNRESET" });
  for (const path of ["/bad", "/429"]) assert.equal((await send(port, { path })).status, 502);
});

test("a client that hangs up closes its request to Cooper", async (t) => {
  const [stderr, seen] = [stderrOf(t), []];
  const { port } = await pair(t, (req, res) => {
    seen.push(req.socket);
    if (req.url === "/events") res.write("event");
  });
  const get = (path) => `GET ${path} HTTP/1.1\r\nHost: app\r\n\r\n`;
  for (const [n, text] of [get("/"), get("/events"), get("/") + get("/"), `${UPGRADE}\r\n`].entries()) {
    const client = raw(port, text);
    await until(() => seen[n]);
    if (text.includes("/events")) await client.sees("event");
    client.socket.destroy();
    await until(() => seen[n].destroyed);
  }
  assert.deepEqual([seen.length, stderr], [4, []]);
});

const signals = { skip: process.platform === "win32" && "Windows has no signals" };

test("SIGTERM closes idle connections, lets a request finish, and exits with 0", signals, async (t) => {
  const held = gate();
  const slow = createServer((_, res) => held.wait().then(() => res.end("done")));
  const front = await command(t, (await listen(t, slow)).port);
  const idle = raw(front.port, "");
  await once(idle.socket, "connect");
  const reply = send(front.port, { headers: { connection: "keep-alive" } });
  await held.reached;
  front.child.kill("SIGTERM");
  await idle.closed;
  await assert.rejects(send(front.port), { code: "ECONNREFUSED" });
  held.open();
  const { text, headers } = await reply;
  assert.deepEqual([text, headers.connection], ["done", "close"]);
  const { code, stdout, stderr } = await front.ended;
  assert.deepEqual([code, stdout, stderr.endsWith("Stopped.\n")], [0, "", true]);
});

test("a second signal cuts what is still open", signals, async (t) => {
  const endless = createServer((_, res) => res.write("event"));
  const front = await command(t, (await listen(t, endless)).port);
  await raw(front.port, "GET / HTTP/1.1\r\nHost: app\r\n\r\n").sees("event");
  front.child.kill("SIGINT");
  await until(() => front.stderr.includes("Draining"));
  front.child.kill("SIGINT");
  assert.equal((await front.ended).code, 0);
  assert.match(front.stderr, /Connections cut: 1\./);
});

test("streams and WebSockets are cut at the end of a drain", async (t) => {
  const { cooper, front, port } = await pair(t, (_, res) => res.write("event"));
  cooper.on("upgrade", (_, socket) => socket.write(`${SWITCHED}event`));
  const clients = [raw(port, "GET / HTTP/1.1\r\nHost: app\r\n\r\n"), raw(port, `${UPGRADE}\r\n`)];
  for (const client of clients) await client.sees("event");
  front.drain(20);
  for (const client of clients) await client.closed;
  assert.equal(await front.closed, 2);
});

test("--to is read as people type it", async () => {
  for (const [to, url] of [
    ["4000", "http://127.0.0.1:4000"],
    [":4000", "http://127.0.0.1:4000"],
    ["localhost:4000", "http://localhost:4000"],
    ["0.0.0.0:4000", "http://localhost:4000"],
    ["[::1]:4000", "http://[::1]:4000"],
    [" HTTP://localhost:4000/ ", "http://localhost:4000"],
    ["80", "http://127.0.0.1:80"],
    ["https://localhost", "https://localhost:443"],
  ]) {
    assert.equal(urlOf((await readFlags({ to, port: ":8080" })).target), url);
  }
});

test("wrong flags are refused with the reason", async (t) => {
  for (const [flags, reason] of [
    [{ to: undefined }, /needs --to/],
    [{ port: undefined }, /needs --port/],
    ...["0", "70000", "cooper", "ftp://localhost:21", "4000x"].map((to) => [{ to }, /--to takes a port/]),
    ...["http://localhost/api", "http://me:pw@localhost"].map((to) => [{ to }, /a host and a port only/]),
    ...["70000", "-1", "1.5", "localhost:80"].map((port) => [{ port }, /--port takes/]),
    [{ host: "" }, /--host is empty/],
    [{ port: "4000" }, /own address/],
    [{ to: "localhost:4000", port: "4000", host: HOST }, /own address/],
  ]) {
    await assert.rejects(readFlags({ to: "4000", port: "8080", ...flags }), reason);
  }
  await readFlags({ to: "4000", port: "4000", host: "127.0.0.2" });
  const [{ port }, to] = [await listen(t, createServer()), await freePort()];
  const { code, stderr } = await cli(["front", "--to", `${to}`, "--port", `${port}`, "--host", HOST]);
  assert.deepEqual([code, stderr.includes(`Port ${port} is in use`)], [2, true]);
});
