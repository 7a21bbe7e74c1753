// The options that every middleware has, checked once.
import { native, type Ranges } from "../binary/native.js";
import { type Definition, definitions } from "../limiter/definition.js";
import {
  LIMIT_HINTS,
  LIMIT_OPTIONS,
  type Limit,
  readLimit,
  readMax,
  readName,
  readPatience,
  readPriority,
} from "../limiter/options.js";
import {
  type Amount,
  amount,
  isDerived,
  partsGiven,
  readCosts,
  readPart,
  takesOneCost,
} from "../options/amounts.js";
import { callback, choice, fields, flag, Given, list, text, whole } from "../options/read.js";
import type { Decision, FromRequest, HeaderStyle, Priority } from "../types.js";
import type { Policy } from "../wire/policy.js";
import type { PerTier } from "../wire/request.js";

const REQUEST_OPTIONS = [
  "limiter",
  "key",
  "trustProxy",
  "cost",
  "skip",
  "count",
  "shadow",
  "onLimit",
  "headers",
  "message",
  "handler",
  "ipHeader",
  "by",
  "wait",
  "priority",
  "settle",
  "label",
] as const;

const HINTS = {
  ...LIMIT_HINTS,
  keyGenerator: "key",
  skipSuccessfulRequests: 'count: "failures"',
  skipFailedRequests: 'count: "successes"',
  requestWasSuccessful: "count, with a function that is true for the requests that count",
  standardHeaders: 'headers: "draft-10"',
  legacyHeaders: 'headers: "legacy"',
  statusCode: "handler, which may answer with any status",
  errorResponseBuilder: "message",
  allowList: "skip",
  whitelist: "skip",
};

