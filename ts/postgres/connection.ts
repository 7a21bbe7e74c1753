// Runs statements on the user's pool, within a time limit, and words its errors.
import { clearTimeout, setTimeout } from "node:timers";
import { reasonOf } from "../common/errors.js";

interface QueryConfig {
  text: string;
  values?: unknown[];
  types: { getTypeParser(): (value: unknown) => string };
}

interface Client {
  query(config: QueryConfig): Promise<{ rows: unknown[] }>;
  release(destroy?: boolean): void;
  on(event: "error", listener: () => void): unknown;
  off(event: "error", listener: () => void): unknown;
}

/** What is used of a `Pool` from `pg`. */
export interface Pool {
  connect(): Promise<unknown>;
  on(event: "error", listener: () => void): unknown;
  readonly totalCount: number;
}

/** Each column comes as Postgres's text, whatever parsers the app has set. */
export type Query = <Row>(text: string, values?: unknown[]) => Promise<Row[]>;

const TIMEOUT_MS = 10_000;
/** A pool has no timeout of its own, and cannot cancel a wait. After this many that never ended, no more are started. */
const MOST_STUCK = 2;
const AS_TEXT = { getTypeParser: () => String };

/** Held as they are now, so that fake timers do not stop them. */
const [realSetTimeout, realClearTimeout] = [setTimeout, clearTimeout];
const ignore = (): void => {};
const watched = new WeakSet<Pool>();

export class Connections {
  #stuck = 0;

  constructor(private readonly pool: Pool) {
    // Without a listener, a restart of Postgres would end the process through a connection that the ledger has left idle.
    if (!watched.has(pool)) pool.on("error", ignore);
    watched.add(pool);
  }

  /** `work` has one connection to itself. If it fails, that connection is closed, which ends its transaction. */
  async use<Result>(work: (query: Query) => Promise<Result>): Promise<Result> {
    let timer: NodeJS.Timeout | undefined;
    const late = new Promise<never>((_, reject) => {
      timer = realSetTimeout(() => reject(new Error(`no answer within ${TIMEOUT_MS / 1000} s`)), TIMEOUT_MS);
    });
    late.catch(ignore);
    let client: Client | undefined;
    let hasFailed = true;
    try {
      const taken = await this.#connect(late);
      client = taken;
      const query: Query = async <Row>(text: string, values?: unknown[]) =>
        (await taken.query({ text, ...(values && { values }), types: AS_TEXT })).rows as Row[];
      const result = await Promise.race([work(query), late]);
      hasFailed = false;
      return result;
    } finally {
      realClearTimeout(timer);
      if (!hasFailed) client?.off("error", ignore);
      client?.release(hasFailed);
    }
  }

  async #connect(late: Promise<never>): Promise<Client> {
    if (this.#stuck >= MOST_STUCK) throw new Error("the pool gives no connection");
    const connecting = this.pool.connect() as Promise<Client>;
    try {
      const client = await Promise.race([connecting, late]);
      client.on("error", ignore);
      return client;
    } catch (error) {
      this.#stuck++;
      void connecting
        .then((client) => client.release())
        .catch(ignore)
        .then(() => this.#stuck--);
      throw error;
    }
  }
}

/** A system's error may quote a host name, which in a malformed URL is part of the password. So only its code is given. */
export function causeOf(error: unknown): string {
  const { code, severity } = (error ?? {}) as { code?: unknown; severity?: unknown };
  if (
    severity === undefined &&
    typeof code === "string" &&
    /^E[A-Z_]+$/.test(code) &&
    !code.startsWith("ERR_RATE")
  )
    return `the connection failed with ${code}`;
  const remedy = code === "42501" ? ". Grant that right, as docs/reference/ledger.md shows" : "";
  return reasonOf(error).replace(/\.$/, "") + remedy;
}
