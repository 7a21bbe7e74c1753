//! Set-ups by hand, for what the invariants do not ask: how quick, how fair and how frugal the product is. The oracle judges them too.

mod leases;
mod load;
mod logins;
mod outages;
mod quotas;
mod rules;
mod turns;
mod waiting;

use super::world::World;
use crate::clock::{Micros, Millis};
use crate::command::{Limiter, OnStoreError};
use crate::policy::Policy;
use crate::store::redis::settings::Topology;
use crate::testing::limiter;
use std::sync::Arc;

const fn ms(millis: u64) -> Micros {
    Millis(millis).micros()
}

/// One process that has joined its Redis.
fn joined(topology: Topology, distance: Micros, timeout: u64) -> World {
    let mut world = World::new(0, topology, 1, distance, Millis(timeout));
    world.run_for(distance * 4);
    world
}

fn limiter_of(policy: &str) -> Arc<Limiter> {
    limiter(Policy::from_label(policy).unwrap(), OnStoreError::Local)
}
