// Describes the app's Redis stores for the record, without their passwords.
import { unescape as percentDecode } from "node:querystring";
import { type RedisSettings, readRedisOptions, urlFromEnvironment } from "../options/store.js";
import { onConnection } from "../store/store.js";
import type { RecordedStore } from "./record.js";

/** An app that opens a store for each tenant must not grow the record without end. */
const MOST_STORES = 16;

/** It is not parsed as a URL, since a store also takes a bare host, and a password with any character in it. */
function withoutLogin(url: string): { url: string; username: string | undefined; hasPassword: boolean } {
  const [, scheme = "", login = "", address = "", query = ""] =
    /^(\w+:\/\/)?(?:(.*)@)?([^?]*)(.*)$/s.exec(url) ?? [];
  const options = new URLSearchParams(query);
  const hasPassword = login !== "" || options.has("password");
  options.delete("password");
  const [, username] = /^([^:]+):/.exec(login) ?? [];
  return {
    url: `${scheme}${address}${options.size > 0 ? `?${options}` : ""}`,
    username: username && percentDecode(username),
    hasPassword,
  };
}

function describe({ json, password, prefix, sharded }: RedisSettings): RecordedStore {
  const settings: {
    urls: string[];
    topology: { sentinel?: string };
    username?: string;
    password?: string;
    tls?: object;
  } = JSON.parse(json);
  const servers = settings.urls.map(withoutLogin);
  return {
    url: servers.map(({ url }) => url),
    sentinel: settings.topology.sentinel,
    prefix,
    username: settings.username ?? servers[0]?.username,
    sharded,
    tls: Boolean(settings.tls),
    needsPassword: Boolean(password ?? settings.password) || servers.some(({ hasPassword }) => hasPassword),
  };
}

/** Calls `record` now if Cooper's variables name a Redis, and then whenever the app opens another. */
export function watchStores(record: (stores: RecordedStore[]) => void): void {
  if (urlFromEnvironment()) record([describe(readRedisOptions(undefined))]);
  const opened = new Map<string, RecordedStore>();
  onConnection((settings) => {
    const store = describe(settings);
    const id = JSON.stringify(store);
    if (!opened.has(id) && opened.size < MOST_STORES) record([...opened.set(id, store).values()]);
  });
}
