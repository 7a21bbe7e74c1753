//! The virtual clock, and the processes that run the product on it.

use super::callers::Caller;
use super::ledger_link::{LONGEST_WRITE, ModelledLedger};
use super::network::Network;
use super::oracle::{Manner, Oracle};
use super::process::{Answered, Process, Relay, Tap, Tapped};
use super::servers::{FIRST_SENTINEL, SERVERS, Servers, address};
use crate::admin::Action;
use crate::backend::Backend;
use crate::clock::{Micros, Millis};
use crate::command::Request;
use crate::engine::Now;
use crate::event::Event;
use crate::key::{Id, Subject};
use crate::ledger::{LedgerBatch, LedgerPeriod};
use crate::store::call::Operation;
use crate::store::redis::dispatcher::{Input, MAX_EVENTS};
use crate::store::redis::settings::{Settings, Topology};
use serde_json::Value;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

const START: Micros = Micros(1_790_000_000_000_000);
/// How late a timer may fire, as in tokio and in Node.
const TIMER_SLOP: Micros = Micros(1000);
/// Every attempt to connect, and every retry, has ended by then.
const IDLE_AFTER: Micros = Micros(4_000_000);
/// After a loss a process reads all its accounts, at 100 a second.
const LONGEST_ROUND: Micros = Micros(1_000_000_000);

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

/// For the log. Of a settlement that changes accounts, only that.
fn describe(request: &Request) -> String {
    let updates: Vec<_> = request.periods().filter_map(|tier| request.update(tier)).collect();
    let job = request.job.map(|job| format!(" of job {job:?}")).unwrap_or_default();
    if updates.is_empty() { format!("{:?}{job}", request.command) } else { format!("{updates:?}{job}") }
}

pub struct World {
    pub rng: fastrand::Rng,
    pub now: Micros,
    pub settings: Arc<Settings>,
    /// The round trip, and what a unit of weight takes a server.
    pub distance: Micros,
    pub nanos_per_weight: u64,
    /// The longest that an event loop takes to wake for a reply. A call that is made meanwhile may take the reply.
    pub busy_for: Micros,
    pub servers: Servers,
    pub network: Network,
    pub ledger: Option<ModelledLedger>,
    pub processes: Vec<Process>,
    pub oracle: Oracle,
    /// By ticket.
    pub callers: Vec<Caller>,
    /// The results of admin actions, by number.
    pub results: Vec<Option<Result<Value, Value>>>,
    pub tap: Rc<RefCell<Tap>>,
    pub outages: usize,
    /// Kept only while one seed is run by itself.
    log: Option<Vec<(Option<Id>, String)>>,
    /// The same for the ledger, by account.
    ledger_log: Option<Vec<(String, String)>>,
}

impl World {
    pub fn new(seed: u64, topology: Topology, processes: usize, distance: Micros, timeout: Millis) -> Self {
        let seeds = match topology {
            Topology::Single => 0..1,
            Topology::Cluster => 0..SERVERS,
            Topology::Sentinel(_) => FIRST_SENTINEL..FIRST_SENTINEL + 3,
        };
        let urls: Vec<_> = seeds.map(|seed| address(seed).to_string()).collect();
        let options = serde_json::json!({ "urls": urls, "topology": "single", "prefix": "rl", "timeout": timeout, "hashKeys": false });
        let mut settings = Settings::new(serde_json::from_value(options).unwrap(), None).unwrap();
        settings.topology = topology.clone();
        let (settings, tap) =
            (Arc::new(settings), Rc::new(RefCell::new(Tap { now: START, ..Tap::default() })));
        let is_logged = setting("SIM_SEED").is_some() && setting("SIM_COMMANDS").is_none();
        // The product draws from this one.
        fastrand::seed(seed);
        Self {
            rng: fastrand::Rng::with_seed(!seed),
            now: START,
            processes: (0..processes).map(|index| Process::new(index, &settings, &tap, START)).collect(),
            tap,
            oracle: Oracle::new(processes, settings.timing.timeout, START),
            settings,
            distance,
            nanos_per_weight: 1000,
            busy_for: Micros::ZERO,
            servers: Servers::new(topology),
            network: Network::default(),
            ledger: None,
            callers: Vec::new(),
            results: Vec::new(),
            outages: 0,
            log: is_logged.then(Vec::new),
            ledger_log: is_logged.then(Vec::new),
        }
    }

