// The sentence that answers first, in the page and in the tab's title.
import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";

export type Tone = "good" | "bad" | "warn" | "quiet";

const MARKS: Record<Tone, string> = {
  good: "M7 12.5l3.5 3.5L17 9",
  bad: "M7 12h10",
  warn: "M12 7v6M12 17v.01",
  quiet: "M7 12h.01M12 12h.01M17 12h.01",
};

export function Headline({
  tone,
  title,
  children,
}: {
  tone: Tone;
  title: string;
  children: ComponentChildren;
}) {
  useEffect(() => {
    document.title = `${title} · Rate limits`;
  }, [title]);
  return (
    <div class={`headline ${tone}`}>
      <svg viewBox="0 0 24 24" aria-hidden="true">
        <path d={MARKS[tone]} />
      </svg>
      <div>
        <h2 aria-live="polite">{title}</h2>
        {children}
      </div>
    </div>
  );
}
