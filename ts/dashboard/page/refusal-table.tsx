// The most refused clients of all limiters.
import type { Cause, Client, Figures } from "../protocol.js";
import { ActionsHeading, ClientActions, ClientCell, When } from "./client-cells.js";
import { count, visible } from "./format.js";
import { causeText } from "./words.js";

const MOST_CAUSES = 2;

function causesText(causes: Cause[], client: Client): string {
  const text = (cause: Cause): string => (cause.rule?.client === client.id ? "a ban" : causeText(cause));
  const all = [...new Set(causes.map(text))];
  const more = all.length > MOST_CAUSES ? [`${all.length - MOST_CAUSES} more`] : [];
  return [...all.slice(0, MOST_CAUSES), ...more].join(" or ");
}

export function RefusalTable({ figures, onLimiter }: { figures: Figures; onLimiter(name: string): void }) {
  function show(limiter: string): void {
    onLimiter(limiter);
    document.getElementById("limiter")?.focus();
  }
  return (
    <table class="rows" aria-label="Refused clients">
      <thead>
        <tr>
          <th>Who</th>
          <th>By what</th>
          <th>When</th>
          <th class="number">Refused</th>
          <ActionsHeading />
        </tr>
      </thead>
      <tbody>
        {figures.refusals.map(({ limiter, client, causes }) => (
          <tr key={`${limiter}\n${client.id}`}>
            <ClientCell client={client} />
            <td class="wide">
              <button type="button" class="link" onClick={() => show(limiter)}>
                {visible(limiter)}
              </button>{" "}
              {causes.length > 0 && <span class="muted">· {causesText(causes, client)}</span>}
            </td>
            <td>
              <When seen={client} figures={figures} />
            </td>
            <td class="number count" data-unit="refused">
              {count(client.count)}
            </td>
            <td class="end">
              <ClientActions who={client} limiter={limiter} tier={causes.find((cause) => cause.tier)?.tier} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
