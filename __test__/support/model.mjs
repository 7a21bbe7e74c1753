// A plain model of a limiter, written from the docs. It has no cache and no timer, and is slow on purpose.
// `Model` counts and decides. `Line` says what may and what must happen to the callers who wait.
import assert from "node:assert/strict";

/** What a refusal for a slot advises, since nobody knows when one will free. */
const SLOT_ADVICE_MS = 1000;
const UNITS = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

export function millis(duration) {
  const [, count, unit] = /^(\d+)(\w+)$/.exec(duration);
  return count * UNITS[unit];
}

const sum = (charges) => charges.reduce((total, charge) => total + charge.units, 0);

/** The shortest wait after which `isOver` is true. Once true, it must stay true. */
function shortestWait(isOver) {
  if (isOver(0)) return 0;
  let [tooShort, enough] = [0, 1];
  while (!isOver(enough)) [tooShort, enough] = [enough, enough * 2];
  while (enough - tooShort > 1) {
    const middle = Math.floor((tooShort + enough) / 2);
    if (isOver(middle)) enough = middle;
    else tooShort = middle;
  }
  return enough;
}

/** A list of every charge. An algorithm only has to say how much of it is `used` at a time. */
class Ledger {
  charges = [];

  constructor(window) {
    this.window = window;
  }

  charge(units, at) {
    const charge = { units, at };
    this.charges.push(charge);
    return charge;
  }

  /** Says whether anything came back. */
  giveBack(charge, units, now) {
    charge.units -= units;
    return this.used(now, [{ units, at: charge.at }]) > 0;
  }

  /** What was charged in the window of the epoch that `time` falls in. */
  inWindowOf(time, charges) {
    return sum(charges.filter(({ at }) => Math.floor(at / this.window) === Math.floor(time / this.window)));
  }
}

class FixedWindow extends Ledger {
  used(now, charges = this.charges) {
    return this.inWindowOf(now, charges);
  }
}

/** Each charge names the start of its window. A window with nothing left in it is over. */
class FirstRequestWindow extends Ledger {
  used(now, charges = this.charges) {
    return sum(charges.filter(({ at }) => now < at + this.window));
  }

  charge(units, now) {
    return super.charge(units, this.charges.find((charge) => this.used(now, [charge]) > 0)?.at ?? now);
  }
}

class SlidingWindow extends Ledger {
  used(now, charges = this.charges) {
    const covered = this.window - (now % this.window);
    const previous = this.inWindowOf(now - this.window, charges);
    return Math.ceil((previous * covered) / this.window) + this.inWindowOf(now, charges);
  }
}

class SlidingLog extends Ledger {
  used(now, charges = this.charges) {
    return sum(charges.filter(({ at }) => now < at + this.window));
  }
}

/** One period of a quota. Days and weeks in UTC all have one length. calendar.test.mjs has the others. */
class Period extends Ledger {
  constructor(ends) {
    super();
    this.ends = ends;
  }

  used(now) {
    return now < this.ends ? sum(this.charges) : 0;
  }

  reserved() {
    return sum(this.charges.filter((charge) => charge.isReserved));
  }
}

const lengthOf = (tier) => millis({ day: "1d", week: "7d" }[tier.period] ?? tier.window);
const endOfPeriod = (tier, now) =>
  +tier.anchor + (Math.floor((now - tier.anchor) / lengthOf(tier)) + 1) * lengthOf(tier);

/** To stay in whole numbers, a token is `window` drops. Then `max` drops come back in each millisecond. */
class TokenBucket {
  drops = 0;
  at = 0;
  max = 0;

  constructor(window) {
    this.window = window;
  }

  missing(now) {
    return Math.max(0, this.drops - (now - this.at) * this.max);
  }

  used(now) {
    return Math.ceil(this.missing(now) / this.window);
  }

  charge(units, now, max) {
    Object.assign(this, { drops: this.missing(now) + units * this.window, at: now, max });
    return { units, wholeAt: now + Math.ceil(this.drops / max) };
  }

