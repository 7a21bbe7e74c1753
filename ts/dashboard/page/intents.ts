// What a button asks the app to open.
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { RuleType, ShownRule } from "../protocol.js";
import type { Place } from "./place.js";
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
  | ({ kind: RuleType | "switchOff" } & Subject)
  | ({ kind: "reset" } & Subject & { who: Who })
  | { kind: "lift"; rule: ShownRule };

export interface Intents {
  lookUp(who: Who): void;
  propose(change: Change): void;
  show(place: Partial<Place>): void;
}

export const IntentContext = createContext<Intents>({ lookUp() {}, propose() {}, show() {} });
export const useIntents = (): Intents => useContext(IntentContext);
