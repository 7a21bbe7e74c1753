// Runs the scenes of support/outbound-scenes.mjs, with the real SDKs, under Node, Bun and Deno.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";
import { after, test } from "node:test";
import { gzipSync } from "node:zlib";
import { startApi } from "../support/apis.mjs";
import { exec, runtimes } from "../support/programs.mjs";

const [apis, endless] = [new Map(), []];
const routes = {
  "/short": (_, res) =>
    res.writeHead(200, "Fine", { "set-cookie": ["a=1", "b=2"], "content-type": "text/x" }).end("short"),
  "/redirect": (_, res) => res.writeHead(302, { location: "/short?q=1" }).end(),
  "/odd": (_, res) => res.writeHead(999, "Denied").end("odd"),
  "/empty": (_, res) => res.writeHead(204).end(),
  "/gzip": (_, res) => res.writeHead(200, { "content-encoding": "gzip" }).end(gzipSync("packed")),
  "/long": (_, res) => res.end(Buffer.alloc(1_000_000)),
  "/echo": async (req, res) => res.end(await text(req)),
  "/reset": (_, res) => res.destroy(),
  "/endless": (_, res) => res.writeHead(200, { "x-id": endless.push(res) - 1 }).write("first"),
  async "/break"(req, res) {
    endless[await json(req)].destroy();
    res.end("null");
  },
  async "/start"(req, res) {
    const [provider, limit] = await json(req);
    const api = await startApi(provider, limit ?? {});
    apis.set(api.url, api);
    res.end(JSON.stringify(api));
  },
  async "/ask"(req, res) {
    const [url, name] = await json(req);
    const member = apis.get(url)[name];
    res.end(JSON.stringify((typeof member === "function" ? member() : member) ?? null));
  },
};
const server = createServer((req, res) => routes[req.url.split("?")[0]](req, res)).listen(0, "127.0.0.1");
await once(server, "listening");
after(() => {
  for (const api of apis.values()) api.stop();
  server.closeAllConnections();
  server.close();
});

const EXPOSE_GC = { node: ["--expose-gc"], bun: [], deno: ["--v8-flags=--expose-gc"] };

for (const [runtime, command] of Object.entries(runtimes)) {
  test(`under ${runtime}`, async (t) => {
    const args = ["__test__/support/outbound-scenes.mjs", `http://127.0.0.1:${server.address().port}`];
    const { code, stdout, stderr } = await exec([...command, ...EXPOSE_GC[runtime], ...args]);
    assert.equal(code, 0, stderr);
    const { outcomes, warnings } = JSON.parse(stdout);
    for (const [name, outcome] of outcomes) await t.test(name, () => assert(outcome === "ok", outcome));
    assert.deepEqual(warnings, []);
  });
}
