//! Late charges: what an outage admits or refunds in a period is summed by counter, and sent once the store is back. So is the
//! charge of an estimate that met an outage.

use crate::algorithm::{Algorithm, DEEPEST_DEBT, fixed_window};
use crate::clock::{Micros, Millis};
use crate::command::{Charge, Command, Purpose, Receipt, Request, Settlement};
use crate::decision::Source;
use crate::engine::timers::{Timer, Timers};
use crate::event::Event;
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::store::Finished;
use hashbrown::HashMap;
use std::collections::VecDeque;

const MAX_LATE: usize = 100_000;
/// More at once would delay the checks that come meanwhile, and more would be lost with a connection.
const MOST_IN_FLIGHT: usize = 256;
/// Until the store is back, one late charge is tried this often.
const RETRY_AFTER: Micros = Micros(250_000);

/// It is either in the queue or in flight.
struct LateCharge {
    /// Any request for that counter.
    model: Request,
    tier: usize,
    ends: Millis,
    /// A bucket refills by it.
    max: u64,
    /// Below 0 for a refund.
    unsent: i64,
    in_flight: i64,
}

/// Units that are lost and not yet reported: charges, and refunds.
#[derive(Default)]
struct Lost([u64; 2]);

impl Lost {
    /// Only a period's loss is reported. A window's is within the bound of `overshoot`.
    fn add(&mut self, charge: &LateCharge, units: i64) {
        let units = if charge.model.quotas.is_some() { units } else { 0 };
        let lost = &mut self.0[usize::from(units < 0)];
        *lost = lost.saturating_add(units.unsigned_abs());
    }

    fn report(&mut self, events: &mut Vec<Event>) {
        let [charged, refunded] = std::mem::take(&mut self.0);
        if charged > 0 || refunded > 0 {
            events.push(Event::Lost { charged, refunded });
        }
    }
}

