// `cooper-rate-limit run`: starts Cooper on a private port, with the front before it and the preload in its worker.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { type CommandResult, Exit, span } from "../common/command.js";
import { reasonOf } from "../common/errors.js";
import { DRAIN_SECONDS, SIGNALS } from "../front/command.js";
import { log } from "../front/log.js";
import { type Front, startFront } from "../front/server.js";
import { type CooperProcess, startCooper } from "./cooper-process.js";
import { type RunSettings, readRunFlags } from "./flags.js";
import { appRoot, keepRecord, type RunRecord, writeRecord } from "./record.js";
import { listenForWorker, type WorkerEvent, type WorkerLink } from "./worker-link.js";

const LIMITS = {
  /** Cooper's first start downloads the images of its containers. */
  startMs: 600_000,
  /** Cooper listens as soon as its worker is ready. */
  listenMs: 15_000,
  /** Cooper stops three containers, and Docker gives each 10 s. */
  stopMs: 40_000,
};
const POLL_MS = 50;
/** Two events that have one cause, but come by different ways, arrive within this time of each other. */
const SAME_EVENT_MS = 500;
const LOOPBACK = "127.0.0.1";
/** A terminal that closes does not signal Cooper, which is in another process group. */
const STOP_SIGNALS = [...SIGNALS, "SIGHUP"] as const;

/** Cooper does not start another worker, and goes on saying that it is healthy. */
const WORKER_ENDED = "Cooper's worker has ended, so the app can answer no request.";
const NO_PRELOAD =
  "Cooper is listening, but its worker has not loaded the limiter, so nothing would be limited. The worker must " +
  "start within 10 s, on this machine, with NODE_OPTIONS and BUN_OPTIONS kept, under Bun, Node or Deno 2.9 or later.";

async function isListening(port: number): Promise<boolean> {
  const socket = connect(port, LOOPBACK);
  const connected = await once(socket, "connect").then(Boolean, () => false);
  socket.destroy();
  return connected;
}

/** A wildcard is no address to connect to. */
const publicUrl = ({ url }: Front): string => url.replace(/\/\/(0\.0\.0\.0|\[::\]):/, "//localhost:");

class Run {
  readonly #root = appRoot(".");
  readonly #secret = randomBytes(16).toString("hex");
  readonly #record: RunRecord;
  readonly #front: Front;
  #link: WorkerLink | undefined;
  #cooper: CooperProcess | undefined;
  #workerReadyAt: number | undefined;
  /** Set by the first signal or failure. */
  #ending: { at: number; failure: string | undefined } | undefined;
  #wake = (): void => {};

