// What fast-check draws for the plain model: a policy, and steps that suit it.
import fc from "fast-check";

const oneOf = fc.constantFrom;
const between = (min, max) => fc.integer({ min, max });
/** Left out half of the time. */
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 });
const rarely = (arbitrary) => fc.oneof({ weight: 5, arbitrary: fc.constant(undefined) }, arbitrary);
const withoutGaps = (object) => Object.fromEntries(Object.entries(object).filter(([, v]) => v !== undefined));
const record = (fields) => fc.record(fields).map(withoutGaps);

export const START = Date.UTC(2030, 0, 1) + 37;

/** For a memory store, whose clock the test moves. `lease` changes nothing there. */
export const SHORT = {
  windows: ["100ms", "250ms", "1s"],
  locks: ["100ms", "700ms", "3s"],
  ttls: ["1s", "30s"],
  timeouts: ["0ms", "40ms", "300ms", "2s"],
  anchors: [400, 2000].map((ms) => new Date(START + ms)),
  moves: true,
  leases: false,
};

/** For Redis, whose clock moves too little during a test to change any count. */
export const LONG = {
  windows: ["200d", "300d", "366d"],
  locks: ["1d", "250d", "366d"],
  ttls: ["1h"],
  timeouts: ["0ms"],
  anchors: [new Date(Date.now() - 3_600_000)],
  moves: false,
  leases: true,
};

const PARTS = { user: ["ann", "bob"], team: ["red", "blue"] };
const per = fc.oneof({ weight: 3, arbitrary: maybe(fc.constant("user")) }, maybe(fc.constant("team")));
const smallMax = fc.oneof({ weight: 30, arbitrary: between(1, 8) }, fc.constant(0));

function policies({ windows, locks, ttls, anchors, leases }) {
  const window = oneOf(...windows);
  const common = { window, max: smallMax, unit: rarely(fc.constant("tokens")), per };
  const tier = fc.oneof(
    record({ ...common, algorithm: maybe(fc.constant("fixed-window")) }),
    record({ ...common, algorithm: fc.constant("sliding-window") }),
    record({ ...common, algorithm: fc.constant("sliding-log") }),
    record({ ...common, algorithm: fc.constant("first-request-window") }),
    record({ ...common, algorithm: fc.constant("token-bucket"), burst: maybe(between(1, 10)) }),
    record({ concurrent: between(1, 3), ttl: maybe(oneOf(...ttls)), per }),
  );
  const quota = record({
    ...common,
    window: fc.constant(undefined),
    period: oneOf("day", "week"),
    anchor: oneOf(...anchors),
    overage: maybe(between(1, 3)),
    thresholds: maybe(oneOf([0.5], [0.25, 1])),
  });
  /** Each period gets a name, and every other tier of the rest. */
  const withNames = (tiers) =>
    tiers.map((tier, place) => (tier.period || place % 2 ? { ...tier, name: `t${place}` } : tier));
  // A lease is for fixed windows only, and for budgets of 32 or more.
  const leasable = record({ window, max: between(32, 400) });
  const identity = (each) =>
    [each.window ?? each.period, each.algorithm ?? "fixed-window", each.unit, each.per].join();
  const alone = (tier) => fc.uniqueArray(tier, { minLength: 1, maxLength: 4, selector: identity });
  const shapes = (tier) => fc.oneof(tier, { weight: 3, arbitrary: record({ limits: alone(tier) }) });
  const counting = fc.oneof(
    { weight: 4, arbitrary: shapes(tier) },
    { weight: 3, arbitrary: record({ limits: alone(fc.oneof(tier, quota)).map(withNames) }) },
    shapes(leasable).map((policy) => ({ ...policy, lease: true })),
  );
  return fc
    .tuple(counting, maybe(oneOf("manual", ...locks, locks, locks.slice(0, 2))), oneOf(0, 1, 5, 5))
    .map(([policy, lockout, overshoot]) => {
      // A refusal that shares may have caused locks nobody, and only the limiter knows which those are.
      const isUncertain = leases && policy.lease && lockout;
      const mayOvershoot =
        !lockout &&
        !policy.lease &&
        (policy.limits ?? [policy]).every((tier) => tier.window && tier.algorithm !== "first-request-window");
      return withoutGaps({
        ...policy,
        lockout: isUncertain ? "manual" : lockout,
        overshoot: mayOvershoot ? overshoot : undefined,
      });
    });
}

