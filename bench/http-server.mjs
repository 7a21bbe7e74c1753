// A node:http server for wrk to load. Each request names one of the load's clients in X-Forwarded-For.
import { createServer } from "node:http";
import { contenders } from "./contenders.mjs";
import { HEADERS_ALONE, NO_LIMITER } from "./loads.mjs";
import { product } from "./product.mjs";

const { redisStore } = product("cooper-rate-limit");
const { rateLimit } = product("cooper-rate-limit/node");
const { name, load } = JSON.parse(process.argv[2]);
let served = 0;

function handle(res) {
  served++;
  res.setHeader("Content-Type", "application/json");
  res.end('{"ok":true}');
}

async function listener() {
  if (name === NO_LIMITER) return (_, res) => handle(res);
  if (name === HEADERS_ALONE) {
    return (_, res) => {
      res.setHeader("RateLimit-Policy", '"default";q=1000000000;w=1728000');
      res.setHeader("RateLimit", `"default";r=${load.max - served};t=1728000`);
      handle(res);
    };
  }
  if (!name.startsWith("ours")) {
    const { check } = await contenders[name](load);
    return (req, res) => check(req.headers["x-forwarded-for"]).then(() => handle(res));
  }
  const headers = name.endsWith("headers off") ? false : undefined;
  const limit = rateLimit({
    window: "20d",
    max: load.max,
    trustProxy: 1,
    headers,
    ...(load.leases && { lease: true }),
    ...(load.overshoot && { overshoot: load.overshoot }),
    store: redisStore(load.urls[0]),
  });
  return (req, res) => limit(req, res, () => handle(res));
}

const server = createServer(await listener()).listen(0, "127.0.0.1", () =>
  process.send(server.address().port),
);
process.on("message", () => process.send({ served, cpu: process.cpuUsage() }));
