// Small hooks that know nothing of rate limits.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";

/** Long enough to skip the keystrokes of a word. */
const TYPING_MS = 200;

/** The value, once the person has stopped typing. Values are compared as JSON. */
export function useSettled<Value>(value: Value): Value {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), TYPING_MS);
    return () => clearTimeout(timer);
  }, [JSON.stringify(value)]);
  return settled;
}

/** The answer for exactly this input, once it has come, and a function that asks again. Only that function rejects. */
export function useAnswer<Input, Answer>(
  ask: (input: Input) => Promise<Answer>,
  input: Input,
): [Answer | undefined, () => Promise<Answer>] {
  const key = JSON.stringify(input);
  const wanted = useRef(key);
  wanted.current = key;
  const [last, setLast] = useState<{ key: string; answer: Answer }>();
  async function askNow(): Promise<Answer> {
    const answer = await ask(input);
    if (wanted.current === key) setLast({ key, answer });
    return answer;
  }
  // Input that is half typed is often refused, and that is no news to the person who types it.
  useEffect(() => void askNow().catch(() => {}), [useSettled(key)]);
  return [last?.key === key ? last.answer : undefined, askNow];
}

export function jumpTo(id: string): void {
  const section = document.getElementById(id);
  section?.focus({ preventScroll: true });
  section?.scrollIntoView({ block: "start" });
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
