// What `limitedFetch` must do under every runtime. It runs all its scenes at once, and prints how each one ended.
// Its argument is the URL of the server in outbound/runtimes.test.mjs, which also starts the stand-in APIs.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import Anthropic from "@anthropic-ai/sdk";
import { request as octokit } from "@octokit/request";
import { createLimiter, memoryStore, onWarning } from "cooper-rate-limit";
import { limitedFetch } from "cooper-rate-limit/outbound";
import OpenAI, { toFile } from "openai";

const [base] = process.argv.slice(2);
const warnings = [];
onWarning(({ message }) => warnings.push(message));

async function until(condition) {
  for (const deadline = Date.now() + 20_000; !(await condition()); await sleep(10))
    assert(Date.now() < deadline, `Gave up waiting for ${condition}`);
}

const control = async (path, body) =>
  (await fetch(base + path, { method: "POST", body: JSON.stringify(body) })).json();

/** `api("calls")` gives that field of the stand-in, or calls it. */
async function standIn(provider, limit) {
  const { url } = await control("/start", [provider, limit]);
  return [url, (member) => control("/ask", [url, member])];
}

let names = 0;

/** A fetch with one slot. With a short `ttl` the store's clock stands still, so that no hold lapses by itself. */
function oneSlot({ ttl, ...options } = {}) {
  const limits = [
    { concurrent: 1, ttl: ttl ?? "1h" },
    ...(options.cost ? [{ window: "300d", max: 1000, unit: "tokens" }] : []),
  ];
  const shared = {
    name: `n${++names}`,
    limits,
    store: memoryStore(ttl && { clock: () => 1_800_000_000_000 }),
  };
  const twin = createLimiter({ ...shared, lockout: "manual" });
  const used = async (place) => (await twin.usage("k"))[place].used;
  return {
    fetch: limitedFetch({ ...shared, key: "k", ...options }),
    held: () => used(0),
    freed: () => until(async () => (await used(0)) === 0),
    tokens: () => used(1),
  };
}

const openai = (baseURL, fetch) => new OpenAI({ baseURL, apiKey: "test", fetch });
const anthropic = (baseURL, fetch) => new Anthropic({ baseURL, apiKey: "test", fetch });
const prompt = { model: "m", max_tokens: 50, messages: [{ role: "user", content: "Hi" }] };
const CHATS = {
  openai: {
    ask: (url, fetch, ...[body, options]) =>
      openai(url, fetch).chat.completions.create({ ...prompt, ...body }, options),
    textOf: (chunk) => chunk.choices[0]?.delta.content ?? "",
    upload: (url, fetch, file) => openai(url, fetch).files.create({ file, purpose: "batch" }),
  },
  anthropic: {
    ask: (url, fetch, ...[body, options]) =>
      anthropic(url, fetch).messages.create({ ...prompt, ...body }, options),
    textOf: (chunk) => chunk.delta?.text ?? "",
    upload: (url, fetch, file) => anthropic(url, fetch).beta.files.upload({ file }),
  },
};
const statuses = async (api) => (await api("calls")).map(({ status }) => status);

