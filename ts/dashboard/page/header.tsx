// The bar at the top: whether the figures are live, the look-up, and the span.
import { useState } from "preact/hooks";
import type { Span } from "../protocol.js";
import { Search, Segments } from "./controls.js";
import { useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";
import type { Live } from "./use-overview.js";

const SPANS: Record<Span, string> = { "15m": "15 min", "1h": "1 hour", "2d": "2 days" };

function LookUp() {
  const { lookUp } = useIntents();
  const [typed, setTyped] = useState("");
  function submit(event: Event): void {
    event.preventDefault();
    if (typed.trim()) lookUp({ id: typed.trim() });
  }
  return (
    <form class="look-up" onSubmit={submit}>
      <Search label="Key, address or range" value={typed} onInput={setTyped} />
      <button type="submit">Look up</button>
    </form>
  );
}

export function Header({ span, onSpan, live }: { span: Span; onSpan(span: Span): void; live: Live }) {
  const state = live.trouble ? "Not live" : live.figures ? "Live" : "Connecting";
  return (
    <header>
      <div class="brand">
        <svg viewBox="0 0 24 24" aria-hidden="true">
          <rect width="24" height="24" rx="6" />
          <path d="M7 18v-4M12 18v-7M17 18v-7M5.5 7h13" />
        </svg>
        <h1>Rate limits</h1>
        <span class={`pulse ${state === "Live" ? "good" : "warn"}`}>{state}</span>
        {isReadOnly && <span class="badge">Read-only</span>}
      </div>
      {live.trouble?.kind !== "denied" && (
        <>
          <LookUp />
          <Segments label="Time span" options={SPANS} value={span} onChange={onSpan} />
        </>
      )}
    </header>
  );
}
