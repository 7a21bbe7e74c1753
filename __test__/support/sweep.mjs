// How far the tests go that repeat one thing many times. docs/internals/development.md lists them.

/** The first value, or the second under TEST_LONG=1. */
export const sweep = (quick, long) => (process.env.TEST_LONG === "1" ? long : quick);

/** Of the tests that draw their cases or their faults at random. */
export const SEED = Number(process.env.TEST_SEED ?? 1);
