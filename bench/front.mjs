// A server with no limiter, reached directly, through nginx, or through `cooper-rate-limit front`.
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { inTurn } from "../__test__/support/kit.mjs";
import { residentOf, start as startProgram, writeFiles } from "../__test__/support/programs.mjs";
import { freePort, scratchFolder, until } from "../__test__/support/servers.mjs";
import { here, program, start } from "./children.mjs";
import { DIRECT, NGINX, NO_LIMITER } from "./loads.mjs";
import { warmUp, wrk } from "./wrk.mjs";

const HOST = "127.0.0.1";
/** Idle connections are weighed once they have been so for this long. */
const IDLE_MS = 2000;

async function startOurs(to, port) {
  const flags = ["--to", `${to}`, "--port", `${port}`, "--host", HOST];
  return startProgram([process.execPath, here("../dist/cli/main.js"), "front", ...flags], { timeout: 0 });
}

/** One worker, which does what the front does to a request: it appends the address, and keeps its upstreams alive. */
async function startNginx(to, port) {
  await program("nginx", ["-v"], "Install it, or leave out the loads of the front.");
  const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(
    (kind) => `${kind}_temp_path temp;`,
  );
  const config = `
    daemon off; master_process off; pid pid; error_log stderr;
    events { worker_connections 12000; }
    http {
      access_log off; keepalive_requests 1000000000; ${temporary.join(" ")}
      upstream app { server ${HOST}:${to}; keepalive 128; keepalive_requests 1000000000; }
      server {
        listen ${HOST}:${port};
        location / {
          proxy_pass http://app; proxy_http_version 1.1;
          proxy_set_header Connection ""; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        }
      }
    }`;
  const folder = writeFiles(scratchFolder(), { "nginx.conf": config });
  return startProgram(["nginx", "-e", "stderr", "-p", folder, "-c", join(folder, "nginx.conf")], {
    timeout: 0,
  });
}

/** In megabytes, with `count` connections that have each made a request. */
async function weighIdle(proxy, port, count) {
  const sockets = await inTurn(count, async () => {
    const socket = connect(port, HOST);
    socket.write("GET / HTTP/1.1\r\nHost: app\r\n\r\n");
    assert.match(String(await once(socket, "data")), /^HTTP\/1.1 200 /);
    return socket;
  });
  await sleep(IDLE_MS);
  const resident = residentOf(proxy);
  assert(
    sockets.every((socket) => socket.readyState === "open"),
    "Some idle connections were closed.",
  );
  for (const socket of sockets) socket.resetAndDestroy();
  return resident;
}

export async function viaFront(name, load, { defer }) {
  const server = start("http-server.mjs", { name: NO_LIMITER, load });
  defer(server.stop);
  const to = await server.next();
  const port = name === DIRECT ? to : await freePort();
  const proxy = name === DIRECT ? undefined : await (name === NGINX ? startNginx : startOurs)(to, port);
  defer(() => proxy?.child.kill());
  const url = `http://${HOST}:${port}`;
  await until(
    () =>
      fetch(url).then(
        (response) => response.text(),
        () => false,
      ),
    name,
  );
  await warmUp(url, load);
  const memory = proxy &&
    load.idle && { busyMb: residentOf(proxy), idleMb: await weighIdle(proxy, port, load.idle) };
  return { turn: async (seconds) => ({ ...(await wrk(url, load, seconds)), ...memory }) };
}
