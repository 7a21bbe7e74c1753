// Which entry of a request's chain of addresses is the client. Rust reads the entry itself.
import { tooLarge } from "../errors.js";
import { MOST_HOPS, type Trust } from "../options/request.js";

const LONGEST_HEADER = 65_536;
const COMMA = 0x2c;

/**
 * Walks `X-Forwarded-For` from the right, past each trusted proxy. Only the right end can be believed,
 * since a client writes what it likes on the left.
 *
 * `peer` is the socket's address, or `null` where the host hides it, and then it counts as trusted.
 */
export function clientAddress(trust: Trust, peer: string | null, forwardedFor: string | undefined): string {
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
