// Checks on where a request comes from, and on the command's token.
import { createHash, timingSafeEqual } from "node:crypto";
import { type AnyRequest, header } from "../http/incoming.js";
import { WRONG_ORIGIN } from "./protocol.js";

const hostOf = (req: AnyRequest): string => header(req, "host") ?? header(req, ":authority") ?? "";

/**
 * Why the request seems to come from another origin, if it does. Browsers send Sec-Fetch-Site only over HTTPS and to
 * loopback. Elsewhere they send Origin with each POST. A request that has neither is not from a browser, so it cannot
 * borrow a person's cookies.
 */
export function originFault(req: AnyRequest): string | undefined {
  const [site, origin, host] = [header(req, "sec-fetch-site"), header(req, "origin"), hostOf(req)];
  if (site !== undefined) return site === "same-origin" ? undefined : WRONG_ORIGIN;
  if (origin === undefined || (URL.canParse(origin) && new URL(origin).host === host.toLowerCase()))
    return undefined;
  return (
    `${WRONG_ORIGIN} The page is at ${origin}, but the app was sent Host: ${host}. ` +
    "A proxy must pass Host on with its port, or serve HTTPS. In nginx, write: proxy_set_header Host $http_host;"
  );
}

/** A form cannot send this type, and a script of another origin must ask the server first. */
export const isJson = (req: AnyRequest): boolean =>
  /^application\/json\s*(;|$)/i.test(header(req, "content-type") ?? "");

/** Anyone can point a name at 127.0.0.1, and so share an origin with the page. Any port will do, for SSH tunnels. */
export const namesLoopback = (req: AnyRequest): boolean =>
  /^(127\.0\.0\.1|localhost|\[::1\])(:\d+)?$/i.test(hostOf(req));

/** It compares digests, so that the time tells nothing of the token or its length. */
export function hasToken(req: AnyRequest, token: string): boolean {
  const digest = (text: string): Buffer => createHash("sha256").update(text).digest();
  return timingSafeEqual(digest(header(req, "authorization") ?? ""), digest(`Bearer ${token}`));
}
