// Draws docs/guides/algorithms.svg from the real limiter's decisions on one trace. It runs in real time.
import { writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { createLimiter, memoryStore } from "cooper-rate-limit";

const [WINDOW, MAX, END] = [2000, 5, 8000];
const ALGORITHMS = ["fixed-window", "sliding-window", "sliding-log", "token-bucket"];
const run = (from, count, step) => Array.from({ length: count }, (_, n) => from + n * step);
// A burst across a window's edge, steady traffic at twice the limit, a pause, and another burst.
const trace = [...run(1525, 14, 75), ...run(2900, 13, 200), ...run(7000, 8, 75)];

const store = memoryStore();
const limiters = ALGORITHMS.map((algorithm) =>
  createLimiter({ name: algorithm, window: `${WINDOW}ms`, max: MAX, algorithm, store }),
);
const start = Math.ceil(Date.now() / WINDOW) * WINDOW;
const decisions = [];
for (const time of trace) {
  await sleep(start + time - Date.now());
  decisions.push(await Promise.all(limiters.map((limiter) => limiter.consume("client"))));
}

const x = (time) => 120 + (time / END) * 680;
const edge = (time) =>
  `<path d="M${x(time)} 36V200" stroke="#ccc"/><text x="${x(time)}" y="216" text-anchor="middle">${time / 1000} s</text>`;

function row(algorithm, place) {
  const y = 58 + place * 40;
  const passed = trace.filter((_, n) => decisions[n][place].allowed);
  const busiest = Math.max(
    ...passed.map((from) => passed.filter((time) => time >= from && time < from + WINDOW).length),
  );
  const mark = (time) =>
    passed.includes(time)
      ? `<circle cx="${x(time).toFixed(1)}" cy="${y - 5}" r="3" fill="#2a7ab0"/>`
      : `<path d="M${(x(time) - 2.5).toFixed(1)} ${y + 3}l5 5m0-5l-5 5" stroke="#c9752b" stroke-width="1.3"/>`;
  return `<text x="10" y="${y + 4}">${algorithm}</text>${trace.map(mark).join("")}<text x="812" y="${y + 4}">${busiest} in 2 s at most</text>`;
}

const svg = [
  '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 940 226" font-family="sans-serif" font-size="13">',
  '<rect width="100%" height="100%" fill="#fff"/>',
  '<text x="460" y="22" text-anchor="middle">Dots passed and crosses were refused. Lines are the edges of windows.</text>',
  ...run(0, END / WINDOW + 1, WINDOW).map(edge),
  ...ALGORITHMS.map(row),
  "</svg>\n",
];
writeFileSync(new URL("../docs/guides/algorithms.svg", import.meta.url), svg.join("\n"));
