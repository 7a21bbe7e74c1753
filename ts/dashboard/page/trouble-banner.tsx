// Says why the page is not live.
import { type Overview, WRONG_ORIGIN } from "../protocol.js";
import { exactTime } from "./format.js";
import { Headline } from "./headline.js";
import { OVERDUE, type Polled } from "./use-polled.js";

const TITLES = {
  redis: "Redis is down, or cannot be used",
  activity: "The figures cannot be read",
  server: "The dashboard has lost its server",
  overdue: "The page is not current",
  denied: "You have no access",
  origin: "The app does not know this page's address",
};

interface Trouble {
  kind: keyof typeof TITLES;
  message: string;
}

export function troubleOf({ answer, failure }: Polled<Overview>): Trouble | undefined {
  if (!failure) return answer?.problem ? { kind: "activity", message: answer.problem } : undefined;
  const { status, message } = failure;
  if (message.startsWith(WRONG_ORIGIN)) return { kind: "origin", message };
  const kinds: Record<number, Trouble["kind"]> = { [OVERDUE]: "overdue", 401: "denied", 403: "denied" };
  return { kind: failure.isFromHandler && status === 503 ? "redis" : (kinds[status] ?? "server"), message };
}

export function TroubleBanner({ trouble, oldAt }: { trouble: Trouble; oldAt: number | undefined }) {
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
        {kind !== "denied" && kind !== "origin" && (
          <p>
            {oldAt !== undefined && <strong>The figures below are from {exactTime(oldAt)}. </strong>}
            This page keeps trying.
            {kind !== "activity" && " Until then, nothing can be looked up or changed."}
          </p>
        )}
      </Headline>
    </section>
  );
}
