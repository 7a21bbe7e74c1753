//! A key that has gone over stays refused for a while.
//!
//! A lock outlives its end until the client is next admitted. Until then no refusal starts another one, so
//! a client that retries too early does not push back the wait that it was given.

use crate::clock::Millis;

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
        kept_for: impl FnOnce() -> Millis,
        now: Millis,
    ) {
        match span {
            _ if admitted => *self = Self::default(),
            Some(span) if self.kept_until <= now => {
                *self = Self { until: now + span, kept_until: now + kept_for(), blocked: false }
            }
            _ => {}
        }
    }

    /// A block never shortens a lock.
    pub fn block(&mut self, span: Millis, kept_for: Millis, now: Millis) {
        if now + span > self.until {
            (self.until, self.kept_until) = (now + span, now + span.max(kept_for));
        }
        self.blocked = true;
    }
}
