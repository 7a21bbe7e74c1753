// Where warnings go. Most are given once in a process, so most tests start one.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { createLimiter, memoryStore, onWarning } from "cooper-rate-limit";
import { codesIn, freshName, LONG, limiterOn, stderrOf } from "../support/kit.mjs";
import { root, script, startScript } from "../support/programs.mjs";
import { freePort } from "../support/servers.mjs";

/** Causes one `TWO_POLICIES`, which has the name in its message. */
function warn(name = freshName()) {
  const store = memoryStore();
  for (const window of ["1m", "1h"]) createLimiter({ name, window, max: 1, store });
  return name;
}
const namesIn = (messages) => messages.map((message) => /"(\w+)"/.exec(message)?.[1]);

function listen(t) {
  const messages = [];
  const undo = onWarning(({ message }) => messages.push(message));
  t.after(undo);
  return { undo, names: () => namesIn(messages) };
}

test("each handler gets the warnings given while it is set, and stderr gets the others", async (t) => {
  const stderr = stderrOf(t);
  const before = warn();
  const first = listen(t);
  const one = warn();
  await nextTurn();
  const second = listen(t);
  const both = warn();
  first.undo();
  first.undo();
  const other = warn();
  second.undo();
  const after = warn();
  await nextTurn();
  assert.deepEqual(
    [first.names(), second.names(), namesIn(stderr)],
    [
      [one, both],
      [both, other],
      [before, after],
    ],
  );
  assert.throws(() => onWarning(console), { code: "ERR_RATE_LIMIT_INVALID_ARGUMENT" });
});

test("a warning whose handlers throw or reject goes to stderr once, and to the other handlers", async (t) => {
  const stderr = stderrOf(t);
  t.after(onWarning(() => assert.fail("thrown")));
  t.after(onWarning(() => Promise.reject(new Error("rejected"))));
  const sound = listen(t);
  const names = [warn(), warn()];
  await nextTurn();
  assert.deepEqual(sound.names(), names);
  assert.deepEqual(namesIn(stderr.filter((line) => /TWO_POLICIES/.test(line))), names);
  assert.deepEqual(
    stderr.flatMap((line) => /onWarning function failed: (\w+)/.exec(line)?.[1] ?? []),
    ["thrown", "rejected"],
  );
});

test("a warning that a handler causes goes to stderr", async (t) => {
  const [stderr, caused] = [stderrOf(t), []];
  t.after(onWarning(() => caused.push(warn())));
  warn();
  await nextTurn();
  assert.deepEqual([caused.length, namesIn(stderr)], [1, caused]);
});

test("a handler may call the limiter whose check gave the warning", async (t) => {
  const [limiter, own] = [limiterOn(memoryStore({ maxKeys: 100 })), []];
  t.after(onWarning(({ code }) => own.push(code, limiter.consume("handler", { cost: 4 }))));
  const decisions = await Promise.all(Array.from({ length: 300 }, (_, n) => limiter.consume(`k${n}`)));
  assert.deepEqual([...new Set(decisions.map(({ remaining }) => remaining))], [4]);
  assert.deepEqual([own.length, own[0], (await own[1]).remaining], [2, "WARN_RATE_LIMIT_STORE_FULL", 1]);
});

test("a bad option is thrown and goes to stderr, and one that close ignores is a warning", async (t) => {
  const [stderr, codes] = [stderrOf(t), []];
  t.after(onWarning(({ code }) => codes.push(code)));
  assert.throws(() => createLimiter({ window: "soon", max: 1 }), { code: "ERR_RATE_LIMIT_INVALID_OPTION" });
  await memoryStore().close({ drian: "1s" });
  assert.deepEqual([codesIn(stderr), codes], [["INVALID_OPTION"], ["ERR_RATE_LIMIT_UNKNOWN_OPTION"]]);
});

test("a warning at exit goes to the handler and to stderr", async () => {
  const listening = `import { writeSync } from "node:fs";
    import { onWarning } from "cooper-rate-limit";
    const listen = (then) => onWarning(({ code }) => (writeSync(1, "[" + code + "]"), then?.()));
    const warn = (name) => ["1m", "1h"].map((window) => createLimiter({ name, window, max: 1, store: memoryStore() }));`;
  const charging = `const store = redisStore("127.0.0.1:${await freePort()}");
    await createLimiter({ name: "q", period: "month", max: 9, store }).consume("a");`;
  const [two, lost] = ["TWO_POLICIES", "CHARGES_LOST"];
  for (const [source, handled, printed] of [
    [`listen(); warn("a"); process.exit();`, [two], [two]],
    [`listen(); setImmediate(() => { warn("a"); throw new Error(); });`, [two], [two]],
    [`listen(() => process.exit()); warn("a"); warn("b");`, [two], [two]],
    [`listen(); ${charging}`, ["STORE_DOWN", lost], [lost]],
    [`${charging} listen(); process.exit();`, [lost], ["STORE_DOWN", lost]],
  ]) {
    const { stdout, stderr } = await startScript(listening + source).ended;
    assert.deepEqual([codesIn(stdout), codesIn(stderr)], [handled, printed], source);
  }
});

test("the guide's code sends a warning to pino", async () => {
  const guide = readFileSync(join(root, "docs/guides/operating.md"), "utf8");
  const [, code] = /## Get warnings into my logs\n.*?```js\n(.*?)```/s.exec(guide);
  const source = `import "./logs.mjs"; await createLimiter({ name: "a", window: "${LONG}", max: 1, store: redisStore("127.0.0.1:${await freePort()}") }).consume("a");`;
  const { result, stderr } = await script(source, { files: { "logs.mjs": code }, packages: ["pino"] });
  assert.deepEqual([result.level, result.code, stderr], [40, "WARN_RATE_LIMIT_STORE_DOWN", ""]);
  assert.match(result.msg, /^Redis at .* cannot be reached/);
});
