//! Settlements, resets and blocks.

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
        let resets: PerTier<_> =
            (0..request.policy().tiers.len()).map(|tier| cx.remembered.last_reset(&request, tier)).collect();
        match &mut request.command {
            Command::Settle(settlement) => {
                if settlement.receipt.source == Source::Rule {
                    // An exemption charged only the periods.
                    let tiers = settlement
                        .claims
                        .iter_mut()
                        .zip(&settlement.receipt.charges)
                        .zip(&request.limiter.scope.policy.tiers);
                    tiers
                        .filter(|(_, tier)| tier.period.is_none())
                        .for_each(|((claim, charge), _)| claim.cost = charge.units);
                }
                // A reset has wiped the charge already. To give it back would free someone else's.
                let Receipt { serial, source, charges } = settlement.receipt.clone();
                let is_wiped =
                    |tier: usize| resets[tier].voids(serial, charges[tier].ends) || cx.cleared >= serial;
                if !settlement.void_surplus(is_wiped) && settlement.purpose != Purpose::Restore {
                    return cx.answer_change(&request, false);
                }
                if source.is_outage() {
                    let settlement = settlement.clone();
                    let changed =
                        cx.mirror(&request) | cx.backlog.settle(&request, &settlement, cx.now.store.millis());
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
        cx.backlog.reset(reset, cx.now.store.millis());
        self.end_lease(cx);
        cx.mirror(reset);
    }

    pub fn changed(&mut self, finished: &Finished, cx: &mut Context) {
        let Finished { request, outcome, at, may_have_run } = *finished;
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
                cx.take_counts(request, reading);
                cx.remembered.forget_tiers(request, |tier| returned && settlement.surplus(tier).units > 0);
                changed |= settlement.purpose == Purpose::Restore;
            }
            // A refund is lost, unless a period gets it later. A debt at least delays the checks that are counted here.
            (Command::Settle(settlement), Err(_)) if settlement.purpose != Purpose::Late => {
                changed = settlement.purpose == Purpose::Correction
                    && !may_have_run
                    && cx.backlog.settle(request, settlement, cx.now.store.millis());
                let (mut rest, is_late) =
                    (settlement.clone(), |tier| changed && request.quota(tier).is_some());
                cx.remembered
                    .forget_tiers(request, |tier| is_late(tier) && settlement.surplus(tier).units > 0);
                if rest.void_surplus(|tier| !is_late(tier)) {
                    cx.mirror(&request.follow_up(Command::Settle(rest)));
                    self.wake(request, cx);
                }
            }
            // Again, since the checks before it have only now been answered, or counted here.
            (Command::Reset(_), _) => {
                cx.remembered.lift(request);
                if outcome.is_err() {
                    cx.mirror(request);
                    self.wake(request, cx);
                }
            }
            _ => {}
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
        let receipt = Receipt { charges: charges.into(), source, serial: request.serial };
        let settlement = Settlement { receipt, claims: claims.into(), purpose: Purpose::Correction };
        self.change(Request { hold: 0, ..request.follow_up(Command::Settle(Box::new(settlement))) }, cx);
        if request.hold != 0 {
            self.holds.let_go(request.follow_up(Command::Release), cx);
            self.wake(request, cx);
        }
    }
}

/// Admits an exempt check, now that its periods have been charged or could not be.
fn admit_exempt(finished: &Finished, settlement: &Settlement, cx: &mut Context) {
    let check = finished.request.follow_up(Command::Acquire(settlement.claims.clone(), OnRefusal::Nothing));
    let mut reading = match finished.outcome {
        Ok(Reply::Settle { reading, .. }) => reading.clone(),
        _ => Reading::unused(check.policy(), cx.now.store.millis()),
    };
    reading.locked_until = Millis::ZERO;
    reading.forget_tiers(check.policy(), |tier| check.quota(tier).is_none());
    cx.answer(&check, &reading, Verdict { source: Source::Rule, refusal: None });
}
