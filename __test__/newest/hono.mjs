// Hono 5, for Bun and Deno, which do not load register.mjs.
export { Hono } from "hono";
