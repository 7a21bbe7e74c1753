// Reads from a response how long its server wants no more calls. A header that cannot be read counts as absent.
import { parseDictionary, parseList } from "structured-headers";
import { native } from "../binary/native.js";

/** The shortest lock that a limiter takes. */
const SHORTEST_MS = 100;
/** One wrong header must not stop an app for longer than this. */
const LONGEST_MS = 3_600_000;
/** For a 429 that names no time. */
const DEFAULT_MS = 1000;

/** Read as epoch seconds and as epoch milliseconds, these are both in 2001. No server asks for a wait that long. */
const FIRST_EPOCH_SECONDS = 1e9;
const FIRST_EPOCH_MS = 1e12;

/** The headers for what remains and for its reset, and whether they count tokens. */
const BUDGET_HEADERS: readonly [remaining: string, reset: string, countsTokens: boolean][] = [
  ["ratelimit-remaining", "ratelimit-reset", false],
  ["x-ratelimit-remaining", "x-ratelimit-reset", false],
  ["x-ratelimit-remaining-requests", "x-ratelimit-reset-requests", false],
  ["x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens", true],
  ...["requests", "tokens", "input-tokens", "output-tokens"].map((unit): [string, string, boolean] => [
    `anthropic-ratelimit-${unit}-remaining`,
    `anthropic-ratelimit-${unit}-reset`,
    unit !== "requests",
  ]),
];

// What cannot be read is NaN in this file, so that every comparison with it is false.

function attempt<T>(parse: () => T, fallback: T): T {
  try {
    return parse();
  } catch {
    return fallback;
  }
}

const numberIn = (text: string): number => (/^\d+(\.\d+)?$/.test(text) ? Number(text) : Number.NaN);

/** An HTTP date or an RFC 3339 time. `Date.parse` alone would find a year in text such as "soon 3000". */
function instantIn(text: string): number {
  if (/^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/i.test(text)) return Date.parse(text);
  const isHttpDate = /^(Mon|Tue|Wed|Thu|Fri|Sat|Sun).* \d\d:\d\d:\d\d /.test(text);
  return isHttpDate ? Date.parse(`${text.replace(/ GMT$/, "")} GMT`) : Number.NaN;
}

/** A duration as Go prints it, such as "1m2.345678s". The parser takes no part of a millisecond, so that is cut off. */
function durationIn(text: string): number {
  const cut = text.replace(/(\.\d{3})\d+s$/, "$1s").replace(/\.\d+ms$/, "ms");
  return attempt(() => native.parseDuration(cut), Number.NaN);
}

/** `Date` has whole seconds. While our clock is in the same second, it is the finer of the two. */
function serverTime(date: string): number {
  const [theirs, ours] = [instantIn(date), Date.now()];
  return Number.isNaN(theirs) || (ours >= theirs && ours < theirs + 1000) ? ours : theirs;
}

/** `text` is seconds from now, epoch seconds or milliseconds, a time of day, or a duration such as "6m0s". */
function msUntil(text: string, now: number): number {
  const number = numberIn(text);
  if (number >= FIRST_EPOCH_MS) return number - now;
  if (number >= FIRST_EPOCH_SECONDS) return number * 1000 - now;
  if (number >= 0) return number * 1000;
  const instant = instantIn(text);
  return Number.isNaN(instant) ? durationIn(text) : instant - now;
}

/** The resets of the policies in a `RateLimit` header that have nothing left. */
function spentPolicies(text: string): number[] {
  const msIf = (remaining: unknown, seconds: unknown): number =>
    remaining === 0 && typeof seconds === "number" ? seconds * 1000 : Number.NaN;
  const ofList = (): number[] =>
    parseList(text).map(([, has]) => msIf(has.get("r") ?? has.get("a"), has.get("t") ?? has.get("w")));
  // Draft 7 has a dictionary, as in "limit=100, remaining=0, reset=30".
  const ofDictionary = (): number[] => {
    const members = parseDictionary(text);
    return [msIf(members.get("remaining")?.[0], members.get("reset")?.[0])];
  };
  return attempt(ofList, undefined) ?? attempt(ofDictionary, []);
}

/** In whole milliseconds, or `undefined` for no pause. `tokens` is what the call was estimated to cost. */
export function pauseAfter({ status, headers }: Response, tokens: number): number | undefined {
  const header = (name: string): string => headers.get(name) ?? "";
  const until = (name: string): number =>
    headers.has(name) ? msUntil(header(name), serverTime(header("date"))) : Number.NaN;
  const bounded = (ms: number): number => Math.ceil(Math.min(Math.max(ms, SHORTEST_MS), LONGEST_MS));

  // Retry-After goes first, since a reset may be the later time at which the whole budget is back.
  if (status === 429 || status === 503) {
    const asked = [numberIn(header("retry-after-ms")), until("retry-after")];
    const first = asked.find((ms) => ms >= 0);
    if (first !== undefined) return bounded(first);
  }
  const resets = BUDGET_HEADERS.filter(
    ([remaining, , countsTokens]) => numberIn(header(remaining)) < (countsTokens ? Math.max(tokens, 1) : 1),
  ).map(([, reset]) => until(reset));
  const ahead = [...resets, ...spentPolicies(header("ratelimit"))].filter((ms) => ms > 0);
  if (ahead.length > 0) return bounded(Math.max(...ahead));
  return status === 429 ? DEFAULT_MS : undefined;
}
