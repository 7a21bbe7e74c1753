// A stand-in for next/headers.
import { AsyncLocalStorage } from "node:async_hooks";

/** Not in Next: a test runs an action inside it. */
export const requestHeaders = new AsyncLocalStorage<Headers>();

export async function headers(): Promise<Omit<Headers, "append" | "delete" | "set">> {
  const current = requestHeaders.getStore();
  if (!current) throw new Error("headers() was called outside a request.");
  return current;
}
