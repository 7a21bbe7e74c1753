// Keeps the answer to a call current, and says when it is not.
import { useEffect, useState } from "preact/hooks";
import type { Calls } from "../protocol.js";
import { CallFailed, call } from "./api.js";

/** Apps write their figures every 5 s. */
const REFRESH_MS = 2500;
/** An answer that is older than this counts as old, so a server that hangs is noticed within ten seconds. */
const CURRENT_MS = 8000;

/** The status of a `CallFailed` for a call that is overdue. */
export const OVERDUE = -1;

export interface Polled<Output> {
  /** The last answer. It is old if there is a `failure`. */
  answer?: Output | undefined;
  failure?: CallFailed | undefined;
}

/** It asks again at once when `input` or `round` changes. A hidden tab asks for nothing. */
export function usePolled<Name extends keyof Calls>(
  name: Name,
  input: Calls[Name]["input"],
  round: number,
): Polled<Calls[Name]["output"]> {
  const [polled, setPolled] = useState<Polled<Calls[Name]["output"]>>({});
  const [ownRound, setOwnRound] = useState(0);
  const refresh = (): void => {
    if (!document.hidden) setOwnRound((last) => last + 1);
  };
  const fail = (failure: CallFailed): void => setPolled(({ answer }) => ({ answer, failure }));

  useEffect(() => {
    let isCurrent = true;
    let timer: number | undefined;
    void call(name, input)
      .then(
        (answer) => isCurrent && setPolled({ answer }),
        (failure) => isCurrent && fail(failure),
      )
      .then(() => {
        if (isCurrent) timer = setTimeout(refresh, REFRESH_MS);
      });
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [JSON.stringify(input), round, ownRound]);

  useEffect(() => {
    if (polled.failure) return;
    const overdue = (): string =>
      document.hidden
        ? "The page does not refresh while its tab is hidden."
        : "The dashboard's server, or its Redis, is slow to answer.";
    const timer = setTimeout(() => fail(new CallFailed(OVERDUE, overdue())), CURRENT_MS);
    return () => clearTimeout(timer);
  }, [polled]);

  useEffect(() => {
    document.addEventListener("visibilitychange", refresh);
    // A new token that is pasted over the old URL does not load the page again.
    addEventListener("hashchange", refresh);
    return () => {
      document.removeEventListener("visibilitychange", refresh);
      removeEventListener("hashchange", refresh);
    };
  }, []);

  return polled;
}
