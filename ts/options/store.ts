// A store's options, checked once.
import { native } from "../native.js";
import { duration, fields, flag, Given, label, list, text, whole } from "./read.js";

export const DEFAULT_MAX_KEYS = 1_000_000;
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
  given.parsed(() => native.checkUrl(url), `Write ${URL_FORM}`);
  return url;
}

function readPem(given: Given): string {
  const pem = (part: unknown): string =>
    part instanceof Uint8Array ? Buffer.from(part).toString() : text(given.part("", part), "PEM text");
  // An environment variable often holds a certificate with its line breaks spelled out.
  return [given.value].flat().map(pem).join("\n").replaceAll("\\n", "\n");
}

function readTls(given: Given): object | undefined {
  if (typeof given.value !== "object") return flag(given) ? {} : undefined;
  const { ca, cert, key } = fields(given, { names: ["ca", "cert", "key"], example: "tls: { ca }" });
  return {
    ca: ca.or(undefined, readPem),
    cert: cert.or(undefined, readPem),
    key: key.or(undefined, readPem),
  };
}

function readPrefix(given: Given): string {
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

/** The JSON that Rust takes. Equal options give equal text. */
export function readRedisOptions(value: unknown): string {
  const bare = typeof value === "string" || value instanceof URL;
  const options = fields(new Given("", bare ? { url: value } : (value ?? {})), {
    names: ["url", "cluster", "sentinel", "username", "password", "tls", "prefix", "timeout", "hashKeys"],
    secrets: ["url", "cluster", "sentinel", "username", "password", "tls"],
    example: `redisStore(${URL_FORM})`,
    hints: {
      host: `url: ${URL_FORM}`,
      port: `url: ${URL_FORM}`,
      db: `url: ${URL_FORM}`,
      keyPrefix: "prefix",
    },
  });
  const credential = (given: Given): string | undefined => text(given, "a string") || undefined;
  const json = JSON.stringify({
    ...readAddresses(options),
    username: options.username.or(undefined, credential),
    password: options.password.or(undefined, credential),
    tls: options.tls.or(undefined, readTls),
    prefix: options.prefix.or("cooper:rl", readPrefix),
    timeout: options.timeout.or(250, (given) => duration(given, "10ms", "25s")),
    hashKeys: options.hashKeys.or(true, flag),
  });
  const suspect = options.tls.absent ? options.password : options.tls;
  suspect.parsed(() => native.checkRedisOptions(json), "Give tls the contents of PEM files, not their paths");
  return json;
}

export function readMaxKeys(value: unknown): number {
  const { maxKeys } = fields(new Given("", value ?? {}), {
    names: ["maxKeys"],
    example: "{ maxKeys: 100000 }",
  });
  return maxKeys.or(DEFAULT_MAX_KEYS, (given) => whole(given, DEFAULT_MAX_KEYS, 1, 100_000_000));
}
