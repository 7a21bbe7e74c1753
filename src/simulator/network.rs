//! The connections between the processes and the servers, and all that travels on them.

use super::servers::{Condition, Parcel, Payload, SERVERS, address, number};
use super::world::World;
use crate::clock::Micros;
use crate::store::call::Operation;
use crate::store::redis::discovery::Survey;
use crate::store::redis::dispatcher::{Dispatcher, Input, LinkId, Transmit};
use crate::store::redis::fault::{Fault, FaultKind};
use crate::store::redis::job::{Batch, Jobs, Packing, Response, Status};
use crate::store::redis::settings::{Endpoint, Topology};
use crate::store::rules::RulesOperation;
use std::collections::BTreeMap;

/// A fault excuses an outage for this long after its end: an attempt to connect may have begun under it.
const EXCUSED_FOR: Micros = Micros(2_000_000);

struct Wire {
    server: usize,
    /// Nothing passes it, either way.
    silent: bool,
    /// Something has been sent on it since, so its process can find that out.
    has_swallowed: bool,
    sends_source: bool,
    /// When the last bytes arrive, at the server and back. Later ones cannot overtake them.
    arrivals: [Micros; 2],
}

/// A batch on its way to a server.
struct Shipment {
    link: LinkId,
    server: usize,
    parcels: Vec<Parcel>,
    packing: Packing,
    has_source: bool,
    sent_at: Micros,
}

enum Arrival {
    Batch(Shipment),
    /// At the process. A reply comes with its jobs, and with when they were sent.
    Input(Input, Vec<usize>, Micros),
    Lookup(Vec<Endpoint>),
}

#[derive(Default)]
pub struct Network {
    /// Until when each server may be reported down.
    excused: [Micros; SERVERS],
    /// By process.
    wires: BTreeMap<(usize, LinkId), Wire>,
    agenda: BTreeMap<(Micros, u64), (usize, Arrival)>,
    scheduled: u64,
}

impl Network {
    pub fn next_arrival(&self) -> Option<Micros> {
        self.agenda.first_key_value().map(|(key, _)| key.0)
    }

    pub fn close_unused(&mut self, process: usize, dispatcher: &Dispatcher) {
        self.wires.retain(|&(owner, link), _| owner != process || dispatcher.uses(link));
    }

    fn schedule(&mut self, at: Micros, process: usize, arrival: Arrival) {
        self.scheduled += 1;
        self.agenda.insert((at, self.scheduled), (process, arrival));
    }
}

impl World {
    fn excuse(&mut self, server: usize) {
        self.network.excused[server] = self.now + self.settings.timing.timeout + EXCUSED_FOR;
    }

    pub fn excuse_the_unwell(&mut self) {
        (0..SERVERS).for_each(|server| _ = self.is_unwell(server).then(|| self.excuse(server)));
    }

    /// Whether the process has cause to report the fault's server as down.
    pub fn is_excused(&self, process: usize, fault: &Fault) -> bool {
        let server = number(&Endpoint::parse(&fault.server).unwrap().address);
        let is_lately = |until: &Micros| self.now <= *until + self.processes[process].stalled_for;
        self.network.excused.get(server).is_some_and(|until| is_lately(until) || self.is_unwell(server))
    }

    /// Whether a server is stopped, silent, refusing, or too slow to be sure of answering in time.
    fn is_unwell(&self, server: usize) -> bool {
        let state = self.servers.each[server];
        state.condition != Condition::Well
            || self.distance * 3 + state.delay + Micros(20_000) >= self.settings.timing.silence
    }

    /// Closes a server's connections, or with `silently` lets them go quiet for good.
    pub fn cut(&mut self, server: usize, silently: bool) {
        self.excuse(server);
        let cut = self.network.wires.iter_mut().filter(|(_, wire)| wire.server == server && !wire.silent);
        for (process, link) in cut.map(|(key, wire)| (wire.silent = true, *key).1).collect::<Vec<_>>() {
            if !silently {
                self.deliver(
                    self.distance / 2,
                    process,
                    Input::Closed(link, self.fault(FaultKind::Dropped, server)),
                );
            }
        }
    }

