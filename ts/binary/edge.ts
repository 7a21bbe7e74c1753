// What every entry point resolves to in an edge runtime. It imports nothing at run time, since a bundler
// for one would stop at `node:util` or at the binary, with an error that does not name the cause.
import type { ErrorCode } from "../common/errors.js";

const code: ErrorCode = "ERR_RATE_LIMIT_NO_BINARY";
const message =
  "cooper-rate-limit needs a native addon, which an edge runtime cannot load. Run this code under Node, " +
  'Bun or Deno: in Next.js, choose the runtime "nodejs". See docs/guides/install.md.';

function unsupported(): never {
  throw Object.assign(new Error(message), { name: "RateLimitError", code });
}

// These throw when called and not on import, as a file that both runtimes load may use them in only one.
export {
  unsupported as clientIp,
  unsupported as createLimiter,
  unsupported as dashboard,
  unsupported as limitedFetch,
  unsupported as memoryStore,
  unsupported as onWarning,
  unsupported as postgresLedger,
  unsupported as rateLimit,
  unsupported as redisStore,
  unsupported as throttlerStorage,
};
