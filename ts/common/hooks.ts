// Runs a user's function that must harm neither the request nor the process.
import { reasonOf, warnOnce } from "./errors.js";

/** If it fails, the result is `fallback`. */
export async function guarded<T>(name: string, fallback: T, hook: () => T | PromiseLike<T>): Promise<T> {
  try {
    return await hook();
  } catch (error) {
    warnOnce(
      "WARN_RATE_LIMIT_HOOK_FAILED",
      `The ${name} function failed, and was ignored: ${reasonOf(error)}`,
      name,
    );
    return fallback;
  }
}
