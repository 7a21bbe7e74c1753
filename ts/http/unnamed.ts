// An unnamed limiter is known by its place among the process's others of equal policy.
import { setImmediate } from "node:timers";
import { warnOnce } from "../common/errors.js";

/** No app mounts this many limiters by hand. */
const SUSPICIOUSLY_MANY = 500;
/** A limiter that is made inside a handler meets its request in the turn that made it. This many do not by chance. */
const MADE_FOR_A_REQUEST = 3;

const byPolicy = new Map<string, { made: number; usedAtOnce: number }>();
let all = 0;

function warn(): void {
  warnOnce(
    "WARN_RATE_LIMIT_MANY_LIMITERS",
    "rateLimit() seems to be called for each request. Each call is a new budget, so it limits nothing. Call it once " +
      "at start-up, or give it a name.",
  );
}

export class Unnamed {
  /** In keys, and in headers. */
  readonly name: string;
  readonly shownAs: string;
  readonly #alike: { usedAtOnce: number };
  #isNew = true;

  constructor(policy: string) {
    const alike = byPolicy.get(policy) ?? { made: 0, usedAtOnce: 0 };
    byPolicy.set(policy, alike);
    this.#alike = alike;
    this.name = `http.${alike.made++}`;
    this.shownAs = ++all === 1 ? "default" : `default-${all}`;
    if (all === SUSPICIOUSLY_MANY) warn();
    setImmediate(() => {
      this.#isNew = false;
    });
  }

  noteRequest(): void {
    if (this.#isNew && ++this.#alike.usedAtOnce === MADE_FOR_A_REQUEST) warn();
    this.#isNew = false;
  }
}
