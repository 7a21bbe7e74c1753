// Keeps the overview current.
import { useCallback, useEffect, useState } from "preact/hooks";
import type { Calls, Figures, RulePage } from "../protocol.js";
import { type CallFailed, call } from "./api.js";
import { setStoreTime } from "./clock.js";

/** Apps write their figures every 5 s. */
const REFRESH_MS = 2500;
/** A slow server rests this many times as long as it took, up to `LONGEST_REST_MS`. */
const REST_FACTOR = 10;
const LONGEST_REST_MS = 10_000;

export interface Trouble {
  kind: "redis" | "server" | "denied";
  message: string;
}

/** During trouble it keeps the last figures and rules that were read. */
export interface Live {
  figures?: Figures | undefined;
  rules?: RulePage | undefined;
  trouble?: Trouble | undefined;
  areFiguresStale?: boolean;
  areRulesStale?: boolean;
}

type Query = Calls["overview"]["input"];

/** It gives what to do to the state. */
async function read(query: Query): Promise<(last: Live) => Live> {
  try {
    const { figures, rules, problem } = await call("overview", query);
    if (figures) setStoreTime(figures.now);
    return (last) => ({
      figures: figures ?? last.figures,
      rules: rules ?? last.rules,
      trouble: problem ? { kind: "redis", message: problem } : undefined,
      areFiguresStale: !figures,
      areRulesStale: !rules,
    });
  } catch (error) {
    const { status, message } = error as CallFailed;
    if (status === 401 || status === 403) return () => ({ trouble: { kind: "denied", message } });
    const trouble: Trouble = { kind: "server", message };
    return (last) => ({ ...last, trouble, areFiguresStale: true, areRulesStale: true });
  }
}

/** It gives the state, and a function that refreshes it now. A hidden tab asks for nothing. */
export function useOverview(query: Query): [Live, () => void] {
  const [live, setLive] = useState<Live>({});
  const [round, setRound] = useState(0);
  const refresh = useCallback(() => setRound((last) => last + 1), []);

  useEffect(() => {
    let isCurrent = true;
    let timer: number | undefined;
    const start = performance.now();
    void read(query).then((update) => {
      if (!isCurrent) return;
      setLive(update);
      const restMs = Math.min((performance.now() - start) * REST_FACTOR, LONGEST_REST_MS);
      timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, restMs));
    });
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [JSON.stringify(query), round]);

  useEffect(() => {
    document.addEventListener("visibilitychange", () => document.hidden || refresh());
    // A new token that is pasted over the old URL does not load the page again.
    addEventListener("hashchange", refresh);
  }, []);

  return [live, refresh];
}
