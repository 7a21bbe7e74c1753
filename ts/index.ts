import { cooperMiddleware } from "./adapters/cooper.js";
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
