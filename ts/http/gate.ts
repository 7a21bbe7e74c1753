// From a request to a verdict, for every framework. Adapters only translate.
import { Counter } from "../counter.js";
import { kindOf, RateLimitError, reasonOf, warnOnce } from "../errors.js";
import { keyText } from "../limiter.js";
import { native } from "../native.js";
import { type Amount, type RequestSettings, readRequestOptions, type Trust } from "../options/request.js";
import type { Decision } from "../types.js";
import { Form } from "../wire.js";

/** What a framework knows of its own requests. */
export interface Host<Req> {
  /** The client's address as text, which may be no address at all. */
  address(req: Req, trust: Trust | undefined): string;
  /** Called when a request is counted by its address, to warn of a set-up that hides the real one. */
  audit(req: Req, address: string, trust: Trust | undefined): void;
  /** The request as the user's functions get it. */
  view?(req: Req, ip: string): Req;
}

/** What one request asks of a limiter. */
export interface Charge {
  form: Form;
  key: string;
  cost: number;
  max: readonly number[];
}

const NO_ADDRESS = "unknown";

function hookFailed(name: string, error: unknown): void {
  warnOnce(
    "WARN_RATE_LIMIT_HOOK_FAILED",
    `The ${name} function failed, and was ignored: ${reasonOf(error)}`,
    name,
  );
}

/** Runs a hook that must harm neither the request nor the process. If it fails, the result is `fallback`. */
async function guarded(name: string, fallback: boolean, hook: () => unknown): Promise<unknown> {
  try {
    return await hook();
  } catch (error) {
    hookFailed(name, error);
    return fallback;
  }
}

function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as PromiseLike<unknown> | undefined)?.then === "function";
}

export class Gate<Req, Outcome extends { failed: boolean }> {
  readonly options: RequestSettings<Req, Outcome>;
  readonly #host: Host<Req>;
  /** Set when no function has a say in the amounts. */
  readonly #fixed: Pick<Charge, "cost" | "max"> | undefined;

  constructor(options: unknown, host: Host<Req>) {
    this.options = readRequestOptions(options);
    this.#host = host;
    const { cost, max, skip } = this.options;
    const constant = typeof cost === "number" && max.every((each) => typeof each === "number");
    this.#fixed = constant && skip === undefined ? { cost, max } : undefined;
  }

  /** A counter under the user's name, or else under `derived`. */
  counter(derived: () => string): Counter {
    const { limit, name, shadow } = this.options;
    return name
      ? Counter.named(limit, name, shadow)
      : new Counter(limit, { text: derived(), derived: true }, shadow);
  }

  /** `undefined` for a request that is skipped. It throws or rejects if the request must fail. */
  charge(req: Req): Charge | undefined | Promise<Charge | undefined> {
    const address = this.#host.address(req, this.options.trust);
    return this.#fixed ? this.#keyed(req, address, this.#fixed) : this.#priced(req, address);
  }

  /** Tells `onLimit` of a refusal, and says whether to act on it. */
  refuses(req: Req, decision: Decision): boolean {
    if (decision.allowed) return false;
    const { onLimit, shadow } = this.options;
    if (onLimit) void guarded("onLimit", false, () => onLimit(this.#view(req), decision));
    return !shadow;
  }

  /** Whether the adapter must call `settle` when the request has ended. */
  mayRefund(decision: Decision): boolean {
    return this.options.counts !== undefined && decision.allowed;
  }

  /** Refunds a request that does not count. It never rejects. */
  settle(req: Req, decision: Decision, outcome: Outcome): Promise<unknown> {
    // Unless the user's function is async, the refund is queued at once, ahead of the client's next check.
    const refundUnless = (counts: unknown): unknown => counts || Counter.refund(decision);
    return guarded("count", true, () => {
      const counts = this.options.counts?.(this.#view(req), outcome);
      return isThenable(counts) ? counts.then(refundUnless) : refundUnless(counts);
    });
  }

  #view(req: Req): Req {
    return this.#host.view?.(req, exactAddress(this.#host.address(req, this.options.trust))) ?? req;
  }

  async #priced(req: Req, address: string): Promise<Charge | undefined> {
    const { skip, cost, max } = this.options;
    const ip = exactAddress(address);
    const view = this.#host.view?.(req, ip) ?? req;
    if (skip && (await guarded("skip", false, () => skip(view, ip)))) return undefined;
    const amounts: number[] = [];
    for (const amount of [cost, ...max] satisfies Amount<Req>[]) {
      amounts.push(typeof amount === "number" ? amount : amount.read(await amount.from(view, ip)));
    }
    return this.#keyed(req, address, { cost: amounts.shift() as number, max: amounts });
  }

  #keyed(req: Req, address: string, amounts: Pick<Charge, "cost" | "max">): Charge | Promise<Charge> {
    const { key, limit } = this.options;
    if (key === undefined) return this.#byAddress(req, address, amounts);
    const ip = native.countedAddress(address, limit.ipv6Subnet) ?? NO_ADDRESS;
    const finish = (result: unknown): Charge => {
      if (result === undefined || result === null || result === "") {
        warnOnce(
          "WARN_RATE_LIMIT_EMPTY_KEY",
          "A key function returned nothing, so the client's address is the key.",
        );
        return this.#byAddress(req, address, amounts);
      }
      // Only the request's own address is one. Any other is text, and cannot spend that address's budget.
      if (result === ip || (result === address && ip !== NO_ADDRESS))
        return this.#byAddress(req, address, amounts);
      const text = keyText(result);
      if (text !== undefined) return { form: Form.text, key: text, cost: amounts.cost, max: amounts.max };
      const message = `key returned ${typeof result === "number" ? result : kindOf(result)}: it is not a key.`;
      throw new RateLimitError("ERR_RATE_LIMIT_BAD_RESULT", `${message} Return a string or a number.`);
    };
    const result = key(this.#host.view?.(req, ip) ?? req, ip);
    return isThenable(result) ? Promise.resolve(result).then(finish) : finish(result);
  }

  #byAddress(req: Req, address: string, amounts: Pick<Charge, "cost" | "max">): Charge {
    this.#host.audit(req, address, this.options.trust);
    return { form: Form.address, key: address, cost: amounts.cost, max: amounts.max };
  }
}

function exactAddress(address: string): string {
  return native.cleanAddress(address) ?? NO_ADDRESS;
}
