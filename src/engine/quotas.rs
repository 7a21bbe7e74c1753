//! What a period needs beyond other tiers: its thresholds are told, and an outage costs it as little as it can.
//!
//! Each count that Redis gives goes into the local store, so that an outage goes on from there. What an outage admits
//! or refunds is summed by counter, and sent as a late charge once Redis is back. So is the charge of an
//! estimate that met an outage.

use super::context::{Context, Timer};
use super::record::Record;
use crate::algorithm::{DEEPEST_DEBT, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Charge, Command, OnStoreError, Purpose, Receipt, Request, Sender, Settlement};
use crate::decision::{Reading, Source};
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::store::{Event, Finished};
use std::collections::{BTreeMap, VecDeque};

pub const MAX_LATE: usize = 100_000;
/// More at once would delay the checks that come meanwhile, and more would be lost with a connection.
const MOST_IN_FLIGHT: usize = 256;
/// Until Redis is back, one late charge is tried this often.
const RETRY_AFTER: Micros = Micros(250_000);

/// One key's late charges, by counter.
#[derive(Default)]
pub struct Late(BTreeMap<Id, LateCharge>);

/// It is either in the backlog's queue or in flight.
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

/// The late charges of all keys, in the order of sending.
#[derive(Default)]
pub struct Backlog {
    /// The ids of a record and of a counter.
    queue: VecDeque<(Id, Id)>,
    in_flight: usize,
    /// How many may be in flight. A success adds one and a failure takes one, and at 0 the queue sleeps.
    credit: usize,
    /// Units that are lost and not yet reported: charges, and refunds.
    lost: [u64; 2],
}

impl Backlog {
    #[inline]
    pub fn next(&mut self) -> Option<(Id, Id)> {
        (self.in_flight < self.credit.min(MOST_IN_FLIGHT)).then(|| self.queue.pop_front())?
    }

    pub fn len(&self) -> usize {
        self.queue.len() + self.in_flight
    }

    pub fn try_one(&mut self) {
        self.credit = self.credit.max(1);
    }

    pub fn try_all(&mut self) {
        self.credit = self.len();
    }

    /// Only a period's loss is reported. A window's is within the bound of `overshoot`.
    fn lose(&mut self, charge: &LateCharge, units: i64) {
        let units = if charge.model.quotas.is_some() { units } else { 0 };
        let lost = &mut self.lost[usize::from(units < 0)];
        *lost = lost.saturating_add(units.unsigned_abs());
    }

    pub fn report(&mut self, events: &mut Vec<Event>) {
        let [charged, refunded] = std::mem::take(&mut self.lost);
        if charged > 0 || refunded > 0 {
            events.push(Event::Lost { charged, refunded });
        }
    }
}

/// Called after each change to the backlog.
fn review(cx: &mut Context) {
    if cx.backlog.len() == 0 {
        cx.backlog.credit = 0;
        cx.backlog.report(&mut cx.events);
        cx.set_timer(0, Timer::Late, Micros::MAX, 0);
    } else if cx.backlog.credit == 0 && !cx.has_timer(0, Timer::Late) {
        cx.set_timer(0, Timer::Late, cx.now.timers + RETRY_AFTER, 0);
    }
}

impl Late {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds units to the counter that the tier has at `time`. False if there is no room for them.
    fn add(&mut self, request: &Request, tier: usize, time: Millis, units: i64, cx: &mut Context) -> bool {
        let counter = request.counter(tier, time);
        if let Some(charge) = self.0.get_mut(&counter.id) {
            charge.unsent = (charge.unsent + units).clamp(-(DEEPEST_DEBT as i64), DEEPEST_DEBT as i64);
            return true;
        }
        let (model, ends) = (Request { hold: 0, ..request.follow_up(Command::Renew) }, counter.ends);
        let charge = LateCharge { model, tier, ends, max: 0, unsent: units, in_flight: 0 };
        if cx.backlog.len() >= MAX_LATE {
            cx.backlog.lose(&charge, units);
            return false;
        }
        self.0.insert(counter.id, charge);
        cx.backlog.queue.push_back((request.id, counter.id));
        review(cx);
        true
    }

    /// Keeps an estimate's charge that never reached Redis. It is sent later, unless `ends` has passed.
    pub fn add_estimate(&mut self, request: &Request, tier: usize, ends: Millis, cx: &mut Context) {
        let terms = request.terms(tier);
        if terms.cost > 0 && self.add(request, tier, ends, terms.cost as i64, cx) {
            self.0
                .entry(request.counter(tier, ends).id)
                .and_modify(|charge| (charge.ends, charge.max) = (ends, terms.max));
        }
    }

    /// For an admission that Redis never got. True if all of it will be charged later.
    pub fn admit(&mut self, request: &Request, cx: &mut Context) -> bool {
        let (now, mut is_kept) = (cx.now.store.millis(), true);
        for tier in request.periods().filter(|&tier| request.terms(tier).cost > 0) {
            is_kept &= self.add(request, tier, now, request.terms(tier).cost as i64, cx);
        }
        is_kept
    }

