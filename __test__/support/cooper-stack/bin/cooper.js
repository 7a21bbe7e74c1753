#!/usr/bin/env node
// A stand-in for `cooper run --port <port>`: an HTTP server that passes each request to one worker as a JSON line.
// It listens on loopback only, and starts no Valkey: STAND_IN_VALKEY_URL names the one that it pretends to have started.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, watch } from "node:fs";
import { createServer } from "node:http";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";

const { port } = parseArgs({
  options: { port: { type: "string", default: "4000" } },
  allowPositionals: true,
}).values;
const RUNTIMES = { bun: ["run", "--no-install"], deno: ["run", "--allow-all"], node: [] };
const ROUTE = /export const (\w+) = api\(\s*\{\s*method: "(\w+)",\s*path: "([^"]+)"/g;

const routes = new Map();
for (const name of readdirSync("services", { recursive: true }).filter((name) => /\.[jt]s$/.test(name))) {
  const source = `services/${name}`;
  for (const [, exported, method, path] of readFileSync(source, "utf8").matchAll(ROUTE))
    routes.set(`${method} ${path}`, { source, export: exported });
}

const isOnPath = (name) => process.env.PATH.split(delimiter).some((folder) => existsSync(join(folder, name)));
const runtime = Object.keys(RUNTIMES).find(isOnPath);
const worker = spawn(
  runtime,
  [...RUNTIMES[runtime], join(process.cwd(), "node_modules/cooper-stack/dist/bridge.js")],
  {
    env: {
      ...process.env,
      COOPER_PROJECT_ROOT: process.cwd(),
      COOPER_CACHE_URL: process.env.STAND_IN_VALKEY_URL,
    },
    stdio: ["pipe", "pipe", "inherit"],
  },
);
worker.stdin.on("error", () => {});
console.error(`cooper: process ${process.pid}, worker ${worker.pid}`);
process.on("SIGINT", () => {
  console.error("cooper: stopped");
  process.exit(0);
});

const waiting = new Map();
let lastId = 0;
const replyTo = (id) => new Promise((resolve) => waiting.set(id, resolve));
createInterface({ input: worker.stdout }).on("line", (line) => {
  const reply = JSON.parse(line);
  waiting.get(reply.id)(reply);
  waiting.delete(reply.id);
});

function ask(method, params) {
  worker.stdin.write(`${JSON.stringify({ id: ++lastId, method, params })}\n`);
  return replyTo(lastId);
}

async function answer(req) {
  if (req.url === "/_cooper/health") return [200, { status: "ok" }];
  const route = routes.get(`${req.method} ${req.url}`);
  if (!route) return [404, { error: { code: "NOT_FOUND" } }];
  const input = req.method === "GET" ? {} : JSON.parse((await text(req)) || "{}");
  // A WebSocket's message reaches the worker with no headers.
  const headers = req.headers["x-stand-in-message"] ? undefined : req.headers;
  const { result = null, error } = await ask("call", { ...route, input, headers });
  // Cooper drops `retryAfter` on the way.
  return error ? [error.statusCode, { error: { code: error.code, message: error.message } }] : [200, result];
}

// Cooper listens even if its worker never starts.
await Promise.race([replyTo(0), once(worker, "exit"), sleep(10_000)]);
console.error(`cooper: running at http://localhost:${port}`);
createServer(async (req, res) => {
  const [status, body] = await answer(req).catch(() => [400, { error: { code: "INVALID_ARGUMENT" } }]);
  res.statusCode = status;
  res.setHeader("content-type", "application/json").end(JSON.stringify(body));
}).listen(Number(port), "127.0.0.1");

let pause;
watch("services", () => {
  clearTimeout(pause);
  pause = setTimeout(() => ask("invalidate", null).then(() => console.error("cooper: reloaded")), 100);
});
