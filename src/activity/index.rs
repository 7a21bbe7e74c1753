//! The limiters that a store has seen, and what a process adds for one of them.

use super::bucket::{BucketId, HOURS, MINUTES, Totals};
use crate::clock::Millis;
use crate::command::{Limiter, TierLimit};
use crate::key::{Name, digest_of};
use serde::{Deserialize, Serialize};
use std::ops::Not;
use std::sync::atomic::Ordering::Relaxed;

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
    /// In the order of `policy`. Format 3 has none of these last three.
    #[serde(default)]
    pub limits: Vec<TierLimit>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub leases: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_shadow: bool,
}

impl KnownLimiter {
    pub fn new(limiter: &Limiter, hash_keys: bool) -> Self {
        let Limiter { scope, places, ipv6_subnet, .. } = limiter;
        let mut tiers = vec![String::new(); places.len()];
        places.iter().zip(&scope.tier_names).for_each(|(&place, name)| tiers[place].clone_from(name));
        let has_varied = limiter.has_varied.load(Relaxed);
        let limit = |limit: &TierLimit| TierLimit { max: limit.max.filter(|_| !has_varied), ..limit.clone() };
        Self {
            limits: limiter.limits.iter().map(limit).collect(),
            leases: limiter.leases,
            is_shadow: limiter.is_shadow,
            name: scope.name.clone(),
            policy: scope.policy.label(),
            tiers,
            ipv6_subnet: *ipv6_subnet,
            hash_keys,
        }
    }

    /// Tells it from the other lines of its name.
    pub fn id(&self) -> String {
        const_hex::encode(&digest_of(&serde_json::to_vec(self).expect("it is plain data"))[..4])
    }

    /// Leaves only what both agree on. Limiters of one name and policy may differ in their `max`.
    pub fn blur(&mut self, other: &Self) {
        for (own, other) in self.limits.iter_mut().zip(&other.limits) {
            if (own.max, own.burst) != (other.max, other.burst) {
                own.max = None;
            }
            own.overage = own.overage.filter(|_| own.overage == other.overage);
            own.is_anchored |= other.is_anchored;
        }
        (self.leases, self.is_shadow) = (self.leases || other.leases, self.is_shadow && other.is_shadow);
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
