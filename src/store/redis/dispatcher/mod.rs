//! Routes, batches and times every job, and does no I/O.
//!
//! As in quinn-proto, requests, [`Input`]s and the time go in. [`Transmit`]s, outcomes and the next deadline come
//! out. The deadline is worked out from what is pending, so no work can be left without a timer.

mod breaker;
mod exchange;
mod load;
mod map;
mod node;
mod routing;
mod sharding;

use super::discovery::{self, Survey};
use super::fault::{Fault, FaultKind};
use super::job::{Batch, JobId, Jobs, Packing, Response, Work};
use super::outcomes::Outcomes;
use super::settings::{Endpoint, Settings, Topology};
use crate::clock::Micros;
use crate::event::Event;
use crate::stats::{Histogram, Traffic};
use crate::store::Failure;
use map::{Lookup, Routing};
pub use node::LinkId;
use node::{LinkState, Node};
use sharding::Sharding;
use slab::Slab;
use std::collections::VecDeque;
use std::sync::Arc;

/// With work pending, the dispatcher asks to be run this often, so that it notices a stall.
const HEARTBEAT: Micros = Micros(25_000);
/// If it is run this much too late, the process was stalled. That time counts against no job and no server.
const STALL: Micros = Micros(5000);
/// Events that wait for a blocked event loop. Later ones are dropped.
pub const MAX_EVENTS: usize = 64;

pub enum Input {
    Opened(LinkId),
    /// To the oldest batch in flight.
    Replied(LinkId, Response),
    Closed(LinkId, Fault),
    LookedUp(Survey),
    /// The end of a `ProbeShards`. True if it has shown a single server.
    ShardsProbed(LinkId, bool),
}

pub enum Transmit<'a> {
    Open(LinkId, &'a Endpoint),
    Send(LinkId, &'a Batch, &'a Jobs),
    LookUp(Vec<Endpoint>),
    /// Asks whether this connection's address is a single server, on another connection.
    ProbeShards(LinkId),
}

/// The answers to the methods of `Store` that have these names, as of one exchange.
#[derive(Clone, Copy, Default)]
pub struct Health {
    pub clock_offset: i64,
    pub is_keeping_up: bool,
    /// Redis is known to be one server, and it answers.
    pub is_single: bool,
}

pub struct Dispatcher {
    settings: Arc<Settings>,
    /// The process's clock, less `stalled`. Every time in here is on this one.
    now: Micros,
    stalled: Micros,
    /// Redis's clock when it ran the last script, less the process's when that was sent.
    redis_offset: i64,
    jobs: Jobs,
    retries: VecDeque<(Micros, JobId)>,
    nodes: Slab<Node>,
    routing: Routing,
    /// It may turn out true of a plain URL.
    cluster: bool,
    sharding: Sharding,
    links_opened: u64,
    /// A connection that had answered was lost, or a new one has answered.
    links_changed: bool,
    events: Vec<Event>,
    key_fault_at: Micros,
    late_at: Micros,
    batch_size: Histogram,
    latency: Histogram,
    key: Vec<u8>,
}

impl Dispatcher {
    pub fn new(settings: Arc<Settings>, now: Micros) -> Self {
        let cluster = settings.topology == Topology::Cluster;
        let mut dispatcher = Self {
            settings: settings.clone(),
            now,
            stalled: Micros::ZERO,
            redis_offset: 0,
            jobs: Jobs::default(),
            retries: VecDeque::new(),
            nodes: Slab::new(),
            routing: Routing::new(),
            cluster,
            sharding: Sharding::new(&settings),
            links_opened: 0,
            links_changed: false,
            events: Vec::new(),
            key_fault_at: Micros::ZERO,
            late_at: Micros::ZERO,
            batch_size: Histogram::default(),
            latency: Histogram::default(),
            key: Vec::new(),
        };
        if settings.topology == Topology::Single {
            dispatcher.adopt(discovery::whole(settings.seeds[0].address.clone()));
        }
        dispatcher
    }

    /// Sets the time for the calls that follow. They must end with `poll`.
    pub fn advance(&mut self, now: Micros) {
        let may_be_late = now > self.now + self.stalled + STALL;
        if let Some(due) = may_be_late.then(|| self.deadline()).flatten().filter(|due| now > *due + STALL) {
            // It resumes a little before what was due, so that replies that came meanwhile are read first.
            let early = due - self.settings.timing.margin;
            self.stalled += now - if early > self.now + self.stalled { early } else { due };
        }
        self.now = self.now.max(now.saturating_sub(self.stalled));
    }

    #[inline]
    pub fn submit(&mut self, work: Work) {
        let id = self.jobs.add(work, self.now);
        self.route(id);
    }

    /// Fails work that a panic has kept from being submitted.
    pub fn refuse(&mut self, work: Work) {
        self.jobs.hand_over(work, Err(Failure::Outage), self.now, false);
    }

    pub fn handle(&mut self, input: Input) {
        match input {
            Input::Opened(link) if self.uses(link) => {
                self.nodes[link.node].link = LinkState::Open { serial: link.serial, proven: false }
            }
            Input::Replied(link, response) if self.uses(link) => self.receive(link, response),
            Input::Closed(link, fault) if self.uses(link) => self.lose_link(link.node, fault),
            Input::Opened(_) | Input::Replied(..) | Input::Closed(..) => {}
            Input::LookedUp(survey) => self.end_lookup(survey),
            Input::ShardsProbed(link, is_single) => self.sharding.end_probe(link, is_single, self.now),
        }
    }

