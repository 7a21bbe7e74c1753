//! The virtual clock, the network, and the processes that run the product.

use super::callers::Caller;
use super::oracle::{Kind, Oracle};
use super::process::{Process, Seen, Tap};
use super::scripts::Scripts;
use super::servers::{Call, FIRST_SENTINEL, Health, SERVERS, Servers, address, number};
use crate::clock::{Micros, Millis};
use crate::command::Request;
use crate::engine::{Engine, Now};
use crate::event::Event;
use crate::key::Subject;
use crate::store::redis::discovery::Survey;
use crate::store::redis::dispatcher::{Input, LinkId, MAX_EVENTS, Transmit};
use crate::store::redis::fault::{Fault, FaultKind};
use crate::store::redis::job::{Response, Status};
use crate::store::redis::settings::{Endpoint, Settings, Topology};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

const START: Micros = Micros(1_790_000_000_000_000);
/// A fault excuses an outage for this long after its end: an attempt to connect may have begun under it.
const EXCUSED_FOR: Micros = Micros(2_000_000);
/// How late a timer may fire, as in tokio.
const TIMER_SLOP: Micros = Micros(1000);
const EVENTS_PRINTED: usize = 100;

struct Link {
    server: usize,
    /// Nothing passes it, either way.
    silent: bool,
    sends_source: bool,
    /// When the last bytes arrive, at the server and back. Later ones cannot overtake them.
    arrivals: [Micros; 2],
}

enum Step {
    Run(LinkId, usize, Vec<Call>, bool, Micros),
    /// A reply comes with its jobs, and with when they were sent.
    Deliver(Input, Vec<usize>, Micros),
    Answer(Vec<Endpoint>),
}

pub struct World {
    pub seed: u64,
    pub rng: fastrand::Rng,
    pub now: Micros,
    pub settings: Arc<Settings>,
    /// The round trip, and what a unit of weight takes a server.
    pub distance: Micros,
    pub nanos_per_weight: u64,
    pub servers: Servers,
    pub processes: Vec<Process>,
    pub oracle: Oracle,
    /// By ticket.
    pub callers: Vec<Caller>,
    tap: Rc<RefCell<Tap>>,
    pub outages: usize,
    /// Until when each server may be reported down.
    excused: [Micros; SERVERS],
    links: BTreeMap<(usize, LinkId), Link>,
    agenda: BTreeMap<(Micros, u64), (usize, Step)>,
    scheduled: u64,
    log: VecDeque<(Micros, String)>,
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
        let settings = Arc::new(settings);
        let tap = Rc::new(RefCell::new(Tap::default()));
        tap.borrow_mut().now = START;
        Self {
            seed,
            rng: fastrand::Rng::with_seed(seed),
            now: START,
            processes: (0..processes).map(|index| Process::new(index, &settings, &tap, START)).collect(),
            tap,
            oracle: Oracle::new(processes, settings.timing.timeout, START),
            settings,
            distance,
            nanos_per_weight: 1000,
            servers: Servers::new(topology),
            callers: Vec::new(),
            outages: 0,
            excused: [Micros::ZERO; SERVERS],
            links: BTreeMap::new(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            log: VecDeque::new(),
        }
    }

    pub fn note(&mut self, event: String) {
        self.log.drain(..self.log.len().saturating_sub(EVENTS_PRINTED));
        self.log.push_back((self.now - START, event));
    }

    /// It leaves with the next `run_for`. Returns its ticket.
    pub fn submit(&mut self, caller: &Caller, mut request: Request, kind: Kind) -> usize {
        let (subject, ticket) = (Subject::Text(caller.client.as_bytes()), self.oracle.records.len());
        request.ticket = ticket as u64;
        self.callers.push(caller.clone());
        let process = &mut self.processes[caller.process];
        if !process.limiters.iter().any(|known| Arc::ptr_eq(known, &caller.limiter)) {
            process.engine.add_limiter(&caller.limiter);
            process.limiters.push(caller.limiter.clone());
        }
        self.oracle.asked(caller.process, &request, kind);
        self.call(caller.process, |engine, now| match kind {
            Kind::Wait(timeout) => engine.wait(&mut request, subject, ticket as u64, timeout, now),
            Kind::Plain | Kind::Settles(_) => engine.submit(&mut request, subject, now),
        });
        ticket
    }

    /// What is answered within the call is judged at that time, even if the process stalls next.
    pub fn call(&mut self, index: usize, work: impl FnOnce(&mut Engine<Rc<RefCell<Tap>>>, Now)) {
        let process = &mut self.processes[index];
        process.dispatcher.borrow_mut().advance(self.now);
        work(&mut process.engine, Now { store: self.now, timers: self.now });
        process.timer = Some(self.now);
        self.judge(index);
    }

