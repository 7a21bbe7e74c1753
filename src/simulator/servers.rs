//! A model of Redis: one server, a primary with replicas and sentinels, or a cluster.
//!
//! Replication loses nothing here, so they all share one set of data.

use super::scripts::Scripts;
use crate::algorithm::Algorithm;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::store::redis::discovery::{self, Map, SLOTS};
use crate::store::redis::job::{Job, Status};
use crate::store::redis::settings::{ServerAddress, Topology};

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

/// An entry of a batch as it travels. It stands for one job, or for several equal checks.
pub struct Call {
    pub request: Request,
    pub jobs: Vec<usize>,
    pub weight: u64,
    bucket_time: Millis,
    asking: bool,
}

impl Call {
    pub fn new(jobs: &[&Job]) -> Self {
        Self {
            request: jobs[0].request().unwrap().clone(),
            jobs: jobs.iter().map(|job| job.request().unwrap().ticket as usize).collect(),
            weight: jobs.iter().map(|job| job.weight).sum(),
            bucket_time: jobs[0].bucket_time,
            asking: jobs[0].asking,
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
    pub scripts: Scripts,
}

pub fn address(server: usize) -> ServerAddress {
    ServerAddress::Tcp("redis".into(), server as u16 + 1)
}

pub fn number(address: &ServerAddress) -> usize {
    let ServerAddress::Tcp(_, port) = address else { unreachable!() };
    usize::from(*port) - 1
}

impl Servers {
    pub fn new(topology: Topology) -> Self {
        let ranges =
            std::array::from_fn(|range| (if topology == Topology::Cluster { range % 3 } else { 0 }, None));
        Self { topology, each: Default::default(), ranges, stale_sentinel: None, scripts: Scripts::new() }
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

    /// One verdict for each job.
    pub fn run(&mut self, server: usize, call: &Call, time: Millis) -> Vec<Status> {
        let request = &call.request;
        let mut fixed = request.policy().tiers.iter().filter(|tier| tier.algorithm == Algorithm::FixedWindow);
        let has_turned = |tier: usize| {
            request.counter(tier, request.time_in(tier, call.bucket_time))
                != request.counter(tier, request.time_in(tier, time))
        };
        let is_stale = !matches!(request.command, Command::Place(_) | Command::Renew | Command::Release)
            && (fixed.any(|tier| call.bucket_time.bucket(tier.window) != time.bucket(tier.window))
                || request.periods().any(has_turned));
        let verdict = match self.redirect(server, call) {
            Some(redirect) => redirect,
            None if !self.each[server].has_script => Status::NoScript,
            None if is_stale => Status::Stale,
            // A proxy's error does not say whether the call ran.
            None if !self.accepts_writes(server) && call.jobs[0].is_multiple_of(4) => Status::Failed,
            None if !self.accepts_writes(server) => Status::Rejected,
            None => {
                let replies = self.scripts.run(request, call.jobs.len(), call.bucket_time, time);
                return replies.into_iter().map(Status::Done).collect();
            }
        };
        vec![verdict; call.jobs.len()]
    }

    fn redirect(&self, server: usize, call: &Call) -> Option<Status> {
        let mut key = Vec::new();
        (self.topology == Topology::Cluster)
            .then(|| call.request.write_key(&mut key, "rl", 0, call.bucket_time))?;
        let slot = discovery::slot(&key);
        match self.ranges[slot * RANGES / SLOTS] {
            (_, Some(importer)) if importer == server && call.asking => None,
            (owner, _) if owner != server => Some(Status::Moved(slot, address(owner))),
            (_, None) => None,
            // Half of the keys have moved.
            (_, Some(_)) if call.request.key_count() > 1 => Some(Status::TryAgain),
            (_, Some(importer)) => (slot % 2 == 1).then(|| Status::Ask(address(importer))),
        }
    }
}
