// Finds the running Cooper's own error class and registries. Its SDK cannot be a dependency.
import { realpathSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, dirname, extname, join } from "node:path";
import { pathToFileURL } from "node:url";
import { warnOnce } from "../common/errors.js";
import type { Trust } from "../http/options.js";

export const SDK_NAMES = ["cooper-stack", "cooper", "@eldridge-morgan/cooper"] as const;

export type CooperErrorClass = new (code: string, message: string) => Error & { retryAfter?: number };

export interface Registry {
  globalMiddleware: unknown[];
  routes: Map<string, { middleware?: unknown[]; stream?: string }>;
}

export interface Sdk {
  /** The bridge answers 429 only for an instance of this very class. */
  CooperError: CooperErrorClass;
  /** The app may fill another registry than the bridge's, so these are all that could be found. */
  registries(): Registry[];
  /** Cooper's bridge is this process's program. */
  inWorker: boolean;
}

interface Exports {
  CooperError?: CooperErrorClass;
  registry?: Registry;
}

/** Used where there is no Cooper, as in a plain unit test. */
class StandInError extends Error {
  override readonly name = "CooperError";
  readonly statusCode: number;

  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
    this.statusCode = code === "RATE_LIMITED" ? 429 : 400;
  }
}

/** What `find` returns, or nothing if it throws. */
export function attempt<T>(find: () => T): T[] {
  try {
    return [find()];
  } catch {
    return [];
  }
}

const beside = (file: string, name: string): string => join(dirname(file), name + extname(file));

const requireOfApp = (): NodeJS.Require =>
  createRequire(join(process.env.COOPER_PROJECT_ROOT || process.cwd(), "package.json"));

/** The bridge, if it is this process's program, and the root module of each SDK that the app can import. */
export function sdkFiles(): { bridge: string[]; roots: string[] } {
  const program = attempt(() => realpathSync(process.argv[1] as string));
  const bridge = program.filter((file) => /^bridge\.[jt]s$/.test(basename(file)));
  return { bridge, roots: SDK_NAMES.flatMap((name) => attempt(() => requireOfApp().resolve(name))) };
}

async function find(): Promise<Sdk> {
  const { bridge, roots } = sdkFiles();
  const appRequire = requireOfApp();
  const files = [...bridge.flatMap((file) => [beside(file, "error"), beside(file, "registry")]), ...roots];
  const load = (file: string): Promise<Exports> => import(pathToFileURL(file).href).catch(() => ({}));
  const modules = await Promise.all(files.map(load));
  const CooperError = modules.find((module) => module.CooperError)?.CooperError;
  if (CooperError === undefined) {
    warnOnce(
      "WARN_RATE_LIMIT_NO_HOST",
      "Cooper's SDK was not found, so a refusal is not Cooper's own error. For another framework, " +
        "import rateLimit from cooper-rate-limit/node, /fastify, /hono, /koa or /fetch.",
    );
  }
  // Under tsx an app without "type": "module" requires a second copy of the SDK, perhaps only later.
  const required = (): (Exports | undefined)[] =>
    [...bridge, ...roots].map((file) => appRequire.cache[beside(file, "registry")]?.exports);
  return {
    CooperError: CooperError ?? StandInError,
    registries: () => [...modules, ...required()].flatMap((module) => module?.registry ?? []),
    inWorker: bridge.length > 0,
  };
}

let found: Sdk | Promise<Sdk> | undefined;

/** A promise only until the first search has ended. */
export function sdk(): Sdk | Promise<Sdk> {
  found ??= find().then((sdk) => (found = sdk));
  return found;
}

/** It is global, since the app may import another copy of this package than the one that `run` came from. */
const DEFAULT_TRUST = Symbol.for("cooper-rate-limit.trustProxy");

/** The `trustProxy` of a limiter that gives none: the front alone, or what `run --trust-proxy` says. */
export const defaultTrust = (): Trust => Reflect.get(globalThis, DEFAULT_TRUST) ?? 1;

export function setDefaultTrust(trust: Trust): void {
  Reflect.set(globalThis, DEFAULT_TRUST, trust);
}
