// What a button asks the app to open.
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { RuleType, ShownRule } from "../protocol.js";
import type { Who } from "./words.js";

export interface Subject {
  /** Without it, the form asks. */
  who?: Who | undefined;
  limiter?: string | undefined;
  /** The tier to offer first. */
  tier?: string | undefined;
}

/** Each change is confirmed in a dialog. */
export type Change =
  | ({ kind: RuleType } & Subject)
  | ({ kind: "reset" } & Subject & { who: Who })
  | { kind: "lift"; rule: ShownRule };

interface Intents {
  lookUp(who: Who): void;
  propose(change: Change): void;
}

export const IntentContext = createContext<Intents>({ lookUp() {}, propose() {} });
export const useIntents = (): Intents => useContext(IntentContext);
