// `cooper-rate-limit/outbound`: a `fetch` that keeps within another API's limits.
import type { By, Cost, Duration, GivenLimiterOptions, Priority, Whole } from "../types.js";
import { Call } from "./call.js";
import { exchange } from "./exchange.js";
import { readSettings } from "./options.js";

/** A value, or a function that gives it. Each function gets a copy of the request, and may read its body. */
type PerCall<Value> = Value | ((request: Request) => Value | PromiseLike<Value>);

/** What `limitedFetch` takes beside the options of `createLimiter`. */
export interface OutboundOptions {
  /** Whose budget a call spends. Default, and for `undefined`, `null` or `""`: the URL's origin. */
  key?: PerCall<string | number | bigint | null | undefined>;
  /** Default 1. */
  cost?: PerCall<Cost> | Readonly<Record<string, PerCall<Whole>>> | undefined;
  by?: By<PerCall<string | number | bigint | null | undefined>> | undefined;
  /** Gives the true cost of a 2xx, or `undefined` to leave the charge. It gets a copy of the response, and may read its body. */
  settle?:
    | ((request: Request, response: Response) => Cost | undefined | PromiseLike<Cost | undefined>)
    | undefined;
  /** A call that waits goes before all of a lower priority, in every process. Default `"normal"`. */
  priority?: PerCall<Priority | undefined>;
  /** How long a call may wait for room. It then rejects with `ERR_RATE_LIMIT_REFUSED`. Default: no limit. */
  timeout?: Duration | undefined;
  /** The function to call. Default: the global `fetch`. */
  fetch?: typeof fetch | undefined;
  /** Only the server's headers pause a key. */
  lockout?: undefined;
  /** An estimate would not see a pause. */
  overshoot?: undefined;
}

/** A `fetch` that waits for room, and that pauses in every process when the server asks for that. It never retries. */
export function limitedFetch<const Text = string>(
  options: GivenLimiterOptions<Text> & OutboundOptions,
): typeof fetch {
  const settings = readSettings(options);
  return async (input, init) => {
    const call = new Call(input, init);
    return call.isHttp ? exchange(settings, call) : call.send(settings.fetch);
  };
}
