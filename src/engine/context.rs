//! What all records share: the time, the timers, the outbox, and the way to the callers.

use super::estimates::Estimates;
use super::leases::Sightings;
use super::queue::QueueId;
use super::quotas::Backlog;
use super::rulebook::Rulebook;
use super::rules::Appeals;
use crate::activity::Activity;
use crate::algorithm::Usage;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::{Cause, Figures, Reading, Source};
use crate::key::Id;
use crate::stats::Counts;
use crate::store::{Event, Finished, LocalStore};
use keyed_priority_queue::KeyedPriorityQueue;
use std::cmp::Reverse;
use std::collections::VecDeque;

/// When very many things are retried, each waits longer, so that together they make 10,000 requests a second.
const TIME_PER_RETRY: Micros = Micros(100);

/// Tests move these apart: a memory store's `clock` moves the first, and fake timers the second.
#[derive(Clone, Copy, Default)]
pub struct Now {
    pub store: Micros,
    pub timers: Micros,
}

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
    /// False if the caller has stopped listening.
    fn wants(&self, _: &Request) -> bool {
        true
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Timer {
    Queue(QueueId),
    Hold(u64),
    Lease,
    Late,
    Rules,
    Charges,
}

pub struct Context<A: ?Sized = dyn Answers> {
    pub events: Vec<Event>,
    /// Requests that wait for the store, and whether some wait for an `exchange` to send them.
    pub pending: usize,
    pub has_unsent: bool,
    pub waiters: usize,
    pub awaited_errands: usize,
    pub process: u64,
    pub now: Now,
    /// The store's clock less this process's, in microseconds, when it last answered.
    pub(super) clock_offset: i64,
    pub(super) rules: Rulebook,
    pub(super) appeals: Appeals,
    pub(super) activity: Activity,
    pub(super) estimates: Estimates,
    pub(super) counts: Counts,
    /// Counts during an outage. `None` for a store in this process, which cannot fail.
    pub(super) local: Option<Box<dyn LocalStore>>,
    pub(super) outbox: VecDeque<Request>,
    /// The latest serial, and the one at the last `clear`.
    pub(super) serial: u64,
    pub(super) cleared: u64,
    /// How many waiters each key has.
    pub(super) lines: KeyedPriorityQueue<Id, usize>,
    /// How many releases wait for the store.
    pub(super) releases: usize,
    /// How long the store took over a waiter's latest try.
    pub(super) round_trip: Micros,
    pub(super) sightings: Sightings,
    pub(super) backlog: Backlog,
    /// By when they are due, and then by rank.
    timers: KeyedPriorityQueue<(Id, Timer), Reverse<(Micros, u64)>>,
    pub answers: A,
}

impl<A: Answers + ?Sized> Context<A> {
    pub(super) fn new(local: Option<Box<dyn LocalStore>>, process: u64, answers: A) -> Self
    where
        A: Sized,
    {
        Self {
            answers,
            events: Vec::new(),
            pending: 0,
            has_unsent: false,
            waiters: 0,
            process,
            awaited_errands: 0,
            now: Now::default(),
            clock_offset: 0,
            rules: Rulebook::new(None),
            appeals: Appeals::default(),
            activity: Activity::new(false),
            estimates: Estimates::default(),
            counts: Counts::default(),
            local,
            outbox: VecDeque::new(),
            serial: process,
            cleared: 0,
            lines: KeyedPriorityQueue::new(),
            releases: 0,
            round_trip: Micros::ZERO,
            sightings: Sightings::default(),
            backlog: Backlog::default(),
            timers: KeyedPriorityQueue::new(),
        }
    }

    /// When `exchange` must next be called, on the timers' clock.
    #[inline]
    pub fn deadline(&self) -> Option<Micros> {
        self.timers.peek().map(|(_, Reverse((due, _)))| *due)
    }

    /// `Micros::MAX` stops the timer.
    pub(super) fn set_timer(&mut self, id: Id, timer: Timer, due: Micros, rank: u64) {
        match due {
            Micros::MAX => self.timers.remove(&(id, timer)),
            _ => self.timers.push((id, timer), Reverse((due, rank))),
        };
    }

    pub(super) fn has_timer(&self, id: Id, timer: Timer) -> bool {
        self.timers.get_priority(&(id, timer)).is_some()
    }

    pub(super) fn due_timer(&mut self) -> Option<(Id, Timer)> {
        self.deadline().filter(|due| *due <= self.now.timers)?;
        self.timers.pop().map(|(timer, _)| timer)
    }

    #[inline]
    pub(super) fn store_time(&self) -> Millis {
        Micros(self.now.store.0.saturating_add_signed(self.clock_offset)).millis()
    }

    pub(super) fn take_offset(&mut self, offset: Option<i64>) {
        self.clock_offset = offset.unwrap_or(self.clock_offset);
    }

    #[inline]
    pub(super) fn is_remote(&self) -> bool {
        self.local.is_some()
    }

    #[inline]
    pub(super) fn stamp(&mut self, request: &mut Request) {
        self.serial += 1;
        (request.process, request.serial) = (self.process, self.serial);
    }

    /// Sends a request of the engine's own, and returns its serial.
    pub(super) fn send(&mut self, mut request: Request) -> u64 {
        self.stamp(&mut request);
        self.outbox.push_back(request);
        self.serial
    }

    /// Runs a command on the local counters too, so that it counts in an outage. True if it changed them.
    pub(super) fn mirror(&mut self, request: &Request) -> bool {
        let mut changed = false;
        if let Some(local) = &mut self.local {
            local.run(request, self.now.store.millis(), &mut |reply| changed = reply.has_changed());
        }
        changed
    }

    /// For a plain check that needs no record.
    #[inline(always)]
    pub(super) fn answer_plainly(&mut self, &Finished { request, outcome, .. }: &Finished) {
        if let Ok(Reply::Acquire { admitted, reading }) = outcome {
            if request.quotas.is_some() {
                self.tell_thresholds(request, reading);
            }
            self.answer(request, reading, Verdict::of(request, admitted, reading, Source::Store));
        }
    }

    /// They go to the caller ahead of its answer, even if that undoes the admission: the store has marked them as told.
    pub(super) fn tell_thresholds(&mut self, request: &Request, reading: &Reading) {
        for tier in request.telling().filter(|_| self.answers.wants(request)) {
            let Usage::Period(counter) = reading.usage[tier] else { continue };
            let told = (0..request.thresholds(tier).len()).filter(|bit| counter.told >> bit & 1 == 1);
            self.events.extend(told.map(|threshold| Event::Threshold {
                ticket: request.ticket as u32,
                tier: request.limiter.places[tier],
                threshold,
                used: counter.count,
                limit: request.shown_max(tier),
                ends: counter.ends,
            }));
        }
    }

    pub(super) fn refuse_uncounted(&mut self, request: &Request, cause: Cause) {
        let reading = Reading::unused(request.policy(), self.now.store.millis());
        self.answer(request, &reading, Verdict::uncounted(cause));
    }

    #[inline(always)]
    pub(super) fn answer(&mut self, request: &Request, reading: &Reading, verdict: Verdict) {
        let Verdict { source, refusal } = verdict;
        if let Command::Acquire(..) = request.command {
            self.counts.checks += 1;
            self.counts.refusals += u64::from(refusal.is_some());
            self.counts.cache_hits += u64::from(source == Source::Cache);
            self.counts.outage_decisions += u64::from(source.is_outage());
            self.counts.overload_decisions += u64::from(source == Source::Overload);
            self.activity.count(
                request,
                (source, refusal),
                (self.now.store, self.clock_offset),
                &mut self.events,
            );
        }
        self.answers.decided(request, reading, verdict);
    }
}

/// What a caller is told of one tier.
#[inline(always)]
pub fn figures(request: &Request, reading: &Reading, verdict: Verdict, tier: usize) -> Figures {
    let (usage, terms) = (&reading.usage[tier], request.terms(tier));
    let mut figures = reading.figures(usage, terms, verdict.refusal.is_none());
    if request.limiter.tells_refills {
        figures.refill = reading.refill(usage, terms);
    }
    if let Some(quota) = request.quota(tier) {
        (figures.limit, figures.max) = (figures.limit - quota.overage, figures.max - quota.overage);
        figures.remaining = figures.remaining.saturating_sub(quota.overage);
        figures.ends = request.counter(tier, reading.at).ends;
        figures.refill = figures.ends.saturating_sub(reading.at);
    }
    verdict.refusal.map_or(figures, |cause| cause.advise(figures))
}

/// The pause before each of `count` things is tried again.
pub fn paced(pause: Micros, count: usize) -> Micros {
    pause.max(TIME_PER_RETRY * count as u64)
}
