//! Every refusal is deserved and has that client's own figures. One that a process knows of stands through an outage.

use super::counts::{CounterId, Gauge};
use super::{Answered, Asked, ByCounter, Oracle, SECOND, SLOP, Trip, can_fit, terms_of};
use crate::algorithm::{Algorithm, Terms};
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Request};
use crate::decision::{Cause, NEVER, Source};
use std::collections::VecDeque;
use std::rc::Rc;

/// What a refusal advises when nobody knows the true wait.
pub const ADVICE: Millis = Millis(1000);
/// A process may go by any reply of the last second, and in an outage by the last few.
const SIGHTS_LAST: Micros = Micros(4_000_000);

/// The true count as one reply showed it.
struct Sight {
    gauge: Rc<Gauge>,
    at: Millis,
    received: Micros,
}

impl Sight {
    /// Redis's clock, as the process can tell it. That is behind by the time that the reply took to come.
    fn time(&self, now: Micros) -> Millis {
        self.at + (now - self.received).millis()
    }
}

/// What replies have shown one process of one counter or lock.
#[derive(Default)]
struct Learnt {
    /// Since the process last reset it. The latest always stays.
    sights: VecDeque<Sight>,
    /// What Redis refused, and the count or the lock then.
    refusal: Option<(Terms, Rc<Gauge>)>,
    refused_at: Micros,
    /// When a block ends that could not reach Redis, on the process's clock.
    blocked_until: Micros,
}

#[derive(Default)]
pub struct Knowledge(ByCounter<Learnt>);

impl Knowledge {
    pub fn lift(&mut self, process: usize, counter: CounterId) {
        self.0.remove(&(process, counter));
    }

    pub fn forget_refusal(&mut self, process: usize, counter: CounterId) {
        self.0.entry((process, counter)).and_modify(|known| known.refusal = None);
    }

    /// The process has used its share or sent it back. If Redis has just refused a check, that is the process's answer to it:
    /// the client has not been refused.
    pub fn overrule_refusal(&mut self, process: usize, counter: CounterId, now: Micros) {
        if let Some(known) = self.0.get_mut(&(process, counter)).filter(|known| known.refused_at == now) {
            known.refusal = None;
        }
    }

    pub fn block_here(&mut self, process: usize, key: CounterId, until: Micros) {
        let known = self.0.entry((process, key)).or_default();
        known.blocked_until = known.blocked_until.max(until);
    }

    /// An override may have lowered its `max` to `lowest`.
    pub(super) fn has_full_part(&self, command: &Asked, lowest: u64) -> bool {
        command.reached.tiers.iter().zip(terms_of(&command.request)).any(|(&counter, terms)| {
            let terms = Terms { capacity: terms.capacity.min(lowest), ..terms };
            let last = self.0.get(&(command.process, counter)).and_then(|known| known.sights.back());
            last.is_some_and(|last| last.gauge.is_part && !last.gauge.fits(terms, last.at))
        })
    }
}

/// What a caller is shown as the limit and what is left of it. Those leave out a period's overage.
fn shown(request: &Request, place: usize, terms: Terms, remaining: u64) -> (u64, u64) {
    let overage = request.quota(place).map_or(0, |quota| quota.overage);
    (terms.capacity - overage, remaining.saturating_sub(overage))
}

