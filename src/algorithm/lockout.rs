//! A key that has gone over stays refused for a while.
//!
//! A lock outlives its end until the client is next admitted. Until then no refusal starts another one, so
//! a client that retries too early does not push back the wait that it was told.

use super::{LONGEST_WAIT, Terms};
use crate::clock::Millis;
use crate::policy::{Claim, Policy};

/// How long after it starts a lock is kept: until every tier has cleared. That takes two windows at most,
/// or for a token bucket the time to refill its burst.
pub fn kept_for(policy: &Policy, claims: &[Claim]) -> Millis {
    let Some(lockout) = policy.lockout else { return Millis::ZERO };
    let windows = |terms: Terms| terms.capacity.div_ceil(terms.max.max(1)).max(2);
    let rates = policy
        .terms(claims)
        .zip(&policy.tiers)
        .filter(|(_, tier)| tier.is_whole_rate())
        .map(|(terms, _)| terms);
    let spans = rates.map(|terms| Millis(terms.window.0.saturating_mul(windows(terms))));
    spans.fold(lockout, Millis::max).min(LONGEST_WAIT)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lock {
    pub until: Millis,
    pub kept_until: Millis,
    /// It was set by `block`, and not by going over.
    pub blocked: bool,
}

impl Lock {
    /// `span` is how long a refusal locks for, if at all.
    pub fn after_check(
        &mut self,
        admitted: bool,
        span: Option<Millis>,
        policy: &Policy,
        claims: &[Claim],
        now: Millis,
    ) {
        match span {
            _ if admitted => *self = Self::default(),
            Some(span) if self.kept_until <= now => {
                *self = Self { until: now + span, kept_until: now + kept_for(policy, claims), blocked: false }
            }
            _ => {}
        }
    }

    /// A block never shortens a lock.
    pub fn block(&mut self, span: Millis, policy: &Policy, claims: &[Claim], now: Millis) {
        if now + span > self.until {
            (self.until, self.kept_until) = (now + span, now + span.max(kept_for(policy, claims)));
        }
        self.blocked = true;
    }
}
