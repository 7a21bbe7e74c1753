//! One process: the real engine and dispatcher, with a tap on all that passes between them and to the callers.

use crate::clock::{Micros, Millis};
use crate::command::{Charge, Receipt, Request};
use crate::decision::Figures;
use crate::engine::{Answers, Engine, Source};
use crate::key::{Client, Id, Subject};
use crate::policy::PerTier;
use crate::stats::Traffic;
use crate::store::memory::Memory;
use crate::store::redis::dispatcher::Dispatcher;
use crate::store::redis::settings::Settings;
use crate::store::{Event, Failure, Finished, Store};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Answer {
    pub ticket: usize,
    pub yes: bool,
    /// `None` for a command that is no check.
    pub source: Option<Source>,
    pub at: Millis,
    pub tiers: PerTier<Figures>,
}

impl Answer {
    pub fn wait(&self) -> Millis {
        self.tiers.iter().map(|tier| tier.wait).max().unwrap_or_default()
    }
}

/// What the caller keeps of an admission, after this many resets.
pub fn receipt(check: &Request, answer: &Answer, resets: u64) -> Receipt {
    let tiers = check.command.claims().iter().zip(&answer.tiers);
    let charges =
        tiers.map(|(claim, tier)| Charge { units: claim.cost, ends: answer.at + tier.reset }).collect();
    Receipt { charges, local: answer.source == Some(Source::Outage), resets }
}

pub enum Seen {
    Submitted(Request),
    Finished(usize, Result<(), Failure>, Micros),
    Answered(Answer),
}

/// All processes share one. A job travels under its number, so that the oracle can tell any two apart.
#[derive(Default)]
pub struct Tap {
    /// In the order in which it happened.
    pub seen: Vec<Seen>,
    /// By job: the ticket that its engine gave it.
    tickets: Vec<u64>,
}

impl Answers for Rc<RefCell<Tap>> {
    fn decided(
        &mut self,
        request: &Request,
        yes: bool,
        source: Source,
        at: Millis,
        tiers: impl Iterator<Item = Figures>,
    ) {
        let answer =
            Answer { ticket: request.ticket as usize, yes, source: Some(source), at, tiers: tiers.collect() };
        self.borrow_mut().seen.push(Seen::Answered(answer));
    }

    fn changed(&mut self, request: &Request, yes: bool) {
        let answer = Answer {
            ticket: request.ticket as usize,
            yes,
            source: None,
            at: Millis::ZERO,
            tiers: PerTier::new(),
        };
        self.borrow_mut().seen.push(Seen::Answered(answer));
    }
}

/// The Redis store, with the world as its driver.
struct Simulated {
    dispatcher: Rc<RefCell<Dispatcher>>,
    tap: Rc<RefCell<Tap>>,
}

impl Store for Simulated {
    fn client(&self, _: Id, subject: Subject) -> Client {
        subject.client(false)
    }

    fn submit(&mut self, request: &Request, _: Micros, _: &mut dyn FnMut(Finished)) {
        let mut tap = self.tap.borrow_mut();
        let job = Request { ticket: tap.tickets.len() as u64, ..request.clone() };
        tap.tickets.push(request.ticket);
        tap.seen.push(Seen::Submitted(request.clone()));
        self.dispatcher.borrow_mut().submit(Box::new(job));
    }

    fn has_news(&self) -> bool {
        false
    }

    fn exchange(&mut self, _: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) {
        let mut finished = Vec::new();
        self.dispatcher.borrow_mut().take_output(&mut finished, events);
        for mut outcome in finished {
            let (job, result) = (outcome.request.ticket as usize, outcome.lend().outcome.map(|_| ()));
            outcome.request.ticket = self.tap.borrow().tickets[job];
            self.tap.borrow_mut().seen.push(Seen::Finished(job, result, outcome.at));
            finish(outcome.lend());
        }
    }

    fn traffic(&self) -> Traffic {
        self.dispatcher.borrow().traffic()
    }
}

pub struct Process {
    pub engine: Engine<Rc<RefCell<Tap>>>,
    pub dispatcher: Rc<RefCell<Dispatcher>>,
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
    pub fn new(settings: &Arc<Settings>, tap: &Rc<RefCell<Tap>>, now: Micros) -> Self {
        let dispatcher = Rc::new(RefCell::new(Dispatcher::new(settings.clone(), now)));
        let store = Simulated { dispatcher: dispatcher.clone(), tap: tap.clone() };
        Self {
            engine: Engine::new(Box::new(store), Some(Box::new(Memory::new(100_000))), tap.clone()),
            dispatcher,
            timer: Some(now),
            stalled_until: now,
            stalled_for: Micros::ZERO,
            late_reports: 0,
            answers: Vec::new(),
        }
    }
}