impl Oracle {
    /// A reply has reached its process.
    pub(super) fn learn(&mut self, number: usize) {
        let job @ Trip { process, request, reached, .. } = &self.jobs[number];
        let (ran, terms) = (job.ran.as_ref().expect("a job that has a reply has run"), terms_of(request));
        match &request.command {
            Command::Reset(_) => {
                reached.cleared_by(request).for_each(|counter| self.knowledge.lift(*process, counter))
            }
            // The reply does not say what the count now is.
            Command::Settle(_) if ran.yes => {
                reached.tiers.iter().for_each(|&counter| self.knowledge.forget_refusal(*process, counter))
            }
            Command::Usage { .. }
            | Command::Place(_)
            | Command::Settle(_)
            | Command::Renew
            | Command::Release => {}
            _ => {
                for (place, (counter, gauge)) in reached.all().zip(&ran.after).enumerate() {
                    let may_refuse = job.command.is_some()
                        && !self.is_disturbed(counter)
                        && !self.is_reset_since(*process, counter, number);
                    let known = self.knowledge.0.entry((*process, counter)).or_default();
                    while known.sights.pop_front_if(|old| old.received + SIGHTS_LAST < self.now).is_some() {}
                    known.sights.push_back(Sight { gauge: gauge.clone(), at: ran.at, received: self.now });
                    let is_refusal = match terms.get(place) {
                        Some(&terms) => {
                            // A reply about a log tells the wait of its own cost only.
                            let is_log = gauge.algorithm == Algorithm::SlidingLog;
                            known.refusal.take_if(|(refused, _)| gauge.fits(*refused, ran.at) || is_log);
                            !ran.yes && !gauge.fits(terms, ran.at) && can_fit(&[terms]) && !gauge.is_cap()
                        }
                        None => {
                            known.refusal.take_if(|(_, then)| gauge.locked_until < then.locked_until);
                            gauge.locked_until > ran.at
                        }
                    };
                    if is_refusal && may_refuse {
                        known.refusal = Some((terms[place.min(terms.len() - 1)], gauge.clone()));
                        known.refused_at = self.now;
                    }
                }
            }
        }
    }

    /// A refusal that is sure to start a lock tells of it at once. This is that lock's length, if there may be one.
    fn promised_lock(&self, answer: &Answered) -> Option<Millis> {
        let request = &self.commands[answer.ticket].request;
        let is_over = matches!(answer.cause, Some(Cause::Rate(_) | Cause::Slot(_)))
            && request.locking.on_refusal() == OnRefusal::Lock;
        let is_shown =
            |span: &Millis| answer.tiers.iter().all(|tier| tier.remaining == 0 && tier.wait >= *span);
        let lockout = request.policy().automatic_lockout().filter(|_| is_over)?;
        let ran = self
            .job_of(answer.ticket)
            .and_then(|job| job.ran.as_ref())
            .filter(|_| answer.source == Some(Source::Store));
        match ran.and_then(|ran| ran.after.last()) {
            Some(key) => Some(lockout.length_after(key.locks)).filter(is_shown),
            None => lockout.0.iter().copied().rfind(is_shown),
        }
    }

    /// Redis has lost holds, and this process's own fill a cap.
    fn is_over_own_cap(&self, answer: &Answered) -> bool {
        let Asked { process, reached, .. } = &self.commands[answer.ticket];
        // A period that is full too is named in the cap's place, since its wait is longer.
        let is_by_period = !answer.yes && self.has_disturbed_period(answer.ticket);
        (is_by_period || matches!(answer.cause, Some(Cause::Slot(_))))
            && self.has_filled_a_cap(*process, reached, &answer.terms)
    }

