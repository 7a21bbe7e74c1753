//! What a period adds to a window: what an outage keeps from Redis is charged later, and thresholds are reported once.
//!
//! The books judge a period's count as they do any other. All that a period may lose is in [`Oracle::fate_of`], apart from what
//! the servers themselves lose and what a dead process had not sent.

use super::ledger::{Correction, CounterId, Reached, end_of_period};
use super::{Answered, Oracle, Trip};
use crate::algorithm::{Algorithm, Usage};
use crate::clock::Millis;
use crate::command::{Command, OnStoreError, Purpose};
use crate::decision::{Reading, Source};
use crate::event::Event;
use hashbrown::HashMap;

/// What becomes of a change to a period that Redis has not confirmed.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    ChargedLate,
    /// It may be lost, and the process must say so.
    LostWithWarning,
    LostInSilence,
}

/// What an outage has kept from Redis.
pub enum Unconfirmed<'a> {
    /// A check that `onStoreError` admitted, or a settlement, whose job has failed.
    Job(&'a Trip),
    /// A settlement of a check that `onStoreError` admitted. It has no job.
    Settlement { source: Source, is_refund: bool },
}

#[derive(Default)]
pub struct Periods {
    /// By process, counter and period's end: the late charges, less refunds, that Redis has not confirmed.
    late: HashMap<(usize, CounterId, Millis), Arrears>,
    /// By process: what it has to warn of or report, less what it has.
    lost_units: HashMap<usize, i64>,
    thresholds: HashMap<usize, i64>,
}

#[derive(Debug, Default)]
struct Arrears {
    unsent: i64,
    in_flight: i64,
}

impl Periods {
    pub fn take_event(&mut self, process: usize, event: &Event) {
        match event {
            Event::Threshold { .. } => *self.thresholds.entry(process).or_default() -= 1,
            Event::Lost { charged, refunded } => {
                *self.lost_units.entry(process).or_default() -= (charged + refunded) as i64
            }
            _ => {}
        }
    }

    /// A reset drops the late charges of the present period. `now` is the process's.
    pub fn reset_by(&mut self, process: usize, counter: CounterId, now: Millis) {
        self.late.remove(&(process, counter, end_of_period(now)));
    }
}

fn is_late_charge(command: &Command) -> bool {
    matches!(command, Command::Settle(settlement) if settlement.purpose == Purpose::Late)
}

impl Oracle {
    /// docs/reference/quotas.md lists these, under what can be lost in an outage.
    pub(super) fn fate_of(unconfirmed: Unconfirmed) -> Fate {
        match unconfirmed {
            Unconfirmed::Job(job) if !job.may_have_run => Fate::ChargedLate,
            Unconfirmed::Job(job) if is_late_charge(&job.request.command) => Fate::LostWithWarning,
            // Redis may have counted it, so it is not sent again.
            Unconfirmed::Job(_) => Fate::LostInSilence,
            // Redis may not have counted the check, so its refund could free another's units.
            Unconfirmed::Settlement { source: Source::Outage, is_refund: true } => Fate::LostInSilence,
            Unconfirmed::Settlement { .. } => Fate::ChargedLate,
        }
    }

    /// Adds to a process's late charges, if the counter is a period's. Each goes to its period by the process's clock.
    pub(super) fn charge_late(&mut self, process: usize, counter: CounterId, correction: &Correction) {
        if self.ledger.get(counter).algorithm == Algorithm::Period {
            let ends = correction.ends.unwrap_or(end_of_period(self.now.millis()));
            self.periods.late.entry((process, counter, ends)).or_default().unsent += correction.units;
        }
    }

    /// `onStoreError` has admitted a check.
    pub(super) fn admit_late(&mut self, answer: &Answered) {
        let (job, ticket) = (self.job_of(answer.ticket).expect("it has failed"), answer.ticket);
        let is_late =
            job.request.quotas.is_some() && Self::fate_of(Unconfirmed::Job(job)) == Fate::ChargedLate;
        require!(
            13,
            is_late == (answer.source == Some(Source::Late)),
            "{} gets {answer:?}",
            self.describe(ticket)
        );
        let (process, Reached { tiers, .. }) = (job.process, job.reached.clone());
        for (counter, terms) in tiers.into_iter().zip(&answer.terms).filter(|_| is_late) {
            self.charge_late(
                process,
                counter,
                &Correction { units: terms.cost as i64, ..Correction::default() },
            );
        }
    }

