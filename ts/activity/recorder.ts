// Puts names to the clients that the engine has counted, and adds the figures to the archive.
import { clearTimeout, setTimeout } from "node:timers";
import { ActionFailed, fewAtOnce } from "../admin/actions.js";
import { warnOnce } from "../errors.js";
import { native } from "../native.js";
import type { HeavyEvent, Queue, TallyEvent } from "../queue.js";
import { Form, type Request, type Target } from "../request.js";
import { type Archive, type Described, MINUTES } from "./archive.js";
import { type Bucket, cutLabel, type Entry, Kind, merge, Total } from "./bucket.js";

/** Held as they are now, so that fake timers neither see this one nor stop it. */
const [realSetTimeout, realClearTimeout] = [setTimeout, clearTimeout];
const WRITE_AFTER_MS = 5000;
/** Minutes of limiters that wait for Redis. Past this many, the oldest is dropped. */
const MOST_UNSENT = 2000;
/** A longer id takes too much of a bucket, so its digest stands for it. */
const LONGEST_ID = 65;
const LONGEST_KEPT_KEY = 256;

type Client = Pick<Entry, "id" | "label" | "key">;

interface Tally {
  target: Target;
  /** By the engine's numbers. */
  busy: Client[];
  refused: Client[];
  byId: Map<string, Client>;
}

interface Unsent {
  described: Described;
  at: number;
  bucket: Bucket;
}

function bucketOf(figures: TallyEvent, { target, busy, refused }: Tally): Bucket {
  const entry = (kind: number, client: Client | undefined, count: number): Entry[] =>
    client && count > 0 ? [{ kind, ...client, count, weight: count }] : [];
  const named = (kind: number, id: string, count: number): Entry[] => entry(kind, { id, label: "" }, count);
  // A shadow limiter lets every request through.
  const [stopped, stoppedInOutage] = target.shadow ? [0, 0] : [figures.refused, figures.outage[1]];
  return [
    named(Kind.total, Total.admitted, figures.checks - stopped),
    named(Kind.total, Total.refused, stopped),
    named(Kind.total, Total.wouldRefuse, figures.refused - stopped),
    named(Kind.total, Total.outageAdmitted, figures.outage[0] + figures.outage[1] - stoppedInOutage),
    named(Kind.total, Total.outageRefused, stoppedInOutage),
    ...figures.tiers.map((count, place) => named(Kind.cause, `tier:${target.tierNames[place]}`, count)),
    ...figures.causes.map(([cause, count]) => named(Kind.cause, cause, count)),
    ...figures.bans.map(([id, count]) => named(Kind.cause, `rule:${id}`, count)),
    ...figures.mostRefused.map(([number, count]) => entry(Kind.refused, refused[number], count)),
    ...figures.busiest.map(([number, count]) => entry(Kind.busy, busy[number], count)),
  ].flat();
}

export class Recorder {
  /** The engine's open tallies, by number. */
  readonly #tallies = new Map<number, Tally>();
  /** By limiter and minute. */
  readonly #unsent = new Map<string, Unsent>();
  #timer: NodeJS.Timeout | undefined;
  #writing: Promise<void> = Promise.resolve();
  #isStopped = false;

  /** `hashKeys` is `undefined` for a store in memory, which has no timer. */
  constructor(
    private readonly queue: Queue,
    readonly archive: Archive,
    private readonly hashKeys: boolean | undefined,
  ) {
    queue.listeners.heavy = (event, request) => request && this.#name(event, request);
    queue.listeners.tally = (event) => this.#take(event);
  }

