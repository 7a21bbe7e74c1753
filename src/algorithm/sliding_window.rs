//! Two counters. The previous window's counts for the share of it that a window ending now still covers.

use super::fixed_window::left;
use super::meter::{Meter, Terms, muldiv};
use crate::clock::Millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub previous: u64,
    pub current: u64,
}

impl Counters {
    /// `ends` is when the refunded charge would have left by itself: the end of the window after its own.
    pub fn refund(&mut self, units: u64, ends: Millis, window: Millis, now: Millis) -> bool {
        let counter = match now + left(window, now) {
            turn if ends == turn => &mut self.previous,
            turn if ends == turn + window => &mut self.current,
            _ => return false,
        };
        std::mem::replace(counter, counter.saturating_sub(units)) > 0
    }
}

impl Meter for Counters {
    /// With 10 in the previous minute and 2 in this one, 15 s in: 10 x 45/60 + 2, rounded up, is 10.
    fn used(&self, window: Millis, now: Millis) -> u64 {
        let (share, rest) = muldiv(self.previous, left(window, now).0, window.0);
        share + u64::from(rest > 0) + self.current
    }

    fn wait(&self, excess: u64, window: Millis, now: Millis) -> Option<Millis> {
        let (target, left) = (self.used(window, now) - excess, left(window, now));
        Some(match target.checked_sub(self.current) {
            Some(room) => left - Millis(muldiv(room, window.0, self.previous).0),
            None => left + window - Millis(muldiv(target, window.0, self.current).0),
        })
    }

    fn reset(&self, window: Millis, now: Millis) -> Millis {
        match (self.previous, self.current) {
            (0, 0) => Millis::ZERO,
            (_, 0) => left(window, now),
            _ => left(window, now) + window,
        }
    }

    fn advance(&mut self, window: Millis, now: Millis, to: Millis) {
        match to.bucket(window) - now.bucket(window) {
            0 => {}
            1 => *self = Self { previous: self.current, current: 0 },
            _ => *self = Self::default(),
        }
    }

    fn charge(&mut self, terms: Terms, _: Millis) {
        self.current += terms.cost;
    }

    fn uncharge(&mut self, units: u64) {
        self.current = self.current.saturating_sub(units);
    }
}