    /// An answer from Redis says what the true count said when the check ran.
    pub(super) fn judge_reply(&self, answer: &Answered) {
        let (ticket, name) = (answer.ticket, || self.describe(answer.ticket));
        let Some(ran) =
            self.job_of(ticket).and_then(|job| job.ran.as_ref()).filter(|ran| ran.yes == answer.yes)
        else {
            return require!(3, self.is_over_own_cap(answer), "{} got an answer that no server gave", name());
        };
        let (request, at) = (&self.commands[ticket].request, ran.at);
        let lock = ran.locked_until().saturating_sub(at).max(self.promised_lock(answer).unwrap_or_default());
        let tiers = || ran.after.iter().zip(answer.terms.iter().copied());
        for (place, ((gauge, terms), figures)) in tiers().zip(&answer.tiers).enumerate() {
            let remaining = if lock > Millis::ZERO { 0 } else { gauge.remaining(terms, at) };
            let is_own = (figures.limit, figures.remaining) == shown(request, place, terms, remaining);
            let is_own = is_own || self.is_disturbed(self.commands[ticket].reached.tiers[place]);
            require!(10, is_own, "{} gets {figures:?} of {gauge:?}", name());
        }
        let (Some(cause), wait) = (answer.cause, answer.wait()) else { return };
        if self.has_disturbed_period(ticket) {
            return;
        }
        let is_cause = match cause {
            Cause::Rate(tier) | Cause::Slot(tier) => {
                !ran.after[tier].fits(answer.terms[tier], at)
                    && ran.after[tier].is_cap() == (cause == Cause::Slot(tier))
            }
            Cause::Lock => lock > Millis::ZERO,
            Cause::Shares(_) => request.limiter.leases,
            _ => false,
        };
        require!(10, is_cause, "{} is refused for {cause:?} by {:?}", name(), ran.after);
        let fits_after = |wait: Millis| {
            let has_room = |gauge: &Gauge, terms| match gauge.is_cap() {
                true => wait >= ADVICE || gauge.fits(terms, at),
                false => gauge.fits(terms, at + wait),
            };
            wait >= lock && tiers().all(|(gauge, terms)| has_room(gauge, terms))
        };
        // A share that has been used since will not come back.
        let is_shared = ran.is_due_to_shares && !self.has_used_share_since(ticket, at);
        let is_true = if !can_fit(&answer.terms) {
            wait == NEVER
        } else if matches!(cause, Cause::Shares(_)) || is_shared && ran.locked_until() <= at {
            wait <= ADVICE && lock == Millis::ZERO
        } else {
            wait > Millis::ZERO && wait != NEVER && fits_after(wait) && !fits_after(wait - Millis(1))
        };
        require!(10, is_true, "{} must wait {wait:?} for {cause:?} at {at:?} by {:?}", name(), ran.after);
    }

    /// The replies that an answer may rest on, newest first. They are at most a second old, unless Redis has just failed it.
    fn sights(&self, ticket: usize, counter: CounterId) -> impl Iterator<Item = &Sight> {
        let (known, is_cut_off) =
            (self.knowledge.0.get(&(self.commands[ticket].process, counter)), self.is_cut_off(ticket));
        let sights = known.into_iter().flat_map(|known| known.sights.iter().rev());
        sights.take_while(move |sight| is_cut_off || self.now <= sight.received + SECOND)
    }

    fn blocked_until(&self, ticket: usize) -> Micros {
        let Asked { process, reached, .. } = &self.commands[ticket];
        self.knowledge.0.get(&(*process, reached.key)).map_or(Micros::ZERO, |known| known.blocked_until)
    }

    /// Redis has failed this check, or the try of another waiter whose outcome it may be given.
    fn is_cut_off(&self, ticket: usize) -> bool {
        self.failure_of(ticket).is_some() || self.has_just_failed(ticket)
    }

    fn is_known_locked(&self, ticket: usize, after: Millis) -> bool {
        let is_locked = |sight: &Sight| sight.gauge.locked_until >= sight.time(self.now) + after;
        self.blocked_until(ticket) + SLOP > self.now + after.micros()
            || self.sights(ticket, self.commands[ticket].reached.key).any(is_locked)
    }

    fn is_known_refused(&self, answer @ &Answered { ticket, .. }: &Answered, after: Millis) -> bool {
        let refuses = |(&counter, &terms): (&CounterId, &Terms)| {
            self.sights(ticket, counter).any(|sight| match sight.gauge.is_cap() {
                true => after < ADVICE && !sight.gauge.fits(terms, sight.at),
                false => !sight.gauge.fits(terms, sight.time(self.now) + after),
            })
        };
        self.commands[ticket].reached.tiers.iter().zip(&answer.terms).any(refuses)
            || self.is_known_locked(ticket, after)
    }

