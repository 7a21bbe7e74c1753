// The invoice job. It is safe to run twice, since a customer's period can have only one invoice.
import { PLANS } from "./api.mjs";

const HOUR = 3_600_000;

/** Gives the invoices that are new. The ledger may have no row for an idle month, so here that month is free. */
export async function makeInvoices({ pool, ledger, clock = Date.now }) {
  const made = [];
  const endedBefore = new Date(clock() - HOUR); // time for every process to write
  const endedAfter = new Date(clock() - 30 * 24 * HOUR);
  for await (const period of ledger.periods({ limiter: "api", endedAfter, endedBefore })) {
    if (period.reserved > 0) continue;
    const { key, startsAt, used, limit } = period;
    const [{ plan }] = (await pool.query("select plan from customers where id = $1", [key])).rows;
    const overage = Math.max(used - (limit ?? used), 0);
    const cents = PLANS[plan].cents + overage * PLANS[plan].centsPerWord;
    const sql = "insert into invoices values ($1, $2, $3, $4, $5) on conflict do nothing returning *";
    made.push(...(await pool.query(sql, [key, startsAt, used, overage, cents])).rows);
  }
  return made;
}
