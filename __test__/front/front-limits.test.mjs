// What the front refuses, and how much memory it keeps. Each test shortens the one limit that it is about.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import {
  command,
  echo,
  frontFor,
  HOST,
  listen,
  pair,
  raw,
  SWITCHED,
  send,
  UPGRADE,
} from "../support/front.mjs";
import { gate, inTurn, sleep, stderrOf } from "../support/kit.mjs";
import { residentOf } from "../support/programs.mjs";
import { until } from "../support/servers.mjs";

const GET = "GET / HTTP/1.1\r\nHost: app\r\n\r\n";
const POST = "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 10\r\n\r\n";
const MEGABYTE = Buffer.alloc(1 << 20);
const megabytes = (count) => Readable.from(Array(count).fill(MEGABYTE));
const isServed = async (port) => assert.equal((await send(port)).status, 200);

async function statusesOf(client) {
  await client.closed;
  return client.text.match(/(?<=HTTP\/1\.1 )\d+/g)?.join();
}

test("a head that is too large gets 431 and a target that is too long 414, with nothing logged", async (t) => {
  const [stderr, { cooper, port }] = [stderrOf(t), await pair(t, echo)];
  for (const [text, status] of [
    [`GET / HTTP/1.1\r\nCookie: ${"c".repeat(2_000_000)}`, "431"],
    [`GET / HTTP/1.1\r\n${"X-Field: 1\r\n".repeat(101)}\r\n`, "431"],
    [`GET /${"p".repeat(70_000)} HTTP/1.1\r\n\r\n`, "414"],
  ]) {
    assert.equal(await statusesOf(raw(port, text)), status);
  }
  assert.deepEqual([cooper.sockets.length, stderr], [0, []]);
  await isServed(port);
});

test("a head may have 100 fields and 408 KiB, and not a byte more", async (t) => {
  const cooper = await listen(
    t,
    createServer({ maxHeaderSize: 1 << 20 }, (_, res) => res.end()),
  );
  const { port } = await frontFor(t, cooper.port);
  const head = (bytes) => {
    const start = `GET / HTTP/1.1\r\nHost: app\r\nConnection: close\r\n${"X-Field: 1\r\n".repeat(97)}Cookie: `;
    return `${start.padEnd(bytes - 4, "c")}\r\n\r\n`;
  };
  for (const [bytes, status] of [
    [408 * 1024, "200"],
    [408 * 1024 + 1, "431"],
    [410 * 1024, "431"],
  ])
    assert.equal(await statusesOf(raw(port, head(bytes))), status);
});

test("half a head behind a request gets 408, and an empty line there does not", async (t) => {
  const { port } = await pair(t, echo, { headMs: 50 });
  const blank = raw(port, `${GET}\r\n`);
  await blank.sees(" 200 ");
  await sleep(400);
  assert.equal(await statusesOf(raw(port, `${GET}GET /rest HT`)), "200,408");
  assert.doesNotMatch(blank.text, / 408 /);
});

test("half a head behind a request is served when its rest comes in time", async (t) => {
  const client = raw((await pair(t, echo)).port, `${GET}GET /rest HT`);
  await sleep(1600);
  client.socket.write("TP/1.1\r\nHost: app\r\n\r\n");
  await client.sees('"url":"/rest"');
});

test("a head that never ends gets 408 however often it is added to, after a request too", async (t) => {
  const { port } = await pair(t, echo, { headMs: 300 });
  const [first, second] = [raw(port, ""), raw(port, GET)];
  await second.sees(" 200 ");
  for (const { socket } of [first, second]) {
    socket.write("GET / HTTP/1.1\r\nX-Slow: ");
    const timer = setInterval(() => socket.write("."), 20);
    socket.on("end", () => clearInterval(timer));
  }
  await isServed(port);
  assert.deepEqual([await statusesOf(first), await statusesOf(second)], ["408", "200,408"]);
});

test("the limits on heads and bodies do not touch a silent connection, a slow answer or a quiet WebSocket", async (t) => {
  const slow = gate();
  const handler = (req, res) => (req.url === "/slow" ? slow.wait() : sleep(0)).then(() => echo(req, res));
  const { cooper, port } = await pair(t, handler, { headMs: 50, bodyMs: 50 });
  cooper.on("upgrade", (_, socket) => socket.write(SWITCHED, () => socket.pipe(socket)));
  const [silent, socket] = [raw(port, ""), raw(port, `${UPGRADE}\r\n`)];
  const waiting = send(port, { path: "/slow" });
  await sleep(1600);
  silent.socket.write(GET);
  socket.socket.write("ping");
  slow.open();
  await Promise.all([silent.sees(" 200 "), socket.sees("ping")]);
  assert.equal((await waiting).status, 200);
});

test("a body that stalls gets 408 and is closed at Cooper, and nothing blames Cooper", async (t) => {
  const stderr = stderrOf(t);
  const { cooper, port } = await pair(t, (req, res) => req.resume().on("end", () => res.end()), {
    bodyMs: 300,
  });
  const client = raw(port, `${POST}half`);
  await until(() => cooper.sockets[0]);
  await isServed(port);
  assert.equal(await statusesOf(client), "408");
  await until(() => cooper.sockets[0].destroyed);
  assert.deepEqual(stderr, []);
});

