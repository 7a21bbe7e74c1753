//! GCRA, stored as the tokens that are spent, and not as an arrival time.
//!
//! The theoretical arrival time is `now + (spent * window - credit) / rate`. Holding its parts keeps every
//! step in whole numbers, and lets a new `max` apply to the tokens that are already spent.

use super::meter::{LONGEST_WAIT, Meter, Terms, muldiv};
use crate::clock::Millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    /// Whole tokens that have not come back.
    pub spent: u64,
    /// How far the next one has come, in `1/window`ths. At 5 a minute it grows by 5 a millisecond.
    pub credit: u64,
    /// Tokens that come back in one window: the `max` of the last check that was charged.
    pub rate: u64,
}

impl Bucket {
    fn restore(&mut self, (tokens, part): (u64, u64), Millis(window): Millis) {
        let credit = self.credit + part;
        match self.spent.saturating_sub(tokens.saturating_add(credit / window)) {
            0 => *self = Self::default(),
            spent => *self = Self { spent, credit: credit % window, rate: self.rate },
        }
    }

    /// `ends` is when the bucket would have been whole. Tokens that time has returned are not returned again.
    pub fn refund(&mut self, units: u64, ends: Millis, window: Millis, now: Millis) -> bool {
        let due = ends > now && self.spent > 0;
        if due {
            self.restore(muldiv((ends - now).0, self.rate, window.0).min((units, 0)), window);
        }
        due
    }

    fn time_for(&self, tokens: u64, window: Millis) -> Millis {
        let missing = (u128::from(tokens) * u128::from(window.0)).saturating_sub(self.credit.into());
        Millis(missing.div_ceil(self.rate.max(1).into()).min(LONGEST_WAIT.0.into()) as u64)
    }
}

impl Meter for Bucket {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.spent
    }

    fn wait(&self, excess: u64, window: Millis, _: Millis) -> Option<Millis> {
        Some(self.time_for(excess, window))
    }

    fn reset(&self, window: Millis, _: Millis) -> Millis {
        self.time_for(self.spent, window)
    }

    fn advance(&mut self, window: Millis, now: Millis, to: Millis) {
        self.restore(muldiv((to - now).0, self.rate, window.0), window);
    }

    fn charge(&mut self, terms: Terms, _: Millis) {
        self.spent += terms.cost;
        self.rate = terms.max;
    }

    fn uncharge(&mut self, units: u64) {
        self.spent = self.spent.saturating_sub(units);
    }
}