    fn fault(&self, cause: FaultKind, server: usize) -> Fault {
        Fault::new(cause, &self.settings.server(address(server)), "simulated")
    }

    fn deliver(&mut self, after: Micros, process: usize, input: Input) {
        self.network.schedule(self.now + after, process, Arrival::Input(input, Vec::new(), self.now));
    }

    pub fn take_arrival(&mut self) {
        let ((_, serial), (process, arrival)) = self.network.agenda.pop_first().expect("one is due");
        let awake_at = self.processes[process].stalled_until;
        match arrival {
            Arrival::Batch(shipment) => self.run(process, shipment),
            Arrival::Lookup(sources) => self.answer_lookup(process, &sources),
            // It keeps its serial, so that what arrives just as the stall ends cannot overtake it.
            Arrival::Input(..) if self.now < awake_at => {
                _ = self.network.agenda.insert((awake_at, serial), (process, arrival))
            }
            Arrival::Input(Input::Replied(link, _), ..)
                if self.network.wires.get(&(process, link)).is_none_or(|wire| wire.silent) => {}
            Arrival::Input(input, jobs, sent_at) => {
                if let Input::Replied(_, response) = &input {
                    self.oracle.measured(process, self.now - sent_at);
                    jobs.iter()
                        .zip(&response.statuses)
                        .for_each(|(job, status)| self.oracle.replied(*job, status));
                }
                self.drive(process, Some(input));
            }
        }
    }

    fn run(
        &mut self,
        process: usize,
        Shipment { link, server, parcels, packing, has_source, sent_at }: Shipment,
    ) {
        let state = &mut self.servers.each[server];
        if matches!(state.condition, Condition::Stopped | Condition::BlackHole) {
            return self.cut(server, true);
        }
        state.has_script |= has_source;
        let work = parcels.iter().map(|parcel| parcel.weight).sum::<u64>() + 4;
        state.busy_until = state.busy_until.max(self.now) + Micros(work * self.nanos_per_weight / 1000);
        let (done, time) = (state.busy_until + state.delay, self.now + self.oracle.skew.micros());
        let mut response =
            Response { time: state.has_script.then_some(time.millis()), ..Response::default() };
        for parcel in &parcels {
            let first_slot = if packing == Packing::Together { parcels[0].slot } else { parcel.slot };
            response.statuses.extend(self.servers.run(server, parcel, first_slot, time));
            if let Payload::Admin(operation) = &parcel.payload {
                let is_get =
                    matches!(**operation, Operation::Rules(RulesOperation::Version { thorough: false }));
                response.time = (!is_get).then_some(time.millis());
                if let Operation::Rules(RulesOperation::Edit { .. } | RulesOperation::Rewrite { .. }) =
                    **operation
                {
                    self.oracle.rules.stored(&self.servers.data.rules.stored.rules, false, self.now);
                }
            }
        }
        let jobs: Vec<_> = parcels.iter().flat_map(Parcel::jobs).copied().collect();
        for (&job, status) in jobs.iter().zip(&response.statuses) {
            let request = self.tap.borrow().jobs[job].clone();
            self.note(Some(&request), format_args!("server {server} has job {job}: {status:?}"));
            match status {
                Status::Done(reply) => self.oracle.ran(job, reply),
                Status::Failed | Status::Rejected => {
                    response.server_fault.get_or_insert_with(|| self.fault(FaultKind::Refused, server));
                    self.excuse(server);
                }
                _ => {}
            }
        }
        let Some(wire) = self.network.wires.get_mut(&(process, link)) else { return };
        wire.arrivals[1] = wire.arrivals[1].max(done + self.distance / 2);
        let at = wire.arrivals[1];
        self.network.schedule(at, process, Arrival::Input(Input::Replied(link, response), jobs, sent_at));
    }

