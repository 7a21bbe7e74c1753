//! Counts as docs/reference/counting.md says, with none of the product's arithmetic.

use crate::algorithm::{Algorithm, Terms};
use crate::clock::Millis;
use crate::command::{Command, Request};
use crate::key::{Client, Id, secret_hash};
use crate::policy::{PerTier, Tier};
use hashbrown::HashMap;
use smallvec::SmallVec;
use std::rc::Rc;

const DAY: Millis = Millis(86_400_000);
/// The simulator's periods are days. The first ends a few seconds into the faults, unless its anchor is another.
pub const TURN: Millis = Millis(1_790_000_005_000);
/// If a refund's entries are not at their own time, a log looks for them from this long before it.
const CLOCK_ERROR: Millis = Millis(50);

pub fn end_of_period(time: Millis) -> Millis {
    TURN + DAY * (time + DAY - TURN).bucket(DAY)
}

/// One tier of one client or of one of its parts, whichever limiter reaches it. It is a place in a [`TrueCounts`].
pub type CounterId = usize;

/// The counters that a request is about.
#[derive(Clone, Debug)]
pub struct Reached {
    pub tiers: PerTier<CounterId>,
    /// Stands for the client under this policy, and has its lock.
    pub key: CounterId,
}

impl Reached {
    pub fn all(&self) -> impl Iterator<Item = CounterId> {
        self.tiers.iter().copied().chain([self.key])
    }

    /// The tiers with `concurrent`, each with its place.
    pub fn caps(&self, request: &Request) -> impl Iterator<Item = (usize, CounterId)> {
        self.tiers
            .iter()
            .copied()
            .enumerate()
            .filter(|(place, _)| request.policy().tiers[*place].is_concurrent())
    }

    /// A reset clears the tier or the parts that it names, or else the key's own windows and its lock. It ends no hold.
    pub fn cleared_by(&self, reset: &Request) -> impl Iterator<Item = CounterId> {
        let is_whole = reset.command == Command::Reset(None) && reset.parts.is_none();
        let is_cleared = move |place: usize, tier: &Tier| match reset.command {
            _ if tier.is_concurrent() || tier.per.is_some() != reset.part(place).is_some() => false,
            Command::Reset(Some(named)) => place == named,
            _ => tier.period.is_none() && tier.per.is_none() == is_whole,
        };
        let tiers =
            reset.policy().tiers.iter().enumerate().filter(move |(place, tier)| is_cleared(*place, tier));
        tiers.map(|(place, _)| self.tiers[place]).chain(is_whole.then_some(self.key))
    }
}

/// Gives each counter its place among the counts.
#[derive(Default)]
pub struct Directory {
    /// By client, tier and part.
    places: HashMap<(Id, u64, Client), CounterId>,
    blanks: Vec<Rc<Gauge>>,
}

impl Directory {
    pub fn reach(&mut self, request: &Request) -> Reached {
        let (policy, scope) = (request.policy(), request.limiter.scope.id);
        let mut find = |place: usize, tier: &Tier, name: Option<&String>| {
            let tier_id = name.map_or(scope ^ place as u64, |name| secret_hash((name, &tier.per)));
            let part = request.part(place).map(|part| part.text.clone()).unwrap_or_default();
            *self.places.entry((request.client_id(), tier_id, part)).or_insert_with(|| {
                self.blanks.push(Rc::new(Gauge::new(tier)));
                self.blanks.len() - 1
            })
        };
        let tiers =
            policy.tiers.iter().enumerate().map(|(place, tier)| find(place, tier, tier.name.as_ref()));
        Reached { tiers: tiers.collect(), key: find(policy.tiers.len(), &policy.tiers[0], None) }
    }

    pub fn blank(&self, counter: CounterId) -> &Gauge {
        &self.blanks[counter]
    }
}

/// What Redis holds, or what one process counts in an outage. A gauge is shared until it changes, so a copy of it is cheap.
#[derive(Clone, Default)]
pub struct TrueCounts(Vec<Rc<Gauge>>);

impl TrueCounts {
    /// Adds the counters that are new.
    pub fn follow(&mut self, directory: &Directory) {
        self.0.extend_from_slice(&directory.blanks[self.0.len()..]);
    }

    pub fn get(&self, counter: CounterId) -> &Rc<Gauge> {
        &self.0[counter]
    }

