// Set-ups that the tests of waiting, turns and draining share.
import { setImmediate as nextTurn } from "node:timers/promises";
import { memoryStore } from "cooper-rate-limit";
import { gate, storeFor } from "./kit.mjs";
import { startProxy } from "./proxy.mjs";

export { nextTurn };

/** For a test that would otherwise hang when it fails. */
export const PATIENT = { timeout: 30_000 };
export const CLOSED = { code: "ERR_RATE_LIMIT_CLOSED" };

/** A memory store that is closed after the test. */
export function memoryFor(t, options) {
  const store = memoryStore(options);
  t.after(() => store.close());
  return store;
}

/** Each place with a function that opens a store there. */
export const placesWith = (redis) => [
  ["in memory", (t) => memoryFor(t)],
  ["on Redis", (t) => storeFor(t, redis.url)],
];

let stores = 0;
/** Stores with different options share nothing but Redis, so each stands for a process. */
export const otherProcess = (t, redis) => storeFor(t, { url: redis.url, timeout: `${20_000 + ++stores}ms` });

/** A store behind a proxy. `holdReplies()` keeps Redis's replies back until its `open()`, or the test's end. */
export async function behindProxy(t, redis, options) {
  const [proxy, replies] = [await startProxy(redis.port), gate()];
  t.after(replies.open);
  const store = storeFor(t, { url: proxy.url, ...options });
  t.after(proxy.stop);
  function holdReplies() {
    proxy.hooks.reply = replies.wait;
    return replies;
  }
  return { proxy, store, holdReplies };
}

/** Gives an object whose `done`, and `value` or `error`, tell how the promise stands. */
export function watch(promise) {
  const state = { done: false };
  promise.then(
    (value) => Object.assign(state, { done: true, value }),
    (error) => Object.assign(state, { done: true, error }),
  );
  return state;
}

/** A memory store on node:test's fake timers, at the start of a window. `pass(ms)` moves them in small steps. */
export function onFakeTimers(t) {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"], now: Date.UTC(2030, 0, 1) });
  async function pass(ms) {
    await nextTurn();
    for (let left = ms; left > 0; left -= 50) {
      t.mock.timers.tick(Math.min(left, 50));
      await nextTurn();
    }
  }
  return { store: memoryStore({ clock: () => Date.now() }), pass };
}
