import type { IncomingMessage, ServerResponse } from "node:http";
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2";
import { callback, fields, flag, Given } from "../options/read.js";
import { defaultStore, type Handle, handleOf } from "../store/store.js";
import type { Store } from "../types.js";
import { createHandler } from "./handler.js";

export interface DashboardOptions<Req = IncomingMessage> {
  /** The store that the app's limiters use. Default: theirs when they are given none. */
  store?: Store | undefined;
  /** Asked about every request, and may be async. Only a truthy result lets it in. A throw refuses it. */
  authorize: (req: Req) => unknown;
  /** Names whoever makes a change, for the history of rules. It may be async. Default: changes have no author. */
  author?: ((req: Req) => string | undefined | Promise<string | undefined>) | undefined;
  /** Show everything, and change nothing. Default false. */
  readOnly?: boolean | string | undefined;
}

const AUTHORIZE = "(req) => req.user?.isAdmin";

const readStore = (given: Given): Handle =>
  handleOf(given.value) ??
  given.refuse("it is not a store of this package", "Write redisStore(url) or memoryStore()");

/** A page that shows who is refused, and changes rules. Mount it at any path, for GET and POST. */
export function dashboard<Req extends IncomingMessage | Http2ServerRequest = IncomingMessage>(
  options: DashboardOptions<Req>,
): (req: Req, res: ServerResponse | Http2ServerResponse) => Promise<void> {
  const given = fields(new Given("", options ?? {}), {
    names: ["store", "authorize", "author", "readOnly"],
    example: `{ store, authorize: ${AUTHORIZE} }`,
    hints: { auth: "authorize", token: "authorize", password: "authorize", url: "store: redisStore(url)" },
    secrets: ["store", "authorize"],
  });
  return createHandler({
    access: { authorize: callback<(req: Req) => unknown>(given.authorize, AUTHORIZE) },
    author: given.author.or(undefined, (author) =>
      callback<(req: Req) => unknown>(author, "(req) => req.user.email"),
    ),
    readOnly: given.readOnly.or(false, flag),
    store: given.store.or(undefined, readStore) ?? defaultStore(),
  });
}
