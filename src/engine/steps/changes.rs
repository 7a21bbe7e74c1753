//! Settlements, resets and blocks.

use crate::account::AccountUpdate;
use crate::clock::Millis;
use crate::command::{Charge, Command, OnRefusal, Purpose, Receipt, Reply, Request, Sender, Settlement};
use crate::decision::{Reading, Source};
use crate::engine::answers::{Verdict, figures};
use crate::engine::context::Context;
use crate::engine::record::Record;
use crate::policy::{Claim, PerTier};
use crate::store::Finished;

impl Record {
    pub fn change(&mut self, mut request: Request, cx: &mut Context) {
        cx.stamp(&mut request);
        match &request.command {
            Command::Settle(settlement) if matches!(settlement.purpose, Purpose::Late | Purpose::Repair) => {}
            Command::Settle(settlement) => {
                let mut settlement = settlement.clone();
                let (is_sent, purpose) = (!settlement.receipt.source.is_outage(), settlement.purpose);
                let (changes_periods, changes_others) = book(&request, &mut settlement, is_sent, cx);
                request.command = Command::Settle(settlement);
                if !changes_periods && !changes_others {
                    // A charge of nothing is recorded, and so is a count of 0 that is restored.
                    return cx.answer_change(&request, purpose != Purpose::Correction);
                }
                if !is_sent {
                    let changed = cx.mirror(&request) || changes_periods;
                    self.wake(&request, cx);
                    return cx.answer_change(&request, changed);
                }
            }
            Command::Reset(_) => self.note_reset(&request, cx),
            _ => self.end_lease(cx),
        }
        cx.remembered.start_change(&request);
        self.wake(&request, cx);
        cx.outbox.push_back(request);
    }

    /// Forgets what this process knows of the counters that a reset clears.
    pub fn note_reset(&mut self, reset: &Request, cx: &mut Context) {
        cx.remembered.note_reset(reset, cx.now.store.millis());
        cx.backlog.reset(reset);
        self.end_lease(cx);
        cx.mirror(reset);
    }

    pub fn changed(&mut self, finished: &Finished, cx: &mut Context) {
        let Finished { request, outcome, at, .. } = *finished;
        let mut changed = outcome.is_ok_and(|reply| reply.has_changed());
        cx.remembered.end_change(request);
        if let Command::Settle(settlement) = &request.command
            && settlement.purpose == Purpose::Late
        {
            cx.backlog.finished(finished, settlement);
        }
        match (&request.command, outcome) {
            (_, Ok(Reply::Block { reading })) if cx.is_remote() => {
                cx.remembered.remember(request, reading, at)
            }
            (Command::Block { span, .. }, Err(_)) => {
                cx.remembered.block(request, *span, cx.now.store);
                cx.mirror(request);
            }
            (Command::Settle(settlement), Ok(Reply::Settle { returned, reading, .. })) => {
                cx.report_thresholds(request, reading, false);
                cx.remembered.forget_tiers(request, |tier| {
                    returned && settlement.surplus(tier).units > 0 || may_lower(request, tier)
                });
                changed |= !settlement.updates.is_empty();
            }
            // The accounts go on trying for the periods. Any other refund is lost, and a debt at least delays the checks that are counted here.
            (Command::Settle(settlement), Err(_))
                if !matches!(settlement.purpose, Purpose::Late | Purpose::Repair) =>
            {
                changed = settlement.purpose == Purpose::Correction && !settlement.updates.is_empty();
                cx.remembered.forget_tiers(request, |tier| may_lower(request, tier));
                let mut debts = Settlement::new(
                    settlement.receipt.clone(),
                    settlement.claims.clone(),
                    settlement.purpose,
                );
                if debts.void_surplus(|_| true) {
                    cx.mirror(&request.follow_up(Command::Settle(Box::new(debts))));
                }
                self.wake(request, cx);
            }
            // Again, since the checks before it have only now been answered, or counted here.
            (Command::Reset(_), _) => {
                cx.remembered.lift(request);
                if outcome.is_err() {
                    cx.mirror(request);
                }
                self.wake(request, cx);
            }
            _ => {}
        }
        if matches!(outcome, Ok(Reply::Settle { returned: true, .. }))
            && self.line.as_ref().is_some_and(|line| line.has_overtaken(request))
        {
            self.wake(request, cx);
        }
        match &request.command {
            Command::Settle(settlement) if request.sender == Sender::Exemption => {
                admit_exempt(finished, settlement, cx)
            }
            _ => cx.answer_change(request, changed),
        }
    }