    /// A refusal from memory rests on replies about that very client and part.
    pub(super) fn judge_remembered(&self, answer: &Answered) {
        let (ticket, wait, name) = (answer.ticket, answer.wait(), || self.describe(answer.ticket));
        if !answer.yes && self.has_disturbed_period(ticket) {
            return;
        }
        let (promised_lock, can_fit) = (self.promised_lock(answer), can_fit(&answer.terms));
        let is_advice = match answer.cause {
            Some(Cause::Turn(_)) => self.has_met_a_turn(ticket),
            _ => self.is_over_own_cap(answer),
        };
        let is_deserved =
            !answer.yes && (is_advice || !can_fit || self.is_known_refused(answer, Millis::ZERO));
        require!(10, is_deserved, "{} is refused from memory without cause: {answer:?}", name());
        // Of another cost than the one that was refused, a log's summary knows only the longest wait.
        let mut logs = self.commands[ticket]
            .request
            .policy()
            .tiers
            .iter()
            .filter(|tier| tier.algorithm == Algorithm::SlidingLog);
        let is_true = match can_fit {
            false => wait == NEVER,
            true if is_advice && wait == ADVICE || promised_lock == Some(wait) => true,
            true if self.is_cut_off(ticket) && logs.any(|log| wait <= log.window) => wait > Millis::ZERO,
            true => wait > Millis::ZERO && wait != NEVER && self.is_known_refused(answer, wait - Millis(1)),
        };
        require!(10, is_true, "{} must wait {wait:?}, from memory: {answer:?}", name());
        if promised_lock.is_none() && !self.is_over_own_cap(answer) {
            self.require_own_figures(answer);
        }
    }

    /// It had room, so it stood behind another waiter, or was refused within the last second.
    pub(super) fn judge_place_in_line(&self, answer @ &Answered { ticket, .. }: &Answered, was_behind: bool) {
        let was_refused = |(&counter, &terms): (&CounterId, &Terms)| {
            self.sights(ticket, counter).any(|sight| !sight.gauge.fits(terms, sight.at))
        };
        let is_deserved = was_behind
            || self.has_disturbed_period(ticket)
            || self.commands[ticket].reached.tiers.iter().zip(&answer.terms).any(was_refused)
            || self.has_met_a_turn(ticket)
            || self.has_just_failed(ticket);
        require!(10, is_deserved, "{} is refused for its place behind nobody", self.describe(ticket));
        if !answer.source.is_some_and(Source::is_outage) {
            self.require_own_figures(answer);
        }
    }

    /// No tier shows less left than a reply has shown for that client and part.
    fn require_own_figures(&self, answer @ &Answered { ticket, .. }: &Answered) {
        let Asked { request, reached, .. } = &self.commands[ticket];
        for (place, (&terms, figures)) in answer.terms.iter().zip(&answer.tiers).enumerate() {
            let shows = |sight: &Sight| {
                shown(request, place, terms, sight.gauge.remaining(terms, sight.at)).1 <= figures.remaining
            };
            // A wait that began before a reset may end with the figures from before it.
            let is_own = figures.remaining == figures.limit
                || self.is_disturbed(reached.tiers[place])
                || self.was_reset_in_wait(ticket, reached.tiers[place])
                || self.sights(ticket, reached.tiers[place]).any(shows)
                || self.is_known_locked(ticket, Millis::ZERO);
            require!(
                10,
                is_own,
                "{} gets {figures:?}, which is not its own: {answer:?}",
                self.describe(ticket)
            );
        }
    }

    pub(super) fn require_no_known_refusal(&self, answer: &Answered) {
        let (Asked { process, reached, .. }, soon) = (&self.commands[answer.ticket], self.time() + Millis(1));
        for (place, counter) in reached.all().enumerate().filter(|_| answer.yes) {
            let Some(Learnt { refusal: Some((refused, then)), sights, .. }) =
                self.knowledge.0.get(&(*process, counter))
            else {
                continue;
            };
            let stands = answer.terms.get(place).map_or(then.locked_until > soon, |terms| {
                terms.cost >= refused.cost
                    && terms.capacity <= refused.capacity
                    && sights
                        .back()
                        .into_iter()
                        .map(|last| &last.gauge)
                        .chain([then])
                        .all(|gauge| !gauge.fits(*refused, soon))
            });
            require!(4, !stands, "{} lifts a known refusal", self.describe(answer.ticket));
        }
    }
}
