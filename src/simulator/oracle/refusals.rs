//! Every refusal is deserved and has that client's own figures. One that a process knows of stands through an outage.

use super::ledger::{Counter, Meter};
use super::{Answer, Oracle, SECOND};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::decision::NEVER;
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
}

impl<T> Sight<T> {
    /// Redis's clock, as the process can tell it. That is behind by the time that the reply took to come.
    fn time(&self, now: Micros) -> Millis {
        self.at + (now - self.received).millis()
    }
}

/// What replies have told one process of one counter or lock: those of the last second, and always the last.
#[derive(Debug)]
struct Sights<T>(VecDeque<Sight<T>>);

impl<T> Default for Sights<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Sights<T> {
    fn add(&mut self, sight: Sight<T>) {
        while self.0.front().is_some_and(|old| old.received + SECOND < sight.received) {
            self.0.pop_front();
        }
        self.0.push_back(sight);
    }

    /// Newest first. While Redis answers, a reply is trusted for a second.
    fn usable(&self, now: Micros, is_cut_off: bool) -> impl Iterator<Item = &Sight<T>> {
        self.0.iter().rev().take_while(move |sight| is_cut_off || now <= sight.received + SECOND)
    }
}

#[derive(Default)]
struct KnownCounter {
    sights: Sights<Rc<Meter>>,
    /// A cost that Redis refused, and the count then.
    refusal: Option<(u64, Rc<Meter>)>,
    /// Jobs before this number were submitted before the process's last reset.
    reset_at: usize,
}

#[derive(Default)]
struct KnownLock {
    sights: Sights<Millis>,
    /// When the lock ends, as Redis last told.
    until: Millis,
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
            self.counters
                .insert((process, counter), KnownCounter { reset_at: next_job, ..Default::default() });
        }
        if reset.parts.is_none() {
            self.locks.insert((process, reset.id), KnownLock { reset_at: next_job, ..Default::default() });
        }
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
            Command::Reset { .. } => return known.lift(job.process, request, self.jobs.len()),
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
            known.sights.add(Sight { state: meter.clone(), at: run.at, received });
            known.refusal.take_if(|(cost, _)| meter.fits(*cost, run.at));
            let is_refusal = !run.yes && !meter.fits(claim.cost, run.at) && claim.cost <= meter.capacity;
            if is_refusal && job.command.is_some() && !meter.is_cap() && number >= known.reset_at {
                known.refusal = Some((claim.cost, meter.clone()));
            }
        }
        if request.policy().lockout.is_some() {
            let lock = known.locks.entry((job.process, request.id)).or_default();
            lock.sights.add(Sight { state: run.locked_until, at: run.at, received });
            if number >= lock.reset_at && (job.command.is_some() || run.locked_until < lock.until) {
                lock.until = run.locked_until;
            }
        }
    }

    /// An answer from Redis says what the true count said when the check ran.
    pub(super) fn judge_reply(&self, answer: &Answer) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let run = self.job_of(ticket).and_then(|job| job.run.as_ref()).filter(|run| run.yes == answer.yes);
        let Some(run) = run else {
            return require!(3, false, "{} got an answer that no server gave", name());
        };
        let (request, lock) = (&self.records[ticket].request, run.locked_until.saturating_sub(run.at));
        let tiers = || run.meters.iter().zip(request.command.claims());
        for ((meter, _), figures) in tiers().zip(&answer.tiers) {
            let remaining = if lock > Millis::ZERO { 0 } else { meter.remaining(run.at) };
            let is_own = (figures.limit, figures.remaining) == (meter.capacity, remaining);
            require!(10, is_own, "{} is told {figures:?} of {meter:?}", name());
        }
        if answer.yes {
            return;
        }
        let wait = answer.wait();
        let fits_after = |wait: Millis| {
            let has_room = |meter: &Meter, cost| match meter.is_cap() {
                true => wait >= ADVICE || meter.fits(cost, run.at),
                false => meter.fits(cost, run.at + wait),
            };
            wait >= lock && tiers().all(|(meter, claim)| has_room(meter, claim.cost))
        };
        require!(10, !fits_after(Millis::ZERO), "{} is refused with room for it", name());
        if tiers().any(|(meter, claim)| claim.cost > meter.capacity) {
            require!(10, wait == NEVER, "{} can never fit, and is told {wait:?}", name());
        } else if run.is_due_to_shares && lock == Millis::ZERO {
            require!(10, wait <= ADVICE, "{} is refused for shares, and told {wait:?}", name());
        } else {
            let is_exact =
                wait > Millis::ZERO && wait != NEVER && fits_after(wait) && !fits_after(wait - Millis(1));
            require!(10, is_exact, "{} is told {wait:?} at {:?} by {:?}", name(), run.at, run.meters);
        }
    }

    /// A refusal from memory rests on a reply about that very client and part. The reply is at most a second old, unless
    /// Redis has just failed the check.
    pub(super) fn judge_remembered(&self, answer: &Answer) {
        let (ticket, now, name) = (answer.ticket, self.now, || self.describe(answer.ticket));
        let (record, is_cut_off) = (&self.records[ticket], self.failure_of(ticket).is_some());
        let (request, claims) = (&record.request, record.request.command.claims());
        require!(3, !answer.yes, "{} is admitted by the cache", name());
        let is_locked_after = |wait: Millis| {
            self.knowledge.locks.get(&(record.process, request.id)).is_some_and(|lock| {
                lock.blocked_until + Millis(1).micros() > now + wait.micros()
                    || lock.sights.usable(now, is_cut_off).any(|sight| sight.state > sight.time(now) + wait)
            })
        };
        let sights = |counter| {
            let known = self.knowledge.counters.get(&(record.process, counter));
            known.into_iter().flat_map(|known| known.sights.usable(now, is_cut_off))
        };
        let is_refused_after = |wait: Millis| {
            is_locked_after(wait)
                || Counter::all(request).any(|counter| {
                    sights(counter)
                        .any(|sight| !sight.state.fits(claims[counter.place].cost, sight.time(now) + wait))
                })
        };
        require!(10, is_refused_after(Millis::ZERO), "{} is refused from memory without cause", name());
        let wait = answer.wait();
        let is_true = match request.policy().terms(claims).any(|terms| terms.cost > terms.capacity) {
            true => wait == NEVER,
            false => wait > Millis::ZERO && wait != NEVER && is_refused_after(wait - Millis(1)),
        };
        require!(10, is_true, "{} is told from memory to wait {wait:?}", name());
        for (counter, figures) in Counter::all(request).zip(&answer.tiers) {
            let is_own = figures.remaining == figures.limit
                || is_locked_after(Millis::ZERO)
                || sights(counter).any(|sight| sight.state.remaining(sight.at) <= figures.remaining);
            require!(10, is_own, "{} is told {figures:?}, which is not its own", name());
        }
    }

    pub(super) fn require_no_known_refusal(&self, answer: &Answer) {
        let (record, soon) = (&self.records[answer.ticket], self.time() + Millis(1));
        let (request, known) = (&record.request, &self.knowledge);
        let is_locked = known.locks.get(&(record.process, request.id)).is_some_and(|lock| lock.until > soon);
        let is_refused = Counter::all(request).zip(request.command.claims()).any(|(counter, claim)| {
            let Some(KnownCounter { refusal: Some((cost, then)), sights, .. }) =
                known.counters.get(&(record.process, counter))
            else {
                return false;
            };
            claim.cost >= *cost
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
