// A stand-in for OpenAI, Anthropic and GitHub on loopback. It enforces a limit, and sends that provider's headers.
import { once } from "node:events";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

/** OpenAI and Anthropic refill evenly, and their reset is when the budget is whole again. */
function tokenBucket(max, windowMs) {
  let [level, last] = [max, Date.now()];
  return (now, cost = 1) => {
    level = Math.min(max, level + ((now - last) * max) / windowMs);
    last = now;
    const allowed = level >= 1;
    if (allowed) level -= cost;
    const msUntil = (wanted) => Math.ceil(((wanted - level) * windowMs) / max);
    return { allowed, remaining: Math.floor(level), resetMs: msUntil(max), retryMs: msUntil(1) };
  };
}

/** GitHub's window starts with the first request, and ends on a whole second. */
function firstRequestWindow(max, windowMs) {
  let [used, ends] = [0, 0];
  return (now) => {
    if (now >= ends) [used, ends] = [0, Math.ceil((now + windowMs) / 1000) * 1000];
    return { allowed: ++used <= max, remaining: Math.max(0, max - used), resetMs: ends - now };
  };
}

const event = (data) => `${data.type ? `event: ${data.type}\n` : ""}data: ${JSON.stringify(data)}\n\n`;

const PROVIDERS = {
  openai: {
    counter: tokenBucket,
    refusal: 429,
    headers: ({ allowed, remaining, resetMs, retryMs }) => ({
      "x-ratelimit-remaining-requests": remaining,
      "x-ratelimit-reset-requests": resetMs < 1000 ? `${resetMs}ms` : `${resetMs / 1000}s`,
      ...(!allowed && { "retry-after-ms": retryMs, "retry-after": Math.ceil(retryMs / 1000) }),
    }),
    answer: { choices: [{ message: { content: "Hello" } }], usage: { total_tokens: 7 } },
    delta: (content) => event({ choices: [{ delta: { content } }] }),
    last: `${event({ choices: [], usage: { total_tokens: 7 } })}data: [DONE]\n\n`,
  },
  anthropic: {
    counter: tokenBucket,
    refusal: 429,
    headers: ({ allowed, remaining, resetMs, retryMs }, now) => ({
      "anthropic-ratelimit-requests-remaining": remaining,
      "anthropic-ratelimit-requests-reset": new Date(now + resetMs).toISOString(),
      ...(!allowed && { "retry-after": Math.ceil(retryMs / 1000) }),
    }),
    answer: { content: [{ type: "text", text: "Hello" }], usage: { input_tokens: 3, output_tokens: 4 } },
    delta: (text) => event({ type: "content_block_delta", index: 0, delta: { type: "text_delta", text } }),
    last: event({ type: "message_stop" }),
  },
  github: {
    counter: firstRequestWindow,
    refusal: 403,
    headers: ({ remaining, resetMs }, now) => ({
      "x-ratelimit-remaining": remaining,
      "x-ratelimit-reset": (now + resetMs) / 1000,
    }),
    answer: { name: "Hello" },
  },
};

/**
 * `calls` has each request's `at`, `status` and `bytes`. A stream sends "Hel", and the rest only after `resume()`.
 * `hangUps` counts the streams that their client has left.
 */
export async function startApi(name, { max = 1000, windowMs = 1000, latencyMs = 0 } = {}) {
  const provider = PROVIDERS[name];
  const take = provider.counter(max, windowMs);
  const streams = [];
  let isShared = false;
  const server = createServer(async (req, res) => {
    const at = Date.now();
    while (isShared) isShared = take(at).allowed;
    const verdict = take(at);
    const call = { at, status: verdict.allowed ? 200 : provider.refusal };
    api.calls.push(call);
    const body = await buffer(req).catch(() => "");
    call.bytes = body.length;
    const isStream = verdict.allowed && body.includes('"stream":true');
    if (verdict.allowed && latencyMs) await sleep(latencyMs);
    const type = isStream ? "text/event-stream" : "application/json";
    res.writeHead(call.status, { "content-type": type, ...provider.headers(verdict, at) });
    if (!isStream)
      return res.end(JSON.stringify(verdict.allowed ? provider.answer : { message: "Slow down." }));
    res.on("close", () => res.writableEnded || api.hangUps++).write(provider.delta("Hel"));
    streams.push(res);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  const api = {
    url: `http://127.0.0.1:${server.address().port}`,
    calls: [],
    hangUps: 0,
    /** What is left in a token bucket. */
    remaining: () => take(Date.now(), 0).remaining,
    /** Just before the next call, another app with the same account uses up the budget. */
    exhaust() {
      isShared = true;
    },
    resume() {
      for (const res of streams.splice(0)) res.end(provider.delta("lo") + provider.last);
    },
    stop() {
      server.closeAllConnections();
      server.close();
    },
  };
  return api;
}
