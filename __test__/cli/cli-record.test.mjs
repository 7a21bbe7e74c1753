// In the folder of an app that `run` serves, the commands find its Redis through the record that `run` keeps.
import assert from "node:assert/strict";
import { utimesSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { redisStore } from "cooper-rate-limit";
import { cli, project } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const [redis, other] = await Promise.all([startRedis(), startRedis()]);
after(() => Promise.all([redis.stop(), other.stop()]));

const RECORD = ".cooper/rate-limit.json";
const stored = (prefix, more) => ({
  url: [redis.url],
  prefix,
  sharded: false,
  tls: false,
  needsPassword: false,
  ...more,
});

/** An app with the page's global limiter, whose `run` is this process. */
const app = (stores, ready = true) =>
  project({
    "cooper.config.ts": "",
    "services/limits.ts": 'import { rateLimit } from "cooper-stack/rateLimit"; cooper.use(rateLimit(a));',
    [RECORD]: JSON.stringify({ pid: process.pid, url: "http://localhost:4000", ready, stores }),
  });

async function bansIn({ url }, prefix) {
  const store = redisStore({ url, prefix });
  const rules = await store.rules.list();
  await store.close();
  return rules.map((rule) => rule.note);
}

const ban = (cwd, note, flags = [], env = {}) => cli(["ban", note, "--note", note, ...flags], { cwd, env });
const doctor = async (cwd) => JSON.parse((await cli(["doctor", "--json"], { cwd })).stdout);

test("a command below the app's folder uses its Redis and prefix, unless a flag or variable names another", async () => {
  const cwd = join(app([stored("shop"), stored("shop")]), "services");
  await ban(cwd, "a");
  await ban(cwd, "b", ["--prefix", "mine"]);
  await ban(cwd, "c", ["--url", other.url]);
  await ban(cwd, "d", [], { COOPER_VALKEY_URL: other.url });
  assert.deepEqual(await bansIn(redis, "shop"), ["a"]);
  assert.deepEqual(await bansIn(redis, "mine"), ["b"]);
  assert.deepEqual((await bansIn(other)).sort(), ["c", "d"]);
  const { underRun, findings, roundTripMs } = await doctor(cwd);
  const checks = findings.map(({ check }) => check);
  assert.deepEqual([underRun, checks, roundTripMs > 0], [true, ["rules-not-saved"], true]);
});

test("of several stores a command guesses none, --prefix chooses one, and doctor checks all", async () => {
  const cwd = app([stored("one"), stored("two", { url: [other.url] })]);
  const { code, stderr } = await ban(cwd, "a");
  assert.equal(code, 2);
  assert.match(stderr, /several stores: .* prefix one; .* prefix two\./);
  await ban(cwd, "b", ["--prefix", "two"]);
  assert.deepEqual([await bansIn(redis, "one"), await bansIn(other, "two")], [[], ["b"]]);
  assert.equal((await doctor(cwd)).notes.filter((note) => /round trip/.test(note)).length, 2);
});

test("a record that cannot be used gives its reason", async () => {
  await redis.admin.acl("SETUSER", "app", "on", ">hunter2", "~*", "+@all");
  const [stale, inMemory] = [app([stored("x")]), app([])];
  const locked = app([stored("locked", { username: "app", needsPassword: true })]);
  utimesSync(join(stale, RECORD), 0, 0);
  for (const [cwd, exit, reason] of [
    [stale, 3, /no longer running/],
    [app([], false), 3, /still starting/],
    [inMemory, 3, /its own memory/],
    [locked, 3, /REDISCLI_AUTH/],
    [project({ [RECORD]: "{" }), 2, /No Redis was found/],
  ]) {
    const { code, stderr } = await cli(["activity"], { cwd });
    assert.match(stderr, reason);
    assert.equal(code, exit);
  }
  assert.equal((await ban(locked, "a", [], { REDISCLI_AUTH: "hunter2" })).code, 0);
  assert.equal((await doctor(stale)).underRun, false);
  assert.equal((await doctor(inMemory)).findings[0].check, "no-redis-url");
});
