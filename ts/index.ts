import { cooperMiddleware } from "./adapters/cooper.js";
import { publicLimiter } from "./limiter.js";
import { openMemoryStore, openRedisStore } from "./store.js";
import type {
  CappedOptions,
  CooperHandler,
  CooperMiddleware,
  CooperOutcome,
  CooperRequest,
  Limiter,
  LimiterOptions,
  MemoryStoreOptions,
  RateLimitConfig,
  RedisStoreOptions,
  Store,
  TieredOptions,
} from "./types.js";

export type * from "./types.js";

/** A Cooper middleware, for `cooper.use` or a route's `middleware` list. */
export function rateLimit(
  config:
    | RateLimitConfig
    | TieredOptions<CooperRequest, CooperOutcome, CooperHandler>
    | CappedOptions<CooperRequest, CooperOutcome, CooperHandler>,
): CooperMiddleware {
  return cooperMiddleware(config);
}

/** A limiter to call from your own code. */
export function createLimiter(options: LimiterOptions): Limiter {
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
