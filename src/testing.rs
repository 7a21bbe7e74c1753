//! What the unit tests share.

use crate::command::{Limiter, OnStoreError};
use crate::key::{Name, Scope};
use crate::policy::Policy;
use proptest::test_runner::{Config, RngSeed};
use std::sync::Arc;

pub fn limiter(policy: Policy, on_store_error: OnStoreError) -> Arc<Limiter> {
    let scope = Scope::new(&Name { text: "test".into(), derived: false }, policy);
    Arc::new(Limiter { reports_refills: true, ..Limiter::new(scope, on_store_error) })
}

pub fn leasing(label: &str) -> Arc<Limiter> {
    let plain = Arc::into_inner(limiter(Policy::from_label(label).unwrap(), OnStoreError::Deny)).unwrap();
    Arc::new(Limiter { leases: true, ..plain })
}

/// The same cases on every run. `PROPTEST_RNG_SEED` picks others.
pub fn seeded(cases: u32) -> Config {
    let given = Config::default();
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(0xC009E5) } else { given.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..given }
}
