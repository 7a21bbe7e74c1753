// Is anyone being refused, by what, who, and since when?
import type { Figures, Span } from "../protocol.js";
import { count, percent, plural, SPAN_NAMES, sum, visible } from "./format.js";
import { Headline, type Tone } from "./headline.js";
import { RefusalTable } from "./refusal-table.js";
import { isByMinute, isNow, stretches, until } from "./steps.js";

interface VerdictProps {
  figures: Figures;
  onLimiter(name: string): void;
  onSpan(span: Span): void;
}

/** The latest few are enough here. The chart has them all. */
const MOST_OUTAGES = 4;

function answer(figures: Figures): [Tone, string] {
  const { limiters, times, span } = figures;
  const lastRefusals = limiters.map(({ refused }) => times[refused.findLastIndex(Boolean)] ?? 0);
  const refusing = limiters.filter((_, place) => isNow(lastRefusals[place] ?? 0, figures));
  const [first, second] = refusing;
  if (second) return ["bad", `${refusing.length} limiters are refusing requests`];
  if (first) return ["bad", `The limiter ${visible(first.name)} is refusing requests`];
  const lastAt = Math.max(...lastRefusals);
  if (lastAt === 0) return ["good", "Nobody is being refused"];
  if (isByMinute(figures)) return ["good", `Nobody has been refused since ${until(lastAt, figures)}`];
  const number = lastRefusals.filter(Boolean).length;
  return ["warn", `${plural(number, "limiter")} refused requests in the last ${SPAN_NAMES[span]}`];
}

function NoTraffic({ figures, onSpan }: VerdictProps) {
  if (figures.known.length === 0) {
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
  return (
    <Headline tone="quiet" title={`No traffic in the last ${SPAN_NAMES[figures.span]}`}>
      <p>
        {plural(figures.known.length, "limiter")} had traffic before that.{" "}
        {figures.span !== "2d" && (
          <button type="button" class="link" onClick={() => onSpan("2d")}>
            Show two days
          </button>
        )}
      </p>
    </Headline>
  );
}

function Summary({ figures, onLimiter }: VerdictProps) {
  const { limiters, refusals, inOutage, span } = figures;
  const [tone, title] = answer(figures);
  const refused = sum(limiters.map((each) => sum(each.refused)));
  const checks = refused + sum(limiters.map((each) => sum(each.admitted)));
  const inShadow = sum(limiters.map((each) => each.wouldRefuse));
  const outages = stretches(inOutage, figures);
  return (
    <>
      <Headline tone={tone} title={title}>
        <p>
          {refused > 0
            ? `Refused ${count(refused)} of ${plural(checks, "check")} (${percent(refused, checks)})`
            : `Admitted all of ${plural(checks, "check")}`}{" "}
          in the last {SPAN_NAMES[span]}.
          {inShadow > 0 && ` Shadow limiters would have refused ${count(inShadow)}.`}
        </p>
      </Headline>
      {outages.length > 0 && (
        <p class="outages">
          <strong>Redis was not deciding</strong> for some or all of {outages.slice(-MOST_OUTAGES).join(", ")}
          {outages.length > MOST_OUTAGES && ", and earlier"}. <code>onStoreError</code> decided{" "}
          {plural(sum(inOutage), "check")}.
        </p>
      )}
      {refusals.length > 0 && <RefusalTable figures={figures} onLimiter={onLimiter} />}
    </>
  );
}

export function Verdict(props: VerdictProps) {
  return (
    <section class="card" aria-label="Summary" tabindex={-1}>
      {props.figures.limiters.length === 0 ? <NoTraffic {...props} /> : <Summary {...props} />}
    </section>
  );
}
