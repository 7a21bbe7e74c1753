//! What every algorithm is asked, and what it answers.

use crate::clock::Millis;

/// A longer wait is reported as this one, which is about 32,000 years. Lua's doubles are exact well past it.
pub const LONGEST_WAIT: Millis = Millis(1_000_000_000_000_000);

/// When to try again, where nobody knows when there will be room.
pub const ADVISED_WAIT: Millis = Millis(1000);

/// One tier as it applies to one check.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub window: Millis,
    pub cost: u64,
    pub max: u64,
    /// The most that can be in use at once: `burst` for a token bucket, else `max`.
    pub capacity: u64,
}

impl Terms {
    /// Whether this check can ever pass. `max: 0` refuses even a free one.
    pub fn can_fit(&self) -> bool {
        self.capacity > 0 && self.cost <= self.capacity
    }
}

/// What every algorithm answers. `now` is always the time that `self` is as of.
pub trait Meter {
    /// The units that count against the budget.
    fn used(&self, window: Millis, now: Millis) -> u64;
    /// Until `excess` of the used units, at least 1 and at most all, have left. `None` if unknown.
    fn wait(&self, excess: u64, window: Millis, now: Millis) -> Option<Millis>;
    /// Until nothing is used.
    fn reset(&self, window: Millis, now: Millis) -> Millis;
    fn advance(&mut self, window: Millis, now: Millis, to: Millis);
    fn charge(&mut self, terms: Terms, now: Millis);
    /// The usage before the last `units` were charged, at the same instant.
    fn uncharge(&mut self, units: u64);
}

/// The quotient and remainder of `a * b / c`, where the product may pass 64 bits.
pub fn muldiv(a: u64, b: u64, c: u64) -> (u64, u64) {
    match a.checked_mul(b) {
        Some(product) => (product / c, product % c),
        None => {
            let (product, c) = (u128::from(a) * u128::from(b), u128::from(c));
            ((product / c).try_into().unwrap_or(u64::MAX), (product % c) as u64)
        }
    }
}
