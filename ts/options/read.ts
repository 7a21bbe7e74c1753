// Readers for single values. Each returns the clean form, or refuses with the value and a right form.

import { native } from "../binary/native.js";
import { type ErrorCode, kindOf, RateLimitError, reasonOf, shown, toStderr } from "../common/errors.js";

/** The most that a `RateLimit` header can say, and well inside what a Lua number holds exactly. */
export const LARGEST_WHOLE = 999_999_999_999_999;

/** A value, with where it came from. */
export class Given {
  constructor(
    readonly name: string,
    readonly value: unknown,
    readonly code: ErrorCode = "ERR_RATE_LIMIT_INVALID_OPTION",
    /** It may hold a password, so no message shows it. */
    readonly secret = false,
  ) {}

  get absent(): boolean {
    return this.value === undefined || this.value === null;
  }

  refuse(reason: string, rightForm: string): never {
    const verb = this.code === "ERR_RATE_LIMIT_BAD_RESULT" ? "returned" : "is";
    const value = this.secret ? `${kindOf(this.value)} (not shown)` : shown(this.value);
    const missing = this.value === undefined && verb === "is";
    const what = missing ? "is missing" : `${verb} ${value}: ${reason}`;
    throw refusal(this.code, this.name, `${this.name} ${what}. ${rightForm}.`);
  }

  /** Runs a native parser, which throws the bare reason. */
  parsed<T>(parse: () => T, rightForm: string): T {
    try {
      return parse();
    } catch (error) {
      return this.refuse(reasonOf(error), rightForm);
    }
  }

  or<T, Default>(fallback: Default, read: (given: Given) => T): T | Default {
    return this.absent ? fallback : read(this);
  }

  /** Another value from the same place. */
  part(suffix: string, value: unknown): Given {
    return new Given(this.name + suffix, value, this.code, this.secret);
  }
}

/** A value that was passed to a method, or on the command line. */
export const argument = (name: string, value: unknown): Given =>
  new Given(name, value, "ERR_RATE_LIMIT_INVALID_ARGUMENT");

/** What a user's function has returned. */
export const resultOf = (name: string, value: unknown): Given =>
  new Given(name, value, "ERR_RATE_LIMIT_BAD_RESULT");

/** Cooper swallows what a file throws while it loads, so a bad option goes to stderr too. */
function refusal(code: ErrorCode, option: string, message: string): RateLimitError {
  const error = new RateLimitError(code, message);
  error.option = option;
  if (code.endsWith("_OPTION")) toStderr(code, message);
  return error;
}

export interface Shape<Name extends string> {
  names: readonly Name[];
  example: string;
  /** What to say for options that other libraries have. */
  hints?: Readonly<Record<string, string>>;
  secrets?: readonly Name[];
}

/** An object's options, after refusing any that is unknown. A nameless `given` is a function's own options. */
export function fields<Name extends string>(given: Given, shape: Shape<Name>): Record<Name, Given> {
  const { value, name: owner } = given;
  if (typeof value !== "object" || value === null || Array.isArray(value)) {
    return given.part(owner ? "" : "options", value).refuse("it is not an object", `Write ${shape.example}`);
  }
  const path = (name: string): string => (owner ? `${owner}.${name}` : name);
  const names: readonly string[] = shape.names;
  const stranger = Object.keys(value).find((name) => !names.includes(name));
  if (stranger !== undefined) {
    const plain = (name: string): string => name.toLowerCase().replace(/[-_]/g, "");
    const near = names.find((name) => plain(name) === plain(stranger));
    const hint = shape.hints && Object.hasOwn(shape.hints, stranger) ? shape.hints[stranger] : near;
    const advice = hint ? `Use ${hint}` : `The options are ${names.join(", ")}`;
    const code = given.code.endsWith("_OPTION") ? "ERR_RATE_LIMIT_UNKNOWN_OPTION" : given.code;
    throw refusal(code, path(stranger), `${shown(path(stranger))} is not an option. ${advice}.`);
  }
  const field = (name: Name): Given =>
    new Given(
      path(name),
      Reflect.get(value, name),
      given.code,
      given.secret || shape.secrets?.includes(name),
    );
  return Object.fromEntries(shape.names.map((name) => [name, field(name)])) as Record<Name, Given>;
}

