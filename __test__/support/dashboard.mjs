// What the dashboard's tests share: servers on loopback, the command, and raw requests.
import { once } from "node:events";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { root, start } from "./programs.mjs";
import { until } from "./servers.mjs";

/** The URL of a server that is closed after the test. */
export async function serve(t, listener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** The running command, once it has printed. It is stopped after the test. */
export async function startCommand(t, args) {
  const program = start([process.execPath, join(root, "dist/cli/main.js"), "dashboard", ...args], {
    timeout: 600_000,
  });
  t.after(() => program.child.kill("SIGKILL"));
  await until(() => program.stdout.endsWith("\n") || program.code !== undefined, "the dashboard's URL");
  const [url, origin, token] = /(http:[^#]+)\/#token=([\w-]+)/.exec(program.stdout) ?? [];
  return Object.assign(program, { url, origin, token, bearer: { authorization: `Bearer ${token}` } });
}

/** Not fetch, which does not let a caller set Host. */
export async function ask(url, { method = "GET", headers, body } = {}) {
  const [response] = await once(request(url, { method, headers, agent: false }).end(body), "response");
  const text = Buffer.concat(await response.toArray()).toString();
  const isJson = text.startsWith("{");
  return {
    status: response.statusCode,
    headers: response.headers,
    text,
    ...(isJson && { json: JSON.parse(text) }),
  };
}

/** A call as the page makes it. */
export const call = (url, name, input, headers) =>
  ask(url, {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
    body: JSON.stringify({ call: name, input }),
  });
