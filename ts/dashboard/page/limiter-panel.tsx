// One limiter in full: its totals, its chart, what refused, and its clients.
import type { Figures, LimiterDetail } from "../protocol.js";
import { Chart } from "./chart.js";
import { When } from "./client-cells.js";
import { ClientTable } from "./client-table.js";
import { count, visible } from "./format.js";
import { causeText } from "./words.js";

interface LimiterPanelProps {
  figures: Figures;
  detail: LimiterDetail;
}

function Causes({ figures, detail }: LimiterPanelProps) {
  return (
    <ul class="causes" aria-label="Refused by">
      {detail.refusedBy.map((cause) => (
        <li key={`${cause.cause}:${cause.tier ?? cause.ruleId}`}>
          <span>
            <strong>{count(cause.count)}</strong> by <bdi>{causeText(cause)}</bdi>
          </span>
          <When seen={cause} figures={figures} />
        </li>
      ))}
    </ul>
  );
}

export function LimiterPanel({ figures, detail }: LimiterPanelProps) {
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
      </div>
      <Chart figures={figures} detail={detail} />
      {detail.refusedBy.length > 0 && <Causes figures={figures} detail={detail} />}
      <ClientTable key={detail.name} figures={figures} detail={detail} />
    </section>
  );
}
