// The rules' keys, the released ACL, and a stand-in for a process of format 3.
import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";

export const [VERSION, LIST, CHANGES] = ["version", "list", "changes"].map(
  (name) => `cooper:rl:rules:{all}:${name}`,
);

/** As the docs of format 3 gave it. It must stay enough. */
export const ACL =
  "on >secret ~cooper:rl:* +eval +evalsha +time +get +set +setrange +del +incr +incrby +decrby +pexpire +llen +lindex +rpush +rpop +ltrim +lrem +select".split(
    " ",
  );

export async function underAcl(servers, ...more) {
  for (const { admin } of servers) await admin.acl("SETUSER", "limiter", ...ACL, ...more);
  return { username: "limiter", password: "secret" };
}

const SCRIPT = readFileSync(new URL("format-3-rules.lua", import.meta.url), "utf8");
const sha256 = (text) => createHash("sha256").update(text).digest("hex");
const randomHex = (bytes) => randomBytes(bytes).toString("hex");

export function format3({ admin }) {
  const run = (...args) => admin.eval(SCRIPT, 2, VERSION, LIST, ...args);
  return {
    /** It gives the rule's id. */
    async ban(key, lengthMs = 0) {
      const [id, json] = [randomHex(6), JSON.stringify({ type: "ban", key: `#${sha256(key).slice(0, 32)}` })];
      await run("add", randomHex(8), sha256(json).slice(0, 16), id, lengthMs, json);
      return id;
    },
    lift: (id) => run("remove", randomHex(8), id),
    /** The ids of the rules that it follows. */
    async ids() {
      const [[now], ...lines] = (await run("list"))
        .split("\n")
        .filter(Boolean)
        .map((line) => line.split("\t"));
      return lines
        .filter(([, , ends]) => (Number(ends) || Number.POSITIVE_INFINITY) > now)
        .map(([, id]) => id);
    },
  };
}

export const historyOf = async (store) =>
  (await store.rules.history()).map(({ action, author }) => `${action} by ${author}`);

/** Two stores make the same conditional change at once. It asserts that exactly one is made, and gives its rule. */
export async function oneOf(stores, rule, replaces) {
  const adds = stores.map((store, n) => store.rules.add(rule, { author: `operator ${n}`, replaces }));
  const results = await Promise.allSettled(adds);
  const made = results.find(({ value }) => value)?.value;
  assert.deepEqual(
    results.filter(({ reason }) => reason).map(({ reason }) => [reason.code, reason.current]),
    [["ERR_RATE_LIMIT_CONFLICT", made]],
  );
  return made;
}
