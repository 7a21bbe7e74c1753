//! `concurrent`: each admission holds a slot until it is released, or goes unrenewed for the tier's `ttl`.

use super::meter::{ADVISED_WAIT, Meter, Terms};
use crate::clock::Millis;

/// For a policy that is read from a key, which does not hold it.
pub const DEFAULT_TTL: Millis = Millis(30_000);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub count: u64,
}

/// Each hold's id with when it ends, as the memory store keeps them.
#[derive(Debug, Default)]
pub struct Holds(Vec<(u64, Millis)>);

impl Holds {
    /// Drops those that have ended.
    pub fn held(&mut self, now: Millis) -> Held {
        self.0.retain(|&(_, ends)| ends > now);
        Held { count: self.0.len() as u64 }
    }

    /// Takes a hold or renews it. One that has lapsed comes back, since its work is still going on.
    pub fn keep(&mut self, id: u64, ends: Millis) {
        self.release(id);
        self.0.push((id, ends));
    }

    pub fn has(&self, id: u64, now: Millis) -> bool {
        self.0.iter().any(|&(other, ends)| other == id && ends > now)
    }

    pub fn release(&mut self, id: u64) {
        self.0.retain(|&(other, _)| other != id);
    }

    pub fn last_ends(&self) -> Millis {
        self.0.iter().map(|&(_, ends)| ends).max().unwrap_or_default()
    }
}

impl Meter for Held {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.count
    }

    fn wait(&self, _: u64, _: Millis, _: Millis) -> Option<Millis> {
        Some(ADVISED_WAIT)
    }

    fn reset(&self, _: Millis, _: Millis) -> Millis {
        if self.count == 0 { Millis::ZERO } else { ADVISED_WAIT }
    }

    fn advance(&mut self, _: Millis, _: Millis, _: Millis) {}

    fn charge(&mut self, terms: Terms, _: Millis) {
        self.count += terms.cost;
    }

    fn uncharge(&mut self, units: u64) {
        self.count = self.count.saturating_sub(units);
    }
}