  constructor(
    readonly settings: RunSettings,
    readonly cooperPort: number,
    readonly limits: typeof LIMITS,
  ) {
    const target = { protocol: "http:", hostname: LOOPBACK, port: cooperPort } as const;
    const { port, host } = settings;
    // While Cooper starts, a 502 is no news.
    const logWhenReady = (message: string): void => void (this.#record.ready && log(message));
    this.#front = startFront({ target, port, host, secret: this.#secret }, {}, logWhenReady);
    this.#record = { pid: process.pid, url: publicUrl(this.#front), ready: false, stores: [] };
  }

  /** Serves until a signal or a failure, and resolves when nothing is left running. */
  async serve(): Promise<CommandResult> {
    const ended = new Promise<void>((resolve) => {
      this.#wake = resolve;
    });
    const onSignal = (): void => this.#onSignal();
    for (const signal of STOP_SIGNALS) process.on(signal, onSignal);
    const removeRecord = keepRecord(this.#root);
    await this.#start().catch((error) => this.#end(`Cooper could not be started: ${reasonOf(error)}`));
    await ended;

    const { failure } = this.#ending ?? {};
    this.#front.drain(failure ? 0 : DRAIN_SECONDS * 1000);
    await this.#front.closed;
    if ((await this.#cooper?.stop(this.limits.stopMs)) === false)
      log(
        `Cooper did not stop within ${span(this.limits.stopMs)}, and was killed. Its containers may still run.`,
      );
    this.#link?.close();
    removeRecord();
    for (const signal of STOP_SIGNALS) process.off(signal, onSignal);
    if (!failure) log("Stopped.");
    return { exit: failure ? Exit.finding : Exit.done, json: { error: failure }, lines: [] };
  }

  async #start(): Promise<void> {
    const { command, trustProxy } = this.settings;
    const { url } = this.#record;
    // This comes before Cooper's watcher starts, which would take the new folder for an edit.
    this.#save({});
    this.#link = await listenForWorker({ secret: this.#secret, url, trustProxy }, (message) =>
      this.#onMessage(message),
    );
    this.#cooper = startCooper(command, this.cooperPort, this.#link.path);
    void this.#cooper.ended.then((sentence) => this.#end(sentence));
    await this.#waitForCooper();
    if (this.#ending) return;
    this.#save({ ready: true });
    log(`The app is at ${url}. Cooper's own port, ${this.cooperPort}, refuses calls.`);
  }

  async #waitForCooper(): Promise<void> {
    const startedAt = performance.now();
    while (!this.#ending && !(await isListening(this.cooperPort))) {
      const [since, limitMs] =
        this.#workerReadyAt === undefined
          ? [startedAt, this.limits.startMs]
          : [this.#workerReadyAt, this.limits.listenMs];
      if (performance.now() - since > limitMs)
        this.#end(
          `Cooper did not listen on the --port that it was given, ${this.cooperPort}, within ${span(limitMs)}.`,
        );
      await sleep(POLL_MS);
    }
    if (!this.#ending && this.#workerReadyAt === undefined) await sleep(SAME_EVENT_MS);
    if (this.#workerReadyAt === undefined) this.#end(NO_PRELOAD);
  }

  #onMessage(message: WorkerEvent): void {
    if (this.#ending) return;
    if (message.type === "ready") this.#workerReadyAt = performance.now();
    else if (message.type === "stores") this.#save({ stores: message.stores });
    else if (message.type === "failed") this.#end(message.message);
    // A worker also ends when Cooper does, and that is then the better message.
    else setTimeout(() => this.#end(WORKER_ENDED), SAME_EVENT_MS).unref();
  }

  #onSignal(): void {
    if (this.#ending === undefined) {
      log(`Stopping. Open requests have up to ${DRAIN_SECONDS} s, and a second signal cuts them.`);
      this.#end(undefined);
    } else if (performance.now() - this.#ending.at > SAME_EVENT_MS) {
      // One Ctrl+C comes twice, since npx passes on its own copy.
      this.#front.drain(0);
    }
  }

  /** Only the first cause is reported, since the others follow from it. */
  #end(failure: string | undefined): void {
    if (this.#ending) return;
    this.#ending = { at: performance.now(), failure };
    if (failure) log(failure);
    this.#wake();
  }

  /** An app in a read-only folder is served all the same. */
  #save(change: Partial<RunRecord>): void {
    try {
      writeRecord(this.#root, Object.assign(this.#record, change));
    } catch (error) {
      if (change.ready)
        log(`Other commands will need --url, since .cooper/ cannot be written: ${reasonOf(error)}`);
    }
  }
}

/** Tests shorten the `limits`. */
export async function run(args: string[], limits: Partial<typeof LIMITS> = {}): Promise<CommandResult> {
  const settings = readRunFlags(args);
  // Whatever reads the log may go away. That is no reason to stop serving.
  process.stderr.on("error", () => {});
  // Cooper's port is held until the front has its own, so that the system cannot give both the same.
  const holder = createServer().listen(0, LOOPBACK);
  await once(holder, "listening");
  try {
    return new Run(settings, (holder.address() as AddressInfo).port, { ...LIMITS, ...limits }).serve();
  } finally {
    holder.close();
  }
}
