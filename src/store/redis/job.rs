//! The requests and admin calls that wait for Redis, and what it can say of one.

use super::calls;
use super::discovery::{SLOTS, slot};
use super::fault::Fault;
use super::outcomes::{Outcomes, counted};
use super::settings::ServerAddress;
use crate::algorithm::Algorithm;
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::fair_queue::Position;
use crate::key::Id;
use crate::store::call::{Call, CallError, Operation, Output};
use crate::store::{Failure, Outcome};
use dlv_list::{Index, VecList};
use std::sync::Arc;

/// Checks that cost more than this are not merged, because a double might not hold their sum exactly.
const MAX_MERGED_COST: u64 = u32::MAX as u64;

/// It names nothing once its job has finished, so no job can finish twice.
pub type JobId = Index<Job>;

pub enum Work {
    Request(Box<Request>),
    Call(Box<Call>),
}

pub struct Job {
    pub work: Work,
    pub since: Micros,
    /// Roughly how long Redis takes over it, in plain fixed-window checks.
    pub weight: u64,
    /// The time by which its keys name their buckets. On a cluster, that decides its slot.
    pub bucket_time: Millis,
    /// How often Redis has sent it back without running it, or its node has been replaced before it was sent.
    pub retries: u8,
    /// It follows an ASK, to a node that is importing its slot.
    pub asking: bool,
    /// A server has not known its script. Behind a proxy, nothing else may reach that very server.
    pub needs_source: bool,
    /// The node that has it, queued or in flight.
    pub node: Option<usize>,
    /// It has been sent, and no reply has proved that it did not run.
    pub may_have_run: bool,
    /// Set while it waits in that node's backlog.
    pub position: Option<Position>,
}

/// What Redis did with one job. All but the first four prove that it did not run.
#[derive(Clone, Debug)]
pub enum Status {
    Done(Reply),
    /// Short for the admission that `outcomes::counted` gives.
    Counted(u64, Millis),
    /// The reply to an admin script.
    Called(Box<Result<Output, Fault>>),
    Failed,
    /// The server will not count, as when it is full or read-only.
    Rejected,
    /// Its bucket had ended.
    Stale,
    /// Redis has other rules than those that it was judged by.
    OldRules,
    /// An account is not the one that its stamp names.
    OldStamp,
    NoScript,
    TryAgain,
    CrossSlot,
    Moved(usize, ServerAddress),
    Ask(ServerAddress),
}

/// Redis's answer to one batch.
#[derive(Debug, Default)]
pub struct Response {
    /// Redis's clock, if a script ran.
    pub time: Option<Millis>,
    pub statuses: Vec<Status>,
    pub server_fault: Option<Fault>,
    pub key_fault: Option<Fault>,
}

/// Oldest first, so the next deadline is always at the front. Queues and batches hold only ids.
#[derive(Default)]
pub struct Jobs {
    pub pending: VecList<Job>,
    pub finished: Outcomes,
    /// Some have run out of time, and follow `onStoreError`.
    pub were_late: bool,
    /// An admin call has ended, so the JS thread must be woken.
    pub has_ended_calls: bool,
}

impl Jobs {
    pub fn add(&mut self, work: Work, since: Micros) -> JobId {
        let id = self.pending.push_back(Job {
            work,
            since,
            weight: 0,
            bucket_time: Millis::ZERO,
            may_have_run: false,
            retries: 0,
            asking: false,
            needs_source: false,
            node: None,
            position: None,
        });
        // It is weighed once it is listed, so that not even a panic can lose it.
        let job = &mut self.pending[id];
        job.weight = job.request().map_or(1, weight);
        id
    }

    #[inline]
    pub fn finish(&mut self, id: JobId, result: Result<Reply, Failure>, at: Micros) {
        let Some(job) = self.pending.remove(id) else { return };
        self.hand_over(job.work, result, at, job.may_have_run);
    }

    #[inline]
    pub fn hand_over(&mut self, work: Work, result: Result<Reply, Failure>, at: Micros, may_have_run: bool) {
        match work {
            Work::Request(request) => self.finished.push(Outcome { request, result, at, may_have_run }),
            Work::Call(call) => {
                self.has_ended_calls = true;
                call.finish(result.map(Output::Counter).map_err(|_| CallError { fault: None, may_have_run }));
            }
        }
    }

    /// It does not touch the request, which is in another core's cache.
    #[inline]
    pub fn finish_counted(&mut self, id: JobId, count: u64, time: Millis, at: Micros) {
        match self.pending.remove(id).map(|job| job.work) {
            Some(Work::Request(request)) => self.finished.push_counted(request, at, count, time),
            Some(call) => self.hand_over(call, Ok(counted(count, time)), at, true),
            None => {}
        }
    }

    /// For a job that Redis has sent back, having written nothing.
    pub fn finish_unrun(&mut self, id: JobId, failure: Failure, at: Micros) {
        self.pending.get_mut(id).into_iter().for_each(|job| job.may_have_run = false);
        self.finish(id, Err(failure), at);
    }

    pub fn finish_script(&mut self, id: JobId, result: Result<Output, Fault>) {
        if let Some(Job { work: Work::Call(call), .. }) = self.pending.remove(id) {
            self.has_ended_calls = true;
            // A server that will not write says so at a script's first write. A proxy's own error says nothing.
            call.finish(
                result.map_err(|fault| CallError { may_have_run: !fault.is_rejection(), fault: Some(fault) }),
            );
        }
    }

