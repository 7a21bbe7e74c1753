// A front between real sockets on loopback, with a server behind it that stands in for Cooper.
import { once } from "node:events";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { readFlags } from "../../dist/front/flags.js";
import { startFront } from "../../dist/front/server.js";
import { root, runtimes, start } from "./programs.mjs";
import { until } from "./servers.mjs";

export const HOST = "127.0.0.1";
export const JSON_TYPE = { "content-type": "application/json" };
export const UPGRADE = "GET /ws HTTP/1.1\r\nHost: app\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n";
export const SWITCHED =
  "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
export const refusal = (message, code = "RATE_LIMITED") => JSON.stringify({ error: { code, message } });

export async function listen(t, server, port = 0) {
  const sockets = [];
  server.on("connection", (socket) => sockets.push(socket.on("error", () => {})));
  await once(server.listen(port, HOST), "listening");
  t.after(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return Object.assign(server, { sockets, port: server.address().port });
}

/** A front in this process, for the tests that need no signal. */
export async function frontFor(t, to, limits) {
  const front = await startFront(await readFlags({ to: String(to), port: "0", host: HOST }), limits);
  t.after(() => {
    front.drain(0);
    return front.closed;
  });
  return Object.assign(front, { port: Number(new URL(front.url).port) });
}

export async function pair(t, handler, limits) {
  const cooper = await listen(t, createServer(handler));
  const front = await frontFor(t, cooper.port, limits);
  return { cooper, front, port: front.port };
}

export async function command(t, to, env, runtime = "node") {
  const flags = ["--to", String(to), "--port", "0", "--host", HOST];
  const program = start([...runtimes[runtime], join(root, "dist/cli/main.js"), "front", ...flags], { env });
  t.after(() => {
    program.child.kill("SIGKILL");
    return program.ended;
  });
  const [, port] = await until(() => /Listening on http:\S+:(\d+),/.exec(program.stderr), "the front");
  return Object.assign(program, { port: Number(port) });
}

async function open(port, { body, ...options } = {}) {
  const [res] = await once(request({ host: HOST, port, agent: false, ...options }).end(body), "response");
  return res;
}

export async function send(port, options) {
  const res = await open(port, options);
  const bytes = await buffer(res);
  return { status: res.statusCode, headers: res.headers, bytes, text: String(bytes) };
}

/** Writes `text` to a socket, and gathers what comes back. */
export function raw(port, text) {
  const socket = connect(port, HOST).on("error", () => {});
  const client = { socket, text: "", closed: new Promise((resolve) => socket.on("close", resolve)) };
  client.sees = (wanted) => until(() => client.text.includes(wanted), wanted);
  socket.on("data", (data) => (client.text += data)).write(text, "latin1");
  return client;
}

export async function echo(req, res) {
  res.end(JSON.stringify({ url: req.url, headers: req.headers, body: String(await buffer(req)) }));
}
