// Requests that proxies often get wrong, through the front under each runtime.
import assert from "node:assert/strict";
import { createServer } from "node:http";
import { createServer as createBareServer } from "node:net";
import { describe, test } from "node:test";
import {
  command,
  echo,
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
import { stderrOf } from "../support/kit.mjs";
import { runtimes, script } from "../support/programs.mjs";
import { freePort, until } from "../support/servers.mjs";

const post = (fields, body) => `POST / HTTP/1.1\r\nHost: app\r\n${fields}\r\n\r\n${body}`;
const LARGE = "x".repeat(8_000_000);
const UPLOADS = [
  post(`Content-Length: ${LARGE.length}`, LARGE),
  post("Transfer-Encoding: chunked", `${LARGE.length.toString(16)}\r\n${LARGE}\r\n0\r\n\r\n`),
];

/** Answers 429 to the first bytes, and closes with the rest unread. */
function refusesAtOnce() {
  const body = refusal("Try again in 45s.");
  const head = `HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\ncontent-length: ${body.length}`;
  return createBareServer((socket) =>
    socket.once("data", () => socket.pause().write(`${head}\r\n\r\n${body}`, () => socket.destroy())),
  );
}

for (const runtime of Object.keys(runtimes)) {
  describe(`the command under ${runtime}`, () => {
    const before = async (t, server) => command(t, (await listen(t, server)).port, {}, runtime);

    test("a POST that offers h2c passes, without the offer", async (t) => {
      const { port } = await before(t, createServer(echo));
      const headers = { connection: "Upgrade, HTTP2-Settings", upgrade: "h2c", "http2-settings": "AAMAAABk" };
      const seen = JSON.parse((await send(port, { method: "POST", headers, body: "sent" })).text);
      assert.deepEqual(
        [seen.body, seen.headers.upgrade, seen.headers["http2-settings"]],
        ["sent", undefined, undefined],
      );
    });

    test("a 429 that comes before a large upload was read reaches a client that sends it all first", async (t) => {
      const { port } = await before(t, refusesAtOnce());
      const client = raw(port, "");
      for (let n = 0; n < 10; n++) {
        client.text = "";
        await new Promise((sent) => client.socket.write(UPLOADS[n % 2], sent));
        await client.sees("}}");
        assert.match(client.text, /^HTTP\/1.1 429 .*retry-after: 45\r\n/s);
      }
    });

    test("it logs an outage, carries a WebSocket, and drains on SIGTERM", async (t) => {
      const to = await freePort();
      const front = await command(t, to, {}, runtime);
      assert.equal((await send(front.port)).status, 502);
      await until(() => front.stderr.includes("did not answer (ECONNREFUSED)"));
      const cooper = await listen(t, createServer(), to);
      cooper.on("upgrade", (_, socket) => socket.write(SWITCHED, () => socket.pipe(socket)));
      const client = raw(front.port, `${UPGRADE}\r\n`);
      await client.sees(" 101 ");
      front.child.kill("SIGTERM");
      await until(() => front.stderr.includes("Draining"));
      client.socket.end("last words");
      await client.sees("last words");
      const { code, stdout, stderr } = await front.ended;
      assert.deepEqual([code, stdout, stderr.endsWith("Stopped.\n")], [0, "", true]);
    });
  });
}

test("an upload goes on to a server that has answered and still reads", async (t) => {
  let length = 0;
  const { port } = await pair(t, (req, res) =>
    res.writeHead(202).end(void req.on("data", (data) => (length += data.length))),
  );
  const client = raw(port, post("Content-Length: 6", "one"));
  await client.sees(" 202 ");
  client.socket.write("two");
  await until(() => length === 6);
});

test("a head of 300 KiB passes, and so does a response's", async (t) => {
  const cookie = "c".repeat(300 * 1024);
  const cooper = createServer({ maxHeaderSize: 1 << 20 }, (req, res) =>
    res.setHeader("x-seen", req.headers.cookie).end(),
  );
  const { port } = await command(t, (await listen(t, cooper)).port);
  const { headers } = await send(port, { headers: { cookie }, maxHeaderSize: 1 << 20 });
  assert.equal(headers["x-seen"].length, cookie.length);
});

test("fields that Connection names are removed both ways, but X-Forwarded-For is kept whole", async (t) => {
  const { port } = await pair(t, (req, res) =>
    echo(req, res.setHeader("connection", "X-Own").setHeader("x-own", "1")),
  );
  const headers = {
    connection: "X-Private , x-forwarded-for",
    "x-private": "1",
    "x-kept": "1",
    "x-forwarded-for": "a, b",
  };
  const reply = await send(port, { headers });
  const seen = JSON.parse(reply.text).headers;
  assert.deepEqual(
    [seen["x-private"], seen["x-kept"], seen["x-forwarded-for"]],
    [undefined, "1", `a, b, ${HOST}`],
  );
  assert.equal(reply.headers["x-own"], undefined);
});

const HIDDEN = "GET /hidden HTTP/1.1\r\nHost: app\r\n\r\n";
const inChunks = (text) => `${text.length.toString(16)}\r\n${text}\r\n0\r\n\r\n`;
const length = `Content-Length: ${HIDDEN.length}`;

for (const [name, text, status] of [
  [
    "a length and then chunks",
    post(`Content-Length: ${5 + HIDDEN.length}\r\nTransfer-Encoding: chunked`, `0\r\n\r\n${HIDDEN}`),
    200,
  ],
  [
    "chunks and then a length",
    post("Transfer-Encoding: chunked\r\nContent-Length: 4", inChunks(HIDDEN)),
    200,
  ],
  ["two lengths", post(`Content-Length: 0\r\n${length}`, HIDDEN), 400],
  ["a list of lengths", post(`Content-Length: 0, ${HIDDEN.length}`, HIDDEN), 400],
  ["a length with a sign", post(`Content-Length: +${HIDDEN.length}`, HIDDEN), 400],
  ["a space before the colon", post(`Content-Length : ${HIDDEN.length}`, HIDDEN), 400],
  ["a folded line", post("Transfer-Encoding:\r\n chunked", inChunks(HIDDEN)), 400],
  ["an unknown coding", post("Transfer-Encoding: xchunked", inChunks(HIDDEN)), 400],
  ["a list of codings", post("Transfer-Encoding: identity, chunked", inChunks(HIDDEN)), 400],
  [
    "two fields of codings",
    post("Transfer-Encoding: x\r\nTransfer-Encoding: chunked", inChunks(HIDDEN)),
    400,
  ],
  ["a chunk longer than its size", post("Transfer-Encoding: chunked", `1\r\nxx\r\n0\r\n\r\n${HIDDEN}`), 400],
  ["chunks in HTTP/1.0", `POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n${inChunks(HIDDEN)}`, 400],
  ["a length that Connection names", post(`${length}\r\nConnection: close, content-length`, HIDDEN), 200],
  [
    "a GET in chunks",
    `GET / HTTP/1.1\r\nHost: app\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n${inChunks(HIDDEN)}`,
    200,
  ],
  ["a WebSocket with a body", `${UPGRADE}Connection: close\r\n${length}\r\n\r\n${HIDDEN}`, 200],
  ["a WebSocket that is not accepted", `${UPGRADE}\r\n${HIDDEN}`, 200],
]) {
  test(`${name} never reaches Cooper as two requests`, async (t) => {
    const [stderr, seen] = [stderrOf(t), []];
    const { port } = await pair(
      t,
      (req, res) => seen.push(req.url) && req.resume().on("end", () => res.end()),
    );
    const client = raw(port, text);
    await client.closed;
    assert.deepEqual(client.text.match(/(?<=HTTP\/1\.\d )\d+/g), [`${status}`]);
    await send(port, { path: "/last" });
    assert.deepEqual([seen.filter((url) => url !== "/" && url !== "/ws"), stderr], [["/last"], []]);
  });
}

test("a client that waits for 100 Continue gets it, and is not trusted further after a 502", async (t) => {
  stderrOf(t);
  const { cooper, port } = await pair(t, echo);
  const waiting = post("Expect: 100-continue\r\nContent-Length: 3", "");
  const client = raw(port, waiting);
  await client.sees("100 Continue");
  client.socket.write("end");
  await client.sees('"body":"end"');
  cooper.close().closeAllConnections();
  client.socket.write(waiting);
  await client.sees("BAD_GATEWAY");
  assert.match(client.text, / 502 .*connection: close/s);
});

test("a switch of protocols that no client asked for is a 502", async (t) => {
  stderrOf(t);
  const { port } = await pair(t, (req) => req.socket.write(SWITCHED));
  assert.equal((await send(port)).status, 502);
});

test("a 429 with no body, and a client of HTTP/1.0, get their responses", async (t) => {
  const { port } = await pair(t, (req, res) => {
    if (req.url === "/empty") res.writeHead(429, { ...JSON_TYPE, "content-length": 0 }).end();
    else res.write("in ", () => res.end("pieces"));
  });
  assert.equal((await send(port, { path: "/empty" })).status, 429);
  const client = raw(port, "GET / HTTP/1.0\r\n\r\n");
  await client.closed;
  assert.match(client.text, /\r\n\r\nin pieces$/);
});

test("an app that never runs the front has no thread and no listening socket for it", async () => {
  const source = `
    import { readdirSync, readFileSync, readlinkSync } from "node:fs";
    const sockets = () => readdirSync("/proc/self/fd").filter((fd) => { try { return /socket/.test(readlinkSync("/proc/self/fd/" + fd)); } catch {} });
    await createLimiter({ name: "a", window: "1m", max: 1, store: memoryStore() }).consume("k");
    const threads = readdirSync("/proc/self/task").map((id) => readFileSync("/proc/self/task/" + id + "/comm", "utf8"));
    console.log(JSON.stringify([threads.filter((name) => /rate-limit|tokio/.test(name)), sockets().filter((fd) => fd > 2)]));`;
  assert.deepEqual((await script(source)).result, [[], []]);
});
