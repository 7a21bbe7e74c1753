//! For `overshoot`: what the store last said of each counter, and what this process has asked of it since, through any limiter.
//!
//! Every key that has used anything needs an estimate, so they are kept in a table of their own, at 32 bytes a tier. An
//! estimate errs towards more used, and never refuses: a check that it does not cover waits for Redis.

use crate::algorithm::{Algorithm, Meter, Terms, Usage, fixed_window};
use crate::clock::Millis;
use crate::command::{Command, Limiter, Reply, Request};
use crate::decision::Reading;
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::store::Finished;
use crate::table::{Entry, Table};
use hashbrown::HashMap;

/// Past this many, a key that has none waits for Redis. The table has room for those of the checks in flight too.
const MOST_KEPT: usize = if cfg!(test) { 100 } else { 500_000 };
const TABLE_SIZE: usize = 1_400_000;
/// So near a window's end, a charge could land in the next window.
const WINDOW_MARGIN: Millis = Millis(10);
/// In place of what is used, until Redis has said.
const UNKNOWN: u64 = u64::MAX;

/// One key, or one part of it, in one tier.
#[derive(Clone, Copy, Default)]
struct Estimate {
    /// What Redis last said. It is taken to stay used until `expires`, on this process's clock.
    used: u64,
    expires: [u8; 6],
    /// Admissions that Redis has not confirmed. One whose charge failed stays so until `expires`.
    unconfirmed: u16,
    /// The units that this process has asked Redis for, with no reply yet.
    pending: u64,
}

const _: () = assert!(size_of::<Estimate>() == 24);

impl Entry for Estimate {
    #[inline]
    fn expires(&self) -> Millis {
        if self.pending > 0 { Millis::MAX } else { self.used_until() }
    }
}

impl Estimate {
    #[inline]
    fn used_until(&self) -> Millis {
        let [a, b, c, d, e, f] = self.expires;
        Millis(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }

    #[inline]
    fn set_used(&mut self, used: u64, until: Millis) {
        let [a, b, c, d, e, f, ..] = until.0.min((1 << 48) - 1).to_le_bytes();
        (self.used, self.expires) = (used, [a, b, c, d, e, f]);
    }

    /// As it stands now.
    #[inline]
    fn at(mut self, now: Millis) -> Self {
        if self.used != UNKNOWN && self.used_until() <= now {
            self.used = 0;
            self.unconfirmed = if self.pending == 0 { 0 } else { self.unconfirmed };
        }
        self
    }

    /// For units that Redis has, or may have, and gave no reading of.
    fn add_unread(&mut self, terms: Terms, algorithm: Algorithm, now: Millis, time: Millis) {
        let used = self.used.saturating_add(terms.cost);
        let usage = Usage::of(algorithm, if used == UNKNOWN { terms.cost } else { used }, terms.max, time);
        self.set_used(used, self.used_until().max(now + usage.reset(terms.window, time)));
    }
}

#[derive(Default)]
pub struct Estimates {
    /// Made for the first limiter that needs it.
    table: Option<Table<Estimate>>,
    /// A reading found no room. Until it would have expired, a key that has no estimate may still have used something.
    blind_until: Millis,
    /// The weight of the charges that have not left, and how many Redis has not confirmed.
    pub unsent: u64,
    charges: usize,
    /// Every tier of every limiter, by [`tier_id`].
    tiers: HashMap<Id, Reach>,
    /// A limiter without `overshoot` reaches a tier that is estimated, or has done so.
    has_mixed_tiers: bool,
}

/// The limiters that reach one tier.
#[derive(Default)]
struct Reach {
    limiters: usize,
    /// The latest serial when the first with `overshoot` came. Every later request is followed.
    estimated_since: Option<u64>,
    /// Others had been in use before that, so a counter that has no estimate may still have been charged.
    is_blind: bool,
}

/// The same for every limiter that has this tier's counters.
fn tier_id(limiter: &Limiter, tier: usize) -> Id {
    limiter.scope.identify_in_tier(limiter.scope.id, tier)
}

/// What a request adds to a tier, if Redis takes it.
#[inline]
fn claim_of(request: &Request, tier: usize) -> Claim {
    match &request.command {
        Command::Acquire(claims, _) => claims[tier],
        Command::Share { claims, units, .. } => Claim { cost: *units, ..claims[tier] },
        Command::Settle(settlement) => {
            Claim { cost: settlement.debt(request.policy(), tier), ..settlement.claims[tier] }
        }
        _ => Claim::default(),
    }
}

impl Estimates {
    #[inline]
    fn table(&mut self) -> &mut Table<Estimate> {
        self.table.get_or_insert_with(|| Table::new(TABLE_SIZE))
    }

    pub fn has_charges(&self) -> bool {
        self.charges > 0
    }

    /// `serial` is the latest, and `has_had_requests` is about the whole engine.
    pub fn add_limiter(&mut self, limiter: &Limiter, serial: u64, has_had_requests: bool) {
        for tier in 0..limiter.scope.policy.tiers.len() {
            let reach = self.tiers.entry(tier_id(limiter, tier)).or_default();
            if limiter.overshoot > 0 && reach.estimated_since.is_none() {
                (reach.estimated_since, reach.is_blind) =
                    (Some(serial), reach.limiters > 0 && has_had_requests);
                self.has_mixed_tiers |= reach.limiters > 0;
            }
            self.has_mixed_tiers |= limiter.overshoot == 0 && reach.estimated_since.is_some();
            reach.limiters += 1;
        }
    }

