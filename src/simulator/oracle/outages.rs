//! What a process decides without Redis, and whether it had cause to.

use super::books::settle;
use super::ledger::Ledger;
use super::refusals::ADVICE;
use super::{Answer, Oracle};
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnStoreError};
use crate::decision::NEVER;
use crate::engine::Source;
use crate::key::Id;
use crate::store::{Event, Failure};
use std::collections::HashMap;

/// Lateness is reported at most this often, so one report covers this long.
const LATENESS_COVERS: Micros = Micros(60_000_000);
/// With fewer jobs pending than this, only a slow server explains an overload.
const BACKLOG: usize = 64;
/// How long a slow reply may shape what a process expects of the next.
const SLOWNESS_LASTS: Micros = Micros(6_000_000);

/// One process's.
#[derive(Default)]
pub struct Outages {
    /// How many it has been told of, and not of their end.
    open: usize,
    /// One has ended in the present exchange, whose checks may have failed before that.
    has_just_ended: bool,
    late_at: Option<Micros>,
    pending: usize,
    backlog_at: Micros,
    /// When a reply last took a third of the timeout or more.
    slow_at: Micros,
    /// What `"local"` counts, on the process's clock.
    ledger: Ledger,
    /// By client: the latest that a lock can end which began here.
    locks: HashMap<Id, Millis>,
}

impl Outages {
    pub fn note_backlog(&mut self, change: isize, now: Micros) {
        self.pending = self.pending.strict_add_signed(change);
        if self.pending >= BACKLOG {
            self.backlog_at = now;
        }
    }
}

impl Oracle {
    /// The events of one exchange, before its answers.
    pub fn told(&mut self, process: usize, events: &[Event]) {
        let outages = &mut self.outages[process];
        outages.has_just_ended = false;
        for event in events {
            match event {
                Event::Down(_) => outages.open += 1,
                Event::Up { .. } => (outages.open, outages.has_just_ended) = (outages.open - 1, true),
                Event::Late { .. } => outages.late_at = Some(self.now),
                _ => {}
            }
        }
    }

    /// A reply, to a probe too, has reached a process after this long.
    pub fn measured(&mut self, process: usize, round_trip: Micros) {
        if round_trip * 3 >= self.timeout {
            self.outages[process].slow_at = self.now;
        }
    }

    pub(super) fn judge_failure(&self, number: usize, failure: Failure) {
        let job = &self.jobs[number];
        let outages = &self.outages[job.process];
        let is_slow = self.now <= outages.slow_at + SLOWNESS_LASTS;
        match failure {
            Failure::Overload => {
                require!(
                    10,
                    is_slow || outages.backlog_at >= job.submitted_at,
                    "job {number} is shed with no backlog"
                )
            }
            // A report of lateness covers only jobs that ran out of time.
            Failure::Outage => {
                let is_late = is_slow || (self.now - job.submitted_at) * 2 >= self.timeout;
                let is_told = outages.open > 0
                    || outages.has_just_ended
                    || is_late && outages.late_at.is_some_and(|at| self.now < at + LATENESS_COVERS);
                require!(9, is_told, "job {number} fails, and nothing was reported");
            }
        }
    }