  /** It returns what time has not already returned, as judged by the decision's own `resetMs`. */
  giveBack({ wholeAt }, units, now) {
    const due = Math.min(units * this.window, Math.max(0, wholeAt - now) * this.max, this.missing(now));
    Object.assign(this, { drops: this.missing(now) - due, at: now });
    return due > 0;
  }
}

/** A hold is renewed for as long as its process lives, so time frees no slot. */
class Slots {
  holds = new Set();

  used() {
    return this.holds.size;
  }

  charge() {
    const hold = {};
    this.holds.add(hold);
    return hold;
  }
}

const ALGORITHMS = {
  "fixed-window": FixedWindow,
  "sliding-window": SlidingWindow,
  "sliding-log": SlidingLog,
  "token-bucket": TokenBucket,
  "first-request-window": FirstRequestWindow,
};

const isCap = (tier) => tier.concurrent !== undefined;
const refills = ({ tier, max }) => max > 0 || tier.algorithm !== "token-bucket";
const isWholeRate = (tier) => !isCap(tier) && !tier.per;
const costIn = (tier, cost) =>
  typeof cost === "number" ? (tier.unit ? undefined : cost) : cost?.[tier.unit ?? "requests"];

const MARKS = {
  "sliding-window": ".sw",
  "sliding-log": ".sl",
  "token-bucket": ".tb",
  "first-request-window": ".fr",
};

/** A tier's name, or else its label, such as `1s.sw/tokens@user`. */
function nameOf({ name, window, concurrent, algorithm, unit, per }) {
  const kind = concurrent === undefined ? window + (MARKS[algorithm] ?? "") : "concurrent";
  return name ?? `${kind}${unit ? `/${unit}` : ""}${per ? `@${per}` : ""}`;
}

const causeOf = (tier) => ({ cause: "tier", tier: nameOf(tier) });

/** Of several full tiers, a part's is named first, then the shortest, and a cap last. Of equals it may be any. */
function causesAmong(full) {
  const parts = full.filter((tier) => tier.per);
  const first = parts.length > 0 ? parts : full;
  const length = (tier) => (isCap(tier) ? Number.POSITIVE_INFINITY : lengthOf(tier));
  const shortest = Math.min(...first.map(length));
  return first.filter((tier) => length(tier) === shortest).map(causeOf);
}

/** A decision shows its tightest tier, with the longest wait of any. Of equally tight ones, it may show any `limit`. */
export function summaryOf(tiers) {
  const [{ remaining, resetMs }] = tiers.toSorted(
    (a, b) => a.remaining - b.remaining || b.resetMs - a.resetMs,
  );
  return { remaining, resetMs, retryAfterMs: Math.max(...tiers.map((tier) => tier.retryAfterMs)) };
}

/**
 * The methods are a limiter's. `now` is the clock, which the caller moves. In place of `refusedBy` a decision has `causes`,
 * which lists each right value of it. `full` has a cause for each tier with no room.
 */
export class Model {
  #counters = new Map();
  #locks = new Map();
  #receipts = new Map();
  /** By period and threshold: the highest `max` that it was reported for. */
  #marks = new Map();
  /** By client, period and `jobId`: the claim that took the job, or that it is final. */
  #jobs = new Map();
  reports = [];
  /** Each is `{ type, client, tier, max, until }`. A client is a key, or nobody for everyone. */
  rules = [];

  constructor(options, now) {
    this.tiers = options.limits ?? [options];
    this.lockout = options.lockout;
    this.lengths = options.lockout === "manual" ? [] : [options.lockout ?? []].flat().map(millis);
    this.now = now;
  }

  consume(key, options) {
    const claims = this.claims(key, options);
    if (!this.ruleOn(key) && claims.some((claim) => isWholeRate(claim.tier) && !this.fits(claim)))
      this.#startLock(key, claims);
    return this.take(key, options);
  }

