//! What callers get from the engine.

use crate::algorithm::Usage;
use crate::clock::Millis;
use crate::command::Request;
use crate::decision::{Cause, Figures, Reading, Source};

#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    pub source: Source,
    /// `None` for an admission.
    pub refusal: Option<Cause>,
}

impl Verdict {
    #[inline]
    pub fn of(request: &Request, allowed: bool, reading: &Reading, source: Source) -> Self {
        let cause = || reading.cause(request.policy(), request.command.claims()).unwrap_or(Cause::Rate(0));
        Self { source, refusal: (!allowed).then(cause) }
    }

    pub fn uncounted(cause: Cause) -> Self {
        Self {
            source: if cause == Cause::Outage { Source::Outage } else { Source::Overload },
            refusal: Some(cause),
        }
    }
}

/// Where answers go.
pub trait Answers {
    /// For a check. An admission's receipt is the request's serial and costs, with each tier's `ends`.
    fn decided(&mut self, request: &Request, reading: &Reading, verdict: Verdict);
    /// For `usage`. There is no reading if the store gave none.
    fn measured(&mut self, _: &Request, _: Option<&Reading>) {}
    /// For any other command: whether it changed anything in the store. A wait that is ended early gets `false`.
    fn changed(&mut self, request: &Request, changed: bool);
    /// Shows the simulator when a call takes effect, which may be after a wait for the rules.
    #[cfg(test)]
    fn started(&mut self, _: &Request) {}
    /// False if the caller has stopped listening.
    fn wants(&self, _: &Request) -> bool {
        true
    }
}

/// One tier's figures in a caller's answer.
#[inline(always)]
pub fn figures(request: &Request, reading: &Reading, verdict: Verdict, tier: usize) -> Figures {
    let (usage, terms) = (&reading.usage[tier], request.terms(tier));
    let mut figures = reading.figures(usage, terms, verdict.refusal.is_none());
    if request.limiter.reports_refills {
        figures.refill = reading.refill(usage, terms);
    }
    if let Some(quota) = request.quota(tier) {
        (figures.limit, figures.max) = (figures.limit - quota.overage, figures.max - quota.overage);
        figures.remaining = figures.remaining.saturating_sub(quota.overage);
        let ends = match usage {
            Usage::Period(period) if period.ends > reading.at => period.ends,
            _ => Millis(quota.calendar.at(reading.at.0 as i64, |span| span.ends) as u64),
        };
        (figures.ends, figures.refill) = (reading.at + Millis(1), ends - reading.at);
    }
    verdict.refusal.map_or(figures, |cause| cause.advise(figures))
}
