// A store's options, checked once.

import { types } from "node:util";
import { native } from "../binary/native.js";
import { report, shown } from "../common/errors.js";
import type { PasswordFunction } from "../common/password.js";
import {
  argument,
  callback,
  duration,
  fields,
  flag,
  Given,
  label,
  list,
  resultOf,
  text,
  whole,
} from "./read.js";
import { readTls, runtimeRoots } from "./tls.js";

export const DEFAULT_MAX_KEYS = 1_000_000;
export const DEFAULT_TIMEOUT_MS = 250;
const DEFAULT_PREFIX = "cooper:rl";
const URL_VARIABLES = ["COOPER_VALKEY_URL", "COOPER_CACHE_URL"] as const;
const URL_FORM = '"redis://user:password@host:6379/0"';

const isBlank = (value: unknown): boolean =>
  typeof value === "string" ? value.trim() === "" : value == null;

/** The first of Cooper's variables that is set and not empty. */
export function urlFromEnvironment(): Given | undefined {
  const name = URL_VARIABLES.find((name) => !isBlank(process.env[name]));
  return name && new Given(name, process.env[name], undefined, true);
}

function readUrl(given: Given): string {
  const url = given.value instanceof URL ? given.value.href : text(given, URL_FORM).trim();
  // The system's resolver would read "6379" as the address 0.0.24.235.
  if (/^\d+$/.test(url)) given.refuse("it is a port with no host", `Write ${URL_FORM}`);
  given.parsed(() => native.checkUrl(url), `Write ${URL_FORM}`);
  return url;
}

export function readTimeout(given: Given): number {
  return duration(given, "10ms", "25s");
}

export function readPrefix(given: Given): string {
  const prefix = label(given, 'prefix: "shop:rl"').replace(/:+$/, "");
  if (/^[^{}]+$/.test(prefix)) return prefix;
  return given.refuse("it is empty, or has braces, which would make a hash tag", 'Write prefix: "shop:rl"');
}

function readAddresses(options: Record<"url" | "cluster" | "sentinel", Given>): object {
  const [first, second] = [options.sentinel, options.cluster, options.url].filter(
    (given) => !isBlank(given.value),
  );
  if (first && second) second.refuse(`${first.name} is set too`, "Give one of url, cluster and sentinel");
  const urls = (given: Given): string[] => list(given, '["host-1:6379", "host-2:6379"]').map(readUrl);
  if (first === options.cluster) return { topology: "cluster", urls: urls(first) };
  if (first === options.sentinel) {
    const example = 'sentinel: { name: "mymaster", nodes: ["host-1:26379"] }';
    const { name, nodes } = fields(first, { names: ["name", "nodes"], example });
    return { topology: { sentinel: label(name, example) }, urls: urls(nodes) };
  }
  const url = first ?? urlFromEnvironment();
  if (url) return { topology: "single", urls: [readUrl(url)] };
  return options.url.part("", undefined).refuse("", `Write ${URL_FORM}, or set ${URL_VARIABLES[0]}`);
}

/** All that a store knows of a ledger. Both texts are JSON, which src/ledger.rs describes. */
export interface LedgerWriter {
  record(batch: string): Promise<string>;
}

/** `prefix` and `hashKeys` name its accounts. */
export interface LedgerSettings {
  ledger: LedgerWriter;
  prefix: string;
  hashKeys: boolean;
}

function readLedger(given: Given): LedgerWriter {
  const ledger = given.value as LedgerWriter;
  if (typeof ledger.record === "function") return ledger;
  return given.refuse("it is not a ledger", 'Give postgresLedger(pool), from "cooper-rate-limit/postgres"');
}

export interface RedisSettings {
  /** What Rust takes. Equal options give equal text. */
  json: string;
  password: PasswordFunction | undefined;
  sharded: boolean;
  prefix: string;
  hashKeys: boolean;
  rules: boolean;
  activity: boolean;
  ledger: LedgerSettings | undefined;
}

