// A storage for @nestjs/throttler. Nest's own guard picks the key and the limit, and answers the request.

import { native } from "../binary/native.js";
import { shown, warnOnce } from "../common/errors.js";
import { forHeader, seconds } from "../http/response.js";
import { Counter } from "../limiter/counter.js";
import {
  describePolicy,
  LIMIT_OPTIONS,
  type Limit,
  largestMax,
  readLimit,
  readName,
  SPANS,
} from "../limiter/options.js";
import { argument, duration, fields, Given, LARGEST_WHOLE, whole } from "../options/read.js";
import type { Algorithm, Decision, LimitOptions } from "../types.js";
import type { TierPolicy } from "../wire/policy.js";
import { Form } from "../wire/request.js";

export interface ThrottlerStorageOptions extends Pick<LimitOptions, "store" | "onStoreError"> {
  /** Default `"fixed-window"`. Nest's own storage counts as `"sliding-log"` does. */
  algorithm?: Algorithm | undefined;
}

/** What Nest's guard reads. Its times are in seconds. */
export interface ThrottlerStorageRecord {
  totalHits: number;
  timeToExpire: number;
  isBlocked: boolean;
  timeToBlockExpire: number;
}

/** For the `storage` option of `ThrottlerModule`. `ttl` and `blockDuration` are in milliseconds. */
export interface ThrottlerStorage {
  increment(
    key: string,
    ttl: number,
    limit: number,
    blockDuration: number,
    throttlerName: string,
  ): Promise<ThrottlerStorageRecord>;
}

const OPTIONS = ["store", "algorithm", "onStoreError"] as const;
const HINTS = {
  ttl: "ttl in ThrottlerModule's throttlers",
  window: "ttl in ThrottlerModule's throttlers",
  limit: "limit in ThrottlerModule's throttlers",
  max: "limit in ThrottlerModule's throttlers",
  lockout: "blockDuration in ThrottlerModule's throttlers",
};

/** Far more mixes of name, `ttl` and `blockDuration` than an app writes down. Only a function gives more. */
const MOST_COUNTERS = 256;

const [SHORTEST, LONGEST] = SPANS.map((span) => native.parseDuration(span)) as [number, number];

/** Nest gives its settings with each request, so to refuse one would fail every request after a clean start. */
function warnAdjusted(throttler: string, what: string): void {
  warnOnce("WARN_RATE_LIMIT_ADJUSTED", `The throttler ${shown(throttler)} has ${what}.`, throttler);
}

function readSpan(throttler: string, name: string, ms: number): number {
  const nearest = Math.min(Math.max(Math.ceil(ms), SHORTEST), LONGEST);
  const span = duration(argument(`The throttler's ${name}`, `${nearest}ms`), ...SPANS);
  if (span !== Math.ceil(ms)) {
    const served =
      span === SHORTEST ? `${SPANS[0]}, the shortest. Nest's times are in milliseconds` : SPANS[1];
    warnAdjusted(throttler, `a ${name} of ${Number(ms)}, which is served as ${served}`);
  }
  return span;
}

/** All that the storage's counters share. Its window is a stand-in, since Nest gives one with each check. */
function readOptions(value: unknown): Limit {
  const example = "{ store: redisStore(url) }";
  const own = fields(new Given("", value ?? {}), { names: OPTIONS, example, hints: HINTS });
  const rest = fields(new Given("", { window: "1m" }), { names: LIMIT_OPTIONS, example });
  return readLimit({ ...rest, ...own }, () => undefined).limit;
}

function toRecord(decision: Decision, limit: number, ttl: number): ThrottlerStorageRecord {
  const { allowed, remaining, resetMs, retryAfterMs } = decision;
  return {
    // The guard sends `limit - totalHits` as what is left. Nest's own storage counts the hit that went over.
    totalHits: allowed ? limit - remaining : limit + 1,
    timeToExpire: seconds(resetMs),
    isBlocked: !allowed,
    // With a limit of 0 no wait is long enough, but `Retry-After` must be a number.
    timeToBlockExpire: forHeader(seconds(Number.isFinite(retryAfterMs) ? retryAfterMs : ttl)),
  };
}

/** Counts for `@nestjs/throttler` 6: `ThrottlerModule.forRoot({ throttlers, storage: throttlerStorage() })`. */
export function throttlerStorage(options?: ThrottlerStorageOptions): ThrottlerStorage {
  const shared = readOptions(options);
  const tier = shared.policy.tiers[0] as TierPolicy;
  const counters = new Map<string, Counter>();

  function tierFor(throttler: string, max: number): TierPolicy {
    if (max <= largestMax(tier)) return tier;
    warnAdjusted(
      throttler,
      `a limit of ${max}, which is too large for a sliding log. It is counted by a sliding window`,
    );
    return { ...tier, algorithm: "sliding-window" };
  }

  function counterFor(throttler: string, tier: TierPolicy, ttl: number, blockDuration: number): Counter {
    const id = `${tier.algorithm} ${ttl} ${blockDuration} ${throttler}`;
    const known = counters.get(id);
    if (known) return known;
    const policy = describePolicy({
      tiers: [{ ...tier, window: readSpan(throttler, "ttl", ttl) }],
      lockout: blockDuration <= 0 ? undefined : [readSpan(throttler, "blockDuration", blockDuration)],
    });
    const text = readName(argument("The throttler's name", `nest-${throttler}`));
    // Not `Counter.named`, which warns of a second policy: `@Throttle` gives one name many.
    const counter = new Counter({ ...shared, ...policy }, { text, derived: false });
    if (counters.size >= MOST_COUNTERS) {
      const message =
        `The throttler ${shown(throttler)} has a ttl or a blockDuration that keeps changing. Each value ` +
        "counts apart, so it may limit nobody. Let those functions choose among a few fixed values.";
      warnOnce("WARN_RATE_LIMIT_MANY_LIMITERS", message, "nest");
      // The counts are in the store, so a counter that is made again carries on.
      counters.delete(counters.keys().next().value as string);
    }
    counters.set(id, counter);
    return counter;
  }

  return {
    async increment(key, ttl, limit, blockDuration, throttlerName) {
      if (limit === Number.POSITIVE_INFINITY) {
        return { totalHits: 0, timeToExpire: 0, isBlocked: false, timeToBlockExpire: 0 };
      }
      const max = whole(argument("The throttler's limit", Math.min(Math.floor(limit), LARGEST_WHOLE)), 100);
      const counter = counterFor(throttlerName, tierFor(throttlerName, max), ttl, blockDuration);
      const decision = await counter.consume({ form: Form.text, key: String(key), cost: 1, max: [max] });
      return toRecord(decision, max, counter.limit.policy.tiers[0]?.window ?? ttl);
    },
  };
}
