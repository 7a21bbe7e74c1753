//! What a process decides without Redis, and whether it had cause to.

use super::counts::{Correction, CounterId, Gauge, TrueCounts};
use super::refusals::ADVICE;
use super::{Answered, Asked, Oracle, SECOND, SLOP, Trip, can_fit, terms_of};
use crate::algorithm::Terms;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, OnStoreError, Purpose, Sender};
use crate::decision::{Cause, NEVER};
use crate::engine::MAX_PENDING;
use crate::event::Event;
use crate::store::Failure;
use hashbrown::HashMap;
use std::collections::VecDeque;
use std::rc::Rc;

/// Lateness is reported at most this often, so one report covers this long.
const LATENESS_COVERS: Micros = Micros(60_000_000);
/// With fewer jobs pending than this, only a slow server explains an overload.
const BACKLOG: usize = 64;
/// How long a slow reply may shape what a process expects of the next.
const SLOWNESS_LASTS: Micros = Micros(6_000_000);

/// Each with its time, oldest first.
type Seen = VecDeque<(Micros, Rc<Gauge>)>;

/// One process's.
#[derive(Default)]
pub struct Outages {
    /// How many it has been warned of, and not of their end.
    open: usize,
    /// One has ended in the present call, whose checks may have failed before that.
    has_just_ended: bool,
    late_at: Option<Micros>,
    pending: usize,
    backlog_at: Micros,
    /// When a reply last took a third of the timeout or more.
    slow_at: Micros,
    /// What `"local"` counts, on the process's clock. A key's lock is the latest that one which began here can end.
    pub counts: TrueCounts,
    /// By key: when a waiter's try last failed.
    failed_tries: HashMap<CounterId, Micros>,
    /// By key and counter: the local count as each such try of the last second left it. Waiters who give up get their figures from one.
    seen_by_waiters: HashMap<(CounterId, CounterId), Seen>,
}

impl Outages {
    pub fn take_events(&mut self, events: &[Event], now: Micros) {
        self.has_just_ended = false;
        for event in events {
            match event {
                Event::Down(_) => self.open += 1,
                Event::Up { .. } => (self.open, self.has_just_ended) = (self.open - 1, true),
                Event::Late { .. } => self.late_at = Some(now),
                _ => {}
            }
        }
    }

    /// Whether checks may have been queued, for their number or for a slow server.
    pub fn had_backlog_since(&self, time: Micros) -> bool {
        self.backlog_at >= time || time <= self.slow_at + SLOWNESS_LASTS
    }

    fn add_pending(&mut self, change: isize, now: Micros) {
        self.pending = self.pending.saturating_add_signed(change);
        if self.pending >= BACKLOG {
            self.backlog_at = now;
        }
    }

    fn lock(&mut self, key: CounterId, until: Millis) {
        let lock = self.counts.edit(key);
        lock.locked_until = lock.locked_until.max(until);
    }

    fn show_waiters(&mut self, job: &Trip, now: Micros) {
        for (counter, gauge) in job.reached.all().zip(self.counts.copy(&job.reached)) {
            let seen = self.seen_by_waiters.entry((job.reached.key, counter)).or_default();
            while seen.pop_front_if(|(at, _)| *at + SECOND < now).is_some() {}
            seen.push_back((now, gauge));
        }
    }
}

impl Oracle {
    /// A reply, to a probe too, has reached a process after this long.
    pub fn measured(&mut self, process: usize, round_trip: Micros) {
        if round_trip * 3 >= self.timeout {
            self.outages[process].slow_at = self.now;
        }
    }

    /// The local count includes this process's holds and resets, whether or not Redis is down.
    pub(super) fn local_submitted(&mut self, number: usize) {
        let Trip { process, request, reached, .. } = &self.jobs[number];
        self.outages[*process].add_pending(1, self.now);
        self.outages[*process].counts.change(reached, request, self.now.millis());
    }

    pub(super) fn local_finished(&mut self, number: usize, outcome: Result<(), Failure>) {
        let job = &self.jobs[number];
        let outages = &mut self.outages[job.process];
        outages.add_pending(-1, self.now);
        match outcome {
            Ok(()) | Err(Failure::OldRules | Failure::OldStamp) => return,
            Err(Failure::Overload) => {
                require!(
                    12,
                    job.sent > 0 || job.request.command.is_check(),
                    "job {number} is shed, and is no check"
                );
                require!(
                    10,
                    outages.had_backlog_since(job.submitted_at),
                    "job {number} is shed with no backlog"
                )
            }
            // A report of lateness covers only jobs that ran out of time.
            Err(Failure::Outage) => {
                let is_late = self.now <= outages.slow_at + SLOWNESS_LASTS
                    || (self.now - job.submitted_at) * 2 >= self.timeout;
                let is_reported = outages.open > 0
                    || outages.has_just_ended
                    || is_late && outages.late_at.is_some_and(|at| self.now < at + LATENESS_COVERS);
                require!(9, is_reported, "job {number} fails, and nothing was reported");
            }
        }
        self.act_locally(number);
    }

    /// What did not reach Redis acts on this process alone.
    fn act_locally(&mut self, number: usize) {
        let (job @ Trip { process, request, reached, .. }, now) = (&self.jobs[number], self.now.millis());
        let outages = &mut self.outages[*process];
        if request.sender == Sender::Line {
            outages.failed_tries.insert(reached.key, self.now);
            outages.show_waiters(job, self.now);
        }
        if let Some(lockout) =
            request.lockout().filter(|_| !outages.counts.fits(reached, &terms_of(request), now))
        {
            outages.lock(reached.key, now + lockout.length_after(u8::MAX));
        }
        match &request.command {
            Command::Block { span, .. } => {
                outages.lock(reached.key, now + *span);
                self.knowledge.block_here(*process, reached.key, self.now + span.micros());
            }
            Command::Reset(_) => {
                outages.counts.change(reached, request, now);
                reached.cleared_by(request).for_each(|counter| self.knowledge.lift(*process, counter));
            }
            // A refund is lost.
            Command::Settle(settlement) if !matches!(settlement.purpose, Purpose::Late | Purpose::Repair) => {
                let mut corrections = self.corrections_by(number);
                corrections.iter_mut().for_each(|correction| correction.units = correction.units.max(0));
                self.outages[*process].counts.correct(reached, &corrections, now);
            }
            _ => {}
        }
    }