    pub fn remove_limiter(&mut self, limiter: &Limiter) {
        for tier in 0..limiter.scope.policy.tiers.len() {
            self.tiers.entry(tier_id(limiter, tier)).and_replace_entry_with(|_, reach| {
                (reach.limiters > 1).then(|| Reach { limiters: reach.limiters - 1, ..reach })
            });
        }
    }

    /// False if `sent` and `finished` would pass over the request.
    #[inline]
    pub fn may_follow(&self, request: &Request) -> bool {
        request.limiter.overshoot > 0 || self.has_mixed_tiers
    }

    #[inline]
    fn follows(&self, request: &Request, tier: usize) -> bool {
        request.limiter.overshoot > 0
            || self
                .reach(request, tier)
                .and_then(|reach| reach.estimated_since)
                .is_some_and(|since| since < request.serial)
    }

    fn reach(&self, request: &Request, tier: usize) -> Option<&Reach> {
        self.tiers.get(&tier_id(&request.limiter, tier))
    }

    /// For a counter that has no estimate.
    fn first(&mut self, request: &Request, tier: usize, now: Millis) -> Estimate {
        let is_blind = now < self.blind_until
            || self.table().len() >= MOST_KEPT
            || self.has_mixed_tiers && self.reach(request, tier).is_some_and(|reach| reach.is_blind);
        Estimate { used: if is_blind { UNKNOWN } else { 0 }, ..Estimate::default() }
    }

    /// The reading just after the check, if every tier certainly has room as far as this process knows. `time` is Redis's.
    #[inline]
    pub fn admit(&mut self, request: &Request, now: Millis, time: Millis) -> Option<Reading> {
        let (mut usage, mut is_free) = (PerTier::new(), true);
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            let terms = request.terms(place);
            let known = self.table().get(request.id_in_tier(place)).copied();
            let estimate = known.map_or_else(|| self.first(request, place, now), |known| known.at(now));
            let used = estimate.used.saturating_add(estimate.pending + terms.cost);
            let has_turns = matches!(tier.algorithm, Algorithm::FixedWindow | Algorithm::SlidingWindow);
            if !terms.can_fit()
                || used > terms.capacity
                || estimate.unconfirmed >= request.limiter.overshoot
                || has_turns && fixed_window::left(tier.window, time) <= WINDOW_MARGIN
            {
                return None;
            }
            is_free &= terms.cost == 0;
            usage.push(Usage::of(tier.algorithm, used, terms.max, time));
        }
        (!is_free).then(|| Reading::new(time, usage))
    }

    /// Takes note of a request, as it is sent.
    #[inline]
    pub fn sent(&mut self, request: &Request, now: Millis) {
        let is_charge = request.command.is_charge();
        self.charges += usize::from(is_charge);
        for tier in 0..request.policy().tiers.len() {
            let (id, cost) = (request.id_in_tier(tier), claim_of(request, tier).cost);
            let add = |estimate: &mut Estimate| {
                *estimate = estimate.at(now);
                (estimate.pending, estimate.unconfirmed) =
                    (estimate.pending + cost, estimate.unconfirmed + u16::from(is_charge));
            };
            if cost > 0 && self.follows(request, tier) && self.table().update(id, now, add).is_none() {
                let mut estimate =
                    if is_charge { Estimate::default() } else { self.first(request, tier, now) };
                add(&mut estimate);
                self.table().insert(id, estimate, now);
            }
        }
    }

    /// And of how it has ended. `time` is Redis's.
    #[inline]
    pub fn finished(&mut self, finished: &Finished, now: Millis, time: Millis) {
        let Finished { request, outcome, at, may_have_run } = *finished;
        let is_charge = request.command.is_charge();
        self.charges -= usize::from(is_charge);
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            if !self.follows(request, place) {
                continue;
            }
            let terms = tier.terms(claim_of(request, place));
            let (is_full, mut dropped_until) = (self.table().len() > MOST_KEPT, Millis::ZERO);
            self.table().update(request.id_in_tier(place), now, |estimate| {
                *estimate = estimate.at(now);
                estimate.pending = estimate.pending.saturating_sub(terms.cost);
                match outcome {
                    Ok(Reply::Acquire { reading, .. } | Reply::Share { reading, .. }) => {
                        let usage = &reading.usage[place];
                        // One more millisecond, for the one that `at` has lost.
                        let until = at.millis() + usage.reset(tier.window, reading.at) + Millis(1);
                        estimate.unconfirmed =
                            estimate.unconfirmed.saturating_sub(u16::from(is_charge && terms.cost > 0));
                        match is_full && estimate.used == UNKNOWN {
                            true => dropped_until = until,
                            // It must outlast the window of any charge that failed.
                            false if estimate.unconfirmed > 0 => estimate.set_used(
                                usage.used(tier.window, reading.at),
                                until.max(estimate.used_until()),
                            ),
                            false => estimate.set_used(usage.used(tier.window, reading.at), until),
                        }
                    }
                    Ok(Reply::Reset { .. }) if request.resets(place) => estimate.used = 0,
                    _ if terms.cost > 0 && (may_have_run || is_charge) => {
                        estimate.add_unread(terms, tier.algorithm, now, time)
                    }
                    _ => {}
                }
            });
            self.blind_until = self.blind_until.max(dropped_until);
        }
    }

    pub fn forget(&mut self) {
        (self.table, self.blind_until) = (None, Millis::ZERO);
    }
}
