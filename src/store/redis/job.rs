//! The requests that wait for Redis, and what it can say of one.

use super::discovery::{SLOTS, slot};
use super::fault::Fault;
use super::outcomes::Outcomes;
use super::settings::Address;
use crate::algorithm::Algorithm;
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::fair_queue::Position;
use crate::store::{Failure, Outcome};
use dlv_list::{Index, VecList};

/// Checks that cost more than this are not merged, because a double might not hold their sum exactly.
const MAX_MERGED_COST: u64 = u32::MAX as u64;

/// It names nothing once its job has finished, so no job can finish twice.
pub type JobId = Index<Job>;

pub struct Job {
    pub request: Box<Request>,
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

/// What Redis did with one job. All but the first three prove that it did not run.
#[derive(Clone, Debug)]
pub enum Verdict {
    Done(Reply),
    /// Short for the admission that `outcomes::counted` gives.
    Counted(u64, Millis),
    Failed,
    /// The server will not count, as when it is full or read-only.
    Rejected,
    /// Its bucket had ended.
    Stale,
    NoScript,
    TryAgain,
    CrossSlot,
    Moved(usize, Address),
    Ask(Address),
}

/// Redis's answer to one batch.
#[derive(Debug, Default)]
pub struct Response {
    /// Redis's clock, if a script ran.
    pub time: Option<Millis>,
    pub verdicts: Vec<Verdict>,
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
}

impl Jobs {
    pub fn add(&mut self, request: Box<Request>, since: Micros) -> JobId {
        let id = self.pending.push_back(Job {
            request,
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
        job.weight = weight(&job.request);
        id
    }

    #[inline]
    pub fn finish(&mut self, id: JobId, mut result: Result<Reply, Failure>, at: Micros) {
        if let Some(job) = self.pending.remove(id) {
            if job.request.quotas.is_some() {
                result
                    .iter_mut()
                    .filter_map(Reply::reading_mut)
                    .for_each(|reading| job.request.name_counters(reading));
            }
            self.finished.push(Outcome { request: job.request, result, at, may_have_run: job.may_have_run });
        }
    }

    /// It does not touch the request, which is in another core's cache.
    #[inline]
    pub fn finish_counted(&mut self, id: JobId, count: u64, time: Millis, at: Micros) {
        if let Some(job) = self.pending.remove(id) {
            self.finished.push_counted(job.request, at, count, time);
        }
    }

    pub fn run_out(&mut self, id: JobId, failure: Failure, at: Micros) {
        let is_errand = self.pending.get(id).is_some_and(Job::is_errand);
        self.were_late |= failure == Failure::Outage && !is_errand;
        self.finish(id, Err(failure), at);
    }
}

fn weight(request: &Request) -> u64 {
    if request.limiter.scope.is_bare && request.command.turn().is_none() {
        return 1;
    }
    let (policy, claims) = (request.policy(), request.command.claims());
    let tiers = policy.tiers.iter().enumerate().map(|(place, tier)| match tier.algorithm {
        Algorithm::FixedWindow | Algorithm::Period => 1,
        Algorithm::SlidingWindow | Algorithm::TokenBucket => 2,
        Algorithm::Concurrent => 5,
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
    /// It leaves in a batch of its own.
    #[inline]
    pub fn is_errand(&self) -> bool {
        self.request.command.errand().is_some()
    }

    pub fn note_retry(&mut self) {
        self.retries = self.retries.saturating_add(1);
    }

    /// Whether the two differ in their clients at most.
    #[inline]
    pub fn is_like(&self, other: &Self) -> bool {
        self.request.is_like(&other.request)
            && self.request.hold == other.request.hold
            && (!matches!(self.request.command, Command::Reset(_))
                || self.request.parts == other.request.parts)
    }

    /// Whether one entry of a call can stand for both.
    #[inline]
    pub fn merges_with(&self, other: &Self) -> bool {
        let is_cheap = || matches!(&self.request.command, Command::Acquire(claims, _) if claims.iter().all(|claim| claim.cost <= MAX_MERGED_COST));
        self.request.id == other.request.id
            && self.asking == other.asking
            && is_cheap()
            && self.is_like(other)
            && self.request.client == other.request.client
            && self.request.parts == other.request.parts
    }
}

/// Jobs that leave in one write. With none, it is a probe.
#[derive(Default)]
pub struct Batch {
    pub jobs: Vec<JobId>,
    /// Equal checks that follow each other make one entry. This has each entry's count of jobs.
    pub repeats: Vec<u8>,
    pub weight: u64,
    /// Redis is sharded, so each entry is a script call of its own.
    pub sharded: bool,
    pub is_errand: bool,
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
