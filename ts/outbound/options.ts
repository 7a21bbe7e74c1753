// The options of `limitedFetch`, checked once.
import { type Definition, definitions } from "../limiter/definition.js";
import { publicLimiter } from "../limiter/limiter.js";
import { LIMIT_HINTS, LIMIT_OPTIONS, longestTtl, readPatience, readPriority } from "../limiter/options.js";
import { keyText, partsGiven, readCosts, readPart } from "../options/amounts.js";
import { callback, fields, Given, resultOf, whole } from "../options/read.js";
import type { By, Cost, Limiter, WaitOptions } from "../types.js";
import type { Policy } from "../wire/policy.js";
import { ofTier } from "../wire/request.js";
import { type Call, lend } from "./call.js";

const FETCH_OPTIONS = ["key", "cost", "by", "settle", "priority", "timeout", "fetch"] as const;

const HINTS = {
  ...LIMIT_HINTS,
  wait: "timeout",
  minTime: 'window and max, with algorithm: "token-bucket" and burst: 1',
  reservoir: "window and max",
};

export interface Settings {
  limiter: Limiter;
  policy: Policy;
  fetch: typeof fetch;
  settle: ((request: Request, response: Response) => unknown) | undefined;
  /** How long a body may go unread before its call counts as over. */
  idleMs: number;
  /** What the options give for one call. `tokens` is its cost in that unit, or 0. */
  lookUp(call: Call): Promise<{ key: string; tokens: number; wait: WaitOptions }>;
}

type LookUp<T> = (call: Call) => T | Promise<T>;

/** A value, which is read now, or a function of the request, whose result is read for each call. */
function perCall<T>(given: Given, read: (given: Given) => T): LookUp<T> {
  const { name, value } = given;
  if (typeof value === "function")
    return async (call) => read(resultOf(name, await lend(call.copy(), (copy) => value(copy))));
  const constant = read(given);
  return () => constant;
}

/** The same for each field of an object. */
function perField<T>(given: Given, read: (given: Given) => T): LookUp<Record<string, T>> {
  const each = Object.entries(given.value ?? {})
    .filter(([, value]) => value !== undefined && value !== null)
    .map(([name, value]) => [name, perCall(given.part(`.${name}`, value), read)] as const);
  return async (call) =>
    Object.fromEntries(await Promise.all(each.map(async ([name, lookUp]) => [name, await lookUp(call)])));
}

function readKey(given: Given): string | undefined {
  if (given.absent || given.value === "") return undefined;
  return keyText(given.value) ?? given.refuse("it is not a key", "Give a string or a number");
}

function readCost(given: Given, policy: Policy): LookUp<Cost> {
  const checked = (cost: Given): Cost => {
    readCosts(cost, policy);
    return cost.value as Cost;
  };
  if (given.absent) return perCall(given.part("", 1), checked);
  if (typeof given.value !== "object" || Array.isArray(given.value)) return perCall(given, checked);
  const sample = Object.entries(given.value as object).map(([unit, cost]) => [
    unit,
    typeof cost === "function" ? 1 : cost,
  ]);
  checked(given.part("", Object.fromEntries(sample)));
  return perField(given, (cost) => whole(cost, 1));
}

function readBy(given: Given, policy: Policy): LookUp<By | undefined> {
  return partsGiven(given, policy, true).some(Boolean) ? perField(given, readPart) : () => undefined;
}

export function readSettings(value: unknown): Settings {
  const example = '{ name: "openai", window: "1m", max: 500 }';
  const names = [...LIMIT_OPTIONS, ...FETCH_OPTIONS];
  const options = fields(new Given("", value), { names, example, hints: HINTS, secrets: ["key"] });
  if (!options.lockout.absent)
    options.lockout.refuse("limitedFetch pauses a key only when the server asks for that", "Leave it out");
  if (options.overshoot.or(0, (given) => whole(given, 0)) > 0)
    options.overshoot.refuse("a call that is admitted on an estimate would not see a pause", "Leave it out");
  options.timeout.or(undefined, readPatience);
  const timeout = options.timeout.or(undefined, (given) => given.value as string);
  const settle = options.settle.or(undefined, (given) =>
    callback<Settings["settle"]>(given, "settle: async (request, response) => ({ tokens })"),
  );
  const send = options.fetch.or(fetch, (given) => callback<typeof fetch>(given, "a function such as fetch"));

  const ofLimiter = Object.fromEntries(LIMIT_OPTIONS.map((name) => [name, options[name].value]));
  const limiter = publicLimiter({ ...ofLimiter, lockout: "manual" });
  const { limit } = definitions.get(limiter) as Definition;
  const { policy, quotas } = limit;
  const keyOf = perCall(options.key, readKey);
  const costOf = readCost(options.cost, policy);
  const byOf = readBy(options.by, policy);
  const priorityOf = perCall(options.priority, readPriority);
  const reserve = settle !== undefined && quotas !== undefined;
  const ofTokens = policy.tiers.findIndex((tier) => tier.unit === "tokens");

  return {
    limiter,
    policy,
    fetch: send,
    settle,
    idleMs: longestTtl(limit),
    async lookUp(call) {
      const [key, cost, by, priority] = await Promise.all([
        keyOf(call),
        costOf(call),
        byOf(call),
        priorityOf(call),
      ]);
      return {
        key: key ?? call.url.origin,
        tokens: ofTokens < 0 ? 0 : ofTier(readCosts(resultOf("cost", cost), policy), ofTokens),
        wait: { cost, by, reserve, priority, timeout, signal: call.signal },
      };
    },
  };
}
