//! Counts as docs/reference/counting.md says, with none of the product's arithmetic.

use crate::algorithm::Algorithm;
use crate::clock::Millis;
use crate::command::Request;
use crate::key::Id;
use crate::policy::{Claim, Tier};
use std::collections::HashMap;
use std::rc::Rc;

/// One tier of one client, or of one of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counter {
    pub key: Id,
    pub place: usize,
    pub part: Option<Id>,
}

impl Counter {
    pub fn of(request: &Request, place: usize) -> Self {
        Self { key: request.id, place, part: request.part(place).map(|part| part.id) }
    }

    pub fn all(request: &Request) -> impl Iterator<Item = Self> {
        (0..request.policy().tiers.len()).map(|place| Self::of(request, place))
    }

    /// A reset clears the parts that it names, or else the key's own rates. It ends no hold.
    pub fn cleared_by(reset: &Request) -> impl Iterator<Item = Self> {
        Self::all(reset).filter(|counter| {
            let tier = &reset.policy().tiers[counter.place];
            let is_named = if reset.parts.is_some() { counter.part.is_some() } else { tier.per.is_none() };
            is_named && !tier.is_concurrent()
        })
    }
}

#[derive(Clone, Debug)]
struct Entry {
    ends: Millis,
    units: u64,
    /// Zero in a rate.
    hold: u64,
}

/// What one counter holds. In the simulator a counter's `max` never changes.
#[derive(Clone, Debug)]
pub struct Meter {
    algorithm: Algorithm,
    window: Millis,
    max: u64,
    pub capacity: u64,
    entries: Vec<Entry>,
    /// When a token bucket is whole again, in milliseconds times `max`.
    whole_at: u128,
}

impl Meter {
    fn new(tier: &Tier, max: u64) -> Self {
        let (algorithm, window, capacity) = (tier.algorithm, tier.window, tier.burst.unwrap_or(max));
        Self { algorithm, window, max, capacity, entries: Vec::new(), whole_at: 0 }
    }

    pub fn is_cap(&self) -> bool {
        self.algorithm == Algorithm::Concurrent
    }

    fn scaled(&self, time: Millis) -> u128 {
        u128::from(time.0) * u128::from(self.max)
    }

    pub fn used(&self, now: Millis) -> u64 {
        let live = self.entries.iter().filter(|entry| entry.ends > now);
        match self.algorithm {
            Algorithm::TokenBucket => {
                self.whole_at.saturating_sub(self.scaled(now)).div_ceil(self.window.0.into()) as u64
            }
            Algorithm::SlidingWindow => {
                let weighed = live.map(|entry| entry.units * (entry.ends - now).min(self.window).0);
                weighed.sum::<u64>().div_ceil(self.window.0)
            }
            _ => live.map(|entry| entry.units).sum(),
        }
    }

    pub fn remaining(&self, now: Millis) -> u64 {
        self.capacity.saturating_sub(self.used(now))
    }

    /// How many units must leave before the cost fits.
    pub fn excess(&self, cost: u64, now: Millis) -> u64 {
        (self.used(now) + cost).saturating_sub(self.capacity)
    }

    pub fn fits(&self, cost: u64, now: Millis) -> bool {
        self.excess(cost, now) == 0
    }

    /// When a charge that was just made leaves by itself.
    pub fn end_of_charge(&self, now: Millis) -> Millis {
        match self.algorithm {
            Algorithm::FixedWindow => self.window * (now.bucket(self.window) + 1),
            Algorithm::SlidingWindow => self.window * (now.bucket(self.window) + 2),
            Algorithm::SlidingLog | Algorithm::Concurrent => now + self.window,
            Algorithm::Period => unreachable!("quotas.rs keeps those"),
            Algorithm::TokenBucket => Millis(self.whole_at.div_ceil(self.max.into()) as u64),
        }
    }