    /// For the log, which a failure prints. It leaves out what is about other clients than the one who was being judged.
    pub fn note(&mut self, about: Option<&Request>, event: std::fmt::Arguments) {
        if let Some(log) = &mut self.log {
            let label = about.map(|request| request.policy().label()).unwrap_or_default();
            log.push((
                about.map(Request::client_id),
                format!("{:>10} µs  {label} {event}", (self.now - START).0),
            ));
        }
    }

    pub fn note_batch(&mut self, process: usize, batch: &LedgerBatch, periods: &[LedgerPeriod]) {
        let entries =
            batch.accounts.iter().flat_map(|it| it.entries.iter().map(|entry| (&it.name.account, entry)));
        for ((account, entry), period) in entries.zip(periods) {
            let line = || {
                format!(
                    "{:>10} µs  ledger has {} of process {process}: {entry:?}, {period:?}",
                    (self.now - START).0,
                    batch.sequence
                )
            };
            self.ledger_log.iter_mut().for_each(|log| log.push((account.clone(), line())));
        }
    }

    /// It leaves with the next `run_for`. Returns its ticket.
    pub fn submit(&mut self, caller: &Caller, mut request: Request, manner: Manner) -> usize {
        let (ticket, process) = (self.callers.len(), &mut self.processes[caller.process]);
        if !process.limiters.iter().any(|known| Arc::ptr_eq(known, &caller.limiter)) {
            process.backend.add_limiter(&caller.limiter);
            process.limiters.push(caller.limiter.clone());
        }
        request.ticket = ticket as u64;
        self.callers.push(caller.clone());
        let (command, user, locking) = (&request.command, caller.user, request.locking);
        self.note(
            Some(&request),
            format_args!(
                "process {} asks {ticket}: {command:?} by {user:?}, {manner:?}, {locking:?}",
                caller.process
            ),
        );
        self.oracle.asked(caller.process, caller.priority, request.clone(), manner);
        let number = self.oracle.number(ticket) as u64;
        // The binding leaves it to the engine to name the client.
        request.client.clear();
        self.call(caller.process, |backend, now| match manner {
            Manner::Wait(timeout) => {
                backend.engine.wait(&mut request, caller.subject(), number, timeout, now)
            }
            Manner::Plain | Manner::Settles(_) => backend.engine.submit(&mut request, caller.subject(), now),
        });
        ticket
    }

    /// Starts an admin action, and returns its number.
    pub fn start(&mut self, process: usize, action: Action) -> usize {
        let number = self.results.len();
        self.results.push(None);
        self.note(None, format_args!("process {process} starts action {number}: {action:?}"));
        self.call(process, |backend, now| {
            backend.start(action, number as u64, true);
            backend.exchange(now);
        });
        number
    }

    /// One call from JS. What is answered within it is judged at that time, even if the process stalls next.
    pub fn call(&mut self, index: usize, work: impl FnOnce(&mut Backend<Rc<RefCell<Tap>>>, Now)) {
        let process = &mut self.processes[index];
        work(&mut process.backend, Now { store: self.now, timers: self.now });
        process.backend.catch_up();
        let cx = process.backend.engine.context();
        let (events, deadline) = (std::mem::take(&mut cx.events), cx.deadline());
        if cx.has_unsent {
            process.wake_by(self.now);
        } else if let Some(due) = deadline {
            process.wake_by(if due > self.now {
                due + Micros(self.rng.u64(..TIMER_SLOP.0))
            } else {
                self.now
            });
        }
        self.oracle.reported(index, &events);
        events.into_iter().for_each(|event| self.take_event(index, event));
        let mut seen = std::mem::take(&mut self.tap.borrow_mut().seen);
        for seen in seen.drain(..) {
            if self.log.is_some() {
                self.note_seen(index, &seen);
            }
            match seen {
                Tapped::Started(ticket) => self.oracle.started(ticket),
                Tapped::Submitted(_, request) => self.oracle.submitted(index, request),
                Tapped::Finished(job, outcome, may_have_run) => {
                    self.oracle.finished(job, outcome, may_have_run)
                }
                Tapped::Called(operation) if matches!(*operation, Operation::Rules(_)) => {
                    self.oracle.rules.call_sent(index)
                }
                Tapped::Called(_) => {}
                Tapped::Answered(answer) => {
                    self.oracle.answered(&answer);
                    self.processes[index].answers.push(answer);
                }
            }
        }
        self.tap.borrow_mut().seen = seen;
        self.oracle.rules.caught_up(index);
    }

