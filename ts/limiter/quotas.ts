// A limiter's periods: where they start for one client, what `usage` gives, and who hears of a threshold.

import { RateLimitError, shown, unavailable } from "../common/errors.js";
import { guarded } from "../common/hooks.js";
import { allOf, andThen, type Maybe } from "../common/maybe.js";
import { amountFor, isDerived } from "../options/amounts.js";
import {
  type Anchor,
  calendarOf,
  instantIn,
  type NamedZone,
  NO_ANCHOR,
  readMoment,
  UTC,
} from "../options/anchor.js";
import type { PeriodSettings } from "../options/period.js";
import { argument, type Given, text } from "../options/read.js";
import type { ThresholdEvent, TierUsage } from "../types.js";
import type { Policy } from "../wire/policy.js";
import type { Measure, Moment, PeriodTerms, Quota, ReachedThreshold, Request } from "../wire/request.js";
import { LONGEST_JOB_ID } from "../wire/wire.js";

export type OnThreshold = (subject: unknown, event: ThresholdEvent) => unknown;

const DEFAULT_TERMS: PeriodTerms = { anchor: NO_ANCHOR, zone: UTC, overage: 0 };

function termsOf(
  settings: PeriodSettings | undefined,
  subject?: unknown,
  ip?: string,
): Maybe<PeriodTerms | undefined> {
  if (settings === undefined) return undefined;
  const values = allOf([settings.anchor, settings.zone, settings.overage], (each) =>
    amountFor<unknown, unknown>(each, subject, ip),
  );
  return andThen(values, (each) => {
    const [givenAnchor, timeZone, overage] = each as [Anchor | undefined, NamedZone | undefined, number];
    const { anchor, zone } = calendarOf(givenAnchor, timeZone);
    return { anchor, zone, isZoneImplied: timeZone === undefined && zone !== UTC, overage };
  });
}

export class Quotas {
  /** Set when no option is a function, and there is no `onThreshold`. */
  readonly fixed: Quota | undefined;
  /** For a command that touches no period. */
  readonly blank: Quota;
  readonly #constant: Quota["periods"] | undefined;

  /** `periods` has a place for each tier. */
  constructor(
    private readonly periods: readonly (PeriodSettings | undefined)[],
    private readonly onThreshold: OnThreshold | undefined,
  ) {
    const varies = periods.some((each) => each && [each.anchor, each.zone, each.overage].some(isDerived));
    this.#constant = varies ? undefined : (periods.map((each) => termsOf(each)) as Quota["periods"]);
    this.fixed = this.#constant && !onThreshold ? { periods: this.#constant, subject: undefined } : undefined;
    this.blank = { periods: periods.map((each) => each && DEFAULT_TERMS), subject: undefined };
  }

  /** `subject` is the request or the key. It throws or rejects if a function does, or returns a bad value. */
  of(subject: unknown, ip?: string): Maybe<Quota> {
    if (this.#constant) return this.fixed ?? { periods: this.#constant, subject };
    const periods = allOf(this.periods, (settings) => termsOf(settings, subject, ip));
    return andThen(periods, (periods) => ({ periods, subject }));
  }

  report(
    policy: Policy,
    { quota, parts }: Request,
    { tier, threshold, used, limit, ends }: ReachedThreshold,
  ): void {
    const { name, per } = policy.tiers[tier] ?? {};
    const event: ThresholdEvent = {
      tier: String(name),
      threshold: this.periods[tier]?.thresholds[threshold] as ThresholdEvent["threshold"],
      used,
      limit,
      resetsAt: new Date(ends),
      ...(per && { by: { [per]: String(parts?.[tier]) } }),
    };
    void guarded("onThreshold", undefined, () => this.onThreshold?.(quota?.subject, event));
  }
}

/** An id that turns out to be missing would bill each repeat of its job, so this refuses `undefined` too. */
export function readJobId(given: Given, quotas: Quotas | undefined): string {
  const example = `the id of one piece of work, as a string of 1 to ${LONGEST_JOB_ID} bytes`;
  const jobId = text(given, example);
  if (!quotas) given.refuse("only a period remembers a job, and this limiter has none", "Leave it out");
  if (jobId.trim() === "") given.refuse("it is empty", `Write ${example}`);
  const bytes = Buffer.byteLength(jobId);
  return bytes <= LONGEST_JOB_ID ? jobId : given.refuse(`it has ${bytes} bytes of UTF-8`, `Write ${example}`);
}

export function readAt(at: unknown, quotas: Quotas | undefined): Moment | undefined {
  return argument("at", at).or(undefined, (given) =>
    quotas ? readMoment(given) : given.refuse("only a period has a past", "Leave it out"),
  );
}

/** In epoch milliseconds. A time with no offset is in the zone of the first period. */
export function instantOf(moment: Moment, quota: Quota | undefined): number {
  return Math.max(instantIn(quota?.periods.find(Boolean)?.zone ?? UTC, moment), 0);
}

/** A past period shows the limit that it had, unless the call names one. */
export function withLimits(usage: TierUsage[], max: readonly number[]): TierUsage[] {
  return usage.map((tier, place) => {
    const limit = max[place] as number;
    return tier.startsAt ? { ...tier, limit, remaining: Math.max(limit - tier.used, 0) } : tier;
  });
}

export function usageOf(
  { policy, tierLabels }: { policy: Policy; tierLabels: string[] },
  measures: Measure[] | false,
): TierUsage[] {
  if (measures === false)
    throw unavailable(
      "Usage cannot be read while Redis is down or overloaded, or while a ledger does not answer.",
    );
  return measures.map(({ used, reserved, limit, starts, ends, now }, place) => {
    const name = policy.tiers[place]?.name ?? String(tierLabels[place]);
    if (used < 0) throw outOfReach(name, starts > now, measures.length > 1);
    const ofPeriod = !Number.isNaN(starts) && { startsAt: new Date(starts), reserved };
    return { name, used, limit, remaining: Math.max(limit - used, 0), resetsAt: new Date(ends), ...ofPeriod };
  });
}

function outOfReach(tier: string, isFuture: boolean, hasOthers: boolean): RateLimitError {
  const cause = isFuture ? "that has not begun" : "that is no longer kept";
  const remedy = hasOthers
    ? " To read another tier, make a limiter of the same name with that tier alone."
    : "";
  const error = new RateLimitError(
    "ERR_RATE_LIMIT_INVALID_ARGUMENT",
    `at is in a period of ${shown(tier)} ${cause}. Only the present period and the one before can be read.${remedy}`,
  );
  return Object.assign(error, { option: "at" });
}
