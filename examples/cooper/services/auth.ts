import { rateLimit } from "cooper-rate-limit";
import { CooperError } from "cooper-stack";
import { api } from "cooper-stack/api";

export const login = api(
  {
    method: "POST",
    path: "/auth/login",
    // Keep this last: Cooper reads a route's options only as far as the first closing brace.
    middleware: [rateLimit({ window: "1m", max: 5 })],
  },
  async (input) => {
    if (input.password !== "open sesame") throw new CooperError("UNAUTHORIZED", "Wrong email or password.");
    return { welcome: input.email };
  },
);
