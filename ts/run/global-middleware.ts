// Loads the files that call `cooper.use`, and on a hot reload replaces what they added. Cooper itself does not
// load most of them, and only ever appends to its list.
import { existsSync } from "node:fs";
import { basename } from "node:path";
import { pathToFileURL } from "node:url";
import { stripVTControlCharacters } from "node:util";
import type { Registry, Sdk } from "../adapters/cooper-sdk.js";
import { reasonOf } from "../common/errors.js";
import { type Caller, callerIn } from "./caller.js";
import { filesForGlobals, pathFrom, readSources } from "./sources.js";

interface Registration {
  middleware: unknown;
  /** Undefined for one that a package added by itself. No reload runs that again, so it stays. */
  caller: Caller | undefined;
  /** How many reloads had come when it was added. */
  version: number;
}

const TSX_ADVICE = " This Node cannot load TypeScript. Install Bun, or run: npm install tsx";

/** Why an import failed, on one line. */
function explain(thrown: unknown): string {
  // Bun gives syntax errors as a list of objects that are no instances of Error.
  const { message = reasonOf(thrown), code, position } = Object(Object(thrown).errors?.[0] ?? thrown);
  if (/^ERR_RATE_LIMIT_\w+_OPTION$/.test(code)) return "it has the bad option above.";
  const where = position?.line ? ` (line ${position.line} of ${basename(position.file)})` : "";
  const reason = stripVTControlCharacters(`${message}${where}`).replace(/\s+/g, " ").replace(/\.?$/, ".");
  return code === "ERR_UNKNOWN_FILE_EXTENSION" ? reason + TSX_ADVICE : reason;
}

export class GlobalMiddleware {
  readonly #root: string;
  readonly #host: Sdk;
  readonly #guard: unknown;
  /** The array that the bridge reads for each request. */
  readonly #list: unknown[];
  readonly #watched = new Set<Registry>();
  #live: Registration[] = [];
  /** During a load, what will replace `#live` if every file loads. */
  #next: Registration[] | undefined;
  /** The bridge counts reloads too, and imports a file with the count as `?v=`. */
  #version = 0;

  constructor(root: string, host: Sdk, guard: unknown) {
    const [registry] = host.registries();
    if (!registry)
      throw new Error("This release of Cooper has no registry beside its bridge, so run cannot serve it.");
    this.#root = root;
    this.#host = host;
    this.#guard = guard;
    this.#list = registry.globalMiddleware;
    this.#watchRegistries(undefined);
  }

  /** If it rejects, the list is as it was. */
  async load(): Promise<void> {
    // With the bridge's own URL, a file that both import runs once.
    let query = this.#version === 0 ? "" : `?v=${this.#version}`;
    try {
      for (;;) {
        const version = this.#version;
        this.#next = [];
        const files = filesForGlobals(readSources(this.#root)).map(({ path }) => path);
        const failure = await this.#importAll(files, query);
        if (version === this.#version) {
          if (failure) throw failure;
          return this.#replace(this.#next, files);
        }
        // Another reload came meanwhile, and the bridge may have run files under its URL already.
        query = `?v=${this.#version}&again`;
      }
    } finally {
      this.#next = undefined;
    }
  }

  async reload(): Promise<void> {
    this.#version++;
    if (this.#next === undefined) await this.load();
  }

  /** It goes on after a failure, or a route's file would add its middleware later, beside the old. */
  async #importAll(files: string[], query: string): Promise<Error | undefined> {
    const earlier = this.#live.flatMap(({ caller }) => (caller && !caller.deferred ? caller.file : []));
    let failure: Error | undefined;
    for (const file of new Set([...files, ...earlier.filter(existsSync)])) {
      await this.#import(file, query).catch((error) => {
        // A file that only imports the faulty one comes before it, and fails with the same error.
        if (failure && failure.cause !== error) return;
        failure = new Error(`${pathFrom(this.#root, file)} could not be loaded: ${explain(error)}`, {
          cause: error,
        });
      });
      this.#watchRegistries({ file, deferred: false });
    }
    return failure;
  }

  async #import(file: string, query: string): Promise<void> {
    const url = pathToFileURL(file).href + query;
    const wasRequired = query !== "" && !process.versions.bun && file in require.cache;
    await import(url);
    if (!wasRequired || this.#next?.some(({ caller }) => caller?.file === file)) return;
    // Node does not run a CommonJS file again for a new query, and its middleware would be lost.
    delete require.cache[file];
    await import(`${url}&uncached`);
  }

  /** The app may have its own copy of the SDK, whose list the bridge never reads. `caller` has just loaded it. */
  #watchRegistries(caller: Caller | undefined): void {
    for (const registry of this.#host.registries()) {
      if (this.#watched.has(registry)) continue;
      this.#watched.add(registry);
      this.#add(registry.globalMiddleware.splice(0), caller);
      Object.defineProperty(registry.globalMiddleware, "push", {
        value: (...added: unknown[]) => this.#add(added, callerIn(this.#root)),
      });
    }
  }

  #add(added: unknown[], caller: Caller | undefined): void {
    const version = this.#version;
    const entries = added.map((middleware) => ({ middleware, caller, version }));
    if (caller && this.#next) {
      this.#next.push(...entries);
      return;
    }
    const isReplaced = (old: Registration): boolean =>
      caller !== undefined &&
      old.caller?.file === caller.file &&
      old.caller.deferred &&
      old.version < version;
    this.#publish([...this.#live.filter((old) => !isReplaced(old)), ...entries]);
  }

  #replace(next: Registration[], files: string[]): void {
    // A function that has not run again may yet do so, and until then its middleware must go on.
    const stays = ({ caller }: Registration): boolean =>
      !caller ||
      (caller.deferred &&
        files.includes(caller.file) &&
        !next.some((entry) => entry.caller?.file === caller.file));
    this.#publish([...this.#live.filter(stays), ...next]);
  }

  /** Files keep their order, though a reload may run them in another. */
  #publish(entries: Registration[]): void {
    const order = [...this.#live, ...entries].map(({ caller }) => caller?.file);
    this.#live = entries.sort((a, b) => order.indexOf(a.caller?.file) - order.indexOf(b.caller?.file));
    this.#list.splice(0, this.#list.length, this.#guard, ...this.#live.map(({ middleware }) => middleware));
  }
}