    /// Shows the oracle what a process has just done. True if it has submitted a job.
    fn judge(&mut self, index: usize) -> bool {
        let events = std::mem::take(&mut self.processes[index].engine.context().events);
        self.oracle.told(index, &events);
        events.into_iter().for_each(|event| self.judge_event(index, event));
        let (seen, mut has_submitted) = (std::mem::take(&mut self.tap.borrow_mut().seen), false);
        for seen in seen {
            match seen {
                Seen::Submitted(request) => {
                    has_submitted = true;
                    self.oracle.submitted(index, request);
                }
                Seen::Finished(job, outcome, at) => self.oracle.finished(job, outcome, at),
                Seen::Answered(answer) => {
                    self.oracle.answered(&answer);
                    self.processes[index].answers.push(answer);
                }
            }
        }
        has_submitted
    }

    fn judge_event(&mut self, index: usize, event: Event) {
        self.note(format!("process {index}: {event:?}"));
        self.processes[index].late_reports += usize::from(matches!(event, Event::Late { .. }));
        if let Event::Down(fault) = event {
            self.outages += 1;
            let stalled_for = self.processes[index].stalled_for;
            let server = number(&Endpoint::parse(&fault.server).unwrap().address);
            let is_excused = |until: &Micros| self.now <= *until + stalled_for || self.is_unwell(server);
            assert!(
                self.excused.get(server).is_some_and(is_excused),
                "invariant 4: {fault:?} of a healthy server"
            );
        }
    }

    fn set_clock(&mut self, now: Micros) {
        (self.now, self.oracle.now, self.tap.borrow_mut().now) = (now, now, now);
    }

    pub fn run_for(&mut self, span: Micros) {
        let end = self.now + span;
        loop {
            let timers = self
                .processes
                .iter()
                .enumerate()
                .filter_map(|(index, process)| Some((process.timer?.max(process.stalled_until), index)));
            let (timer, step) = (timers.min(), self.agenda.first_key_value().map(|(key, _)| key.0));
            match (timer, step) {
                (_, Some(at)) if at <= end && timer.is_none_or(|timer| at < timer.0) => {
                    let ((_, serial), (process, step)) = self.agenda.pop_first().unwrap();
                    self.set_clock(at);
                    match (&step, self.processes[process].stalled_until) {
                        // It keeps its serial, so that what arrives just as the stall ends cannot overtake it.
                        (Step::Deliver(..), awake) if at < awake => {
                            _ = self.agenda.insert((awake, serial), (process, step))
                        }
                        _ => self.step(process, step),
                    }
                }
                (Some((at, process)), _) if at <= end => {
                    self.set_clock(at);
                    self.drive(process, None);
                }
                _ => break,
            }
        }
        self.set_clock(end);
        (0..SERVERS).for_each(|server| _ = self.is_unwell(server).then(|| self.excuse(server)));
        self.oracle.none_is_overdue();
    }

