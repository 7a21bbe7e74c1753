// From the command line's flags, or the record that `run` keeps, to a store's options.
import { readFileSync } from "node:fs";
import type { parseArgs } from "node:util";
import { UsageError } from "../common/command.js";
import { unavailable } from "../common/errors.js";
import { urlFromEnvironment } from "../options/store.js";
import { type RunRecord, readRecord } from "../run/record.js";
import type { Backend } from "../store/backend.js";
import { type Handle, handleOf, openRedisStore } from "../store/store.js";
import type { RedisStoreOptions, TlsOptions } from "../types.js";

export const FLAGS = {
  url: { type: "string", multiple: true },
  sentinel: { type: "string" },
  sharded: { type: "boolean" },
  prefix: { type: "string" },
  username: { type: "string" },
  tls: { type: "boolean" },
  insecure: { type: "boolean" },
  servername: { type: "string" },
  ca: { type: "string" },
  cert: { type: "string" },
  key: { type: "string" },
} as const;

export type Flags = ReturnType<typeof parseArgs<{ options: typeof FLAGS }>>["values"];

/** A fault's remedy names the library's options. */
export function withFlagNames(message: string): string {
  return message
    .replace("tls.rejectUnauthorized: false", "--insecure")
    .replace(/\btls\.(?=ca|cert|key|servername)/g, "--");
}

function tlsOptions({ tls, insecure, servername, ca, cert, key }: Flags): TlsOptions | undefined {
  if ((tls ?? insecure ?? servername ?? ca ?? cert ?? key) === undefined) return undefined;
  const read = (file: string | undefined): Buffer | undefined =>
    file === undefined ? undefined : readFileSync(file);
  return { ca: read(ca), cert: read(cert), key: read(key), servername, rejectUnauthorized: !insecure };
}

/** Whether the user has said where Redis is. The record of `run` is then not used. */
export const namesRedis = (flags: Flags): boolean =>
  flags.url !== undefined || urlFromEnvironment() !== undefined;

type Recorded = Flags & { url: string[]; prefix: string; lacksPassword: boolean };

/** Each different Redis of a running app, as flags. The user's own flags win, and `--prefix` chooses among several. */
export function recordedTargets({ stores }: RunRecord, flags: Flags): Recorded[] {
  const chosen = stores.filter(({ prefix }) => prefix === flags.prefix);
  const targets = (chosen.length > 0 ? chosen : stores).map(({ tls, needsPassword, ...store }) => ({
    ...store,
    ...(tls && { tls }),
    lacksPassword: needsPassword && !process.env.REDISCLI_AUTH,
    ...flags,
  }));
  return [...new Map(targets.map((target) => [describe(target), target])).values()];
}

export const describe = ({ url, prefix }: Recorded): string => `${url.join(", ")} with the prefix ${prefix}`;

export const passwordAdvice = (target: Recorded): string =>
  `The app's Redis at ${target.url.join(", ")} has a password, which run does not record. Set REDISCLI_AUTH to it.`;

/** The Redis of the app that `run` serves from the working folder. */
function fromRecord(flags: Flags): Flags {
  const record = readRecord(".");
  if (record === undefined)
    throw new UsageError(
      "No Redis was found. Give --url, set COOPER_VALKEY_URL, or use the folder of an app that cooper-rate-limit run is serving.",
    );
  if (!record.running)
    throw unavailable(
      "The app in this folder is no longer running. Start it with cooper-rate-limit run, or give --url.",
    );
  const targets = recordedTargets(record, flags);
  const [target] = targets;
  if (target === undefined)
    throw unavailable(
      record.ready
        ? "The app in this folder counts in its own memory, which no command can reach. Start it with COOPER_VALKEY_URL set."
        : "The app in this folder is still starting. Try again in a moment.",
    );
  if (targets.length > 1)
    throw new UsageError(
      `The app has several stores: ${targets.map(describe).join("; ")}. Choose one with --prefix or --url.`,
    );
  if (target.lacksPassword) throw unavailable(passwordAdvice(target));
  return target;
}

export function storeOptions(given: Flags): RedisStoreOptions {
  const flags = namesRedis(given) ? given : fromRecord(given);
  const { url = [], sentinel, sharded, prefix, username } = flags;
  if (url.some((each) => each.trim() === "")) throw new UsageError("--url is empty.");
  const first = String(url[0] ?? urlFromEnvironment()?.value).replace(/^.*?:\/\//, "");
  const inUrl = sentinel === undefined && /:.+@|[?&]password=./.test(first);
  const where = url.length > 1 ? { cluster: url } : { url: url[0] };
  return {
    ...(sentinel === undefined ? where : { sentinel: { name: sentinel, nodes: url } }),
    sharded,
    prefix,
    username,
    password: inUrl ? undefined : process.env.REDISCLI_AUTH,
    tls: tlsOptions(flags),
    // A person can wait longer than a request can, and may be further from Redis.
    timeout: "3s",
    // Its own reads are no traffic, and show the counters as they are.
    rules: false,
    activity: false,
  };
}

export const backendAt = (options: RedisStoreOptions): Backend =>
  (handleOf(openRedisStore(options)) as Handle).backend;