  /** A check that never locks, as a waiter's is. */
  take(key, options) {
    const decision = this.preview(key, options);
    if (!decision.allowed) return decision;
    const claims = this.claims(key, options).filter(({ tier }) => tier.period || !decision.isRuled);
    for (const claim of claims) {
      if (claim.tier.period) this.#chargePeriod(claim);
      else if (claim.cost > 0) claim.charge = claim.counter.charge(claim.cost, this.now, claim.max);
    }
    if (!decision.isRuled && this.#locks.has(key)) this.#locks.get(key).keptUntil = 0;
    // An exempt check reaches only the periods that it charges.
    this.#report(key, decision.isRuled ? claims.filter(({ cost }) => cost > 0) : claims);
    const admission = decision.isRuled ? decision : this.#decision(key, claims, true);
    this.#receipts.set(admission, { key, claims, settled: false });
    return admission;
  }

  /** A check that changes nothing. */
  preview(key, options) {
    const [claims, rule] = [this.claims(key, options), this.ruleOn(key)];
    if (rule) return this.#ruled(claims, rule);
    return this.#decision(key, claims, this.lockLeft(key) === 0 && claims.every((claim) => this.fits(claim)));
  }

  /** A refusal reports what is due, unless it is answered from memory. So this takes those that `isMade` says were. */
  mayReport(key, options, isMade) {
    if (!this.ruleOn(key)) this.#report(key, this.claims(key, options), isMade);
  }

  addRule(rule) {
    const isReplaced = (other) => ["type", "client", "tier"].every((field) => other[field] === rule[field]);
    const until = this.now + (rule.for ? millis(rule.for) : Number.POSITIVE_INFINITY);
    this.rules = [...this.rules.filter((other) => !isReplaced(other)), { ...rule, until }];
  }

  removeRule(id) {
    const rule = this.rules.find((rule) => rule.id === id);
    this.rules = this.rules.filter((other) => other !== rule);
    return rule?.until > this.now;
  }

  /** The ban or the exemption that decides the key's checks, if any. */
  ruleOn(key) {
    const rules = this.#rulesOn(key);
    return rules.find(({ type }) => type === "ban") ?? (rules[0]?.type === "exempt" ? rules[0] : undefined);
  }

  peek(key, { by, max }) {
    const cost = Object.fromEntries(this.tiers.map((tier) => [tier.unit ?? "requests", 1]));
    return this.preview(key, { by, max, cost });
  }

  settle(decision, cost) {
    const receipt = this.#receipts.get(decision);
    if (!receipt || receipt.settled) return false;
    receipt.settled = true;
    return this.#correctAll(receipt, cost);
  }

  /** What `run` does when its work has ended. */
  finish(decision) {
    this.#correctAll(this.#receipts.get(decision), {});
    this.release(decision);
  }

  usage(key, options) {
    return this.claims(key, options).map(({ tier, counter, limit }) => ({
      used: counter.used(this.now),
      reserved: tier.period && counter.reserved(),
      limit,
    }));
  }

  /** It gives false only if all that it had to charge was a bucket that never refills. */
  charge(key, { cost = 1, jobId, ...options }) {
    const claims = this.claims(key, { ...options, jobId }).filter(({ tier }) => !isCap(tier));
    const periods = claims.filter(({ tier }) => tier.period);
    const due = jobId ? periods : claims.filter((claim) => costIn(claim.tier, cost) > 0);
    for (const claim of due.filter(refills)) {
      const units = costIn(claim.tier, cost);
      if (jobId) this.#endJob(claim, units);
      else claim.counter.charge(units, this.now, claim.max);
    }
    if (due.length > 0) this.#report(key, claims);
    return due.length === 0 || due.some(refills);
  }

  restore(key, counts, options) {
    for (const { counter, tier } of this.claims(key, options).filter(({ tier }) => tier.name in counts))
      counter.charge(Math.max(counts[tier.name] - counter.used(this.now), 0), this.now);
    return true;
  }

  refund(decision) {
    return this.settle(decision, Object.fromEntries(this.tiers.map((tier) => [tier.unit ?? "requests", 0])));
  }

  release(decision) {
    const caps = this.#receipts.get(decision)?.claims.filter(({ tier }) => isCap(tier)) ?? [];
    return caps.map(({ counter, charge }) => counter.holds.delete(charge)).includes(true);
  }

  reset(key, { by, tier: name }) {
    const isCleared = (tier) =>
      name ? tier.name === name : !tier.period && (by ? tier.per in by : !tier.per);
    const cleared = this.tiers.filter((tier) => !isCap(tier) && isCleared(tier));
    if (cleared.length === 0 && !(this.lockout && !by) && this.tiers.some((tier) => tier.period))
      return "rejected for tier";
    for (const tier of cleared) this.#counters.delete(this.#idOf(key, tier, by));
    if (!by && !name) this.#locks.delete(key);
    return true;
  }

  block(key, duration) {
    if (millis(duration) > this.lockLeft(key)) this.#lock(key, millis(duration), this.claims(key));
    return true;
  }

  clear() {
    this.#counters.clear();
    this.#locks.clear();
    this.#marks.clear();
    this.#jobs.clear();
  }

  hasHolds() {
    return [...this.#counters.values()].some((counter) => counter.holds?.size > 0);
  }

  /** What one check asks of each tier. */
  claims(key, { cost, by, max: maxes, reserve, jobId } = {}) {
    return this.tiers.map((tier, place) => {
      const id = this.#idOf(key, tier, by);
      const ownMax = [maxes].flat()[place] ?? tier.concurrent ?? tier.max;
      const max = this.#overrideOf(key, tier) ?? ownMax;
      const limit = max === 0 ? 0 : (tier.burst ?? max);
      const units = isCap(tier) ? 1 : (costIn(tier, cost) ?? 1);
      const capacity = limit + (tier.overage ?? 0);
      return {
        key,
        by,
        tier,
        id,
        counter: this.#counter(id, tier),
        ownMax,
        max,
        limit,
        capacity,
        cost: units,
        reserves: tier.period && reserve,
        job: tier.period && jobId && [key, place, by?.[tier.per], jobId].join(" "),
      };
    });
  }

  fits({ counter, cost, capacity, job }, time = this.now) {
    return capacity > 0 && (this.#jobs.has(job) ? 0 : counter.used(time)) + cost <= capacity;
  }

  lockLeft(key) {
    return Math.max(0, (this.#locks.get(key)?.until ?? 0) - this.now);
  }

  /** The one that wins comes first: the key's before everyone's, and then an exemption. */
  #rulesOn(key) {
    const rank = (rule) => (rule.client ? 2 : 0) + (rule.type === "exempt" ? 1 : 0);
    const rules = this.rules.filter(({ client = key, until }) => client === key && until > this.now);
    return rules.sort((a, b) => rank(b) - rank(a));
  }

  #overrideOf(key, tier) {
    return this.#rulesOn(key).find(
      (rule) => rule.type === "override" && rule.tier === tier.name && (rule.tier || this.tiers.length === 1),
    )?.max;
  }

  #ruled(claims, { id, type, until }) {
    const wait = type === "exempt" ? 0 : Number.isFinite(until) ? until - this.now : millis("1h");
    const tiers = claims.map(({ limit }) => ({ limit, remaining: 0, resetMs: wait, retryAfterMs: wait }));
    const causes = type === "exempt" ? [] : [{ cause: "rule", rule: id }];
    return { allowed: type === "exempt", causes, isRuled: true, ...summaryOf(tiers), tiers };
  }

  #idOf(key, tier, by) {
    return [key, this.tiers.indexOf(tier), by?.[tier.per], tier.period && endOfPeriod(tier, this.now)].join(
      " ",
    );
  }

