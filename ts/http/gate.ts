// From a request to a decision and back to its end, for every framework. Adapters only translate.

import { native } from "../binary/native.js";
import { kindOf, RateLimitError, shown, warnOnce } from "../common/errors.js";
import { guarded } from "../common/hooks.js";
import { andThen, isThenable, type Maybe } from "../common/maybe.js";
import { Sampler } from "../common/sampler.js";
import { exactAddress, NO_ADDRESS } from "../limiter/address.js";
import { type Ask, Counter } from "../limiter/counter.js";
import { readAt } from "../limiter/quotas.js";
import { amountFor, isDerived, keyText } from "../options/amounts.js";
import { argument, fields } from "../options/read.js";
import type { Decision, TierUsage } from "../types.js";
import { Form, type From, Locking, type PerTier, type Quota } from "../wire/request.js";
import { LONGEST_ADDRESS } from "../wire/wire.js";
import { type AddressRules, clientAddress, type Origin } from "./address.js";
import { Admission } from "./admission.js";
import { audit } from "./audit.js";
import { type RequestSettings, readRequestOptions } from "./options.js";

/** What a framework knows of its own requests. */
export interface Host<Req> extends Origin<Req> {
  /** Tells a request from data that a client sent, such as a body, which can imitate all but a method. */
  isRequest(req: Req): boolean;
  /** What `trustProxy` is when it is not given. */
  defaultTrust?(): AddressRules["trust"];
  /** The warning for a request with no address. */
  noAddress?: string;
  /** The error of `usage` for what is not a request. */
  notARequest?: string;
  hungUp?(req: Req): boolean | undefined;
  /** Calls `leave` when the client hangs up, until the function that it returns is called. */
  onHangUp?(req: Req, leave: () => void): () => void;
  /** The request as the user's functions get it. */
  view?(req: Req, ip: string): Req;
}

/** What a client's plan allows. */
type Terms = Pick<Ask, "max" | "quota">;
/** `terms` is missing if it depends on a key that is not known yet. */
type Amounts = Pick<Ask, "cost" | "parts"> & { terms: Terms | undefined };

const askOf = (
  form: Form,
  key: string,
  from: From | undefined,
  { cost, parts }: Amounts,
  { max, quota }: Terms,
): Ask => ({
  form,
  key,
  from,
  cost,
  max,
  parts,
  quota,
});

/** A refusal may be due to right passwords that other processes still work on. So it locks only where no failure is sure to. */
function lockingOf<Req, Outcome>(options: RequestSettings<Req, Outcome>): number {
  const { counts, countsFailures, cost, settle, limit } = options;
  if (!counts || !limit.policy.lockout?.length) return Locking.AtOnce;
  const seesLastAttempt = !isDerived(cost) && !settle && !limit.leases;
  return countsFailures && seesLastAttempt ? Locking.OnFailure : Locking.Provisional;
}

/** A closed socket has no address. Counting it as "unknown" would give a client that hangs up a second budget. */
export class HungUp extends Error {}

const NO_ADDRESS_REMEDY =
  "This host shows no address for some requests, and all those share one budget. Give rateLimit a key. Or, behind a " +
  "proxy, set trustProxy, or ipHeader if the proxy overwrites that header.";

export const ASK_BY_KEY = "Ask a limiter by key: createLimiter({ name, limits }).usage(key).";
const NOT_A_REQUEST = `usage takes the request that the middleware would get, and this is not a request. ${ASK_BY_KEY}`;

const badKey = (result: string | number, remedy: string): RateLimitError =>
  new RateLimitError("ERR_RATE_LIMIT_BAD_RESULT", `key returned ${result}: it is not a key. ${remedy}`);

export class Gate<Req, Outcome extends { failed: boolean }> {
  readonly options: RequestSettings<Req, Outcome>;
  readonly #host: Host<Req>;
  readonly #rules: AddressRules;
  readonly #followsUp: boolean;
  readonly #audits = new Sampler();
  readonly #locking: number;
  /** The cost is an estimate until the request has ended. */
  readonly #reserves: boolean;
  /** Set when no function has a say in the amounts. */
  readonly #fixed: Amounts | undefined;

