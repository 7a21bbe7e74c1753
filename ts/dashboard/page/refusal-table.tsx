// The refused clients of all limiters. Those refused now come first.
import { useState } from "preact/hooks";
import type { Figures } from "../protocol.js";
import { ActionsHeading, ClientActions, ClientCell, When } from "./client-cells.js";
import { count, SPAN_NAMES, visible } from "./format.js";
import { jumpTo } from "./hooks.js";
import { useIntents } from "./intents.js";
import { causeText } from "./words.js";

/** As many as can be read at a glance. */
const FIRST_ROWS = 5;

export function RefusalTable({ figures }: { figures: Figures }) {
  const { refusals, refusalCount, span } = figures;
  const { show } = useIntents();
  const [isOpen, setOpen] = useState(false);
  const rows = isOpen ? refusals : refusals.slice(0, FIRST_ROWS);
  const hiddenNow = refusals.slice(rows.length).filter(({ client }) => client.isRefusedNow).length;
  function showLimiter(limiter: string): void {
    show({ limiter });
    jumpTo("limiter");
  }
  return (
    <>
      <table class="rows" aria-label="Refused clients">
        <thead>
          <tr>
            <th>Who</th>
            <th>Last refused by</th>
            <th>When</th>
            <th class="number">Refused in {span === "1h" ? "an hour" : SPAN_NAMES[span]}</th>
            <ActionsHeading />
          </tr>
        </thead>
        <tbody>
          {rows.map(({ limiter, client }) => (
            <tr key={`${limiter}\n${client.id}`}>
              <ClientCell client={client} />
              <td class="wide">
                <button type="button" class="link" onClick={() => showLimiter(limiter)}>
                  {visible(limiter)}
                </button>{" "}
                <span class="muted">
                  · {client.lastRefusal ? causeText(client.lastRefusal) : "cause not recorded"}
                </span>
              </td>
              <td>
                <When seen={client} isNow={client.isRefusedNow} last={client.lastRefusal} figures={figures} />
              </td>
              <td class="number count" data-unit="refused">
                {count(client.count)}
              </td>
              <td class="end">
                <ClientActions who={client} limiter={limiter} tier={client.lastRefusal?.tier} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {refusalCount > FIRST_ROWS && (
        <div class="bar ruled">
          <span class="muted">
            Showing {rows.length} of the {count(refusalCount)} most refused.
            {hiddenNow > 0 &&
              ` ${hiddenNow} of the others ${hiddenNow === 1 ? "is" : "are"} refused now too.`}
          </span>
          <button type="button" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
            {isOpen ? "Show fewer" : "Show more"}
          </button>
        </div>
      )}
    </>
  );
}
