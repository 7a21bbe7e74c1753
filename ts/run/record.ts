// `.cooper/rate-limit.json`: how other commands learn that `run` serves an app, and which Redis the app counts in.
import {
  existsSync,
  mkdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { dirname, join, resolve } from "node:path";

/** One Redis, under the names of the command line's flags. It never holds a password. */
export interface RecordedStore {
  /** One server, the nodes of a cluster, or the sentinels. */
  url: string[];
  sentinel?: string | undefined;
  prefix: string;
  username?: string | undefined;
  sharded: boolean;
  /** The app gave the `tls` option. Its certificates are not recorded. */
  tls: boolean;
  /** The app logs in with a password, which a command must get elsewhere. */
  needsPassword: boolean;
}

export interface RunRecord {
  /** The process of `run`. */
  pid: number;
  /** Where clients connect. */
  url: string;
  /** False while Cooper starts. */
  ready: boolean;
  /**
   * The stores that the app has opened, oldest first, or until then the one that Cooper's variables name.
   * A ready app with none counts in memory.
   */
  stores: RecordedStore[];
}

/** A pid can be used again after a crash or a reboot, so `run` also touches the file this often. */
const TOUCH_MS = 5000;
const STALE_MS = 6 * TOUCH_MS;

const fileIn = (root: string): string => join(root, ".cooper", "rate-limit.json");

/** The nearest folder, from `folder` upwards, that has Cooper's configuration. Without one it is `folder`. */
export function appRoot(folder: string): string {
  const names = ["cooper.config.ts", "cooper.config.js", "cooper.workspace.ts", "cooper.workspace.js"];
  for (let root = resolve(folder); ; root = dirname(root)) {
    if (names.some((name) => existsSync(join(root, name)))) return root;
    if (root === dirname(root)) return resolve(folder);
  }
}

function isAlive(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return Object(error).code === "EPERM";
  }
}

/** The record of the app that `folder` is in. `running` is false for one that a killed `run` left behind. */
export function readRecord(folder: string): (RunRecord & { running: boolean }) | undefined {
  try {
    const file = fileIn(appRoot(folder));
    const record: RunRecord = JSON.parse(readFileSync(file, "utf8"));
    if (!(record.pid > 0 && Array.isArray(record.stores))) return undefined;
    return { ...record, running: isAlive(record.pid) && Date.now() - statSync(file).mtimeMs < STALE_MS };
  } catch {
    return undefined;
  }
}

/** A reader sees the old record or the new one, never a part. */
export function writeRecord(root: string, record: RunRecord): void {
  const file = fileIn(root);
  const draft = `${file}.${record.pid}`;
  mkdirSync(dirname(file), { recursive: true });
  writeFileSync(draft, `${JSON.stringify(record, null, 2)}\n`);
  renameSync(draft, file);
}

/** Keeps this process's record fresh. The function that it returns removes the record. */
export function keepRecord(root: string): () => void {
  const isOurs = (): boolean => readRecord(root)?.pid === process.pid;
  const timer = setInterval(() => {
    try {
      if (isOurs()) utimesSync(fileIn(root), new Date(), new Date());
    } catch {
      // The record then goes stale, which is no reason to stop serving.
    }
  }, TOUCH_MS).unref();
  return () => {
    clearInterval(timer);
    if (isOurs()) rmSync(fileIn(root), { force: true });
  };
}
