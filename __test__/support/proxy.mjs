// A TCP proxy in front of a test's own Redis, which misbehaves on request.
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

/**
 * `hooks.request` and `hooks.reply` see each chunk with its link, and may return false to swallow it, a
 * number of milliseconds to delay it, or a promise to hold it until that resolves. Order is kept.
 */
export async function startProxy(port, hooks = {}) {
  const links = new Set();
  const server = createServer({ noDelay: true }, (client) => {
    const upstream = connect({ port: proxy.port, host: "127.0.0.1", noDelay: true });
    const link = {
      client,
      silent: false,
      drop: () => links.delete(link) && client.destroy() && upstream.destroy(),
    };
    links.add(link);
    proxy.connections++;
    for (const [from, to, hook] of [
      [client, upstream, "request"],
      [upstream, client, "reply"],
    ]) {
      let order = Promise.resolve();
      from.on("data", (chunk) => {
        const verdict = link.silent ? false : hooks[hook]?.(chunk, link);
        const due = verdict > 0 ? sleep(verdict) : verdict;
        if (verdict !== false) order = order.then(() => due).then(() => to.write(chunk));
      });
      from.on("error", link.drop).on("close", link.drop);
    }
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  const proxy = {
    /** Where new connections go. */
    port,
    hooks,
    links,
    connections: 0,
    url: `redis://127.0.0.1:${server.address().port}`,
    /** The connections that exist now go quiet for good. New ones work. */
    silence() {
      for (const link of links) link.silent = true;
    },
    drop() {
      for (const link of links) link.drop();
    },
    stop() {
      server.close();
      proxy.drop();
    },
  };
  return proxy;
}

/** A hook that closes the connection in place of passing the chunk on. */
export function dropLink(_, link) {
  link.drop();
  return false;
}