    /// A late charge is all that its counter has unsent. In a window it is of estimates, whose charges `estimates` bounds.
    pub(super) fn late_charge_submitted(&mut self, number: usize) {
        let (job, corrections) = (&self.jobs[number], self.corrections_by(number));
        for place in job.request.periods().filter(|&place| corrections[place].units != 0) {
            let Correction { units, ends, .. } = corrections[place];
            let of = (job.process, job.reached.tiers[place], ends.unwrap_or_default());
            let arrears = self.periods.late.entry(of).or_default();
            (arrears.unsent, arrears.in_flight) = (arrears.unsent - units, units);
            require!(13, arrears.unsent == 0, "job {number} charges {units} late, and leaves {arrears:?}");
        }
    }

    /// For any job.
    pub(super) fn periods_finished(&mut self, number: usize) {
        let job @ Trip { process, request, reached, .. } = &self.jobs[number];
        let fate = (job.outcome != Some(Ok(()))).then(|| Self::fate_of(Unconfirmed::Job(job)));
        if is_late_charge(&request.command) {
            for (&counter, correction) in reached.tiers.iter().zip(self.corrections_by(number)) {
                let of = (*process, counter, correction.ends.unwrap_or_default());
                let Some(arrears) = self.periods.late.get_mut(&of) else { continue };
                match (fate, std::mem::take(&mut arrears.in_flight)) {
                    (Some(Fate::ChargedLate), units) => arrears.unsent += units,
                    (Some(_), units) => *self.periods.lost_units.entry(*process).or_default() += units.abs(),
                    (None, _) => {}
                }
            }
        }
        let Some(ran) = job.ran.as_ref().filter(|_| fate.is_none() && request.quotas.is_some()) else {
            return;
        };
        *self.periods.thresholds.entry(*process).or_default() += i64::from(ran.marks);
        // `"local"` goes on from the last count that the process saw.
        let shows_counts = request.command.is_check() || matches!(request.command, Command::Settle(_));
        for place in request
            .periods()
            .filter(|_| shows_counts && request.limiter.on_store_error == OnStoreError::Local)
        {
            let (counter, ends) = (reached.tiers[place], end_of_period(request.time_in(place, ran.at)));
            let late = self
                .periods
                .late
                .get(&(*process, counter, ends))
                .map_or(0, |late| late.unsent + late.in_flight);
            let count = ran.after[place].count_of(ends).saturating_add_signed(late);
            *self.outages[*process].ledger.edit(counter).units_of(ends) = count;
        }
    }

    /// The first admission or settlement of a caller that finds a threshold reached marks it, once for each higher `max`. Returns how
    /// many this job has marked.
    pub(super) fn judge_thresholds(&mut self, number: usize, reading: &Reading, is_admitted: bool) -> u32 {
        let Trip { request, reached, command, .. } = &self.jobs[number];
        let (claims, may_mark) = match &request.command {
            Command::Settle(settlement) => (&settlement.claims[..], true),
            other => (other.claims(), is_admitted && matches!(other, Command::Acquire(..))),
        };
        let mut marks = 0;
        for place in request.periods() {
            let (Usage::Period(read), counter) = (reading.usage[place], reached.tiers[place]) else {
                unreachable!()
            };
            let max = claims[place].max.saturating_sub(request.quota(place).map_or(0, |quota| quota.overage));
            for (bit, &parts) in request.policy().tiers[place].thresholds.iter().enumerate() {
                let is_its =
                    |mark: &(Millis, u64, u64)| (mark.0, mark.1) == (read.ends, parts) && mark.2 >= max;
                let is_reached = read.count * 1_000_000_000 >= parts * max;
                let is_due = may_mark
                    && command.is_some()
                    && is_reached
                    && !self.ledger.get(counter).marks.iter().any(is_its);
                require!(
                    13,
                    is_due == (read.told >> bit & 1 == 1),
                    "job {number} is wrong about threshold {bit}"
                );
                if is_due {
                    self.ledger.edit(counter).marks.push((read.ends, parts, max));
                    marks += 1;
                }
            }
        }
        marks
    }

    pub(super) fn balance_periods(&self) {
        let (books, is_alive) = (&self.periods, |process: usize| !self.processes[process].is_dead);
        for ((process, ..), arrears) in books.late.iter().filter(|(of, _)| is_alive(of.0)) {
            require!(13, arrears.unsent == 0, "process {process} never sends {arrears:?}");
        }
        for (what, left) in [("lost units", &books.lost_units), ("thresholds", &books.thresholds)] {
            for (process, left) in left.iter().filter(|(process, _)| is_alive(**process)) {
                require!(13, *left == 0, "process {process} has not reported {left} {what}");
            }
        }
    }
}
