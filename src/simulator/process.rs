//! One process: the real backend and dispatcher, with a tap on all that passes between them and to the callers.

use crate::algorithm::Terms;
use crate::backend::Backend;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Limiter, Request};
use crate::decision::{Cause, Figures, Reading, Source};
use crate::engine::{Answers, Engine, Verdict, figures};
use crate::event::Event;
use crate::key::Subject;
use crate::policy::PerTier;
use crate::stats::Traffic;
use crate::store::call::{Call, CallError, Operation, Output};
use crate::store::memory::Memory;
use crate::store::redis::dispatcher::{Dispatcher, Health};
use crate::store::redis::job::Work;
use crate::store::redis::outcomes::Outcomes;
use crate::store::redis::settings::Settings;
use crate::store::{Failure, Finished, Store};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::oneshot;

/// No call to an engine does this many things, unless it is in a loop.
const MOST_AT_ONCE: usize = 500_000;

#[derive(Clone, Debug)]
pub struct Answered {
    pub ticket: usize,
    pub yes: bool,
    /// `None` for a command that is no check, and for a waiter who has left.
    pub source: Option<Source>,
    pub cause: Option<Cause>,
    pub given_at: Micros,
    pub serial: u64,
    pub hold: u64,
    /// With the `max` that the rules gave.
    pub terms: PerTier<Terms>,
    pub tiers: PerTier<Figures>,
}

