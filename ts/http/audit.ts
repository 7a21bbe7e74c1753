// Warns of a set-up that limits nobody, or everybody as one. Clients choose their headers, so no value is shown.

import { native } from "../binary/native.js";
import { warnOnce } from "../common/errors.js";
import { warnIfNoAddress } from "../limiter/address.js";
import type { AddressRules, Origin } from "./address.js";
import { NAMED_RANGES } from "./options.js";

/** Where proxies and CDNs put the client's address, other than in X-Forwarded-For. */
const ADDRESS_HEADERS = [
  "cf-connecting-ip",
  "true-client-ip",
  "fastly-client-ip",
  "fly-client-ip",
  "x-azure-clientip",
  "cloudfront-viewer-address",
  "x-envoy-external-address",
  "x-real-ip",
  "x-client-ip",
  "forwarded",
];

const PRIVATE = new native.Ranges([...NAMED_RANGES.values()].flat());

/** The request is counted by its socket, or by no address. True if it has a header that names the client. */
function warnIfIgnored<Req>(origin: Origin<Req>, req: Req, { trust, ipHeader }: AddressRules): boolean {
  if (trust === 0) return false;
  const isNamed = ipHeader !== undefined && Boolean(origin.header(req, ipHeader));
  if (isNamed || origin.header(req, "x-forwarded-for")) {
    const peer = origin.peer(req) ?? "";
    // Outside the ranges and on a public address, the sender is more likely a client that tries its luck.
    const isUntrusted =
      typeof trust === "object"
        ? !trust.contains(peer) && PRIVATE.contains(peer)
        : trust === undefined && !isNamed;
    if (peer === "" || !isUntrusted) return false;
    warnOnce(
      "WARN_RATE_LIMIT_UNTRUSTED_PROXY",
      "A forwarded address is ignored, since its proxy is not trusted. Behind a proxy all clients then share one " +
        "budget: set trustProxy to the number of proxies or to their ranges, or to 0 if there is none.",
    );
    return true;
  }
  const name = ADDRESS_HEADERS.find((name) => origin.header(req, name));
  if (name === undefined) return false;
  warnOnce(
    "WARN_RATE_LIMIT_IGNORED_HEADER",
    `The ${name} header is ignored, so behind a proxy all clients share one budget. Set ipHeader: "${name}", which ` +
      "is safe only if your proxy overwrites that header. If there is no proxy, set trustProxy: 0.",
  );
  return true;
}

/** `noAddress` is the host's own remedy for a request that has none. */
export function audit<Req>(
  origin: Origin<Req>,
  req: Req,
  address: string,
  rules: AddressRules,
  noAddress: string,
): void {
  const isNamed = rules.ipHeader !== undefined && origin.header(req, rules.ipHeader) !== undefined;
  if (rules.trust === undefined && !isNamed && origin.trustsAll?.(req)) {
    warnOnce(
      "WARN_RATE_LIMIT_TRUSTS_ALL",
      "The app trusts every proxy, so a client picks its own address with X-Forwarded-For, and is not limited. Set " +
        "the app's proxy setting to your proxies' ranges, or rateLimit's trustProxy to the number of proxies.",
    );
  }
  const isMissing =
    address === "" ||
    (address === origin.placeholder?.(req) && !isNamed && !origin.header(req, "x-forwarded-for"));
  if ((isMissing || address === origin.peer(req)) && warnIfIgnored(origin, req, rules)) return;
  if (isMissing) warnOnce("WARN_RATE_LIMIT_NO_ADDRESS", noAddress);
  else warnIfNoAddress(address);
}
