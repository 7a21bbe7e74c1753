// Gives the same steps to a real limiter and to the plain model, and compares every answer.
import assert from "node:assert/strict";
import { isDeepStrictEqual } from "node:util";
import { createLimiter } from "cooper-rate-limit";
import { Line, Model, millis, summaryOf } from "./model.mjs";

/** The clock moves by at most this much at a time while a hold is live, so that renewals can keep up. */
const LONGEST_TICK_WITH_HOLDS_MS = 200;

const fromLatest = (list, back) => list.at(-1 - (back % list.length));

/** A process remembers only some of a client's counters, so a refusal from memory may name any full tier. */
const causesOf = ({ causes, full = [] }, { source }) => (source === "cache" ? [...causes, ...full] : causes);
const isAmong = (causes, { refusedBy }) => causes.some((cause) => isDeepStrictEqual(cause, refusedBy));

/**
 * `world` is where the limiter runs:
 * - `store`, and `now`, the time at the start.
 * - `tick(ms)` moves the clock, if it can be moved.
 * - `settled(isDone)` resolves when the limiter has done all that it is going to do.
 * - `graceMs` is how long after its deadline a waiter may still be unanswered.
 * - `driftMs()` is how far the store's clock may be ahead of the model's.
 * - `sources` lists who may decide.
 */
export async function trial(world, { policy, steps }) {
  const run = new Trial(world, policy);
  for (const [place, step] of steps.entries()) {
    try {
      if (run.wouldChangeRate(step)) continue;
      await run[step.do](step);
      await run.reviewWaiters();
      assert.deepEqual(run.reports.toSorted(), run.model.reports.toSorted());
    } catch (error) {
      throw new Error(`Step ${place}, ${JSON.stringify(step)}: ${error.message}`, { cause: error });
    }
  }
}

/** It has one method for each kind of step. */
class Trial {
  /** Each is `{ real, expected, options }`. */
  decisions = [];
  /** The waiters of `run` whose work has begun and not ended. */
  jobs = [];
  reports = [];
  ruleIds = [];

  constructor(world, policy) {
    this.world = world;
    this.policy = policy;
    const report = (key, { tier, threshold, used, limit }) =>
      this.reports.push([key, tier, threshold, used, limit].join(" "));
    const onThreshold = policy.limits?.some((tier) => tier.thresholds) ? report : undefined;
    this.limiter = createLimiter({ name: "model", store: world.store, onThreshold, ...policy });
    this.model = new Model(policy, world.now);
    this.line = new Line(this.model);
  }

  /** A bucket refills at the `max` of its last charge. A waiter learns of that only when it next asks. */
  wouldChangeRate({ options }) {
    const hasBucket = this.model.tiers.some((tier) => tier.algorithm === "token-bucket");
    const hasOtherMax =
      options?.max !== undefined || this.model.rules.some((rule) => rule.type === "override");
    return hasBucket && options !== undefined && hasOtherMax && this.line.waiters.length > 0;
  }

  async consume({ key, options }) {
    await this.consumeMany({ key, options, count: 1 });
  }

  async consumeMany({ key, options, count }) {
    const decisions = await Promise.all(
      Array.from({ length: count }, () => this.limiter.consume(key, options)),
    );
    for (const real of decisions) this.#keep(real, this.model.consume(key, options), options);
    this.#takeReports(key, options);
  }

  async peek({ key, options }) {
    const [real, expected] = [await this.limiter.peek(key, options), this.model.peek(key, options)];
    // `peek` counts a share as used.
    if (this.#isLeased() && expected.allowed && !expected.isRuled)
      assert(real.remaining <= expected.remaining, "peek shows too much");
    else this.#compare(real, expected);
  }

  wait(step) {
    this.#join(step, (waiter, options) =>
      this.limiter.wait(step.key, options).then((decision) => (waiter.decision = decision)),
    );
  }

