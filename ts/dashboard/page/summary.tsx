// Is anyone being refused, by what, who, and since when?
import type { Figures, ShownRule } from "../protocol.js";
import { count, exactTime, percent, plural, SPAN_NAMES, sum, visible } from "./format.js";
import { Headline, type Tone } from "./headline.js";
import { useIntents } from "./intents.js";
import { RefusalTable } from "./refusal-table.js";
import { stretches } from "./steps.js";
import { byText, endText } from "./words.js";

/** The latest few are enough here. The chart has them all. */
const MOST_OUTAGES = 4;

function headlineOf({ limiters, lastMinutes }: Figures): [Tone, string] {
  const [first, ...others] = limiters.filter((limiter) => limiter.isRefusingNow);
  if (!first && lastMinutes.inOutage > 0) return ["warn", "Apps have just been deciding without Redis"];
  if (lastMinutes.checks === 0) return ["quiet", "No traffic is recorded in the last minute"];
  if (!first) return ["good", "Nobody is being refused"];
  const who =
    others.length > 0 ? `${others.length + 1} limiters are` : `The limiter ${visible(first.name)} is`;
  return ["bad", `${who} refusing requests`];
}

function totalsText({ limiters, span }: Figures): string {
  const refused = sum(limiters.map((each) => sum(each.refused)));
  const checks = refused + sum(limiters.map((each) => sum(each.admitted)));
  const inShadow = sum(limiters.map((each) => each.wouldRefuse));
  const totals =
    refused > 0
      ? `Refused ${count(refused)} of ${plural(checks, "check")} (${percent(refused, checks)})`
      : `Admitted all of ${plural(checks, "check")}`;
  const shadow = inShadow > 0 ? ` Shadow limiters would have refused ${count(inShadow)}.` : "";
  return `${totals} in the last ${SPAN_NAMES[span]}.${shadow}`;
}

function Present({ figures }: { figures: Figures }) {
  const { show } = useIntents();
  const { cannotCount, known, limiters, span } = figures;
  if (cannotCount) {
    return (
      <Headline tone="warn" title="Redis cannot count">
        <p>{cannotCount}</p>
        <p>
          Apps follow <code>onStoreError</code>, and cannot write their figures.{" "}
          <strong>So the figures below leave out what is happening now.</strong> Changes may fail too.
        </p>
      </Headline>
    );
  }
  if (known.length === 0) {
    return (
      <Headline tone="quiet" title="No traffic yet">
        <p>A limiter shows here about 5 seconds after its first check.</p>
        <p>
          If your app has traffic, check that it uses the same Redis and the same <code>prefix</code> as this
          dashboard, and does not set <code>activity: false</code>.
        </p>
      </Headline>
    );
  }
  if (limiters.length === 0) {
    return (
      <Headline tone="quiet" title={`No traffic is recorded in the last ${SPAN_NAMES[span]}`}>
        <p>
          The dashboard knows {plural(known.length, "limiter")}. A store with <code>activity: false</code>{" "}
          records none.{" "}
          {span !== "2d" && (
            <button type="button" class="link" onClick={() => show({ span: "2d" })}>
              Show two days
            </button>
          )}
        </p>
      </Headline>
    );
  }
  const [tone, title] = headlineOf(figures);
  return (
    <Headline tone={tone} title={title}>
      <p>{totalsText(figures)}</p>
    </Headline>
  );
}

interface SummaryProps {
  figures: Figures;
  switchedOff: ShownRule[];
  isOld: boolean;
}

export function Summary({ figures, switchedOff, isOld }: SummaryProps) {
  const outages = stretches(figures.inOutage, figures);
  return (
    <section class="card" aria-label="Summary" tabindex={-1}>
      {isOld ? (
        <div class="bar">
          <h2>As it was at {exactTime(figures.now)}</h2>
          <span class="muted">{totalsText(figures)}</span>
        </div>
      ) : (
        <Present figures={figures} />
      )}
      {outages.length > 0 && (
        <p class="outages">
          <strong>Redis was not deciding</strong> for some or all of {outages.slice(-MOST_OUTAGES).join(", ")}
          {outages.length > MOST_OUTAGES && ", and earlier"}. <code>onStoreError</code> decided{" "}
          {plural(sum(figures.inOutage), "check")}
          {!isOld &&
            figures.lastMinutes.inOutage > 0 &&
            `, ${count(figures.lastMinutes.inOutage)} of them in the last two minutes`}
          .
        </p>
      )}
      {switchedOff.map((rule) => (
        <p key={rule.id} class="outages">
          <strong>The limiter {visible(rule.limiter ?? "")} is switched off</strong>
          {byText(rule.author)}, {endText(rule)}.
        </p>
      ))}
      {figures.refusals.length > 0 && <RefusalTable figures={figures} />}
    </section>
  );
}