  /** Adds all that this process has counted. It never rejects. */
  flush(keepsAlive = true): Promise<void> {
    if (this.#tallies.size > 0) this.queue.use((channel) => channel.closeTallies());
    if (this.#unsent.size > 0) this.#writing = this.#writing.then(() => this.#write(keepsAlive));
    return this.#writing;
  }

  /** Drops what is unsent, and resolves when nothing is on its way. The engine drops its own tallies. */
  async forget(): Promise<void> {
    this.#tallies.clear();
    this.#unsent.clear();
    this.archive.clear();
    await this.#writing;
    this.#unsent.clear();
  }

  stop(): void {
    this.#isStopped = true;
    realClearTimeout(this.#timer);
  }

  #name({ tally: number, busy, refused }: HeavyEvent, request: Request): void {
    const { target } = request;
    const tally: Tally = this.#tallies.get(number) ?? { target, busy: [], refused: [], byId: new Map() };
    this.#tallies.set(number, tally);
    this.#writeSoon();
    const id = this.#idOf(request);
    const isKept =
      this.hashKeys === undefined && request.form === Form.text && request.key.length <= LONGEST_KEPT_KEY;
    const client = tally.byId.get(id) ?? { id, label: "", key: isKept ? request.key : undefined };
    if (busy) tally.busy[busy] = client;
    if (refused) tally.refused[refused] = client;
    if (tally.byId.has(id)) return;
    tally.byId.set(id, client);
    target.label(request, (label) => {
      client.label = cutLabel(label);
    });
  }

  #idOf({ form, key, target }: Request): string {
    if (form === Form.address) return native.storedAddress(key, target.ipv6Subnet);
    const [digest = "", plain = ""] = native.storedForms(key);
    return this.hashKeys === false && plain.length <= LONGEST_ID ? plain : digest;
  }

  #take(figures: TallyEvent): void {
    const tally = this.#tallies.get(figures.tally);
    if (!tally) return;
    this.#tallies.delete(figures.tally);
    const { storedName: name, policyLabel: policy, tierNames: tiers, ipv6Subnet } = tally.target;
    const described = { name, policy, tiers, ipv6Subnet, hashKeys: this.hashKeys !== false };
    const unsent = { described, at: figures.at, bucket: bucketOf(figures, tally) };
    if (this.hashKeys === undefined) void this.#add(unsent, false);
    else this.#keep(unsent);
  }

  #keep(unsent: Unsent): void {
    const name = JSON.stringify([unsent.described, Math.floor(unsent.at / MINUTES.ms)]);
    const earlier = this.#unsent.get(name);
    this.#unsent.set(name, earlier ? { ...unsent, bucket: merge(earlier.bucket, unsent.bucket) } : unsent);
    const [oldest = ""] = this.#unsent.keys();
    if (this.#unsent.size > MOST_UNSENT) this.#unsent.delete(oldest);
  }

  #writeSoon(): void {
    if (this.hashKeys === undefined || this.#isStopped) return;
    this.#timer ??= realSetTimeout(() => {
      this.#timer = undefined;
      // A connection that has closed is left for the next check to open, so that activity starts no outage.
      if (this.queue.stats().connection !== "idle") void this.flush(false);
    }, WRITE_AFTER_MS).unref();
  }

  /** What certainly did not reach Redis is kept for later, so that an outage shows once it is over. */
  async #write(keepsAlive: boolean): Promise<void> {
    const all = [...this.#unsent.values()];
    this.#unsent.clear();
    let hasFailed = false;
    await fewAtOnce(all, async (unsent) => {
      if (!hasFailed && (await this.#add(unsent, keepsAlive))) return;
      hasFailed = true;
      this.#keep(unsent);
      this.#writeSoon();
    });
  }

  /** False if it may be sent again. */
  async #add({ described, at, bucket }: Unsent, keepsAlive: boolean): Promise<boolean> {
    const warn = (reason: string): void =>
      warnOnce("WARN_RATE_LIMIT_NO_ACTIVITY", `Some activity is not recorded. ${reason}.`);
    try {
      if (!(await this.archive.add(described, at, bucket, keepsAlive)))
        warn(
          `It is kept for ${native.MAX_LIMITERS} limiters at most. Put what varies into the key, and not the name`,
        );
      return true;
    } catch (error) {
      if (!(error instanceof ActionFailed)) return true;
      // A server that is full or read-only will be reported as an outage, and may recover.
      const isPassing =
        !error.fault ||
        (error.fault.cause === "refused" && !/WRONGTYPE/.test(error.fault.detail) && !error.mayHaveRun);
      if (!isPassing) warn(error.message);
      return error.mayHaveRun || !isPassing;
    }
  }
}