  #counter(id, tier, ends) {
    if (!this.#counters.has(id)) {
      const Algorithm = ALGORITHMS[tier.algorithm ?? "fixed-window"];
      if (tier.period) this.#counters.set(id, new Period(ends ?? endOfPeriod(tier, this.now)));
      else this.#counters.set(id, isCap(tier) ? new Slots() : new Algorithm(millis(tier.window)));
    }
    return this.#counters.get(id);
  }

  /** A reset replaces the counters that it clears. So it voids what those would return, and no others. */
  #stands({ id, counter }) {
    return this.#counters.get(id) === counter;
  }

  /** The same claim on the counter that its tier has now. */
  #renewed(claim) {
    const id = this.#idOf(claim.key, claim.tier, claim.by);
    return { ...claim, id, counter: this.#counter(id, claim.tier) };
  }

  #correctAll(receipt, cost) {
    const rates = receipt.claims
      .filter(({ tier }) => !isCap(tier))
      .map((claim) => ({ ...claim, max: this.#overrideOf(claim.key, claim.tier) ?? claim.ownMax }));
    const trueCost = (claim) => costIn(claim.tier, cost) ?? claim.cost;
    const sent = rates.filter(
      (claim) =>
        trueCost(claim) > claim.cost ||
        ((trueCost(claim) < claim.cost || (claim.reserves && claim.cost > 0)) && this.#stands(claim)),
    );
    const correct = (claim) =>
      claim.tier.period
        ? this.#correctPeriod(claim, trueCost(claim))
        : this.#correct(claim, refills(claim) ? trueCost(claim) : Math.min(trueCost(claim), claim.cost));
    const changed = rates.map(correct).includes(true);
    for (const claim of receipt.claims) claim.reserves = false;
    this.#report(
      receipt.key,
      sent.map((claim) => this.#renewed(claim)),
    );
    // Only the store knows that a reset has wiped a job, and it does not say.
    return changed || (rates.some((claim) => claim.job && !this.#stands(claim)) && [true, false]);
  }

  #correct(claim, trueCost) {
    const { counter, charge, cost, max } = claim;
    if (trueCost > cost) this.#renewed(claim).counter.charge(trueCost - cost, this.now, max);
    if (trueCost >= cost) return trueCost > cost;
    return this.#stands(claim) && counter.giveBack(charge, cost - trueCost, this.now);
  }

  /** Up or down, it goes to the admission's own period. After a reset, only a debt is charged, or all of a job's higher cost. */
  #correctPeriod(claim, trueCost) {
    const { id, tier, charge, cost, reserves, job } = claim;
    const isChange = trueCost > cost || (this.#stands(claim) && (trueCost < cost || (reserves && cost > 0)));
    const isAnothers = job && this.#jobs.has(job) && this.#jobs.get(job).charge !== charge;
    if (!isChange || isAnothers || this.#jobs.get(job)?.isFinal) return isChange;
    const counter = this.#counter(id, tier, claim.counter.ends);
    const corrected =
      charge && this.#stands(claim)
        ? Object.assign(charge, { units: trueCost, isReserved: false })
        : counter.charge(job ? trueCost : trueCost - cost, this.now);
    if (job) this.#jobs.set(job, { ...claim, counter, charge: corrected });
    if (trueCost === 0) this.#jobs.delete(job);
    return true;
  }

  /** A repeat of a job takes nothing, and can correct nothing. */
  #chargePeriod(claim) {
    if (this.#jobs.has(claim.job)) return;
    claim.charge = Object.assign(claim.counter.charge(claim.cost, this.now), { isReserved: claim.reserves });
    if (claim.job && claim.cost > 0) this.#jobs.set(claim.job, { ...claim });
  }

  #endJob(claim, units) {
    const first = this.#jobs.get(claim.job) ?? claim;
    if (first.isFinal) return;
    this.#counter(first.id, first.tier, first.counter.ends).charge(
      units ?? first.charge?.units ?? 0,
      this.now,
    );
    if (first.charge) first.charge.units = 0;
    this.#jobs.set(claim.job, { isFinal: true });
  }

  /** The thresholds that are reached and not yet reported, each as `[report, mark, max]`. */
  #due(key, claims) {
    return claims.flatMap(({ tier, id, counter, max }) =>
      (tier.thresholds ?? []).flatMap((threshold) => {
        const [used, mark] = [sum(counter.charges), `${id} ${threshold}`];
        const spent = used - counter.reserved();
        if (spent === 0 || spent < threshold * max || this.#marks.get(mark) >= max) return [];
        return [[[key, tier.name, threshold, used, max].join(" "), mark, max]];
      }),
    );
  }

  #report(key, claims, isMade = () => true) {
    for (const [report, mark, max] of this.#due(key, claims).filter(([report]) => isMade(report))) {
      this.#marks.set(mark, max);
      this.reports.push(report);
    }
  }

  #startLock(key, claims) {
    const isRemembered = this.#locks.get(key)?.keptUntil > this.now;
    if (this.lengths.length === 0 || isRemembered) return;
    this.#lock(key, this.lengths[this.#stepsOf(key)] ?? this.lengths.at(-1), claims);
    this.#locks.get(key).steps++;
  }

  /** The list starts again once the key has gone unlocked for a day, or for its longest length. */
  #stepsOf(key) {
    const { until, steps } = this.#locks.get(key) ?? {};
    return this.now < until + Math.max(millis("1d"), ...this.lengths) ? steps : 0;
  }

  /** No new lock starts until the client is admitted again, or every tier has had time to clear. */
  #lock(key, span, claims) {
    const timesToClear = claims
      .filter(({ tier }) => isWholeRate(tier))
      .map(({ tier, limit, max }) => lengthOf(tier) * Math.max(2, Math.ceil(limit / Math.max(max, 1))));
    const keptUntil = this.now + Math.max(span, this.lengths[0] ?? 0, ...timesToClear);
    this.#locks.set(key, { until: this.now + span, keptUntil, steps: this.#stepsOf(key) });
  }

  #waitFor(claim) {
    if (claim.capacity === 0 || claim.cost > claim.capacity) return Number.POSITIVE_INFINITY;
    if (isCap(claim.tier)) return this.fits(claim) ? 0 : SLOT_ADVICE_MS;
    return shortestWait((wait) => this.fits(claim, this.now + wait));
  }

  #timeToWhole({ tier, counter }) {
    if (isCap(tier)) return counter.used() === 0 ? 0 : SLOT_ADVICE_MS;
    return shortestWait((wait) => counter.used(this.now + wait) === 0);
  }

  #decision(key, claims, allowed) {
    const lock = this.lockLeft(key);
    const tiers = claims.map((claim) => ({
      limit: claim.limit,
      remaining: lock > 0 ? 0 : Math.max(0, claim.limit - claim.counter.used(this.now)),
      resetMs: Math.max(lock, this.#timeToWhole(claim)),
      retryAfterMs: allowed ? 0 : Math.max(lock, this.#waitFor(claim)),
    }));
    const full = allowed ? [] : claims.filter((claim) => !this.fits(claim)).map(({ tier }) => tier);
    const causes = lock > 0 ? [{ cause: "lock" }] : causesAmong(full);
    return { allowed, causes, full: full.map(causeOf), ...summaryOf(tiers), tiers };
  }
}

