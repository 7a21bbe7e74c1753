//! One process: the real engine and dispatcher, with a tap on all that passes between them and to the callers.

use crate::clock::{Micros, Millis};
use crate::command::Request;
use crate::decision::{Cause, Figures, Reading, Source};
use crate::engine::{Answers, Engine, Verdict, figures};
use crate::event::Event;
use crate::key::Subject;
use crate::policy::PerTier;
use crate::stats::Traffic;
use crate::store::call::Call;
use crate::store::memory::Memory;
use crate::store::redis::dispatcher::Dispatcher;
use crate::store::redis::job::Work;
use crate::store::redis::outcomes::Outcomes;
use crate::store::redis::settings::Settings;
use crate::store::{Failure, Finished, Store};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// No call to an engine does this many things, unless it is in a loop.
const MOST_AT_ONCE: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Answer {
    pub ticket: usize,
    pub yes: bool,
    /// `None` for a command that is no check, and for a waiter who has left.
    pub source: Option<Source>,
    pub cause: Option<Cause>,
    pub given_at: Micros,
    pub serial: u64,
    pub hold: u64,
    pub tiers: PerTier<Figures>,
}

impl Answer {
    pub fn wait(&self) -> Millis {
        self.tiers.iter().map(|tier| tier.wait).max().unwrap_or_default()
    }
}

pub enum Seen {
    Submitted(Request),
    Finished(usize, Result<(), Failure>, Micros),
    Answered(Answer),
}

impl Seen {
    fn summary(&self) -> String {
        match self {
            Self::Submitted(request) => {
                format!("{} {} {:?}", request.ticket, request.policy().label(), request.command)
            }
            Self::Finished(job, outcome, _) => format!("job {job} is {outcome:?}"),
            Self::Answered(answer) => format!("{answer:?}"),
        }
    }
}

/// All processes share one. A job travels under its number, so that the oracle can tell any two apart.
#[derive(Default)]
pub struct Tap {
    /// In the order in which it happened.
    pub seen: Vec<Seen>,
    pub now: Micros,
    /// By job: the ticket that its engine gave it.
    tickets: Vec<u64>,
}

impl Tap {
    fn answer(&mut self, request: &Request, yes: bool, verdict: Option<Verdict>, tiers: PerTier<Figures>) {
        let (source, cause) =
            (verdict.map(|verdict| verdict.source), verdict.and_then(|verdict| verdict.refusal));
        let &Request { ticket, serial, hold, .. } = request;
        self.seen.push(Seen::Answered(Answer {
            ticket: ticket as usize,
            yes,
            source,
            cause,
            given_at: self.now,
            serial,
            hold,
            tiers,
        }));
    }
}

impl Answers for Rc<RefCell<Tap>> {
    fn decided(&mut self, request: &Request, reading: &Reading, verdict: Verdict) {
        let tiers = (0..reading.usage.len()).map(|tier| figures(request, reading, verdict, tier));
        self.borrow_mut().answer(request, verdict.refusal.is_none(), Some(verdict), tiers.collect());
    }

    fn changed(&mut self, request: &Request, yes: bool) {
        self.borrow_mut().answer(request, yes, None, PerTier::new());
    }
}

/// The Redis store, with the world as its driver.
struct Simulated {
    dispatcher: Rc<RefCell<Dispatcher>>,
    tap: Rc<RefCell<Tap>>,
    /// Charges that wait for `hurry`, or for another request.
    gathered: Vec<Request>,
}

impl Store for Simulated {
    fn name_client(&mut self, request: &mut Request, subject: Subject) {
        request.client = subject.client(false);
    }

    fn submit(&mut self, request: &Request, _: Micros, _: &mut dyn FnMut(Finished)) {
        assert!(!request.client.is_empty(), "a request names no client: {request:?}");
        let mut tap = self.tap.borrow_mut();
        assert!(
            tap.seen.len() < MOST_AT_ONCE,
            "invariant 5: the engine submits for ever: {:#?}",
            &tap.seen[MOST_AT_ONCE - 12..].iter().map(Seen::summary).collect::<Vec<_>>()
        );
        let job = Request { ticket: tap.tickets.len() as u64, ..request.clone() };
        tap.tickets.push(request.ticket);
        tap.seen.push(Seen::Submitted(request.clone()));
        drop(tap);
        self.gathered.push(job);
        if !request.command.is_charge() {
            self.hurry();
        }
    }

    fn hurry(&mut self) {
        self.gathered
            .drain(..)
            .for_each(|job| self.dispatcher.borrow_mut().submit(Work::Request(Box::new(job))));
    }

    fn has_news(&self) -> bool {
        false
    }

    fn exchange(&mut self, _: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) -> bool {
        let mut finished = Outcomes::default();
        let links_changed = self.dispatcher.borrow_mut().take_output(&mut finished, events);
        while let Some(mut outcome) = finished.pop() {
            let (job, result) = (outcome.request.ticket as usize, outcome.lend().outcome.map(|_| ()));
            outcome.request.ticket = self.tap.borrow().tickets[job];
            self.tap.borrow_mut().seen.push(Seen::Finished(job, result, outcome.at));
            finish(outcome.lend());
        }
        links_changed
    }

    fn call(&mut self, call: Call, _: Micros) {
        self.hurry();
        self.dispatcher.borrow_mut().submit(Work::Call(Box::new(call)));
    }

    fn is_keeping_up(&self) -> bool {
        self.dispatcher.borrow().health().is_keeping_up
    }

    fn clock_offset(&self) -> i64 {
        self.dispatcher.borrow().health().clock_offset
    }

    fn traffic(&self) -> Traffic {
        self.dispatcher.borrow().traffic()
    }
}

pub struct Process {
    pub engine: Engine<Rc<RefCell<Tap>>>,
    pub dispatcher: Rc<RefCell<Dispatcher>>,
    pub limiters: Vec<Arc<crate::command::Limiter>>,
    pub timer: Option<Micros>,
    pub stalled_until: Micros,
    /// In all. A process that is stalled learns of a fault that much later.
    pub stalled_for: Micros,
    /// How often it has been told that checks run out of time.
    pub late_reports: usize,
    /// Taken by whoever makes the traffic.
    pub answers: Vec<Answer>,
}

impl Process {
    pub fn new(index: usize, settings: &Arc<Settings>, tap: &Rc<RefCell<Tap>>, now: Micros) -> Self {
        let dispatcher = Rc::new(RefCell::new(Dispatcher::new(settings.clone(), now)));
        let store = Simulated { dispatcher: dispatcher.clone(), tap: tap.clone(), gathered: Vec::new() };
        Self {
            engine: Engine::new(
                Box::new(store),
                Some(Box::new(Memory::new(100_000))),
                (index as u64 + 1) << 40,
                tap.clone(),
            ),
            dispatcher,
            limiters: Vec::new(),
            timer: Some(now),
            stalled_until: now,
            stalled_for: Micros::ZERO,
            late_reports: 0,
            answers: Vec::new(),
        }
    }
}
