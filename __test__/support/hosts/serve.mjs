// Serves every kind of response on the hosts that it is given, with a limiter and without. It runs under any runtime.
//
// A request's path is /<limited or bare>/<kind>/<id>. Each id has a cap of one, a quota, and a cell that says what happened.
import { once } from "node:events";
import { createServer } from "node:http";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { nodeHosts } from "./node.mjs";
import { webHosts } from "./web.mjs";

const [file, ...names] = process.argv.slice(2);
const cells = new Map();

function step() {
  let take;
  return Object.assign(new Promise((resolve) => (take = resolve)), { take });
}

function cellAt(path) {
  const [, mode, kind, id] = new URL(path, "http://localhost").pathname.split("/");
  if (!cells.has(id)) {
    const steps = { head: step(), rest: step(), end: step() };
    cells.set(id, { id, mode, kind, file, counted: [], settled: [], ...steps });
  }
  return cells.get(id);
}

const limits = [
  { concurrent: 1, ttl: "1h" },
  { period: "year", max: 9 },
];
const limiter = createLimiter({ name: "plan", limits, store: memoryStore() });
const optionsWith = (pathOf) => ({
  limiter,
  key: (req) => cellAt(pathOf(req)).id,
  skip: (req) => cellAt(pathOf(req)).mode === "bare",
  count: (req, { status }) => cellAt(pathOf(req)).counted.push(status),
  settle: (req, { status }) => void cellAt(pathOf(req)).settled.push(status),
});

/** What every handler begins with. `client` is the web's request, or node:http's. */
async function begin(path, client) {
  const cell = cellAt(path);
  const left = () => (cell.hasClientLeft = true);
  if (client instanceof Request) client.signal.addEventListener("abort", left);
  else (client.stream ?? client.socket).on("close", left);
  cell.hasBegun = true;
  await cell.head;
  return cell;
}

async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return server.address().port;
}

// The same path here gives the cell. With ?head, ?rest or ?end, its handler first takes that step.
const control = createServer(async (req, res) => {
  const cell = cellAt(req.url);
  cell[req.url.split("?")[1]]?.take();
  const [, { used, reserved }] = await limiter.usage(cell.id);
  res.end(JSON.stringify({ ...cell, used, reserved, isFree: (await limiter.peek(cell.id)).allowed }));
});

const ports = { control: await listen(control) };
for (const name of names) {
  const served = await { ...nodeHosts, ...webHosts }[name]({ optionsWith, begin });
  ports[name] = typeof served === "number" ? served : await listen(served);
}
console.log(JSON.stringify(ports));
