//! A key that has gone over stays refused for a while.
//!
//! A lock outlives its end until the client is next admitted. Until then no refusal starts another one, so
//! a client that retries too early does not push back the wait that it was told.

use super::LONGEST_WAIT;
use crate::clock::Millis;
use crate::policy::{Policy, Tier};

/// How long after it starts a lock is kept: until every tier has cleared. That takes two windows at most,
/// or for a token bucket the time to refill its burst.
pub fn kept_for(policy: &Policy, max: &[u64]) -> Millis {
    let Some(lockout) = policy.lockout else { return 0 };
    let windows = |(tier, &max): (&Tier, &u64)| tier.terms(max).capacity.div_ceil(max.max(1)).max(2);
    let spans = policy.tiers.iter().zip(max).map(|tier| tier.0.window.saturating_mul(windows(tier)));
    spans.fold(lockout, Millis::max).min(LONGEST_WAIT)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lock {
    pub until: Millis,
    pub kept_until: Millis,
}

impl Lock {
    pub fn after_check(&mut self, admitted: bool, policy: &Policy, max: &[u64], now: Millis) {
        match policy.lockout {
            Some(_) if admitted => *self = Self::default(),
            Some(span) if self.kept_until <= now => {
                *self = Self { until: now + span, kept_until: now + kept_for(policy, max) }
            }
            _ => {}
        }
    }

    /// A block never shortens a lock.
    pub fn block(&mut self, span: Millis, policy: &Policy, max: &[u64], now: Millis) {
        if now + span > self.until {
            *self = Self { until: now + span, kept_until: now + span.max(kept_for(policy, max)) };
        }
    }
}