    pub fn edit(&mut self, counter: CounterId) -> &mut Gauge {
        Rc::make_mut(&mut self.0[counter])
    }

    /// In the order of [`Reached::all`].
    pub fn copy(&self, reached: &Reached) -> Gauges {
        reached.all().map(|counter| self.0[counter].clone()).collect()
    }

    pub fn put_back(&mut self, reached: &Reached, gauges: &Gauges) {
        reached.all().zip(gauges).for_each(|(counter, gauge)| self.0[counter] = gauge.clone());
    }

    pub fn fits(&self, reached: &Reached, terms: &[Terms], now: Millis) -> bool {
        reached.tiers.iter().zip(terms).all(|(&counter, &terms)| self.0[counter].fits(terms, now))
    }

    /// Charges every tier. Returns when each charge leaves by itself.
    pub fn charge(&mut self, reached: &Reached, terms: &[Terms], hold: u64, now: Millis) -> PerTier<Millis> {
        let charge = |(&counter, terms): (&CounterId, &Terms)| {
            match self.0[counter].is_cap() {
                true => self.edit(counter).keep(hold, now),
                false if terms.cost > 0 => self.edit(counter).charge(terms.cost, terms.max, now),
                false => {}
            }
            self.0[counter].end_of_charge(now)
        };
        reached.tiers.iter().zip(terms).map(charge).collect()
    }

    pub fn correct(&mut self, reached: &Reached, corrections: &[Correction], now: Millis) {
        for (&counter, correction) in
            reached.tiers.iter().zip(corrections).filter(|(_, each)| each.units != 0)
        {
            self.edit(counter).correct(correction, now);
        }
    }

    /// For a reset, a renewal or a release.
    pub fn change(&mut self, reached: &Reached, request: &Request, now: Millis) {
        match request.command {
            Command::Reset(_) => reached.cleared_by(request).for_each(|counter| self.edit(counter).clear()),
            Command::Renew => {
                reached.caps(request).for_each(|(_, cap)| self.edit(cap).keep(request.hold, now))
            }
            Command::Release => {
                reached.caps(request).for_each(|(_, cap)| self.edit(cap).release(request.hold))
            }
            _ => {}
        }
    }
}

pub type Gauges = SmallVec<[Rc<Gauge>; 3]>;

/// What a settlement does to one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Correction {
    /// A debt, or below 0 a refund.
    pub units: i64,
    /// The end of the charge that is refunded. A debt is charged now.
    pub ends: Option<Millis>,
    pub max: u64,
}

/// What leaves a counter at one time.
#[derive(Clone, Copy, Debug)]
struct Lot {
    ends: Millis,
    units: u64,
    /// Zero in a rate.
    hold: u64,
}

/// What one counter holds.
#[derive(Clone, Debug)]
pub struct Gauge {
    pub algorithm: Algorithm,
    pub is_part: bool,
    window: Millis,
    /// Oldest first.
    lots: SmallVec<[Lot; 2]>,
    /// A bucket lacked this many tokens, times its window, at `spent_at`. It gains `rate` of those each millisecond.
    spent: u64,
    spent_at: Millis,
    rate: u64,
    /// Only a key's gauge has a lock, and it has nothing else.
    pub locked_until: Millis,
    /// How many locks going over has started. No run is long enough for a list to start again by itself.
    pub locks: u8,
    /// A refund takes such a lock back.
    pub is_locked_by_failure: bool,
}

impl Gauge {
    fn new(tier @ &Tier { algorithm, window, .. }: &Tier) -> Self {
        let (is_part, lots, never) = (tier.per.is_some(), SmallVec::new(), Millis::ZERO);
        Self {
            algorithm,
            is_part,
            window,
            lots,
            spent: 0,
            spent_at: never,
            rate: 1,
            locked_until: never,
            locks: 0,
            is_locked_by_failure: false,
        }
    }

    pub fn is_cap(&self) -> bool {
        self.algorithm == Algorithm::Concurrent
    }

    pub fn is_period(&self) -> bool {
        self.algorithm == Algorithm::Period
    }

    fn spent(&self, now: Millis) -> u64 {
        self.spent.saturating_sub(now.saturating_sub(self.spent_at).0.saturating_mul(self.rate))
    }

