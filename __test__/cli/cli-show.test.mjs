// show prints what explain says.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { createLimiter } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/fetch";
import { LONG, limiterOn, storeFor } from "../support/kit.mjs";
import { cli } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const redis = await startRedis();
after(redis.stop);
await redis.admin.acl("SETUSER", "noscan", "on", ">secret", "~*", "+@all", "-scan", "-keys");
const withoutScan = `redis://noscan:secret@127.0.0.1:${redis.port}`;

/** An app's store, and a `show` that runs once the app has written its activity. */
function app(t, prefix) {
  const store = storeFor(t, { url: redis.url, prefix });
  const showAt = async (url, ...args) => {
    await store.activity();
    return cli(["show", ...args, "--url", url, "--prefix", prefix]);
  };
  return { store, showAt, show: (...args) => showAt(redis.url, ...args) };
}

test("it gives each limiter's verdict, cause, usage and lock, with or without SCAN", async (t) => {
  const { store, show, showAt } = app(t, "verdicts");
  const limits = [
    { name: "burst", window: LONG, max: 10_000 },
    { name: "quota", period: "month", anchor: new Date(Date.now() - 86_400_000), max: 8200 },
  ];
  const api = createLimiter({ name: "api", store, limits });
  const login = limiterOn(store, { name: "login", lockout: "1h" });
  await api.consume("acme", { cost: 8200 });
  await api.consume("acme");
  await login.consume("other");
  await login.block("acme", "30m");
  await limiterOn(store, { name: "search" }).consume("other");
  await limiterOn(store, { name: "trial", max: 1 }).consume("acme", { max: 3 });
  for (const url of [redis.url, withoutScan]) {
    const { code, stdout } = await showAt(url, "acme");
    assert.equal(code, 0);
    for (const words of [
      /^api: would be refused by tier quota\n.*\n {2}burst +8,200 of 10,000 .*\n {2}quota +8,200 of 8,200 +\d+d/,
      /^login: would be refused by lock\n {2}Locked until [\d :-]+ UTC, for (30m|29m\w*) more\.$/m,
      /^trial: the verdict cannot be known.*\n.*\n {2}300d +1 of an unknown limit/m,
      /^search \(nothing used\): would be admitted$/m,
      /^api last refused it at [\d :-]+ UTC, by tier quota\.$/m,
      /^Rules for addresses are left out/m,
    ])
      assert.match(stdout, words);
    assert.equal(/no SCAN/.test(stdout), url === withoutScan);
    assert.doesNotMatch(stdout, /no verdict/);
  }
  const { counters, explanations } = JSON.parse((await show("acme", "--json")).stdout);
  // An unused window ends at the time of asking.
  const timeless = (all) => JSON.stringify(all, (name, value) => (name === "resetsAt" ? undefined : value));
  assert.equal(timeless(explanations), timeless(await store.explain("acme")));
  assert.deepEqual(
    JSON.parse((await showAt(withoutScan, "acme", "--json")).stdout).counters.length,
    counters.length,
  );
  assert.doesNotMatch((await show("acme", "--tier", "burst")).stdout, /of 8,200|login/);
});

test("--ip brings in the rules for an address, and --by the tiers of a part", async (t) => {
  const { store, show } = app(t, "parts");
  const limits = [
    { window: LONG, max: 9 },
    { name: "each", window: LONG, max: 1, per: "user" },
  ];
  await limiterOn(store, { name: "api", limits }).consume("acme", { by: { user: "ann" } });
  const { id } = await store.rules.add({ type: "ban", client: { ip: "198.51.100.0/24" } });
  assert.match((await show("acme")).stdout, /^api: would be admitted\n.*Add --by user=<key>/s);
  assert.match((await show("acme", "--by", "user=ann")).stdout, /^api: would be refused by tier each/);
  const { stdout } = await show("acme", "--by", "user=bob", "--ip", "198.51.100.7");
  assert.match(stdout, new RegExp(`^api: would be refused by rule ${id}\n.*Rule ${id} is in force`, "s"));
  assert.doesNotMatch(stdout, /left out/);
  for (const [flags, message] of [
    [["--by", "ann"], /--by user=ann/],
    [["--by", "user=a", "--by", "user=b"], /twice/],
    [["--ip", "10.0.0.0/8"], /--ip is .*not one address/],
  ]) {
    const { code, stderr } = await show("acme", ...flags);
    assert.equal(code, 2);
    assert.match(stderr, message);
  }
});

test("a client with nothing is not seen, and a limiter that activity lacks still shows its counters", async (t) => {
  const { store, show, showAt } = app(t, "unseen");
  const limit = rateLimit({
    name: "api",
    window: LONG,
    max: 5,
    store,
    key: () => "abc",
    label: () => "Acme",
  });
  await limit(() => new Response())(new Request("http://app.example"));
  const { code, stdout } = await show("acme");
  assert.equal(code, 1);
  assert.match(stdout, /^Not seen.*\nThat is the label of '#ba7816bf8f01cfea414140de5dae2223'/);
  assert.doesNotMatch(stdout, /admitted/);

  const silent = storeFor(t, { url: redis.url, prefix: "unseen", activity: false });
  await limiterOn(silent, { name: "silent" }).consume("abc", { cost: 2 });
  assert.match((await show("abc")).stdout, /^api: would be admitted.*no verdict.*\nsilent +300d +#\w+ +2 /s);
  assert.equal((await showAt(withoutScan, "abc", "--limiter", "silent")).code, 3);
});