test("a body that stalls after its answer is only closed", async (t) => {
  const { port } = await pair(t, (_, res) => res.writeHead(202).end(), { bodyMs: 100 });
  assert.equal(await statusesOf(raw(port, `${POST}half`)), "202");
});

test("an upload may last longer than every limit, if it keeps coming", async (t) => {
  const { port } = await pair(t, echo, { headMs: 50, bodyMs: 1500, idleMs: 1500 });
  const client = raw(port, POST);
  await inTurn(10, (n) => sleep(200).then(() => client.socket.write(`${n}`)));
  await client.sees('"body":"0123456789"');
});

test("an idle connection is closed, and so is one that stops reading", async (t) => {
  const endless = (req, res) => (req.url === "/" ? res.end() : megabytes(10_000).pipe(res));
  const { cooper, port } = await pair(t, endless, { idleMs: 1000 });
  const deaf = raw(port, GET.replace("/", "/endless"));
  deaf.socket.pause();
  await until(() => cooper.sockets[0]);
  const [silent, used] = [raw(port, ""), raw(port, GET)];
  assert.deepEqual([await statusesOf(silent), await statusesOf(used)], [undefined, "200"]);
  await until(() => cooper.sockets[0].destroyed);
  deaf.socket.destroy();
});

test("past the limit on connections a client gets 503, the others are served, and it is logged once", async (t) => {
  const [stderr, { port }] = [stderrOf(t), await pair(t, echo, { connections: 3, crowdedMs: 600_000 })];
  const clients = [raw(port, GET), raw(port, GET), raw(port, GET)];
  for (const client of clients) await client.sees(" 200 ");
  for (let n = 0; n < 3; n++) assert.equal(await statusesOf(raw(port, GET)), "503");
  clients[0].socket.write(GET.replace("/", "/again"));
  await clients[0].sees("/again");
  clients[1].socket.destroy();
  await until(async () => (await send(port)).status === 200);
  assert.deepEqual(stderr, [
    "cooper-rate-limit: All 3 connections are in use. New clients get 503 until some close.",
  ]);
});

test("streams that use up the open files give the next client a 503, and not silence", async (t) => {
  stderrOf(t);
  const { port } = await pair(t, (req, res) => (req.url === "/" ? res.end() : res.write("first")), {
    sockets: 6,
  });
  const streams = await inTurn(3, async () => {
    const stream = raw(port, GET.replace("/", "/events"));
    await stream.sees("first");
    return stream;
  });
  assert.equal(await statusesOf(raw(port, GET)), "503");
  streams[0].socket.destroy();
  await until(async () => (await send(port)).status === 200);
});

test("a connection on which Cooper may have left an upload unread serves nobody else", async (t) => {
  const { cooper, port } = await pair(t, (_, res) => res.writeHead(404, { "content-length": 0 }).end());
  const early = raw(port, `${POST}12345`);
  await early.sees(" 404 ");
  early.socket.write("67890");
  await until(() => cooper.sockets[0].destroyed);
  assert.equal((await send(port, { method: "POST", body: Buffer.alloc(20_000) })).status, 404);
  await inTurn(3, () => send(port, { method: "POST", body: "small" }));
  await send(port);
  assert(cooper.sockets[1].bytesRead < 20_400, "the large upload's connection was used again");
});

test("when it is nearly full, silent connections make room and a stream stays", async (t) => {
  stderrOf(t);
  const events = [];
  const handler = (req, res) => (req.url === "/" ? res.end() : events.push(res) && res.write("first"));
  const { port } = await pair(t, handler, { connections: 4, crowdedMs: 100 });
  const stream = raw(port, GET.replace("/", "/events"));
  await stream.sees("first");
  await Promise.race([raw(port, ""), raw(port, ""), raw(port, "GET / HT")].map((client) => client.closed));
  await until(async () => (await send(port)).status === 200);
  events[0].write("second");
  await stream.sees("second");
});

test("memory stays flat with 512 MB each way, when Cooper and then the client are slow to read", async (t) => {
  let [uploaded, most] = [0, 0];
  const weigh = () => (most = Math.max(most, residentOf(front)));
  const cooper = createServer(async (req, res) => {
    await sleep(300).then(weigh);
    for await (const data of req) uploaded += data.length;
    megabytes(512).pipe(res);
  });
  const front = await command(t, (await listen(t, cooper)).port);
  const before = residentOf(front);
  const upload = request({ host: HOST, port: front.port, method: "POST", agent: false });
  const [[response]] = await Promise.all([once(upload, "response"), pipeline(megabytes(512), upload)]);
  await sleep(300).then(weigh);
  let downloaded = 0;
  for await (const data of response) downloaded += data.length;
  assert.deepEqual([uploaded, downloaded], [512 << 20, 512 << 20]);
  assert(weigh() - before < 16, `it grew from ${before} to ${most} MB`);
});
