// `createLimiter`: checks a caller's arguments, and passes them to a counter.

import { native } from "../binary/native.js";
import { kindOf, RateLimitError, shown, warnOnce } from "../common/errors.js";
import { allOf, andThen, type Maybe } from "../common/maybe.js";
import { Sampler } from "../common/sampler.js";
import {
  amount,
  amountFor,
  isDerived,
  keyText,
  readCharge,
  readCosts,
  readParts,
  readPartsOf,
  takesOneCost,
  tierNamed,
} from "../options/amounts.js";
import { argument, callback, duration, fields, flag, Given, isWhole, whole } from "../options/read.js";
import type { Decision, Limiter, UsageOptions, WaitOptions } from "../types.js";
import type { TierPolicy } from "../wire/policy.js";
import { Receipt, turnedAway } from "../wire/receipt.js";
import { Form, type Parts, type Quota } from "../wire/request.js";
import { NO_ADDRESS, warnIfNoAddress } from "./address.js";
import { type Ask, Counter } from "./counter.js";
import { definitions } from "./definition.js";
import {
  LIMIT_HINTS,
  LIMIT_OPTIONS,
  largestMax,
  readLimit,
  readMax,
  readName,
  readPatience,
  readPriority,
  SPANS,
} from "./options.js";
import { readAt, readJobId, withLimits } from "./quotas.js";

const CHARGE_OPTIONS = ["cost", "max", "by", "jobId"];
const CONSUME_OPTIONS = [...CHARGE_OPTIONS, "reserve"];
const WAIT_OPTIONS = [...CONSUME_OPTIONS, "timeout", "signal", "priority"];
type CallOptions = WaitOptions & UsageOptions & { tier?: unknown };
const NO_OPTIONS: CallOptions = {};

/** Stands in a call for a `max` that the limiter's functions have yet to give. */
const LOOKED_UP: readonly number[] = [];

const addresses = new Sampler();

function readKey(key: unknown): [Form, string] {
  const text = keyText(key);
  if (text !== undefined) return [Form.text, text];
  const ip = (key as { ip?: unknown } | null | undefined)?.ip;
  if (typeof ip === "string") {
    if (addresses.isDue()) warnIfNoAddress(ip);
    return [Form.address, ip];
  }
  return argument("key", key).refuse("it is not a key", 'Give a string, a number, or { ip: "203.0.113.7" }');
}

/** What is no address is counted as one client, which must not be blocked or freed by mistake. */
function readExactKey(key: unknown): [Form, string] {
  const ip = (key as { ip?: unknown } | null | undefined)?.ip;
  if (typeof ip !== "string" || ip === NO_ADDRESS || native.cleanAddress(ip) !== null) return readKey(key);
  return argument("key.ip", ip).refuse(
    "it is not one address",
    'Give one such as "203.0.113.7". A range has no counter',
  );
}

function readDecision(method: string, decision: Decision): Decision {
  const remedy = "Give it the very object that consume or wait resolved to.";
  if (typeof decision?.allowed !== "boolean")
    throw new RateLimitError(
      "ERR_RATE_LIMIT_INVALID_ARGUMENT",
      `${method} was given ${kindOf(decision)}. ${remedy}`,
    );
  if (decision.allowed && Receipt.of(decision) === undefined)
    warnOnce(
      "WARN_RATE_LIMIT_COPIED_DECISION",
      `${method} did nothing, since it was given a copy of a decision, or one from peek. ${remedy}`,
    );
  return decision;
}

function whyNotRun(decision: Decision): string {
  const [ofKey, inAll] = [native.MAX_WAITERS_OF_KEY, native.MAX_WAITERS].map((most) =>
    most.toLocaleString("en-US"),
  );
  if (turnedAway.has(decision))
    return `has a full line: in one process, ${ofKey} may wait for a key and ${inAll} for a store. Start fewer at once`;
  if (decision.source === "rule") return "has a rule that bans this client";
  if (decision.retryAfterMs === Number.POSITIVE_INFINITY)
    return "can never have room, since the cost is above max";
  const trouble = { outage: ", while Redis was down", overload: ", while Redis was overloaded" };
  return `left no room in time${trouble[decision.source as keyof typeof trouble] ?? ""}`;
}

function readSignal(given: Given): AbortSignal {
  const signal = given.value as AbortSignal;
  return typeof signal.addEventListener === "function" && typeof signal.removeEventListener === "function"
    ? signal
    : given.refuse("it is not an AbortSignal", "Give a controller's signal");
}

