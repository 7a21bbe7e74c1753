//! A quota: what a check is judged by in one period of a calendar. account/ has what is stored.

use super::meter::{Meter, Terms};
use crate::calendar::Calendar;
use crate::clock::Millis;

pub const MAX_THRESHOLDS: usize = 8;
/// A threshold is a whole number of these parts of `max`, since 0.07 × 100 is not 7 in floating point.
pub const THRESHOLD_PARTS: u64 = 1_000_000_000;

/// What one request says of a tier with a period.
#[derive(Debug, PartialEq, Eq)]
pub struct Quota {
    pub calendar: Calendar,
    /// Units that are admitted past `max`. They are part of the claim's `max`, and not of the one that is shown.
    pub overage: u64,
}

/// The count at which a threshold is reached: 8,000 for 0.8 of 10,000.
pub fn level(threshold: u64, max: u64) -> u64 {
    (u128::from(threshold) * u128::from(max)).div_ceil(THRESHOLD_PARTS.into()).max(1) as u64
}

/// The default stands for a period that nothing is known of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub count: u64,
    pub starts: i64,
    pub ends: Millis,
    /// It was read by a check whose job has been charged already, and so needs no more room.
    pub is_repeat: bool,
}

impl Meter for Count {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.count
    }

    fn wait(&self, _: u64, _: Millis, now: Millis) -> Option<Millis> {
        Some(self.ends.saturating_sub(now))
    }

    fn reset(&self, _: Millis, now: Millis) -> Millis {
        if self.count == 0 { Millis::ZERO } else { self.ends.saturating_sub(now) }
    }

    fn advance(&mut self, _: Millis, _: Millis, to: Millis) {
        if to >= self.ends {
            *self = Self::default();
        }
    }

    fn charge(&mut self, terms: Terms, _: Millis) {
        self.count += terms.cost;
    }

    fn uncharge(&mut self, units: u64) {
        self.count = self.count.saturating_sub(units);
    }
}
