//! With `overshoot`, a client gets at most that many checks more for each process, and one process alone is exact.
//!
//! A check is too many if its charge does not fit when Redis runs it, or if Redis never gets that charge. So this bounds both.

use super::counts::CounterId;
use super::{Answered, Asked, ByCounter, Oracle, Trip};
use crate::algorithm::Terms;
use crate::clock::{Micros, Millis};
use crate::command::Command;
use crate::decision::Source;
use hashbrown::HashMap;

#[derive(Default)]
pub struct Guesses {
    /// The estimates that Redis has not confirmed: each ticket, and when its charge would leave by itself.
    unconfirmed: ByCounter<Vec<(usize, Millis)>>,
    /// The charges that have gone past `max` since the counter last had room: each process, and when its charge leaves.
    over: HashMap<CounterId, Vec<(usize, Millis)>>,
    /// The one process that has charged a counter, if each of its jobs has run in its turn. Otherwise `None`.
    sole: HashMap<CounterId, Option<usize>>,
}

impl Guesses {
    /// A server has run any job.
    pub(super) fn charged_by(&mut self, job: &Trip) {
        if matches!(job.request.command, Command::Acquire(..) | Command::Share { .. } | Command::Settle(_)) {
            let process = (job.sent == 1 && job.outcome.is_none()).then_some(job.process);
            for &counter in &job.reached.tiers {
                self.sole.entry(counter).or_insert(process).take_if(|sole| Some(*sole) != process);
            }
        }
    }
}

impl Oracle {
    pub(super) fn judge_estimate(&mut self, answer @ &Answered { ticket, .. }: &Answered) {
        let (Asked { process, request, reached, .. }, time) = (&self.commands[ticket], self.time());
        require!(15, answer.yes, "{} is refused by an estimate", self.describe(ticket));
        for (&counter, terms) in reached.tiers.iter().zip(&answer.terms).filter(|(_, terms)| terms.cost > 0) {
            let mut alone = self.directory.blank(counter).clone();
            alone.charge(terms.cost, terms.max, time);
            let unconfirmed = self.estimates.unconfirmed.entry((*process, counter)).or_default();
            // The process knows Redis's clock only to within a trip.
            unconfirmed.retain(|(_, ends)| *ends > time + self.timeout.millis());
            unconfirmed.push((ticket, alone.end_of_charge(time)));
            let is_within = unconfirmed.len() <= request.limiter.overshoot.into();
            require!(15, is_within, "{} is one unconfirmed check too many", self.describe(ticket));
        }
    }

    pub(super) fn charge_finished(&mut self, number: usize) {
        let job = &self.jobs[number];
        for &counter in job.reached.tiers.iter().filter(|_| job.outcome == Some(Ok(()))) {
            let unconfirmed = self.estimates.unconfirmed.entry((job.process, counter)).or_default();
            unconfirmed.retain(|(ticket, _)| Some(*ticket) != job.command);
        }
    }

    /// A server is about to charge an admission, which only an estimate's may not fit.
    pub(super) fn admission_ran(&mut self, number: usize, terms: &[Terms]) {
        let (job, at) = (&self.jobs[number], self.time());
        for (&counter, &terms) in job.reached.tiers.iter().zip(terms).filter(|(_, terms)| terms.cost > 0) {
            let gauge = self.counts.get(counter);
            if gauge.fits(terms, at) {
                self.estimates.over.remove(&counter);
                continue;
            }
            let is_alone = self.estimates.sole.get(&counter) == Some(&Some(job.process));
            let is_in_turn = job.sent == 1 && job.outcome.is_none() && !self.has_lost(counter, Micros::ZERO);
            require!(
                15,
                !(is_alone && is_in_turn),
                "job {number} goes past max, though its process is alone"
            );
            let over = self.estimates.over.entry(counter).or_default();
            over.retain(|(_, ends)| *ends > at);
            over.push((job.process, gauge.end_of_charge(at)));
            let own = over.iter().filter(|(process, _)| *process == job.process).count();
            require!(
                15,
                own <= job.request.limiter.overshoot.into(),
                "job {number} is charge {own} past max"
            );
        }
    }

    pub(super) fn balance_estimates(&self) {
        for (ticket, Asked { answer, job, .. }) in self.commands.iter().enumerate() {
            let is_estimate = answer.as_ref().is_some_and(|answer| answer.source == Some(Source::Estimate));
            require!(15, !is_estimate || job.is_some(), "{} is never charged", self.describe(ticket));
        }
    }
}
