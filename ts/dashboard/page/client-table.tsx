// One limiter's most refused clients, or its busiest.
import { useState } from "preact/hooks";
import type { Figures, LimiterDetail } from "../protocol.js";
import { ActionsHeading, ClientActions, ClientCell, When } from "./client-cells.js";
import { Segments } from "./controls.js";
import { count, SPAN_NAMES, sum } from "./format.js";

const LISTS = { mostRefused: "Most refused", busiest: "Busiest" };

export function ClientTable({ figures, detail }: { figures: Figures; detail: LimiterDetail }) {
  const [list, setList] = useState<keyof typeof LISTS>(
    detail.mostRefused.length > 0 ? "mostRefused" : "busiest",
  );
  const clients = detail[list];
  const isShadow = sum(detail.refused) === 0 && sum(detail.wouldRefuse) > 0;
  const unit = list === "busiest" ? "Checks" : isShadow ? "Would refuse" : "Refused";
  return (
    <>
      <div class="bar ruled">
        <h3>Clients</h3>
        <Segments label="Clients to list" options={LISTS} value={list} onChange={setList} />
      </div>
      {clients.length === 0 ? (
        <p class="empty">Nobody in the last {SPAN_NAMES[figures.span]}.</p>
      ) : (
        <table class="rows" aria-label={LISTS[list]}>
          <thead>
            <tr>
              <th>Who</th>
              <th>When</th>
              <th class="number">{unit}</th>
              <ActionsHeading />
            </tr>
          </thead>
          <tbody>
            {clients.map((client) => (
              <tr key={client.id}>
                <ClientCell client={client} />
                <td>
                  <When
                    seen={client}
                    figures={figures}
                    {...(list === "mostRefused" && { isNow: client.isRefusedNow, last: client.lastRefusal })}
                  />
                </td>
                <td class="number count" data-unit={unit.toLowerCase()}>
                  {count(client.count)}
                </td>
                <td class="end">
                  <ClientActions who={client} limiter={detail.name} tier={client.lastRefusal?.tier} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </>
  );
}
