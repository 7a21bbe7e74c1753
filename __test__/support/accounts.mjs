// Accounts and jobs as docs/internals/stored-format.md lays them out, and quotas as format 3 wrote them.
export const DAY = 86_400_000;

const PERIOD =
  "outside floorSeenAt floor floorBirth floorVersion restored restoredAt resetAt hasLedger starts ends limit legacy units reserved";
const WRITER = "id joined epoch wroteAt units reserved pastUnits pastReserved jobWrites";

/** Takes a field for each name from the front of `numbers`. */
const take = (numbers, names) => Object.fromEntries(names.split(" ").map((name) => [name, numbers.shift()]));
const numbersIn = (bytes) => Array.from({ length: bytes.length / 8 }, (_, n) => bytes.readDoubleLE(8 * n));

export function doubles(numbers) {
  const bytes = Buffer.alloc(8 * numbers.length);
  for (const [n, number] of numbers.entries()) bytes.writeDoubleLE(number, 8 * n);
  return bytes;
}

export function readAccount(bytes) {
  const numbers = numbersIn(bytes);
  const { markCount, ...head } = take(numbers, "clearedAt droppedAt markCount");
  const [previous, present] = [take(numbers, PERIOD), take(numbers, PERIOD)];
  const account = { ...head, previous, present, ...take(numbers, "birth version"), writers: [], marks: [] };
  while (numbers.length > 3 * markCount) account.writers.push(take(numbers, WRITER));
  while (numbers.length > 0) account.marks.push(take(numbers, "threshold max writer"));
  return account;
}

export const readJob = (bytes) =>
  take(numbersIn(bytes), "author units reservedBy starts resetAt birth isInLedger");

/** A week on Tokyo's clocks that began a day or two ago. The labels are those of format 3's keys. */
export function weekInTokyo() {
  const local = (Math.floor(Date.now() / DAY) - 1) * DAY;
  const [label, labelBefore] = [local, local - 7 * DAY].map((ms) => new Date(ms).toISOString().slice(0, 19));
  const starts = local - 9 * 3_600_000;
  const tier = { period: "week", anchor: label, timeZone: "Asia/Tokyo", max: 100 };
  return { tier, label, labelBefore, starts, ends: starts + 7 * DAY };
}

/** Charges a week that `ends` then, as format 3 did. */
export const chargeInFormat3 = (admin, key, units, ends) =>
  admin
    .multi()
    .incrby(key, units)
    .pexpireat(key, ends + 8 * DAY)
    .exec();