function steps(policy, hasRules, { locks, timeouts, moves, leases }) {
  const tiers = policy.limits ?? [policy];
  const fieldsFor = (names, draw) => Object.fromEntries(names.map((name) => [name, draw(name)]));
  const units = [...new Set(tiers.filter((tier) => !tier.concurrent).map((tier) => tier.unit ?? "requests"))];
  const pers = [...new Set(tiers.flatMap((tier) => tier.per ?? []))];
  const none = fc.constant(undefined);

  const amount = fc.oneof({ weight: 6, arbitrary: between(1, 2) }, between(0, policy.lease ? 300 : 9));
  const costs = (each) => record(fieldsFor(units, each));
  const hasOneCost = units.join() === "requests";
  const cost = hasOneCost ? maybe(amount) : units.length > 0 ? costs(() => amount) : none;
  const trueAmount = between(0, policy.lease ? 100 : 6);
  const trueCost = hasOneCost ? trueAmount : costs(() => maybe(trueAmount));
  const by = pers.length > 0 ? record(fieldsFor(pers, (name) => oneOf(...PARTS[name]))) : none;
  const onePart = pers.map((name) => record({ [name]: oneOf(...PARTS[name]) }));

  // When a bucket's rate changes, a refund's rounding depends on the very millisecond, which only a test's clock gives.
  function maxOf(tier) {
    if (tier.algorithm === "token-bucket" && !moves) return fc.constant(tier.max);
    return policy.lease ? between(32, 400) : smallMax;
  }
  // A share was charged when it was taken, so it may still be used after a check with a larger `max` has spent more.
  const max =
    leases && policy.lease ? none : rarely(policy.limits ? fc.tuple(...tiers.map(maxOf)) : maxOf(policy));

  const key = fc.oneof({ weight: 7, arbitrary: fc.constant("a") }, fc.constant("b"));
  const hasPeriod = tiers.some((tier) => tier.period);
  const [reserve, jobId] = hasPeriod ? [maybe(fc.constant(true)), maybe(oneOf("x", "y"))] : [none, none];
  const options = record({ cost, by, max, reserve, jobId });
  const waiting = {
    key,
    options: record({ cost, by, max, reserve }),
    timeout: maybe(oneOf(...timeouts)),
    signal: fc.boolean(),
    priority: rarely(oneOf("high", "low")),
  };
  /** Which of the earlier decisions, waiters or jobs, counted back from the latest. */
  const back = fc.nat(5);
  const step = (weight, name, fields) => ({
    weight,
    arbitrary: record({ do: fc.constant(name), ...fields }),
  });
  const partOf = ({ per }) => (per ? record({ [per]: oneOf(...PARTS[per]) }) : none);
  const ofNamed = tiers
    .filter((tier) => tier.name && !tier.concurrent)
    .flatMap((tier) => [
      step(1, "reset", { key, options: record({ tier: fc.constant(tier.name), by: partOf(tier) }) }),
      step(tier.period ? 1 : 0, "restore", {
        key,
        counts: record({ [tier.name]: between(0, 9) }),
        options: record({ by: partOf(tier) }),
      }),
    ]);
  const length = maybe(oneOf(...locks));
  const overridable = tiers.filter((tier) => tier.name || tiers.length === 1);
  const rule = fc.oneof(
    record({ type: fc.constant("ban"), client: key, for: length }),
    record({ type: fc.constant("exempt"), client: maybe(key), for: length }),
    ...overridable.map((tier) => ({
      weight: 4,
      arbitrary: record({
        type: fc.constant("override"),
        client: maybe(key),
        tier: fc.constant(tier.name),
        max: maxOf(tier),
        for: length,
      }),
    })),
  );
  const all = [
    step(hasRules ? 3 : 0, "addRule", { rule }),
    step(hasRules ? 3 : 0, "removeRule", { back: fc.nat(2) }),
    ...ofNamed,
    step(2, "usage", { key, options: record({ by, max }) }),
    step(units.length > 0 ? 1 : 0, "charge", { key, options: record({ cost, by, max, jobId }) }),
    step(8, "consume", { key, options }),
    step(policy.lease ? 8 : 1, "consumeMany", { key, options, count: between(2, policy.lease ? 40 : 6) }),
    step(2, "peek", { key, options: record({ by, max }) }),
    step(6, "wait", waiting),
    step(2, "run", waiting),
    step(2, "finish", { back, fails: fc.boolean() }),
    step(1, "abort", { back }),
    step(units.length > 0 ? 3 : 0, "settle", { back, cost: trueCost }),
    step(2, "refund", { back }),
    step(tiers.some((tier) => tier.concurrent) ? 5 : 1, "release", { back }),
    step(2, "reset", { key, options: record({ by: fc.oneof(none, by, ...onePart) }) }),
    step(policy.lockout ? 1 : 0, "block", { key, duration: oneOf(...locks) }),
    step(1, "clear", {}),
    step(moves ? 6 : 0, "move", { ms: fc.oneof(between(1, 120), oneOf(100, 250, 1000), between(1, 2500)) }),
  ];
  return fc.array(fc.oneof(...all.filter(({ weight }) => weight > 0)), { maxLength: 50, size: "max" });
}

/** Gives `{ policy, steps }`. */
export const cases = (durations) =>
  fc
    .tuple(policies(durations), fc.boolean())
    .chain(([policy, hasRules]) => steps(policy, hasRules, durations).map((steps) => ({ policy, steps })));
