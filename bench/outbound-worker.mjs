// One of the processes that call an API. See outbound.mjs.
import { createLimiter, redisStore } from "cooper-rate-limit";
import { limitedFetch } from "cooper-rate-limit/outbound";
import OpenAI from "openai";

const { name, load, url, baseURL, place } = JSON.parse(process.argv[2]);
/** One clock for all of a machine's processes. */
const now = () => Number(process.hrtime.bigint()) / 1e6;
const priority = load.urgentEveryMs && (place === 0 ? "high" : "low");
/** When each call began, was first sent, and ended. A request has its place here in a header. */
const calls = [];

function send(input, init) {
  calls[init.headers.get("x-call")].sent ??= now();
  return fetch(input, init);
}

function ourOptions() {
  const rate = load.rate ? [{ window: "1s", max: load.rate, algorithm: "token-bucket" }] : [];
  // The processes start on few cores, and a Redis that they have slowed must not count as down.
  const store = redisStore({ url, timeout: "10s" });
  return { name: "bench", store, limits: [...rate, { concurrent: load.concurrent }] };
}

const contenders = {
  "ours, limitedFetch": () => limitedFetch({ ...ourOptions(), priority, fetch: send }),
  "ours, with no priority": () => limitedFetch({ ...ourOptions(), fetch: send }),
  "ours, run around fetch"() {
    const limiter = createLimiter(ourOptions());
    return (...args) => limiter.run("key", () => send(...args));
  },
  async bottleneck() {
    const [{ default: Bottleneck }, { Redis }] = [await import("bottleneck"), await import("ioredis")];
    const connection = new Bottleneck.IORedisConnection({ client: new Redis(url) });
    const minTime = load.rate ? 1000 / load.rate : 0;
    const limiter = new Bottleneck({ id: "bench", connection, minTime, maxConcurrent: load.concurrent });
    await limiter.ready();
    return (...args) => limiter.schedule({ priority: { high: 0, low: 9 }[priority] ?? 5 }, send, ...args);
  },
  "the SDK's retries alone": () => send,
};

const client = new OpenAI({ baseURL, apiKey: "bench", fetch: await contenders[name]() });

async function ask() {
  const call = { began: now() };
  const headers = { "x-call": `${calls.push(call) - 1}` };
  await client.chat.completions.create({ model: "m", messages: [] }, { headers }).catch((error) => {
    if (error.status !== 429) throw error;
    call.failed = true;
  });
  call.ended = now();
}

async function keepAsking() {
  for (;;) await ask();
}

const commands = {
  start() {
    if (priority === "high") setInterval(ask, load.urgentEveryMs);
    else for (let caller = 0; caller < load.callers; caller++) void keepAsking();
  },
  calls: () => calls,
};

process.on("message", ([command]) => process.send({ result: commands[command]() }));
process.send("ready");
