// Finds which of the app's files is calling, from the stack.
import { isAbsolute, relative } from "node:path";
import { fileURLToPath } from "node:url";

export interface Caller {
  file: string;
  /** The call came from a function that ran by itself, as after an `await`, and not from the file's own statements. */
  deferred: boolean;
}

/** Deeper than any helper that wraps `cooper.use`. */
const MOST_FRAMES = 100;

function frames(): NodeJS.CallSite[] {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Object.assign(Error, {
    prepareStackTrace: (_: Error, sites: unknown) => sites,
    stackTraceLimit: MOST_FRAMES,
  });
  const sites = new Error().stack as unknown as NodeJS.CallSite[];
  Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  return sites;
}

/** The outermost file under `root` that is running. It is the one that must run again to repeat the call. */
export function callerIn(root: string): Caller | undefined {
  let caller: Caller | undefined;
  for (const frame of frames()) {
    const name = frame.getFileName() ?? "";
    // Past this frame are the files that required the running one.
    if (name.startsWith("node:internal/modules")) break;
    const file = name.startsWith("file:") ? fileURLToPath(name) : name.replace(/\?.*/, "");
    const inApp = isAbsolute(file) && !/^\.\.|\bnode_modules\b/.test(relative(root, file));
    if (inApp) caller = { file, deferred: Boolean(frame.getFunctionName()) };
  }
  return caller;
}