  constructor(options: unknown, host: Host<Req>) {
    this.options = readRequestOptions(options);
    this.#host = host;
    const {
      cost,
      max,
      skip,
      trust = host.defaultTrust?.(),
      ipHeader,
      counts,
      limit,
      by,
      settle,
    } = this.options;
    this.#rules = { trust, ipHeader };
    const constant = !isDerived(cost) && by === undefined && max.every((each) => typeof each === "number");
    this.#reserves = Boolean(counts ?? settle);
    this.#followsUp = this.#reserves || limit.ttls.length > 0;
    const quota = this.#reserving(limit.quotas?.fixed);
    const isFixed = constant && skip === undefined && (quota !== undefined || limit.quotas === undefined);
    this.#fixed = isFixed ? { cost, parts: undefined, terms: { max, quota } } : undefined;
    this.#locking = lockingOf(this.options);
  }

  /** A counter under the user's name, or else under `derived`. */
  counter(derived: () => string): Counter {
    const { limit, name, shadow } = this.options;
    return name
      ? Counter.named(limit, name, shadow)
      : new Counter(limit, { text: derived(), derived: true }, shadow);
  }

  /** `undefined` for a request that is skipped. It throws or rejects if the request must fail. */
  charge(req: Req): Maybe<Ask | undefined> {
    const address = clientAddress(this.#host, req, this.#rules);
    if (address === "" && this.#host.hungUp?.(req)) throw new HungUp("The connection is closed.");
    if (this.options.skipped?.contains(address)) {
      // If this is a proxy's address, nobody is limited.
      this.#audit(req, address);
      return undefined;
    }
    return this.#fixed ? this.#keyed(req, address, this.#fixed) : this.#priced(req, address);
  }

  /** It reads whatever `skip` says, and asks for no cost: the request is not one that is charged. */
  async usage(req: Req, counter: Counter, given: unknown = {}): Promise<TierUsage[]> {
    const { at } = fields(argument("", given), { names: ["at"], example: "{ at }" });
    const moment = readAt(at.value, this.options.limit.quotas);
    if (typeof req !== "object" || req === null || !this.#host.isRequest(req))
      throw new RateLimitError("ERR_RATE_LIMIT_INVALID_ARGUMENT", this.#host.notARequest ?? NOT_A_REQUEST);
    const address = clientAddress(this.#host, req, this.#rules);
    const ip = exactAddress(address);
    const amounts = await this.#amounts(this.#host.view?.(req, ip) ?? req, ip, 0);
    return counter.usage(await this.#keyed(req, address, amounts), moment);
  }

  decide(req: Req, counter: Counter, ask: Ask): Maybe<Decision> {
    const { wait, shadow } = this.options;
    if (wait !== undefined && !shadow) return this.#wait(req, counter, ask, wait);
    return counter.consume(ask, this.#locking);
  }

  /** A client that hangs up leaves the line. */
  async #wait(req: Req, counter: Counter, ask: Ask, timeout: number): Promise<Decision> {
    const given = this.options.priority;
    const priority = isDerived(given) ? await amountFor(given, this.view(req), this.#ip(req)) : given;
    const controller = new AbortController();
    const leave = (): void => controller.abort(new HungUp("The connection is closed."));
    const stop = this.#host.onHangUp?.(req, leave);
    if (this.#host.hungUp?.(req)) leave();
    try {
      return await counter.wait(ask, { timeout, signal: controller.signal, priority }, this.#locking);
    } finally {
      stop?.();
    }
  }

  /** Reports a refusal to `onLimit`, and says whether to act on it. */
  refuses(req: Req, decision: Decision): boolean {
    if (decision.allowed) return false;
    const { onLimit, shadow } = this.options;
    if (onLimit) void guarded("onLimit", undefined, () => onLimit(this.view(req), decision));
    return !shadow;
  }

  /** What `message` makes of a refusal. `undefined` for the usual body, which a function that fails gets too. */
  message<Body>(req: Req, decision: Decision, read: (message: unknown) => Body): Maybe<Body | undefined> {
    const { message } = this.options;
    if (typeof message !== "function") return message === undefined ? undefined : read(message);
    return guarded<Body | undefined>("message", undefined, async () =>
      read(await message(this.view(req), decision)),
    );
  }

  /** `undefined` if nothing depends on how the request ends. */
  admission(req: Req, decision: Decision): Admission<Req, Outcome> | undefined {
    if (!this.#followsUp || !decision.allowed) return undefined;
    return new Admission(this.options, () => this.view(req), decision);
  }

  view(req: Req): Req {
    return this.#host.view?.(req, this.#ip(req)) ?? req;
  }

  #ip(req: Req): string {
    return exactAddress(clientAddress(this.#host, req, this.#rules));
  }

  async #priced(req: Req, address: string): Promise<Ask | undefined> {
    const { skip, cost } = this.options;
    const ip = exactAddress(address);
    const view = this.#host.view?.(req, ip) ?? req;
    if (skip && (await guarded<unknown>("skip", false, () => skip(view, ip)))) return undefined;
    return this.#keyed(req, address, await this.#amounts(view, ip, await amountFor(cost, view, ip)));
  }

  async #amounts(view: Req, ip: string, cost: PerTier): Promise<Amounts> {
    const { by, hasLimiter } = this.options;
    const terms = hasLimiter ? undefined : await this.#terms(view, ip);
    const parts = by && ([] as (string | undefined)[]);
    for (const part of by ?? []) parts?.push(await amountFor(part, view, ip));
    return { cost, parts, terms };
  }

  /** `subject` is the request, or with a `limiter` the key. */
  async #terms(subject: unknown, ip?: string): Promise<Terms> {
    const max: number[] = [];
    for (const amount of this.options.max) max.push(await amountFor(amount, subject as Req, ip));
    const { quotas } = this.options.limit;
    return { max, quota: quotas && this.#reserving(await quotas.of(subject, ip)) };
  }

  #reserving(quota: Quota | undefined): Quota | undefined {
    return quota && this.#reserves ? { ...quota, reserves: true } : quota;
  }

  #keyed(req: Req, address: string, amounts: Amounts): Ask | Promise<Ask> {
    const { key, limit, hasLimiter } = this.options;
    if (key === undefined) return this.#byAddress(req, address, amounts);
    const ip = native.countedAddress(address, limit.ipv6Subnet) ?? NO_ADDRESS;
    const finish = (result: unknown): Maybe<Ask> => {
      if (result === undefined || result === null || result === "") {
        // A plan would be looked up for an address, and its customer would not be billed.
        if (hasLimiter)
          throw badKey(shown(result), "With limiter, turn such a request away first, or skip it.");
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
      // A key that is built from the address is only as good as that.
      if (text?.includes(ip)) this.#audit(req, address);
      if (text !== undefined)
        return this.#ask(
          Form.text,
          text,
          this.#from(req, address.length <= LONGEST_ADDRESS ? address : ""),
          amounts,
          result,
        );
      throw badKey(typeof result === "number" ? result : kindOf(result), "Return a string or a number.");
    };
    const result = key(this.#host.view?.(req, ip) ?? req, ip);
    return isThenable(result) ? Promise.resolve(result).then(finish) : finish(result);
  }

  #audit(req: Req, address: string): void {
    if (this.#audits.isDue())
      audit(this.#host, req, address, this.#rules, this.#host.noAddress ?? NO_ADDRESS_REMEDY);
  }

  #byAddress(req: Req, address: string, amounts: Amounts): Maybe<Ask> {
    this.#audit(req, address);
    return this.#ask(Form.address, address, this.options.label && this.#from(req, ""), amounts);
  }

  /** A limiter's functions get the key as its own methods take it: what `key` returned, or `{ ip }`. */
  #ask(form: Form, key: string, from: From | undefined, amounts: Amounts, returned?: unknown): Maybe<Ask> {
    if (amounts.terms) return askOf(form, key, from, amounts, amounts.terms);
    return andThen(this.#terms(returned ?? { ip: exactAddress(key) }), (terms) =>
      askOf(form, key, from, amounts, terms),
    );
  }

  #from(req: Req, address: string): From {
    const { label } = this.options;
    return { address, label: label && (() => label(this.view(req))) };
  }
}
