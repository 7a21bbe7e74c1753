import { CooperError } from "cooper-stack";
import { api } from "cooper-stack/api";
import { rateLimit } from "cooper-stack/rateLimit";

export const login = api(
  {
    method: "POST",
    path: "/auth/login",
    middleware: [rateLimit({ window: "1m", max: 5 })],
  },
  async (input) => {
    return await authenticate(input.email, input.password);
  },
);

async function authenticate(email, password) {
  if (password !== "open sesame") throw new CooperError("UNAUTHORIZED", "Wrong email or password.");
  return { welcome: email };
}