const scenes = {
  async "the caller sees the response as it came, also in a clone"() {
    const facts = async (response) => {
      const { url, redirected, status, statusText, ok, type, headers } = response;
      const rest = [headers.getSetCookie(), headers.get("content-type"), await response.text()];
      return [response instanceof Response, url, redirected, status, statusText, ok, type, ...rest];
    };
    for (const path of ["/redirect", "/odd", "/empty", "/gzip"]) {
      const [plain, ours] = [await facts(await fetch(base + path)), await oneSlot().fetch(base + path)];
      assert.deepEqual([await facts(ours.clone()), await facts(ours)], [plain, plain]);
    }
  },
  async "a long body arrives whole, also through a reader with its own buffer"() {
    const slot = oneSlot();
    assert.equal((await (await slot.fetch(`${base}/long`)).arrayBuffer()).byteLength, 1_000_000);
    const reader = (await slot.fetch(`${base}/long`)).body.getReader({ mode: "byob" });
    let length = 0;
    for (let next; !next?.done; length += next.value?.length ?? 0)
      next = await reader.read(new Uint8Array(50_000));
    assert.deepEqual([length, await slot.held()], [1_000_000, 0]);
  },
  async "a slot is free after no body, a short unread body, or a rejection"() {
    const slot = oneSlot();
    const kept = [await slot.fetch(`${base}/empty`), await slot.fetch(`${base}/long`, { method: "HEAD" })];
    kept.push(await slot.fetch(`${base}/short`));
    await assert.rejects(slot.fetch(`${base}/reset`));
    assert.deepEqual([await slot.held(), await kept[2].text()], [0, "short"]);
  },
  async "a stream holds its slot until it is cancelled, aborted or broken"() {
    const slot = oneSlot();
    const endings = {
      cancel: (reader) => reader.cancel(),
      abort(reader, controller) {
        controller.abort();
        return assert.rejects(reader.read(), { name: "AbortError" });
      },
      "abort unread": (_, controller) => controller.abort(),
      break: (reader, _, id) => Promise.all([control("/break", id), assert.rejects(reader.read())]),
    };
    for (const end of Object.values(endings)) {
      const controller = new AbortController();
      const response = await slot.fetch(`${base}/endless`, { signal: controller.signal });
      const reader = response.body.getReader();
      assert.deepEqual(
        [new TextDecoder().decode((await reader.read()).value), await slot.held()],
        ["first", 1],
      );
      await end(reader, controller, response.headers.get("x-id"));
      await slot.freed();
    }
  },
  async "a body that goes unread for ttl frees its slot, and can still be read"() {
    const slot = oneSlot({ ttl: "200ms" });
    const unread = await slot.fetch(`${base}/long`);
    const reader = (await slot.fetch(`${base}/endless`)).body.getReader();
    await reader.read();
    await slot.freed();
    assert.equal((await unread.arrayBuffer()).byteLength, 1_000_000);
    await reader.cancel();
  },
  async "a reader that waits for a silent server keeps its slot past ttl"() {
    const slot = oneSlot({ ttl: "300ms" });
    const reader = (await slot.fetch(`${base}/endless`)).body.getReader();
    await reader.read();
    const waiting = reader.read();
    await sleep(500);
    assert.equal(await slot.held(), 1);
    await Promise.all([reader.cancel(), waiting]);
  },
  async "a body that is garbage collected frees its slot"() {
    const slot = oneSlot();
    await slot.fetch(`${base}/endless`).then(() => {});
    await until(async () => {
      (globalThis.Bun?.gc ?? globalThis.gc)(true);
      await sleep(100);
      return (await slot.held()) === 0;
    });
  },
  async "each function reads its own copy of a Request, and the server still gets the body"() {
    const length = async (request) => (await request.text()).length;
    const key = async (request) => ((await length(request)) === 5 && request.headers.get("x-key")) || "other";
    const settle = async (request) => ({ tokens: 10 * (await length(request)) });
    const slot = oneSlot({ key, cost: { tokens: length }, settle });
    const init = { method: "POST", body: "hello", headers: { "x-key": "k" } };
    for (const args of [[new Request(`${base}/echo`, init)], [new URL(`${base}/echo`), init]])
      assert.equal(await (await slot.fetch(...args)).text(), "hello");
    await slot.freed();
    assert.equal(await slot.tokens(), 100);
  },
  async "a streamed upload is sent whole, and its copy has no body"() {
    const slot = oneSlot({ cost: (request) => ({ tokens: request.body === null ? 3 : 0 }) });
    const init = { method: "POST", body: new Blob(["hello"]).stream(), duplex: "half" };
    assert.deepEqual(
      [await (await slot.fetch(`${base}/echo`, init)).text(), await slot.tokens()],
      ["hello", 3],
    );
  },
  async "octokit waits for GitHub's reset, and sees the URL and headers"() {
    const [baseUrl, api] = await standIn("github", { max: 2, windowMs: 500 });
    const request = octokit.defaults({ baseUrl, request: { fetch: oneSlot().fetch } });
    const answers = await Promise.all([1, 2, 3].map(() => request("GET /repos/a/b")));
    assert.deepEqual(await statuses(api), [200, 200, 200]);
    const { url, data, headers } = answers[0];
    assert.deepEqual(
      [url, data.name, headers["x-ratelimit-remaining"]],
      [`${baseUrl}/repos/a/b`, "Hello", "1"],
    );
  },
};

