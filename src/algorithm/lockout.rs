//! A key that has gone over stays refused for a while.
//!
//! A lock outlives its end until the client is next admitted. Until then no refusal starts another one, so
//! a client that retries too early does not push back the wait that it was told.

use crate::clock::Millis;
use crate::policy::Policy;

/// How long after it starts a lock is kept. Two windows is the longest that a counter takes to clear.
pub fn kept_for(policy: &Policy) -> Millis {
    policy.tiers.iter().map(|tier| 2 * tier.window).chain(policy.lockout).max().unwrap_or(0)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lock {
    pub until: Millis,
    pub kept_until: Millis,
}

impl Lock {
    pub fn after_check(&mut self, admitted: bool, policy: &Policy, now: Millis) {
        match policy.lockout {
            Some(_) if admitted => *self = Self::default(),
            Some(span) if self.kept_until <= now => {
                *self = Self { until: now + span, kept_until: now + kept_for(policy) }
            }
            _ => {}
        }
    }

    /// A block never shortens a lock.
    pub fn block(&mut self, span: Millis, policy: &Policy, now: Millis) {
        if now + span > self.until {
            *self = Self { until: now + span, kept_until: now + span.max(kept_for(policy)) };
        }
    }
}
