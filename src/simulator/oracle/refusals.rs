//! Every refusal is deserved and has that client's own figures. One that a process knows of stands through an outage.

use super::holds::caps;
use super::ledger::{Counter, Meter};
use super::{Answer, Kind, Oracle, Record, SECOND, SLOP};
use crate::algorithm::Algorithm;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, Request};
use crate::decision::Source;
use crate::decision::{Cause, NEVER};
use crate::key::Id;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

/// What a refusal advises when nobody knows the true wait.
pub const ADVICE: Millis = Millis(1000);

/// The true count as one reply showed it.
#[derive(Debug)]
struct Sight<T> {
    state: T,
    at: Millis,
    received: Micros,
    /// Its process has reset the key since.
    is_lifted: bool,
}

impl<T> Sight<T> {
    /// Redis's clock, as the process can tell it. That is behind by the time that the reply took to come.
    fn time(&self, now: Micros) -> Millis {
        self.at + now.saturating_sub(self.received).millis()
    }
}

/// What replies have told one process of one counter or lock: those of the last seconds, and always the last.
#[derive(Debug)]
struct Sights<T>(VecDeque<Sight<T>>);

impl<T> Default for Sights<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Sights<T> {
    fn add(&mut self, sight: Sight<T>) {
        while self.0.front().is_some_and(|old| old.received + SECOND * 4 < sight.received) {
            self.0.pop_front();
        }
        self.0.push_back(sight);
    }

    /// Newest first. While Redis answers, a reply is trusted for a second. A reset ends that, except for a waiter, whose
    /// try may have run before it.
    fn usable(&self, Trust { from, is_cut_off, is_held }: Trust) -> impl Iterator<Item = &Sight<T>> {
        let recent =
            self.0.iter().rev().take_while(move |sight| is_cut_off || from <= sight.received + SECOND);
        recent.filter(move |sight| is_held || !sight.is_lifted)
    }

    fn lift(&mut self) {
        self.0.iter_mut().for_each(|sight| sight.is_lifted = true);
    }
}

/// Which replies an answer may rest on.
#[derive(Clone, Copy)]
struct Trust {
    from: Micros,
    is_cut_off: bool,
    is_held: bool,
}

#[derive(Default)]
struct KnownCounter {
    sights: Sights<Rc<Meter>>,
    /// A cost that Redis refused, and the count then.
    refusal: Option<(u64, Rc<Meter>)>,
    /// When the process learnt of that.
    refused_at: Micros,
    /// Jobs before this number were submitted before the process's last reset.
    reset_at: usize,
}

#[derive(Default)]
struct KnownLock {
    sights: Sights<Millis>,
    /// When the lock ends, as Redis last told.
    until: Millis,
    /// When the process learnt of that end.
    learnt_at: Micros,
    /// When a block ends that could not reach Redis, on the process's clock.
    blocked_until: Micros,
    reset_at: usize,
}

/// By process.
#[derive(Default)]
pub struct Knowledge {
    counters: HashMap<(usize, Counter), KnownCounter>,
    locks: HashMap<(usize, Id), KnownLock>,
}

impl Knowledge {
    /// A reset lifts what its own process knows at once, even if it never reaches Redis.
    pub fn lift(&mut self, process: usize, reset: &Request, next_job: usize) {
        for counter in Counter::cleared_by(reset) {
            let known = self.counters.entry((process, counter)).or_default();
            known.sights.lift();
            (known.refusal, known.reset_at) = (None, next_job);
        }
        if reset.parts.is_none() {
            let lock = self.locks.entry((process, reset.id)).or_default();
            lock.sights.lift();
            (lock.until, lock.blocked_until, lock.reset_at) = (Millis::ZERO, Micros::ZERO, next_job);
        }
    }

    pub fn has_full_part(&self, process: usize, check: &Request) -> bool {
        Counter::all(check).filter(|counter| counter.part.is_some()).any(|counter| {
            let last = self.counters.get(&(process, counter)).and_then(|known| known.sights.0.back());
            last.is_some_and(|last| !last.state.fits(check.command.claims()[counter.place].cost, last.at))
        })
    }

    pub fn block_here(&mut self, process: usize, key: Id, until: Micros) {
        let lock = self.locks.entry((process, key)).or_default();
        lock.blocked_until = lock.blocked_until.max(until);
    }
}

