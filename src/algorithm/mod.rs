//! The algorithms, as pure functions of usage, terms and time.
//!
//! Each is a `.rs` file beside a `.lua` file. Both decide and charge, one in memory and one in Redis. Both
//! then report a [`Usage`], and the figures of a decision are worked out from that here, once.

pub mod first_request_window;
pub mod fixed_window;
pub mod holds;
pub mod lockout;
mod meter;
pub mod period;
pub mod sliding_log;
pub mod sliding_window;
pub mod token_bucket;

use crate::clock::Millis;
pub use meter::{ADVISED_WAIT, LONGEST_WAIT, Meter, Terms};
use serde::{Deserialize, Serialize};

/// A debt takes a tier to this many units at most: twice the largest `max`, and still exact in Lua's doubles.
pub const DEEPEST_DEBT: u64 = 2_000_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    FixedWindow = 1,
    SlidingWindow = 2,
    SlidingLog = 3,
    TokenBucket = 4,
    Concurrent = 5,
    Period = 6,
    FirstRequestWindow = 7,
}

impl Algorithm {
    /// Those that count a rate in a window.
    pub const ALL: [Self; 5] = [
        Self::FixedWindow,
        Self::SlidingWindow,
        Self::SlidingLog,
        Self::TokenBucket,
        Self::FirstRequestWindow,
    ];

    /// Follows the window in a key, or stands in its place.
    pub fn mark(self) -> &'static str {
        match self {
            Self::FixedWindow | Self::Period => "",
            Self::SlidingWindow => ".sw",
            Self::SlidingLog => ".sl",
            Self::TokenBucket => ".tb",
            Self::FirstRequestWindow => ".fr",
            Self::Concurrent => "concurrent",
        }
    }
}

/// What one client has spent of one tier, as of a time that the holder keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Fixed(fixed_window::Counter),
    Sliding(sliding_window::Counters),
    Log(sliding_log::Summary),
    Bucket(token_bucket::Bucket),
    FirstRequest(first_request_window::Window),
    Holds(holds::Held),
    Period(period::Count),
}

macro_rules! each {
    ($usage:expr, $meter:ident => $body:expr) => {
        match $usage {
            Usage::Fixed($meter) => $body,
            Usage::Sliding($meter) => $body,
            Usage::Log($meter) => $body,
            Usage::Bucket($meter) => $body,
            Usage::FirstRequest($meter) => $body,
            Usage::Holds($meter) => $body,
            Usage::Period($meter) => $body,
        }
    };
}

impl Usage {
    pub fn none(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::FixedWindow => Self::Fixed(Default::default()),
            Algorithm::SlidingWindow => Self::Sliding(Default::default()),
            Algorithm::SlidingLog => Self::Log(Default::default()),
            Algorithm::TokenBucket => Self::Bucket(Default::default()),
            Algorithm::FirstRequestWindow => Self::FirstRequest(Default::default()),
            Algorithm::Concurrent => Self::Holds(Default::default()),
            Algorithm::Period => Self::Period(Default::default()),
        }
    }

    /// As if all these units had been charged just now, at this `max`.
    #[inline]
    pub fn of(algorithm: Algorithm, units: u64, max: u64, now: Millis) -> Self {
        let mut usage = Self::none(algorithm);
        if let Self::Log(log) = &mut usage {
            log.oldest = now;
        }
        usage.charge(Terms { window: Millis::ZERO, cost: units, max, capacity: max }, now);
        usage
    }

    /// How many units must leave before the cost fits.
    pub fn excess(&self, terms: Terms, now: Millis) -> u64 {
        match self {
            Self::Period(period) if period.is_repeat => 0,
            _ => self.used(terms.window, now).saturating_add(terms.cost).saturating_sub(terms.capacity),
        }
    }

    pub fn fits(&self, terms: Terms, now: Millis) -> bool {
        terms.can_fit() && self.excess(terms, now) == 0
    }
}

impl Meter for Usage {
    #[inline]
    fn used(&self, window: Millis, now: Millis) -> u64 {
        each!(self, meter => meter.used(window, now))
    }

    #[inline]
    fn wait(&self, excess: u64, window: Millis, now: Millis) -> Option<Millis> {
        each!(self, meter => meter.wait(excess, window, now))
    }

    #[inline]
    fn reset(&self, window: Millis, now: Millis) -> Millis {
        each!(self, meter => meter.reset(window, now))
    }

    #[inline]
    fn advance(&mut self, window: Millis, now: Millis, to: Millis) {
        each!(self, meter => meter.advance(window, now, to))
    }

    #[inline]
    fn charge(&mut self, terms: Terms, now: Millis) {
        each!(self, meter => meter.charge(terms, now))
    }

    fn uncharge(&mut self, units: u64) {
        each!(self, meter => meter.uncharge(units))
    }
}
