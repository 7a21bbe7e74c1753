import { inspect, types } from "node:util";
import type { Decision, Rule, RuleChange, Warning } from "../types.js";

/** docs/reference/errors.md explains each. */
export type ErrorCode =
  | "ERR_RATE_LIMIT_UNKNOWN_OPTION"
  | "ERR_RATE_LIMIT_INVALID_OPTION"
  | "ERR_RATE_LIMIT_INVALID_ARGUMENT"
  | "ERR_RATE_LIMIT_BAD_RESULT"
  | "ERR_RATE_LIMIT_TOO_LARGE"
  | "ERR_RATE_LIMIT_REFUSED"
  | "ERR_RATE_LIMIT_CONFLICT"
  | "ERR_RATE_LIMIT_UNAVAILABLE"
  | "ERR_RATE_LIMIT_CLOSED"
  | "ERR_RATE_LIMIT_NOT_CLEARED"
  | "ERR_RATE_LIMIT_NO_BINARY";

export type WarningCode =
  | "WARN_RATE_LIMIT_MEMORY_STORE"
  | "WARN_RATE_LIMIT_NO_ADDRESS"
  | "WARN_RATE_LIMIT_UNTRUSTED_PROXY"
  | "WARN_RATE_LIMIT_TRUSTS_ALL"
  | "WARN_RATE_LIMIT_IGNORED_HEADER"
  | "WARN_RATE_LIMIT_BAD_ADDRESS"
  | "WARN_RATE_LIMIT_EMPTY_KEY"
  | "WARN_RATE_LIMIT_WRAPPED"
  | "WARN_RATE_LIMIT_WEBSOCKET"
  | "WARN_RATE_LIMIT_NO_HOST"
  | "WARN_RATE_LIMIT_RELOAD_FAILED"
  | "WARN_RATE_LIMIT_TWO_POLICIES"
  | "WARN_RATE_LIMIT_MANY_LIMITERS"
  | "WARN_RATE_LIMIT_ADJUSTED"
  | "WARN_RATE_LIMIT_HOOK_FAILED"
  | "WARN_RATE_LIMIT_HOLD_DROPPED"
  | "WARN_RATE_LIMIT_HOLD_LOST"
  | "WARN_RATE_LIMIT_COPIED_DECISION"
  | "WARN_RATE_LIMIT_CHARGES_LOST"
  | "WARN_RATE_LIMIT_LEDGER_DOWN"
  | "WARN_RATE_LIMIT_LEDGER_UP"
  | "WARN_RATE_LIMIT_RULE_TARGET"
  | "WARN_RATE_LIMIT_RULE_UNUSABLE"
  | "WARN_RATE_LIMIT_RULES_UNREAD"
  | "WARN_RATE_LIMIT_DATA_LOST"
  | "WARN_RATE_LIMIT_NO_ACTIVITY"
  | "WARN_RATE_LIMIT_BAD_KEY"
  | "WARN_RATE_LIMIT_STORE_FULL"
  | "WARN_RATE_LIMIT_STORE_LATE"
  | "WARN_RATE_LIMIT_STORE_DOWN"
  | "WARN_RATE_LIMIT_STORE_UP";

export class RateLimitError extends Error {
  override readonly name = "RateLimitError";
  /** The option at fault. */
  declare option?: string;
  /** Set when the client is at fault. Express and Fastify answer with it. */
  declare statusCode?: number;
  /** The refusal that `run` rejects with. */
  declare decision?: Decision;
  /** On a conflict: the rule that stands in that place, or `null`. */
  declare current?: Rule | null;
  /** On a conflict: the latest change of that place, if one is known. */
  declare change?: RuleChange;

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function closed(): RateLimitError {
  return new RateLimitError("ERR_RATE_LIMIT_CLOSED", "The store is closed.");
}

export const isUnavailable = (error: unknown): error is RateLimitError =>
  error instanceof RateLimitError && error.code === "ERR_RATE_LIMIT_UNAVAILABLE";

export function unavailable(message: string): RateLimitError {
  return new RateLimitError("ERR_RATE_LIMIT_UNAVAILABLE", message);
}

export function tooLarge(what: string, limit: number): RateLimitError {
  const error = new RateLimitError("ERR_RATE_LIMIT_TOO_LARGE", `${what} is longer than ${limit} characters.`);
  error.statusCode = 400;
  return error;
}

export function isTooLarge(error: unknown): error is RateLimitError {
  return error instanceof RateLimitError && error.code === "ERR_RATE_LIMIT_TOO_LARGE";
}

/** Text on one line, with nothing in it that a terminal or a log would act on. */
export function printable(text: string): string {
  return text.replace(/[\p{C}\u2028\u2029]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);
}

/** A value for a message. What may hold a password, a URL or an object, is named and not shown. */
export function shown(value: unknown): string {
  if (typeof value === "string") {
    if (/:\/\/|:.*@/.test(value)) return "a URL";
    return printable(JSON.stringify(value.length > 60 ? `${value.slice(0, 60)}...` : value));
  }
  return typeof value === "object" || typeof value === "function" ? kindOf(value) : inspect(value);
}

export function kindOf(value: unknown): string {
  if (value === null || value === undefined) return String(value);
  if (Array.isArray(value)) return "a list";
  if (types.isDate(value)) return "a Date";
  if (types.isPromise(value)) return "a promise";
  return typeof value === "object" ? "an object" : `a ${typeof value}`;
}

export function reasonOf(error: unknown): string {
  return error instanceof Error || types.isNativeError(error) ? error.message : shown(error);
}

/** Writes to stderr. Under Cooper, stdout is the channel to the server. */
export function toStderr(code: string, message: string): void {
  console.error("%s", `cooper-rate-limit: ${printable(message)} [${code}]`);
}

let diverted: ((warning: Warning) => void) | undefined;

/** Set while `onWarning` has a handler. */
export function divertWarnings(to: typeof diverted): void {
  diverted = to;
}

export function report(code: ErrorCode | WarningCode, message: string): void {
  if (diverted) diverted({ code, message: printable(message) });
  else toStderr(code, message);
}

/** No message holds a client's text, so this is far more than an app has. */
const MOST_WARNINGS = 1000;
const warned = new Set<string>();

/** `topic` tells warnings of one code apart. */
export function warnOnce(code: WarningCode, message: string, topic = ""): void {
  if (warned.size >= MOST_WARNINGS || warned.has(code + topic)) return;
  warned.add(code + topic);
  report(code, message);
}
