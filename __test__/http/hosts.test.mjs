// One table: each kind of response, and each way that it can end, on every host and runtime.
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { request } from "node:http";
import { connect } from "node:http2";
import { join } from "node:path";
import { after, describe, test } from "node:test";
import { nodeHosts } from "../support/hosts/node.mjs";
import { freshName } from "../support/kit.mjs";
import { runtimes, start } from "../support/programs.mjs";
import { scratchFolder, until } from "../support/servers.mjs";

/** More than the sockets' buffers take, so that a client can leave it halfway. */
const file = join(scratchFolder(), "page.html");
writeFileSync(file, Buffer.alloc(12_000_000, "a"));

const UPGRADE = {
  connection: "Upgrade",
  upgrade: "websocket",
  "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
  "sec-websocket-version": "13",
};

/** `isOpen`: its body goes on until the cell's next step. */
const KINDS = {
  plain: { status: 201 },
  large: { status: 200 },
  file: { status: 200 },
  range: { status: 206, headers: { range: "bytes=10-" } },
  stream: { status: 200, isOpen: true },
  events: { status: 200, isOpen: true },
  redirect: { status: 302 },
  upgrade: { status: 101, headers: UPGRADE },
  head: { status: 200, method: "HEAD" },
  throw: { status: 500 },
  "late-throw": { status: 200, isOpen: true },
};

const ON_NODE_HTTP = ["node:http", "Express 5", "Fastify", "Koa 3", "Nest on Express"];
const HOSTS = {
  node: [...Object.keys(nodeHosts), "Hono", "fetch"],
  bun: [...ON_NODE_HTTP, "Hono", "Hono 5", "fetch"],
  deno: [...ON_NODE_HTTP, "Hono", "Hono 5", "fetch"],
};

/** The run on the newest Node leaves out Bun and Deno, which it would not change. */
const RUNTIMES = process.env.TEST_NEWEST ? ["node"] : Object.keys(HOSTS);

const isHttp2 = (host) => /http\/?2/i.test(host);

/** HTTP/2 has no upgrade, and under Node a bare fetch handler has no way to make one. */
const hasKind = (runtime, host, kind) =>
  kind !== "upgrade" || !(isHttp2(host) || (runtime === "node" && host === "fetch"));

/** The cells in which a host hides what happened. docs/reference/flow-control.md lists them. */
function hiddenBy(runtime, host, kind) {
  const isWeb = host.startsWith("Hono") || host === "fetch";
  return {
    range: isWeb && runtime === "bun" && kind === "range",
    hangUp: isWeb && runtime !== "bun" && kind === "upgrade",
    handlerEnd: host === "Nest on Express" && kind === "head",
  };
}

/** `head` resolves to the response's headers, and its body if it has one. */
function send(host, port, path, { method = "GET", headers } = {}) {
  if (isHttp2(host)) {
    const session = connect(`http://127.0.0.1:${port}`).on("error", () => {});
    const body = session.request({ ":path": path, ":method": method, ...headers }).on("error", () => {});
    const head = new Promise((resolve) =>
      body.on("response", (headers) => resolve({ headers: { ...headers }, body })),
    );
    return { head, leave: () => session.destroy() };
  }
  const client = request({
    host: "127.0.0.1",
    port,
    path,
    method,
    headers: { connection: "keep-alive", ...headers },
    agent: false,
  });
  const head = new Promise((resolve) => {
    const give = (body) =>
      resolve({ headers: { ":status": body.statusCode, ...body.headers }, body: body.on("error", () => {}) });
    client
      .on("response", give)
      .on("upgrade", (res, socket) => give(res, socket.on("error", () => {}).destroy()));
  });
  client.on("error", () => {}).end();
  return { head, leave: () => client.destroy() };
}

/** The headers that do not depend on a limiter, or on the time. */
const ownHeaders = (headers) =>
  Object.entries(headers)
    .filter(([name]) => !/^(date|ratelimit.*)$/.test(name))
    .sort();

async function lengthOf(body) {
  let length = 0;
  body.on("data", (chunk) => (length += chunk.length));
  if (!body.readableEnded && !body.destroyed) await once(body, "end");
  return length;
}

