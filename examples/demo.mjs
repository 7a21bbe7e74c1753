// Serves the examples of Cooper's rate-limiting page on loopback, sends six logins and prints the replies.
// With --serve it then stays up, with the dashboard and made-up traffic.
// It counts in Redis if COOPER_VALKEY_URL or COOPER_CACHE_URL is set.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { createLimiter } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import { rateLimit } from "cooper-rate-limit/node";
import { createTraffic } from "./traffic.mjs";

const { values } = parseArgs({
  options: { serve: { type: "boolean" }, port: { type: "string", default: "0" } },
});

const login = { name: "demo-login", window: "1m", max: 5 };
const global = rateLimit({ name: "demo-global", window: "1m", max: 100 });
const routes = new Map([
  ["POST /auth/login", [rateLimit(login)]],
  ["POST /posts", [rateLimit({ window: "1s", max: 2 }), rateLimit({ window: "1h", max: 100 })]],
  [
    "GET /search",
    [rateLimit({ window: "1m", max: 100, key: (req) => req.headers["x-api-key"] ?? "anonymous" })],
  ],
  ["GET /me", [rateLimit({ window: "1h", max: 1000, key: (req, ip) => req.headers.authorization ?? ip })]],
]);

// The demo has no login, so whoever knows the dashboard's random path may use it. An app would check its session.
const dashboardPath = `/dashboard/${randomUUID()}`;
const admin = dashboard({ authorize: (req) => req.url === dashboardPath });

const server = createServer((req, res) => {
  if (req.url.startsWith("/dashboard")) return admin(req, res);
  const own = routes.get(`${req.method} ${req.url.split("?")[0]}`);
  const chain = [global, ...(own ?? [])];
  const answer = () =>
    res.writeHead(own ? 200 : 404, { "Content-Type": "application/json" }).end(`{"ok":${!!own}}`);
  const next = () => (chain.length > 0 ? chain.shift()(req, res, next) : answer());
  next();
});
await once(server.listen(Number(values.port), "127.0.0.1"), "listening");
const url = `http://127.0.0.1:${server.address().port}`;

// All six must fall in one window, and a run a moment ago must not count against them.
const leftOfMinute = 60_000 - (Date.now() % 60_000);
if (leftOfMinute < 2000) await sleep(leftOfMinute + 10);
await createLimiter(login).reset({ ip: "127.0.0.1" });

for (let attempt = 1; attempt <= 6; attempt++) {
  const response = await fetch(`${url}/auth/login`, { method: "POST" });
  const status = `HTTP/1.1 ${response.status} ${response.statusText}`;
  if (response.ok) {
    console.log(`Login ${attempt}: ${status}  ${await response.text()}`);
  } else {
    const headers = ["Retry-After", "Content-Type"].map((name) => `${name}: ${response.headers.get(name)}`);
    console.log(
      [`Login ${attempt}:`, "", status, ...headers, "", JSON.stringify(await response.json(), null, 2)].join(
        "\n",
      ),
    );
  }
}

if (values.serve) {
  const sendOneSecond = createTraffic();
  await sendOneSecond(true);
  setInterval(() => sendOneSecond(true), 1000);
  console.log(`\nServing ${[...routes.keys()].join(", ")} at ${url}. Ctrl-C stops it.`);
  console.log(`\nThe dashboard, with made-up traffic: ${url}${dashboardPath}`);
} else {
  server.close();
}
