// An app with one JSON route, for wrk to load. It is behind one proxy, which names the client in X-Forwarded-For.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { clients, SECONDS, storeFor, WINDOW } from "./contenders.mjs";
import { HEADERS_ALONE, NO_LIMITER } from "./loads.mjs";
import { product } from "./product.mjs";

/** A request that has not been served after this long has failed. */
const LAST_REQUESTS_MS = 10_000;

const { name, load } = JSON.parse(process.argv[2]);
const isOurs = name.startsWith("ours");
const store = isOurs && storeFor(load);
/** Makes the Redis client that a peer's name ends with. */
const connect = clients[name.split(", ")[1]];
let [arrived, served] = [0, 0];

function body() {
  served++;
  return { ok: true };
}

function ours(entry, options) {
  return product(`cooper-rate-limit/${entry}`).rateLimit({
    window: WINDOW,
    max: load.max,
    store,
    ...(load.leases && { lease: true }),
    ...(load.overshoot && { overshoot: load.overshoot }),
    ...options,
  });
}

/** What is left of a limiter that counts nothing: it asks for the client's address, and sends our two headers. */
function headersAlone(set) {
  const policy = `"default";q=${load.max};w=${SECONDS}`;
  return (req, res, next) => {
    set(res, "RateLimit-Policy", policy);
    set(res, "RateLimit", `"default";r=${load.max - req.ip.length};t=${SECONDS}`);
    next();
  };
}

async function expressRateLimit() {
  const [{ rateLimit }, { RedisStore }] = [
    await import("express-rate-limit"),
    await import("rate-limit-redis"),
  ];
  const client = await connect?.(load);
  const sendCommand = client?.call
    ? (...command) => client.call(...command)
    : (...command) => client.sendCommand(command);
  return rateLimit({
    windowMs: SECONDS * 1000,
    limit: load.max,
    // The same two headers as ours. "draft-8" would add a SHA-256 to each request.
    standardHeaders: "draft-7",
    legacyHeaders: false,
    validate: false,
    store: client && new RedisStore({ sendCommand }),
  });
}

/** Each resolves to a server that does not listen yet. */
const hosts = {
  async express() {
    const app = (await import("express")).default().set("trust proxy", 1);
    if (isOurs) app.use(ours("node"));
    else if (name === HEADERS_ALONE) app.use(headersAlone((res, name, value) => res.setHeader(name, value)));
    else if (name !== NO_LIMITER) app.use(await expressRateLimit());
    return createServer(app.get("/", (_, res) => res.json(body())));
  },
  async fastify() {
    // Fastify ignores a number of hops, and a list of ranges would make every limiter's `req.ip` slow.
    const app = (await import("fastify")).default({ trustProxy: (_, hop) => hop === 0 });
    if (isOurs) app.addHook("onRequest", ours("fastify"));
    else if (name === HEADERS_ALONE)
      app.addHook(
        "onRequest",
        headersAlone((reply, name, value) => reply.header(name, value)),
      );
    else if (name !== NO_LIMITER) {
      // By default it keeps 5,000 clients in memory, and would forget each one before its next request.
      const options = { timeWindow: SECONDS * 1000, max: load.max, cache: 2 * load.keys };
      await app.register(import("@fastify/rate-limit"), { ...options, redis: await connect?.(load) });
    }
    await app.get("/", async () => body()).ready();
    return app.server;
  },
  node() {
    const handle = (res) => res.setHeader("Content-Type", "application/json").end(JSON.stringify(body()));
    const limit = isOurs && ours("node", { trustProxy: 1 });
    return createServer((req, res) => (limit ? limit(req, res, () => handle(res)) : handle(res)));
  },
};

/** wrk leaves with requests in flight. Redis counts those too, so the count is final only when they have been served. */
async function finish() {
  await once(server.close(), "close");
  for (const end = Date.now() + LAST_REQUESTS_MS; served < arrived && Date.now() < end; ) await sleep(5);
  // It sends the last charges of estimates, and gives back unused shares.
  if (isOurs) await store.close();
}

const server = await hosts[load.host ?? "node"]();
// The connections are idle during the other contenders' turns.
server.keepAliveTimeout = 3_600_000;
server.on("request", () => arrived++).listen(0, "127.0.0.1", () => process.send(server.address().port));
process.on("message", async (ask) => {
  if (ask === "finish") await finish();
  const { user, system } = process.cpuUsage();
  process.send({ arrived, served, cpu: user + system, ms: performance.now() });
});
