// `store.explain`: reads its arguments, asks src/admin/clients/explain.rs, and turns times into Dates.
import { native } from "../binary/native.js";
import { unavailable } from "../common/errors.js";
import { keyText } from "../options/amounts.js";
import { argument, fields, type Given, label, text } from "../options/read.js";
import type { ExplainedTier, Explanation } from "../types.js";
import { ActionFailed, type Actions } from "./actions.js";
import { readClient } from "./clients.js";
import { type ListedRule, ruleIn } from "./rules/rule.js";

interface StoredTier {
  name: string;
  used: number;
  limit: number | null;
  resetsAt: number | null;
  startsAt: number | null;
  reserved: number | null;
  fits: boolean | null;
}

interface Answer extends Omit<Explanation, "lockedUntil" | "rules" | "tiers"> {
  client: string;
  lockedUntil: number | null;
  rules: ListedRule[];
  tiers: StoredTier[];
}

/** More than `store.explain` gives, for the command line and the dashboard. */
export interface FullExplanation extends Explanation {
  /** As this limiter counts it, so an IPv6 address is its network. A rule takes it as `{ id }`. */
  client: string;
  /** The names of the tiers that have no room for one more. */
  fullTiers: string[];
}

const dateOf = (time: number | null): Date | null => (time === null ? null : new Date(time));

function tierOf({ name, used, limit, resetsAt, startsAt, reserved }: StoredTier): ExplainedTier {
  const remaining = limit === null ? null : Math.max(limit - used, 0);
  const ofPeriod = reserved !== null && { startsAt: dateOf(startsAt), reserved };
  return { name, used, limit, remaining, resetsAt: dateOf(resetsAt), ...ofPeriod };
}

function readAddress(given: Given): string {
  const address = native.cleanAddress(text(given, '"203.0.113.7"'));
  return address ?? given.refuse("it is not one address", 'Write one such as "203.0.113.7"');
}

function readBy(given: Given): Record<string, string> {
  if (typeof given.value !== "object") given.refuse("it is not an object", 'Write { user: "ann" }');
  const parts = Object.entries(given.value as object).map(([name, value]) => {
    const part = given.part(`.${name}`, value);
    return [
      name,
      native.keyId(keyText(value) ?? part.refuse("it is not a key", "Give a string or a number")),
    ];
  });
  return Object.fromEntries(parts);
}

export async function explain(
  actions: Actions,
  client: unknown,
  options: unknown,
): Promise<FullExplanation[]> {
  const { limiter, ip, by } = fields(argument("", options ?? {}), {
    names: ["limiter", "ip", "by"],
    example: '{ limiter: "api", ip: "203.0.113.7" }',
  });
  const question = {
    client: readClient(argument("client", client)).selector,
    limiter: limiter.or(undefined, (given) => label(given, '"api"')),
    ip: ip.or(undefined, readAddress),
    by: by.or(undefined, readBy),
  };
  const answers = await actions.perform<Answer[]>({ action: "explain", ...question }).catch((error) => {
    throw error instanceof ActionFailed
      ? unavailable(`The client cannot be explained. ${error.message}.`)
      : error;
  });
  return answers.map((answer) => ({
    ...answer,
    lockedUntil: dateOf(answer.lockedUntil),
    rules: answer.rules.map(ruleIn),
    tiers: answer.tiers.map(tierOf),
    fullTiers: answer.tiers.filter((tier) => tier.fits === false).map((tier) => tier.name),
  }));
}

/** The part that `store.explain` gives. */
export function explanationOf({ client: _, fullTiers: __, ...explanation }: FullExplanation): Explanation {
  return explanation;
}
