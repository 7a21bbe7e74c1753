// What `run` has Cooper's worker load before its bridge. It is an ES module so that the bridge waits for it.
import { isWorker } from "./is-worker.js";

if (isWorker()) await (await import("./worker.js")).prepareWorker();
