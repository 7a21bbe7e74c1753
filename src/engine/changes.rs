//! Settlements, resets and blocks.

use super::context::{Context, Source};
use super::record::Record;
use crate::command::{Charge, Command, Receipt, Reply, Request, Sender, Settlement};
use crate::decision::Reading;
use crate::policy::Claim;
use crate::store::Finished;

impl Record {
    pub fn change(&mut self, mut request: Request, cx: &mut Context) {
        cx.stamp(&mut request);
        let resets = self.remembered.resets(&request);
        match &mut request.command {
            Command::Settle(settlement) => {
                // A reset has wiped the charge already. To give it back would free someone else's.
                let (serial, is_local) = (settlement.receipt.serial, settlement.receipt.local);
                if !settlement.void_surplus(|tier| resets[tier] > serial || cx.cleared >= serial) {
                    return answer(&request, false, cx);
                }
                if let Some(local) = cx.local.as_mut().filter(|_| is_local) {
                    let mut changed = false;
                    local.run(&request, cx.now.store.millis(), &mut |reply| changed = has_changed(&reply));
                    self.wake(&request, cx);
                    return answer(&request, changed, cx);
                }
            }
            Command::Reset => {
                self.remembered.note_reset(&request, cx.now.store.millis());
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

    pub fn changed(&mut self, &Finished { request, outcome, at, .. }: &Finished, cx: &mut Context) {
        self.remembered.changes_in_flight -= 1;
        match (&request.command, outcome) {
            (_, Ok(Reply::Block { reading })) if cx.is_remote() => {
                self.remembered.remember(request, reading, at)
            }
            (Command::Block { span, .. }, Err(_)) => {
                self.remembered.block(request, *span, cx.now.store);
                cx.mirror(request);
            }
            (Command::Settle(settlement), Ok(Reply::Settle { returned: true, .. })) => {
                self.remembered.forget_tiers(request, |tier| settlement.surplus(tier).units > 0)
            }
            // A refund is lost. A debt at least delays the checks that are counted here.
            (Command::Settle(settlement), Err(_)) => {
                let mut debts = settlement.clone();
                if debts.void_surplus(|_| true) {
                    cx.mirror(&request.follow_up(Command::Settle(debts)));
                }
            }
            // Again, since the checks before it have only now been answered, or counted here.
            (Command::Reset, _) => {
                self.remembered.lift(request);
                if outcome.is_err() {
                    cx.mirror(request);
                    self.wake(request, cx);
                }
            }
            _ => {}
        }
        answer(request, outcome.is_ok_and(|reply| has_changed(&reply)), cx);
    }

    /// Undoes an admission that nobody wants. `reading` is the state just after it.
    pub fn give_back(&mut self, request: &Request, reading: &Reading, source: Source, cx: &mut Context) {
        let (mut charges, mut claims) = (Vec::new(), Vec::new());
        for (place, tier) in request.policy().tiers.iter().enumerate() {
            let terms = request.terms(place);
            let ends = reading.unlocked_figures(&reading.usage[place], terms, true).ends;
            charges.push(Charge { units: terms.cost, ends });
            claims.push(Claim { cost: if tier.is_concurrent() { terms.cost } else { 0 }, max: terms.max });
        }
        let receipt =
            Receipt { charges: charges.into(), local: source == Source::Outage, serial: request.serial };
        let settlement = Settlement { receipt, claims: claims.into() };
        self.change(Request { hold: 0, ..request.follow_up(Command::Settle(Box::new(settlement))) }, cx);
        if request.hold != 0 {
            self.holds.let_go(request.follow_up(Command::Release), cx);
            self.wake(request, cx);
        }
    }
}

fn has_changed(reply: &Reply<&Reading>) -> bool {
    !matches!(reply, Reply::Settle { returned: false, charged: false })
}

pub fn answer(request: &Request, changed: bool, cx: &mut Context) {
    if request.sender == Sender::Caller {
        cx.answers.changed(request, changed);
    }
}