  run(step) {
    this.#join(step, (waiter, options) => {
      const work = (decision) =>
        new Promise((resolve, reject) => {
          Object.assign(waiter, { decision, resolve, reject });
          this.jobs.push(waiter);
        });
      return this.limiter.run(step.key, work, options).catch((error) => {
        if (error.code !== "ERR_RATE_LIMIT_REFUSED") throw error;
        waiter.decision = error.decision;
      });
    });
  }

  async finish({ back, fails }) {
    const job = fromLatest(this.jobs, back);
    if (!job) return;
    this.jobs = this.jobs.filter((other) => other !== job);
    const outcome = new Error("the work's own outcome");
    (fails ? job.reject : job.resolve)(outcome);
    assert.deepEqual(await job.ended, fails ? { error: outcome } : { result: outcome });
    this.model.finish(job.expected);
  }

  async abort({ back }) {
    const abortable = this.line.waiters.filter((waiter) => waiter.controller);
    const waiter = fromLatest(abortable, back);
    if (!waiter) return;
    const reason = new Error("aborted");
    waiter.controller.abort(reason);
    assert.deepEqual(await waiter.ended, { error: reason });
    this.line.remove(waiter);
  }

  settle({ back, cost }) {
    // A share was charged when it was taken, so it may still be used after a debt. With a lease, settle no debt.
    const charged = fromLatest(this.decisions, back)?.options.cost ?? 1;
    return this.#onDecision("settle", back, this.#isLeased() ? Math.min(cost, charged) : cost);
  }

  refund({ back }) {
    return this.#onDecision("refund", back);
  }

  release({ back }) {
    return this.#onDecision("release", back);
  }

  async reset({ key, options }) {
    const real = await this.limiter.reset(key, options).catch((error) => `rejected for ${error.option}`);
    assert.equal(real, this.model.reset(key, options));
  }

  async usage({ key, options }) {
    if (this.#isLeased()) return;
    const real = (await this.limiter.usage(key, options)).map(({ used, reserved, limit }) => ({
      used,
      reserved,
      limit,
    }));
    assert.deepEqual(real, this.model.usage(key, options));
  }

  async charge({ key, options }) {
    if (this.#isLeased()) return;
    assert.equal(await this.limiter.charge(key, options), this.model.charge(key, options));
  }

  async restore({ key, counts, options }) {
    assert.equal(await this.limiter.restore(key, counts, options), this.model.restore(key, counts, options));
  }

  async addRule({ rule }) {
    if (rule.type === "override" && this.#isLeased()) return;
    const { id } = await this.world.store.rules.add({ ...rule, limiter: "model" });
    this.model.addRule({ ...rule, id });
    this.ruleIds.push(id);
  }

  async removeRule({ back }) {
    const id = fromLatest(this.ruleIds, back);
    if (id) assert.equal(await this.world.store.rules.remove(id), this.model.removeRule(id));
  }

  async block({ key, duration }) {
    assert.equal(await this.limiter.block(key, duration), this.model.block(key, duration));
  }

  /** A live hold would come back at its next renewal, at a time that the docs leave open. */
  async clear() {
    if (this.model.hasHolds()) return;
    if (this.line.waiters.length > 0 && !this.world.tick) return;
    await this.world.store.clear();
    this.model.clear();
  }

  /** The clock stops wherever a waiter may be due, so that a late answer shows. */
  async move({ ms }) {
    const { model, line, world } = this;
    for (const end = model.now + ms; model.now < end; await this.reviewWaiters()) {
      const stops = line.waiters.flatMap((waiter) => [
        ...model.preview(waiter.key, waiter.options).tiers.map((tier) => tier.retryAfterMs),
        waiter.deadline - model.now,
        waiter.deadline + world.graceMs - model.now,
      ]);
      stops.push(...model.rules.map((rule) => rule.until - model.now));
      if (model.hasHolds()) stops.push(LONGEST_TICK_WITH_HOLDS_MS);
      const tick = Math.min(end - model.now, ...stops.filter((stop) => stop > 0));
      model.now += tick;
      world.tick(tick);
    }
  }

  /** Judges the waiters that were answered, and asserts that no other should have been. */
  async reviewWaiters() {
    const { line, world } = this;
    const overdue = () => line.waiters.map((waiter) => line.overdue(waiter, world.graceMs)).find(Boolean);
    await world.settled(() => {
      this.#judgeAnswers();
      return !overdue();
    });
    assert(!overdue(), `a waiter has no answer, though ${overdue()}`);
    for (const waiter of line.waiters) waiter.isNew = false;
  }

  #join({ key, options, timeout, signal, priority }, call) {
    const { model, line, world } = this;
    const cameFirst = !line.waiters.some((waiter) => waiter.key === key);
    // On a real clock, nothing shows when a limiter has chosen not to pass a waiter over.
    if (!world.tick && !cameFirst && model.tiers.some((tier) => tier.per)) return;
    // Of several who each need two parts, nothing shows in which order they were admitted.
    if (new Set(model.tiers.flatMap((tier) => tier.per ?? [])).size > 1 && line.waiters.length > 1) return;
    const deadline = model.now + (timeout ? millis(timeout) : Number.POSITIVE_INFINITY);
    const controller = signal ? new AbortController() : undefined;
    const waiter = { key, options, priority, deadline, isNew: true, cameFirst, controller, seen: [] };
    line.add(waiter);
    waiter.ended = call(waiter, { ...options, timeout, priority, signal: controller?.signal }).then(
      (result) => ({ result }),
      (error) => ({ error }),
    );
  }

  #judgeAnswers() {
    const { model, line } = this;
    const look = () => {
      for (const waiter of line.waiters) {
        const now = model.preview(waiter.key, waiter.options);
        if (!waiter.decision?.allowed) this.#takeReports(waiter.key, waiter.options);
        // A waiter whose `max` a rule has changed starts again.
        const hasSameLimits = ({ tiers }) =>
          tiers.every(({ limit }, place) => limit === now.tiers[place].limit);
        waiter.seen = [...waiter.seen.filter(hasSameLimits), now];
      }
    };
    for (const waiter of line.waiters.filter((waiter) => waiter.decision?.source === "rule")) {
      line.remove(waiter);
      waiter.expected = model.take(waiter.key, waiter.options);
      this.#keep(waiter.decision, waiter.expected, waiter.options);
    }
    look();
    const answered = line.waiters.filter((waiter) => waiter.decision);
    const refused = answered.filter((waiter) => !waiter.decision.allowed);
    for (const waiter of answered) {
      if (refused.includes(waiter)) {
        line.refuse(waiter);
        continue;
      }
      waiter.expected = line.admit(waiter);
      this.#keep(waiter.decision, waiter.expected, waiter.options);
      look();
    }
    for (const waiter of refused) {
      line.remove(waiter);
      this.#compareRefusedWaiter(waiter);
    }
  }

  /** Its figures are its own, and were true at some time while it waited. */
  #compareRefusedWaiter({ decision, seen, cameFirst }) {
    const causes = [
      ...seen.flatMap((each) => causesOf(each, decision)),
      ...(cameFirst ? [] : [{ cause: "line" }]),
    ];
    assert(
      isAmong(causes, decision),
      `a refused waiter's cause is not its own: ${show(decision)}, and it had ${show(causes)}`,
    );
    const isEndless = ({ retryAfterMs }) => retryAfterMs === Number.POSITIVE_INFINITY;
    assert(decision.retryAfterMs > 0, "a refused waiter is told to retry at once");
    assert.equal(isEndless(decision), isEndless(seen[0]), "a refused waiter's wait is endless, or should be");
    for (const [place, { limit, remaining }] of (decision.tiers ?? [decision]).entries()) {
      assert.equal(limit, seen[0].tiers[place].limit, "a refused waiter's limit is not its own");
      if (this.#isLeased() || decision.source === "cache") continue;
      const own = seen.map(({ tiers }) => tiers[place].remaining);
      assert(
        remaining >= Math.min(...own) && remaining <= Math.max(...own),
        `a refused waiter's remaining is not its own: ${remaining} in tier ${place}, and it had ${own}`,
      );
    }
  }

  async #onDecision(method, back, cost) {
    const decision = fromLatest(this.decisions, back);
    if (!decision) return;
    const real = await this.limiter[method](decision.real, cost);
    const expected = this.model[method](decision.expected, cost);
    assert([expected].flat().includes(real), `${method} gave ${real}`);
  }

  /** Refusals are kept only as the latest decision, so that most settlements meet an admission. */
  #keep(real, expected, options) {
    this.#compare(real, expected);
    this.decisions = [...this.decisions.filter((each) => each.real.allowed), { real, expected, options }];
  }

  /** For a check that may have been refused. */
  #takeReports(key, options) {
    const timesIn = (reports, report) => reports.filter((each) => each === report).length;
    const isMade = (report) => timesIn(this.reports, report) > timesIn(this.model.reports, report);
    this.model.mayReport(key, options, isMade);
  }

  #isLeased() {
    return this.policy.lease && this.world.sources.includes("lease");
  }

  #compare(real, expected) {
    const check = (isRight, what) =>
      isRight || assert.fail(`wrong ${what}\nreal:  ${show(real)}\nmodel: ${show(expected)}`);
    const isNear = (a, b) => a === b || Math.abs(a - b) <= this.world.driftMs();
    check(real.allowed === expected.allowed, "verdict");
    check(expected.isRuled ? real.source === "rule" : this.world.sources.includes(real.source), "source");
    check(real.allowed ? !("refusedBy" in real) : isAmong(causesOf(expected, real), real), "refusedBy");
    if (expected.isRuled) {
      const isEndless = real.retryAfterMs === Number.POSITIVE_INFINITY && !real.allowed;
      return check(isEndless || isNear(real.retryAfterMs, expected.retryAfterMs), "retryAfterMs");
    }
    // A refusal that shares may have caused advises a second at most.
    const mayRetrySoon = this.#isLeased() && !real.allowed && Number.isFinite(expected.retryAfterMs);
    const isSoon = real.retryAfterMs > 0 && real.retryAfterMs <= 1000;
    check(isNear(real.retryAfterMs, expected.retryAfterMs) || (mayRetrySoon && isSoon), "retryAfterMs");
    check(real.tiers?.length === this.policy.limits?.length, "number of tiers");

    const tiers = real.tiers ?? [real];
    for (const [field, value] of Object.entries(summaryOf(tiers)))
      check(real[field] === value, `summary ${field}`);
    const isShown = (tier) => ["limit", "remaining", "resetMs"].every((field) => tier[field] === real[field]);
    check(tiers.some(isShown), "summary limit");
    for (const [place, tier] of tiers.entries()) {
      const [right, given] = [expected.tiers[place], this.model.tiers[place]];
      check(tier.limit === right.limit, `limit in tier ${place}`);
      if (real.tiers) {
        const isMarked = tier.unit === given.unit && tier.per === given.per && tier.name === given.name;
        check(isMarked && Boolean(tier.concurrent) === Boolean(given.concurrent), `marks in tier ${place}`);
      }
      // With a lease the other figures are estimates, and a remembered refusal's may be a second old.
      if (this.#isLeased() || real.source === "cache") continue;
      // An estimate has not seen the latest refunds.
      if (real.source === "estimate") {
        check(real.allowed && tier.remaining <= right.remaining, `remaining in tier ${place}`);
        continue;
      }
      check(tier.remaining === right.remaining, `remaining in tier ${place}`);
      check(isNear(tier.resetMs, right.resetMs), `resetMs in tier ${place}`);
      check(isNear(tier.retryAfterMs, right.retryAfterMs), `retryAfterMs in tier ${place}`);
    }
  }
}

const show = (decision) =>
  JSON.stringify(decision, (_, value) => (value === Number.POSITIVE_INFINITY ? "Infinity" : value));