/** The names that Express takes. */
export const NAMED_RANGES = new Map([
  ["loopback", ["127.0.0.0/8", "::1"]],
  ["linklocal", ["169.254.0.0/16", "fe80::/10"]],
  ["uniquelocal", ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"]],
]);
export const MOST_HOPS = 32;

/** A count of proxies, or their ranges. */
export type Trust = number | Ranges;

type Message<Req> = string | object | ((req: Req, decision: Decision) => unknown);

export interface RequestSettings<Req, Outcome> {
  limit: Limit;
  name: string | undefined;
  /** It was given a `limiter`, so the functions of `max` and `limit` get the key in place of the request. */
  hasLimiter: boolean;
  max: readonly Amount<Req>[];
  cost: Amount<Req, PerTier>;
  /** For each tier with `per`. */
  by: (Amount<Req, string> | undefined)[] | undefined;
  /** How long a request may be delayed. */
  wait: number | undefined;
  priority: Amount<Req, Priority>;
  settle: ((req: Req, outcome: Outcome) => unknown) | undefined;
  key: FromRequest<Req, unknown> | undefined;
  label: ((req: Req) => unknown) | undefined;
  trust: Trust | undefined;
  /** In lower case. */
  ipHeader: string | undefined;
  skip: FromRequest<Req, unknown> | undefined;
  skipped: Ranges | undefined;
  message: Message<Req> | undefined;
  handler: ((...args: unknown[]) => unknown) | undefined;
  /** Whether a request keeps its charge. `undefined` when all do. */
  counts: ((req: Req, outcome: Outcome) => unknown) | undefined;
  /** `count` is `"failures"`, or a function, which is taken to pick failures. */
  countsFailures: boolean;
  shadow: boolean;
  onLimit: ((req: Req, decision: Decision) => unknown) | undefined;
  headers: HeaderStyle[];
  /** All that tells two limiters of one policy apart, as text that is the same in every process. */
  traits: string;
}

export function readTrust(given: Given): Trust {
  const { value } = given;
  const example = 'the number of proxies in front, such as 1, or their ranges, such as ["10.0.0.0/8"]';
  const word = typeof value === "string" ? value.trim().toLowerCase() : value;
  const trustsAll = "then any client could choose its address";
  if (word === true || word === "true") given.refuse(trustsAll, `Write ${example}`);
  if (word === false || word === "false") return 0;
  if (typeof value === "number" || (typeof word === "string" && /^-?\d*$/.test(word))) {
    return whole(given, 1, 0, MOST_HOPS);
  }
  return readRanges(given, example, trustsAll);
}

/** `ifAll` says why a range that holds every address is refused. */
function readRanges(given: Given, example: string, ifAll: string): Ranges {
  const names = list(given, example).map((item) => text(item, example).trim().toLowerCase());
  if (names.some((name) => name.endsWith("/0"))) given.refuse(ifAll, `Write ${example}`);
  const ranges = names.flatMap((name) => NAMED_RANGES.get(name) ?? name);
  return given.parsed(() => new native.Ranges(ranges), `Write ${example}`);
}

/** An object by unit may hold functions too. */
function readCost<Req>(given: Given, policy: Policy): Amount<Req, PerTier> {
  const read = (cost: Given): PerTier =>
    takesOneCost(policy) && typeof cost.value !== "object" ? whole(cost, 1) : readCosts(cost, policy);
  const units = typeof given.value === "object" ? Object.entries(given.value ?? {}) : [];
  if (!units.some(([, cost]) => typeof cost === "function"))
    return amount(given.part("", given.value ?? 1), read);
  read(
    given.part(
      "",
      Object.fromEntries(units.map(([unit, cost]) => [unit, typeof cost === "function" ? 1 : cost])),
    ),
  );
  const from: FromRequest<Req, unknown> = async (req, ip) =>
    Object.fromEntries(
      await Promise.all(
        units.map(async ([unit, cost]) => [unit, typeof cost === "function" ? await cost(req, ip) : cost]),
      ),
    );
  return amount(given.part("", from), read);
}

export function readIpHeader(given: Given): string {
  const example = 'the name of a header that your proxy overwrites, such as "x-real-ip"';
  const name = text(given, example).trim().toLowerCase().replace(/:$/, "");
  return /^[\w.-]+$/.test(name) ? name : given.refuse("it is not one header's name", `Write ${example}`);
}

function readSkipped(given: Given): Ranges {
  const example = 'a function of the request, or addresses and ranges such as ["10.0.0.0/8"]';
  return readRanges(given, example, "then nobody would be limited");
}

function readMessage<Req>(given: Given): Message<Req> {
  const { value } = given;
  const example = "Write a string, an object for JSON, or a function that returns either";
  if (typeof value === "object") given.parsed(() => JSON.stringify(value), example);
  return ["string", "object", "function"].includes(typeof value)
    ? (value as Message<Req>)
    : given.refuse("it is no body", example);
}

function readCount<Req, Outcome extends { failed: boolean }>(
  given: Given,
): Pick<RequestSettings<Req, Outcome>, "counts" | "countsFailures"> {
  if (typeof given.value === "function")
    return { counts: callback(given, "a function"), countsFailures: true };
  const word = given.or("all", () => choice(given, ["all", "failures", "successes"], " or a function"));
  const countsFailures = word === "failures";
  return {
    counts: word === "all" ? undefined : (_, { failed }) => failed === countsFailures,
    countsFailures,
  };
}

function readHeaders(given: Given): HeaderStyle[] {
  const { value } = given;
  if (typeof value !== "object" && /^\s*(true|false)\s*$/i.test(String(value)))
    return flag(given) ? ["draft-10"] : [];
  const style = (item: Given): HeaderStyle =>
    choice(item, ["draft-10", "legacy"], ", a list of both, or false");
  return list(given, '"draft-10", "legacy" or false').map(style);
}

function readLimiter(options: Record<"limiter" | (typeof LIMIT_OPTIONS)[number], Given>): Definition {
  const { limiter } = options;
  const definition =
    definitions.get(limiter.value as object) ??
    limiter.refuse("it is not a limiter of this package", "Give what createLimiter returned");
  for (const name of LIMIT_OPTIONS) {
    if (!options[name].absent)
      options[name].refuse("limiter is set too, and decides that", "Move it into createLimiter");
  }
  // A copy, since `reportsRefills` depends on this middleware's headers.
  return { ...definition, limit: { ...definition.limit } };
}

export function readRequestOptions<Req, Outcome extends { failed: boolean }>(
  value: unknown,
): RequestSettings<Req, Outcome> {
  const names = [...LIMIT_OPTIONS, ...REQUEST_OPTIONS];
  const options = fields(new Given("", value), {
    names,
    example: '{ window: "1m", max: 100 }',
    hints: HINTS,
  });
  const hook = <F>(given: Given, example: string): F | undefined =>
    given.or(undefined, () => callback<F>(given, `${given.name}: ${example}`));
  const skipsByFunction = typeof options.skip.value === "function";
  // A limiter that an import left undefined is reported as that, and not as a missing window.
  const hasLimiter =
    !options.limiter.absent ||
    ("limiter" in (value as object) && LIMIT_OPTIONS.every((name) => options[name].absent));
  if (options.wait.absent && !options.priority.absent)
    options.priority.refuse("only a request that waits has one", 'Add wait: "5s", or leave it out');
  const read = {
    hasLimiter,
    wait: options.wait.or(undefined, readPatience),
    priority: amount<Req, Priority>(options.priority, readPriority),
    settle: hook<(req: Req, outcome: Outcome) => unknown>(options.settle, "(req, outcome) => ({ tokens })"),
    key: hook<FromRequest<Req, unknown>>(options.key, '(req) => req.headers["x-api-key"]'),
    label: hook<(req: Req) => unknown>(options.label, "(req) => req.tenant.name"),
    trust: options.trustProxy.or(undefined, readTrust),
    ipHeader: options.ipHeader.or(undefined, readIpHeader),
    skip: skipsByFunction ? (options.skip.value as FromRequest<Req, unknown>) : undefined,
    skipped: skipsByFunction ? undefined : options.skip.or(undefined, readSkipped),
    message: options.message.or(undefined, readMessage<Req>),
    handler: hook<(...args: unknown[]) => unknown>(options.handler, "a function that answers the refusal"),
    ...readCount<Req, Outcome>(options.count),
    shadow: options.shadow.or(false, flag),
    onLimit: hook<(req: Req, decision: Decision) => unknown>(
      options.onLimit,
      "(req, decision) => log(decision)",
    ),
    headers: options.headers.or(["draft-10" as const], readHeaders),
    ...(hasLimiter
      ? readLimiter(options)
      : {
          name: options.name.or(undefined, readName),
          ...readLimit(options, (given, tier) => amount<Req>(given, (max) => readMax(max, tier))),
        }),
  };
  const { policy } = read.limit;
  const cost = readCost<Req>(options.cost, policy);
  const parts = partsGiven(options.by, policy, true).map(
    (part) => part && amount<Req, string>(part, readPart),
  );
  const by = parts.some(Boolean) ? parts : undefined;
  const source = <T>(item: Amount<Req, T>): unknown => (isDerived(item) ? item.from : item);
  const traits = [
    read.max.map(source),
    read.limit.policy.tiers.map((tier) => tier.burst),
    source(cost),
    read.key,
    options.skip.value ?? undefined,
    read.counts && options.count.value,
    read.onLimit,
    read.shadow,
    read.limit.ipv6Subnet,
    // Only when set, since an unnamed limiter's counters are found by these.
    ...[read.ipHeader, by?.map(source), read.wait, read.settle].filter(Boolean),
  ];
  const varies = read.limit.policy.tiers.some((tier) => tier.algorithm !== "fixed-window");
  // A period's end is also the Retry-After of a cost that can never fit.
  read.limit.reportsRefills =
    (varies && read.headers.includes("draft-10")) || read.limit.quotas !== undefined;
  return { ...read, cost, by, traits: JSON.stringify(traits.map(String)) };
}