    fn note_seen(&mut self, index: usize, seen: &Tapped) {
        let asked = |ticket: usize| Rc::new(self.oracle.commands[ticket].request.clone());
        let (request, text) = match seen {
            Tapped::Started(ticket) if self.oracle.commands[*ticket].asked_at < self.now => {
                (asked(*ticket), format!("starts or confirms {ticket}"))
            }
            Tapped::Submitted(job, request) => {
                let Request { ticket, sender, .. } = **request;
                (
                    request.clone(),
                    format!("submits job {job} for {ticket} ({sender:?}): {}", describe(request)),
                )
            }
            Tapped::Finished(job, outcome, _) => (
                self.tap.borrow().jobs[*job].clone(),
                format!("has {outcome:?} for job {job}{}", self.oracle.describe_accounts(*job)),
            ),
            Tapped::Answered(answer @ Answered { ticket, yes, source, cause, .. }) => {
                let left: Vec<_> = answer.tiers.iter().map(|tier| tier.remaining).collect();
                (
                    asked(*ticket),
                    format!(
                        "answers {ticket}: {yes} {source:?} {cause:?}, {left:?} left, wait {}",
                        answer.wait().0
                    ),
                )
            }
            _ => return,
        };
        self.note(Some(&request), format_args!("process {index} {text}"));
    }

    fn take_event(&mut self, index: usize, event: Event) {
        if let Event::Heavy { ticket, heavy } = event {
            let subject = Subject::Text(self.callers[ticket as usize].client.as_bytes());
            return drop(self.processes[index].backend.name_client(heavy, subject));
        }
        if let Event::LedgerDue = event {
            return self.send_to_ledger(index);
        }
        self.note(None, format_args!("process {index}: {event:?}"));
        match event {
            Event::Late { .. } => self.processes[index].late_reports += 1,
            Event::Admin { number, result } => self.results[number as usize] = Some(result),
            Event::Down(fault) => {
                self.outages += 1;
                assert!(self.is_excused(index, &fault), "invariant 4: {fault:?} of a healthy server");
            }
            _ => {}
        }
    }

    fn set_clock(&mut self, now: Micros) {
        (self.now, self.oracle.now, self.tap.borrow_mut().now) = (now, now, now);
    }

    pub fn run_for(&mut self, span: Micros) {
        let end = self.now + span;
        loop {
            let timers = self.processes.iter().enumerate().flat_map(|(index, process)| {
                let turns = [(process.io.borrow().due, false), (process.wakes_at, true)];
                turns
                    .into_iter()
                    .filter_map(move |(due, is_js)| Some((due?.max(process.stalled_until), index, is_js)))
            });
            let (timer, arrival) = (timers.min(), self.network.next_arrival());
            let next = timer.map_or(end, |timer| timer.0).min(arrival.unwrap_or(end)).min(end);
            if let Some((at, leg)) = self.next_ledger_leg().filter(|(at, _)| *at < next) {
                self.set_clock(at.max(self.now));
                self.take_ledger_leg(leg);
                continue;
            }
            match (timer, arrival) {
                (timer, Some(at)) if at <= end && timer.is_none_or(|timer| at < timer.0) => {
                    self.set_clock(at);
                    self.take_arrival();
                }
                (Some((at, process, is_js)), _) if at <= end => {
                    self.set_clock(at);
                    if is_js { self.wake(process) } else { self.drive(process, None) }
                }
                _ => break,
            }
        }
        self.set_clock(end);
        self.excuse_the_unwell();
        self.oracle.tick();
    }

    /// One turn of a process's event loop.
    fn wake(&mut self, index: usize) {
        self.processes[index].wakes_at = None;
        self.call(index, |backend, now| backend.exchange(now));
        let due = self.processes[index].backend.engine.context().deadline();
        assert!(due.is_none_or(|due| due > self.now), "invariant 5: the engine asks to be run for ever");
    }

