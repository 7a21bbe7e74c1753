import { registry } from "./registry.js";

export { CooperError } from "./error.js";
export { rateLimit } from "./rateLimit.js";
export { registry };

export const cooper = { use: (...list) => registry.globalMiddleware.push(...list) };

export const authHandler = (handler) => Object.assign(registry, { authHandler: handler });

export function api(options, handler) {
  const route = { method: "GET", middleware: [], ...options, handler };
  registry.routes.set(`${route.method}:${route.path}`, route);
  return route;
}