    /// Runs until all is answered, and asserts that the stores then fall idle.
    pub fn finish(&mut self) {
        self.run_for(self.settings.timing.timeout + EXCUSED_FOR * 2);
        assert!(self.oracle.none_is_overdue());
        let time = self.now.millis() + self.oracle.skew;
        if !self.oracle.is_witness {
            self.oracle.balance(|peek| self.servers.scripts.read(peek, time));
        }
        for process in self.processes.iter_mut().filter(|process| process.stalled_until != Micros::MAX) {
            let (dispatcher, in_use) = (process.dispatcher.borrow(), process.engine.sizes().0);
            let cx = process.engine.context();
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

    /// The server comes back at once, with no data.
    pub fn restart(&mut self, server: usize) {
        (self.servers.each[server].has_script, self.servers.scripts) = (false, Scripts::new());
        self.oracle.wiped();
        self.cut(server, false);
    }

    pub fn stall(&mut self, index: usize, span: Micros) {
        let process = &mut self.processes[index];
        if self.now >= process.stalled_until {
            (process.stalled_until, process.stalled_for) = (self.now + span, process.stalled_for + span);
            // A timer that was late already makes the stall look that much longer.
            self.oracle.stalled(index, TIMER_SLOP + span + self.settings.timing.margin);
        }
    }

    fn excuse(&mut self, server: usize) {
        self.excused[server] = self.now + self.settings.timing.timeout + EXCUSED_FOR;
    }

    /// Whether a server is stopped, silent, refusing, or too slow to be sure of answering in time.
    fn is_unwell(&self, server: usize) -> bool {
        let state = self.servers.each[server];
        state.health != Health::Well
            || self.distance * 3 + state.delay + Micros(20_000) >= self.settings.timing.silence
    }

    /// Closes a server's connections, or with `silently` lets them go quiet for good.
    pub fn cut(&mut self, server: usize, silently: bool) {
        self.excuse(server);
        let cut = self.links.iter_mut().filter(|(_, link)| link.server == server && !link.silent);
        for (process, id) in cut.map(|(key, link)| (link.silent = true, *key).1).collect::<Vec<_>>() {
            if !silently {
                let closed = Input::Closed(id, self.fault(FaultKind::Dropped, server));
                self.schedule(
                    self.now + self.distance / 2,
                    process,
                    Step::Deliver(closed, Vec::new(), self.now),
                );
            }
        }
    }

    fn fault(&self, cause: FaultKind, server: usize) -> Fault {
        Fault::new(cause, &self.settings.server(address(server)), "simulated")
    }

    fn schedule(&mut self, at: Micros, process: usize, step: Step) {
        self.scheduled += 1;
        self.agenda.insert((at, self.scheduled), (process, step));
    }

    fn step(&mut self, process: usize, step: Step) {
        match step {
            Step::Run(id, server, calls, with_source, sent_at) => {
                self.run(process, id, server, &calls, with_source, sent_at)
            }
            Step::Answer(sources) => self.answer_lookup(process, &sources),
            Step::Deliver(Input::Replied(id, _), ..)
                if self.links.get(&(process, id)).is_none_or(|link| link.silent) => {}
            Step::Deliver(input, jobs, sent_at) => {
                if let Input::Replied(_, response) = &input {
                    self.oracle.measured(process, self.now - sent_at);
                    jobs.iter()
                        .zip(&response.statuses)
                        .for_each(|(job, verdict)| self.oracle.replied(*job, verdict));
                }
                self.drive(process, Some(input));
            }
        }
    }

    fn run(
        &mut self,
        process: usize,
        id: LinkId,
        server: usize,
        calls: &[Call],
        with_source: bool,
        sent_at: Micros,
    ) {
        let state = &mut self.servers.each[server];
        if matches!(state.health, Health::Stopped | Health::BlackHole) {
            return self.cut(server, true);
        }
        state.has_script |= with_source;
        let work = calls.iter().map(|call| call.weight).sum::<u64>() + 4;
        state.busy_until = state.busy_until.max(self.now) + Micros(work * self.nanos_per_weight / 1000);
        let (done, time) = (state.busy_until + state.delay, self.now.millis() + self.oracle.skew);
        let mut response =
            Response { time: self.servers.each[server].has_script.then_some(time), ..Response::default() };
        let jobs: Vec<_> = calls.iter().flat_map(|call| &call.jobs).copied().collect();
        response.statuses = calls.iter().flat_map(|call| self.servers.run(server, call, time)).collect();
        for (&job, verdict) in jobs.iter().zip(&response.statuses) {
            match verdict {
                Status::Done(reply) => self.oracle.ran(job, reply),
                Status::Failed | Status::Rejected => {
                    (response.server_fault, _) =
                        (Some(self.fault(FaultKind::Refused, server)), self.excuse(server))
                }
                _ => {}
            }
        }
        let Some(link) = self.links.get_mut(&(process, id)) else { return };
        link.arrivals[1] = link.arrivals[1].max(done + self.distance / 2);
        let at = link.arrivals[1];
        self.schedule(at, process, Step::Deliver(Input::Replied(id, response), jobs, sent_at));
    }

    fn answer_lookup(&mut self, process: usize, sources: &[Endpoint]) {
        let health =
            |source: usize| self.servers.each.get(source).map_or(Health::Well, |server| server.health);
        let answer = |source| match health(source) {
            Health::Stopped => Err(self.fault(FaultKind::Unreachable, source)),
            Health::BlackHole => Err(self.fault(FaultKind::Timeout, source)),
            Health::Well | Health::RefusesWrites => Ok(self.servers.map(source)),
        };
        let answers: Vec<_> = sources.iter().map(|source| answer(number(&source.address))).collect();
        let wait = match answers
            .iter()
            .any(|answer| answer.as_ref().is_err_and(|fault| fault.cause == FaultKind::Timeout))
        {
            true if answers.iter().any(Result::is_ok) => self.settings.timing.stagger,
            true => self.settings.timing.connect,
            false => Micros::ZERO,
        };
        self.schedule(
            self.now + self.distance / 2 + wait,
            process,
            Step::Deliver(Input::LookedUp(Survey(answers)), Vec::new(), self.now),
        );
    }

    /// One turn of a process, as the real driver would take it.
    fn drive(&mut self, index: usize, input: Option<Input>) {
        let shared = self.processes[index].dispatcher.clone();
        let mut dispatcher = shared.borrow_mut();
        dispatcher.advance(self.now);
        input.into_iter().for_each(|input| dispatcher.handle(input));
        dispatcher.poll(&mut |transmit| self.transmit(index, transmit));
        self.links.retain(|(process, id), _| *process != index || dispatcher.uses(*id));
        let deadline = dispatcher.deadline();
        assert!(deadline.is_none_or(|due| due > self.now), "invariant 5: the store asks to be run for ever");
        let (queued, nodes, events) = dispatcher.sizes();
        drop(dispatcher);
        let process = &mut self.processes[index];
        process.engine.exchange(Now { store: self.now, timers: self.now });
        let has_hurried = process.dispatcher.borrow().sizes().0 > queued;
        let (pending, due) = (process.engine.context().pending, process.engine.context().deadline());
        assert!(due.is_none_or(|due| due > self.now), "invariant 5: the engine asks to be run for ever");
        // Real timers are up to a millisecond late.
        process.timer =
            deadline.into_iter().chain(due).min().map(|due| due + Micros(self.rng.u64(..TIMER_SLOP.0)));
        let is_bounded = queued <= pending + 10_000 && nodes <= SERVERS && events <= MAX_EVENTS;
        assert!(is_bounded, "invariant 5: {queued} queued for {nodes} nodes");
        if self.judge(index) || has_hurried {
            self.processes[index].timer = Some(self.now);
        }
    }

    fn transmit(&mut self, process: usize, transmit: Transmit) {
        match transmit {
            Transmit::LookUp(sources) => {
                self.schedule(self.now + self.distance / 2, process, Step::Answer(sources))
            }
            Transmit::ProbeShards(id) => {
                let input = Input::ShardsProbed(id, self.servers.topology == Topology::Single);
                self.schedule(
                    self.now + self.distance * 4,
                    process,
                    Step::Deliver(input, Vec::new(), self.now),
                );
            }
            Transmit::Open(id, endpoint) => {
                let server = number(&endpoint.address);
                let health = self.servers.each[server].health;
                self.note(format!("process {process} opens {id:?} to {server}, which is {health:?}"));
                let silent = matches!(health, Health::Stopped | Health::BlackHole);
                self.links.insert(
                    (process, id),
                    Link { server, silent, sends_source: true, arrivals: [self.now; 2] },
                );
                silent.then(|| self.excuse(server));
                let input = match health {
                    Health::Stopped => Input::Closed(id, self.fault(FaultKind::Unreachable, server)),
                    Health::BlackHole if self.rng.bool() => return,
                    _ => Input::Opened(id),
                };
                self.schedule(self.now + self.distance, process, Step::Deliver(input, Vec::new(), self.now));
            }
            Transmit::Send(id, batch, jobs) => {
                let mut sent = batch.jobs.iter().map(|&id| &jobs.pending[id]);
                let entries =
                    batch.repeats.iter().map(|&count| sent.by_ref().take(count.into()).collect::<Vec<_>>());
                let calls: Vec<Call> = entries.map(|jobs| Call::new(&jobs)).collect();
                calls.iter().flat_map(|call| &call.jobs).for_each(|&job| self.oracle.sent(job));
                let first = calls.first().map(|call| call.jobs[0]);
                self.note(format!("process {process} sends {} on {id:?}, from {first:?}", batch.jobs.len()));
                let link = self.links.get_mut(&(process, id)).unwrap();
                link.arrivals[0] =
                    link.arrivals[0].max(self.now + self.distance / 2 + Micros(self.rng.u64(..50)));
                let (at, server, with_source) = (
                    link.arrivals[0],
                    link.server,
                    !batch.is_script && std::mem::take(&mut link.sends_source),
                );
                let with_source = with_source
                    || batch.reloads && !batch.is_script
                    || batch.jobs.iter().any(|&id| jobs.pending[id].needs_source);
                match link.silent {
                    true => self.excuse(server),
                    false => self.schedule(at, process, Step::Run(id, server, calls, with_source, self.now)),
                }
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.log.iter().for_each(|(at, event)| eprintln!("{:>10} µs  {event}", at.0));
            self.oracle.print_history(START);
            let (at, topology) = ((self.now - START).0, &self.servers.topology);
            eprintln!(
                "It failed at {at} µs: {topology:?}, {:?} away. Repeat it with SIM_SEED={}",
                self.distance, self.seed
            );
        }
    }
}
