// The examples of docs/guides/calling-apis.md run as printed, against a stand-in for OpenAI.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { limitedFetch } from "cooper-rate-limit/outbound";
import { startApi } from "../support/apis.mjs";
import { started, stderrOf } from "../support/kit.mjs";
import { root, script } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const read = (name) => readFileSync(join(root, name), "utf8");
const examples = [...read("docs/guides/calling-apis.md").matchAll(/```js\n(.*?)```/gs)].map(
  ([, code]) => code,
);

test("the guide's clients share a pause, settle their tokens, and count each account apart", async (t) => {
  const redis = await started(t, startRedis());
  const tight = await started(t, startApi("openai", { max: 1, windowMs: 300 }));
  const roomy = await started(t, startApi("openai"));
  const spent = await started(t, startApi("openai", { max: 1, windowMs: 600_000 }));
  const source = `const [{ chat, batch }, { llmFetch }, { crmFetch }] = await Promise.all([0, 1, 2].map((n) => import("./" + n + ".mjs")));
    const ask = async (client) => (await client.chat.completions.create({ model: "m", messages: [] })).choices[0].message.content;
    const answers = [await ask(batch), await ask(chat)];

    // Unless each is settled at 7 tokens, the estimates soon leave no room.
    const large = { method: "POST", body: "x".repeat(400_000), signal: AbortSignal.timeout(20_000) };
    for (let n = 0; n < 4; n++) await (await llmFetch("${roomy.url}", large)).text();

    const as = (account) => crmFetch("${spent.url}", { headers: { "x-account": account } }).then(({ status }) => status, ({ code }) => code);
    console.log(JSON.stringify([...answers, await as("a"), await as("a"), await as("b")]));`;
  const { result } = await script(source, {
    files: Object.fromEntries(examples.map((code, place) => [`${place}.mjs`, code])),
    packages: ["openai"],
    env: { REDIS_URL: redis.url, OPENAI_BASE_URL: tight.url, OPENAI_API_KEY: "test" },
  });
  assert.deepEqual(result, ["Hello", "Hello", 200, "ERR_RATE_LIMIT_REFUSED", 429]);
  assert.deepEqual([tight.calls.map(({ status }) => status), roomy.calls.length], [[200, 200], 4]);
});

test("the reference has every option of limitedFetch", (t) => {
  const [reference, stderr] = [
    read("docs/reference/api.md") + read("docs/reference/outbound.md"),
    stderrOf(t),
  ];
  assert.throws(() => limitedFetch({ nothing: 1 }));
  for (const option of /The options are (.*)\./.exec(stderr[0])[1].split(", "))
    assert.match(reference, new RegExp(`^\\| [^|]*\`${option}\\b`, "m"));
});
