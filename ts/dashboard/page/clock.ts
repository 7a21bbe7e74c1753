// The store's time, since rules end by that clock and not by the browser's.
let aheadMs = 0;
let lastRead = 0;

/** A report may be given several times, and its time is most exact when it is new. */
export function setStoreTime(time: number): void {
  if (time === lastRead) return;
  lastRead = time;
  aheadMs = time - Date.now();
}

export const storeTime = (): number => Date.now() + aheadMs;
