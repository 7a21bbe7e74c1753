//! A model of Redis: one server, a primary with replicas and sentinels, a cluster, or a sharding proxy.

use super::data::{RANGES, ServerData, Write, range_of, slot_of};
use crate::algorithm::Algorithm;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::rules::Version;
use crate::store::call::Operation;
use crate::store::redis::calls;
use crate::store::redis::discovery::{self, Map, SLOTS};
use crate::store::redis::fault::Fault;
use crate::store::redis::job::{Job, Status};
use crate::store::redis::settings::{Endpoint, ServerAddress, Topology};
use crate::store::rules::RulesOperation;
use std::rc::Rc;
use std::sync::Arc;

pub const SERVERS: usize = 4;
/// Sentinels have the ports from here on.
pub const FIRST_SENTINEL: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Well,
    Stopped,
    /// It takes connections and bytes, and answers nothing.
    BlackHole,
    RefusesWrites,
    /// It still reads, and runs a script that starts by deleting.
    Full,
}

#[derive(Clone, Copy, Default)]
pub struct Server {
    pub condition: Condition,
    pub has_script: bool,
    /// Added to each round trip.
    pub delay: Micros,
    pub busy_until: Micros,
}

pub enum Payload {
    /// It stands for one job, or for several equal checks.
    Jobs(Rc<Request>, Vec<usize>),
    Admin(Arc<Operation>),
}

/// An entry of a batch as it travels.
pub struct Parcel {
    pub payload: Payload,
    pub weight: u64,
    pub slot: usize,
    bucket_time: Millis,
    asking: bool,
}

impl Parcel {
    /// `requests` has every job's, by its number.
    pub fn new(jobs: &[&Job], requests: &[Rc<Request>]) -> Self {
        let numbers: Vec<_> = jobs.iter().filter_map(|job| Some(job.request()?.ticket as usize)).collect();
        let (&Job { bucket_time, asking, .. }, weight) = (jobs[0], jobs.iter().map(|job| job.weight).sum());
        let (slot, payload) = match jobs[0].script() {
            Some(operation) => (slot_of_call(operation), Payload::Admin(operation.clone())),
            None => (
                slot_of(&requests[numbers[0]], bucket_time),
                Payload::Jobs(requests[numbers[0]].clone(), numbers),
            ),
        };
        Self { payload, weight, slot, bucket_time, asking }
    }

    pub fn jobs(&self) -> &[usize] {
        if let Payload::Jobs(_, jobs) = &self.payload { jobs } else { &[] }
    }
}

pub fn slot_of_call(operation: &Operation) -> usize {
    discovery::slot(calls::encode(operation, "rl").keys[0].as_bytes())
}

pub struct Servers {
    pub topology: Topology,
    /// The one address is a proxy, and each range is a server behind it.
    pub is_proxy: bool,
    pub each: [Server; SERVERS],
    /// The primary of each range, and the server that is importing it.
    pub ranges: [(usize, Option<usize>); RANGES],
    /// The primary that the first sentinel goes on naming.
    pub stale_sentinel: Option<usize>,
    pub data: ServerData,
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
        Self {
            topology,
            is_proxy: false,
            each: Default::default(),
            ranges,
            stale_sentinel: None,
            data: ServerData::new(),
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

    /// The error that a server gives a script which writes, if any.
    fn refusal(&self, server: usize, starts_by_deleting: bool) -> Option<&'static str> {
        match self.each[server].condition {
            _ if self.topology != Topology::Cluster && self.ranges[0].0 != server => Some("READONLY replica"),
            Condition::RefusesWrites => Some("MISCONF errors writing to disk"),
            Condition::Full if !starts_by_deleting => Some("OOM command not allowed"),
            _ => None,
        }
    }

    /// One status for each job or admin call. `first_slot` is that of its script call's first key, by which a proxy routes it.
    pub fn run(&mut self, server: usize, parcel: &Parcel, first_slot: usize, time: Micros) -> Vec<Status> {
        let (request, jobs) = match &parcel.payload {
            Payload::Jobs(request, jobs) => (request, jobs),
            Payload::Admin(operation) => {
                return vec![
                    self.redirect(server, parcel, 3).unwrap_or_else(|| self.call(server, operation, time)),
                ];
            }
        };
        let (named, at) = (parcel.bucket_time, time.millis());
        let mut fixed = request.policy().tiers.iter().filter(|tier| tier.algorithm == Algorithm::FixedWindow);
        let has_turned =
            |tier| request.span(tier, named.0 as i64).starts != request.span(tier, at.0 as i64).starts;
        let is_stale = !matches!(request.command, Command::Place(_) | Command::Renew | Command::Release)
            && (fixed.any(|tier| named.bucket(tier.window) != at.bucket(tier.window))
                || request.periods().any(has_turned));
        let adds_nothing = matches!(
            request.command,
            Command::Peek(_) | Command::Usage { .. } | Command::Reset(_) | Command::Release
        );
        // The guard works out no digest, so a version that stands for an evicted one never matches.
        let is_old = |own: &Version| *own != self.data.rules.stored.version || own.starts_with(b"?");
        let has_old_rules = request.rules_version.as_ref().is_some_and(is_old);
        let status = match self.redirect(server, parcel, request.key_count()) {
            Some(redirect) => redirect,
            None if !self.each[server].has_script => Status::NoScript,
            None if has_old_rules => Status::OldRules,
            None if is_stale => Status::Stale,
            None if self.refusal(server, adds_nothing).is_none() => {
                let range = range_of(if self.is_proxy { first_slot } else { parcel.slot });
                if self.data.sends_back(range, request, at) {
                    return vec![Status::OldStamp; jobs.len()];
                }
                let write = Write { request: request.clone(), jobs: jobs.clone(), named, at };
                return self.data.run(range, write).into_iter().map(Status::Done).collect();
            }
            // A proxy's error does not say whether the call ran.
            None if jobs[0].is_multiple_of(4) => Status::Failed,
            None => Status::Rejected,
        };
        vec![status; jobs.len()]
    }

    fn call(&mut self, server: usize, operation: &Arc<Operation>, time: Micros) -> Status {
        let refusal = match &**operation {
            Operation::Rules(RulesOperation::Edit { .. } | RulesOperation::Rewrite { .. }) => {
                self.refusal(server, true)
            }
            Operation::AddActivity(..) => self.refusal(server, false),
            _ => None,
        };
        let fault = |text| Fault::of_reply(&Endpoint::parse(&address(server).to_string()).unwrap(), text);
        Status::Called(Box::new(
            refusal.map_or_else(|| Ok(self.data.call(operation, time)), |text| Err(fault(text))),
        ))
    }

    fn redirect(&self, server: usize, &Parcel { slot, asking, .. }: &Parcel, keys: usize) -> Option<Status> {
        match self.ranges[range_of(slot)] {
            _ if self.topology != Topology::Cluster => None,
            (_, Some(importer)) if importer == server && asking => None,
            (owner, _) if owner != server => Some(Status::Moved(slot, address(owner))),
            (_, None) => None,
            // Half of the keys have moved.
            (_, Some(_)) if keys > 1 => Some(Status::TryAgain),
            (_, Some(importer)) => (slot % 2 == 1).then(|| Status::Ask(address(importer))),
        }
    }
}