    fn answer_lookup(&mut self, process: usize, sources: &[Endpoint]) {
        let answer = |source: usize| match self.servers.each.get(source).map(|server| server.condition) {
            Some(Condition::Stopped) => Err(self.fault(FaultKind::Unreachable, source)),
            Some(Condition::BlackHole) => Err(self.fault(FaultKind::Timeout, source)),
            _ => Ok(self.servers.map(source)),
        };
        let answers: Vec<_> = sources.iter().map(|source| answer(number(&source.address))).collect();
        let has_timeout = answers
            .iter()
            .any(|answer| answer.as_ref().is_err_and(|fault| fault.cause == FaultKind::Timeout));
        let wait = match has_timeout {
            true if answers.iter().any(Result::is_ok) => self.settings.timing.stagger,
            true => self.settings.timing.connect,
            false => Micros::ZERO,
        };
        self.deliver(self.distance / 2 + wait, process, Input::LookedUp(Survey(answers)));
    }

    pub fn transmit(&mut self, process: usize, transmit: Transmit) {
        match transmit {
            Transmit::LookUp(sources) => {
                self.network.schedule(self.now + self.distance / 2, process, Arrival::Lookup(sources))
            }
            Transmit::ProbeShards(link) => {
                let is_single = self.servers.topology == Topology::Single && !self.servers.is_proxy;
                let is_shown = is_single && self.servers.each[0].condition == Condition::Well;
                self.deliver(self.distance * 4, process, Input::ShardsProbed(link, is_shown));
            }
            Transmit::Open(link, endpoint) => self.open(process, link, number(&endpoint.address)),
            Transmit::Send(link, batch, jobs) => self.send(process, link, batch, jobs),
        }
    }

    fn open(&mut self, process: usize, link: LinkId, server: usize) {
        let condition = self.servers.each[server].condition;
        self.note(None, format_args!("process {process} opens {link:?} to {server}, which is {condition:?}"));
        let silent = matches!(condition, Condition::Stopped | Condition::BlackHole);
        self.network.wires.insert(
            (process, link),
            Wire { server, silent, has_swallowed: false, sends_source: true, arrivals: [self.now; 2] },
        );
        silent.then(|| self.excuse(server));
        let input = match condition {
            Condition::Stopped => Input::Closed(link, self.fault(FaultKind::Unreachable, server)),
            Condition::BlackHole if self.rng.bool() => return,
            _ => Input::Opened(link),
        };
        self.deliver(self.distance, process, input);
    }

    fn send(&mut self, process: usize, link: LinkId, batch: &Batch, jobs: &Jobs) {
        let sent: Vec<_> = batch.jobs.iter().map(|&id| &jobs.pending[id]).collect();
        let mut rest = &sent[..];
        let entries = batch.repeats.iter().filter_map(|&count| rest.split_off(..usize::from(count)));
        let parcels: Vec<_> = entries.map(|jobs| Parcel::new(jobs, &self.tap.borrow().jobs)).collect();
        parcels.iter().flat_map(Parcel::jobs).for_each(|&job| self.oracle.sent(job));
        let wire = self.network.wires.get_mut(&(process, link)).expect("it is open");
        wire.arrivals[0] = wire.arrivals[0].max(self.now + self.distance / 2 + Micros(self.rng.u64(..50)));
        let has_source = !batch.is_script && (std::mem::take(&mut wire.sends_source) || batch.reloads)
            || sent.iter().any(|job| job.needs_source);
        let (at, server, packing) = (wire.arrivals[0], wire.server, batch.packing);
        let shipment = Shipment { link, server, parcels, packing, has_source, sent_at: self.now };
        if wire.silent {
            if !std::mem::replace(&mut wire.has_swallowed, true) {
                let recovered = self.recovered_from(self.now);
                self.oracle.counts_from = self.oracle.counts_from.map(|from| from.max(recovered));
            }
            self.excuse(server)
        } else {
            self.network.schedule(at, process, Arrival::Batch(shipment))
        }
    }
}
