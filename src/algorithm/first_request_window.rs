//! One counter for a window that starts with the client's first charge. With nothing counted there is no window.

use super::meter::{Meter, Terms};
use crate::clock::Millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub count: u64,
    pub ends: Millis,
}

impl Window {
    /// `ends` names the window that the units were taken from.
    pub fn refund(&mut self, units: u64, ends: Millis) -> bool {
        let due = ends == self.ends && self.count > 0;
        if due {
            self.uncharge(units);
        }
        due
    }
}

impl Meter for Window {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.count
    }

    fn wait(&self, _: u64, window: Millis, now: Millis) -> Option<Millis> {
        Some(self.reset(window, now))
    }

    fn reset(&self, _: Millis, now: Millis) -> Millis {
        self.ends.saturating_sub(now)
    }

    fn advance(&mut self, _: Millis, _: Millis, to: Millis) {
        if to >= self.ends {
            *self = Self::default();
        }
    }

    fn charge(&mut self, terms: Terms, now: Millis) {
        if self.count == 0 {
            self.ends = now + terms.window;
        }
        self.count += terms.cost;
    }

    fn uncharge(&mut self, units: u64) {
        *self =
            if units < self.count { Self { count: self.count - units, ..*self } } else { Self::default() };
    }
}