impl Oracle {
    /// A reply has reached its process.
    pub(super) fn learn(&mut self, number: usize, received: Micros) {
        let (job, known) = (&self.jobs[number], &mut self.knowledge);
        let (request, run) = (&job.request, job.run.as_ref().expect("a job that has a reply has run"));
        match &request.command {
            Command::Reset(_) => return known.lift(job.process, request, self.jobs.len()),
            // The reply does not say what the count now is.
            Command::Settle(_) if run.yes => {
                for counter in Counter::all(request) {
                    known.counters.entry((job.process, counter)).or_default().refusal = None;
                }
                return;
            }
            _ if run.meters.is_empty() => return,
            _ => {}
        }
        for ((counter, meter), claim) in Counter::all(request).zip(&run.meters).zip(request.command.claims())
        {
            let known = known.counters.entry((job.process, counter)).or_default();
            known.sights.add(Sight { state: meter.clone(), at: run.at, received, is_lifted: false });
            // A reply about a log tells the wait of its own cost only.
            let is_log = request.policy().tiers[counter.place].algorithm == Algorithm::SlidingLog;
            known.refusal.take_if(|(cost, _)| meter.fits(*cost, run.at) || is_log);
            let is_refusal = !run.yes && !meter.fits(claim.cost, run.at) && claim.cost <= meter.capacity;
            if is_refusal && job.command.is_some() && !meter.is_cap() && number >= known.reset_at {
                (known.refusal, known.refused_at) = (Some((claim.cost, meter.clone())), self.now);
            }
        }
        if request.policy().lockout.is_some() {
            let lock = known.locks.entry((job.process, request.id)).or_default();
            lock.sights.add(Sight { state: run.locked_until, at: run.at, received, is_lifted: false });
            if number >= lock.reset_at && (job.command.is_some() || run.locked_until < lock.until) {
                (lock.until, lock.learnt_at) = (run.locked_until, self.now);
            }
        }
    }

    /// A refusal that is sure to start a lock tells of it at once. This is that lock's length, if there may be one.
    fn promised_lock(&self, answer: &Answer) -> Option<Millis> {
        let request = &self.records[answer.ticket].request;
        let is_over = matches!(answer.cause, Some(Cause::Rate(_) | Cause::Slot(_)))
            && request.locking != Locking::Never;
        request.policy().lockout.filter(|span| {
            is_over && answer.tiers.iter().all(|tier| tier.remaining == 0 && tier.wait >= *span)
        })
    }

    /// Redis has lost holds, and this process's own fill a cap.
    fn has_filled_a_cap(&self, answer: &Answer) -> bool {
        let Record { process, request, .. } = &self.records[answer.ticket];
        let is_full = |cap: Counter| {
            let own = self.holds.count(*process, cap) + self.kept_back(*process, request.id, cap.place);
            own >= request.command.claims()[cap.place].max
        };
        matches!(answer.cause, Some(Cause::Slot(_))) && caps(request).any(is_full)
    }

