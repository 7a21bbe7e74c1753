// The dashboard in Chromium, as someone on call uses it, against two app processes on one Redis.
import assert from "node:assert/strict";
import { userInfo } from "node:os";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import Fastify from "fastify";
import { launchChromium } from "../../scripts/chromium.mjs";
import { ask, serve, startCommand } from "../support/dashboard.mjs";
import { gate, inTurn, limiterOn, started, storeFor } from "../support/kit.mjs";
import { startScript } from "../support/programs.mjs";
import { startCluster, startRedis, until } from "../support/servers.mjs";

/** Two requests a client. /flush writes its activity at once, and /admin is the handler, behind a cookie. */
const APP = `
  import { createServer } from "node:http";
  import { dashboard } from "cooper-rate-limit/dashboard";
  import { rateLimit as forNode } from "cooper-rate-limit/node";
  const store = redisStore({ ...JSON.parse(process.env.REDIS), timeout: "10s" });
  const param = (name) => (req) => new URL(req.url, "http://app.test").searchParams.get(name);
  const limits = [{ name: "burst", window: "300d", max: 2 }, { name: "quota", period: "month", max: 1000 }];
  const limit = forNode({ name: "api", store, limits, key: param("key"), label: param("label") });
  const admin = dashboard({ store, authorize: (req) => req.headers.cookie === "admin=yes", author: () => "ann" });
  const server = createServer((req, res) => {
    if (req.url === "/admin") return admin(req, res);
    if (req.url === "/flush") return store.activity().then(() => res.end(), () => res.writeHead(503).end());
    limit(req, res, () => res.end());
  }).listen(0, "127.0.0.1", () => console.log(server.address().port));`;

async function startApp(where) {
  const program = startScript(APP, { env: { REDIS: JSON.stringify(where) }, timeout: 600_000 });
  after(() => program.child.kill());
  return `http://127.0.0.1:${await until(() => Number(program.stdout), "the app's port")}`;
}

// A name of another site that leads to this machine. No other name resolves.
const RESOLVER = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const redis = await startRedis();
const [browser, command, ...apps] = await Promise.all([
  launchChromium([RESOLVER]),
  startCommand({ after }, ["--url", redis.url]),
  startApp({ url: redis.url }),
  startApp({ url: redis.url }),
]);
const store = storeFor({ after }, redis.url);
after(() => Promise.all([browser.close(), redis.stop()]));

const send = async (app, key, label = key) =>
  (await ask(`${app}/?${new URLSearchParams({ key, label })}`)).status;
const flush = (pair = apps) =>
  Promise.all(pair.map((app) => until(async () => (await ask(`${app}/flush`)).status === 200)));
/** Waits until both apps answer this key so. */
const bothAnswer = (key, status, pair = apps) =>
  Promise.all(
    pair.map((app) => until(async () => (await send(app, key)) === status, `${status} for ${key}`)),
  );

/** Each client is admitted twice, and then refused this many times, by the two apps in turn. */
async function refuse(clients, pair = apps) {
  for (const [key, times, label] of clients) await inTurn(2 + times, (n) => send(pair[n % 2], key, label));
  await flush(pair);
}

async function startAfresh(clients) {
  await flush();
  for (const { id } of await store.rules.list()) await store.rules.remove(id);
  await store.clear();
  await refuse(clients);
}

// One tab serves every test, since a new one takes longer than most of them.
const page = await browser.newPage();
await page
  .context()
  .addCookies(
    ["127.0.0.1", "app.test"].map((host) => ({ name: "admin", value: "yes", url: `http://${host}` })),
  );
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on(
  "console",
  (line) =>
    !page.url().includes("strict") &&
    /(script|style|img|connect|default)-src|Trusted/.test(line.text()) &&
    faults.push(line.text()),
);

/** The test fails on a script error, or a breach of the page's own policy. */
async function open(t, url, viewport = { width: 1100, height: 800 }) {
  t.after(async () => {
    await page.goto("about:blank");
    assert.deepEqual(faults.splice(0), []);
  });
  await page.setViewportSize(viewport);
  await page.goto(url);
}