    pub fn charge(&mut self, units: u64, now: Millis) {
        if self.algorithm == Algorithm::TokenBucket {
            self.whole_at = self.whole_at.max(self.scaled(now)) + u128::from(units * self.window.0);
            return;
        }
        let ends = self.end_of_charge(now);
        self.entries.retain(|entry| entry.ends > now);
        match self.entries.last_mut().filter(|entry| entry.ends == ends) {
            Some(entry) => entry.units += units,
            None => self.entries.push(Entry { ends, units, hold: 0 }),
        }
    }

    /// Units go back only to the window that they were taken from, and a bucket returns what time has not.
    pub fn refund(&mut self, units: u64, ends: Millis, now: Millis) {
        if self.algorithm == Algorithm::TokenBucket {
            let due = self.scaled(ends.saturating_sub(now)).min(u128::from(units * self.window.0));
            self.whole_at = self.whole_at.saturating_sub(due);
        } else if let Some(entry) = self.entries.iter_mut().find(|entry| entry.ends == ends) {
            entry.units = entry.units.saturating_sub(units);
        }
    }

    /// Takes a hold, or renews it.
    pub fn keep(&mut self, hold: u64, ends: Millis) {
        self.release(hold);
        self.entries.push(Entry { ends, units: 1, hold });
    }

    pub fn release(&mut self, hold: u64) {
        self.entries.retain(|entry| entry.hold != hold);
    }

    pub fn holds(&self, now: Millis) -> impl Iterator<Item = u64> {
        self.entries.iter().filter(move |entry| entry.hold != 0 && entry.ends > now).map(|entry| entry.hold)
    }
}

/// A meter is shared until it changes, so that a copy of it at some instant is cheap.
#[derive(Default)]
pub struct Ledger(HashMap<Counter, Rc<Meter>>);

impl Ledger {
    /// One for each tier of a check.
    pub fn meters(&mut self, check: &Request, claims: &[Claim]) -> Vec<Rc<Meter>> {
        Counter::all(check)
            .map(|counter| self.open(check, counter, claims[counter.place].max).clone())
            .collect()
    }

    fn open(&mut self, request: &Request, counter: Counter, max: u64) -> &mut Rc<Meter> {
        self.0
            .entry(counter)
            .or_insert_with(|| Meter::new(&request.policy().tiers[counter.place], max).into())
    }

    pub fn edit(&mut self, request: &Request, place: usize, max: u64) -> &mut Meter {
        Rc::make_mut(self.open(request, Counter::of(request, place), max))
    }

    pub fn get(&self, counter: Counter) -> Option<&Meter> {
        self.0.get(&counter).map(|meter| &**meter)
    }

    /// Charges every tier. Returns when each charge leaves by itself.
    pub fn charge(&mut self, check: &Request, claims: &[Claim], now: Millis) -> Vec<Millis> {
        let charge = |(place, claim): (usize, &Claim)| {
            let meter = self.edit(check, place, claim.max);
            match meter.is_cap() {
                true => meter.keep(check.hold, meter.end_of_charge(now)),
                false => meter.charge(claim.cost, now),
            }
            meter.end_of_charge(now)
        };
        claims.iter().enumerate().map(charge).collect()
    }

    /// Runs `change` on each cap of a request that has been counted in.
    pub fn edit_caps(&mut self, request: &Request, mut change: impl FnMut(&mut Meter)) {
        for counter in Counter::all(request) {
            if let Some(meter) = self.0.get_mut(&counter).filter(|meter| meter.is_cap()) {
                change(Rc::make_mut(meter));
            }
        }
    }

    pub fn reset(&mut self, reset: &Request) {
        Counter::cleared_by(reset).for_each(|counter| _ = self.0.remove(&counter));
    }

    pub fn wipe(&mut self) {
        self.0.values_mut().map(Rc::make_mut).for_each(|meter| (meter.entries, meter.whole_at) = (vec![], 0));
    }
}
