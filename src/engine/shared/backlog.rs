//! The charges of estimates that an outage has kept from the store. They are summed by counter, and sent once it is back.

use crate::algorithm::{Algorithm, DEEPEST_DEBT, fixed_window};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Purpose, Request, Settlement};
use crate::engine::timers::{Timer, Timers};
use crate::id::Id;
use crate::policy::Claim;
use crate::store::Finished;
use hashbrown::HashMap;
use std::collections::VecDeque;

const MOST_COUNTERS: usize = 100_000;
/// More at once would delay the checks that come meanwhile, and more would be lost with a connection.
const MOST_IN_FLIGHT: usize = 256;
/// Until the store is back, one charge is tried this often.
const RETRY_AFTER: Micros = Micros(250_000);

/// It is either in the queue or in flight.
struct LateCharge {
    /// Any request for that counter.
    model: Request,
    tier: usize,
    /// After this it would no longer count.
    ends: Millis,
    /// A bucket refills by it.
    max: u64,
    unsent: u64,
    in_flight: u64,
}

#[derive(Default)]
pub struct Backlog {
    /// By counter.
    charges: HashMap<Id, LateCharge>,
    /// In the order of sending.
    queue: VecDeque<Id>,
    /// How many may be in flight. A success adds one and a failure takes one, and at 0 the queue sleeps.
    credit: usize,
    has_changed: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.charges.is_empty()
    }

    pub fn try_one(&mut self) {
        self.credit = self.credit.max(1);
    }

    pub fn try_all(&mut self) {
        self.credit = self.charges.len();
    }

    /// Sets the timer for the next try.
    #[inline]
    pub fn review(&mut self, now: Micros, timers: &mut Timers) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        if self.is_empty() {
            self.credit = 0;
            timers.set(Timer::LateCharges, Micros::MAX);
        } else if self.credit == 0 && !timers.is_set(Timer::LateCharges) {
            timers.set(Timer::LateCharges, now + RETRY_AFTER);
        }
    }

    /// For an estimate's charge that the store never got. `time` is the store's.
    #[cold]
    pub fn add(&mut self, request: &Request, now: Millis, time: Millis) {
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            let (terms, id) = (request.terms(place), request.id_in_tier(place));
            if terms.cost == 0 || self.charges.len() >= MOST_COUNTERS && !self.charges.contains_key(&id) {
                continue;
            }
            let is_fixed = tier.algorithm == Algorithm::FixedWindow;
            let ends = now + if is_fixed { fixed_window::left(tier.window, time) } else { tier.window };
            let charge = self.charges.entry(id).or_insert_with(|| {
                self.queue.push_back(id);
                let model = request.follow_up(Command::Renew);
                LateCharge { model, tier: place, ends, max: 0, unsent: 0, in_flight: 0 }
            });
            (charge.unsent, charge.ends, charge.max) =
                (DEEPEST_DEBT.min(charge.unsent + terms.cost), ends, terms.max);
            self.has_changed = true;
        }
    }

    /// Drops the charges that a reset clears.
    pub fn reset(&mut self, reset: &Request) {
        for tier in (0..reset.policy().tiers.len()).filter(|&tier| reset.resets(tier)) {
            if let Some(charge) = self.charges.get_mut(&reset.id_in_tier(tier)) {
                (charge.unsent, charge.in_flight) = (0, 0);
            }
        }
    }

    pub fn forget(&mut self) {
        self.charges.values_mut().for_each(|charge| (charge.unsent, charge.in_flight) = (0, 0));
    }

    /// The next charge, if one may leave now.
    #[inline]
    pub fn next(&mut self, now: Millis) -> Option<Request> {
        while self.charges.len() - self.queue.len() < self.credit.min(MOST_IN_FLIGHT) {
            let id = self.queue.pop_front()?;
            let Some(charge) =
                self.charges.get_mut(&id).filter(|charge| charge.unsent > 0 && now < charge.ends)
            else {
                self.charges.remove(&id);
                self.has_changed = true;
                continue;
            };
            charge.in_flight = std::mem::take(&mut charge.unsent);
            let mut settlement = Settlement::empty(charge.model.policy().tiers.len(), Purpose::Late);
            settlement.claims[charge.tier] = Claim { cost: charge.in_flight, max: charge.max };
            return Some(charge.model.follow_up(Command::Settle(Box::new(settlement))));
        }
        None
    }

    /// One that may have run is never sent again.
    pub fn finished(&mut self, finished: &Finished, settlement: &Settlement) {
        let Finished { request, outcome, may_have_run, .. } = finished;
        let id = request.id_in_tier(settlement.claims.iter().position(|claim| claim.cost > 0).unwrap_or(0));
        let Some(charge) = self.charges.get_mut(&id) else { return };
        let sent = std::mem::take(&mut charge.in_flight);
        charge.unsent += if outcome.is_err() && !may_have_run { sent } else { 0 };
        self.credit = self.credit.saturating_add_signed(if outcome.is_ok() { 1 } else { -1 });
        match charge.unsent {
            0 => drop(self.charges.remove(&id)),
            _ => self.queue.push_back(id),
        }
        self.has_changed = true;
    }
}
