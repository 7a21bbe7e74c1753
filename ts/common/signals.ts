// One listener for each abort signal, however many wait on it, since Node warns of more than ten.

const bySignal = new WeakMap<AbortSignal, { leavers: Set<() => void>; listener: () => void }>();

/** Calls `leave` on an abort, until the function that it returns is called. */
export function onAbort(signal: AbortSignal, leave: () => void): () => void {
  const leavers = bySignal.get(signal)?.leavers ?? new Set();
  const listener =
    bySignal.get(signal)?.listener ??
    ((): void => {
      for (const each of leavers) each();
    });
  if (leavers.size === 0) signal.addEventListener("abort", listener);
  bySignal.set(signal, { leavers: leavers.add(leave), listener });
  return () => {
    if (leavers.delete(leave) && leavers.size === 0) signal.removeEventListener("abort", listener);
  };
}
