// Runs the user's `settle` on a copy of a response.

import { clearTimeout, setTimeout } from "node:timers";
import { guarded } from "../common/hooks.js";
import { Counter } from "../limiter/counter.js";
import { readCosts } from "../options/amounts.js";
import { resultOf } from "../options/read.js";
import type { Decision } from "../types.js";
import { hasBody, withBody } from "./body.js";
import { lend } from "./call.js";
import type { Settings } from "./options.js";

/** The copy is fed with what passes to the caller. With `clone()`, the caller's `cancel()` would wait for the copy. */
export class Settlement {
  /** Resolves when `settle` has returned or failed, and its cost is on its way to the store. */
  readonly #done: Promise<unknown>;
  /** Unset once the copy takes no more. */
  #feed: ReadableStreamDefaultController<Uint8Array> | undefined;
  #isCutShort = false;

  constructor(
    settle: NonNullable<Settings["settle"]>,
    request: Request,
    response: Response,
    decision: Decision,
  ) {
    const copy = withBody(response, hasBody(response) ? this.#stream() : null);
    this.#done = guarded("settle", undefined, async () => {
      try {
        const cost = await lend(request, () => settle(request, copy));
        if (cost === undefined) return;
        void Counter.settle(decision, ({ policy }, charged) =>
          readCosts(resultOf("settle", cost), policy, charged),
        );
      } catch (error) {
        // A function that could not read the whole body is not at fault.
        if (!this.#isCutShort) throw error;
      } finally {
        this.#feed?.close();
        this.#feed = undefined;
      }
    });
  }

  chunk(bytes: Uint8Array): void {
    this.#feed?.enqueue(new Uint8Array(bytes));
  }

  ended(isWhole: boolean): void {
    this.#isCutShort = !isWhole;
    if (isWhole) this.#feed?.close();
    else this.#feed?.error(new Error("The response's body was cancelled, or broke off."));
    this.#feed = undefined;
  }

  doneWithin(ms: number): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, ms).unref();
      void this.#done.then(() => resolve(clearTimeout(timer)));
    });
  }

  #stream(): ReadableStream<Uint8Array> {
    return new ReadableStream({
      start: (controller) => {
        this.#feed = controller;
      },
      cancel: () => {
        this.#feed = undefined;
      },
    });
  }
}
