// One limiter's figures for a minute or an hour. src/store/redis/activity.lua merges them in the same way.

/** A total's id is a `Total`. A cause's is its word, `tier:<name>` or `rule:<id>`. The last two have a client's. */
export const Kind = { total: 0, cause: 1, refused: 2, busy: 3 } as const;
export const Total = {
  admitted: "a",
  refused: "r",
  wouldRefuse: "w",
  outageAdmitted: "A",
  outageRefused: "R",
} as const;

export const TOP = 10;
export const LONGEST_LABEL = 64;

export interface Entry {
  kind: number;
  id: string;
  label: string;
  count: number;
  /** Its count, less what the entries that were dropped beside it had. The heaviest stay. */
  weight: number;
  /** Only in memory, where a counter cannot be found by its digest: the key itself. */
  key?: string | undefined;
}

export type Bucket = Entry[];

/** Adds up equal entries, and keeps their order. */
export function sum(buckets: readonly Bucket[]): Bucket {
  const entries = new Map<string, Entry>();
  for (const entry of buckets.flat()) {
    const name = `${entry.kind} ${entry.id}`;
    const { count = 0, weight = 0, label = "" } = entries.get(name) ?? {};
    entries.set(name, {
      ...entry,
      count: count + entry.count,
      weight: weight + entry.weight,
      label: entry.label || label,
    });
  }
  return [...entries.values()];
}

/** Keeps the ten heaviest of each kind, as the summary of Misra and Gries does. So one who comes late can still get in. */
export function merge(stored: Bucket, added: Bucket): Bucket {
  const all = sum([stored, added]);
  return Object.values(Kind).flatMap((kind) => {
    const ranked = all.filter((entry) => entry.kind === kind).sort((a, b) => b.weight - a.weight);
    const dropped = ranked[TOP]?.weight ?? 0;
    return ranked.slice(0, TOP).map((entry) => ({ ...entry, weight: entry.weight - dropped }));
  });
}

const NUMBER_BYTES = 5;
const DIGEST_MARK = "#";
const isClient = (kind: number): boolean => kind >= Kind.refused;

export function encode(bucket: Bucket): Buffer {
  return Buffer.concat(
    bucket.flatMap(({ kind, weight, count, id, label }) => {
      const head = Buffer.alloc(1 + 2 * NUMBER_BYTES, kind);
      head.writeUIntBE(weight, 1, NUMBER_BYTES);
      head.writeUIntBE(count, 1 + NUMBER_BYTES, NUMBER_BYTES);
      const isDigest = isClient(kind) && id.startsWith(DIGEST_MARK);
      const packed = isDigest
        ? Buffer.concat([Buffer.from(DIGEST_MARK), Buffer.from(id.slice(1), "hex")])
        : Buffer.from(id);
      return [head, ...[packed, Buffer.from(label)].flatMap((text) => [Buffer.of(text.length), text])];
    }),
  );
}

/** A value that is not ours reads as whatever it holds, and never throws. */
export function decode(bytes: Buffer): Bucket {
  const entries: Bucket = [];
  let at = 0;
  function take(length: number): Buffer {
    at += length;
    return bytes.subarray(at - length, at);
  }
  const text = (): Buffer => take(take(1)[0] ?? 0);
  while (at + 1 + 2 * NUMBER_BYTES < bytes.length) {
    const kind = take(1).readUInt8();
    const [weight = 0, count = 0] = [0, 0].map(() => take(NUMBER_BYTES).readUIntBE(0, NUMBER_BYTES));
    const packed = text();
    const isDigest = isClient(kind) && packed.toString("latin1", 0, 1) === DIGEST_MARK;
    const id = isDigest ? DIGEST_MARK + packed.toString("hex", 1) : packed.toString();
    entries.push({ kind, weight, count, id, label: text().toString() });
  }
  return entries;
}

/** It cuts between characters, and copies, so that a long text is not kept alive. */
export function cutLabel(label: string): string {
  const bytes = Buffer.alloc(LONGEST_LABEL);
  return bytes.toString("utf8", 0, bytes.write(label));
}