/** Skips the wait for the next refresh, as coming back to the tab does. */
async function refreshedTo(locator) {
  await until(async () => {
    await page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));
    return locator
      .first()
      .waitFor({ timeout: 300 })
      .then(
        () => true,
        () => false,
      );
  }, String(locator));
}

const button = (scope, name) => scope.getByRole("button", { name, exact: typeof name === "string" });
const heading = (name) => page.getByRole("heading", { name });
const rowOf = (scope, table, text) =>
  scope.getByRole("table", { name: table, exact: true }).getByRole("row").filter({ hasText: text });
const refusedRow = (text) => rowOf(page, "Refused clients", text);
const focused = () =>
  page.evaluate(() => document.activeElement.ariaLabel ?? document.activeElement.textContent);

/** Fills in the dialog on top, confirms it, and waits for the notice. */
async function confirm(verb, notice, fields = {}) {
  const dialog = page.getByRole("dialog").last();
  for (const [label, text] of Object.entries(fields)) await dialog.getByLabel(label).fill(text);
  await button(dialog, verb).click();
  await page.getByRole("status").getByText(notice).waitFor();
}

async function lookUp(text) {
  await page.getByLabel("Key, label or address").fill(text);
  await button(page, "Look up").click();
  return page.getByRole("dialog").first();
}

const closeDialog = async () => {
  await page.keyboard.press("Escape");
  await page.locator("dialog").waitFor({ state: "detached" });
};

/** A dashboard on a memory store, whose clock the test moves. `wrap` stands where a proxy would. */
async function inMemory(t, wrap = (admin) => admin) {
  const clock = { now: Date.UTC(2030, 0, 1, 12, 20, 30) };
  const own = memoryStore({ clock: () => clock.now });
  const url = await serve(t, wrap(dashboard({ store: own, authorize: () => true, author: () => "ann" })));
  return { own, clock, url };
}

