// Lists a ledger's periods, a page at a time.
import { native } from "../binary/native.js";
import { keyText } from "../options/amounts.js";
import { instantIn, readMoment, UTC } from "../options/anchor.js";
import { argument, fields, type Given, label } from "../options/read.js";
import { readPrefix } from "../options/store.js";
import type { LedgerPeriod } from "../types.js";

const PAGE = 1000;

type Column = "account" | "starts" | "ends" | "used" | "reserved" | "prefix" | "tier" | "client";
type Row = Record<Column, string> &
  Record<"limiter" | "unit" | "key" | "per" | "part" | "exact" | "quota", string | null>;
type ReadPage = (sql: string, values: unknown[]) => Promise<Row[]>;

interface Filter {
  limiter: string | null;
  prefix: string | null;
  clients: string[] | null;
  after: number;
  before: number;
}

const OF_CLIENTS = `(select t.* from cooper_rate_limit.quota_accounts join cooper_rate_limit.quota_totals t using (account)
  where client = any ($6) offset 0)`;

/**
 * Each page must cost the same, whatever the planner's statistics say:
 * - A page is cut before the other filters apply. A row that they leave out has no `limiter`.
 * - The inner limit is a subquery, since a planner that expects under a page of rows would read and sort all that remain.
 * - The outer limit gives it the true size. Otherwise it expects a tenth of the table, and compiles each query with JIT.
 * - `limit 1` keeps it to one look-up for each row.
 *
 * Numbers are cast to text for a pool that asks for binary results.
 */
const pageOf = (totals: string): string => `
  select t.account, starts::text, ends::text, greatest(used, 0)::text as used, quota::text,
    prefix, limiter, tier, unit, client, key, per, part, exact,
    case when reserved = '{}' then 0
      else cooper_rate_limit.quota_reserved(reserved, used, (extract(epoch from now()) * 1000)::bigint) end::text as reserved
  from (
    select * from (
      select * from ${totals} t where (ends, account) > ($1, $2) and ends <= $3 order by ends, account limit (select ${PAGE})
    ) t limit ${PAGE}
  ) t
  left join lateral (
    select * from cooper_rate_limit.quota_accounts a
    where a.account = t.account and limiter = coalesce($4, limiter) and prefix = coalesce($5, prefix) limit 1
  ) a on true
  order by t.ends, t.account`;

/** The ids that a key has with and without `hashKeys`. */
function readClients(given: Given): string[] {
  const text = keyText(given.value);
  if (text !== undefined) return native.clientIds(text, false);
  const ip = (given.value as { ip?: unknown } | null | undefined)?.ip;
  if (typeof ip === "string" && native.cleanAddress(ip) !== null) return native.clientIds(ip, true);
  return given.refuse("it is not a key", 'Give a string, a number, or { ip: "203.0.113.7" }');
}

export function readFilter(value: unknown): Filter {
  const options = fields(argument("", value ?? {}), {
    names: ["limiter", "endedAfter", "endedBefore", "key", "prefix"],
    example: '{ limiter: "api", endedAfter: "2027-01-01", endedBefore: "2027-02-01" }',
  });
  const instant = (given: Given): number => instantIn(UTC, readMoment(given));
  const after = options.endedAfter.or(native.EARLIEST, instant);
  const before = options.endedBefore.or(native.LATEST, instant);
  if (before < after)
    options.endedBefore.refuse("it is before endedAfter", "Give the earlier time as endedAfter");
  return {
    limiter: options.limiter.or(null, (given) => label(given, 'limiter: "api"')),
    prefix: options.prefix.or(null, readPrefix),
    // A key that turns out to be missing must not list every customer.
    clients: "key" in Object(value) ? readClients(options.key) : null,
    after,
    before,
  };
}

function periodOf(row: Row, limiter: string): LedgerPeriod {
  const { prefix, tier, unit, client, per, exact, quota } = row;
  const [key, part] = exact === null ? [row.key, row.part] : JSON.parse(exact);
  return {
    prefix,
    limiter,
    tier,
    unit,
    client,
    key,
    by: per === null ? null : { [per]: part },
    startsAt: new Date(Number(row.starts)),
    endsAt: new Date(Number(row.ends)),
    used: Number(row.used),
    reserved: Number(row.reserved),
    limit: quota === null ? null : Number(quota),
  };
}

export async function* listPeriods(read: ReadPage, filter: Filter): AsyncGenerator<LedgerPeriod, void> {
  const { limiter, prefix, clients, after, before } = filter;
  const sql = pageOf(clients ? OF_CLIENTS : "cooper_rate_limit.quota_totals");
  let last: Pick<Row, "ends" | "account"> | undefined = { ends: String(after + 1), account: "" };
  while (last) {
    const rows = await read(sql, [
      last.ends,
      last.account,
      before,
      limiter,
      prefix,
      ...(clients ? [clients] : []),
    ]);
    for (const row of rows) if (row.limiter !== null) yield periodOf(row, row.limiter);
    last = rows[PAGE - 1];
  }
}
