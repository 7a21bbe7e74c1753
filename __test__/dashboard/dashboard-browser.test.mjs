// The dashboard in Chromium, as someone on call uses it, against two app processes on one Redis.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import Fastify from "fastify";
import { launchChromium } from "../../scripts/chromium.mjs";
import { ask, serve, startCommand } from "../support/dashboard.mjs";
import { inTurn, limiterOn, storeFor } from "../support/kit.mjs";
import { startScript } from "../support/programs.mjs";
import { startRedis, until } from "../support/servers.mjs";

/** Two requests a client. /flush writes its activity at once, and /admin is the handler, behind a cookie. */
const APP = `
  import { createServer } from "node:http";
  import { dashboard } from "cooper-rate-limit/dashboard";
  import { rateLimit as forNode } from "cooper-rate-limit/node";
  const store = redisStore({ url: process.env.REDIS, timeout: "10s" });
  const param = (name) => (req) => new URL(req.url, "http://app.test").searchParams.get(name);
  const limits = [{ name: "burst", window: "300d", max: 2 }, { name: "quota", period: "month", max: 1000 }];
  const limit = forNode({ name: "api", store, limits, key: param("key"), label: param("label") });
  const admin = dashboard({ store, authorize: (req) => req.headers.cookie === "admin=yes" });
  const server = createServer((req, res) => {
    if (req.url === "/admin") return admin(req, res);
    if (req.url === "/flush") return store.activity().then(() => res.end(), () => res.writeHead(503).end());
    limit(req, res, () => res.end());
  }).listen(0, "127.0.0.1", () => console.log(server.address().port));`;

async function startApp(redis) {
  const program = startScript(APP, { env: { REDIS: redis.url } });
  after(() => program.child.kill());
  return `http://127.0.0.1:${await until(() => Number(program.stdout), "the app's port")}`;
}

// A name of another site that leads to this machine. No other name resolves.
const RESOLVER = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const redis = await startRedis();
const [browser, command, ...apps] = await Promise.all([
  launchChromium([RESOLVER]),
  startCommand({ after }, ["--url", redis.url]),
  startApp(redis),
  startApp(redis),
]);
const store = storeFor({ after }, redis.url);
after(() => Promise.all([browser.close(), redis.stop()]));

const send = async (app, key, label = key) =>
  (await ask(`${app}/?${new URLSearchParams({ key, label })}`)).status;
const flush = () =>
  Promise.all(apps.map((app) => until(async () => (await ask(`${app}/flush`)).status === 200)));
/** Waits until both apps answer this key so. */
const bothAnswer = (key, status) =>
  Promise.all(
    apps.map((app) => until(async () => (await send(app, key)) === status, `${status} for ${key}`)),
  );

/** Each client is admitted twice, and then refused this many times, by the two apps in turn. */
async function refuse(clients) {
  for (const [key, times, label] of clients) await inTurn(2 + times, (n) => send(apps[n % 2], key, label));
  await flush();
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
  (line) => /(script|style|img|connect|default)-src|Trusted/.test(line.text()) && faults.push(line.text()),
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

test("with no traffic it says so, and then by itself shows who is refused, by what and since when", async (t) => {
  await open(t, command.url);
  await heading("No traffic yet").waitFor();
  await refuse([["acme", 6, "Acme Corp"]]);
  await refusedRow(/burst.*Since \d\d:\d\d6/).waitFor();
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
  await page.getByLabel("Key, address or range").fill("big");
  await button(page, "Look up").click();
  const client = page.getByRole("dialog").first();
  await rowOf(client, "Usage", /burst.*2$/).waitFor();
  await rowOf(client, "Usage", /quota\s+period/).waitFor();

  await button(client, "Override big").click();
  await page.getByLabel("New max").fill("lots");
  await button(page, "Override").click();
  await page.getByRole("alert").getByText("not a whole number").waitFor();
  await confirm("Override", "Added the max of 4 for big under the limiter api, tier burst", {
    "New max": "4",
  });
  await rowOf(client, "Rules", /big.*max 4/).waitFor();
  await bothAnswer("big", 200);
  await bothAnswer("big", 429);

  await button(client, "Override big").click();
  await confirm("Override", "It replaces the max of 4", { "New max": "3" });
  await button(client, "Undo").click();
  await client.getByText("Restored the max of 4 for big").waitFor();

  await button(client, "Reset big").click();
  await confirm("Reset", "Reset big under api (burst).");
  await rowOf(client, "Usage", /burst\s*0$/).waitFor();
  await bothAnswer("big", 200);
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
  await keyboard.press("Tab");
  await keyboard.type("half a ke");
  await tabTo(/^Ban third$/);
  await refuse([["third", 20]]);
  await refreshedTo(
    page.locator("[aria-label='Refused clients'] tbody tr:first-child", { hasText: "third" }),
  );
  assert.equal(await focused(), "Ban third");
  assert.equal(await page.getByLabel("Key, address or range").inputValue(), "half a ke");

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

  await tabTo(/^Chart/);
  await keyboard.press("Home");
  await page.locator("[role=slider][aria-valuenow='0'][aria-valuetext$='Admitted 0, Refused 0']").waitFor();
  await tabTo(/^Lift/);
  await keyboard.press("Enter");
  await page.getByRole("dialog").waitFor();
  await tabTo(/^Lift$/);
  await keyboard.press("Enter");
  await page.getByText("No bans, overrides or exemptions").waitFor();
  assert.equal(await focused(), "Rules");
});

test("markup in a label, a note and a key stays text, and long ones fit a phone", async (t) => {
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
  await page.getByLabel("Key, address or range").fill(markup);
  await button(page, "Look up").click();
  await rowOf(page.getByRole("dialog", { name: markup }), "Rules", `${markup}WWW`).waitFor();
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
  assert.equal(page.url(), `${origin}/`);
  for (const request of requests.splice(0)) {
    assert.equal(request.url(), `${origin}/`);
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
  await button(page, "Older").click();
  await page.getByText("26 to 30 of 30").waitFor();
  await page.getByLabel("Filter rules").fill("10.17.");
  await button(page, "10.17.0.0/16").click();
  await page.getByText("A range has no counters").waitFor();
});

test("it says when Redis is down, makes no change, and afterwards shows when Redis was not deciding", async (t) => {
  await startAfresh([["late", 1]]);
  await open(t, command.url);
  await refusedRow("late").waitFor();
  await redis.stop();
  await refreshedTo(heading("Redis is down"));
  await page.getByText("The figures below are from").waitFor();
  await button(page, "New rule").click();
  await page.getByLabel("Client", { exact: true }).fill("10.0.0.0/8");
  await button(page, "Ban").click();
  await page.getByRole("dialog").getByText("The rule was not stored").waitFor();
  for (const app of apps) await send(app, "meanwhile");

  await redis.start();
  await flush();
  await refreshedTo(page.getByText(/Redis was not deciding.*decided 2 checks/));
  await confirm("Ban", "Added the ban of 10.0.0.0/8 under every limiter");
});
