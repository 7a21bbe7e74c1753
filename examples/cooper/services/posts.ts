import { api } from "cooper-stack/api";
import { rateLimit } from "cooper-stack/rateLimit";

export const createPost = api(
  {
    method: "POST",
    path: "/posts",
    middleware: [
      rateLimit({ window: "1s", max: 2 }), // burst protection
      rateLimit({ window: "1h", max: 100 }), // hourly cap
    ],
  },
  async (input) => ({ title: input.title }),
);

const perApiKey = rateLimit({
  window: "1m",
  max: 100,
  key: (req) => req.headers["x-api-key"] ?? "anonymous",
});

const perUser = rateLimit({
  window: "1h",
  max: 1000,
  key: (req) => req.headers.authorization ?? req.ip,
});

export const listPosts = api(
  { method: "GET", path: "/posts", middleware: [perApiKey, perUser] },
  async () => [],
);
