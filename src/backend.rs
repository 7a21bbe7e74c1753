//! One store as a process has it: the engine for checks, and beside it the admin for everything else.
//!
//! The two do not know each other. This passes the admin's messages on, and asks it for the rules when the engine needs them.

use crate::activity::Heavy;
use crate::admin::{Action, Admin, Message, Tasks};
use crate::command::Limiter;
use crate::engine::{Answers, Engine, Now};
use crate::event::Event;
use crate::key::Subject;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

pub struct Backend<A> {
    /// `catch_up` must follow each use of it.
    pub engine: Engine<A>,
    pub admin: Rc<Admin>,
    tasks: Tasks,
    /// How many actions keep the process alive.
    awaited: Rc<Cell<usize>>,
}

impl<A: Answers + 'static> Backend<A> {
    pub fn new(mut engine: Engine<A>) -> Self {
        let mut tasks = Tasks::default();
        tasks.link.is_remote = engine.context().is_remote();
        Self { engine, admin: Rc::new(Admin::new(tasks.link.clone())), tasks, awaited: Rc::default() }
    }

    /// Every limiter is added before its first request.
    pub fn add_limiter(&mut self, limiter: &Arc<Limiter>) {
        self.engine.add_limiter(limiter);
        if !self.engine.context().activity.is_on() {
            self.admin.activity.add_unrecorded(limiter);
        }
    }

    /// For a store that other processes share. Unless it `is_followed`, this process applies none of its rules.
    pub fn share_rules(&mut self, is_followed: bool) {
        self.admin.rules.is_ignored.set(!is_followed);
        if is_followed {
            self.engine.follow_rules();
        }
    }

    /// The action starts with the next `exchange`, and its result is an event with this number.
    pub fn start(&mut self, action: Action, number: u64, keeps_alive: bool) {
        // An action sees the activity of every check that was answered before it.
        self.engine.context().activity.close();
        self.hand_over_activity();
        let (admin, link, awaited) = (self.admin.clone(), self.tasks.link.clone(), self.awaited.clone());
        awaited.update(|count| count + usize::from(keeps_alive));
        self.tasks.spawn(async move {
            let result = admin.perform(action).await;
            awaited.update(|count| count - usize::from(keeps_alive));
            link.send(Message::Event(Event::Admin { number, result }));
        });
    }

    /// The answer to an `Event::Heavy`. It returns the client's id if the recorder wants its label too.
    pub fn name_client(&mut self, heavy: Heavy, subject: Subject) -> Option<String> {
        let recorder = &mut self.engine.context().activity;
        let id = recorder.name(heavy, subject);
        if recorder.has_complete_tallies(heavy) {
            self.hand_over_activity();
        }
        id
    }

    /// For Redis a timer in JS has it written. A memory store has no timer, and takes it at once.
    fn hand_over_activity(&mut self) {
        let (cx, admin) = (self.engine.context(), self.admin.clone());
        cx.activity.take_closed().into_iter().for_each(|addition| admin.activity.keep(addition));
        if !cx.is_remote() {
            self.tasks.spawn(async move { _ = admin.activity.flush().await });
        }
    }

    #[inline]
    pub fn has_awaited_actions(&self) -> bool {
        self.awaited.get() > 0
    }

    /// Sends what was submitted, takes in what the store has finished, and does all that is due.
    pub fn exchange(&mut self, now: Now) {
        loop {
            self.engine.exchange(now);
            self.catch_up();
            if !self.engine.context().has_unsent {
                return;
            }
        }
    }

    /// What it leaves for the store is sent by the next `exchange`.
    #[inline]
    pub fn catch_up(&mut self) {
        while self.engine.wants_rules() || self.tasks.is_ready() {
            self.run_admin();
        }
    }

    #[cold]
    fn run_admin(&mut self) {
        if let Some(with_time) = self.engine.start_reading_rules() {
            let admin = self.admin.clone();
            self.tasks.spawn(async move { admin.read_rules(with_time).await });
        }
        let cx = self.engine.context();
        for message in self.tasks.run(cx.now.store, cx.clock_offset) {
            match message {
                Message::Call(call) => self.engine.pass_to_store(call),
                Message::Rules(version, change) => self.engine.change_rules(version, change),
                Message::RulesRead(result) => self.engine.end_reading_rules(result),
                Message::Reset(reset) => self.engine.take_reset(*reset),
                Message::Event(event) => self.engine.context().events.push(event),
            }
        }
    }
}