    /// An answer from Redis says what the true count said when the check ran.
    pub(super) fn judge_reply(&self, answer: &Answer) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let run = self.job_of(ticket).and_then(|job| job.run.as_ref());
        let Some(run) = run.filter(|run| run.yes == answer.yes) else {
            return require!(
                3,
                self.has_filled_a_cap(answer),
                "{} got an answer that no server gave",
                name()
            );
        };
        let request = &self.records[ticket].request;
        let lock =
            run.locked_until.saturating_sub(run.at).max(self.promised_lock(answer).unwrap_or_default());
        let tiers = || run.meters.iter().zip(request.command.claims());
        for ((meter, _), figures) in tiers().zip(&answer.tiers) {
            let remaining = if lock > Millis::ZERO { 0 } else { meter.remaining(run.at) };
            let is_own = (figures.limit, figures.remaining) == (meter.capacity, remaining);
            require!(10, is_own, "{} is told {figures:?} of {meter:?}", name());
        }
        let (Some(cause), wait) = (answer.cause, answer.wait()) else { return };
        let is_cause = match cause {
            Cause::Rate(tier) | Cause::Slot(tier) => {
                let meter = &run.meters[tier];
                !meter.fits(request.command.claims()[tier].cost, run.at)
                    && meter.is_cap() == (cause == Cause::Slot(tier))
            }
            Cause::Lock => lock > Millis::ZERO,
            Cause::Shares => request.limiter.leases,
            _ => false,
        };
        require!(10, is_cause, "{} is refused for {cause:?} by {:?}", name(), run.meters);
        let fits_after = |wait: Millis| {
            let has_room = |meter: &Meter, cost| match meter.is_cap() {
                true => wait >= ADVICE || meter.fits(cost, run.at),
                false => meter.fits(cost, run.at + wait),
            };
            wait >= lock && tiers().all(|(meter, claim)| has_room(meter, claim.cost))
        };
        if !self.can_fit(ticket) {
            require!(10, wait == NEVER, "{} can never fit, and is told {wait:?}", name());
        } else if cause == Cause::Shares
            || run.is_due_to_shares
                && run.locked_until <= run.at
                && self.kept_back(self.records[ticket].process, request.id, 0) == 0
        {
            require!(
                10,
                wait <= ADVICE && lock == Millis::ZERO,
                "{} is refused for shares, and told {wait:?}",
                name()
            );
        } else {
            let is_exact =
                wait > Millis::ZERO && wait != NEVER && fits_after(wait) && !fits_after(wait - Millis(1));
            require!(10, is_exact, "{} is told {wait:?} at {:?} by {:?}", name(), run.at, run.meters);
        }
    }

    /// The replies that an answer may rest on. They are at most a second old, unless Redis has just failed the check.
    fn sights(&self, ticket: usize, counter: Counter) -> impl Iterator<Item = &Sight<Rc<Meter>>> {
        let known = self.knowledge.counters.get(&(self.records[ticket].process, counter));
        known.into_iter().flat_map(move |known| known.sights.usable(self.trust(ticket)))
    }

    fn trust(&self, ticket: usize) -> Trust {
        let from = self.decided_from(ticket);
        Trust {
            from,
            is_cut_off: self.is_cut_off(ticket),
            is_held: matches!(self.records[ticket].kind, Kind::Wait(_)),
        }
    }

    /// Redis has failed this check, a block of its key, or the try of another waiter whose outcome it may be given.
    pub(super) fn is_cut_off(&self, ticket: usize) -> bool {
        let record = &self.records[ticket];
        let lock = self.knowledge.locks.get(&(record.process, record.request.id));
        self.failure_of(ticket).is_some()
            || lock.is_some_and(|lock| lock.blocked_until + SECOND > self.now)
            || matches!(record.kind, Kind::Wait(_)) && self.has_just_failed(ticket)
    }

    /// The earliest that the process can take Redis's clock to be, from any of the replies that an answer may rest on.
    fn earliest_time(&self, ticket: usize) -> Millis {
        let Record { process, request, .. } = &self.records[ticket];
        // A reset lifts a reply's count, and leaves what it told of the time.
        let (from, trust) = (self.decided_from(ticket), Trust { is_held: true, ..self.trust(ticket) });
        let known =
            Counter::all(request).filter_map(|counter| self.knowledge.counters.get(&(*process, counter)));
        let sights = known.flat_map(|known| known.sights.usable(trust));
        sights.map(|sight| sight.time(from)).fold(from.millis() + self.skew, Millis::min) - Millis(1)
    }

    fn is_known_locked(&self, ticket: usize, after: Millis) -> bool {
        let (record, from) = (&self.records[ticket], self.decided_from(ticket));
        self.knowledge.locks.get(&(record.process, record.request.id)).is_some_and(|lock| {
            lock.blocked_until + SLOP > from + after.micros()
                || lock
                    .sights
                    .usable(self.trust(ticket))
                    .any(|sight| sight.state + Millis(1) > sight.time(from) + after)
        })
    }

    fn is_known_refused(&self, ticket: usize, after: Millis) -> bool {
        let (request, from) = (&self.records[ticket].request, self.decided_from(ticket));
        let refuses = |time: &dyn Fn(&Sight<Rc<Meter>>) -> Millis| {
            Counter::all(request).zip(request.command.claims()).any(|(counter, claim)| {
                self.sights(ticket, counter).any(|sight| match sight.state.is_cap() {
                    true => after < ADVICE && !sight.state.fits(claim.cost, sight.at),
                    false => !sight.state.fits(claim.cost, time(sight) + after),
                })
            })
        };
        self.is_known_locked(ticket, after) || refuses(&|sight| sight.time(from)) || {
            let earliest = self.earliest_time(ticket);
            refuses(&|_| earliest)
        }
    }

    /// A refusal from memory rests on replies about that very client and part.
    pub(super) fn judge_remembered(&self, answer: &Answer) {
        let (ticket, wait, name) = (answer.ticket, answer.wait(), || self.describe(answer.ticket));
        let promised_lock = self.promised_lock(answer);
        let is_advice = match answer.cause {
            Some(Cause::Turn(_)) => self.has_met_a_turn(ticket),
            _ => self.has_filled_a_cap(answer),
        };
        let is_deserved = !answer.yes
            && (is_advice || !self.can_fit(ticket) || self.is_known_refused(ticket, Millis::ZERO));
        require!(10, is_deserved, "{} is refused from memory without cause: {answer:?}", name());
        let is_true = match self.can_fit(ticket) {
            false => wait == NEVER,
            true if is_advice && wait == ADVICE || promised_lock == Some(wait) => true,
            true if self.is_cut_off(ticket)
                && self.records[ticket]
                    .request
                    .policy()
                    .tiers
                    .iter()
                    .any(|tier| tier.algorithm == Algorithm::SlidingLog && wait <= tier.window) =>
            {
                wait > Millis::ZERO
            }
            true => wait > Millis::ZERO && wait != NEVER && self.is_known_refused(ticket, wait - Millis(1)),
        };
        require!(10, is_true || !is_deserved, "{} is told from memory to wait {wait:?}: {answer:?}", name());
        if promised_lock.is_none() && !self.has_filled_a_cap(answer) {
            self.require_own_figures(answer);
        }
    }

    /// It had room, so it stood behind another waiter, or was refused within the last second.
    pub(super) fn judge_place_in_line(&self, answer: &Answer, was_behind: bool) {
        let (ticket, request) = (answer.ticket, &self.records[answer.ticket].request);
        let was_refused = Counter::all(request).zip(request.command.claims()).any(|(counter, claim)| {
            self.sights(ticket, counter).any(|sight| !sight.state.fits(claim.cost, sight.at))
        });
        let is_deserved =
            was_behind || was_refused || self.has_met_a_turn(ticket) || self.has_just_failed(ticket);
        require!(10, is_deserved, "{} is refused for its place behind nobody", self.describe(ticket));
        if answer.source != Some(Source::Outage) {
            self.require_own_figures(answer);
        }
    }

    /// No tier shows less left than a reply has shown for that client and part.
    fn require_own_figures(&self, answer: &Answer) {
        let ticket = answer.ticket;
        for (counter, figures) in Counter::all(&self.records[ticket].request).zip(&answer.tiers) {
            let is_own = figures.remaining == figures.limit
                || self.is_known_locked(ticket, Millis::ZERO)
                || self
                    .sights(ticket, counter)
                    .any(|sight| sight.state.remaining(sight.at) <= figures.remaining);
            require!(
                10,
                is_own,
                "{} is told {figures:?}, which is not its own: {answer:?}",
                self.describe(ticket)
            );
        }
    }

    pub(super) fn require_no_known_refusal(&self, answer: &Answer) {
        let (record, soon) = (&self.records[answer.ticket], self.time() + Millis(1));
        let (request, known) = (&record.request, &self.knowledge);
        let decided_at = self.fell_back_at(answer.ticket);
        let lock = known.locks.get(&(record.process, request.id));
        let is_locked = lock.is_some_and(|lock| lock.until > soon && lock.learnt_at <= decided_at);
        let is_refused = Counter::all(request).zip(request.command.claims()).any(|(counter, claim)| {
            let Some(KnownCounter { refusal: Some((cost, then)), refused_at, sights, .. }) =
                known.counters.get(&(record.process, counter))
            else {
                return false;
            };
            claim.cost >= *cost
                && *refused_at <= decided_at
                && !then.fits(*cost, soon)
                && sights.0.back().is_some_and(|last| !last.state.fits(*cost, soon))
        });
        require!(
            4,
            !(answer.yes && (is_locked || is_refused)),
            "{} lifts a known refusal",
            self.describe(answer.ticket)
        );
    }
}
