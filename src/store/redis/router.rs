//! Chooses each job's node, follows redirects, and keeps the map of servers current.

use super::discovery::{self, Map, SLOTS};
use super::fault::{Cause, Fault};
use super::node::{Node, PROBE_PAUSE};
use super::settings::{Endpoint, Place, Settings, Topology};
use super::shared::{Bounce, Outage, Shared};
use super::{Event, Finished, Job};
use crate::clock::{self, Micros, STALL};
use crate::stats::Traffic;
use crate::store::Undone;
use futures_util::FutureExt;
use slab::Slab;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::time::Sleep;
use tokio_util::task::AbortOnDropHandle;

/// Sentinels are asked this often while there is traffic. After a planned failover the old primary goes on
/// taking writes for several seconds, so no error would tell us.
const SENTINEL_POLL: Micros = 1_000_000;
/// A job that is sent back more often than this waits for the next tick each time.
const QUICK_BOUNCES: u8 = 3;
const NO_NODE: u32 = u32::MAX;

pub struct Router {
    shared: Shared,
    nodes: Slab<Node>,
    /// The node of each slot. Empty until the servers are known.
    slots: Vec<u32>,
    /// Jobs that wait for the next tick, or for the map.
    parked: Vec<Job>,
    cluster: bool,
    locating: Option<AbortOnDropHandle<Result<Map, Fault>>>,
    located_at: Micros,
    /// While no map could be had at all.
    outage: Outage,
    timer: Option<Pin<Box<Sleep>>>,
    /// When the timer is due. `None` while idle, so that an idle store wakes nothing.
    next_tick: Option<Micros>,
    active: bool,
    /// After a stall, deadlines are held back for as long as it took, or for one timeout if that is less.
    grace_until: Micros,
    rung: bool,
    key: Vec<u8>,
}

impl Router {
    pub fn new(settings: Settings, runtime: Handle) -> Self {
        let mut router = Self {
            cluster: settings.topology == Topology::Cluster,
            shared: Shared::new(Arc::new(settings), runtime),
            nodes: Slab::new(),
            slots: Vec::new(),
            parked: Vec::new(),
            locating: None,
            located_at: 0,
            outage: Outage::default(),
            timer: None,
            next_tick: None,
            active: false,
            grace_until: 0,
            rung: false,
            key: Vec::new(),
        };
        router.shared.split = router.cluster;
        match router.shared.settings.topology {
            Topology::Single => router.adopt(discovery::whole(router.shared.settings.seeds[0].place.clone())),
            Topology::Cluster | Topology::Sentinel(_) => router.shared.doubt = true,
        }
        router
    }

    /// Called on the JS thread.
    pub fn submit(&mut self, jobs: &mut Vec<Job>) {
        let Some(newest) = jobs.last() else { return };
        self.shared.now = self.shared.now.max(newest.since);
        jobs.drain(..).for_each(|job| self.route(job));
        self.shared.doubt |= self.has_sentinels() && self.shared.now >= self.located_at + SENTINEL_POLL;
        self.dispatch();
        if !std::mem::replace(&mut self.active, true) && self.next_tick.is_none() {
            self.shared.waker.wake_by_ref();
        }
    }

    pub fn take(&mut self, finished: &mut Vec<Finished>, events: &mut Vec<Event>) {
        self.rung = false;
        std::mem::swap(finished, &mut self.shared.finished);
        events.append(&mut self.shared.events);
    }

    pub fn should_ring(&mut self) -> bool {
        let news = !self.shared.finished.is_empty() || !self.shared.events.is_empty();
        news && !std::mem::replace(&mut self.rung, true)
    }

    /// Called on the I/O thread whenever a socket, a task or the timer has something.
    pub fn poll(&mut self, cx: &mut Context, now: Micros) {
        self.shared.now = self.shared.now.max(now);
        self.shared.waker.clone_from(cx.waker());
        if let Some(Poll::Ready(located)) = self.locating.as_mut().map(|task| task.poll_unpin(cx)) {
            (self.locating, self.located_at) = (None, now);
            match located {
                Ok(Ok(map)) => self.adopt(map),
                Ok(Err(fault)) if self.slots.is_empty() => self.lose_map(fault),
                _ => {}
            }
            self.shared.doubt |= self.slots.is_empty();
        }
        self.nodes.iter_mut().for_each(|(_, node)| node.poll(cx, &mut self.shared));
        self.poll_timer(cx);
        self.dispatch();
    }

