//! A model of Redis: one server, a primary with replicas and sentinels, or a cluster.
//!
//! Replication loses nothing here, so one memory store holds the counters of them all.

use crate::algorithm::Algorithm;
use crate::clock::{Micros, Millis};
use crate::command::{Reply, Request};
use crate::decision::Reading;
use crate::store::LocalStore;
use crate::store::memory::Memory;
use crate::store::redis::discovery::{self, Map, SLOTS};
use crate::store::redis::job::{Job, Verdict};
use crate::store::redis::settings::{Address, Topology};

pub const SERVERS: usize = 4;
/// A cluster's slots move in this many ranges.
pub const RANGES: usize = 8;
/// Sentinels have the ports from here on.
pub const FIRST_SENTINEL: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Well,
    Stopped,
    /// It takes connections and bytes, and answers nothing.
    BlackHole,
    RefusesWrites,
}

#[derive(Clone, Copy, Default)]
pub struct Server {
    pub health: Health,
    pub has_script: bool,
    /// Added to each round trip.
    pub delay: Micros,
    pub busy_until: Micros,
}

/// A job as it travels.
pub struct Call {
    pub request: Request,
    pub weight: u64,
    bucket_time: Millis,
    asking: bool,
}

impl From<&Job> for Call {
    fn from(job: &Job) -> Self {
        Self {
            request: (*job.request).clone(),
            weight: job.weight,
            bucket_time: job.bucket_time,
            asking: job.asking,
        }
    }
}

pub struct Servers {
    pub topology: Topology,
    pub each: [Server; SERVERS],
    /// The primary of each range, and the server that is importing it.
    pub ranges: [(usize, Option<usize>); RANGES],
    /// The primary that the first sentinel goes on naming.
    pub stale_sentinel: Option<usize>,
    pub counters: Memory,
}

pub fn address(server: usize) -> Address {
    Address::Tcp("redis".into(), server as u16 + 1)
}

pub fn number(address: &Address) -> usize {
    let Address::Tcp(_, port) = address else { unreachable!() };
    usize::from(*port) - 1
}

impl Servers {
    pub fn new(topology: Topology) -> Self {
        let ranges =
            std::array::from_fn(|range| (if topology == Topology::Cluster { range % 3 } else { 0 }, None));
        Self {
            topology,
            each: Default::default(),
            ranges,
            stale_sentinel: None,
            counters: Memory::new(100_000),
        }
    }

    pub fn map(&self, source: usize) -> Map {
        let size = SLOTS / RANGES;
        match self.stale_sentinel {
            Some(stale) if source == FIRST_SENTINEL => discovery::whole(address(stale)),
            _ if source >= FIRST_SENTINEL => discovery::whole(address(self.ranges[0].0)),
            _ => (0..RANGES)
                .map(|range| (range * size..=(range + 1) * size - 1, address(self.ranges[range].0)))
                .collect(),
        }
    }

    pub fn accepts_writes(&self, server: usize) -> bool {
        self.each[server].health == Health::Well
            && (self.topology == Topology::Cluster || self.ranges[0].0 == server)
    }

    pub fn run(&mut self, server: usize, call: &Call, time: Millis) -> Verdict {
        let (request, policy) = (&call.request, call.request.policy());
        if let Some(redirect) = self.redirect(server, call) {
            return redirect;
        }
        let mut fixed = policy.tiers.iter().filter(|tier| tier.algorithm == Algorithm::FixedWindow);
        if !self.each[server].has_script {
            return Verdict::NoScript;
        }
        if fixed.any(|tier| call.bucket_time.bucket(tier.window) != time.bucket(tier.window)) {
            return Verdict::Stale;
        }
        let mut verdict = Verdict::Failed;
        if self.accepts_writes(server) {
            self.counters
                .run(request, time, &mut |reply| verdict = Verdict::Done(reply.map(|&lent| lent.clone())));
        }
        verdict
    }

    /// Runs a peek, whatever the servers' health.
    pub fn read(&mut self, peek: &Request, time: Millis) -> Reading {
        let mut found = None;
        self.counters.run(peek, time, &mut |reply| {
            if let Reply::Peek { reading, .. } = reply {
                found = Some(reading.clone());
            }
        });
        found.expect("it is a peek")
    }

    fn redirect(&self, server: usize, call: &Call) -> Option<Verdict> {
        let (limiter, mut key) = (&call.request.limiter, Vec::new());
        (self.topology == Topology::Cluster)
            .then(|| call.request.write_key(&mut key, "rl", 0, call.bucket_time))?;
        let slot = discovery::slot(&key);
        match self.ranges[slot * RANGES / SLOTS] {
            (_, Some(importer)) if importer == server && call.asking => None,
            (owner, _) if owner != server => Some(Verdict::Moved(slot, address(owner))),
            (_, None) => None,
            // Half of the keys have moved.
            (_, Some(_)) if limiter.scope.policy.key_count() > 1 => Some(Verdict::TryAgain),
            (_, Some(importer)) => (slot % 2 == 1).then(|| Verdict::Ask(address(importer))),
        }
    }
}
