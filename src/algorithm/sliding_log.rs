//! The time of every admitted unit. No span of one window ever holds more than `max`.

use super::meter::{Meter, Terms};
use crate::clock::Millis;
use std::collections::VecDeque;

/// The largest `max`. A log holds an entry for each unit, and one check may have to write them all.
pub const LARGEST_LOG: u64 = 10_000;

/// In debt, a log keeps its newest entries up to this many. Older ones could change no decision.
pub const LONGEST_LOG: usize = 2 * LARGEST_LOG as usize;

/// An estimate of Redis's clock may be this far ahead.
const EARLIEST_CHARGE: Millis = Millis(50);

/// As much of a log as one decision needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub count: u32,
    pub oldest: Millis,
    pub newest: Millis,
    /// The time of the last entry that must leave for the refused cost to fit, and its place from 1.
    pub blocker: Millis,
    pub blocker_place: u32,
}

/// The whole log, as the memory store holds it. Oldest first.
#[derive(Debug, Default)]
pub struct Log(VecDeque<Millis>);

impl Log {
    /// Drops what has left the window, and sums up the rest for one check.
    pub fn summary(&mut self, terms: Terms, now: Millis) -> Summary {
        self.0.drain(..self.0.partition_point(|time| *time + terms.window <= now));
        let place = (self.0.len() as u64 + terms.cost).saturating_sub(terms.capacity) as usize;
        let blocker = place.checked_sub(1).and_then(|index| self.0.get(index));
        Summary {
            count: self.0.len() as u32,
            oldest: self.0.front().copied().unwrap_or(now),
            newest: self.0.back().copied().unwrap_or_default(),
            blocker: blocker.copied().unwrap_or_default(),
            blocker_place: blocker.map_or(0, |_| place as u32),
        }
    }

    pub fn charge(&mut self, units: u64, now: Millis) {
        self.0.extend(std::iter::repeat_n(now, units as usize));
        self.0.drain(..self.0.len().saturating_sub(LONGEST_LOG));
    }

    /// `ends` is when the refunded entries would have left by themselves. An estimate knows that only roughly, and so may
    /// take another check's entries. Whatever is not found at its own time is therefore the first from about then.
    pub fn refund(&mut self, units: u64, ends: Millis, window: Millis, now: Millis) -> bool {
        let leaving_from = |log: &Self, from: Millis| log.0.partition_point(|time| *time + window < from);
        let (first, past) = (leaving_from(self, ends), leaving_from(self, ends + Millis(1)));
        let own = self.0.drain(first..past.min(first + units as usize)).count();
        let first = leaving_from(self, ends.saturating_sub(EARLIEST_CHARGE).max(now + Millis(1)));
        own + self.0.drain(first..self.0.len().min(first + units as usize - own)).count() > 0
    }
}

impl Meter for Summary {
    fn used(&self, _: Millis, _: Millis) -> u64 {
        self.count.into()
    }

    fn wait(&self, excess: u64, window: Millis, now: Millis) -> Option<Millis> {
        let last_to_leave = match excess {
            _ if excess == u64::from(self.blocker_place) => self.blocker,
            1 => self.oldest,
            _ => return None,
        };
        Some((last_to_leave + window).saturating_sub(now))
    }

    fn reset(&self, window: Millis, now: Millis) -> Millis {
        if self.count == 0 { Millis::ZERO } else { (self.newest + window).saturating_sub(now) }
    }

    /// A summary knows only when the newest entry leaves, so until then it keeps the whole count.
    fn advance(&mut self, window: Millis, _: Millis, to: Millis) {
        if self.newest + window <= to {
            *self = Self::default();
        }
    }

    fn charge(&mut self, terms: Terms, now: Millis) {
        self.count += terms.cost as u32;
        self.newest = now;
    }

    fn uncharge(&mut self, units: u64) {
        self.count = self.count.saturating_sub(units as u32);
    }
}