/**
 * The callers who wait, by priority and then oldest first. The docs leave a limiter some freedom, such as when it knows that a wait is too
 * long. So the line does not predict: it is told what the real limiter did, and asserts that the docs allow it.
 * A waiter is `{ key, options, priority, deadline, isNew, cameFirst }`.
 */
export class Line {
  waiters = [];

  constructor(model) {
    this.model = model;
  }

  add(waiter) {
    const rank = ({ priority = "normal" }) => ["high", "normal", "low"].indexOf(priority);
    this.waiters = [...this.waiters, waiter].sort((a, b) => rank(a) - rank(b));
    for (const each of this.waiters) each.cameFirst &&= this.#ahead(each).length === 0;
  }

  /** Gives the decision that the waiter should have got. */
  admit(waiter) {
    const ahead = this.#ahead(waiter).filter((earlier) => !earlier.refused);
    assert(this.#standing(waiter, ahead).mayGo, "a waiter was admitted before one who came earlier");
    this.remove(waiter);
    return this.model.take(waiter.key, waiter.options);
  }

  /** The caller removes it afterwards, since it may also be the cause of a refusal behind it. */
  refuse(waiter) {
    const left = waiter.deadline - this.model.now;
    const isHopeless = [...this.#ahead(waiter), waiter].some(
      (each) => this.#knownWait(each) >= Math.max(left, 1),
    );
    const isLate = left <= 0 && !this.#standing(waiter).mustGo;
    assert(this.#neverFits(waiter) || isHopeless || isLate, "a waiter was refused without cause");
    waiter.refused = true;
  }

  remove(waiter) {
    this.waiters = this.waiters.filter((other) => other !== waiter);
  }

  /** Why this waiter should have had its answer by now, if it should. A timer may take `graceMs` to fire. */
  overdue(waiter, graceMs) {
    const { now } = this.model;
    const isNewAndFirst = waiter.isNew && waiter.cameFirst;
    if (this.model.ruleOn(waiter.key)) return "a rule decides it";
    if (this.#neverFits(waiter)) return "its cost can never fit";
    if (this.#standing(waiter).mustGo) return "there is room for it";
    if (now >= waiter.deadline + graceMs) return "its time is up";
    if (isNewAndFirst && this.#knownWait(waiter) > waiter.deadline - now) return "its wait is too long";
  }

  /** How long rates and the lock hold it up. The wait for a slot is not known. */
  #knownWait({ key, options }) {
    const { tiers } = this.model.preview(key, options);
    const rates = tiers.filter((_, place) => !isCap(this.model.tiers[place]));
    return Math.max(this.model.lockLeft(key), ...rates.map((tier) => tier.retryAfterMs));
  }

  #neverFits({ key, options }) {
    return this.model.preview(key, options).retryAfterMs === Number.POSITIVE_INFINITY;
  }

  #ahead(waiter) {
    return this.waiters.slice(0, this.waiters.indexOf(waiter)).filter(({ key }) => key === waiter.key);
  }

  /**
   * One who is held up only by its own part must be passed over, except by those who need that part too. One whom the
   * whole key holds up as well may be, since the limiter need not have seen the key fill.
   */
  #standing(waiter, ahead = this.#ahead(waiter)) {
    const { model } = this;
    // One who is short of several parts stands in line for only one of them, whichever that is.
    const [awaitedParts, keptParts] = [new Set(), new Set()];
    let [mayGo, mustGo] = [true, model.preview(waiter.key, waiter.options).allowed];
    for (const earlier of ahead) {
      const claims = model.claims(earlier.key, earlier.options);
      const parts = claims.filter((claim) => claim.tier.per);
      const isHeldByPart = parts.some((claim) => awaitedParts.has(claim.id) || !model.fits(claim));
      const isHeldByKey = claims.some((claim) => !claim.tier.per && !model.fits(claim));
      const short = parts.filter((claim) => !model.fits(claim));
      if (short.length === 1 && parts.length === 1) keptParts.add(short[0].id);
      for (const claim of short) awaitedParts.add(claim.id);
      mayGo &&= isHeldByPart || this.#neverFits(earlier);
      mustGo &&= isHeldByPart && !isHeldByKey;
    }
    const isIn = (parts) => model.claims(waiter.key, waiter.options).some((claim) => parts.has(claim.id));
    return { mayGo: mayGo && !isIn(keptParts), mustGo: mustGo && !isIn(awaitedParts) };
  }
}
