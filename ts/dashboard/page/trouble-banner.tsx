// Says why the page is not live.
import { time } from "./format.js";
import { Headline } from "./headline.js";
import type { Trouble } from "./use-overview.js";

const TITLES: Record<Trouble["kind"], string> = {
  redis: "Redis is down, or cannot be used",

  server: "The dashboard has lost its server",
  denied: "You have no access",
};

export function TroubleBanner({ trouble, staleAt }: { trouble: Trouble; staleAt: number | undefined }) {
  const { kind, message } = trouble;
  return (
    <section class="card trouble" role="alert">
      <Headline tone="warn" title={TITLES[kind]}>
        <p>{message}</p>
        {kind === "redis" && (
          <p>
            An app that cannot use Redis follows <code>onStoreError</code>, and keeps the rules that it last
            read.
          </p>
        )}
        {kind !== "denied" && (
          <p>
            This page keeps trying.{" "}
            {staleAt !== undefined && <strong>The figures below are from {time(staleAt)}.</strong>}
          </p>
        )}
      </Headline>
    </section>
  );
}
