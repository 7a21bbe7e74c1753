// One call through `limitedFetch`: it waits for room, is sent, passes on the server's word, and frees its slot.
import { resultOf } from "../options/read.js";
import type { Decision } from "../types.js";
import { hasBody, watchBody, withBody } from "./body.js";
import { type Call, discard } from "./call.js";
import type { Settings } from "./options.js";
import { pauseAfter } from "./pause.js";
import { Settlement } from "./settlement.js";

/**
 * After a body's end, its slot waits this long at most for `settle`. So the next waiter meets the true cost, and
 * `close({ drain })` does not cut the settlement off.
 */
const SETTLE_GRACE_MS = 1000;

const ignore = (): void => {};

/** A response that is no success keeps its requests, and returns its other units. */
function returnUnits({ limiter, policy }: Settings, decision: Decision): Promise<unknown> | undefined {
  const units = policy.tiers.flatMap(({ unit }) => (unit ? [[unit, 0]] : []));
  return units.length > 0 ? limiter.settle(decision, Object.fromEntries(units)) : undefined;
}

/** Gives the response for the caller, and calls `finish` when the call is over. */
function follow(
  { policy, idleMs }: Settings,
  { signal }: Call,
  response: Response,
  settlement: Settlement | undefined,
  finish: () => void,
): Response {
  function ended(isWhole: boolean): void {
    settlement?.ended(isWhole);
    if (settlement) void settlement.doneWithin(SETTLE_GRACE_MS).then(finish);
    else finish();
  }
  const hasSlot = policy.tiers.some((tier) => tier.algorithm === "concurrent");
  if (!(hasSlot || settlement) || !hasBody(response)) {
    ended(true);
    return response;
  }
  if (typeof response.body?.getReader !== "function")
    resultOf("fetch", response).refuse(
      "its body is not a web stream",
      "Give a fetch that follows the standard",
    );
  const chunk = (bytes: Uint8Array): void => settlement?.chunk(bytes);
  return withBody(response, watchBody(response.body, { chunk, ended, idle: finish, idleMs, signal }));
}

/** Sends an admitted call. */
async function send(
  settings: Settings,
  call: Call,
  { key, tokens, decision }: { key: string; tokens: number; decision: Decision },
  finish: () => void,
): Promise<Response> {
  const { limiter, settle } = settings;
  // Sending uses up a request's body, so the copy is made first.
  const request = settle && call.copy();
  let settlement: Settlement | undefined;
  try {
    const response = await call.send(settings.fetch);
    const pause = pauseAfter(response, tokens);
    const paused = pause === undefined ? undefined : limiter.block(key, `${pause}ms`).catch(ignore);
    // A failure may be retried at once, so the store hears of it first. A success is not held back.
    if (!response.ok) await Promise.all([paused, returnUnits(settings, decision)]);
    else if (settle && request) settlement = new Settlement(settle, request, response, decision);
    return follow(settings, call, response, settlement, finish);
  } finally {
    if (request && !settlement) discard(request);
  }
}

/** Calls `deliver` with the response, and resolves when the call is over. */
async function run(settings: Settings, call: Call, deliver: (response: Response) => void): Promise<void> {
  const { limiter } = settings;
  const { key, tokens, wait } = await settings.lookUp(call);
  const work = (decision: Decision): Promise<void> =>
    new Promise((resolve, reject) => {
      const finish = (): void => {
        // `run` would release a few promise jobs later, which may be behind the caller's next call.
        limiter.release(decision).catch(ignore);
        resolve();
      };
      send(settings, call, { key, tokens, decision }, finish).then(deliver, reject);
    });
  await limiter.run(key, work, wait);
}

export function exchange(settings: Settings, call: Call): Promise<Response> {
  // A promise refers to its result. Forgetting the promise lets a response that the caller drops be collected.
  let caller: { resolve(response: Response): void; reject(error: unknown): void } | undefined;
  run(settings, call, (response) => {
    caller?.resolve(response);
    caller = undefined;
  }).catch((error) => caller?.reject(error));
  return new Promise((resolve, reject) => {
    caller = { resolve, reject };
  });
}
