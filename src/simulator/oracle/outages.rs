//! What a process decides without Redis, and whether it had cause to.

use super::books::settle;
use super::ledger::{Counter, Ledger, Meter};
use super::refusals::ADVICE;
use super::{Answer, Kind, Oracle, SECOND, SLOP};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, OnStoreError, Request, Sender};
use crate::decision::NEVER;
use crate::event::Event;
use crate::key::Id;
use crate::store::Failure;
use std::collections::HashMap;
use std::rc::Rc;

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
    /// By client: when a waiter's try last failed.
    failed_tries: HashMap<Id, Micros>,
    /// The local count as the last such try left it.
    seen_by_waiters: HashMap<Counter, Rc<Meter>>,
    /// By client: when a settlement last changed the local count.
    settled_at: HashMap<Id, Micros>,
    /// How many resets the local count has had, and the number of each counter's last.
    resets: u64,
    last_resets: HashMap<Counter, u64>,
    /// By ticket, when a waiter's try last failed: the number of resets, and whether it fitted. Its answer may come later.
    at_try: HashMap<u64, (u64, bool)>,
}

impl Outages {
    fn fits(&mut self, check: &Request, now: Millis) -> bool {
        let claims = check.command.claims();
        self.ledger.meters(check, claims).iter().zip(claims).all(|(meter, claim)| meter.fits(claim.cost, now))
    }

    fn reset(&mut self, request: &Request) {
        self.ledger.reset(request);
        self.resets += 1;
        self.last_resets.extend(Counter::cleared_by(request).map(|counter| (counter, self.resets)));
    }

    fn lock(&mut self, key: Id, until: Millis) {
        self.locks.entry(key).and_modify(|end| *end = until.max(*end)).or_insert(until);
    }

    fn show_waiters(&mut self, check: &Request) {
        let meters = self.ledger.meters(check, check.command.claims());
        self.seen_by_waiters.extend(Counter::all(check).zip(meters));
    }

