// Newer runtimes make `pipeline(body, res)` throw if the response has closed. The handler may catch that and return.
import type { AnyResponse } from "./incoming.js";

/** One list for each response, since a request may pass several limiters. */
const listeners = new WeakMap<AnyResponse, (() => void)[]>();

/**
 * Calls `listener` when `pipeline` refuses this response. `pipeline` emits nothing and calls no method then: it only
 * reads `closed`. Other code reads that too and goes on working, so the reader is identified by its stack frame.
 */
export function onRefusedPipeline(res: AnyResponse, listener: () => void): void {
  if (listeners.get(res)?.push(listener)) return;
  const all = [listener];
  listeners.set(res, all);

  const own = Object.getOwnPropertyDescriptor(res, "closed");
  const original = Object.create(Object.getPrototypeOf(res), own ? { closed: own } : {});
  function get(): unknown {
    const closed = Reflect.get(original, "closed", res);
    const trace = { stack: "" };
    Error.captureStackTrace(trace, get);
    const [, reader] = String(trace.stack).split("\n");
    if (reader?.includes("pipelineImpl") && (closed || Reflect.get(res, "destroyed")))
      for (const notify of all) notify();
    return closed;
  }
  const set = (value: unknown): unknown =>
    Reflect.defineProperty(original, "closed", { value, configurable: true });
  Reflect.defineProperty(res, "closed", { configurable: true, get, set });
}
