// Reads --to, --port and --host.
import { lookup } from "node:dns/promises";
import { networkInterfaces } from "node:os";
import { UsageError } from "../common/command.js";
import { shown } from "../common/errors.js";

export interface FrontFlags {
  to?: string | undefined;
  port?: string | undefined;
  host?: string | undefined;
}

/** Where Cooper listens. An IPv6 `hostname` has no brackets. */
export interface Upstream {
  protocol: "http:" | "https:";
  hostname: string;
  port: number;
}

export interface FrontSettings {
  target: Upstream;
  port: number;
  /** Every interface when undefined. */
  host: string | undefined;
  /** Sent to Cooper with every request, in place of any that a client sent. */
  secret?: string;
}

const WILDCARDS = ["0.0.0.0", "::"];

const unbracketed = (host: string): string => host.replace(/^\[(.*)\]$/, "$1");

export function urlOf({ protocol, hostname, port }: Upstream): string {
  return `${protocol}//${hostname.includes(":") ? `[${hostname}]` : hostname}:${port}`;
}

function readTarget(to: string | undefined): Upstream {
  if (!to) throw new UsageError("front needs --to, with Cooper's port or URL, such as --to 4000.");
  const address = to.replace(/^:?(\d+)$/, "127.0.0.1:$1");
  const text = /^[^/]+:\d+\/?$/.test(address) ? `http://${address}` : address;
  const url = /^https?:\/\//i.test(text) && URL.canParse(text) ? new URL(text) : undefined;
  if (!url || url.port === "0") {
    throw new UsageError(
      `--to takes a port from 1 to 65535, host:port, or an http or https URL, and was given ${shown(to)}.`,
    );
  }
  if (url.href !== `${url.origin}/`)
    throw new UsageError("--to takes a host and a port only, with no path, query, user or password.");
  const protocol = url.protocol === "https:" ? "https:" : "http:";
  const hostname = unbracketed(url.hostname);
  return {
    protocol,
    // Servers print a wildcard as their address, but not every system can connect to one.
    hostname: WILDCARDS.includes(hostname) ? "localhost" : hostname,
    port: Number(url.port || (protocol === "https:" ? 443 : 80)),
  };
}

export function readPort(port: string | undefined): number {
  if (port === undefined)
    throw new UsageError("front needs --port, where clients will connect, such as --port 8080.");
  const number = Number(/^:?(\d+)$/.exec(port)?.[1]);
  if (number <= 65_535) return number;
  throw new UsageError(
    `--port takes a number from 0 to 65535, and was given ${shown(port)}. An address goes in --host.`,
  );
}

export function readHost(host: string | undefined): string | undefined {
  // An unset shell variable must not open the front on every interface.
  if (host === "") throw new UsageError("--host is empty. Leave it out to listen on every interface.");
  return host && unbracketed(host);
}

/** A name that does not resolve has none. Cooper's may start to resolve later, as a container's does. */
async function addressesOf(host: string): Promise<string[]> {
  const found = await lookup(host, { all: true }).catch(() => []);
  return found.map(({ address }) => address);
}

function isThisMachine(address: string): boolean {
  const interfaces = Object.values(networkInterfaces()).flat();
  return address.startsWith("127.") || interfaces.some((own) => own?.address === address);
}

async function pointsAtItself({ target, port, host }: FrontSettings): Promise<boolean> {
  if (target.port !== port) return false;
  const targets = await addressesOf(target.hostname);
  if (host === undefined || WILDCARDS.includes(host)) return targets.some(isThisMachine);
  return (await addressesOf(host)).some((address) => targets.includes(address));
}

export async function readFlags(flags: FrontFlags): Promise<FrontSettings> {
  const settings = {
    target: readTarget(flags.to?.trim()),
    port: readPort(flags.port?.trim()),
    host: readHost(flags.host?.trim()),
  };
  if (await pointsAtItself(settings))
    throw new UsageError("--to is the front's own address. Give --port another port than Cooper's.");
  return settings;
}
