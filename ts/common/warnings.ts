// `onWarning`. A handler is the user's code, and may call a limiter. So it runs in a later promise job, when no check is half done.
import type { Warning } from "../types.js";
import { divertWarnings, kindOf, RateLimitError, reasonOf, toStderr } from "./errors.js";

interface Listener {
  handler: (warning: Warning) => unknown;
  hasFailed: boolean;
}

/** Past this many in one promise job, warnings go to stderr. */
const MOST_PENDING = 1000;

const listeners = new Set<Listener>();
const pending: Warning[] = [];
let isDelivering = false;
let isExiting = false;

const print = ({ code, message }: Warning): void => toStderr(code, message);

async function call(listener: Listener, warning: Warning, fallBack: () => void): Promise<void> {
  const { handler } = listener;
  try {
    await handler({ ...warning });
  } catch (error) {
    fallBack();
    if (listener.hasFailed) return;
    listener.hasFailed = true;
    toStderr("WARN_RATE_LIMIT_HOOK_FAILED", `The onWarning function failed: ${reasonOf(error)}`);
  }
}

function deliver(warning: Warning): void {
  let isPrinted = false;
  const printOnce = (): void => {
    if (!isPrinted) print(warning);
    isPrinted = true;
  };
  // At exit, a logger that writes later never will.
  if (isExiting || listeners.size === 0) printOnce();
  for (const listener of [...listeners]) if (listeners.has(listener)) void call(listener, warning, printOnce);
}

function deliverPending(): void {
  if (isDelivering) return;
  isDelivering = true;
  try {
    for (let next = pending.shift(); next; next = pending.shift()) deliver(next);
  } finally {
    isDelivering = false;
  }
}

/** A warning that a handler causes goes to stderr, so that the two cannot loop. */
function take(warning: Warning): void {
  if (isDelivering || pending.length >= MOST_PENDING) print(warning);
  else if (pending.push(warning) === 1 && !isExiting) void Promise.resolve().then(deliverPending);
  else if (isExiting) deliverPending();
}

function atExit(): void {
  isExiting = true;
  deliverPending();
  // Some are left if it was a handler that called `process.exit`.
  pending.splice(0).forEach(print);
}

export function addWarningHandler(handler: Listener["handler"]): () => void {
  if (typeof handler !== "function")
    throw new RateLimitError(
      "ERR_RATE_LIMIT_INVALID_ARGUMENT",
      `onWarning was given ${kindOf(handler)}. Give a function, such as ({ code, message }) => log.warn({ code }, message).`,
    );
  const listener = { handler, hasFailed: false };
  if (listeners.size === 0) process.on("exit", atExit);
  listeners.add(listener);
  divertWarnings(take);
  return () => {
    deliverPending();
    if (!listeners.delete(listener) || listeners.size > 0) return;
    divertWarnings(undefined);
    process.off("exit", atExit);
  };
}
