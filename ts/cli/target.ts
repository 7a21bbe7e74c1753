// From the command line's flags to a store's options.
import { readFileSync } from "node:fs";
import { urlFromEnvironment } from "../options/store.js";
import type { RedisStoreOptions } from "../types.js";
import { UsageError } from "./report.js";

export const FLAGS = {
  url: { type: "string", multiple: true },
  sentinel: { type: "string" },
  prefix: { type: "string" },
  username: { type: "string" },
  ca: { type: "string" },
  cert: { type: "string" },
  key: { type: "string" },
} as const;

export type Flags = { [Flag in keyof typeof FLAGS]?: (Flag extends "url" ? string[] : string) | undefined };

export function storeOptions({
  url = [],
  sentinel,
  prefix,
  username,
  ca,
  cert,
  key,
}: Flags): RedisStoreOptions {
  const read = (file: string | undefined): Buffer | undefined =>
    file === undefined ? undefined : readFileSync(file);
  if (url.some((each) => each.trim() === "")) throw new UsageError("--url is empty.");
  const inUrl =
    sentinel === undefined &&
    /:.+@/.test(String(url[0] ?? urlFromEnvironment()?.value).replace(/^.*?:\/\//, ""));
  const where = url.length > 1 ? { cluster: url } : { url: url[0] };
  return {
    ...(sentinel === undefined ? where : { sentinel: { name: sentinel, nodes: url } }),
    prefix,
    username,
    password: inUrl ? undefined : process.env.REDISCLI_AUTH,
    tls: (ca ?? cert ?? key) === undefined ? undefined : { ca: read(ca), cert: read(cert), key: read(key) },
    // A person can wait longer than a request can, and may be further from Redis.
    timeout: "3s",
  };
}
