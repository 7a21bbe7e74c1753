// Names a Cooper limiter by where it is mounted. Route files load on their first request, so the order of
// creation differs between processes and cannot be used.
import { createHash } from "node:crypto";
import { RateLimitError, warnOnce } from "../common/errors.js";
import type { Gate } from "../http/gate.js";
import type { Counter } from "../limiter/counter.js";
import type { CooperOutcome, CooperRequest } from "../types.js";
import type { Registry, Sdk } from "./cooper-sdk.js";

export type CooperGate = Gate<CooperRequest, CooperOutcome>;

export interface Place {
  counter: Counter;
  /** It is not in this route's own list. */
  appWide: boolean;
  webSocket: boolean;
}

/** More routes than this are looked up on each request, since a middleware before us could invent paths. */
const MOST_ROUTES = 10_000;

const made = new WeakMap<object, { gate: CooperGate; origin: string }>();

/** The calls that are making this limiter, and its options. A file that runs twice gives the same again. */
function originOf(gate: CooperGate): string {
  const frames = String(new Error().stack)
    .replace(/\?v=\d+/g, "")
    .split("\n");
  const own = frames.filter((frame) => /[\\/].*:\d+/.test(frame) && !/\b(node|ext):|\basync /.test(frame));
  return [gate.options.limit.label, gate.options.traits, ...own].join();
}

export class Places {
  readonly #middleware: object;
  readonly #gate: CooperGate;
  /** By path and then by method, which saves joining the two for each request. */
  readonly #byRoute = new Map<string, Map<string, Place>>();
  #known = 0;
  /** The named or app-wide counter, which all routes share. */
  #shared: Counter | undefined;

  constructor(middleware: object, gate: CooperGate) {
    this.#middleware = middleware;
    this.#gate = gate;
    made.set(middleware, { gate, origin: originOf(gate) });
    if (gate.options.name !== undefined) this.#sharedCounter();
  }

  of(req: CooperRequest, sdk: Sdk): Place {
    const { method, path } = req;
    let place = this.#byRoute.get(path)?.get(method);
    if (place === undefined) {
      place = this.#find(`${method}:${path}`, sdk.registries());
      if (this.#known++ < MOST_ROUTES)
        this.#byRoute.set(path, (this.#byRoute.get(path) ?? new Map()).set(method, place));
    }
    return place;
  }

  /** The counter for `usage`. Without a name, each route that has the limiter counts apart. */
  named(): Counter {
    if (this.#gate.options.name !== undefined) return this.#sharedCounter();
    const message = 'Under Cooper, usage needs a limiter with a name, such as name: "api".';
    throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", message);
  }

  #find(route: string, registries: Registry[]): Place {
    const { name, limit } = this.#gate.options;
    const entries = registries.flatMap((registry) => registry.routes?.get(route) ?? []);
    const global = registries.some((registry) => registry.globalMiddleware?.includes(this.#middleware));
    const lists = global ? [] : entries.map((entry) => entry.middleware ?? []);
    // After a hot reload a file can run twice, and the registry then holds the other run's limiter.
    const isTwin = (other: unknown): boolean =>
      made.get(other as object)?.origin === made.get(this.#middleware)?.origin;
    const listed = lists.flat().includes(this.#middleware) ? this.#middleware : lists.flat().find(isTwin);
    const own = listed === undefined ? undefined : lists.find((list) => list.includes(listed));
    const webSocket = entries.some((entry) => entry.stream === "websocket");
    if (own === undefined && !global && name === undefined) {
      warnOnce(
        "WARN_RATE_LIMIT_WRAPPED",
        "A limiter is neither in cooper.use nor in its route's list, so it is taken to be app-wide, and it " +
          "shares its budget with any that has equal options. Give it a name.",
      );
    }
    if (own === undefined || name !== undefined)
      return { counter: this.#sharedCounter(), appWide: !own, webSocket };
    const alike = own.filter((other) => {
      const options = made.get(other as object)?.gate.options;
      return options?.limit.label === limit.label && options.name === undefined;
    });
    const counter = this.#gate.counter(() => `${route.replace(":", "")}.${alike.indexOf(listed)}`);
    return { counter, appWide: false, webSocket };
  }

  #sharedCounter(): Counter {
    const { max, traits } = this.#gate.options;
    this.#shared ??= this.#gate.counter(() => {
      const digest = createHash("sha256").update(traits).digest("hex").slice(0, 8);
      return `app.${max.map((each) => (typeof each === "number" ? each : "fn")).join("-")}.${digest}`;
    });
    return this.#shared;
  }
}
