// The TypeScript recipes of docs/guides/recipes.md run as printed. docs.test.mjs runs those in JavaScript.
import assert from "node:assert/strict";
import { on, once } from "node:events";
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { createLimiter } from "cooper-rate-limit";
import { WebSocket, WebSocketServer } from "ws";
import { inTurn, started, stderrOf, storeFor, together } from "../support/kit.mjs";
import { exec, project, root, start, tool, writeFiles } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

const FILES = {
  "A Next server action": "action",
  "A Next proxy": "proxy",
  "Messages on a WebSocket": "socket",
  "better-auth": "auth",
  "A worker that shuts down cleanly": "worker",
};

const recipes = readFileSync(join(root, "docs/guides/recipes.md"), "utf8")
  .split(/^## /m)
  .map((section) => [section.split("\n")[0], /```ts\n(.*?)```/s.exec(section)?.[1]])
  .filter(([, code]) => code);

/** What the recipes leave to their reader. A job prints its start, and ends or fails by a line on stdin. */
const OWN = {
  "session.ts": `export const signIn = async (_email: string, password: string) => password === "right";`,
  "jobs.ts": `import { createInterface } from "node:readline";
    const running: ((order: string) => void)[] = [];
    createInterface({ input: process.stdin }).on("line", (order) => running.shift()?.(order));
    export async function doNextJob() {
      console.log("started");
      if ((await new Promise((resolve) => running.push(resolve))) === "fail") throw new Error("A job failed.");
      console.log("done");
    }`,
};

/** Gives the recipes' stores a long timeout, so that a busy machine is no outage. */
const PATIENT = `const ours = require("cooper-rate-limit"), { redisStore } = ours;
  ours.redisStore = (url) => redisStore({ url, timeout: "10s" });`;
const node = [process.execPath, "--require=./patient.cjs"];

const compilerOptions = {
  // examples.test.mjs checks the types.
  noCheck: true,
  module: "nodenext",
  target: "es2022",
};
const cwd = project(
  {
    ...Object.fromEntries(recipes.map(([heading, code]) => [`${FILES[heading]}.ts`, code])),
    ...OWN,
    "patient.cjs": PATIENT,
    "tsconfig.json": JSON.stringify({ compilerOptions }),
  },
  ["better-auth", "ws"],
);
cpSync(join(root, "__test__/support/next"), join(cwd, "next"), { recursive: true });
const compiled = await exec([tool("tsc")], { cwd });
assert.equal(compiled.code, 0, compiled.stdout);

// Next's bundler would resolve these names.
for (const [name, files] of Object.entries({
  next: { headers: "next/headers", navigation: "next/navigation", server: "next/server" },
  "@/lib": { session: "session" },
})) {
  const folder = join(cwd, "node_modules", name);
  writeFiles(folder, { "package.json": JSON.stringify({ type: "module", exports: { "./*": "./*.js" } }) });
  for (const [entry, file] of Object.entries(files))
    writeFiles(folder, { [`${entry}.js`]: `export * from "${pathToFileURL(join(cwd, `${file}.js`))}";` });
}

/** Loads a recipe into this process, where it counts in memory, and warns of that. */
function load(t, file) {
  stderrOf(t);
  for (const name of ["COOPER_VALKEY_URL", "COOPER_CACHE_URL"]) delete process.env[name];
  return import(pathToFileURL(join(cwd, `${file}.js`)));
}

test("every TypeScript recipe on the page is one that runs here", () => {
  assert.deepEqual(
    recipes.map(([heading]) => heading),
    Object.keys(FILES),
  );
});

async function loginAction(t) {
  const [{ login }, { requestHeaders }] = [await load(t, "action"), await load(t, "next/headers")];
  return (forwardedFor, password, email = "ada@example.com") => {
    const form = new FormData();
    form.set("email", email);
    form.set("password", password);
    const headers = new Headers({ "x-forwarded-for": forwardedFor });
    return requestHeaders
      .run(headers, () => login({ error: "" }, form))
      .then(
        ({ error }) => error.split(".")[0],
        (error) => error.digest ?? Promise.reject(error),
      );
  };
}

const [WELCOME, WRONG, TOO_MANY] = [
  "NEXT_REDIRECT;push;/account;307;",
  "Wrong email or password",
  "Too many attempts",
];

test("the server action counts an account's wrong passwords, and not its right ones", async (t) => {
  const login = await loginAction(t);
  assert.deepEqual(await inTurn(4, () => login("203.0.113.1", "guess")), Array(4).fill(WRONG));
  assert.deepEqual(await inTurn(6, () => login("203.0.113.1", "right")), Array(6).fill(WELCOME));
  assert.deepEqual(await inTurn(2, () => login("203.0.113.1", "guess")), [WRONG, TOO_MANY]);
  assert.equal(await login("203.0.113.2", "right", " Ada@example.com"), TOO_MANY);
  assert.equal(await login("203.0.113.1", "right", "bob@example.com"), WELCOME);
});

test("the server action checks 100 of 120 guesses that come together from one IPv6 network", async (t) => {
  const login = await loginAction(t);
  const answers = await together(120, (n) =>
    login(`10.0.0.${n}, 2001:db8::${n + 1}`, "guess", `${n}@example.com`),
  );
  assert.deepEqual(answers.sort(), [...Array(20).fill(TOO_MANY), ...Array(100).fill(WRONG)]);
});

test("the proxy passes a request on with no header that would hide the route's, until the limit", async (t) => {
  const { proxy } = await load(t, "proxy");
  const ask = (address) =>
    proxy(new Request("http://app.example/api/items", { headers: { "x-forwarded-for": address } }));
  for (const passed of await together(100, () => ask("203.0.113.1")))
    assert.deepEqual([...passed.headers], [["x-middleware-next", "1"]]);
  // A window may have just ended, and the budget then comes back a little at a time.
  const refused = (await together(50, () => ask("203.0.113.1"))).at(-1);
  assert.deepEqual([refused.status, refused.headers.has("x-middleware-next")], [429, false]);
  assert.match(refused.headers.get("retry-after"), /^[1-9]\d*$/);
  assert.equal((await ask("203.0.113.2")).status, 200);
});

/** Resolves to a function that connects as a user to a server that echoes, and throws on "bad". */
async function chat(t) {
  const { onMessage } = await load(t, "socket");
  const server = new WebSocketServer({ host: "127.0.0.1", port: 0 });
  server.on("connection", (socket, { url }) =>
    onMessage(socket, url, (data) => {
      assert.notEqual(String(data), "bad");
      socket.send(JSON.stringify({ echo: String(data) }));
    }),
  );
  await once(server, "listening");
  t.after(() => server.close());
  return async (user) => {
    const socket = new WebSocket(`ws://127.0.0.1:${server.address().port}/${user}`);
    t.after(() => socket.terminate());
    await once(socket, "open");
    return socket;
  };
}

async function repliesTo(socket, count) {
  const replies = [];
  for (let n = 0; n < count; n++) socket.send(String(n));
  for await (const [data] of on(socket, "message"))
    if (replies.push(JSON.parse(data)) === count) return replies;
}

test("the WebSocket recipe handles a burst in order, and refuses more on each of the user's sockets", async (t) => {
  const connect = await chat(t);
  const [ada, adaAgain, bob] = [await connect("ada"), await connect("ada"), await connect("bob")];
  const burst = Array.from({ length: 10 }, (_, n) => ({ echo: String(n) }));
  const began = performance.now();
  const replies = [...(await repliesTo(ada, 30)), ...(await repliesTo(adaAgain, 30))];
  const refilled = Math.floor((performance.now() - began) / 1000);
  assert.deepEqual(replies.slice(0, 10), burst);
  const refusals = replies.filter(({ error }) => error === "RATE_LIMITED");
  assert(refusals.length >= 50 - refilled, `Only ${refusals.length} were refused.`);
  assert(refusals.every(({ retryAfterMs }) => retryAfterMs > 0 && retryAfterMs <= 1000));
  assert.deepEqual(await repliesTo(bob, 10), burst);
  await until(async () => (await repliesTo(ada, 1))[0].echo, "the bucket to refill");
});

test("the WebSocket recipe closes the one socket whose handler throws", async (t) => {
  const connect = await chat(t);
  const [broken, other] = [await connect("cy"), await connect("cy")];
  broken.send("bad");
  assert.equal((await once(broken, "close"))[0], 1011);
  assert.deepEqual(await repliesTo(other, 1), [{ echo: "0" }]);
});

test("the better-auth recipe counts each of better-auth's rules in Redis, for all processes", async (t) => {
  const redis = await started(t, startRedis());
  const ask = `const { auth } = await import("./auth.js");
    const answers = [];
    for (const [path, address] of JSON.parse(process.argv[2])) {
      const headers = { "content-type": "application/json", "x-forwarded-for": address };
      const post = path === "ok" ? {} : { method: "POST", body: '{"email":"ada@example.com","password":"guess"}' };
      const { status, headers: got } = await auth.handler(new Request("http://app.example/api/auth/" + path, { headers, ...post }));
      answers.push([status, Number(got.get("x-retry-after"))]);
    }
    process.stdout.write(JSON.stringify(answers), () => process.exit());`;
  writeFiles(cwd, { "ask.js": ask });
  const env = {
    REDIS_URL: redis.url,
    BETTER_AUTH_URL: "http://app.example",
    BETTER_AUTH_SECRET: crypto.randomUUID(),
    BETTER_AUTH_TELEMETRY: "0",
  };
  async function answers(...requests) {
    const { code, stdout, stderr } = await exec([...node, "ask.js", JSON.stringify(requests)], {
      cwd,
      env,
    });
    assert.equal(code, 0, stderr);
    return JSON.parse(stdout);
  }
  const reset = ["request-password-reset", "203.0.113.1"];
  // Its rule for this path is three in a minute. With no mailer, a reset that is let through is a 400.
  assert.deepEqual(await answers(reset, reset, reset), Array(3).fill([400, 0]));
  const [[status, wait], ...others] = await answers(
    reset,
    [reset[0], "203.0.113.2"],
    ["sign-in/email", reset[1]],
    ...Array(4).fill(["ok", reset[1]]),
  );
  assert.equal(status, 429);
  assert(wait > 10 && wait <= 60, `The wait was ${wait} s.`);
  // Signing in and "ok" have one window, and a max of 3 and of 100.
  assert.deepEqual(others, [[400, 0], [401, 0], ...Array(4).fill([200, 0])]);
  assert.deepEqual([...new Set((await redis.counters()).join().match(/auth-\d+s/g))].sort(), [
    "auth-10s",
    "auth-60s",
  ]);
});

function startWorker(t, redis) {
  // This listener runs in the same turn as the recipe's.
  writeFiles(cwd, { "tell.js": 'process.on("SIGTERM", () => console.log("signalled"));' });
  const env = { REDIS_URL: redis.url };
  const worker = start([...node, "--import=./tell.js", "worker.js"], { cwd, env });
  t.after(() => worker.child.kill("SIGKILL"));
  return worker;
}

const printed = (worker, ...lines) => until(() => worker.stdout === `${lines.join("\n")}\n`, lines.join());

test("the worker outlives a failed job, and after SIGTERM ends its jobs, starts no more and frees its slots", async (t) => {
  const redis = await started(t, startRedis());
  const jobs = createLimiter({ name: "jobs", concurrent: 4, store: storeFor(t, redis.url) });
  const free = async () => (await jobs.peek("all")).remaining;
  const worker = startWorker(t, redis);
  await printed(worker, "started", "started");
  worker.child.stdin.write("fail\n");
  await printed(worker, "started", "started", "started");
  await until(async () => (await free()) === 2, "two slots to be held");

  worker.child.kill("SIGTERM");
  await printed(worker, "started", "started", "started", "signalled");
  worker.child.stdin.write("end\n");
  await until(async () => (await free()) === 3, "one slot to be freed");
  worker.child.stdin.write("end\n");
  const { code, stdout, stderr } = await worker.ended;
  assert.deepEqual([code, stdout.split("signalled\n")[1]], [0, "done\ndone\n"]);
  assert.match(stderr, /A job failed/);
  assert.doesNotMatch(stderr, /ERR_RATE_LIMIT/);
  assert.equal(await free(), 4);
});

test("a worker that only waits for a slot leaves on SIGTERM, with no job and no error", async (t) => {
  const redis = await started(t, startRedis());
  const jobs = createLimiter({ name: "jobs", concurrent: 4, store: storeFor(t, redis.url) });
  const holds = await together(4, () => jobs.consume("all"));
  const keys = await redis.admin.dbsize();
  const worker = startWorker(t, redis);
  await until(async () => (await redis.admin.dbsize()) > keys, "the worker to stand in line");
  worker.child.kill("SIGTERM");
  const { code, stdout, stderr } = await worker.ended;
  assert.deepEqual([code, stdout], [0, "signalled\n"]);
  assert.doesNotMatch(stderr, /ERR_RATE_LIMIT/);
  await Promise.all(holds.map((hold) => jobs.release(hold)));
});
