// The client's address, for code that has headers and no request.

import { Sampler } from "../common/sampler.js";
import { exactAddress } from "../limiter/address.js";
import { argument, fields } from "../options/read.js";
import type { RateLimitConfig } from "../types.js";
import { clientAddress, type Origin } from "./address.js";
import { audit } from "./audit.js";
import { readIpHeader, readTrust } from "./options.js";

export type ClientIpOptions = Pick<RateLimitConfig, "trustProxy" | "ipHeader">;

type HeaderList = { get(name: string): string | null | undefined };

const origin: Origin<HeaderList> = {
  peer: () => null,
  header: (headers, name) => headers.get(name) ?? undefined,
};

const NO_ADDRESS_REMEDY =
  'clientIp found no address in some requests, and all those are "unknown". Put a proxy in front, and give clientIp ' +
  "trustProxy, or ipHeader if the proxy overwrites that header.";

const audits = new Sampler();

/** The address that a middleware with these options would count, or `"unknown"`. Pass it on as `{ ip }`. */
export function clientIp(headers: HeaderList, options: ClientIpOptions): string {
  if (typeof headers?.get !== "function")
    argument("headers", headers).refuse(
      "it is not a Headers",
      "Write request.headers, or under Next await headers()",
    );
  const { trustProxy, ipHeader } = fields(argument("", options ?? {}), {
    names: ["trustProxy", "ipHeader"],
    example: "{ trustProxy: 1 }",
  });
  const rules = {
    trust: trustProxy.or(undefined, readTrust),
    ipHeader: ipHeader.or(undefined, readIpHeader),
  };
  const address = clientAddress(origin, headers, rules);
  if (audits.isDue()) audit(origin, headers, address, rules, NO_ADDRESS_REMEDY);
  return exactAddress(address);
}
