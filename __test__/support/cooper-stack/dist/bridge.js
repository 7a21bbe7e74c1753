// JSON lines in and out. Unlike today's Cooper it passes `retryAfter` on, so that tests can see it.
import { readdirSync, readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import { CooperError } from "./error.js";
import { registry } from "./registry.js";

let generation = 0;
const modules = new Map();

async function load(file) {
  if (!modules.has(file))
    modules.set(file, await import(`${pathToFileURL(file)}${generation ? `?v=${generation}` : ""}`));
  return modules.get(file);
}

async function preload() {
  for (const name of readdirSync("services")) {
    const file = `services/${name}`;
    if (/middleware\(|authHandler/.test(readFileSync(file, "utf8"))) await load(file).catch(() => {});
  }
}

async function call({ source, export: name, input, headers = {} }) {
  const { method, path, auth, middleware, handler } = (await load(source))[name];
  const principal = auth
    ? await registry.authHandler(headers.authorization?.replace("Bearer ", ""))
    : undefined;
  const chain = [...registry.globalMiddleware, ...middleware];
  const next = async (req) =>
    chain.length > 0 ? chain.shift()(req, next) : handler(input, principal ?? req);
  return next({ ...input, headers, ip: headers["x-forwarded-for"] ?? "127.0.0.1", method, path });
}

function reload() {
  generation++;
  modules.clear();
  return preload();
}

function describe(error) {
  if (!(error instanceof CooperError)) return { code: "INTERNAL", message: error?.message, statusCode: 500 };
  const { code, message, statusCode, retryAfter } = error;
  return { code, message, statusCode, retryAfter };
}

const reply = (message) => process.stdout.write(`${JSON.stringify(message)}\n`);

await preload();
createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  (method === "call" ? call(params) : reload()).then(
    (result) => reply({ id, result }),
    (error) => reply({ id, error: describe(error) }),
  );
});
reply({ id: 0, result: { ready: true } });