export function readRedisOptions(value: unknown): RedisSettings {
  const bare = typeof value === "string" || value instanceof URL;
  const options = fields(new Given("", bare ? { url: value } : (value ?? {})), {
    names: [
      "url",
      "cluster",
      "sentinel",
      "username",
      "password",
      "tls",
      "prefix",
      "timeout",
      "hashKeys",
      "sharded",
      "rules",
      "activity",
      "ledger",
    ],
    secrets: ["url", "cluster", "sentinel", "username", "password", "tls", "ledger"],
    example: `redisStore(${URL_FORM})`,
    hints: {
      host: `url: ${URL_FORM}`,
      port: `url: ${URL_FORM}`,
      db: `url: ${URL_FORM}`,
      keyPrefix: "prefix",
    },
  });
  const credential = (given: Given): string | undefined => text(given, "a string") || undefined;
  const { value: given } = options.password;
  const password = typeof given === "function" ? (given as PasswordFunction) : undefined;
  const settings = {
    ...readAddresses(options),
    username: options.username.or(undefined, credential),
    password: password ? undefined : options.password.or(undefined, credential),
    tls: options.tls.or(undefined, readTls),
    prefix: options.prefix.or(DEFAULT_PREFIX, readPrefix),
    timeout: options.timeout.or(DEFAULT_TIMEOUT_MS, readTimeout),
    hashKeys: options.hashKeys.or(true, flag),
    sharded: options.sharded.or(false, flag),
    rules: options.rules.or(true, flag),
    activity: options.activity.or(true, flag),
  };
  const suspect = [options.tls, options.password].find((given) => !given.absent) ?? options.url.part("", "");
  const rightForm = "Give tls a host to connect to, and the contents of PEM files, not their paths";
  const needsRoots = suspect.parsed(() => native.checkRedisOptions(JSON.stringify(settings)), rightForm);
  const json = JSON.stringify(needsRoots ? { ...settings, runtimeRoots: runtimeRoots() } : settings);
  const { sharded, prefix, hashKeys, rules, activity } = settings;
  const ledger = options.ledger.or(undefined, (given) => ({ ledger: readLedger(given), prefix, hashKeys }));
  return { json, password, sharded, prefix, hashKeys, rules, activity, ledger };
}

export interface MemorySettings {
  maxKeys: number;
  clock?: (() => number) | undefined;
  ledger?: LedgerSettings | undefined;
}

/** Far enough for any test, and within the six bytes that the memory store keeps a time in. */
const LATEST_TIME = 2 ** 46;

function readClock(given: Given): () => number {
  const clock = callback<() => unknown>(given, "clock: () => Date.now()");
  return () => {
    const result = clock();
    const time = typeof result === "number" || types.isDate(result) ? Math.floor(Number(result)) : Number.NaN;
    if (time >= 0 && time <= LATEST_TIME) return time;
    return resultOf(given.name, result).refuse("it is not a time", "Return epoch milliseconds");
  };
}

export function readMemoryOptions(value: unknown): MemorySettings {
  const { maxKeys, clock, ledger, hashKeys } = fields(new Given("", value ?? {}), {
    names: ["maxKeys", "clock", "ledger", "hashKeys"],
    secrets: ["ledger"],
    example: "{ maxKeys: 100000 }",
  });
  if (ledger.absent && !hashKeys.absent)
    hashKeys.refuse("in memory it says only how a ledger names clients", "Leave it out, or give a ledger");
  return {
    maxKeys: maxKeys.or(DEFAULT_MAX_KEYS, (given) => whole(given, DEFAULT_MAX_KEYS, 1, 100_000_000)),
    clock: clock.or(undefined, readClock),
    ledger: ledger.or(undefined, (given) => ({
      ledger: readLedger(given),
      prefix: DEFAULT_PREFIX,
      hashKeys: hashKeys.or(true, flag),
    })),
  };
}

/**
 * The `drain` in what `close` was given. Anything else is passed over, since `close` may be a listener that gets a
 * signal's name or a test's context.
 */
export function readDrain(options: unknown): number {
  if (typeof options === "string" && /^\s*\d/.test(options))
    argument("options", options).refuse("it is not an object", 'Write close({ drain: "20s" })');
  const [only, ...others] = Object.keys(options?.constructor === Object ? options : {});
  if (only !== undefined && only !== "drain" && others.length === 0)
    report(
      "ERR_RATE_LIMIT_UNKNOWN_OPTION",
      `close has no option ${shown(only)}, and went on without it. Use drain: "20s".`,
    );
  const drain = argument("drain", (options as { drain?: unknown } | null | undefined)?.drain);
  return drain.or(0, (given) => duration(given, "0ms", "24d"));
}
