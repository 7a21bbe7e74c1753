// What one client has used of each tier.
import type { ClientUsage, UsageRow } from "../protocol.js";
import { count, length, plural, visible } from "./format.js";

/** A client has a row under every limiter. Past this many rows, the unused ones would bury the rest. */
const MOST_ROWS = 12;

const isUsed = ({ used, lockedMs }: UsageRow): boolean => used > 0 || lockedMs > 0;

function Row({ limiter, tier, part, isPeriod, used, resetMs, lockedMs }: UsageRow) {
  return (
    <tr>
      <th scope="row">{visible(limiter)}</th>
      <td class="wide">
        {visible(tier)} {part && <code>{visible(part)}</code>} {isPeriod && <span class="badge">period</span>}
        {lockedMs > 0 && <span class="badge ban">locked for {length(lockedMs)}</span>}
      </td>
      <td class="time muted">{used > 0 && resetMs > 0 && `Resets in ${length(resetMs)}`}</td>
      <td class="number count" data-unit="used">
        {count(used)}
      </td>
    </tr>
  );
}

export function UsageTable({ usage: { tiers, isRange, unread } }: { usage: ClientUsage }) {
  if (isRange) return <p class="empty">A range has no counters. Look up one address to see its usage.</p>;
  const rows = tiers
    .filter((tier) => tiers.length <= MOST_ROWS || isUsed(tier))
    .sort((a, b) => a.limiter.localeCompare(b.limiter));
  const hidden = tiers.length - rows.length;
  return (
    <>
      {tiers.length === 0 && <p class="empty">No limiter has a counter for this client.</p>}
      {rows.length > 0 && (
        <table class="rows" aria-label="Usage">
          <thead>
            <tr>
              <th>Limiter</th>
              <th>Tier</th>
              <th>Reset</th>
              <th class="number">Used</th>
            </tr>
          </thead>
          <tbody>
            {rows.map((row, place) => (
              <Row key={place} {...row} />
            ))}
          </tbody>
        </table>
      )}
      {hidden > 0 && (
        <p class="aside">It has used nothing of {plural(hidden, rows.length > 0 ? "other tier" : "tier")}.</p>
      )}
      {unread.length > 0 && (
        <p class="aside">
          Not shown: {unread.map(({ limiter, tier }) => visible(`${limiter} (${tier})`)).join(", ")}. Periods
          and tiers with <code>per</code> are found with <code>SCAN</code>, which needs Redis and an ACL that
          allows it.
        </p>
      )}
    </>
  );
}
