// `createLimiter`: checks a caller's arguments, and passes them to a counter.
import { Counter } from "./counter.js";
import { kindOf, RateLimitError } from "./errors.js";
import { NO_ADDRESS, warnIfNoAddress } from "./http/audit.js";
import { native } from "./native.js";
import {
  LIMIT_HINTS,
  LIMIT_OPTIONS,
  largestMax,
  readLimit,
  readMax,
  readName,
  SPANS,
} from "./options/limit.js";
import { duration, fields, Given, isWhole, whole } from "./options/read.js";
import { Sampler } from "./sampler.js";
import type { ConsumeOptions, Limiter } from "./types.js";
import { Form } from "./wire.js";

const argument = (name: string, value: unknown): Given =>
  new Given(name, value, "ERR_RATE_LIMIT_INVALID_ARGUMENT");

const CONSUME_OPTIONS = ["cost", "max"];
const NO_OPTIONS: ConsumeOptions = {};

/** A string or a number as a key's text. */
export function keyText(key: unknown): string | undefined {
  if (typeof key === "string") return key;
  return Number.isFinite(key) || typeof key === "bigint" ? String(key) : undefined;
}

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

export function publicLimiter(value: unknown): Limiter {
  const example = '{ name: "login", window: "1m", max: 5 }';
  const options = fields(new Given("", value), { names: LIMIT_OPTIONS, example, hints: LIMIT_HINTS });
  const name = readName(options.name);
  const { limit, max: ownMax } = readLimit(options, readMax);
  const { tiers, lockout } = limit.policy;
  const counter = Counter.named(limit, name);

  function maxOf(max: unknown): readonly number[] {
    if (max === undefined) return ownMax;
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
  function callOptions(given: unknown, names: readonly string[]): ConsumeOptions {
    if (given === undefined) return NO_OPTIONS;
    let plain = typeof given === "object" && given !== null;
    for (const name in given as object) plain &&= names.includes(name);
    if (!plain) fields(argument("", given), { names, example: `{ ${names.join(", ")} }` });
    return given as ConsumeOptions;
  }

  function consume(key: unknown, given: unknown): ReturnType<Limiter["consume"]> {
    try {
      const { cost = 1, max } = callOptions(given, CONSUME_OPTIONS);
      const [form, text] = readKey(key);
      return counter.consume(form, text, isWhole(cost) ? cost : whole(argument("cost", cost), 1), maxOf(max));
    } catch (error) {
      return Promise.reject(error);
    }
  }

  return {
    consume: (key, given) =>
      typeof key === "string" && given === undefined
        ? counter.consume(Form.text, key, 1, ownMax)
        : consume(key, given),
    peek: async (key, given) => counter.peek(...readKey(key), maxOf(callOptions(given, ["max"]).max)),
    reset: async (key) => counter.reset(...readExactKey(key)),
    async refund(decision) {
      if (typeof decision?.allowed === "boolean") return Counter.refund(decision);
      const message = `refund was given ${kindOf(decision)}. Give it the very object that consume resolved to.`;
      throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
    },
    async block(key, span) {
      if (lockout === undefined) {
        const message = 'block needs a limiter with lockout set, such as lockout: "15m".';
        throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
      }
      return counter.block(...readExactKey(key), duration(argument("duration", span), ...SPANS), ownMax);
    },
  };
}
