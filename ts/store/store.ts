// Stores as users hold them. Several handles may share one backend, and with it one connection.
import { activityOf } from "../admin/activity/report.js";
import { explain, explanationOf } from "../admin/explain.js";
import { closed, warnOnce } from "../common/errors.js";
import {
  DEFAULT_MAX_KEYS,
  type RedisSettings,
  readDrain,
  readMemoryOptions,
  readRedisOptions,
  urlFromEnvironment,
} from "../options/store.js";
import type { Queue } from "../queue/queue.js";
import type { Store, StoreStats } from "../types.js";
import { Backend } from "./backend.js";
import { Holds } from "./holds.js";

export interface Handle {
  readonly id: number;
  readonly backend: Backend;
  readonly queue: Queue;
  readonly holds: Holds;
  /** While it drains it admits nobody, but takes every other call. */
  state: "open" | "draining" | "closed";
}

/** A store that is down tries to connect every 250 ms. This is time for two tries. */
const RECONNECT_MS = 600;

let opened = 0;
const handles = new WeakMap<object, Handle>();
/** An entry goes when its last handle is closed. */
const connections = new Set<{ settings: RedisSettings; backend: Backend; holders: number }>();
let fallback: Store | undefined;

/** Stores in memory that have a ledger, until they are closed. */
const withLedgers = new Set<Backend>();
let watchesExit = false;

/** Charges that Redis has not confirmed keep no process alive, so one that ends with some warns of their total. */
export function reportUnconfirmedAtExit(): void {
  if (watchesExit) return;
  watchesExit = true;
  process.once("exit", () => {
    for (const { backend } of connections) backend.queue.giveUp();
    for (const backend of withLedgers) backend.queue.giveUp();
  });
}

export function handleOf(store: unknown): Handle | undefined {
  return handles.get(store as object);
}

/** `release` says whether this was the backend's last holder. */
function open(backend: Backend, release: () => boolean): Store {
  const { queue, rules } = backend;
  const handle: Handle = { id: opened++, backend, queue, holds: new Holds(), state: "open" };
  let closing: Promise<void> | undefined;
  let last: StoreStats | undefined;
  async function close(drainMs: number): Promise<void> {
    handle.state = drainMs > 0 ? "draining" : "closed";
    const drainedAt = queue.timer.now() + drainMs;
    await queue.endWaits(handle.id);
    await handle.holds.released(drainMs);
    handle.state = "closed";
    handle.holds.close();
    await queue.settled();
    const isLast = release();
    await Promise.all([queue.closeHandle(handle.id, isLast), backend.flush()]);
    const patienceMs = Math.max(drainedAt - queue.timer.now(), RECONNECT_MS);
    await Promise.all([
      backend.ledger?.flush(queue.timer.now() + patienceMs, isLast),
      isLast && queue.sendUnconfirmed(handle.id, patienceMs),
    ]);
    if (isLast) queue.giveUp();
    last = { ...queue.stats(), connection: "closed" };
    if (isLast) backend.close();
  }
  const ifOpen = async <Result>(work: () => Promise<Result>): Promise<Result> =>
    handle.state === "closed" ? Promise.reject(closed()) : work();
  const store: Store = {
    async close(options) {
      closing ??= close(readDrain(options));
      await closing;
    },
    stats: () => last ?? queue.stats(),
    clear: () => ifOpen(() => backend.clear()),
    activity: (options) => ifOpen(async () => (await backend.activity(options)).limiters.map(activityOf)),
    explain: (client, options) =>
      ifOpen(async () => (await explain(backend.actions, client, options)).map(explanationOf)),
    rules: {
      add: ((given: unknown, options: unknown) =>
        ifOpen(async () =>
          Array.isArray(given) ? rules.addAll(given, options) : (await rules.add(given, options)).rule,
        )) as Store["rules"]["add"],
      list: () => ifOpen(() => rules.list()),
      remove: (id, options) => ifOpen(async () => (await rules.remove(id, options)) !== undefined),
      history: () => ifOpen(() => rules.history()),
    },
  };
  handles.set(store, handle);
  return store;
}

export function openMemoryStore(options: unknown): Store {
  const backend = new Backend(readMemoryOptions(options));
  if (backend.ledger) withLedgers.add(backend);
  return open(backend, () => withLedgers.delete(backend) || true);
}

let connectionListener: ((settings: RedisSettings) => void) | undefined;

/** `listener` hears of each Redis store that needs a new connection. */
export function onConnection(listener: (settings: RedisSettings) => void): void {
  connectionListener = listener;
}

export function openRedisStore(options: unknown): Store {
  const settings = readRedisOptions(options);
  const isEqual = (other: RedisSettings): boolean =>
    other.json === settings.json &&
    other.password === settings.password &&
    other.ledger?.ledger === settings.ledger?.ledger;
  const shared = [...connections].find((connection) => isEqual(connection.settings));
  const connection = shared ?? {
    settings,
    backend: new Backend({ maxKeys: DEFAULT_MAX_KEYS, ledger: settings.ledger }, settings),
    holders: 0,
  };
  connections.add(connection);
  if (!shared) connectionListener?.(settings);
  connection.holders++;
  return open(connection.backend, () => --connection.holders === 0 && connections.delete(connection));
}

/** Nobody can close it, so it lasts as long as the process. */
export function defaultStore(): Handle {
  if (urlFromEnvironment()) return handleOf(openRedisStore(undefined)) as Handle;
  warnOnce(
    "WARN_RATE_LIMIT_MEMORY_STORE",
    "Neither COOPER_VALKEY_URL nor COOPER_CACHE_URL is set, so each process counts alone, in its memory. " +
      "Set one, or pass store: memoryStore() if that is what you want.",
  );
  fallback ??= openMemoryStore(undefined);
  return handleOf(fallback) as Handle;
}
