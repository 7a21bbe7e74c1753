// Which of the addresses that come with a request is the client's. Rust reads the address itself.
import parseForwarded from "forwarded-parse";
import { RateLimitError, tooLarge } from "../common/errors.js";
import { MOST_HOPS, type Trust } from "./options.js";

/** What a framework knows of where its requests come from. */
export interface Origin<Req> {
  /** The socket's address. `null` where the host never shows one. */
  peer(req: Req): string | null | undefined;
  /** `name` is in lower case. */
  header(req: Req, name: string): string | undefined;
  /** What the host calls a client of which it knows nothing. */
  placeholder?(req: Req): string | undefined;
  /** The client's address by the framework's own proxy settings. */
  ip?(req: Req): string | undefined;
  /** Whether those settings believe whatever a client writes. */
  trustsAll?(req: Req): boolean;
}

export interface AddressRules {
  trust: Trust | undefined;
  ipHeader: string | undefined;
}

export const HIDDEN_SOCKET =
  "this host shows no socket, so nothing can tell whether ipHeader came from those ranges";

const LONGEST_HEADER = 65_536;
const COMMA = 0x2c;

/**
 * Walks `X-Forwarded-For` from the right, past each trusted proxy. Only the right end can be believed,
 * since a client writes what it likes on the left.
 *
 * `peer` is the socket's address, or `null` where the host hides it, and then it counts as trusted.
 */
function walkForwardedFor(trust: Trust, peer: string | null, forwardedFor: string | undefined): string {
  let address = peer ?? "";
  if (forwardedFor === undefined) return address;
  let end = forwardedFor.length;
  for (let hop = 0; hop < MOST_HOPS && end >= 0; hop++) {
    const trusted =
      typeof trust === "number" ? hop < trust : (hop === 0 && peer === null) || trust.contains(address);
    if (!trusted) break;
    if (end > LONGEST_HEADER) throw tooLarge("X-Forwarded-For", LONGEST_HEADER);
    // `lastIndexOf` is a call out of compiled code, which costs more than this short walk.
    let comma = end - 1;
    while (comma >= 0 && forwardedFor.charCodeAt(comma) !== COMMA) comma--;
    address = forwardedFor.slice(comma + 1, end);
    end = comma;
  }
  return address;
}

/** The rightmost of a list. Only that entry is parsed, so a client cannot spoil it from the left. */
function addressIn(name: string, value: string): string {
  if (value.length > LONGEST_HEADER) throw tooLarge("The header of ipHeader", LONGEST_HEADER);
  const last = value.slice(value.lastIndexOf(",") + 1).trim();
  if (name !== "forwarded") return last;
  try {
    return parseForwarded(last)[0]?.for ?? last;
  } catch {
    return last;
  }
}

/** As text, which may be no address at all. */
export function clientAddress<Req>(origin: Origin<Req>, req: Req, { trust, ipHeader }: AddressRules): string {
  const named = ipHeader && origin.header(req, ipHeader);
  if (named) {
    const peer = origin.peer(req);
    if (typeof trust === "object" && peer === null)
      throw new RateLimitError(
        "ERR_RATE_LIMIT_INVALID_OPTION",
        `trustProxy lists ranges, but ${HIDDEN_SOCKET}. Leave one out.`,
      );
    if (typeof trust !== "object" || trust.contains(peer ?? "")) return addressIn(ipHeader, named);
  }
  if (trust === undefined) return origin.ip?.(req) ?? origin.peer(req) ?? "";
  const peer = origin.peer(req);
  const chain = origin.header(req, "x-forwarded-for") ?? origin.placeholder?.(req);
  return walkForwardedFor(trust, peer === undefined ? "" : peer, chain);
}