async function startHosts(runtime) {
  const program = start([...runtimes[runtime], "__test__/support/hosts/serve.mjs", file, ...HOSTS[runtime]], {
    timeout: 600_000,
  });
  await until(() => program.stdout.includes("\n") || "code" in program, "the hosts", 60_000);
  assert(program.stdout, program.stderr);
  return { program, ports: JSON.parse(program.stdout.split("\n")[0]) };
}

for (const runtime of RUNTIMES) {
  describe(runtime, { concurrency: 12 }, async () => {
    const { program, ports } = await startHosts(runtime);
    after(() => {
      assert(!("code" in program), `The hosts ended with ${program.code}:\n${program.stderr.slice(-3000)}`);
      program.child.kill();
    });

    /** Sends a request, and waits until its handler has begun. */
    async function begin(host, mode, kind) {
      const path = `/${mode}/${kind}/${freshName()}`;
      const look = (step = "") =>
        fetch(`http://127.0.0.1:${ports.control}${path}?${step}`).then((reply) => reply.json());
      const client = send(host, ports[host], path, KINDS[kind]);
      const { reserved } = await until(() => look().then((cell) => cell.hasBegun && cell), "the handler");
      assert.equal(reserved, mode === "bare" ? 0 : 1);
      const isFree = async () => (await look()).isFree;
      // The `ttl` is an hour, so a slot that comes back within this test did so in time.
      const frees = () => until(isFree, "the slot", 10_000);
      async function outcome() {
        await look("end");
        const { counted, settled, used, reserved } = await until(
          () => look().then((cell) => cell.settled.length > 0 && cell),
          "settle",
          10_000,
        );
        // `settle` gives nothing here, so the reservation becomes the cost.
        assert.deepEqual({ used, reserved }, { used: 1, reserved: 0 });
        return { counted, settled };
      }
      return { ...client, look, isFree, frees, outcome };
    }

    /** What a client that stays is given. */
    async function readWhole(cell, kind, whileOpen) {
      await cell.look("head");
      const { headers, body } = await cell.head;
      if (KINDS[kind].isOpen) await whileOpen?.();
      await cell.look("rest");
      // Some hosts leave a response open when its body has failed.
      const length = kind === "late-throw" || kind === "upgrade" ? 0 : await lengthOf(body);
      return { headers: ownHeaders(headers), length: kind === "events" ? length % 3 : length };
    }

    for (const host of HOSTS[runtime]) {
      for (const [kind, { status, isOpen }] of Object.entries(KINDS).filter(([kind]) =>
        hasKind(runtime, host, kind),
      )) {
        const hidden = hiddenBy(runtime, host, kind);
        const seen = { counted: [hidden.range ? 200 : status], settled: [hidden.range ? 200 : status] };
        const isTaken = async (cell) => assert.equal(await cell.isFree(), false, "the slot is free too soon");

        test(`${host}: ${kind}, read whole`, { timeout: 60_000 }, async (t) => {
          const [bare, cell] = [await begin(host, "bare", kind), await begin(host, "limited", kind)];
          t.after(() => bare.leave(cell.leave()));
          await isTaken(cell);
          assert.deepEqual(await readWhole(cell, kind, () => isTaken(cell)), await readWhole(bare, kind));
          await cell.frees();
          assert.deepEqual(await cell.outcome(), seen);
        });

        test(`${host}: ${kind}, left before the head`, { timeout: 60_000 }, async () => {
          const cell = await begin(host, "limited", kind);
          cell.leave();
          await until(
            async () => hidden.hangUp || (await cell.look()).hasClientLeft,
            "the host to see the client leave",
          );
          await isTaken(cell);
          await cell.look("head");
          if (hidden.handlerEnd) await cell.look("end");
          await cell.frees();
          assert.deepEqual(await cell.outcome(), hidden.hangUp ? seen : { counted: [], settled: [499] });
        });

        test(`${host}: ${kind}, left halfway`, { timeout: 60_000 }, async () => {
          const cell = await begin(host, "limited", kind);
          await cell.look("head");
          await cell.head;
          if (isOpen) await isTaken(cell);
          cell.leave();
          await cell.frees();
          assert.deepEqual(await cell.outcome(), seen);
        });
      }
    }
  });
}