    /// Does all that is due.
    pub fn poll(&mut self, transmit: &mut impl FnMut(Transmit)) {
        self.expire();
        if self.routing.held_until.is_some_and(|until| until <= self.now) {
            self.release_held();
        }
        while let Some(&(_, id)) = self.retries.front().filter(|(due, _)| *due <= self.now) {
            self.retries.pop_front();
            self.route(id);
        }
        if self.looks_up_at().is_some_and(|due| due <= self.now) {
            self.routing.lookup = Lookup::Running { again: false };
            transmit(Transmit::LookUp(self.sources()));
        }
        (0..self.nodes.capacity()).for_each(|index| self.poll_node(index, transmit));
        self.report_lateness();
    }

    /// When `poll` must next be called, on the process's clock. `None` if the store is idle.
    pub fn deadline(&self) -> Option<Micros> {
        let timing = self.settings.timing;
        let nodes = self.nodes.iter().flat_map(|(_, node)| {
            [
                node.opens_at(self.now),
                node.times_out_at(timing),
                node.sends_at(self.now).filter(|due| *due > self.now),
            ]
        });
        let oldest = self.jobs.pending.front().map(|job| job.since + timing.deadline);
        let own =
            [oldest, self.retries.front().map(|retry| retry.0), self.routing.held_until, self.looks_up_at()];
        Some(nodes.chain(own).flatten().min()?.clamp(self.now, self.now + HEARTBEAT) + self.stalled)
    }

    /// A connection that is no longer used should be closed.
    pub fn uses(&self, link: LinkId) -> bool {
        let current = self.nodes.get(link.node).map(|node| node.link);
        matches!(current, Some(LinkState::Opening { serial, .. } | LinkState::Open { serial, .. }) if serial == link.serial)
    }

    fn packing(&self) -> Packing {
        if self.sharding.is_single(|link| self.uses(link)) {
            Packing::Together
        } else if self.cluster && !self.settings.sharded {
            Packing::Apart
        } else {
            Packing::Anchored
        }
    }

    pub fn health(&self) -> Health {
        let nodes = || self.nodes.iter().map(|(_, node)| node);
        let answers = self.latency.count() > 0
            && self.routing.breaker.is_closed()
            && nodes().all(|node| node.breaker.is_closed());
        // Charges are sent ahead of queued checks. They may use only half of the in-flight limit, so that checks are not starved.
        let has_room = |node: &Node| {
            node.load.room(self.settings.timing, false) > node.load.in_flight + 2 * node.queue.len() as u64
        };
        Health {
            clock_offset: self.redis_offset,
            is_keeping_up: answers && nodes().all(|node| node.retired || node.is_proven() && has_room(node)),
            is_single: answers && self.packing() == Packing::Together,
        }
    }

    pub fn has_output(&self) -> bool {
        !self.jobs.finished.is_empty()
            || !self.events.is_empty()
            || self.links_changed
            || self.jobs.has_ended_calls
    }

    /// True if a connection has been lost or regained since the last call.
    pub fn take_output(&mut self, finished: &mut Outcomes, events: &mut Vec<Event>) -> bool {
        finished.take_from(&mut self.jobs.finished, self.stalled);
        events.append(&mut self.events);
        self.jobs.has_ended_calls = false;
        std::mem::take(&mut self.links_changed)
    }

    /// After a panic: fails every job, and starts afresh in an outage.
    pub fn restart(&mut self) {
        let broken = std::mem::replace(self, Self::new(self.settings.clone(), self.now));
        (self.jobs, self.events, self.stalled) = (broken.jobs, broken.events, broken.stalled);
        self.fail(self.jobs.pending.indices().collect());
        let fault = Fault::new(FaultKind::Dropped, &self.settings.seeds[0], "an internal error");
        if self.nodes.is_empty() { self.lose_map(fault) } else { self.trip(0, fault) }
    }

    fn report(&mut self, event: Option<Event>) {
        let room = MAX_EVENTS - self.events.len();
        self.events.extend(event.into_iter().take(room));
    }

    fn fail(&mut self, ids: Vec<JobId>) {
        ids.into_iter().for_each(|id| self.jobs.finish(id, Err(Failure::Outage), self.now));
    }

    pub fn traffic(&self) -> Traffic {
        let serving = || self.nodes.iter().map(|(_, node)| node).filter(|node| !node.retired);
        let down = serving().filter(|node| !node.breaker.is_closed()).count();
        let is_ready =
            |node: &Node| matches!(node.link, LinkState::Idle | LinkState::Open { proven: true, .. });
        let connection = match down {
            _ if self.routing.breaker.is_open() => "down",
            0 if !self.routing.breaker.is_closed() => "degraded",
            0 if self.routing.map.is_empty() || !serving().all(is_ready) => "connecting",
            0 if serving().all(|node| node.link == LinkState::Idle) => "idle",
            0 => "connected",
            _ if down == serving().count() => "down",
            _ => "degraded",
        };
        Traffic {
            connection,
            batch_size: self.batch_size.spread(1.0),
            latency_ms: self.latency.spread(1000.0),
            local_keys: 0,
        }
    }

    /// How many ids are queued, and how many nodes and events there are.
    #[cfg(test)]
    pub fn sizes(&self) -> (usize, usize, usize) {
        let queued = self.nodes.iter().map(|(_, node)| node.queue.len()).sum::<usize>();
        (queued + self.retries.len() + self.routing.held.len(), self.nodes.len(), self.events.len())
    }
}
