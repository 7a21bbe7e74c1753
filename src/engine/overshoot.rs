//! With `overshoot`, admits a check from what the store last said of its key, and charges it just afterwards.

use super::Engine;
use super::answers::{Answers, Verdict};
use super::timers::Timer;
use crate::algorithm::Algorithm;
use crate::clock::Micros;
use crate::command::{Command, OnRefusal, Request, Sender};
use crate::decision::Source;

/// With a timer that is a millisecond late, charges leave within 5 ms.
const GATHERED_FOR: Micros = Micros(4000);
/// Charges of this weight leave at once.
const FULL_BATCH: u64 = 252;

#[inline]
fn weight_of(request: &Request) -> u64 {
    let tiers = request.policy().tiers.iter().zip(request.command.claims());
    tiers
        .map(|(tier, claim)| 1 + if tier.algorithm == Algorithm::SlidingLog { claim.cost / 4 } else { 0 })
        .sum()
}

impl<A: Answers + 'static> Engine<A> {
    /// True if it has admitted the check. That takes a store that answers.
    #[inline(never)]
    pub(super) fn estimate(&mut self, request: &mut Request) -> bool {
        if !self.store.is_keeping_up() {
            return false;
        }
        let (now, time, cx) = (self.cx.now, self.cx.store_time(), &mut self.cx);
        let Some(reading) = cx.estimates.admit(request, now.store.millis(), time) else { return false };
        cx.answer(request, &reading, Verdict { source: Source::Estimate, refusal: None });

        // The binding fills this request in again for the next check, so it serves as the charge with no copy.
        let had_unsent = cx.has_unsent;
        if let Command::Acquire(_, on_refusal) = &mut request.command {
            *on_refusal = OnRefusal::Charge;
        }
        request.sender = Sender::Engine;
        self.send(request);
        (request.sender, self.cx.has_unsent) = (Sender::Caller, had_unsent);

        let cx = &mut self.cx;
        if cx.estimates.unsent == 0 && !cx.timers.is_set(Timer::EstimatedCharges) {
            cx.timers.set(Timer::EstimatedCharges, now.timers + GATHERED_FOR);
        }
        cx.estimates.unsent += weight_of(request);
        // A caller that is answered at once may never let a timer fire.
        if cx.estimates.unsent >= FULL_BATCH || cx.deadline().is_some_and(|due| due <= now.timers) {
            self.send_charges();
            self.exchange(now);
        }
        true
    }

    /// They leave with the next `exchange`.
    pub fn send_charges(&mut self) {
        if std::mem::take(&mut self.cx.estimates.unsent) > 0 {
            self.store.hurry();
            self.cx.has_unsent = true;
        }
    }
}
