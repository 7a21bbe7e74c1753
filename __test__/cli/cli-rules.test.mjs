// The commands for an incident, against an app that is running.
import assert from "node:assert/strict";
import { userInfo } from "node:os";
import { after, beforeEach, test } from "node:test";
import { rateLimit } from "cooper-rate-limit/fetch";
import { inTurn, LONG, storeFor } from "../support/kit.mjs";
import { cli, exec, root } from "../support/programs.mjs";
import { freePort, startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
beforeEach(() => redis.admin.flushall());

const ABC = "#ba7816bf8f01cfea414140de5dae2223";
const env = { COOPER_VALKEY_URL: redis.url };
const run = (...args) => cli(args, { env });
const json = async (...args) => JSON.parse((await run(...args, "--json")).stdout);

/** Pastes the command that undoes another into a shell. */
async function undo({ stdout }) {
  const [, args] = /^To undo: npx cooper-rate-limit (.*)$/m.exec(stdout);
  return exec(["sh", "-c", `"${process.execPath}" "${root}/dist/cli/main.js" ${args}`], { env });
}

/** Each call of what it returns is one request from the key "abc" to the limiter "api". */
function clientLabelled(label, store) {
  const limit = rateLimit({ name: "api", window: LONG, max: 5, store, key: () => "abc", label: () => label });
  return () => limit(() => new Response())(new Request("http://app.example"));
}

test("activity names who is refused and by what, with labels as text", async (t) => {
  assert.match((await run("activity")).stdout, /^No checks in that time/);
  const store = storeFor(t, redis.url);
  const visit = clientLabelled("Acme\x1b[2J\n", store);
  await inTurn(1205, visit);
  await store.close();
  const { stdout } = await run("activity", "--since", "1h");
  assert.match(stdout, /^api: 5 admitted, 1,200 refused\n {2}REFUSED BY .*\n {2}tier 300d +1,200 /);
  assert.match(
    stdout,
    new RegExp(
      `^ {2}MOST REFUSED .*\\n {2}${ABC} +Acme\\\\u\\{1b\\}\\[2J\\\\u\\{a\\} +1,200 +\\d\\d:\\d\\d `,
      "m",
    ),
  );
  assert.match(stdout, /LAST REFUSED +BY\n.* \d\d:\d\d:\d\d +tier 300d$/m);
  const [{ label, lastRefusal }] = (await json("activity")).activity[0].mostRefused;
  assert.deepEqual([label, lastRefusal.refusedBy], ["Acme\x1b[2J\n", { cause: "tier", tier: "300d" }]);
  const { stderr, stdout: added } = await run("override", "abc", "--limiter", "apy", "--max", "9", "--json");
  assert.match(stderr, /no limiter named "apy". It has seen "api". The rule is stored/);
  assert.equal(JSON.parse(added).warnings.length, 1);
});

test("show and reset name a client's rules, with or without counters", async () => {
  const [key, address] = [await json("ban", "abc", "--limiter", "api"), await json("ban", "203.0.113.7")];
  for (const [args, ...rules] of [
    [["show", "abc"], key],
    [["reset", ABC], key],
    [["show", "abc", "--limiter", "login"]],
    [["reset", "::ffff:203.0.113.7", "--limiter", "login"], address],
  ]) {
    const named = (await run(...args)).stdout.match(/(?<=^Rule )\w+(?= is in force\. A ban of)/gm) ?? [];
    assert.deepEqual(
      named,
      rules.map(({ rule }) => rule.id),
      String(args),
    );
  }
});

test("a rule that may match nobody says so", async (t) => {
  assert.match((await run("ban", "abc")).stdout, /No app has written activity under this prefix/);
  const store = storeFor(t, redis.url);
  const visit = clientLabelled("Acme Inc", store);
  await visit();
  await store.close();
  assert.match(
    (await run("ban", "Acme Inc")).stdout,
    new RegExp(`That is the label of ${ABC}, and not its key`),
  );
  assert.match((await run("ban", "abc")).stdout, /Running apps follow it/);
});

test("each command says what it did, and its line to undo works in a shell", async () => {
  const note = "it's $(bad) `too`";
  const rules = async () => (await json("rules")).rules.map(({ type, client, note }) => [type, client, note]);
  const first = await run("ban", "abc", "--for", "1h", "--note", note);
  assert.match(
    first.stdout,
    new RegExp(`^Added rule \\w{12}. A ban of ${ABC}, under every limiter, for 1h, until `),
  );
  const second = await run("ban", ABC.toUpperCase());
  assert.match(second.stdout, /It replaces rule/);
  await undo(second);
  assert.deepEqual(await rules(), [["ban", { id: ABC }, note]]);
  const { stdout } = await run("rules");
  assert.match(
    stdout,
    /^ID +TYPE +CLIENT +LIMITER +TIER +MAX +ENDS IN +AUTHOR +NOTE\n\w{12} +ban +#\w+ +all +- +- +(1h|59m\w*) +\S+ +it's/,
  );
  const [id] = stdout.match(/^\w{12}/m);
  const again = await undo(await run("lift", id));
  assert.deepEqual(await rules(), [["ban", { id: ABC }, note]]);
  await undo(again);
  assert.deepEqual([(await run("rules")).stdout, (await run("lift", id)).code], ["No rules.\n", 1]);
});

test("the history names the system's user, and prints any other author as text in its column", async (t) => {
  const [author, { username }] = ["ann\t\n\0\x1b[2J", userInfo()];
  const { id } = await storeFor(t, redis.url).rules.add(
    { type: "ban", client: "abc", limiter: "api" },
    { author },
  );
  await run("lift", id);
  await run("ban", "abc", "--limiter", "login");
  const { history } = await json("rules", "--history");
  assert.deepEqual(
    history.map((change) => [change.action, change.author, change.rule.author]),
    [
      ["added", username, username],
      ["lifted", username, author],
      ["added", author, author],
    ],
  );
  const [head, ...rows] = (await run("rules", "--history", "--limiter", "api")).stdout.trimEnd().split("\n");
  const cells = (row) => [
    row.slice(0, head.indexOf("ACTION")).trimEnd(),
    row.slice(head.indexOf("ID")).slice(0, 12),
  ];
  assert.deepEqual(rows.map(cells), [
    [`${history[1].at}  ${username}`, id],
    [`${history[2].at}  ann\\u{9}\\u{a}\\u{0}\\u{1b}[2J`, id],
  ]);
});

test("a client is taken as people type it, or refused with the cause", async () => {
  const accepted = [
    [" 10.1.2.3/8 ", { ip: "10.0.0.0/8" }],
    ["[2001:DB8::1]:443", { ip: "2001:db8::1" }],
    ["=abc", { id: ABC }],
    ["unknown", { id: "unknown" }],
  ];
  for (const [typed, client] of accepted) assert.deepEqual((await json("ban", typed)).rule.client, client);
  const refused = [
    ...["10.0.0.0/33", "10.0.0.300", "10.0.*", "10.0/8", "10.0.0.1-10.0.0.9", "2001:db8::/129"].map(
      (typed) => [["ban", typed], /not an address or a range/],
    ),
    [["ban", ABC.slice(1)], /could be an id or a key/],
    [["ban"], /Quote an id that starts with #/],
    [["ban", "abc", "--for", "60"], /--for is "60"/],
    [["override", "abc", "--limiter", "api"], /--max is missing/],
    [["exempt", "abc"], /--limiter is missing/],
  ];
  for (const [args, message] of refused) {
    const { code, stderr } = await run(...args);
    assert(code === 2 && message.test(stderr), `${args}: ${stderr}`);
  }
  assert.equal((await json("rules")).rules.length, accepted.length);
});

test("with Redis down, a command says that nothing was stored", async () => {
  const { code, stderr } = await run("ban", "abc", "--url", `127.0.0.1:${await freePort()}`);
  assert(code === 3 && /The rule was not stored/.test(stderr), stderr);
});
