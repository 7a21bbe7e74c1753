//! Settlements, resets and blocks.

use super::context::{Context, Verdict, figures};
use super::record::Record;
use super::rules::admit_exempt;
use crate::command::{Charge, Command, Purpose, Receipt, Reply, Request, Sender, Settlement};
use crate::decision::{Reading, Source};
use crate::policy::Claim;
use crate::store::Finished;

impl Record {
    pub fn change(&mut self, mut request: Request, cx: &mut Context) {
        cx.stamp(&mut request);
        let resets = self.remembered.resets(&request);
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
                    return answer(&request, false, cx);
                }
                if source.is_outage() {
                    let settlement = settlement.clone();
                    let changed = cx.mirror(&request) | self.late.settle(&request, &settlement, cx);
                    self.wake(&request, cx);
                    return answer(&request, changed, cx);
                }
            }
            Command::Reset(_) => {
                self.remembered.note_reset(&request, cx.now.store.millis());
                self.late.forget(Some(&request), cx.now.store.millis());
                self.end_lease(cx);
                cx.mirror(&request);
            }
            _ => self.end_lease(cx),
        }
        self.remembered.changes_in_flight += 1;
        self.remembered.outdate(&request);
        self.wake(&request, cx);
        cx.outbox.push_back(request);
    }

    pub fn changed(&mut self, finished: &Finished, cx: &mut Context) {
        let Finished { request, outcome, at, may_have_run } = *finished;
        let mut changed = outcome.is_ok_and(|reply| reply.has_changed());
        self.remembered.changes_in_flight -= 1;
        if let Command::Settle(settlement) = &request.command
            && settlement.purpose == Purpose::Late
        {
            self.late.finished(finished, settlement, cx);
        }
        match (&request.command, outcome) {
            (_, Ok(Reply::Block { reading })) if cx.is_remote() => {
                self.remembered.remember(request, reading, at)
            }
            (Command::Block { span, .. }, Err(_)) => {
                self.remembered.block(request, *span, cx.now.store);
                cx.mirror(request);
            }
            (Command::Settle(settlement), Ok(Reply::Settle { returned, reading, .. })) => {
                self.take_counts(request, reading, cx);
                self.remembered.forget_tiers(request, |tier| returned && settlement.surplus(tier).units > 0);
                changed |= settlement.purpose == Purpose::Restore;
            }
            // A refund is lost, unless a period gets it later. A debt at least delays the checks that are counted here.
            (Command::Settle(settlement), Err(_)) if settlement.purpose != Purpose::Late => {
                changed = settlement.purpose == Purpose::Correction
                    && !may_have_run
                    && self.late.settle(request, settlement, cx);
                let (mut rest, is_late) =
                    (settlement.clone(), |tier| changed && request.quota(tier).is_some());
                self.remembered
                    .forget_tiers(request, |tier| is_late(tier) && settlement.surplus(tier).units > 0);
                if rest.void_surplus(|tier| !is_late(tier)) {
                    cx.mirror(&request.follow_up(Command::Settle(rest)));
                    self.wake(request, cx);
                }
            }
            // Again, since the checks before it have only now been answered, or counted here.
            (Command::Reset(_), _) => {
                self.remembered.lift(request);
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
            _ => answer(request, changed, cx),
        }
    }

    /// Undoes an admission that nobody wants. `reading` is the state just after it.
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

pub fn answer(request: &Request, changed: bool, cx: &mut Context) {
    if request.sender == Sender::Caller {
        cx.answers.changed(request, changed);
    }
}
