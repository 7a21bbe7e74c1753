// Where activity is kept: in Redis, by src/store/redis/activity.lua, or in this process.
import type { Actions } from "../admin/actions.js";
import { displayName, type Name } from "../name.js";
import { native } from "../native.js";
import { type Bucket, decode, encode, merge } from "./bucket.js";

/** A bucket is kept until it is `count` buckets old. */
export const MINUTES = { mark: "m", ms: 60_000, count: 61 };
export const HOURS = { mark: "h", ms: 3_600_000, count: 49 };
export type Scale = typeof MINUTES;
const SCALES = [MINUTES, HOURS];

/** One policy of one limiter, as the index has it. */
export interface Described {
  name: Name;
  policy: string;
  /** Each tier's name, or else its label. */
  tiers: string[];
  ipv6Subnet: number;
  hashKeys: boolean;
}

export interface Known extends Described {
  /** Its name as people write it. */
  limiter: string;
}

export interface Archive {
  /** False if there are too many limiters. */
  add(described: Described, at: number, bucket: Bucket, keepsAlive: boolean): Promise<boolean>;
  /** With the time by the store's clock. */
  index(): Promise<{ now: number; known: Known[] }>;
  read(limiter: string, scale: Scale, numbers: number[]): Promise<Bucket[]>;
  /** The key that has this digest, where a counter is found only by its key. */
  keyOf(id: string): string | undefined;
  /** Forgets what this process holds. */
  clear(): void;
}

const numberAt = (time: number, scale: Scale): number => Math.floor(time / scale.ms);
const expiryOf = (number: number, scale: Scale): number => (number + scale.count) * scale.ms;
const bucketName = (limiter: string, scale: Scale, number: number): string =>
  `${encodeURIComponent(limiter)}:${scale.mark}${number}`;
const known = (described: Described): Known => ({ ...described, limiter: displayName(described.name) });

function knownIn(line: string): Known[] {
  try {
    return [known(JSON.parse(String(line.split("\t")[2])))];
  } catch {
    return [];
  }
}

export class RedisArchive implements Archive {
  readonly #start: string;

  constructor(
    private readonly actions: Actions,
    prefix: string,
  ) {
    this.#start = `${prefix}:activity:{all}:`;
  }

  async add(described: Described, at: number, bucket: Bucket, keepsAlive: boolean): Promise<boolean> {
    const limiter = displayName(described.name);
    const names = SCALES.map((scale) => bucketName(limiter, scale, numberAt(at, scale)));
    const expiries = SCALES.map((scale) => String(expiryOf(numberAt(at, scale), scale)));
    const args = ["add", encodeURIComponent(limiter), JSON.stringify(described), encode(bucket), ...expiries];
    return (await this.#run(names, args, keepsAlive)).length === 0;
  }

  async index(): Promise<{ now: number; known: Known[] }> {
    const { now, values } = await this.#read([]);
    return { now, known: String(values[0]).split("\n").flatMap(knownIn) };
  }

  async read(limiter: string, scale: Scale, numbers: number[]): Promise<Bucket[]> {
    const { values } = await this.#read(numbers.map((number) => bucketName(limiter, scale, number)));
    return values.slice(1).map(decode);
  }

  keyOf(): undefined {}

  clear(): void {}

  /** The index comes first. */
  async #read(names: string[]): Promise<{ now: number; values: Buffer[] }> {
    const reply = await this.#run(names, ["read"], true);
    const values: Buffer[] = [];
    for (let at = 8; at < reply.length; at += 4 + reply.readUInt32BE(at))
      values.push(reply.subarray(at + 4, at + 4 + reply.readUInt32BE(at)));
    return { now: reply.readDoubleBE(), values };
  }

  #run(names: string[], args: (string | Buffer)[], keepsAlive: boolean): Promise<Buffer> {
    const keys = ["index", ...names].map((name) => this.#start + name);
    return this.actions.run("activity", keys, args, keepsAlive);
  }
}

interface Shelf {
  /** By their JSON. */
  policies: Map<string, Known>;
  buckets: Map<string, { bucket: Bucket; expires: number }>;
}

const MOST_POLICIES = 8;

export class MemoryArchive implements Archive {
  /** By limiter. */
  readonly #shelves = new Map<string, Shelf>();
  #prunedAt = 0;

  constructor(private readonly now: () => number) {}

  async add(described: Described, at: number, added: Bucket): Promise<boolean> {
    this.#prune(at);
    const limiter = displayName(described.name);
    const shelf: Shelf = this.#shelves.get(limiter) ?? { policies: new Map(), buckets: new Map() };
    if (shelf.buckets.size === 0 && this.#shelves.size >= native.MAX_LIMITERS) return false;
    this.#shelves.set(limiter, shelf);
    if (shelf.policies.size < MOST_POLICIES) shelf.policies.set(JSON.stringify(described), known(described));
    for (const scale of SCALES) {
      const name = bucketName(limiter, scale, numberAt(at, scale));
      const bucket = merge(shelf.buckets.get(name)?.bucket ?? [], added);
      shelf.buckets.set(name, { bucket, expires: expiryOf(numberAt(at, scale), scale) });
    }
    return true;
  }

  async index(): Promise<{ now: number; known: Known[] }> {
    const now = this.now();
    this.#prune(now);
    return { now, known: [...this.#shelves.values()].flatMap((shelf) => [...shelf.policies.values()]) };
  }

  async read(limiter: string, scale: Scale, numbers: number[]): Promise<Bucket[]> {
    const buckets = this.#shelves.get(limiter)?.buckets;
    return numbers.map((number) => buckets?.get(bucketName(limiter, scale, number))?.bucket ?? []);
  }

  keyOf(id: string): string | undefined {
    const buckets = [...this.#shelves.values()].flatMap((shelf) => [...shelf.buckets.values()]);
    return buckets.flatMap(({ bucket }) => bucket).find((entry) => entry.id === id && entry.key !== undefined)
      ?.key;
  }

  clear(): void {
    this.#shelves.clear();
  }

  #prune(now: number): void {
    if (numberAt(now, MINUTES) === numberAt(this.#prunedAt, MINUTES)) return;
    this.#prunedAt = now;
    for (const [limiter, { buckets }] of this.#shelves) {
      for (const [name, { expires }] of buckets) if (expires <= now) buckets.delete(name);
      if (buckets.size === 0) this.#shelves.delete(limiter);
    }
  }
}
