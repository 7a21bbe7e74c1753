// The side that faces clients: it listens, sorts what arrives, and drains.
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo, Socket } from "node:net";
import { Connections } from "./connections.js";
import { type Settings, urlOf } from "./flags.js";
import { codeOf, log } from "./log.js";
import { answer, answerOnSocket, BAD_TARGET, NO_TUNNELS } from "./own-answers.js";
import { headWithoutUpgrade, isWebSocket, prepare } from "./request.js";
import { Upstream } from "./upstream.js";

/**
 * A load balancer before the front must be the one to close an idle connection, or it may send a request into
 * one that is closing. AWS keeps them for 60 s, and Google Cloud for 600 s.
 */
const CLIENT_IDLE_MS = 620_000;

export interface Front {
  url: string;
  /** Stops listening, lets requests in flight finish, and cuts what is still open after `limitMs`. */
  drain(limitMs: number): void;
  /** Resolves at the end of a drain, to the number of connections that were cut. */
  closed: Promise<number>;
}

export async function startFront({ target, port, host }: Settings): Promise<Front> {
  const { createProxyServer } = await import("httpxy");
  const upstream = new Upstream(createProxyServer({ target, selfHandleResponse: true }), target);
  const connections = new Connections();
  const server = createServer({ keepAliveTimeout: CLIENT_IDLE_MS });

  server.on("connection", (socket) => connections.add(socket));
  server.on("request", (req, res) => {
    connections.serve(req.socket, res);
    if (!prepare(req)) answer(res, BAD_TARGET);
    else if (res.socket) upstream.forward(req, res);
    // A pipelined request waits for its turn, since until then it is not told when the client hangs up.
    else res.once("socket", () => upstream.forward(req, res));
  });
  server.on("upgrade", (req, socket: Socket, head) => {
    if (!isWebSocket(req)) {
      // Java's client and `curl --http2` offer h2c. Decline it, by parsing the request again without the offer.
      socket.unshift(Buffer.concat([headWithoutUpgrade(req), head]));
      server.emit("connection", socket);
    } else if (prepare(req)) {
      connections.tunnel(socket);
      upstream.tunnel(req, socket, head);
    } else answerOnSocket(socket, BAD_TARGET);
  });
  server.on("connect", (_, socket: Socket) => answerOnSocket(socket, NO_TUNNELS));

  await once(server.listen({ port, host }), "listening");
  server.on("error", (error) => log(`Could not accept a connection (${codeOf(error)}).`));
  const bound = server.address() as AddressInfo;

  let cut = 0;
  return {
    url: urlOf({ protocol: "http:", hostname: bound.address, port: bound.port }),
    drain(limitMs) {
      if (server.listening) server.close();
      connections.drain();
      setTimeout(() => {
        cut += connections.cut();
      }, limitMs).unref();
    },
    closed: new Promise((resolve) =>
      server.once("close", () => {
        upstream.close();
        resolve(cut);
      }),
    ),
  };
}
