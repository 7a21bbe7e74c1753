// The bar at the top: whether the figures are live, the look-up, and the span.
import { useState } from "preact/hooks";
import type { Span } from "../protocol.js";
import { Search, Segments } from "./controls.js";
import { jumpTo } from "./hooks.js";
import { useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";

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
      <Search label="Key, label or address" value={typed} onInput={setTyped} />
      <button type="submit">Look up</button>
    </form>
  );
}

interface HeaderProps {
  span: Span;
  state: "Live" | "Not live" | "Connecting";
  isDown: boolean;
  hasControls: boolean;
}

export function Header({ span, state, isDown, hasControls }: HeaderProps) {
  const { show } = useIntents();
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
      {hasControls && (
        <>
          <nav class="jumps" aria-label="Sections">
            {["Limiters", "Rules", "History"].map((name) => (
              <button type="button" key={name} class="link" onClick={() => jumpTo(name.toLowerCase())}>
                {name}
              </button>
            ))}
          </nav>
          <fieldset disabled={isDown}>
            <LookUp />
            <Segments label="Time span" options={SPANS} value={span} onChange={(span) => show({ span })} />
          </fieldset>
        </>
      )}
    </header>
  );
}