impl Answered {
    pub fn wait(&self) -> Millis {
        self.tiers.iter().map(|tier| tier.wait).max().unwrap_or_default()
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each answer an allocation")]
pub enum Tapped {
    Started(usize),
    Submitted(usize, Rc<Request>),
    /// With whether the store says that it may have run.
    Finished(usize, Result<(), Failure>, bool),
    Answered(Answered),
    Called(Arc<Operation>),
}

/// All processes share one. A job travels under its number, so that the oracle can tell any two apart.
#[derive(Default)]
pub struct Tap {
    /// In the order in which it happened.
    pub seen: Vec<Tapped>,
    pub now: Micros,
    /// By number, as their engines submitted them.
    pub jobs: Vec<Rc<Request>>,
}

impl Tap {
    fn answer(&mut self, request: &Request, yes: bool, verdict: Option<Verdict>, tiers: PerTier<Figures>) {
        let (source, cause) =
            (verdict.map(|verdict| verdict.source), verdict.and_then(|verdict| verdict.refusal));
        let claims = if let Command::Settle(settlement) = &request.command {
            &settlement.claims
        } else {
            request.command.claims()
        };
        let (&Request { serial, hold, .. }, terms) = (request, request.policy().terms(claims).collect());
        let (ticket, given_at) = (request.ticket as usize, self.now);
        self.seen.push(Tapped::Answered(Answered {
            ticket,
            yes,
            source,
            cause,
            given_at,
            serial,
            hold,
            terms,
            tiers,
        }));
    }
}

impl Answers for Rc<RefCell<Tap>> {
    fn decided(&mut self, request: &Request, reading: &Reading, verdict: Verdict) {
        let tiers = (0..reading.usage.len()).map(|tier| figures(request, reading, verdict, tier));
        self.borrow_mut().answer(request, verdict.refusal.is_none(), Some(verdict), tiers.collect());
    }

    fn measured(&mut self, request: &Request, reading: Option<&Reading>) {
        self.changed(request, reading.is_some());
    }

    fn changed(&mut self, request: &Request, yes: bool) {
        self.borrow_mut().answer(request, yes, None, PerTier::new());
    }

    fn started(&mut self, request: &Request) {
        self.borrow_mut().seen.push(Tapped::Started(request.ticket as usize));
    }
}

/// An admin call that the dispatcher has. Its reply passes the tap on its way to the caller.
pub struct Relay {
    pub call: Call,
    pub sent_at: Micros,
    pub reply: oneshot::Receiver<Result<Output, CallError>>,
}

/// What the I/O thread has.
pub struct IoThread {
    pub dispatcher: Dispatcher,
    pub relays: Vec<Relay>,
    /// When the dispatcher must next be run.
    pub due: Option<Micros>,
}

/// The twin of the Redis store, with the world as its driver.
struct Simulated {
    io: Rc<RefCell<IoThread>>,
    tap: Rc<RefCell<Tap>>,
    submitted: Vec<Request>,
    calls: Vec<Call>,
    is_hurried: bool,
    health: Health,
    finished: Outcomes,
}

impl Store for Simulated {
    fn name_client(&mut self, request: &mut Request, subject: Subject) {
        request.client = subject.client(false);
    }

    fn submit(&mut self, request: &Request, _: Micros, _: &mut dyn FnMut(Finished)) {
        assert!(!request.client.is_empty(), "a request names no client: {request:?}");
        let (mut tap, job) = (self.tap.borrow_mut(), Rc::new(request.clone()));
        assert!(tap.seen.len() < MOST_AT_ONCE, "invariant 5: the engine submits for ever: {request:?}");
        let number = tap.jobs.len();
        self.submitted.push(Request { ticket: number as u64, ..request.clone() });
        self.is_hurried |= !request.command.is_charge();
        tap.seen.push(Tapped::Submitted(number, job.clone()));
        tap.jobs.push(job);
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
    }

    fn call(&mut self, call: Call, _: Micros) {
        self.tap.borrow_mut().seen.push(Tapped::Called(call.operation.clone()));
        self.calls.push(call);
        self.is_hurried = true;
    }

    fn has_news(&self) -> bool {
        self.io.borrow().dispatcher.has_output()
    }

    fn exchange(&mut self, now: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) -> bool {
        let mut io = self.io.borrow_mut();
        if std::mem::take(&mut self.is_hurried) {
            io.due = Some(now);
            io.dispatcher.advance(now);
            self.submitted.sort_by_key(|request| request.limiter.scope.name_id);
            self.submitted
                .drain(..)
                .for_each(|request| io.dispatcher.submit(Work::Request(Box::new(request))));
            for call in self.calls.drain(..) {
                let (reply, relayed) = oneshot::channel();
                io.dispatcher.submit(Work::Call(Box::new(Call { operation: call.operation.clone(), reply })));
                io.relays.push(Relay { call, sent_at: now, reply: relayed });
            }
        }
        let links_changed = io.dispatcher.take_output(&mut self.finished, events);
        self.health = io.dispatcher.health();
        drop(io);
        while let Some(mut outcome) = self.finished.pop() {
            let (job, result) = (outcome.request.ticket as usize, outcome.lend().outcome.map(|_| ()));
            outcome.request.ticket = self.tap.borrow().jobs[job].ticket;
            self.tap.borrow_mut().seen.push(Tapped::Finished(job, result, outcome.may_have_run));
            finish(outcome.lend());
        }
        links_changed
    }

    fn clock_offset(&self) -> i64 {
        self.health.clock_offset
    }

    fn is_keeping_up(&self) -> bool {
        self.health.is_keeping_up
    }

    fn compares_rules(&self) -> bool {
        self.health.is_single
    }

    fn traffic(&self) -> Traffic {
        self.io.borrow().dispatcher.traffic()
    }
}

pub struct Process {
    pub backend: Backend<Rc<RefCell<Tap>>>,
    pub io: Rc<RefCell<IoThread>>,
    /// Those that it has used.
    pub limiters: Vec<Arc<Limiter>>,
    /// When its event loop next makes an exchange.
    pub wakes_at: Option<Micros>,
    pub stalled_until: Micros,
    /// In all. A process that is stalled learns of a fault that much later.
    pub stalled_for: Micros,
    /// How often it has been warned that checks run out of time.
    pub late_reports: usize,
    /// Taken by whoever makes the traffic.
    pub answers: Vec<Answered>,
}

impl Process {
    pub fn new(index: usize, settings: &Arc<Settings>, tap: &Rc<RefCell<Tap>>, now: Micros) -> Self {
        let dispatcher = Dispatcher::new(settings.clone(), now);
        let io = Rc::new(RefCell::new(IoThread { dispatcher, relays: Vec::new(), due: Some(now) }));
        let store = Box::new(Simulated {
            io: io.clone(),
            tap: tap.clone(),
            submitted: Vec::new(),
            calls: Vec::new(),
            is_hurried: false,
            health: Health::default(),
            finished: Outcomes::default(),
        });
        let engine =
            Engine::new(store, Some(Box::new(Memory::new(100_000))), (index as u64 + 1) << 40, tap.clone());
        Self {
            backend: Backend::new(engine),
            io,
            limiters: Vec::new(),
            wakes_at: None,
            stalled_until: now,
            stalled_for: Micros::ZERO,
            late_reports: 0,
            answers: Vec::new(),
        }
    }

    pub fn is_dead(&self) -> bool {
        self.stalled_until == Micros::MAX
    }

    pub fn wake_by(&mut self, time: Micros) {
        self.wakes_at = Some(self.wakes_at.map_or(time, |at| at.min(time)));
    }
}
