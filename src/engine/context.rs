//! What all records share: the time, the timers, what is known of counters, the outbox, and the way to the callers.

use super::accounts::{Accounts, Moment};
use super::answers::{Answers, Verdict};
use super::shared::{Backlog, Estimates, Remembered, Rulebook, Sightings};
use super::timers::{Now, RecordId, Timers};
use crate::activity::Recorder;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnStoreError, Reply, Request, Sender, WaitPriority};
use crate::decision::{Cause, Reading, Source};
use crate::event::Event;
use crate::stats::Counts;
use crate::store::{Finished, LocalStore};
use keyed_priority_queue::KeyedPriorityQueue;
use std::collections::VecDeque;

pub struct Context<A: ?Sized = dyn Answers> {
    pub events: Vec<Event>,
    /// Requests that wait for the store, and whether some wait for an `exchange` to send them.
    pub pending: usize,
    pub has_unsent: bool,
    pub waiters: usize,
    pub process: u64,
    pub now: Now,
    /// The store's clock less this process's, in microseconds, when it last answered.
    pub clock_offset: i64,
    pub(super) rules: Rulebook,
    pub(super) remembered: Remembered,
    pub activity: Recorder,
    pub(super) estimates: Estimates,
    pub(super) counts: Counts,
    /// Counts during an outage. `None` for a store in this process, which cannot fail.
    pub(super) local: Option<Box<dyn LocalStore>>,
    pub(super) outbox: VecDeque<Request>,
    /// The latest serial, and the one at the last `clear`.
    pub(super) serial: u64,
    pub(super) cleared: u64,
    /// For each key, the lowest priority among its waiters and how many they are. The greatest gives way first.
    pub(super) lines: KeyedPriorityQueue<RecordId, (WaitPriority, usize)>,
    /// How many releases wait for the store.
    pub(super) releases: usize,
    /// How long the store took over a waiter's latest try.
    pub(super) round_trip: Micros,
    pub(super) sightings: Sightings,
    pub(super) backlog: Backlog,
    pub(super) accounts: Accounts,
    /// Requests that have made room in a named tier. Other limiters' waiters may be waiting for that.
    pub(super) made_room: Vec<Request>,
    pub(super) timers: Timers,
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
            now: Now::default(),
            clock_offset: 0,
            rules: Rulebook::new(),
            remembered: Remembered::new(),
            activity: Recorder::default(),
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
            accounts: Accounts::default(),
            made_room: Vec::new(),
            timers: Timers::default(),
        }
    }

    /// When `exchange` must next be called, on the timers' clock.
    #[inline]
    pub fn deadline(&self) -> Option<Micros> {
        self.timers.next_due()
    }

    #[inline]
    pub(super) fn store_time(&self) -> Millis {
        self.now.store.shifted(self.clock_offset).millis()
    }

    #[inline]
    pub fn is_remote(&self) -> bool {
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
        let request = match &request.command {
            // Only `"local"` charges its admissions here. Another limiter's refund would free units that it never took.
            Command::Settle(settlement) if request.limiter.on_store_error != OnStoreError::Local => {
                let mut debts = settlement.clone();
                debts.void_surplus(|_| true);
                &Request { command: Command::Settle(debts), ..request.clone() }
            }
            _ => request,
        };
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
            self.answer(request, reading, Verdict::of(request, admitted, reading, Source::Store));
        }
    }

    #[inline]
    pub(super) fn moment(&self) -> Moment {
        Moment { now: self.now.store, timers: self.now.timers, time: self.store_time().0 as i64 }
    }

    /// Has the hook called for the thresholds that the store has left for this process. That comes before the answer.
    #[inline]
    pub(super) fn report_thresholds(&mut self, request: &Request, reading: &Reading, is_refused: bool) {
        if reading.accounts.is_some() && self.answers.wants(request) {
            let at = self.moment();
            self.accounts.report_thresholds(request, reading, is_refused, at, &mut self.events);
        }
    }

    /// For a command that is no check. Nobody waits for those that the engine has sent itself.
    pub(super) fn answer_change(&mut self, request: &Request, changed: bool) {
        if request.sender == Sender::Caller {
            self.answers.changed(request, changed);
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
            let time = (self.now.store, self.clock_offset);
            if let Some(heavy) = self.activity.count(request, (source, refusal), time) {
                self.events.push(Event::Heavy { ticket: request.ticket as u32, heavy });
            }
        }
        self.answers.decided(request, reading, verdict);
    }
}