test("with no traffic it says so, and then by itself shows who is refused, by what and since when", async (t) => {
  await open(t, command.url);
  await heading("No traffic yet").waitFor();
  await refuse([["acme", 6, "Acme Corp"]]);
  await refusedRow(/burst.*Since \d\d:\d\d last at [\d:]{8}6/).waitFor();
  await heading("The limiter api is refusing requests").waitFor();
  assert.match(await refusedRow("Acme").innerText(), /^Acme Corp #\w{8}…\s+api · tier burst\s+Since/);
  assert.deepEqual(await page.getByRole("definition").allInnerTexts(), ["2", "6"]);

  await page.getByRole("radio", { name: "Busiest" }).check();
  await rowOf(page, "Busiest", /Acme Corp.*8Ban/).waitFor();
  await page.getByRole("radio", { name: "2 days" }).check();
  await page.getByText("Last two days, by the hour").waitFor();
});

test("a ban, an exemption, a lift and an undo reach both apps", async (t) => {
  await startAfresh([["shop", 3]]);
  await send(apps[0], "bot");
  await flush();
  await open(t, `${apps[0]}/admin`);
  await page.getByRole("radio", { name: "Busiest" }).check();
  await button(page, "Ban bot").click();
  await page.getByLabel("Lasts").selectOption("1 day");
  await page.getByText("bot will be refused under the limiter api, for 1 day.").waitFor();
  assert.deepEqual(await store.rules.list(), []);
  await confirm("Ban", "Added the ban of bot", { Note: "scraper" });
  const [{ note, addedAt, endsAt }] = await store.rules.list();
  assert.deepEqual([note, endsAt - addedAt], ["scraper", 86_400_000]);
  await rowOf(page, "Busiest", /bot.*banned/).waitFor();

  await button(refusedRow("shop"), "Exempt shop").click();
  await confirm("Exempt", "Added the exemption of shop");
  // The exemption came after the ban, so an app that follows it follows both.
  await bothAnswer("shop", 200);
  assert.deepEqual([await send(apps[0], "bot"), await send(apps[1], "bot")], [429, 429]);

  await button(page, /^Lift the exemption of shop/).click();
  await confirm("Lift", "Lifted the exemption of shop");
  await bothAnswer("shop", 429);
  await button(page, "Undo").click();
  await page.getByText("Restored the exemption of shop").waitFor();
  await bothAnswer("shop", 200);
});

test("a look-up shows each tier's usage and the rules, and an override and a reset reach both apps", async (t) => {
  await startAfresh([["big", 2]]);
  await open(t, command.url);
  const client = await lookUp("big");
  await client.getByText("Refused now by api (tier burst).").waitFor();
  await rowOf(client, "Usage", /burst.*2 of 2$/).waitFor();
  await rowOf(client, "Usage", /quota\s+period.*2 of 1,000$/).waitFor();

  await button(client, "Override big").click();
  await page.getByLabel("New limit").fill("1,5");
  await button(page, "Override").click();
  await page.getByRole("alert").getByText("The new limit “1,5” is not a whole number").waitFor();
  await confirm("Override", "Added the limit of 4 for big under the limiter api, tier burst", {
    "New limit": "4",
  });
  await rowOf(client, "Rules", /big.*limit 4/).waitFor();
  await bothAnswer("big", 200);
  await bothAnswer("big", 429);

  await button(client, "Override big").click();
  await page.getByText("It will replace the limit of 4 for big").waitFor();
  await confirm("Override", "It replaces the limit of 4", { "New limit": "3" });
  await button(client, "Undo").click();
  await client.getByText("Restored the limit of 4 for big").waitFor();

  await button(client, "Reset big").click();
  await confirm("Reset", "Reset big under api (burst).");
  await rowOf(client, "Usage", /burst\s*0 of 4$/).waitFor();
  await bothAnswer("big", 200);
  assert.equal((await store.rules.history())[0].author, userInfo().username);
});

test("it works by keyboard alone, and keeps the focus and typed text when rows change places", async (t) => {
  await startAfresh([
    ["first", 3],
    ["second", 2],
    ["third", 1],
  ]);
  await open(t, command.url);
  const { keyboard } = page;
  const tabTo = (name) => until(async () => name.test(await focused()) || keyboard.press("Tab"), `${name}`);
  await refusedRow("third").waitFor();
  for (const key of ["Tab", "Tab", "Enter"]) await keyboard.press(key);
  assert.equal(await page.evaluate(() => document.activeElement.id), "rules");
  await page.getByLabel("Key, label or address").focus();
  await keyboard.type("half a ke");
  await tabTo(/^Ban third$/);
  await refuse([["third", 20]]);
  await refreshedTo(
    page.locator("[aria-label='Refused clients'] tbody tr:first-child", { hasText: "third" }),
  );
  assert.equal(await focused(), "Ban third");
  assert.equal(await page.getByLabel("Key, label or address").inputValue(), "half a ke");

  await keyboard.press("Enter");
  await page.getByRole("dialog").waitFor();
  await keyboard.press("Escape");
  await page.locator("dialog").waitFor({ state: "detached" });
  assert.equal(await focused(), "Ban third");

  await keyboard.press("Enter");
  await page.getByRole("dialog").waitFor();
  await keyboard.press("Tab");
  await keyboard.press("Tab");
  await keyboard.type("typed ");
  await refuse([["fourth", 1]]);
  await refreshedTo(page.locator("tr", { hasText: "fourth" }));
  await keyboard.type("slowly\n");
  await rowOf(page, "Rules", /third.*typed slowly/).waitFor();

  await until(async () => /^Added the ban/.test(await focused()));
  await keyboard.press("Tab");
  assert.equal(await focused(), "Undo");
  for (const key of ["Tab", "Enter"]) await keyboard.press(key);
  assert.equal(await focused(), "Ban third");

  await tabTo(/^Chart/);
  await keyboard.press("Home");
  await page.locator("[role=slider][aria-valuenow='0'][aria-valuetext$='Admitted 0, Refused 0']").waitFor();
  await tabTo(/^Lift/);
  await keyboard.press("Enter");
  await page.getByRole("dialog").waitFor();
  await tabTo(/^Lift$/);
  await keyboard.press("Enter");
  await page.getByText("No bans, overrides or exemptions").waitFor();
  await until(async () => /^Lifted the ban/.test(await focused()));
});

test("markup in a label, a note, an author and a key stays text, and long ones fit a phone", async (t) => {
  const markup = '<img src=x onerror="alert(1)"><b>bold</b>';
  await startAfresh([
    [markup, 2],
    ["long", 1, `\u202e${"W".repeat(60)}`],
  ]);
  await open(t, command.url, { width: 360, height: 720 });
  const overflowing = () =>
    page.evaluate(() =>
      [...document.querySelectorAll("button, input, th, td, canvas, dialog")]
        .filter((element) => element.getBoundingClientRect().right > innerWidth)
        .map((element) => element.outerHTML),
    );
  await refusedRow("\\u{202e}WWW").waitFor();
  await button(refusedRow(markup), `Ban ${markup}`).click();
  await page.getByRole("dialog").waitFor();
  assert.deepEqual(await overflowing(), []);
  await confirm("Ban", `Added the ban of ${markup}`, { Note: `${markup}${"W".repeat(150)}` });
  await rowOf(page, "Rules", `${markup}WWW`).waitFor();
  await store.rules.add(
    { type: "ban", client: markup, limiter: "api", note: `${markup}WWW` },
    { author: `by ${markup}` },
  );
  await refreshedTo(rowOf(page, "History", `by ${markup}`));
  await lookUp(markup);
  await rowOf(page.getByRole("dialog", { name: markup }), "Rules", `by by ${markup}`).waitFor();
  assert.deepEqual([await page.locator("img, b").count(), await overflowing()], [0, []]);
});

test("the token leaves the address bar, lasts through a reload, and is in no URL or Referer", async (t) => {
  // Another port is another origin, which has no token in its storage.
  const { url, origin, token } = await startCommand(t, ["--url", redis.url]);
  await open(t, origin);
  const requests = [];
  page.on("request", (request) => requests.push(request));
  t.after(() => page.removeAllListeners("request"));
  await heading("You have no access").waitFor();
  assert.equal(await page.getByRole("region").count(), 0);
  await page.goto(url);
  await page.getByRole("region", { name: "Rules" }).waitFor();
  await page.reload();
  await page.getByRole("region", { name: "Rules" }).waitFor();
  assert(!page.url().includes(token));
  for (const request of requests.splice(0)) {
    assert(!request.url().includes(token));
    assert(!request.headers().referer?.includes(token));
  }
  const rebound = await page.goto(url.replace("127.0.0.1", "other.test"));
  assert.equal(rebound.status(), 403);
});

test("a page of another origin can do nothing by fetch, form or frame, though the person is signed in", async (t) => {
  const own = memoryStore();
  const admin = dashboard({ store: own, authorize: (req) => req.headers.cookie === "admin=yes" });
  const answered = { "127.0.0.1": [], "app.test": [] };
  // This app lets every origin call it with cookies.
  const local = await serve(t, async (req, res) => {
    res.setHeader("Access-Control-Allow-Origin", req.headers.origin ?? "*");
    res.setHeader("Access-Control-Allow-Credentials", "true");
    if (req.method === "OPTIONS") return res.setHeader("Access-Control-Allow-Headers", "content-type").end();
    await admin(req, res);
    answered[req.headers.host.split(":")[0]].push(`${req.method} ${res.statusCode} ${req.headers.cookie}`);
  });
  const other = await serve(t, (_, res) => res.setHeader("Content-Type", "text/html").end("<body>"));
  // A browser sends Sec-Fetch-Site to loopback, and only Origin to a name over plain HTTP.
  for (const host of Object.keys(answered)) {
    await open(t, other.replace("127.0.0.1", host));
    const target = local.replace("127.0.0.1", host);
    const read = await page.evaluate(async (target) => {
      const body = JSON.stringify({ call: "add", input: { type: "ban", client: "acme", note: "=" } });
      const post = (options) => fetch(target, { method: "POST", body, credentials: "include", ...options });
      await post({ mode: "no-cors" }).catch(() => {});
      const headers = { "content-type": "application/json" };
      const read = await post({ headers }).then(
        (response) => response.text(),
        () => "nothing",
      );
      const frame = Object.assign(document.createElement("iframe"), { src: target, name: "frame" });
      const loaded = () => new Promise((resolve) => frame.addEventListener("load", resolve));
      document.body.append(frame);
      await loaded();
      const form = Object.assign(document.createElement("form"), {
        action: target,
        method: "post",
        enctype: "text/plain",
        target: "frame",
      });
      const [name, value] = body.split("=");
      form.append(Object.assign(document.createElement("input"), { name, value }));
      document.body.appendChild(form).submit();
      await loaded();
      return read;
    }, target);
    const statuses = ["POST 403", "POST 403", "GET 200", "POST 403"].map((status) => `${status} admin=yes`);
    // A page that had run in the frame would have made a call of its own.
    assert.deepEqual([read, answered[host], await own.rules.list()], ["nothing", statuses, []]);

    await page.goto(target);
    await heading("No traffic yet").waitFor();
  }
});

test("in a Fastify route it shows a read-only page, where limiters and rules can be filtered and paged", async (t) => {
  const own = memoryStore();
  await inTurn(12, (n) => limiterOn(own, { name: `route-${n}` }).consume("acme"));
  await inTurn(30, (n) => own.rules.add({ type: "ban", client: { ip: `10.${n}.0.0/16` } }));
  const admin = dashboard({ store: own, authorize: () => true, readOnly: true });
  const app = Fastify({ forceCloseConnections: true });
  app.all("/ops/limits/", (request, reply) => admin(request.raw, reply.hijack().raw));
  await open(t, `${await app.listen({ port: 0, host: "127.0.0.1" })}/ops/limits/`);
  t.after(() => app.close());
  await heading("Nobody is being refused").waitFor();
  assert.equal(await button(page, /^(Ban|Exempt|Override|Reset|Lift|New rule)/).count(), 0);
  await page.getByLabel("Filter limiters").fill("-11");
  await button(page, /^route-11/).click();
  await heading("route-11").waitFor();
  await button(page.getByRole("region", { name: "Rules" }), "Older").click();
  await page.getByText("26 to 30 of 30").waitFor();
  await page.getByLabel("Filter rules").fill("10.17.");
  await button(page, "10.17.0.0/16").click();
  await page.getByText("A range has no counters").waitFor();
});

test("on a cluster, it finds a client by its label, and an override lifts the ban that would still refuse", async (t) => {
  const cluster = await started(t, startCluster());
  const pair = await Promise.all([1, 2].map(() => startApp({ cluster: cluster.urls })));
  await refuse([["key-1", 3, "Acme Corp"]], pair);
  const colleague = storeFor(t, { cluster: cluster.urls });
  await colleague.rules.add({ type: "ban", client: "key-1" }, { author: "bob" });
  await open(t, `${pair[0]}/admin`);
  await (await lookUp("kye-1")).getByText("Not seen.").waitFor();
  await closeDialog();
  const client = await lookUp("acme corp");
  await client.getByText("Refused now by api (a ban of Acme Corp).").waitFor();
  await button(client, "Override Acme Corp").click();
  await page.getByText(/It will still be refused by the ban of Acme Corp.*added by bob/).waitFor();
  await page.getByLabel("Lift that ban too").check();
  await confirm("Override", /Added the limit of 1,500 .*Lifted the ban/, { "New limit": "1,500" });
  await client.getByText("Its next request has room").waitFor();
  await bothAnswer("key-1", 200, pair);
  await rowOf(client, "History", /ann\s*Lifted the ban of Acme Corp/).waitFor();
  await button(client, "Undo").click();
  await bothAnswer("key-1", 429, pair);

  // Activity and rules are on one shard, so the others can fail while the page still reads.
  await closeDialog();
  for (const node of cluster.primaries)
    if ((await node.admin.keys("*{all}*")).length === 0) await node.admin.config("SET", "maxmemory", 1);
  await inTurn(12, (n) => send(pair[0], `other-${n}`));
  await flush(pair);
  await refreshedTo(page.getByText(/Redis was not deciding.*of them in the last two minutes/));
});

test("whoever is refused now comes first in every span, and a reload or a link keeps the place", async (t) => {
  const { own, clock, url } = await inMemory(t);
  const limits = [
    { name: "burst", window: "1s", max: 100 },
    { name: "quota", period: "month", max: 3 },
  ];
  const [api, other] = [limiterOn(own, { name: "api", limits }), limiterOn(own, { name: "other" })];
  await other.consume("secret-key");
  await inTurn(300, (n) => api.consume({ ip: `192.0.2.${n % 10}` }));
  clock.now += 5 * 60_000;
  await inTurn(4, () => api.consume({ ip: "198.51.100.7" }));
  await open(t, url);
  await page.getByText("Showing 5 of the 10 most refused.").waitFor();
  assert.equal(await page.getByRole("slider").getAttribute("aria-valuemax"), "14");
  for (const [name, legend] of [
    ["15 min", "Last 15 minutes, by"],
    ["2 days", "Last two days, by"],
  ]) {
    await page.getByRole("radio", { name }).check();
    await page.getByText(legend).waitFor();
    await heading("The limiter api is refusing requests").waitFor();
    assert.match(await refusedRow("api").first().innerText(), /^198\.51\.100\.7\s+api · tier quota\s+Since/);
  }

  await button(refusedRow("198.51.100.7"), /^Override/).click();
  await page.getByText("It has used 3 of 3.").waitFor();
  assert.equal(await page.getByLabel("Tier").inputValue(), "quota");
  await closeDialog();
  await button(refusedRow("198.51.100.7"), /^Reset/).click();
  await page.getByText("is a billing period. It has used 3 of 3").waitFor();
  await confirm("Reset", "Reset 198.51.100.7 under api (quota).");
  assert.equal((await api.consume({ ip: "198.51.100.7" })).allowed, true);

  await button(page.getByRole("navigation", { name: "Limiters" }), /^other/).click();
  await (await lookUp("secret-key")).getByText("1 of 5").waitFor();
  const link = await until(() => page.url().includes("client=") && page.url());
  assert.match(link, /#span=2d&limiter=other&client=%23[\da-f]{32}$/);
  await page.goto("about:blank");
  await page.goto(link);
  await page.getByRole("dialog").getByText("1 of 5").waitFor();
  await closeDialog();
  await heading("other").waitFor();
  await page.getByText("Last two days, by").waitFor();
});

test("a form shows a range as it will be stored, takes an IPv6 client's network, and can end a lockout", async (t) => {
  const { own, url } = await inMemory(t);
  const login = limiterOn(own, { name: "login", max: 1, lockout: "1h" });
  await inTurn(2, () => login.consume({ ip: "2001:db8:1:2::9" }));
  await open(t, url);
  await button(page, "New rule").click();
  await page.getByLabel("Client", { exact: true }).fill("198.51.100.0/33");
  await button(page, "Ban").click();
  await page.getByText('The client "198.51.100.0/33" is not an address or a range.').waitFor();
  await page.getByLabel("Client", { exact: true }).fill("198.51.100.0/2");
  await page
    .getByText("stored as 192.0.0.0/2, a range of 1,073,741,824 addresses, or 25% of all IPv4")
    .waitFor();
  await closeDialog();

  const client = await lookUp("2001:db8:1:2::1");
  await button(client, /^Override/).click();
  await page.getByLabel("End the lockout too").check();
  await confirm("Override", /Added the limit of 9 .*Reset/, { "New limit": "9" });
  assert.equal((await login.consume({ ip: "2001:db8:1:2::9" })).remaining, 8);
  await button(client, /^Ban/).click();
  await page.getByText("is a range of").waitFor();
  await confirm("Ban", "Added the ban of 2001:db8:1::/56");
  assert.equal((await login.consume({ ip: "2001:db8:1:3::5" })).refusedBy.cause, "rule");
  await button(client, /^Exempt/).click();
  await page.getByLabel("Lift that ban too").waitFor();
  await confirm("Exempt", "is still refused by login (a ban of 2001:db8:1::/56)");
  await closeDialog();

  await (await lookUp("192.0.2.1")).getByText("Not seen.").waitFor();
  assert.equal(await button(page, "Undo").count(), 0);
  await closeDialog();
  await button(await lookUp("2001:db8:1:2::1"), "Undo").waitFor();
});

test("an undo, a lift or a form that meets a colleague's rule says whose it is, and asks", async (t) => {
  const { own, url } = await inMemory(t);
  await limiterOn(own, { name: "api" }).consume("acme");
  const theirs = (author, max) =>
    own.rules.add({ type: "override", client: "acme", limiter: "api", max }, { author });
  const standing = async () => (await own.rules.list()).map(({ author, max }) => `${author} ${max}`);
  await open(t, url);
  const client = await lookUp("acme");
  await button(client, "Override acme").click();
  await page.getByText("It has used 1 of 5.").waitFor();
  await theirs("bob", 6);
  await page.getByLabel("New limit").fill("7");
  await button(page, "Override").click();
  await page.getByText("Nothing was changed. bob added the limit of 6").waitFor();
  await confirm("Override", "It replaces the limit of 6");

  await theirs("cy", 8);
  await button(client, "Undo").click();
  await client.getByText(/Nothing was changed. cy added the limit of 8.*Restore the limit of 6/).waitFor();
  assert.deepEqual(await standing(), ["cy 8"]);
  await button(client, "Restore anyway").click();
  await client.getByText("Restored the limit of 6").waitFor();

  await button(client, /^Lift the limit of 6/).click();
  await theirs("di", 9);
  await confirm("Lift", "Nothing was changed. di added the limit of 9");
  assert.deepEqual(await standing(), ["di 9"]);
  await button(client, "Lift that one").click();
  await page.getByRole("status").getByText("Lifted the limit of 9").waitFor();
  assert.deepEqual(await standing(), []);
});

test("a limiter is switched off for ten minutes, and a slow save leaves the next dialog open", async (t) => {
  let delay;
  const { own, clock, url } = await inMemory(t, (admin) => async (req, res) => {
    await delay?.wait();
    await admin(req, res);
  });
  const api = limiterOn(own, { name: "api", max: 1 });
  await inTurn(2, () => api.consume("acme"));
  await open(t, url);
  await button(page, "Switch off").click();
  await page.getByText("The limiter api will be switched off for 10 minutes.").waitFor();
  delay = gate();
  await button(page.getByRole("dialog"), "Switch off").click();
  await button(page, "Saving…").waitFor();
  await closeDialog();
  await button(page, "New rule").click();
  delay.open();
  delay = undefined;
  await page.getByText("The limiter api is switched off by ann").waitFor();
  assert(await page.getByRole("dialog", { name: "New rule" }).isVisible());
  assert.equal((await api.consume("acme")).allowed, true);
  clock.now += 600_001;
  assert.equal((await api.consume("acme")).allowed, false);
});

test("a ban can be made when the client's counts cannot be read", async (t) => {
  const { own, url } = await inMemory(t);
  await open(t, url);
  const failure = { status: 503, json: { error: "Redis does not answer in time." } };
  await page.route(`${url}/`, (route) =>
    route.request().postDataJSON().call === "lookUp" ? route.fulfill(failure) : route.continue(),
  );
  t.after(() => page.unrouteAll({ behavior: "ignoreErrors" }));
  await button(page, "New rule").click();
  await page.getByLabel("Client", { exact: true }).fill("acme");
  await page.getByText("What else may refuse this client is not known.").waitFor();
  await confirm("Ban", "Added the ban of acme");
  assert.equal((await own.rules.list()).length, 1);
});

test("when its server hangs, the page is marked as old within ten seconds", async (t) => {
  let hangs = false;
  const { own, url } = await inMemory(t, (admin) => (req, res) => hangs || admin(req, res));
  await limiterOn(own, { name: "api" }).consume("acme");
  // A virtual clock would outlast the test in the tab that the others share.
  const tab = await browser.newPage();
  t.after(() => tab.close());
  await tab.clock.install();
  await tab.goto(url);
  await tab.getByText("Nobody is being refused").waitFor();
  hangs = true;
  await tab.clock.pauseAt(await tab.evaluate(() => Date.now() + 1000));
  await tab.clock.runFor(9000);
  await tab.getByText("Not live").waitFor();
  await tab.getByText("The figures below are from").waitFor();
  assert.equal(await tab.getByText("Nobody is being refused").count(), 0);
});

test("it works under a proxy's own policy, and names a Host with no port, and a missing login", async (t) => {
  const { url } = await inMemory(t, (admin) => (req, res) => {
    if (req.url.startsWith("/portless")) req.headers.host = "app.test";
    const setHeader = res.setHeader.bind(res);
    res.setHeader = (name, value) =>
      setHeader(
        name,
        /^content-security/i.test(name) && req.url.startsWith("/strict")
          ? [value, "default-src 'self'"]
          : value,
      );
    return admin(req, res);
  });
  await open(t, `${url}/strict`);
  await heading("No traffic yet").waitFor();
  assert.equal(await page.locator("header").evaluate((header) => getComputedStyle(header).display), "flex");
  await page.goto(`${url.replace("127.0.0.1", "app.test")}/portless`);
  await page.getByText("proxy_set_header Host $http_host").waitFor();
  await page.goto(`${apps[0].replace("127.0.0.1", "stranger.test")}/admin`);
  assert.match(await page.locator("body").innerText(), /^You may not use this dashboard\. Sign in[^{}]*$/);
});

test("it says when Redis is full or down, keeps the last figures as old, makes no change, and afterwards shows when Redis was not deciding", async (t) => {
  await startAfresh([["late", 1]]);
  await open(t, command.url);
  await refusedRow("late").waitFor();
  await redis.admin.config("SET", "maxmemory", 1);
  await refreshedTo(heading("Redis cannot count"));
  await redis.admin.config("SET", "maxmemory", 0);
  await refreshedTo(heading("The limiter api is refusing requests"));

  await button(page, "New rule").click();
  await page.getByLabel("Client", { exact: true }).fill("10.0.0.0/8");
  await page.getByText("10.0.0.0/8 is a range of").waitFor();
  await redis.stop();
  await refreshedTo(heading("Redis is down"));
  await page.getByText("The figures below are from").waitFor();
  assert.match(await refusedRow("late").innerText(), /tier burst\s+(At|From)/);
  assert.deepEqual(
    await page.locator("main :is(button, input):enabled, header input:enabled").allInnerTexts(),
    [],
  );
  await button(page, "Ban").click();
  await page.getByRole("dialog").getByText("The rule was not stored").waitFor();
  for (const app of apps) await send(app, "meanwhile");

  await redis.start();
  await flush();
  await refreshedTo(page.getByText(/Redis was not deciding.*decided 2 checks/));
  await confirm("Ban", "Added the ban of 10.0.0.0/8 under every limiter");
});
