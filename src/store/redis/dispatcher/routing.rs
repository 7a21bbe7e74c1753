//! Gives each job to the node that serves its slot, and follows changes of the map.

use super::Dispatcher;
use super::breaker::Breaker;
use super::map::Lookup;
use super::node::Node;
use super::sharding::Sharding;
use crate::clock::Micros;
use crate::store::Failure;
use crate::store::redis::discovery::{self, Map, Survey};
use crate::store::redis::fault::{Fault, FaultKind};
use crate::store::redis::job::{Job, JobId};
use crate::store::redis::settings::{Endpoint, ServerAddress, Topology};

/// A map that is older is checked when a job comes. After a sentinel's planned failover the old primary goes on
/// taking writes for several seconds, so no error would tell us.
const MAP_TRUSTED_FOR: Micros = Micros(1_000_000);
/// How many of a cluster's nodes are asked for its map.
const NODES_ASKED: usize = 3;

impl Dispatcher {
    #[inline]
    pub(super) fn route(&mut self, id: JobId) {
        let Some(job) = self.jobs.pending.get_mut(id) else { return };
        job.bucket_time =
            Micros((self.now + self.stalled).0.saturating_add_signed(self.redis_offset)).millis();
        (job.node, job.asking) = (None, false);
        let mut slot = 0;
        if self.cluster {
            job.write_first_key(&mut self.key, &self.settings.prefix);
            slot = discovery::slot(&self.key);
        }
        let node = self.routing.slots[slot].map(usize::from);
        if let Some(node) =
            node.filter(|_| self.has_lookups() && self.now >= self.routing.looked_up_at + MAP_TRUSTED_FOR)
        {
            self.check_map(node);
        }
        match node {
            _ if self.routing.held_until.is_some() => self.routing.held.push(id),
            Some(node) => self.enqueue(id, node),
            None if self.routing.map.is_empty() && self.routing.breaker.is_closed() => {
                self.routing.held.push(id)
            }
            None => {
                if !self.routing.map.is_empty() {
                    let fault = Fault::new(
                        FaultKind::Refused,
                        &self.settings.seeds[0],
                        format!("no node serves slot {slot}"),
                    );
                    let event = self.routing.breaker.fail(Breaker::HalfOpen, fault, self.now);
                    self.report(event);
                }
                self.routing.want_lookup();
                self.jobs.finish(id, Err(Failure::Outage), self.now);
            }
        }
    }

    #[inline]
    pub(super) fn enqueue(&mut self, id: JobId, index: usize) {
        let (job, node) = (&mut self.jobs.pending[id], &mut self.nodes[index]);
        if !node.takes(job) {
            return self.jobs.finish(id, Err(Failure::Outage), self.now);
        }
        job.node = Some(index);
        node.push(id, job, self.settings.timing);
    }

    /// A node that has been quiet may have failed over unseen, so jobs wait for a new map while they have time.
    fn check_map(&mut self, index: usize) {
        let node = &self.nodes[index];
        let is_quiet = node.flights.is_empty() && self.now >= node.last_reply + MAP_TRUSTED_FOR;
        if self.routing.lookup == Lookup::Settled && (is_quiet || !self.cluster) {
            self.routing.want_lookup();
            // Two round trips are kept, to connect to a new primary and to ask it.
            let deadline = self.settings.timing.deadline;
            let spare = deadline.saturating_sub(node.load.distance * 2).min(deadline / 2);
            self.routing.held_until = (is_quiet && self.routing.answered).then_some(self.now + spare);
        }
    }

    pub(super) fn release_held(&mut self) {
        self.routing.held_until = None;
        std::mem::take(&mut self.routing.held).into_iter().for_each(|id| self.route(id));
    }

    fn has_lookups(&self) -> bool {
        self.cluster || self.settings.topology != Topology::Single
    }

    fn is_troubled(&self) -> bool {
        self.nodes.iter().any(|(_, node)| node.breaker.is_open())
    }

    pub(super) fn looks_up_at(&self) -> Option<Micros> {
        self.has_lookups().then(|| self.routing.looks_up_at(self.is_troubled())).flatten()
    }

    /// Every sentinel, or a few of a cluster's healthy nodes, with its seeds if one is down.
    pub(super) fn sources(&self) -> Vec<Endpoint> {
        let healthy = self.nodes.iter().filter(|(_, node)| self.cluster && node.breaker.is_closed());
        let mut sources: Vec<_> = healthy.take(NODES_ASKED).map(|(_, node)| node.endpoint.clone()).collect();
        if sources.is_empty() || self.is_troubled() || !self.routing.answered {
            let is_new = |seed: &&Endpoint| sources.iter().all(|source| source.address != seed.address);
            sources.extend(self.settings.seeds.iter().filter(is_new).cloned().collect::<Vec<_>>());
        }
        sources
    }

    pub(super) fn end_lookup(&mut self, survey: Survey) {
        let elected = survey.elect(&self.routing.map, self.is_troubled());
        self.routing.end_lookup(elected.is_ok(), self.now);
        match elected {
            Ok(map) => self.adopt(map),
            Err(fault) if self.routing.map.is_empty() => self.lose_map(fault),
            Err(_) => {}
        }
        self.release_held();
    }

    pub(super) fn lose_map(&mut self, fault: Fault) {
        let event = self.routing.breaker.fail(Breaker::Open, fault, self.now);
        self.report(event);
        self.release_held();
    }

    pub(super) fn adopt(&mut self, map: Map) {
        self.nodes.iter_mut().for_each(|(_, node)| node.retired = true);
        self.routing.slots.fill(None);
        for (slots, address) in &map {
            let node = self.node_at(address);
            self.nodes[node].retired = false;
            self.routing.slots[slots.clone()].fill(Some(node as u16));
        }
        self.routing.map = map;
        let is_whole = self.routing.slots.iter().all(Option::is_some);
        let (mut ended, mut unsent) = (vec![self.routing.breaker.succeed(is_whole, self.now)], Vec::new());
        self.nodes.retain(|_, node| {
            if node.retired {
                unsent.extend(std::iter::from_fn(|| node.queue.pop()));
            }
            let stays = !node.retired || node.flights.iter().any(|flight| !flight.jobs.is_empty());
            ended.extend((!stays).then(|| node.breaker.succeed(true, self.now)));
            stays
        });
        ended.into_iter().for_each(|event| self.report(event));
        for id in unsent {
            self.jobs.pending.get_mut(id).into_iter().for_each(Job::note_retry);
            self.route(id);
        }
    }

    /// A redirect shows that Redis is a cluster, whatever the options said.
    pub(super) fn cluster_node(&mut self, address: ServerAddress) -> usize {
        (self.cluster, self.sharding) = (true, Sharding::Sharded);
        self.node_at(&address)
    }

    fn node_at(&mut self, address: &ServerAddress) -> usize {
        let known =
            self.nodes.iter().find(|(_, node)| node.endpoint.address == *address).map(|(index, _)| index);
        known.unwrap_or_else(|| self.nodes.insert(Node::new(self.settings.server(address.clone()), self.now)))
    }
}
