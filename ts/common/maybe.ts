// Results that may be ready at once. Waiting for those would cost a request a turn.

export type Maybe<T> = T | Promise<T>;

/** What a user's function returns may be another library's promise, or another realm's. */
export function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as PromiseLike<unknown> | undefined)?.then === "function";
}

export function andThen<T, Next>(value: Maybe<T>, next: (value: T) => Maybe<Next>): Maybe<Next> {
  return value instanceof Promise ? value.then(next) : next(value);
}

/** Starts `work` for each item. If one throws at once, those before it are left with no rejection unhandled. */
export function allOf<Item, T>(items: readonly Item[], work: (item: Item) => Maybe<T>): Maybe<T[]> {
  const results: Maybe<T>[] = [];
  try {
    for (const item of items) results.push(work(item));
  } catch (error) {
    results.push(Promise.reject(error));
  }
  return results.some((result) => result instanceof Promise) ? Promise.all(results) : (results as T[]);
}

/** For what a user's function gave. Unless that is async, `next` runs at once, ahead of the client's next check. */
export function after(result: unknown, next: (result: unknown) => unknown): unknown {
  return isThenable(result) ? result.then(next) : next(result);
}
