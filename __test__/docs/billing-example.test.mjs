import assert from "node:assert/strict";
import { test } from "node:test";
import { exec, root } from "../support/programs.mjs";

test("the billing example keeps its counts through a deploy, and invoices each customer once", async () => {
  const { code, stdout, stderr } = await exec([process.execPath, "examples/billing/demo.mjs"], { cwd: root });
  assert.deepEqual([code, stderr], [0, ""]);
  assert.deepEqual(stdout.match(/(?<=^ {2}).*/gm), [
    "acme is on the pro plan",
    "globex is on the free plan",
    "acme sends 4000 words: 200 OK",
    "globex sends 800 words: 200 OK",
    "globex sends 300 words: 429 Too Many Requests",
    "acme has used 4000 of 5000, until 2027-02-15",
    "acme sends 2500 words: 200 OK",
    "acme: 6500 words, 1500 over the plan, $35.00",
    "globex: 800 words, 0 over the plan, $0.00",
    "nothing new to bill",
  ]);
});
