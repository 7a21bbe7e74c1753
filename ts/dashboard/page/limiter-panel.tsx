// One limiter in full: its totals, its chart, what refused, and its clients.
import type { Figures, LimiterDetail, ShownRule } from "../protocol.js";
import { Chart } from "./chart.js";
import { When } from "./client-cells.js";
import { ClientTable } from "./client-table.js";
import { count, visible } from "./format.js";
import { useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";
import { causeText, endText } from "./words.js";

interface LimiterPanelProps {
  figures: Figures;
  detail: LimiterDetail;
}

function Causes({ figures, detail }: LimiterPanelProps) {
  const present = detail.mostRefused.flatMap(({ isRefusedNow, lastRefusal }) =>
    isRefusedNow && lastRefusal ? causeText(lastRefusal) : [],
  );
  return (
    <ul class="causes" aria-label="Refused by">
      {detail.refusedBy.map((cause, place) => (
        <li key={place}>
          <span>
            <strong>{count(cause.count)}</strong> by <bdi>{causeText(cause)}</bdi>
          </span>
          <When seen={cause} figures={figures} isNow={present.includes(causeText(cause))} />
        </li>
      ))}
    </ul>
  );
}

export function LimiterPanel({
  figures,
  detail,
  switchedOff,
}: LimiterPanelProps & { switchedOff: ShownRule[] }) {
  const { propose } = useIntents();
  const rule = switchedOff.find(({ limiter }) => limiter === detail.name);
  return (
    <section id="limiter" class="card limiter" aria-label={`Limiter ${detail.name}`} tabindex={-1}>
      <div class="bar">
        <h2>{visible(detail.name)}</h2>
        <div class="tiers">
          {detail.tiers.map((tier) => (
            <span key={tier} class="badge" title="Tier">
              {visible(tier)}
            </span>
          ))}
        </div>
        {rule && <span class="badge off">Switched off, {endText(rule)}</span>}
        {!isReadOnly && (
          <button
            type="button"
            onClick={() =>
              propose(rule ? { kind: "lift", rule } : { kind: "switchOff", limiter: detail.name })
            }
          >
            {rule ? "Switch on" : "Switch off"}
          </button>
        )}
      </div>
      <Chart figures={figures} detail={detail} />
      {detail.refusedBy.length > 0 && <Causes figures={figures} detail={detail} />}
      <ClientTable key={detail.name} figures={figures} detail={detail} />
    </section>
  );
}
