// Takes docs/guides/dashboard.png: the demo's made-up traffic, played for an hour on a memory store with its own clock.
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { memoryStore } from "cooper-rate-limit";
import { dashboard } from "cooper-rate-limit/dashboard";
import { createTraffic } from "../examples/traffic.mjs";
import { launchChromium } from "./chromium.mjs";
import { root } from "./run.mjs";

const [SECONDS, INCIDENT_SECONDS] = [3655, 770];

let now = Date.UTC(2026, 0, 15, 13, 20);
const store = memoryStore({ clock: () => now });
const sendOneSecond = createTraffic(store);
for (let left = SECONDS; left > 0; left--, now += 1000) await sendOneSecond(left <= INCIDENT_SECONDS);

const server = createServer(dashboard({ store, authorize: () => true })).listen(0, "127.0.0.1");
await once(server, "listening");
const browser = await launchChromium(["--disable-lcd-text"]);
const page = await browser.newPage({
  viewport: { width: 1200, height: 900 },
  deviceScaleFactor: 1.25,
  timezoneId: "UTC",
});
await page.goto(`http://127.0.0.1:${server.address().port}`);
await page.getByRole("radio", { name: "1 hour" }).check();
await page.getByText("Last hour, by the minute").waitFor();
const { y, height } = await page.locator(".limiters").boundingBox();
const clip = { x: 0, y: 0, width: 1200, height: y + height + 15 };
await page.screenshot({ path: join(root, "docs/guides/dashboard.png"), fullPage: true, clip });
await browser.close();
server.close();