export function isWhole(value: unknown, most = LARGEST_WHOLE): value is number {
  return Number.isInteger(value) && (value as number) >= 0 && (value as number) <= most;
}

export function whole(given: Given, example: number | string, least = 0, most = LARGEST_WHOLE): number {
  const { value } = given;
  const digits = typeof value === "string" && /^\s*\d+(_\d{3})*\s*$/.test(value);
  const number = digits || typeof value === "bigint" ? Number(String(value).replaceAll("_", "")) : value;
  if (isWhole(number, most) && number >= least) return number;
  const hint = number === Number.POSITIVE_INFINITY ? ", or use skip for clients with no limit" : "";
  return given.refuse(
    `it is not a whole number from ${least} to ${most}`,
    `Write one such as ${example}${hint}`,
  );
}

/** `advice` goes before the right form. */
export function duration(given: Given, shortest: string, longest: string, advice = ""): number {
  const { value } = given;
  const rightForm = `${advice}${advice ? "Otherwise write" : "Write"} a number with a unit, such as "500ms", "10s", "1m", "1h" or "30d"`;
  if (typeof value !== "string") {
    return given.refuse(typeof value === "number" ? "a number has no unit" : "it is not a string", rightForm);
  }
  const span = given.parsed(() => native.parseDuration(value), rightForm);
  if (span >= native.parseDuration(shortest) && span <= native.parseDuration(longest)) return span;
  return given.refuse(
    `it is not from ${shortest} to ${longest}`,
    `${advice}${advice ? "Otherwise write" : "Write"} one in that range, such as "${longest}"`,
  );
}

/** Case, spaces and the separator do not matter: `"Token_Bucket"` and `"tokenBucket"` are `"token-bucket"`. */
export function choice<Word extends string>(given: Given, words: readonly Word[], also = ""): Word {
  const plain = (text: string): string => text.toLowerCase().replace(/[-_\s]/g, "");
  const { value } = given;
  const word = typeof value === "string" ? words.find((word) => plain(word) === plain(value)) : undefined;
  return word ?? given.refuse("that is not a choice", `Write ${words.map(shown).join(" or ")}${also}`);
}

export function flag(given: Given): boolean {
  const { value } = given;
  const word = typeof value === "string" ? value.trim().toLowerCase() : value;
  if (word === true || word === "true") return true;
  return word === false || word === "false"
    ? false
    : given.refuse("it is not a boolean", "Write true or false");
}

export function text(given: Given, example: string): string {
  return typeof given.value === "string"
    ? given.value
    : given.refuse("it is not a string", `Write ${example}`);
}

/** A name or a prefix: trimmed, on one line, and not empty. */
export function label(given: Given, example: string): string {
  const trimmed = text(given, example).trim();
  if (/^\P{C}{1,128}$/u.test(trimmed)) return trimmed;
  return given.refuse("it is not 1 to 128 printable characters", `Write ${example}`);
}

/** A list, or a string with commas between its items, as an environment variable holds one. */
export function list(given: Given, example: string): Given[] {
  const { value } = given;
  const items = typeof value === "string" ? value.split(",").filter((item) => item.trim()) : value;
  if (!Array.isArray(items) || items.length === 0)
    return given.refuse("it lists nothing", `Write ${example}`);
  return Array.from(items, (item, place) => given.part(`[${place}]`, item));
}

export function callback<F>(given: Given, example: string): F {
  return typeof given.value === "function"
    ? (given.value as F)
    : given.refuse("it is not a function", `Write ${example}`);
}