    pub(super) fn judge_overload(&self, answer: &Answer) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let is_full = self.outages[self.records[ticket].process].pending >= 100_000;
        require!(
            10,
            is_full || self.failure_of(ticket) == Some(Failure::Overload),
            "{} met no overload",
            name()
        );
        require!(
            10,
            !answer.yes && [ADVICE, NEVER].contains(&answer.wait()),
            "{} is told {answer:?}",
            name()
        );
    }

    /// The local count includes this process's holds and resets, whether or not Redis is down.
    pub(super) fn mirror_command(&mut self, ticket: usize) {
        let (record, now) = (&self.records[ticket], self.now.millis());
        let (request, outages) = (&record.request, &mut self.outages[record.process]);
        match request.command {
            Command::Reset { .. } => outages.ledger.reset(request),
            Command::Renew => {
                outages.ledger.edit_caps(request, |cap| cap.keep(request.hold, cap.end_of_charge(now)))
            }
            Command::Release => outages.ledger.edit_caps(request, |cap| cap.release(request.hold)),
            _ => {}
        }
    }

    pub(super) fn mirror_hold(&mut self, ticket: usize) {
        let (record, now) = (&self.records[ticket], self.now.millis());
        let (request, ledger) = (&record.request, &mut self.outages[record.process].ledger);
        ledger.meters(request, request.command.claims());
        ledger.edit_caps(request, |cap| cap.keep(request.hold, cap.end_of_charge(now)));
    }

    /// A change that did not reach Redis acts on this process alone.
    pub(super) fn mirror_change(&mut self, &Answer { ticket, .. }: &Answer) {
        let (record, now, has_failed) =
            (&self.records[ticket], self.now.millis(), self.failure_of(ticket).is_some());
        let (process, request) = (record.process, &record.request);
        match &request.command {
            Command::Settle(settlement) if has_failed || settlement.receipt.local => {
                let mut corrections = self.corrections(ticket);
                if has_failed {
                    corrections.iter_mut().for_each(|(surplus, ..)| *surplus = 0);
                }
                settle(&mut self.outages[process].ledger, request, &corrections, now);
            }
            Command::Block { span, .. } if has_failed => {
                self.knowledge.block_here(process, request.id, self.now + span.micros());
                let until = self.outages[process].locks.entry(request.id).or_default();
                *until = (*until).max(now + *span);
            }
            Command::Reset { .. } if has_failed => {
                self.outages[process].ledger.reset(request);
                self.knowledge.lift(process, request, self.jobs.len());
            }
            _ => {}
        }
    }

    pub(super) fn judge_fallback(&mut self, answer: &Answer) {
        let (ticket, now) = (answer.ticket, self.now.millis());
        let (process, request) = (self.records[ticket].process, self.records[ticket].request.clone());
        let claims = request.command.claims();
        let can_fit = request.policy().terms(claims).all(|terms| terms.cost <= terms.capacity);
        require!(
            9,
            self.failure_of(ticket) == Some(Failure::Outage),
            "{} met no outage",
            self.describe(ticket)
        );
        let is_right = match request.limiter.on_store_error {
            OnStoreError::Allow => answer.yes == can_fit,
            OnStoreError::Deny => !answer.yes && answer.wait() == if can_fit { ADVICE } else { NEVER },
            OnStoreError::Local => {
                let Outages { ledger, locks, .. } = &mut self.outages[process];
                let meters = ledger.meters(&request, claims);
                let fits = meters.iter().zip(claims).all(|(meter, claim)| meter.fits(claim.cost, now));
                let lock = locks.entry(request.id).or_default();
                if let Some(span) = request.lockout().filter(|_| !fits) {
                    *lock = (*lock).max(now + span);
                }
                let may_be_locked = *lock > now;
                let is_own = meters
                    .iter()
                    .zip(&answer.tiers)
                    .all(|(meter, tier)| tier.remaining == meter.remaining(now));
                if answer.yes && matches!(request.command, Command::Acquire(..)) {
                    self.records[ticket].ends = ledger.charge(&request, claims, now);
                }
                require!(
                    3,
                    fits || !answer.yes,
                    "{} is admitted here past {meters:?}",
                    self.describe(ticket)
                );
                answer.yes || may_be_locked || !fits && is_own
            }
        };
        require!(
            10,
            is_right,
            "{} gets {answer:?} from {:?}",
            self.describe(ticket),
            request.limiter.on_store_error
        );
    }

    pub(super) fn is_stored_admission(&self, answer: &Answer) -> bool {
        let is_acquire = matches!(self.records[answer.ticket].request.command, Command::Acquire(..));
        is_acquire && answer.yes && answer.source == Some(Source::Store)
    }
}