export function publicLimiter(value: unknown): Limiter {
  const example = '{ name: "login", window: "1m", max: 5 }';
  const options = fields(new Given("", value), { names: LIMIT_OPTIONS, example, hints: LIMIT_HINTS });
  const name = readName(options.name);
  const { limit, max: ownMax } = readLimit(options, (given, tier) =>
    amount<unknown>(given, (max) => readMax(max, tier)),
  );
  const defaultMax = ownMax.some(isDerived) ? LOOKED_UP : (ownMax as number[]);
  const { tiers, lockout } = limit.policy;
  const counter = Counter.named(limit, name);
  const hasParts = tiers.some((tier) => tier.per);
  const isSimple = takesOneCost(limit.policy) && !hasParts;
  const { quotas } = limit;
  const quota = quotas?.fixed;
  /** None of its options is a function of the key. */
  const isFixed = defaultMax !== LOOKED_UP && (quotas === undefined || quota !== undefined);
  /** With a string for a key and no options, there is nothing to read or to look up. */
  const isDirect = isSimple && isFixed;

  function maxOf(max: unknown): readonly number[] {
    if (max === undefined) return defaultMax;
    const each: unknown[] = Array.isArray(max) ? max : [max];
    if (each.length !== tiers.length) {
      argument("max", max).refuse(`the limiter has ${tiers.length} tiers`, "Give a list with a max for each");
    }
    return tiers.map((tier, place) => {
      const value = each[place];
      return isWhole(value, largestMax(tier)) ? value : readMax(argument("max", value), tier);
    });
  }

  /** The full reader is slow, so it runs only to word a refusal. */
  function callOptions(given: unknown, names: readonly string[]): CallOptions {
    if (given === undefined) return NO_OPTIONS;
    let plain = typeof given === "object" && given !== null;
    for (const name in given as object) plain &&= names.includes(name);
    if (!plain) fields(argument("", given), { names, example: `{ ${names.join(", ")} }` });
    return given as CallOptions;
  }

  function partsOf(by: unknown): Parts {
    return hasParts || by !== undefined ? readParts(argument("by", by), limit.policy, true) : undefined;
  }

  /** Adds what the limiter's functions give for this key. It waits only if one of those does. */
  function completed(key: unknown, ask: Ask, options: WaitOptions): Maybe<Ask> {
    const reserves = options.reserve !== undefined && argument("reserve", options.reserve).or(false, flag);
    const jobId = "jobId" in options ? readJobId(argument("jobId", options.jobId), quotas) : undefined;
    if (isFixed && !reserves && jobId === undefined) return ask;
    const lookUpMax = (): Maybe<unknown> => allOf(ownMax, (each) => amountFor(each, key, undefined));
    const found = allOf(
      [() => quotas?.of(key), () => (ask.max === LOOKED_UP ? lookUpMax() : ask.max)],
      (lookUp) => lookUp(),
    );
    return andThen(found, (each) => {
      const [quota, max] = each as [Quota | undefined, number[]];
      ask.max = max;
      ask.quota = quota && (reserves || jobId) ? { ...quota, reserves, jobId } : quota;
      return ask;
    });
  }

  function askOf(key: unknown, options: WaitOptions): Maybe<Ask> {
    const { cost = 1, max, by } = options;
    const [form, text] = readKey(key);
    if (max !== undefined) counter.varyMax();
    const costs = isSimple && isWhole(cost) ? cost : readCosts(argument("cost", cost), limit.policy);
    const ask = { form, key: text, cost: costs, max: maxOf(max), parts: partsOf(by), quota };
    return completed(key, ask, options);
  }

  /** For a method that is not a check. */
  function about(
    [form, text]: [Form, string],
    key: unknown,
    rest: Partial<Ask>,
    options = NO_OPTIONS,
  ): Maybe<Ask> {
    return completed(key, { form, key: text, cost: 1, max: defaultMax, quota, ...rest }, options);
  }

  /** A reset that could reach nothing but periods would say true, and change nothing. */
  function checkResetClears(parts: Parts): void {
    const clears = ({ period, algorithm, per }: TierPolicy, place: number): boolean =>
      !period && algorithm !== "concurrent" && (parts ? parts[place] !== undefined : !per);
    const period = tiers.find((tier) => tier.period);
    if (!period || tiers.some(clears) || (lockout !== undefined && !parts)) return;
    argument("tier", undefined).refuse(
      "a reset leaves periods",
      `A reset clears a period only if it names it, and has nothing else to clear here. Write { tier: ${shown(period.name)} }`,
    );
  }

  function resetTier(key: unknown, given: Given, by: Given): Maybe<boolean> {
    const place = tierNamed(given, limit.policy);
    if (tiers[place]?.algorithm === "concurrent")
      given.refuse("it is a cap, and a reset ends no hold", "Release each hold, or wait for its ttl");
    const parts = readPartsOf(by, limit.policy, (each) => each === place);
    return andThen(about(readExactKey(key), key, { parts, max: [] }), (ask) => counter.reset(ask, place));
  }

  /** For each tier, the count that `restore` raises it to. */
  function readCounts(given: Given): (number | undefined)[] {
    const example = `{ ${tiers.find((tier) => tier.period)?.name ?? "quota"}: 8200 }`;
    const entries = typeof given.value === "object" ? Object.entries(given.value ?? {}) : [];
    if (entries.length === 0) given.refuse("it names no period", `Write ${example}`);
    const counts = tiers.map((): number | undefined => undefined);
    for (const [name, count] of entries) {
      const tier = argument("A name in counts", name);
      const place = tierNamed(tier, limit.policy);
      if (!tiers[place]?.period) tier.refuse("that tier has no period", `Write ${example}`);
      counts[place] = whole(given.part(`.${name}`, count), 8200);
    }
    return counts;
  }

  const sendCheck = (ask: Ask): Maybe<Decision> => counter.consume(ask);

  function consume(key: unknown, given: unknown): Promise<Decision> {
    try {
      return Promise.resolve(andThen(askOf(key, callOptions(given, CONSUME_OPTIONS)), sendCheck));
    } catch (error) {
      return Promise.reject(error);
    }
  }

  function wait(key: unknown, given: unknown): Promise<Decision> {
    try {
      const options = callOptions(given, WAIT_OPTIONS);
      const timeout = argument("timeout", options.timeout).or(undefined, readPatience);
      const signal = argument("signal", options.signal).or(undefined, readSignal);
      const priority = readPriority(argument("priority", options.priority));
      return Promise.resolve(
        andThen(askOf(key, options), (ask) => counter.wait(ask, { timeout, signal, priority })),
      );
    } catch (error) {
      return Promise.reject(error);
    }
  }

  const limiter: Limiter = {
    consume: (key, given) =>
      typeof key === "string" && given === undefined && isDirect
        ? Promise.resolve(
            counter.consume({ form: Form.text, key, cost: 1, max: defaultMax, parts: undefined, quota }),
          )
        : consume(key, given),
    wait,
    async run(key, work, given) {
      callback(argument("work", work), "run(key, async () => { ... })");
      const decision = await wait(key, given);
      if (!decision.allowed) {
        const message = `The rate limit ${shown(name)} ${whyNotRun(decision)}.`;
        throw Object.assign(new RateLimitError("ERR_RATE_LIMIT_REFUSED", message), { decision });
      }
      try {
        return await work(decision);
      } finally {
        await (quotas
          ? Promise.all([Counter.closeReservation(decision), Counter.release(decision)])
          : Counter.release(decision));
      }
    },
    async peek(key, given) {
      const { max, by } = callOptions(given, ["max", "by"]);
      const ask = about(readKey(key), key, { parts: partsOf(by), max: maxOf(max) });
      return andThen(ask, (ask) => counter.peek(ask));
    },
    async usage(key, given) {
      const { max, by, at } = callOptions(given, ["max", "by", "at"]);
      const moment = readAt(at, quotas);
      const ask = about(readKey(key), key, { parts: partsOf(by), max: maxOf(max) });
      const usage = await andThen(ask, (ask) => counter.usage(ask, moment));
      return moment && max !== undefined ? withLimits(usage, maxOf(max)) : usage;
    },
    async charge(key, given) {
      const options = callOptions(given, CHARGE_OPTIONS);
      const cost = readCharge(
        argument("cost", "cost" in options ? options.cost : 1),
        limit.policy,
        "jobId" in options,
      );
      const ask = about(
        readExactKey(key),
        key,
        { cost, parts: partsOf(options.by), max: maxOf(options.max) },
        options,
      );
      return andThen(ask, (ask) => counter.charge(ask));
    },
    async restore(key, given, options) {
      const { by, at } = callOptions(options, ["by", "at"]);
      const moment = readAt(at, quotas);
      const counts = readCounts(argument("counts", given));
      const parts = readPartsOf(argument("by", by), limit.policy, (place) => counts[place] !== undefined);
      const ask = about(readExactKey(key), key, { cost: counts.map((count) => count ?? 0), parts });
      return andThen(ask, (ask) => counter.restore(ask, moment));
    },
    async reset(key, given) {
      const { by, tier } = callOptions(given, ["by", "tier"]);
      if (tier !== undefined) return resetTier(key, argument("tier", tier), argument("by", by));
      const parts = readParts(argument("by", by), limit.policy, false);
      // A part that turns out to be undefined must not reset the whole key.
      if (by !== undefined && parts === undefined) readParts(argument("by", by), limit.policy, true);
      const [form, text] = readExactKey(key);
      checkResetClears(parts);
      return counter.reset({ form, key: text, parts });
    },
    refund: async (decision) => Counter.refund(readDecision("refund", decision)),
    release: async (decision) => Counter.release(readDecision("release", decision)),
    settle: async (decision, cost) =>
      Counter.settle(readDecision("settle", decision), ({ policy }, charged) =>
        readCosts(argument("cost", cost), policy, charged),
      ),
    async block(key, span) {
      if (lockout === undefined) {
        const message = 'block needs a limiter with lockout set, such as lockout: "15m" or "manual".';
        throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
      }
      const whom = readExactKey(key);
      const length = duration(argument("duration", span), ...SPANS);
      return andThen(about(whom, key, {}), (ask) => counter.block(ask, length));
    },
  };
  definitions.set(limiter, { name, limit, max: ownMax });
  return limiter;
}
