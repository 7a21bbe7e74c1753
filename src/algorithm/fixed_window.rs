//! One counter for each window of the epoch: the four steps of Cooper's page.

use super::meter::{Meter, Terms};
use crate::clock::Millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    pub count: u64,
}

/// At 61 s into a 60 s window's epoch, 59 s are left.
pub fn left(window: Millis, now: Millis) -> Millis {
    window - now % window.0
}

/// A process holds no more than this fraction of what was left, so that others are rarely refused early.
pub const FRACTION_HELD: u64 = 8;

/// The units that a lease gets. With 780 left and 20 held, it may hold 100, and so gets at most 80 more.
pub fn share(asked: u64, held: u64, room: u64) -> u64 {
    asked.min(((room + held) / FRACTION_HELD).saturating_sub(held))
}

impl Counter {
    /// `ends` is when the refunded charge would have left by itself.
    pub fn refund(&mut self, units: u64, ends: Millis, window: Millis, now: Millis) -> bool {
        let due = ends == now + left(window, now) && self.count > 0;
        if due {
            self.uncharge(units);
        }
        due
    }
}

impl Meter for Counter {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.count
    }

    fn wait(&self, _: u64, window: Millis, now: Millis) -> Option<Millis> {
        Some(left(window, now))
    }

    fn reset(&self, window: Millis, now: Millis) -> Millis {
        if self.count == 0 { Millis::ZERO } else { left(window, now) }
    }

    fn advance(&mut self, window: Millis, now: Millis, to: Millis) {
        if to - now >= left(window, now) {
            self.count = 0;
        }
    }

    fn charge(&mut self, terms: Terms, _: Millis) {
        self.count += terms.cost;
    }

    fn uncharge(&mut self, units: u64) {
        self.count = self.count.saturating_sub(units);
    }
}
