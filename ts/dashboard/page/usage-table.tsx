// What `explain` says of one client under each limiter, and the counts of its parts.
import { useState } from "preact/hooks";
import type { Calls, ClientView, ShownTier, Verdict } from "../protocol.js";
import { call } from "./api.js";
import { storeTime } from "./clock.js";
import { count, exactTime, length, plural, visible } from "./format.js";
import { usageText, verdictText } from "./words.js";

/** A client has a verdict under every limiter. Among more than this many, those that it has not used would bury the rest. */
const FEW_LIMITERS = 2;

function TierRow({ tier }: { tier: ShownTier }) {
  const { name, used, resetsAt, isPeriod, isFull } = tier;
  return (
    <tr>
      <td>
        {visible(name)} {isPeriod && <span class="badge">period</span>}{" "}
        {isFull && <span class="badge ban">full</span>}
      </td>
      <td class="time muted">
        {used > 0 && resetsAt && resetsAt > storeTime() && `Resets in ${length(resetsAt - storeTime())}`}
      </td>
      <td class="number count">{usageText(tier)}</td>
    </tr>
  );
}

export function UsageTable({ view: { verdicts, refusals } }: { view: ClientView }) {
  const matters = ({ limiter, allowed, refusedBy, tiers }: Verdict): boolean =>
    (allowed === false && refusedBy?.cause !== "rule") ||
    tiers.some(({ used }) => used > 0) ||
    refusals.some((each) => each.limiter === limiter);
  const shown = verdicts.length <= FEW_LIMITERS ? verdicts : verdicts.filter(matters);
  const hidden = verdicts.length - shown.length;
  return (
    <>
      <table class="rows usage" aria-label="Usage">
        {shown.map((verdict, place) => (
          <tbody key={place}>
            <tr>
              <th scope="rowgroup" colSpan={3} class="wide">
                {visible(verdict.limiter)}{" "}
                <span class={verdict.allowed === false && !verdict.shadow ? "refuses" : "muted"}>
                  {verdictText(verdict)}
                </span>
              </th>
            </tr>
            {verdict.tiers.map((tier) => (
              <TierRow key={tier.name} tier={tier} />
            ))}
          </tbody>
        ))}
      </table>
      {hidden > 0 && (
        <p class="aside">
          It has used nothing under {plural(hidden, shown.length > 0 ? "other limiter" : "limiter")}.
        </p>
      )}
    </>
  );
}

/** It reads only when asked, since it scans Redis. */
export function Parts({ client }: { client: string }) {
  const [read, setRead] = useState<Partial<Calls["parts"]["output"]> & { text?: string }>({});
  const list = () =>
    call("parts", { client }).then(
      (found) =>
        setRead({
          ...found,
          text: `${plural(found.parts.length, "part")} had a count at ${exactTime(storeTime())}.`,
        }),
      ({ message }: Error) => setRead({ text: message }),
    );
  return (
    <>
      <p class="aside">
        <button type="button" class="link" onClick={list}>
          List its parts
        </button>{" "}
        {read.unread?.length
          ? `Not found: ${visible(read.unread.map(({ limiter, tier }) => `${limiter} (${tier})`).join(", "))}. That needs a store in Redis, and +scan in its ACL.`
          : read.text}
      </p>
      <table class="rows" aria-label="Parts">
        <tbody>
          {read.parts?.map(({ limiter, tier, part = "", used }, place) => (
            <tr key={place}>
              <td>
                <code>{visible(part)}</code>
              </td>
              <td class="wide muted">{visible(`${limiter}, tier ${tier}`)}</td>
              <td class="number count" data-unit="used">
                {count(used)}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </>
  );
}