    /// A period takes a refund at once, whatever becomes of its job.
    pub(super) fn refund_periods_locally(&mut self, ticket: usize) {
        let Asked { process, request, reached, corrections, .. } = &self.commands[ticket];
        let of_period = |(tier, each): (usize, &Correction)| {
            request.quota(tier).map_or_else(Correction::default, |_| *each)
        };
        let corrections: Vec<_> = corrections.iter().enumerate().map(of_period).collect();
        self.outages[*process].counts.correct(reached, &corrections, self.now.millis());
    }

    /// A decision that an outage made is settled in its process.
    pub(super) fn settle_locally(&mut self, answer: &Answered) {
        let Asked { process, request, reached, corrections, .. } = &self.commands[answer.ticket];
        let locally = |(tier, (each, terms)): (usize, (&Correction, &Terms))| {
            // What `"allow"` admits is not counted here, so it has nothing to give back. A period has it in its account.
            let is_counted =
                request.limiter.on_store_error == OnStoreError::Local || request.quota(tier).is_some();
            Correction {
                max: terms.max,
                units: if is_counted { each.units } else { each.units.max(0) },
                ..*each
            }
        };
        let corrections: Vec<_> = corrections.iter().zip(&answer.terms).enumerate().map(locally).collect();
        self.outages[*process].counts.correct(reached, &corrections, self.now.millis());
    }

    /// Whether a try of any waiter for this command's key has failed within the last second.
    pub(super) fn has_just_failed(&self, ticket: usize) -> bool {
        let command = &self.commands[ticket];
        let failed_at = self.outages[command.process].failed_tries.get(&command.reached.key);
        command.is_waiter() && failed_at.is_some_and(|at| self.now <= *at + SECOND + SLOP)
    }

    fn has_met(&self, ticket: usize, failure: Failure) -> bool {
        self.failure_of(ticket) == Some(failure) || self.has_just_failed(ticket)
    }

    pub(super) fn judge_overload(&self, answer: &Answered) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let is_full = self.outages[self.commands[ticket].process].pending >= MAX_PENDING;
        require!(10, is_full || self.has_met(ticket, Failure::Overload), "{} met no overload", name());
        require!(10, !answer.yes && [ADVICE, NEVER].contains(&answer.wait()), "{} gets {answer:?}", name());
    }

    pub(super) fn judge_fallback(&mut self, answer: &Answered) {
        let (ticket, can_fit) = (answer.ticket, can_fit(&answer.terms));
        let on_store_error = self.commands[ticket].request.limiter.on_store_error;
        self.require_no_known_refusal(answer);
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
    fn count_locally(&mut self, answer: &Answered) -> bool {
        let (command, now) = (&mut self.commands[answer.ticket], self.now.millis());
        let outages = &mut self.outages[command.process];
        // With another anchor, only the process knows which period it counts in. After a loss it may bill less.
        for counter in &command.reached.tiers {
            if self
                .accounts
                .get(counter)
                .is_some_and(|history| history.has_other_anchors || !history.losses.is_empty())
            {
                outages.counts.edit(*counter).set_period(now, 0);
            }
        }
        let fits = outages.counts.fits(&command.reached, &answer.terms, now);
        if command.is_acquire() {
            command.ends = outages.counts.charge(&command.reached, &answer.terms, answer.hold, now);
        }
        if let Some(job) = command.job.filter(|_| command.is_waiter()) {
            outages.show_waiters(&self.jobs[job], self.now);
        }
        fits
    }

    fn is_refused_locally(&self, answer: &Answered) -> bool {
        let (command, now) = (&self.commands[answer.ticket], self.now.millis());
        let (request, outages) = (&command.request, &self.outages[command.process]);
        let (key, tiers) = (command.reached.key, || command.reached.tiers.iter().zip(&answer.terms));
        let seen = |counter: CounterId| {
            let seen = outages.seen_by_waiters.get(&(key, counter)).filter(|_| command.is_waiter());
            seen.into_iter().flatten().map(|(_, gauge)| gauge)
        };
        let is_locked = seen(key).chain([outages.counts.get(key)]).any(|lock| lock.locked_until > now);
        let was_full = tiers().any(|(&counter, &terms)| seen(counter).any(|seen| !seen.fits(terms, now)));
        let is_own = tiers().zip(&answer.tiers).all(|((&counter, &terms), figures)| {
            outages.counts.get(counter).is_period()
                || outages
                    .counts
                    .get(counter)
                    .remaining(terms, now)
                    .saturating_sub(terms.capacity - figures.limit)
                    == figures.remaining
        });
        let may_start_lock =
            request.policy().automatic_lockout().is_some() && request.locking.on_refusal() == OnRefusal::Lock;
        // A period may hold more than the local count has, and so may have started a lock.
        let is_by_period = request
            .periods()
            .any(|tier| answer.tiers[tier].wait > Millis::ZERO || answer.cause == Some(Cause::Lock));
        is_locked
            || is_by_period
            || was_full
            || !outages.counts.fits(&command.reached, &answer.terms, now) && (is_own || may_start_lock)
    }
}