    /// One turn of a process's I/O thread, as the real driver would take it.
    pub fn drive(&mut self, index: usize, input: Option<Input>) {
        let shared = self.processes[index].io.clone();
        let io = &mut *shared.borrow_mut();
        io.dispatcher.advance(self.now);
        input.into_iter().for_each(|input| io.dispatcher.handle(input));
        io.dispatcher.poll(&mut |transmit| self.transmit(index, transmit));
        self.network.close_unused(index, &io.dispatcher);
        let deadline = io.dispatcher.deadline();
        assert!(deadline.is_none_or(|due| due > self.now), "invariant 5: the store asks to be run for ever");
        io.due = deadline.map(|due| due + Micros(self.rng.u64(..TIMER_SLOP.0)));
        let (queued, nodes, events) = io.dispatcher.sizes();
        let is_bounded = queued <= self.processes[index].backend.engine.context().pending + 10_000;
        assert!(
            is_bounded && nodes <= SERVERS && events <= MAX_EVENTS,
            "invariant 5: {queued} queued for {nodes} nodes"
        );
        let mut has_news = io.dispatcher.has_output();
        for Relay { call, sent_at, mut reply } in io.relays.extract_if(.., |relay| !relay.reply.is_empty()) {
            let result = reply.try_recv().expect("it has come");
            match (&*call.operation, &result) {
                (Operation::Rules(operation), _) => {
                    self.note(None, format_args!("process {index}: {operation:?} is {result:?}"));
                    self.oracle.rules.call_ended(index, operation, &result, [sent_at, self.now])
                }
                (Operation::AddActivity(..), Err(error)) => {
                    self.oracle.may_lack_activity |= error.may_have_run
                }
                _ => {}
            }
            call.finish(result);
            has_news = true;
        }
        if has_news {
            self.processes[index].wake_by(self.now + Micros(self.rng.u64(..=self.busy_for.0)));
        }
    }

    /// Runs until all is answered, and asserts that the books balance and that the stores then fall idle.
    pub fn finish(&mut self) {
        self.run_for(self.settings.timing.timeout + IDLE_AFTER);
        let end = self.now + LONGEST_ROUND;
        while self.now < end
            && self.processes.iter().any(|process| !process.is_dead() && process.backend.engine.is_in_round())
        {
            self.run_for(IDLE_AFTER);
        }
        self.run_for(
            self.settings.timing.timeout + LONGEST_WRITE * if self.ledger.is_some() { 5 } else { 0 },
        );
        assert!(self.oracle.is_all_answered());
        let time = self.oracle.time();
        let tables = self.ledger.as_ref().map(|ledger| &ledger.tables);
        self.oracle.balance(|usage| self.servers.data.read(usage, time), tables);
        for process in self.processes.iter_mut().filter(|process| !process.is_dead()) {
            let (dispatcher, in_use) = (&process.io.borrow().dispatcher, process.backend.engine.sizes().0);
            assert!(!process.backend.has_awaited_actions(), "invariant 1: an admin action never ends");
            let cx = process.backend.engine.context();
            let work =
                (dispatcher.deadline(), cx.deadline(), dispatcher.sizes().0, in_use, cx.pending, cx.waiters);
            assert_eq!(work, (None, None, 0, 0, 0, 0), "invariant 5: an idle store has work");
        }
    }

    /// It never runs again. What it has sent still arrives.
    pub fn kill(&mut self, index: usize) {
        self.processes[index].stalled_until = Micros::MAX;
        self.oracle.died(index);
    }

    pub fn stall(&mut self, index: usize, span: Micros) {
        let process = &mut self.processes[index];
        if self.now >= process.stalled_until {
            (process.stalled_until, process.stalled_for) = (self.now + span, process.stalled_for + span);
            // A timer that was late already makes the stall look that much longer.
            self.oracle.stalled(index, TIMER_SLOP + span + self.settings.timing.margin);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Some(log) = self.log.as_ref().filter(|_| std::thread::panicking()) {
            let lines =
                log.iter().filter(|(client, _)| client.is_none_or(|client| client == self.oracle.focus));
            lines.for_each(|(_, line)| eprintln!("{line:.1000}"));
            let entries = self
                .ledger_log
                .iter()
                .flatten()
                .filter(|(account, _)| *account == self.oracle.account_in_focus);
            entries.for_each(|(_, line)| eprintln!("{line}"));
            let (at, Servers { topology, is_proxy, .. }) = ((self.now - START).0, &self.servers);
            let (distance, timeout, skew) = (self.distance, self.settings.timing.timeout, self.oracle.skew);
            eprintln!(
                "It failed at {at} µs: {topology:?}, proxy {is_proxy}, {distance:?} away, {timeout:?}, {skew:?} ahead"
            );
        }
    }
}
