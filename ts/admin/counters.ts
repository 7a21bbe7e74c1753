// Reads and resets counters through src/admin/clients, for the command line and the dashboard.
import { unavailable } from "../common/errors.js";
import type { TierPolicy } from "../wire/policy.js";
import { ActionFailed, type Actions } from "./actions.js";

/** One client of one limiter, or one of its parts, named tiers or periods. */
export interface Usage {
  limiter: string;
  policy: string;
  /** A part follows after a space, as in `=acme user:=ann`. */
  client: string;
  /** 0 unless it is locked out. */
  lockedMs: number;
  tiers: TierCount[];
}

interface TierCount extends Pick<TierPolicy, "algorithm" | "name" | "period"> {
  windowMs: number;
  used: number;
  resetMs: number;
}

/** A usage with what only a table needs: for each tier its heading, or null if it has an entry of its own. */
export interface Entry extends Usage {
  headings: (string | null)[];
}

export interface Filter {
  limiter?: string | undefined;
  tier?: string | undefined;
}

/** The keys that a scan found, or a client's `selector` under every limiter that activity has seen. */
type Among = { keys: string[] } | { client: string };

export interface Findings {
  /** For a reset, the counters as they were before it. */
  entries: Entry[];
  /** A client's periods and parts are found by a scan, which needs `+scan` and a store in Redis. These could not be. */
  unread: { limiter: string; tier: string }[];
  /** A reset clears a period only if `tier` names it. */
  periodsLeft: string[];
}

export const weightOf = (usage: Usage): number => Math.max(...usage.tiers.map((tier) => tier.used));
export const isLive = (usage: Usage): boolean => usage.lockedMs > 0 || weightOf(usage) > 0;

const caller =
  (action: "readCounters" | "resetCounters") =>
  (actions: Actions, among: Among, filter: Filter = {}): Promise<Findings> =>
    actions.perform<Findings>({ action, among, ...filter }).catch((error) => {
      throw error instanceof ActionFailed ? unavailable(`${error.message}.`) : error;
    });

export const readCounters = caller("readCounters");
export const resetCounters = caller("resetCounters");