    pub fn run_out(&mut self, id: JobId, failure: Failure, at: Micros) {
        let is_request = self.pending.get(id).is_some_and(|job| job.request().is_some());
        self.were_late |= failure == Failure::Outage && is_request;
        self.finish(id, Err(failure), at);
    }
}

/// Whether usual_admission.lua is likely to decide it.
fn is_usual_admission(request: &Request) -> bool {
    matches!(request.command, Command::Acquire(..))
        && request.first_period_key() == 1
        && !request.reserves
        && request.job.is_none()
}

fn weight(request: &Request) -> u64 {
    if request.limiter.scope.is_bare && request.command.turn().is_none() {
        return 1;
    }
    let (policy, claims) = (request.policy(), request.command.claims());
    let tiers = policy.tiers.iter().enumerate().map(|(place, tier)| match tier.algorithm {
        Algorithm::FixedWindow => 1,
        Algorithm::SlidingWindow | Algorithm::TokenBucket | Algorithm::FirstRequestWindow => 2,
        Algorithm::Period if is_usual_admission(request) => 2,
        Algorithm::Concurrent | Algorithm::Period => 5,
        Algorithm::SlidingLog => match &request.command {
            Command::Settle(settlement) => {
                2 + (settlement.debt(policy, place) + settlement.surplus(place).units) / 4
            }
            _ => 2 + claims.get(place).map_or(0, |claim| claim.cost.min(LARGEST_LOG) / 4),
        },
    });
    tiers.sum::<u64>() + u64::from(policy.lockout.is_some()) + u64::from(request.command.turn().is_some())
}

impl Job {
    /// `None` for an admin script.
    #[inline]
    pub fn request(&self) -> Option<&Request> {
        match &self.work {
            Work::Request(request) => Some(request),
            Work::Call(call) => {
                if let Operation::Counter(request) = &*call.operation {
                    Some(request)
                } else {
                    None
                }
            }
        }
    }

    /// Such a job leaves in a batch of its own.
    #[inline]
    pub fn script(&self) -> Option<&Arc<Operation>> {
        let Work::Call(call) = &self.work else { return None };
        self.request().is_none().then_some(&call.operation)
    }

    /// The client whose turn it takes, if it is a check. Only those may wait in a backlog, or be refused unsent for load.
    #[inline]
    pub fn checked_client(&self) -> Option<Id> {
        self.request().filter(|request| request.command.is_check()).map(Request::client_id)
    }

    #[inline]
    pub fn rules_version(&self) -> Option<&[u8]> {
        self.request()?.rules_version.as_deref()
    }

    /// Replaces `key` with the one that routes it.
    #[inline]
    pub fn write_first_key(&self, key: &mut Vec<u8>, prefix: &str) {
        if let Some(request) = self.request() {
            request.write_key(key, prefix, 0, self.bucket_time);
        } else if let Some(operation) = self.script() {
            *key = calls::encode(operation, prefix).keys.swap_remove(0).into();
        }
    }

    pub fn note_retry(&mut self) {
        self.retries = self.retries.saturating_add(1);
    }

    /// Whether one entry of a call can stand for both.
    #[inline]
    pub fn merges_with(&self, other: &Self) -> bool {
        let Some((own, others)) = self.request().zip(other.request()) else { return false };
        let is_cheap = || matches!(&own.command, Command::Acquire(claims, _) if claims.iter().all(|claim| claim.cost <= MAX_MERGED_COST));
        own.id == others.id
            && self.asking == other.asking
            && is_cheap()
            && differ_only_in_client(own, others)
            && own.client == others.client
            && own.parts == others.parts
            && (own.quotas.is_none() || own.stamps == others.stamps && own.job.is_none())
    }
}

#[inline]
pub fn differ_only_in_client(one: &Request, other: &Request) -> bool {
    one.is_like(other)
        && (one.hold, one.is_failure()) == (other.hold, other.is_failure())
        && (!matches!(one.command, Command::Reset(_)) || one.parts == other.parts)
}

/// How a batch's entries are put into script calls.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Packing {
    /// One call has them all. That takes a single server.
    #[default]
    Together,
    /// Each is a call of its own, as a cluster needs.
    Apart,
    /// The same for a proxy that routes a call by its first key. A call whose keys change starts with one that does not.
    Anchored,
}

/// Jobs that leave in one write. With none, it is a probe.
#[derive(Default)]
pub struct Batch {
    pub jobs: Vec<JobId>,
    /// Equal checks that follow each other make one entry. This has each entry's count of jobs.
    pub repeats: Vec<u8>,
    pub weight: u64,
    pub packing: Packing,
    /// It is one admin script.
    pub is_script: bool,
    /// The server has lost its scripts.
    pub reloads: bool,
    /// Some services refuse a script that names no key.
    pub probe_key: Option<Vec<u8>>,
}

impl Batch {
    /// Its key is in a slot that the server `serves`. Each `serial` gives another, so that behind a proxy one dead
    /// server does not fail every probe.
    pub fn probe(prefix: &str, serial: u64, serves: impl Fn(usize) -> bool) -> Self {
        let keys = || (serial..).map(|number| format!("{prefix}:probe{number}").into_bytes());
        let probe_key = keys().take(SLOTS).find(|key| serves(slot(key))).or_else(|| keys().next());
        Self { probe_key, ..Self::default() }
    }

    /// The first job of each entry.
    pub fn entries<'a>(&self, jobs: &'a Jobs) -> Vec<&'a Job> {
        let firsts = self
            .repeats
            .iter()
            .scan(0, |next, &count| Some(std::mem::replace(next, *next + usize::from(count))));
        firsts.map(|first| &jobs.pending[self.jobs[first]]).collect()
    }
}
