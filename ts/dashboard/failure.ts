// Turns an error into a status, and a message in the words of the page's forms.
import { type ErrorCode, kindOf, RateLimitError } from "../common/errors.js";
import type { Failure } from "./protocol.js";
import { Rejection } from "./rejection.js";
import { shownChange, shownRule } from "./rule-index.js";

const STATUSES: Partial<Record<ErrorCode, number>> = {
  ERR_RATE_LIMIT_CONFLICT: 409,
  ERR_RATE_LIMIT_UNAVAILABLE: 503,
  ERR_RATE_LIMIT_CLOSED: 503,
};

/** What the forms call each option. */
const FIELDS: Record<string, string> = {
  client: "client",
  limiter: "limiter",
  tier: "tier",
  max: "new limit",
  for: "duration",
  note: "note",
  ip: "address",
};

/** `client is "x": it is not a range.` becomes `The client "x" is not a range.` */
function forForm({ option = "", message }: RateLimitError): string {
  const field = FIELDS[option];
  if (field === undefined) return message;
  return message
    .replace(`${option} is missing.`, `Fill in the ${field}.`)
    .replace(new RegExp(`^${option} is (.*): it `, "s"), `The ${field} $1 `);
}

/** The message of an error that is not ours may quote a credential, so only its name is shown. */
export const nameOf = (error: unknown): string => (error instanceof Error ? error.name : kindOf(error));

export function failureOf(error: unknown): Failure & { status: number } {
  if (error instanceof Rejection) return { status: error.status, error: error.message };
  if (!(error instanceof RateLimitError))
    return { status: 500, error: `The dashboard failed, with ${nameOf(error)}.` };
  const { code, current, change } = error;
  const conflict = {
    current: current ? shownRule(current) : undefined,
    change: change ? shownChange(change) : undefined,
  };
  return {
    status: STATUSES[code] ?? 400,
    error: forForm(error),
    ...(code === "ERR_RATE_LIMIT_CONFLICT" && { conflict }),
  };
}
