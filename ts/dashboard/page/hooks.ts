// Small hooks that know nothing of rate limits.
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

/** Long enough to skip the keystrokes of a word. */
const TYPING_MS = 200;

/** The text, once the person has stopped typing. */
export function useSettled(text: string): string {
  const [settled, setSettled] = useState(text);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(text), TYPING_MS);
    return () => clearTimeout(timer);
  }, [text]);
  return settled;
}

/**
 * A row that changes rank is moved in the DOM, which takes the focus from it. This gives the focus back after each
 * render of the caller. If the row has gone, its section gets the focus.
 */
export function useKeptFocus(): void {
  const focused = document.activeElement;
  const section = focused?.closest<HTMLElement>("section, nav");
  useLayoutEffect(() => {
    if (!(focused instanceof HTMLElement) || document.activeElement !== document.body) return;
    (focused.isConnected ? focused : section)?.focus({ preventScroll: true });
  });
}