    /// After a panic: gives up every job and starts each connection afresh.
    pub fn restart(&mut self) {
        let bounced = std::mem::take(&mut self.shared.bounced).into_iter().map(|(job, _)| job);
        self.shared.give_up(self.parked.drain(..).chain(bounced), Undone::Outage);
        for (_, node) in &mut self.nodes {
            node.trip(Fault::new(Cause::Dropped, &node.endpoint, "an internal error"), &mut self.shared);
        }
    }

    fn has_sentinels(&self) -> bool {
        matches!(self.shared.settings.topology, Topology::Sentinel(_))
    }

    #[inline]
    fn route(&mut self, mut job: Job) {
        job.named = self.shared.redis_time();
        let mut slot = 0;
        if self.cluster {
            job.op.limiter.scope.write_key(
                &mut self.key,
                &self.shared.settings.prefix,
                &job.client,
                0,
                job.named,
            );
            slot = discovery::slot(&self.key);
        }
        match self.slots.get(slot).and_then(|node| self.nodes.get_mut(*node as usize)) {
            Some(node) => node.push(job, &mut self.shared),
            None if self.slots.is_empty() && self.outage.fault().is_none() => self.parked.push(job),
            None => {
                self.shared.doubt = true;
                self.shared.finish(job, Err(Undone::Outage));
            }
        }
    }

    /// Routes what came back, writes what is due, and asks for a new map if this one is in doubt.
    fn dispatch(&mut self) {
        for (job, bounce) in
            std::mem::take(&mut self.shared.bounced).into_iter().filter(|(job, _)| !job.answered)
        {
            self.follow(job, bounce);
        }
        self.nodes.iter_mut().for_each(|(_, node)| node.send(&mut self.shared));
        if self.shared.doubt && self.locating.is_none() {
            self.shared.doubt = false;
            self.locate();
        }
    }

    fn follow(&mut self, mut job: Job, bounce: Bounce) {
        job.bounces = job.bounces.saturating_add(1);
        job.asking = false;
        let mut importer = None;
        match bounce {
            Bounce::Again => {}
            Bounce::Later => return self.parked.push(job),
            Bounce::CrossSlot => self.shared.split = true,
            Bounce::Ask(place) => importer = Some(self.node_at(place)),
            Bounce::Moved(slot, place) => {
                let node = self.node_at(place);
                self.nodes[node].retired = false;
                self.slots[slot] = node as u32;
                self.shared.doubt = true;
                (self.cluster, self.shared.split) = (true, true);
            }
        }
        match importer {
            _ if self.is_too_late(&job) => self.shared.finish(job, Err(Undone::Outage)),
            Some(node) => {
                (self.cluster, self.shared.split, job.asking) = (true, true, true);
                self.nodes[node].push(job, &mut self.shared);
            }
            None if job.bounces > QUICK_BOUNCES => self.parked.push(job),
            None => self.route(job),
        }
    }

    /// A job that Redis keeps sending back is given up while it has time left, so that its deadline is not
    /// taken for the server's silence.
    fn is_too_late(&self, job: &Job) -> bool {
        job.bounces > 1 && self.shared.now >= job.since + self.shared.settings.timeout * 3 / 4
    }

    fn node_at(&mut self, place: Place) -> usize {
        self.nodes
            .iter()
            .find(|(_, node)| node.endpoint.place == place)
            .map(|(index, _)| index)
            .unwrap_or_else(|| {
                let mut node = Node::new(self.shared.settings.server(place), &self.shared);
                node.retired = true;
                self.nodes.insert(node)
            })
    }

