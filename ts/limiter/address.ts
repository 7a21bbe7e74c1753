// A client's address as a key. All clients without a valid address share one key.
import { native } from "../binary/native.js";
import { warnOnce } from "../common/errors.js";

export const NO_ADDRESS = "unknown";

export function exactAddress(address: string): string {
  return native.cleanAddress(address) ?? NO_ADDRESS;
}

export function warnIfNoAddress(address: string): void {
  if (native.cleanAddress(address) !== null) return;
  warnOnce(
    "WARN_RATE_LIMIT_BAD_ADDRESS",
    'A client\'s address was not one IP address. All such clients share the budget of "unknown". Check what your ' +
      "proxy writes, and that trustProxy counts the proxies right.",
  );
}
