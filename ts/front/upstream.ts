// The side that faces Cooper. Every connection goes to the one target, whatever a request says.
import { type ClientRequest, Agent as HttpAgent, type IncomingMessage, type ServerResponse } from "node:http";
import { Agent as HttpsAgent } from "node:https";
import { isIP, type Socket } from "node:net";
import type { ProxyServer } from "httpxy" with { "resolution-mode": "import" };
import { type Target, urlOf } from "./flags.js";
import { codeOf, log } from "./log.js";
import { answer, answerOnSocket, BAD_GATEWAY } from "./own-answers.js";
import { relay } from "./response.js";

/** The front closes an idle connection first, so as not to send into one that is closing. Few servers allow under 5 s. */
const IDLE_MS = 4000;
/** A host that is gone sends no reset, and the system would try for two minutes. */
const CONNECT_MS = 5000;
/** An outage fails every request, and must not flood the log. */
const LOG_EVERY_MS = 10_000;

const SAFE_METHODS = ["GET", "HEAD", "OPTIONS"];
const KEEP_ALIVE = { connection: "keep-alive" };

function agentFor({ protocol, hostname }: Target, keepAlive: boolean): HttpAgent {
  const options = keepAlive ? { keepAlive, timeout: IDLE_MS } : {};
  if (protocol === "http:") return new HttpAgent(options);
  // Node would otherwise take the name to ask for, and to verify, from the client's Host header.
  return new HttpsAgent({ ...options, servername: isIP(hostname) ? "" : hostname });
}

function limitConnecting(request: ClientRequest, socket: Socket | null): void {
  if (!socket?.connecting) return;
  const giveUp = (): unknown => request.destroy(Object.assign(new Error("connect"), { code: "ETIMEDOUT" }));
  const timer = setTimeout(giveUp, CONNECT_MS);
  const clear = (): void => clearTimeout(timer);
  socket.once("connect", clear).once("close", clear);
}

function canRepeat({ method = "", headers }: IncomingMessage): boolean {
  const hasBody = headers["transfer-encoding"] !== undefined || Number(headers["content-length"]) > 0;
  return SAFE_METHODS.includes(method) && !hasBody;
}

export class Upstream {
  private readonly pooled: HttpAgent;
  private readonly fresh: HttpAgent;
  /** Requests that went out on a connection from the pool, and have no response yet. */
  private readonly onReused = new WeakSet<IncomingMessage>();
  private loggedAt = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly proxy: ProxyServer,
    private readonly target: Target,
  ) {
    this.pooled = agentFor(target, true);
    this.fresh = agentFor(target, false);
    proxy.on("proxyReq", (request, req) => {
      if (request.reusedSocket) this.onReused.add(req);
      else limitConnecting(request, request.socket);
    });
    proxy.on("proxyRes", (response, req, res) => {
      this.onReused.delete(req);
      relay(response, res).catch((error: unknown) => this.fail(error, res));
    });
    proxy.on("proxyReqWs", (request, _, client) => this.watchHandshake(request, client));
  }

  forward(req: IncomingMessage, res: ServerResponse, agent = this.pooled): void {
    delete req.headers.upgrade;
    const options = { agent, headers: agent === this.pooled ? KEEP_ALIVE : { connection: "close" } };
    this.proxy.web(req, res, options).catch((error: unknown) => {
      // Cooper may have closed the connection just as it was reused. It may also have run the request, so only
      // one that changes nothing is sent again.
      if (this.onReused.delete(req) && canRepeat(req) && !res.destroyed) this.forward(req, res, this.fresh);
      else this.fail(error, res);
    });
  }

  tunnel(req: IncomingMessage, client: Socket, head: Buffer): void {
    client.once("finish", () => client.destroy());
    // A body's length with no body after it would leave Cooper waiting.
    delete req.headers["content-length"];
    delete req.headers["transfer-encoding"];
    this.proxy.ws(req, client, { agent: this.fresh }, head).catch(() => client.destroySoon());
  }

  close(): void {
    this.pooled.destroy();
    this.fresh.destroy();
  }

  /** Adds what httpxy leaves out: a 502, and closing Cooper's end whenever the client's closes. */
  private watchHandshake(request: ClientRequest, client: Socket): void {
    const hangUp = (): unknown => client.destroy();
    const refuse = (error: Error): void => {
      if (client.destroyed) return;
      this.logFailure(error);
      answerOnSocket(client, BAD_GATEWAY);
    };
    client.once("end", hangUp).once("close", () => request.destroy());
    request.once("socket", (socket) => limitConnecting(request, socket));
    request.once("error", refuse);
    request.once("response", () => request.off("error", refuse));
    request.once("upgrade", (_, socket) => {
      client.off("end", hangUp).once("close", () => socket.destroy());
    });
  }

  private fail(error: unknown, res: ServerResponse): void {
    if (res.destroyed || res.writableEnded) return;
    this.logFailure(error);
    if (res.headersSent) {
      res.destroy();
      return;
    }
    // The rest of an upload must be read, or the connection could take no further request.
    res.req.resume();
    answer(res, BAD_GATEWAY);
  }

  private logFailure(error: unknown): void {
    if (performance.now() - this.loggedAt < LOG_EVERY_MS) return;
    this.loggedAt = performance.now();
    log(`Cooper at ${urlOf(this.target)} did not answer (${codeOf(error)}). Clients get 502 until it does.`);
  }
}
