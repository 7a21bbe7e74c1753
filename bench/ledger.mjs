// The Postgres of a contender with a ledger. After each turn it checks that the ledger has every admission.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "pg";
import { startPostgres } from "../__test__/support/postgres.mjs";

const MICROS_IN_TICK = 10_000;
const CATCH_UP_MS = 60_000;
/** Seldom, since each look costs Postgres CPU too. */
const POLL_MS = 500;

/** The fields of a process's /proc/<pid>/stat that are its user and system time, and those of its ended children. */
function ticksOf(pid) {
  const fields = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ");
  return fields.slice(11, 15).reduce((sum, ticks) => sum + Number(ticks), 0);
}

/** Of the server and all its processes, in microseconds. Only Linux gives it. */
function cpuOf(pid) {
  if (process.platform !== "linux") return undefined;
  const children = readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").match(/\d+/g);
  try {
    return [pid, ...children].reduce((sum, each) => sum + ticksOf(each), 0) * MICROS_IN_TICK;
  } catch (error) {
    // A child has just ended, and its time is now the server's.
    if (error.code === "ENOENT" && !error.path.includes(`/${pid}/`)) return cpuOf(pid);
    throw error;
  }
}

export async function startLedger() {
  // As Postgres ships, and not as the tests set it.
  const settings = { fsync: "on", full_page_writes: "on", shared_buffers: "128MB" };
  const postgres = await startPostgres({ settings });
  const admin = new Client(postgres.url);
  await admin.connect();
  const value = async (text) => (await admin.query({ text, rowMode: "array" })).rows[0][0];
  const pid = Number.parseInt(await value("select pg_read_file('postmaster.pid')"), 10);

  /** Waits for a turn's last writes, which would otherwise fall into another contender's turn. */
  async function caughtUp(admitted) {
    const hasAll = async () =>
      (await value("select to_regclass('cooper_rate_limit.quota_totals')")) &&
      Number(await value("select sum(used) from cooper_rate_limit.quota_totals")) === admitted;
    const deadline = Date.now() + CATCH_UP_MS;
    while (!(await hasAll())) {
      assert(Date.now() < deadline, `The ledger never had exactly the ${admitted} that were admitted.`);
      await sleep(POLL_MS);
    }
  }

  /** Runs a turn of `worker`, and adds Postgres's figures to its own. */
  async function measure(worker, seconds) {
    await worker.ask({ written: true });
    const before = cpuOf(pid);
    const result = await worker.ask({ seconds });
    const during = await worker.ask({ written: true });
    await caughtUp(during.admitted);
    const [cpu, late] = [before && cpuOf(pid) - before, await worker.ask({ written: true })];
    return {
      ...result,
      statements: during.statements / seconds,
      accounts: during.accounts / seconds,
      postgresCpu: cpu && cpu / (during.accounts + late.accounts),
    };
  }
  return { url: postgres.url, caughtUp, measure, stop: () => admin.end().then(postgres.stop) };
}
