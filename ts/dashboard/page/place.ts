// The span, the limiter and the client on show. The URL's fragment has them, so a reload or a link keeps them.
import { useEffect, useState } from "preact/hooks";
import type { Span } from "../protocol.js";
import { SPAN_NAMES } from "./format.js";
import { takeToken } from "./settings.js";
import type { Who } from "./words.js";

export interface Place {
  span: Span;
  limiter?: string | undefined;
  /** It may be a key that was typed, so only the tab's own history has it. */
  who?: Who | undefined;
  /** The id of `who`, once it has been looked up. This is what the URL has. */
  client?: string | undefined;
}

function readPlace(): Place {
  const fragment = new URLSearchParams(location.hash.slice(1));
  const [span, limiter, client] = ["span", "limiter", "client"].map(
    (name) => fragment.get(name) || undefined,
  );
  return {
    span: span && Object.hasOwn(SPAN_NAMES, span) ? (span as Span) : "15m",
    limiter,
    who: client ? (history.state?.who ?? { id: client }) : undefined,
    client,
  };
}

function writePlace({ span, limiter, who, client }: Place): void {
  // This must come first, since the new URL will not have the token.
  takeToken();
  const fields = { ...(span !== "15m" && { span }), ...(limiter && { limiter }), ...(client && { client }) };
  const fragment = String(new URLSearchParams(fields));
  const url = new URL(location.href);
  url.hash = fragment;
  history.replaceState({ who }, "", url);
}

export function usePlace(): [Place, (change: Partial<Place>) => void] {
  const [place, setPlace] = useState(readPlace);
  useEffect(() => writePlace(place), [place]);
  useEffect(() => addEventListener("hashchange", () => setPlace(readPlace())), []);
  return [place, (change) => setPlace((last) => ({ ...last, ...change }))];
}
