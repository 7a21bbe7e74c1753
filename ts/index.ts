import { cooperMiddleware } from "./adapters/cooper.js";
import { addWarningHandler } from "./common/warnings.js";
import { publicLimiter } from "./limiter/limiter.js";
import { openMemoryStore, openRedisStore } from "./store/store.js";
import type {
  CooperHandler,
  CooperMiddleware,
  CooperOutcome,
  CooperRequest,
  GivenLimiterOptions,
  GivenMiddlewareOptions,
  Limiter,
  MemoryStoreOptions,
  Metered,
  RedisStoreOptions,
  Store,
  Warning,
} from "./types.js";

export type * from "./types.js";

/** A Cooper middleware, for `cooper.use` or a route's `middleware` list. */
export function rateLimit<const Text = string>(
  config: GivenMiddlewareOptions<CooperRequest, CooperOutcome, CooperHandler, Text>,
): CooperMiddleware & Metered<object> {
  return cooperMiddleware(config);
}

/** A limiter to call from your own code. */
export function createLimiter<const Text = string>(options: GivenLimiterOptions<Text>): Limiter {
  return publicLimiter(options);
}

/** Counts in Redis or Valkey. Stores with equal options share one connection. */
export function redisStore(options?: string | RedisStoreOptions): Store {
  return openRedisStore(options);
}

/** Counts in this process. */
export function memoryStore(options?: MemoryStoreOptions): Store {
  return openMemoryStore(options);
}

/** Sends warnings to `handler`, in place of stderr. It returns a function that undoes that. */
export function onWarning(handler: (warning: Warning) => unknown): () => void {
  return addWarningHandler(handler);
}
