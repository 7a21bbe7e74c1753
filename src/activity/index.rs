//! The limiters that a store has seen, and what a process adds for one of them.

use super::bucket::{BucketId, HOURS, MINUTES, Totals};
use crate::clock::Millis;
use crate::command::Limiter;
use crate::key::Name;
use serde::{Deserialize, Serialize};

/// A store keeps activity for this many names. activity.lua has the same number.
pub const MAX_LIMITERS: usize = 200;

/// One policy of one limiter. Its JSON is stored in the index, and lines are compared as text, so the fields' order is fixed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KnownLimiter {
    pub name: Name,
    /// As it stands in keys. `Policy::from_label` reads it.
    pub policy: String,
    /// Each tier's name, in the order of the limiter's `limits`.
    pub tiers: Vec<String>,
    pub ipv6_subnet: u8,
    /// True for a memory store, whose activity names clients by their digests.
    pub hash_keys: bool,
}

impl KnownLimiter {
    pub fn new(limiter: &Limiter, hash_keys: bool) -> Self {
        let Limiter { scope, places, ipv6_subnet, .. } = limiter;
        let mut tiers = vec![String::new(); places.len()];
        places.iter().zip(&scope.tier_names).for_each(|(&place, name)| tiers[place].clone_from(name));
        Self {
            name: scope.name.clone(),
            policy: scope.policy.label(),
            tiers,
            ipv6_subnet: *ipv6_subnet,
            hash_keys,
        }
    }
}

/// What one process has counted for one limiter within one minute.
#[derive(Clone, Debug)]
pub struct Addition {
    pub limiter: KnownLimiter,
    /// On the store's clock.
    pub at: Millis,
    pub totals: Totals,
}

impl Addition {
    /// The buckets that it is added to.
    pub fn buckets(&self) -> [BucketId; 2] {
        [MINUTES, HOURS].map(|scale| scale.at(self.at))
    }
}
