// From the command line's flags to a store's options.
import { readFileSync } from "node:fs";
import type { parseArgs } from "node:util";
import { urlFromEnvironment } from "../options/store.js";
import type { RedisStoreOptions, TlsOptions } from "../types.js";
import { UsageError } from "./report.js";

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

export function storeOptions(flags: Flags): RedisStoreOptions {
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
