// The dashboard over HTTP. GET gives the page and POST makes a call, at whatever URL the request has.

import { readTextAsJson } from "../admin/rules/rule.js";
import { RateLimitError, warnOnce } from "../common/errors.js";
import { type AnyRequest, type AnyResponse, send } from "../http/incoming.js";
import { argument } from "../options/read.js";
import type { Handle } from "../store/store.js";
import { readJson } from "./body.js";
import { script } from "./bundle.js";
import { documentOf, GUARD_HEADERS, refusalOf, SCRIPT_QUERY } from "./document.js";
import { failureOf, nameOf } from "./failure.js";
import { hasToken, isJson, namesLoopback, originFault } from "./guards.js";
import { Rejection } from "./rejection.js";
import { Service } from "./service.js";

export interface DashboardSettings<Req> {
  store: Handle;
  readOnly: boolean;
  /** An app decides who gets in. The command has a token. */
  access: { authorize: (req: Req) => unknown } | { token: string };
  /** Who makes the request's change, for the history. */
  author: ((req: Req) => unknown) | undefined;
}

interface Reply {
  status: number;
  type: "text/html" | "text/javascript" | "application/json";
  body: string;
}

const json = (status: number, value: unknown): Reply => ({
  status,
  type: "application/json",
  body: JSON.stringify(value),
});

const wantsPage = (req: AnyRequest): boolean => req.method === "GET" || req.method === "HEAD";

function failed(req: AnyRequest, error: unknown): Reply {
  const { status, ...failure } = failureOf(error);
  return wantsPage(req)
    ? { status, type: "text/html", body: refusalOf(failure.error) }
    : json(status, failure);
}

/** A fault in the app's function must not keep anyone from a change in an incident. The change then has no author. */
async function authorOf<Req>(author: (req: Req) => unknown, req: Req): Promise<string | undefined> {
  try {
    const name = argument("author", await author(req));
    return name.or(undefined, () => readTextAsJson(name, '"ann"') && String(name.value));
  } catch (error) {
    const fault =
      error instanceof RateLimitError ? `is unusable: ${error.message}` : `threw ${nameOf(error)}.`;
    warnOnce(
      "WARN_RATE_LIMIT_HOOK_FAILED",
      `The dashboard's author ${fault} The change has no author.`,
      "author",
    );
    return undefined;
  }
}

async function isAuthorized<Req>(authorize: (req: Req) => unknown, req: Req): Promise<boolean> {
  try {
    return Boolean(await authorize(req));
  } catch (error) {
    const message = `The dashboard's authorize threw ${nameOf(error)}, so the request was refused.`;
    warnOnce("WARN_RATE_LIMIT_HOOK_FAILED", message, "authorize");
    return false;
  }
}

function write(req: AnyRequest, res: AnyResponse, { status, type, body }: Reply): void {
  const headers: Record<string, string> = { ...GUARD_HEADERS, "Content-Type": `${type}; charset=utf-8` };
  if (status === 405) headers.Allow = "GET, HEAD, POST";
  // Otherwise Node would read the rest of the body, however long, to keep the connection.
  if (status !== 200 && !req.complete && req.httpVersionMajor === 1) headers.Connection = "close";
  // The app's CORS middleware is meant for its own routes.
  if (!res.headersSent) res.removeHeader("Access-Control-Allow-Origin");
  send(res, { status, headers, body });
}

const WRONG_HOST =
  "dashboard() needs the request and response of node:http, and was called with something else. " +
  "Cooper has neither, so there run npx cooper-rate-limit dashboard in the app's folder. " +
  "On Fastify, Koa or Hono, pass the raw objects.";

/** The handler rejects only when it is given no response to write to. */
export function createHandler<Req extends AnyRequest>({
  store,
  readOnly,
  access,
  author,
}: DashboardSettings<Req>) {
  const service = new Service(store, readOnly);
  const page = documentOf({ readOnly, usesToken: "token" in access });

  async function answer(req: Req): Promise<Reply> {
    if ("token" in access) {
      if (!namesLoopback(req)) throw new Rejection(403, "Open the dashboard at 127.0.0.1 or localhost.");
      // The token is in the URL's fragment, which only the page can read. So the page itself needs none.
      if (!wantsPage(req) && !hasToken(req, access.token))
        throw new Rejection(
          403,
          "The token is missing or wrong. Open the whole URL that the command printed.",
        );
    } else if (!(await isAuthorized(access.authorize, req))) {
      throw new Rejection(
        403,
        "You may not use this dashboard. Sign in to the app, and then reload this page.",
      );
    }
    if (wantsPage(req) && req.url?.endsWith(SCRIPT_QUERY))
      return { status: 200, type: "text/javascript", body: script };
    if (wantsPage(req)) return { status: 200, type: "text/html", body: page };
    if (req.method !== "POST") throw new Rejection(405, "The dashboard takes only GET and POST.");
    const fault = originFault(req);
    if (fault) throw new Rejection(403, fault);
    if (!isJson(req)) throw new Rejection(415, "The request's Content-Type must be application/json.");
    return json(200, await service.answer(await readJson(req), async () => author && authorOf(author, req)));
  }

  return async (req: Req, res: AnyResponse): Promise<void> => {
    // Under Cooper `req` is the client's own JSON, so this comes before `authorize` can see it.
    if (typeof res?.setHeader !== "function")
      throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", WRONG_HOST);
    const reply = await answer(req).catch((error) => failed(req, error));
    try {
      write(req, res, reply);
    } catch {
      // An HTTP/2 stream throws once its client has left, and then nobody is waiting for the reply.
    }
  };
}