for (const [provider, { ask, textOf, upload }] of Object.entries(CHATS)) {
  const settle = async (_, response) => ({ tokens: /Hel/.test(await response.text()) ? 7 : 0 });
  Object.assign(scenes, {
    async [`${provider} gets no 429, since the headers pause it`]() {
      const [[url, api], slot] = [await standIn(provider, { max: 2, windowMs: 600 }), oneSlot()];
      await Promise.all([1, 2, 3, 4].map(() => ask(url, slot.fetch)));
      assert.deepEqual(await statuses(api), [200, 200, 200, 200]);
    },
    async [`${provider}'s own retry waits in line, and a failure's tokens are returned`]() {
      const [url, api] = await standIn(provider, { max: 1, windowMs: 500 });
      await api("exhaust");
      const slot = oneSlot({ cost: { tokens: 100 }, settle });
      await ask(url, slot.fetch);
      await slot.freed();
      assert.deepEqual([await statuses(api), await slot.tokens()], [[429, 200], 7]);
    },
    async [`${provider} gets each part of a stream as it is sent, and settle reads it too`]() {
      const [[url, api], slot] = [await standIn(provider), oneSlot({ cost: { tokens: 100 }, settle })];
      let text = "";
      for await (const chunk of await ask(url, slot.fetch, { stream: true })) {
        text += textOf(chunk);
        if (text !== "Hel") continue;
        assert.deepEqual([await slot.held(), await slot.tokens()], [1, 100]);
        await api("resume");
      }
      await slot.freed();
      assert.deepEqual([text, await slot.tokens()], ["Hello", 7]);
    },
    async [`${provider} can leave a stream, which frees its slot and keeps the estimate`]() {
      const [[url, api], slot] = [await standIn(provider), oneSlot({ cost: { tokens: 100 }, settle })];
      for await (const _ of await ask(url, slot.fetch, { stream: true })) break;
      await slot.freed();
      await until(async () => (await api("hangUps")) === 1);
      assert.equal(await slot.tokens(), 100);
    },
    async [`${provider} can abort a call that waits, which is then never sent`]() {
      const [url, api] = await standIn(provider);
      const controller = new AbortController();
      let calls = 0;
      const key = () => {
        if (++calls === 2) setTimeout(() => controller.abort(), 20);
        return "k";
      };
      const slot = oneSlot({ key });
      const stream = await ask(url, slot.fetch, { stream: true });
      await assert.rejects(ask(url, slot.fetch, {}, { signal: controller.signal }), /aborted/);
      stream.controller.abort();
      await slot.freed();
      assert.deepEqual(await statuses(api), [200]);
    },
    async [`${provider} uploads a file, which is counted once`]() {
      const [[url, api], slot] = [await standIn(provider), oneSlot({ cost: () => ({ tokens: 1 }) })];
      await upload(url, slot.fetch, await toFile(new Uint8Array(300_000), "a.jsonl"));
      const calls = await api("calls");
      assert.deepEqual([calls.length, calls[0].bytes > 300_000, await slot.tokens()], [1, true, 1]);
    },
  });
}

const outcome = (scene) =>
  Promise.race([scene().then(() => "ok"), sleep(40_000, "It never ended.")]).catch(
    (error) => `${error}\n${error.stack}`,
  );
const outcomes = await Promise.all(
  Object.entries(scenes).map(async ([name, scene]) => [name, await outcome(scene)]),
);
console.log(JSON.stringify({ outcomes, warnings }));
process.exit();