    /// For a settlement that Redis never got. True if some of it will be sent later.
    pub fn settle(&mut self, request: &Request, settlement: &Settlement, cx: &mut Context) -> bool {
        let (now, mut is_kept) = (cx.now.store.millis(), false);
        // Such a check was sent, and nobody knows whether Redis counted it. A refund might free someone else's units.
        let is_refundable = settlement.receipt.source != Source::Outage;
        for tier in request.periods() {
            let surplus = if is_refundable { settlement.surplus(tier).units } else { 0 };
            let units = settlement.debt(request.policy(), tier) as i64 - surplus as i64;
            is_kept |= units != 0 && self.add(request, tier, request.time_in(tier, now), units, cx);
        }
        is_kept
    }

    /// Drops the charges that a reset clears, or all with `None`.
    pub fn forget(&mut self, reset: Option<&Request>, now: Millis) {
        let is_cleared = |id: Id, tier: usize| {
            reset.is_none_or(|reset| reset.resets(tier) && reset.counter(tier, now).id == id)
        };
        for (_, charge) in self.0.iter_mut().filter(|(id, charge)| is_cleared(**id, charge.tier)) {
            (charge.unsent, charge.in_flight) = (0, 0);
        }
    }

    pub fn give_up(&mut self, cx: &mut Context) {
        self.0.values().for_each(|charge| cx.backlog.lose(charge, charge.unsent + charge.in_flight));
        self.forget(None, Millis::ZERO);
    }

    /// One that may have run is never sent again.
    pub fn finished(&mut self, finished: &Finished, settlement: &Settlement, cx: &mut Context) {
        let Finished { request, outcome, may_have_run, .. } = finished;
        let tier =
            settlement.receipt.charges.iter().position(|charge| charge.ends > Millis::ZERO).unwrap_or(0);
        let id = request.counter(tier, request.time_in(tier, Millis::ZERO)).id;
        let Some(charge) = self.0.get_mut(&id) else { return };
        let sent = std::mem::take(&mut charge.in_flight);
        match outcome {
            Ok(_) => {}
            Err(_) if *may_have_run => cx.backlog.lose(charge, sent),
            Err(_) => charge.unsent += sent,
        }
        cx.backlog.in_flight -= 1;
        cx.backlog.credit = cx.backlog.credit.saturating_add_signed(if outcome.is_ok() { 1 } else { -1 });
        match charge.unsent {
            0 => drop(self.0.remove(&id)),
            _ => cx.backlog.queue.push_back((request.id, id)),
        }
        review(cx);
    }
}

impl Record {
    pub fn send_late(&mut self, id: Id, cx: &mut Context) {
        let Some(charge) = self.late.0.get_mut(&id) else { return };
        let (units, tiers) = (std::mem::take(&mut charge.unsent), &charge.model.policy().tiers);
        let kept_for = tiers[charge.tier].period.map_or(Millis::ZERO, |period| period.kept_for());
        if units == 0 || cx.now.store.millis() >= charge.ends + kept_for {
            cx.backlog.lose(charge, units);
            self.late.0.remove(&id);
            return review(cx);
        }
        let (mut charges, mut claims): (PerTier<Charge>, PerTier<Claim>) =
            tiers.iter().map(|_| Default::default()).collect();
        charges[charge.tier] = Charge { units: units.min(0).unsigned_abs(), ends: charge.ends };
        claims[charge.tier] = Claim { cost: units.max(0) as u64, max: charge.max };
        // No reset is later than this receipt. One that clears the charge has dropped it already.
        let receipt = Receipt { charges, source: Source::Store, serial: u64::MAX };
        let settlement = Settlement { receipt, claims, purpose: Purpose::Late };
        let request = charge.model.follow_up(Command::Settle(Box::new(settlement)));
        charge.in_flight = units;
        cx.backlog.in_flight += 1;
        self.change(request, cx);
    }

    /// Takes in the periods' counts of a reply from the store.
    #[inline]
    pub fn take_counts(&mut self, request: &Request, reading: &Reading, cx: &mut Context) {
        if request.quotas.is_none() {
            return;
        }
        if request.sender != Sender::Line
            || self.line.as_ref().is_some_and(|line| line.awaits(request.serial))
        {
            cx.tell_thresholds(request, reading);
        }
        let Some(local) = cx.local.as_mut().filter(|_| request.limiter.on_store_error == OnStoreError::Local)
        else {
            return;
        };
        for (tier, usage) in reading.usage.iter().enumerate() {
            if let &Usage::Period(mut counter) = usage {
                let late = self.late.0.get(&counter.id).map_or(0, |late| late.unsent + late.in_flight);
                counter.count = counter.count.saturating_add_signed(late);
                local.set_count(request, tier, counter, cx.now.store.millis());
            }
        }
    }
}