    fn locate(&mut self) {
        if !self.cluster && !self.has_sentinels() {
            return;
        }
        let known = self.nodes.iter().filter(|(_, node)| self.cluster && node.outage.fault().is_none());
        let mut sources: Vec<Endpoint> = known.map(|(_, node)| node.endpoint.clone()).collect();
        let settings = self.shared.settings.clone();
        let others =
            settings.seeds.iter().filter(|seed| sources.iter().all(|known| known.place != seed.place));
        sources.extend(others.cloned().collect::<Vec<_>>());
        // A source that is cut off from the rest must not be the one that answers every time.
        let first = (self.located_at % sources.len() as u64) as usize;
        sources.rotate_left(first);
        let rested = Duration::from_micros(self.shared.now.saturating_sub(self.located_at));
        let work = async move { discovery::locate(&settings, sources).await };
        self.locating = Some(self.shared.spawn(PROBE_PAUSE.saturating_sub(rested), work));
    }

    fn adopt(&mut self, map: Map) {
        self.outage.end(&mut self.shared);
        self.nodes.iter_mut().for_each(|(_, node)| node.retired = true);
        self.slots = vec![NO_NODE; SLOTS];
        for (slots, place) in map {
            let node = self.node_at(place);
            self.nodes[node].retired = false;
            self.slots[slots].fill(node as u32);
        }
        for (_, node) in self.nodes.iter_mut().filter(|(_, node)| node.retired) {
            node.hand_back(&mut self.shared);
        }
        self.drop_retired();
        std::mem::take(&mut self.parked).into_iter().for_each(|job| self.route(job));
    }

    fn drop_retired(&mut self) {
        self.nodes.retain(|_, node| {
            let keep = !node.retired || node.is_busy();
            if !keep {
                node.outage.end(&mut self.shared);
            }
            keep
        });
    }

    fn lose_map(&mut self, fault: Fault) {
        self.outage.begin(fault, &mut self.shared);
        self.shared.give_up(self.parked.drain(..), Undone::Outage);
    }

    fn poll_timer(&mut self, cx: &mut Context) {
        if let Some(due) = self.next_tick {
            if self.timer.as_mut().is_some_and(|timer| timer.poll_unpin(cx).is_pending()) {
                return;
            }
            self.tick(due);
        }
        let busy =
            self.active || !self.parked.is_empty() || self.nodes.iter().any(|(_, node)| node.is_busy());
        let tick = self.shared.tick();
        (self.active, self.next_tick) = (false, busy.then_some(self.shared.now + tick));
        self.timer = busy.then(|| Box::pin(tokio::time::sleep(Duration::from_micros(tick))));
        if self.timer.as_mut().is_some_and(|timer| timer.poll_unpin(cx).is_ready()) {
            cx.waker().wake_by_ref();
        }
    }

    fn tick(&mut self, due: Micros) {
        if self.shared.now > due + STALL && self.shared.now > self.grace_until + STALL {
            self.grace_until = self.shared.now + (self.shared.now - due).min(self.shared.settings.timeout);
        }
        if self.shared.now < self.grace_until {
            return;
        }
        self.nodes.iter_mut().for_each(|(_, node)| node.expire(&mut self.shared));
        if !self.slots.is_empty() {
            for job in std::mem::take(&mut self.parked) {
                match self.is_too_late(&job) {
                    true => self.shared.finish(job, Err(Undone::Outage)),
                    false => self.route(job),
                }
            }
        } else if self.parked.first().is_some_and(|job| self.shared.is_late(job.since)) {
            let detail = format!("waited {} ms", clock::millis(self.shared.settings.timeout));
            self.lose_map(Fault::new(Cause::Timeout, &self.shared.settings.seeds[0], detail));
        }
    }

    pub fn traffic(&self) -> Traffic {
        let serving = || self.nodes.iter().map(|(_, node)| node).filter(|node| !node.retired);
        let down = serving().filter(|node| node.outage.fault().is_some()).count();
        let connection = if self.outage.fault().is_some() || (down > 0 && down == serving().count()) {
            "down"
        } else if down > 0 {
            "degraded"
        } else if self.slots.is_empty() || serving().any(Node::is_connecting) {
            "connecting"
        } else if serving().all(Node::is_idle) {
            "idle"
        } else {
            "connected"
        };
        Traffic {
            connection,
            batch_size: self.shared.batch_size.spread(1.0),
            latency_ms: self.shared.latency.spread(1000.0),
        }
    }
}