    pub fn used(&self, now: Millis) -> u64 {
        let live = self.lots.iter().filter(|lot| lot.ends > now);
        match self.algorithm {
            Algorithm::TokenBucket => self.spent(now).div_ceil(self.window.0),
            Algorithm::SlidingWindow => live
                .map(|lot| lot.units * (lot.ends - now).min(self.window).0)
                .sum::<u64>()
                .div_ceil(self.window.0),
            _ => live.map(|lot| lot.units).sum(),
        }
    }

    pub fn set_period(&mut self, ends: Millis, units: u64) {
        self.lots = [Lot { ends, units, hold: 0 }][..].into();
    }

    pub fn remaining(&self, terms: Terms, now: Millis) -> u64 {
        terms.capacity.saturating_sub(self.used(now))
    }

    /// How many units must leave before the cost fits.
    pub fn excess(&self, terms: Terms, now: Millis) -> u64 {
        (self.used(now) + terms.cost).saturating_sub(terms.capacity)
    }

    pub fn fits(&self, terms: Terms, now: Millis) -> bool {
        self.excess(terms, now) == 0
    }

    /// When a charge that was just made leaves by itself.
    pub fn end_of_charge(&self, now: Millis) -> Millis {
        match self.algorithm {
            Algorithm::FixedWindow => self.window * (now.bucket(self.window) + 1),
            Algorithm::SlidingWindow => self.window * (now.bucket(self.window) + 2),
            Algorithm::SlidingLog | Algorithm::Concurrent => now + self.window,
            Algorithm::FirstRequestWindow => {
                let open = self.lots.iter().find(|lot| lot.ends > now && lot.units > 0);
                open.map_or(now + self.window, |lot| lot.ends)
            }
            Algorithm::Period => end_of_period(now),
            Algorithm::TokenBucket => now + Millis(self.spent(now).div_ceil(self.rate)),
        }
    }

    pub fn charge(&mut self, units: u64, max: u64, now: Millis) {
        if self.algorithm == Algorithm::TokenBucket {
            (self.spent, self.spent_at, self.rate) = (self.spent(now) + units * self.window.0, now, max);
            return;
        }
        self.lots.retain(|lot| lot.ends > now);
        *self.units_of(self.end_of_charge(now)) += units;
    }

    /// The units that leave at `ends`.
    fn units_of(&mut self, ends: Millis) -> &mut u64 {
        let place = self.lots.iter().rposition(|lot| lot.ends == ends).unwrap_or_else(|| {
            self.lots.push(Lot { ends, units: 0, hold: 0 });
            self.lots.len() - 1
        });
        &mut self.lots[place].units
    }

    /// Units go back only to the window that they were taken from, and a bucket returns what time has not.
    fn correct(&mut self, correction: &Correction, now: Millis) {
        let (mut units, ends) = (correction.units.unsigned_abs(), correction.ends.unwrap_or(now));
        match self.algorithm {
            // Only the local counts keep this, and they have the least that a period can hold.
            Algorithm::Period if correction.units > 0 => {}
            Algorithm::Period => {
                self.lots.iter_mut().for_each(|lot| lot.units = lot.units.saturating_sub(units))
            }
            _ if correction.units > 0 => self.charge(units, correction.max, now),
            Algorithm::TokenBucket => {
                let due = (ends.saturating_sub(now).0 * self.rate).min(units * self.window.0);
                (self.spent, self.spent_at) = (self.spent(now).saturating_sub(due), now);
            }
            _ => {
                // What a log lacks at the charge's own time, it takes from about then.
                let near_from =
                    (self.algorithm == Algorithm::SlidingLog && ends > now).then(|| ends - CLOCK_ERROR);
                for span in [ends..=ends].into_iter().chain(near_from.map(|from| from..=Millis::MAX)) {
                    for lot in self.lots.iter_mut().filter(|lot| lot.ends > now && span.contains(&lot.ends)) {
                        (lot.units, units) =
                            (lot.units.saturating_sub(units), units.saturating_sub(lot.units));
                    }
                }
            }
        }
    }

    fn clear(&mut self) {
        self.lots.clear();
        (self.spent, self.locked_until, self.locks) = (0, Millis::ZERO, 0);
    }

    /// Takes a hold, or renews it.
    pub fn keep(&mut self, hold: u64, now: Millis) {
        self.lots.retain(|lot| lot.hold != hold && lot.ends > now);
        self.lots.push(Lot { ends: now + self.window, units: 1, hold });
    }

    fn release(&mut self, hold: u64) {
        self.lots.retain(|lot| lot.hold != hold);
    }
}
