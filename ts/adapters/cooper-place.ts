// Names a Cooper limiter by where it is mounted. Route files load on their first request, so the order of
// creation differs between processes and cannot be used.
import { createHash } from "node:crypto";
import type { Counter } from "../counter.js";
import { warnOnce } from "../errors.js";
import type { Gate } from "../http/gate.js";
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

const gates = new WeakMap<object, CooperGate>();

export class Places {
  readonly #middleware: object;
  readonly #gate: CooperGate;
  readonly #byRoute = new Map<string, Place>();
  /** The named or app-wide counter, which all routes share. */
  #shared: Counter | undefined;

  constructor(middleware: object, gate: CooperGate) {
    this.#middleware = middleware;
    this.#gate = gate;
    gates.set(middleware, gate);
    if (gate.options.name !== undefined) this.#sharedCounter();
  }

  of(req: CooperRequest, sdk: Sdk): Place {
    const route = `${req.method}:${req.path}`;
    let place = this.#byRoute.get(route);
    if (place === undefined) {
      place = this.#find(route, sdk.registries());
      if (this.#byRoute.size < MOST_ROUTES) this.#byRoute.set(route, place);
    }
    return place;
  }

  #find(route: string, registries: Registry[]): Place {
    const { name, limit } = this.#gate.options;
    const entries = registries.flatMap((registry) => registry.routes?.get(route) ?? []);
    const global = registries.some((registry) => registry.globalMiddleware?.includes(this.#middleware));
    const own = entries.find((entry) => !global && entry.middleware?.includes(this.#middleware))?.middleware;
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
      const options = gates.get(other as object)?.options;
      return options?.limit.label === limit.label && options.name === undefined;
    });
    const counter = this.#gate.counter(() => `${route.replace(":", "")}.${alike.indexOf(this.#middleware)}`);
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