    pub fn note_backlog(&mut self, change: isize, now: Micros) {
        self.pending = self.pending.checked_add_signed(change).unwrap();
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
                Event::Threshold { .. } => self.quotas.told(process),
                Event::Lost { charged, refunded } => self.quotas.warned(process, charged + refunded),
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

    pub(super) fn judge_failure(&mut self, number: usize, failure: Failure) {
        let (job, now) = (&self.jobs[number], self.now.millis());
        let (request, outages) = (&job.request, &mut self.outages[job.process]);
        require!(
            12,
            failure == Failure::Outage || job.was_sent || request.command.is_check(),
            "job {number} is shed: {:?}",
            request.command
        );
        if request.sender == Sender::Line {
            outages.failed_tries.insert(request.id, self.now);
            outages.show_waiters(request);
            let fits = outages.fits(request, now);
            outages.at_try.insert(request.ticket, (outages.resets, fits));
        }
        // If it is refused here, it locks here.
        if let Some(span) = request.lockout().filter(|_| !outages.fits(request, now)) {
            outages.lock(request.id, now + span);
        }
        let is_slow = self.now <= outages.slow_at + SLOWNESS_LASTS;
        match failure {
            Failure::OldRules => {}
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

    /// Whether a try of any waiter for this command's key has failed within the last second.
    pub(super) fn has_just_failed(&self, ticket: usize) -> bool {
        let record = &self.records[ticket];
        self.outages[record.process]
            .failed_tries
            .get(&record.request.id)
            .is_some_and(|at| self.decided_from(ticket) <= *at + SECOND + SLOP)
    }

    fn has_met(&self, ticket: usize, failure: Failure) -> bool {
        self.failure_of(ticket).map_or(self.is_cut_off(ticket), |own| {
            own == failure || matches!(self.records[ticket].kind, Kind::Wait(_))
        })
    }

    pub(super) fn judge_overload(&self, answer: &Answer) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let is_full = self.outages[self.records[ticket].process].pending >= 100_000;
        require!(10, is_full || self.has_met(ticket, Failure::Overload), "{} met no overload", name());
        require!(
            10,
            !answer.yes && [ADVICE, NEVER].contains(&answer.wait()),
            "{} is told {answer:?}",
            name()
        );
    }

    /// The local count includes this process's holds and resets, whether or not Redis is down.
    pub(super) fn mirror(&mut self, process: usize, request: &Request) {
        let (ledger, now) = (&mut self.outages[process].ledger, self.now.millis());
        match request.command {
            Command::Reset(_) => self.outages[process].reset(request),
            Command::Renew => ledger.edit_caps(request, |cap| cap.keep(request.hold, cap.end_of_charge(now))),
            Command::Release => ledger.edit_caps(request, |cap| cap.release(request.hold)),
            _ => {}
        }
    }

    pub(super) fn mirror_hold(&mut self, answer: &Answer) {
        let (record, now) = (&self.records[answer.ticket], self.now.millis());
        let (request, ledger) = (&record.request, &mut self.outages[record.process].ledger);
        if answer.hold != 0 {
            ledger.meters(request, request.command.claims());
            ledger.edit_caps(request, |cap| cap.keep(answer.hold, cap.end_of_charge(now)));
        }
    }

    /// A change that did not reach Redis acts on this process alone.
    pub(super) fn mirror_change(&mut self, &Answer { ticket, .. }: &Answer) {
        let (record, now, has_failed) =
            (&self.records[ticket], self.now.millis(), self.failure_of(ticket).is_some());
        let (process, request) = (record.process, &record.request);
        match &request.command {
            Command::Settle(settlement) if has_failed || settlement.receipt.source.is_outage() => {
                let mut corrections = self.corrections(ticket);
                if has_failed {
                    corrections.iter_mut().for_each(|(surplus, ..)| *surplus = 0);
                }
                settle(&mut self.outages[process].ledger, request, &corrections, now);
                self.outages[process].settled_at.insert(request.id, self.now);
            }
            Command::Block { span, .. } if has_failed => {
                self.knowledge.block_here(process, request.id, self.now + span.micros());
                self.outages[process].lock(request.id, now + *span);
            }
            Command::Reset(_) if has_failed => {
                self.outages[process].reset(request);
                self.knowledge.lift(process, request, self.jobs.len());
            }
            _ => {}
        }
    }

    pub(super) fn judge_fallback(&mut self, answer: &Answer) {
        let (ticket, can_fit) = (answer.ticket, self.can_fit(answer.ticket));
        let on_store_error = self.records[ticket].request.limiter.on_store_error;
        require!(9, self.has_met(ticket, Failure::Outage), "{} met no outage", self.describe(ticket));
        let is_right = match on_store_error {
            OnStoreError::Allow => answer.yes == can_fit,
            OnStoreError::Deny => !answer.yes && answer.wait() == if can_fit { ADVICE } else { NEVER },
            OnStoreError::Local if answer.yes => self.count_locally(answer),
            OnStoreError::Local => self.is_refused_locally(answer),
        };
        require!(10, is_right, "{} gets {answer:?} from {on_store_error:?}", self.describe(ticket));
    }

    /// Charges an admission to the local count. True if it had room there.
    fn count_locally(&mut self, answer: &Answer) -> bool {
        let tried_at = self.fell_back_at(answer.ticket);
        let (record, now) = (&mut self.records[answer.ticket], self.now.millis());
        let (mut request, outages) =
            (Request { hold: answer.hold, ..record.request.clone() }, &mut self.outages[record.process]);
        let (resets, did_fit) = outages.at_try.remove(&(answer.ticket as u64)).unwrap_or((u64::MAX, false));
        // While a waiter's admission is held, a reset or a window's end may wipe its charge.
        let is_wiped = |counter: &Counter| {
            outages.last_resets.get(counter).is_some_and(|last| *last > resets)
                || resets != u64::MAX && answer.tiers[counter.place].ends <= now
        };
        let wiped: Vec<_> = Counter::all(&request).filter(is_wiped).collect();
        if let Command::Acquire(claims, _) = &mut request.command {
            wiped.iter().for_each(|counter| claims[counter.place].cost = 0);
        }
        // Other holds may be confirmed meanwhile, and debts charged.
        let may_have_filled = answer.hold != 0
            || tried_at < self.now && outages.settled_at.get(&request.id).is_some_and(|at| *at >= tried_at);
        let fits = outages.fits(&request, now) || did_fit && may_have_filled;
        if let Command::Acquire(claims, _) = &request.command {
            record.ends = outages.ledger.charge(&request, claims, now);
        }
        if let Kind::Wait(_) = record.kind {
            outages.show_waiters(&request);
        }
        fits
    }

    fn is_refused_locally(&mut self, answer: &Answer) -> bool {
        let decided_from = self.decided_from(answer.ticket).millis();
        let (record, now) = (&self.records[answer.ticket], self.now.millis());
        let kept_back = [0, 1, 2].map(|tier| self.kept_back(record.process, record.request.id, tier));
        let (request, outages) = (&record.request, &mut self.outages[record.process]);
        let (claims, mut meters) =
            (request.command.claims(), outages.ledger.meters(request, request.command.claims()));
        let may_be_full = meters.iter().zip(claims).zip(kept_back).any(|((meter, claim), kept_back)| {
            !meter.fits(claim.cost + kept_back, now)
                && (kept_back > 0 || matches!(record.kind, Kind::Wait(_)))
        });
        if let Kind::Wait(_) = record.kind {
            let seen = Counter::all(request).filter_map(|counter| outages.seen_by_waiters.get(&counter));
            meters = seen.cloned().collect();
        }
        let is_full = meters.iter().zip(claims).any(|(meter, claim)| !meter.fits(claim.cost, decided_from));
        let is_own = meters.iter().zip(&answer.tiers).all(|(meter, tier)| {
            (meter.remaining(decided_from)..=meter.remaining(now)).contains(&tier.remaining)
        });
        let may_start_lock =
            request.policy().lockout > Some(Millis::ZERO) && request.locking != Locking::Never;
        may_be_full
            || outages.locks.get(&request.id).is_some_and(|until| *until > decided_from)
            || is_full && (is_own || may_start_lock || matches!(record.kind, Kind::Wait(_)))
    }
}