#[derive(Default)]
pub struct Backlog {
    /// By counter.
    charges: HashMap<Id, LateCharge>,
    /// In the order of sending.
    queue: VecDeque<Id>,
    /// How many may be in flight. A success adds one and a failure takes one, and at 0 the queue sleeps.
    credit: usize,
    lost: Lost,
    has_changed: bool,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.charges.len()
    }

    pub fn try_one(&mut self) {
        self.credit = self.credit.max(1);
    }

    pub fn try_all(&mut self) {
        self.credit = self.len();
    }

    /// The units that the store has yet to confirm.
    pub fn units_of(&self, counter: Id) -> i64 {
        self.charges.get(&counter).map_or(0, |charge| charge.unsent + charge.in_flight)
    }

    /// Sets the timer for the next try, or reports what was lost once nothing is left.
    #[inline]
    pub fn review(&mut self, now: Micros, timers: &mut Timers, events: &mut Vec<Event>) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        if self.charges.is_empty() {
            self.credit = 0;
            self.lost.report(events);
            timers.set(Timer::LateCharges, Micros::MAX);
        } else if self.credit == 0 && !timers.is_set(Timer::LateCharges) {
            timers.set(Timer::LateCharges, now + RETRY_AFTER);
        }
    }

    /// Adds units to the counter that the tier has at `time`. `None` if there is no room for them.
    fn add(&mut self, request: &Request, tier: usize, time: Millis, units: i64) -> Option<&mut LateCharge> {
        let counter = request.counter(tier, time);
        if !self.charges.contains_key(&counter.id) {
            let model = Request { hold: 0, ..request.follow_up(Command::Renew) };
            let charge = LateCharge { model, tier, ends: counter.ends, max: 0, unsent: 0, in_flight: 0 };
            if self.len() >= MAX_LATE {
                self.lost.add(&charge, units);
                return None;
            }
            self.charges.insert(counter.id, charge);
            self.queue.push_back(counter.id);
            self.has_changed = true;
        }
        let charge = self.charges.get_mut(&counter.id)?;
        charge.unsent = (charge.unsent + units).clamp(-(DEEPEST_DEBT as i64), DEEPEST_DEBT as i64);
        Some(charge)
    }

    /// For an estimate's charge that the store never got. It is sent later, if it would still count then. `time` is the store's.
    #[cold]
    pub fn add_estimate(&mut self, request: &Request, now: Millis, time: Millis) {
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            let (terms, is_fixed) = (request.terms(place), tier.algorithm == Algorithm::FixedWindow);
            let ends = now + if is_fixed { fixed_window::left(tier.window, time) } else { tier.window };
            if terms.cost > 0
                && let Some(charge) = self.add(request, place, ends, terms.cost as i64)
            {
                (charge.ends, charge.max) = (ends, terms.max);
            }
        }
    }

    /// For an admission that the store never got. True if all of it will be charged later.
    pub fn admit(&mut self, request: &Request, now: Millis) -> bool {
        let mut is_kept = true;
        for tier in request.periods().filter(|&tier| request.terms(tier).cost > 0) {
            is_kept &= self.add(request, tier, now, request.terms(tier).cost as i64).is_some();
        }
        is_kept
    }

    /// For a settlement that the store never got. True if some of it will be sent later.
    pub fn settle(&mut self, request: &Request, settlement: &Settlement, now: Millis) -> bool {
        // Such a check was sent, and nobody knows whether the store counted it. A refund might free someone else's units.
        let (is_refundable, mut is_kept) = (settlement.receipt.source != Source::Outage, false);
        for tier in request.periods() {
            let surplus = if is_refundable { settlement.surplus(tier).units } else { 0 };
            let units = settlement.debt(request.policy(), tier) as i64 - surplus as i64;
            is_kept |= units != 0 && self.add(request, tier, request.time_in(tier, now), units).is_some();
        }
        is_kept
    }

    /// Drops the charges that a reset clears.
    pub fn reset(&mut self, reset: &Request, now: Millis) {
        for tier in (0..reset.policy().tiers.len()).filter(|&tier| reset.resets(tier)) {
            if let Some(charge) = self.charges.get_mut(&reset.counter(tier, now).id) {
                (charge.unsent, charge.in_flight) = (0, 0);
            }
        }
    }

    pub fn forget(&mut self) {
        self.charges.values_mut().for_each(|charge| (charge.unsent, charge.in_flight) = (0, 0));
    }

    pub fn give_up(&mut self, events: &mut Vec<Event>) {
        self.charges.values().for_each(|charge| self.lost.add(charge, charge.unsent + charge.in_flight));
        self.forget();
        self.lost.report(events);
    }

    /// The next late charge, if one may leave now.
    #[inline]
    pub fn next(&mut self, now: Millis) -> Option<Request> {
        while self.len() - self.queue.len() < self.credit.min(MOST_IN_FLIGHT) {
            let id = self.queue.pop_front()?;
            if let Some(request) = self.start(id, now) {
                return Some(request);
            }
        }
        None
    }

    /// `None` for a charge that has come to nothing, or whose counter is no longer kept.
    #[cold]
    fn start(&mut self, id: Id, now: Millis) -> Option<Request> {
        let charge = self.charges.get_mut(&id)?;
        let (units, tiers) = (std::mem::take(&mut charge.unsent), &charge.model.policy().tiers);
        let kept_for = tiers[charge.tier].period.map_or(Millis::ZERO, |period| period.kept_for());
        if units == 0 || now >= charge.ends + kept_for {
            self.lost.add(charge, units);
            self.charges.remove(&id);
            self.has_changed = true;
            return None;
        }
        let (mut charges, mut claims): (PerTier<Charge>, PerTier<Claim>) =
            tiers.iter().map(|_| Default::default()).collect();
        charges[charge.tier] = Charge { units: units.min(0).unsigned_abs(), ends: charge.ends };
        claims[charge.tier] = Claim { cost: units.max(0) as u64, max: charge.max };
        // No reset is later than this receipt. One that clears the charge has dropped it already.
        let receipt = Receipt { charges, source: Source::Store, serial: u64::MAX };
        let settlement = Settlement { receipt, claims, purpose: Purpose::Late };
        charge.in_flight = units;
        Some(charge.model.follow_up(Command::Settle(Box::new(settlement))))
    }

    /// One that may have run is never sent again.
    pub fn finished(&mut self, finished: &Finished, settlement: &Settlement) {
        let Finished { request, outcome, may_have_run, .. } = finished;
        let tier =
            settlement.receipt.charges.iter().position(|charge| charge.ends > Millis::ZERO).unwrap_or(0);
        let id = request.counter(tier, request.time_in(tier, Millis::ZERO)).id;
        let Some(charge) = self.charges.get_mut(&id) else { return };
        let sent = std::mem::take(&mut charge.in_flight);
        match outcome {
            Ok(_) => {}
            Err(_) if *may_have_run => self.lost.add(charge, sent),
            Err(_) => charge.unsent += sent,
        }
        self.credit = self.credit.saturating_add_signed(if outcome.is_ok() { 1 } else { -1 });
        match charge.unsent {
            0 => drop(self.charges.remove(&id)),
            _ => self.queue.push_back(id),
        }
        self.has_changed = true;
    }
}
