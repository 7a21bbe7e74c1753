//! A key that has gone over stays refused for a while, and with a list of lengths for longer each time.
//!
//! A lock outlives its end until the client is next admitted. Until then no refusal starts another one, so
//! a client that retries too early does not push back the wait that it was given.
//!
//! A failure starts a lock when the budget looks spent, but other processes may still be working on right passwords. So a refund
//! takes such a lock back.

use crate::clock::Millis;
use crate::duration;
use serde::Deserialize;

pub const MAX_LOCK_STEPS: usize = 8;
const DAY: Millis = Millis(86_400_000);

/// Its key's name, and the start of its label.
pub const MARK: &str = "lock";
const MANUAL_MARK: &str = "manual";

/// The length of each lock in turn. With none, only `block` locks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub struct Lockout(pub Vec<Millis>);

impl Lockout {
    pub fn is_manual(&self) -> bool {
        self.0.is_empty()
    }

    /// The length of the lock that follows so many steps. The last one repeats.
    pub fn length_after(&self, step: u8) -> Millis {
        self.0.get(usize::from(step)).or(self.0.last()).copied().unwrap_or_default()
    }

    /// A key that has gone unlocked for this long starts again from the first length. Only a list has steps.
    pub fn steps_kept_for(&self) -> Millis {
        match self.0[..] {
            [_, .., longest] => longest.max(DAY),
            _ => Millis::ZERO,
        }
    }

    pub fn is_sound(&self) -> bool {
        self.0.len() <= MAX_LOCK_STEPS && self.0.is_sorted() && !self.0.contains(&Millis::ZERO)
    }

    /// `lock15m`, `lock30m-4h-1d` or `manual`.
    pub fn label(&self) -> String {
        let lengths: Vec<_> = self.0.iter().map(|length| duration::label(*length)).collect();
        if self.is_manual() { MANUAL_MARK.into() } else { format!("{MARK}{}", lengths.join("-")) }
    }

    pub fn from_label(label: &str) -> Option<Self> {
        if label == MANUAL_MARK {
            return Some(Self::default());
        }
        let lengths = label.strip_prefix(MARK)?.split('-').map(|length| duration::parse(length).ok());
        lengths.collect::<Option<_>>().map(Self)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lock {
    until: Millis,
    /// No refusal starts another lock before this.
    kept_until: Millis,
    /// The place in the list of the last lock that going over has started, from 1.
    pub step: u8,
    /// It was set by `block`, and not by going over.
    pub blocked: bool,
    is_by_failure: bool,
}

impl Lock {
    /// Forgets what has run out.
    pub fn advance(&mut self, lockout: &Lockout, now: Millis) {
        if self.kept_until <= now {
            self.admit();
        }
        if self.until + lockout.steps_kept_for() <= now {
            self.step = 0;
        }
    }

    /// Zero if a refusal may start a lock.
    #[inline]
    pub fn ends(&self) -> Millis {
        self.until.min(self.kept_until)
    }

    pub fn expires(&self, lockout: &Lockout) -> Millis {
        if self.step > 0 {
            self.kept_until.max(self.until + lockout.steps_kept_for())
        } else {
            self.kept_until
        }
    }

    #[inline]
    pub fn admit(&mut self) {
        (self.kept_until, self.blocked) = (Millis::ZERO, false);
    }

    pub fn go_over(&mut self, lockout: &Lockout, is_by_failure: bool, kept_for: Millis, now: Millis) {
        if self.ends() == Millis::ZERO {
            self.set(lockout.length_after(self.step), kept_for, now);
            self.is_by_failure = is_by_failure;
            self.step += u8::from(lockout.0.len() > usize::from(self.step).max(1));
        }
    }

    pub fn refund(&mut self, now: Millis) {
        if self.is_by_failure && self.until > now {
            *self = Self { until: now, step: self.step.saturating_sub(1), ..Self::default() };
        }
    }

    /// A block never shortens a lock, and takes no step.
    pub fn block(&mut self, span: Millis, kept_for: Millis, now: Millis) {
        if now + span > self.until || self.is_by_failure {
            self.set(span.max(self.until.saturating_sub(now)), kept_for, now);
        }
        (self.blocked, self.is_by_failure) = (true, false);
    }

    fn set(&mut self, span: Millis, kept_for: Millis, now: Millis) {
        (self.until, self.kept_until) = (now + span, now + span.max(kept_for));
    }
}
