// What node:http, Express, Fastify and Hono have in common: sockets, headers, and a fixed order of loading.
import type { Counter } from "../counter.js";
import { isTooLarge, reasonOf, warnOnce } from "../errors.js";
import type { Trust } from "../options/request.js";
import type { Decision, HttpOutcome } from "../types.js";
import { clientAddress } from "./address.js";
import { type Charge, Gate, type Host } from "./gate.js";
import { badRequest, type HeaderAccess, RateLimitHeaders, type Refusal, refusal } from "./response.js";

export interface Framework<Req, Res> extends HeaderAccess<Res> {
  /** The socket's address. */
  peer(req: Req): string | undefined;
  hungUp(req: Req): boolean | undefined;
  /** The client's address by the framework's own proxy settings, if it has any. */
  ip(req: Req): string | undefined;
  forwardedFor(req: Req): string | undefined;
}

/** What to do with a request. */
export interface Verdict {
  /** Send this, and do not run the handler. */
  refusal: Refusal | undefined;
  /** Missing for a request that was not counted. */
  decision: Decision | undefined;
  max: readonly number[];
}

/** No app mounts this many equal limiters by hand. */
const SUSPICIOUSLY_MANY = 500;
const UNCOUNTED: Verdict = { refusal: undefined, decision: undefined, max: [] };

/** How many unnamed limiters there are of each policy, and in all. */
const unnamed = new Map<string, number>();
let allUnnamed = 0;

function nextPlace(policy: string): number {
  const place = unnamed.get(policy) ?? 0;
  unnamed.set(policy, place + 1);
  if (++allUnnamed === SUSPICIOUSLY_MANY) {
    warnOnce(
      "WARN_RATE_LIMIT_MANY_LIMITERS",
      `rateLimit() was called ${allUnnamed} times without a name. Each call is a new budget, so call it once ` +
        "at start-up and not for each request.",
    );
  }
  return place;
}

/** A closed socket has no address. Counting it as "unknown" would give a client that hangs up a second budget. */
class HungUp extends Error {}

function hostOf<Req>(framework: Framework<Req, unknown>): Host<Req> {
  return {
    address(req, trust) {
      const address =
        trust === undefined
          ? (framework.ip(req) ?? framework.peer(req) ?? "")
          : clientAddress(trust, framework.peer(req) ?? "", framework.forwardedFor(req));
      if (address === "" && framework.hungUp(req)) throw new HungUp("The connection is closed.");
      return address;
    },
    audit(req, address, trust: Trust | undefined) {
      if (address === "") {
        warnOnce(
          "WARN_RATE_LIMIT_NO_ADDRESS",
          "Requests with no address share one budget. Set trustProxy or key.",
        );
      } else if (trust === undefined && framework.forwardedFor(req) && address === framework.peer(req)) {
        warnOnce(
          "WARN_RATE_LIMIT_UNTRUSTED_PROXY",
          "X-Forwarded-For is ignored, since no proxy is trusted. Behind a proxy all clients then share one " +
            "budget: set trustProxy to the number of proxies, or to 0 if there is none.",
        );
      }
    },
  };
}

function refuseOrFail(error: unknown): Verdict {
  if (isTooLarge(error) || error instanceof HungUp)
    return { ...UNCOUNTED, refusal: badRequest(error.message) };
  // Frameworks take a falsy error, or Express's "route", to mean that all is well.
  throw typeof error === "object" && error !== null ? error : new Error(reasonOf(error));
}

/** One `rateLimit()` call, which is one budget wherever it is mounted. */
export class Mount<Req, Res, Response = Res> {
  readonly #gate: Gate<Req, HttpOutcome<Response>>;
  readonly #counter: Counter;
  readonly #headers: RateLimitHeaders;
  readonly #framework: Framework<Req, Res>;

  constructor(options: unknown, framework: Framework<Req, Res>) {
    this.#gate = new Gate(options, hostOf(framework));
    this.#framework = framework;
    const { limit, name, headers, shadow } = this.#gate.options;
    this.#counter = this.#gate.counter(() => `http.${nextPlace(limit.label)}`);
    const shownAs = name ?? (allUnnamed === 1 ? "default" : `default-${allUnnamed}`);
    // A shadow limiter sends none, or clients that heed them would be limited after all.
    this.#headers = new RateLimitHeaders(shadow ? [] : headers, shownAs, limit);
  }

  /** It rejects if the request must fail. */
  async judge(req: Req): Promise<Verdict> {
    try {
      const asked = this.#gate.charge(req);
      const charge: Charge | undefined = asked instanceof Promise ? await asked : asked;
      if (charge === undefined) return UNCOUNTED;
      const { form, key, cost, max } = charge;
      const decision = await this.#counter.consume(form, key, cost, max);
      const refused = this.#gate.refuses(req, decision);
      return { refusal: refused ? refusal(decision, this.#gate.options.limit) : undefined, decision, max };
    } catch (error) {
      return refuseOrFail(error);
    }
  }

  writeHeaders(res: Res, { decision, max }: Verdict): void {
    if (decision) this.#headers.write(this.#framework, res, decision, max);
  }

  /** What to call with a response that reached the client, if the request may be refunded. */
  settler(req: Req, { decision }: Verdict): ((status: number, response: Response) => void) | undefined {
    if (!decision || !this.#gate.mayRefund(decision)) return undefined;
    return (status, response) =>
      void this.#gate.settle(req, decision, { failed: status >= 400, status, response });
  }
}
