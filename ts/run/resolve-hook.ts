// The module hook that redirects the SDK's `rateLimit`. Before Node 22.15 it runs in a thread of its own.
import type { ResolveHook } from "node:module";
import { fileURLToPath } from "node:url";

export interface Redirect {
  /** The paths to redirect. */
  filter: RegExp;
  url: string;
}

let redirect: Redirect;

export function initialize(data: Redirect): void {
  redirect = data;
}

export function redirected<Resolved extends { url: string }>(resolved: Resolved): Resolved | { url: string } {
  const isBuiltIn = resolved.url.startsWith("file:") && redirect.filter.test(fileURLToPath(resolved.url));
  return isBuiltIn ? { url: redirect.url } : resolved;
}

export const resolve: ResolveHook = async (specifier, context, next) =>
  redirected(await next(specifier, context));
