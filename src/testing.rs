//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_RNG_SEED` picks others.
pub fn seeded(cases: u32) -> Config {
    let given = Config::default();
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(0xC009E5) } else { given.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..given }
}