    /// Refunds units that nobody will use, as when a waiter has left. `reading` is the state just after they were charged.
    pub fn give_back(&mut self, request: &Request, reading: &Reading, source: Source, cx: &mut Context) {
        let (mut charges, mut claims) = (Vec::new(), Vec::new());
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            let terms = request.terms(place);
            let ends = figures(request, reading, Verdict { source, refusal: None }, place).ends;
            charges.push(Charge { units: terms.cost, ends });
            claims.push(Claim { cost: if tier.is_concurrent() { terms.cost } else { 0 }, max: terms.max });
        }
        let receipt = Receipt {
            charges: charges.into(),
            source,
            serial: request.serial,
            is_reserved: request.reserves,
        };
        let settlement = Settlement::new(receipt, claims.into(), Purpose::Correction);
        self.change(Request { hold: 0, ..request.follow_up(Command::Settle(Box::new(settlement))) }, cx);
        if request.hold != 0 {
            self.holds.let_go(request.follow_up(Command::Release), cx);
            self.wake(request, cx);
        }
    }
}

fn may_lower(request: &Request, tier: usize) -> bool {
    request.update(tier).is_some_and(AccountUpdate::may_lower_count)
}

/// Takes out of a caller's settlement what must not be given back, and has the accounts record what it does to periods. It
/// says whether it changes any period, and whether it changes any other tier.
fn book(request: &Request, settlement: &mut Settlement, is_sent: bool, cx: &mut Context) -> (bool, bool) {
    let Receipt { serial, source, charges, .. } = settlement.receipt.clone();
    // An exemption charged only the periods, and a job's charge touches only those.
    if source == Source::Rule || request.job.is_some() && settlement.purpose == Purpose::Charge {
        for tier in (0..charges.len()).filter(|&tier| request.quota(tier).is_none()) {
            settlement.claims[tier].cost = charges[tier].units;
        }
    }
    // A reset has wiped the charge already. To give it back would free someone else's.
    let is_wiped = |tier: usize| {
        cx.cleared >= serial
            || match request.quota(tier) {
                Some(_) => cx.accounts.has_wiped(request, tier, &settlement.receipt),
                None => cx.remembered.last_reset(request, tier).serial > serial,
            }
    };
    let wiped: PerTier<bool> = (0..charges.len()).map(is_wiped).collect();
    settlement.void_surplus(|tier| wiped[tier]);
    let changes_periods = cx.accounts.settle(request, settlement, &wiped, is_sent, cx.moment());
    (changes_periods, settlement.void_surplus(|_| false))
}

/// Admits an exempt check, now that its periods have been charged or could not be.
fn admit_exempt(finished: &Finished, settlement: &Settlement, cx: &mut Context) {
    let check = finished.request.follow_up(Command::Acquire(settlement.claims.clone(), OnRefusal::Nothing));
    let mut reading = match finished.outcome {
        Ok(Reply::Settle { reading, .. }) => reading.clone(),
        _ => Reading::unused(check.policy(), cx.now.store.millis()),
    };
    reading.locked_until = Millis::ZERO;
    // Its receipt names the time by which it was charged.
    if let Some(tier) = check.periods().next() {
        reading.at = settlement.receipt.charges[tier].ends - Millis(1);
    }
    reading.forget_tiers(check.policy(), |tier| check.quota(tier).is_none());
    cx.answer(&check, &reading, Verdict { source: Source::Rule, refusal: None });
}
