//! One server as the dispatcher sees it: its connection's state, its queue, and the batches in flight.

use super::breaker::Breaker;
use super::load::Load;
use crate::clock::Micros;
use crate::command::{Command, Request};
use crate::fair_queue::FairQueue;
use crate::key::Id;
use crate::store::Failure;
use crate::store::redis::fault::Fault;
use crate::store::redis::job::{Batch, Job, JobId, Jobs, Packing};
use crate::store::redis::settings::{Endpoint, Timing};
use std::collections::VecDeque;

/// What one batch may weigh. It keeps Redis's pause for a script well under a millisecond.
const BATCH_WEIGHT: u64 = 128;
/// How many jobs one batch may hold, whatever they weigh. The count of an entry's checks is one byte.
const BATCH_JOBS: usize = u8::MAX as usize;
/// What a script call weighs, apart from its jobs.
const CALL_WEIGHT: u64 = 2;
/// If a server is this near, waiting for the reply in flight costs little and makes the next batch larger.
const NEAR: Micros = Micros(500);
const LONGEST_GATHER: Micros = Micros(1500);
/// This many clients leave without that wait, which keeps Redis and JS busy at the same time.
const ENOUGH_CLIENTS: usize = 32;

/// One connection to one node. What comes from an earlier one is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub(super) node: usize,
    pub(super) serial: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LinkState {
    /// It was closed with nothing in flight. The next job opens another.
    Idle,
    Paused {
        until: Micros,
    },
    Opening {
        serial: u64,
        since: Micros,
    },
    /// It is `proven` by its first reply.
    Open {
        serial: u64,
        proven: bool,
    },
}

/// A batch that has been sent.
pub struct Flight {
    pub jobs: Vec<JobId>,
    pub weight: u64,
    pub sent_at: Micros,
    /// For how long the process had been stalled by then, in all.
    pub stalled: Micros,
    /// Nothing was in flight before it.
    pub leads: bool,
    pub is_script: bool,
}

pub struct Node {
    pub endpoint: Endpoint,
    /// It serves no slot, so the next lookup drops it if it has nothing left to do.
    pub retired: bool,
    pub link: LinkState,
    pub breaker: Breaker,
    /// Its last fault was a refusal, as from a full server. That still lets the rules be read and changed.
    pub takes_admin_calls: bool,
    /// It has refused a batch. The connection is closed once the others that are in flight have been answered.
    pub refusal: Option<Fault>,
    pub load: Load,
    pub queue: FairQueue<JobId>,
    pub flights: VecDeque<Flight>,
    pub last_reply: Micros,
    /// It has answered NOSCRIPT. The next batch brings the scripts, since that job may have no time to go again.
    pub lost_scripts: bool,
    /// The latest client in the queue, and how often the client has changed since the last send.
    gathered: (Id, usize),
}

impl Node {
    pub fn new(endpoint: Endpoint, now: Micros) -> Self {
        Self {
            endpoint,
            retired: true,
            link: LinkState::Paused { until: now },
            breaker: Breaker::Closed,
            takes_admin_calls: false,
            refusal: None,
            load: Load::default(),
            queue: FairQueue::new(),
            flights: VecDeque::new(),
            last_reply: now,
            lost_scripts: false,
            gathered: (0, 0),
        }
    }

    #[inline]
    pub fn push(&mut self, id: JobId, job: &mut Job, timing: Timing) {
        let client = job.request().map_or(0, Request::client_id);
        // A backlog must not let a reset or a block pass the checks that were made before it.
        if job
            .request()
            .is_some_and(|request| matches!(request.command, Command::Reset(_) | Command::Block { .. }))
        {
            self.queue.promote(client);
        }
        job.position = match job.checked_client() {
            Some(client) => self.queue.push(id, client, job.weight, self.load.room(timing, true)),
            None => self.queue.push_urgent(id, job.weight),
        };
        self.gathered = (client, self.gathered.1 + usize::from(client != self.gathered.0));
    }

    #[inline]
    pub fn takes(&self, job: &Job) -> bool {
        !self.breaker.is_open() || self.takes_admin_calls && job.script().is_some()
    }

    pub fn is_proven(&self) -> bool {
        matches!(self.link, LinkState::Open { proven: true, .. })
    }

    pub fn opens_at(&self, now: Micros) -> Option<Micros> {
        match self.link {
            LinkState::Idle => (!self.queue.is_empty()).then_some(now),
            LinkState::Paused { .. } if self.breaker.is_open() && !self.queue.is_empty() => Some(now),
            LinkState::Paused { until } => Some(until),
            LinkState::Opening { .. } | LinkState::Open { .. } => None,
        }
    }

    /// When the server is to blame if nothing has come from it. Under a backlog, any reply shows that it works.
    pub fn times_out_at(&self, timing: Timing) -> Option<Micros> {
        if let LinkState::Opening { since, .. } = self.link {
            return Some(since + timing.connect);
        }
        let sent_at = self.flights.front()?.sent_at;
        Some(
            timing.silence
                + if sent_at <= self.load.saturated_at { sent_at.max(self.last_reply) } else { sent_at },
        )
    }

    /// When the queue leaves, window permitting. `None` while only a reply or a connection can let it.
    pub fn sends_at(&self, now: Micros) -> Option<Micros> {
        let LinkState::Open { proven, .. } = self.link else { return None };
        let is_enough = self.gathered.1 >= ENOUGH_CLIENTS || self.queue.len() >= BATCH_JOBS;
        match self.flights.back() {
            _ if self.queue.is_empty() => None,
            Some(flight) if flight.is_script => Some(now),
            // What is sent to a wrong or dead server is lost, so more waits for the first reply.
            Some(flight) if !proven && !flight.jobs.is_empty() => None,
            Some(flight) if proven && self.load.distance < NEAR && !is_enough => {
                Some(flight.sent_at + LONGEST_GATHER)
            }
            _ => Some(now),
        }
    }

    /// Takes the next batch from the queue, and refuses the checks that can no longer be answered in time. Any other
    /// command leaves whatever the load.
    pub fn next_batch(
        &mut self,
        jobs: &mut Jobs,
        packing: Packing,
        timing: Timing,
        now: Micros,
    ) -> Option<Batch> {
        let sharded = packing != Packing::Together;
        let size = self.queue.len().min(BATCH_JOBS);
        let mut batch = Batch {
            jobs: Vec::with_capacity(size),
            repeats: Vec::with_capacity(size),
            weight: 0,
            packing,
            is_script: false,
            reloads: self.lost_scripts,
            probe_key: None,
        };
        self.gathered = (0, 0);
        while let Some((id, busy_client)) = self.queue.peek().filter(|_| batch.jobs.len() < BATCH_JOBS) {
            let Some(job) = jobs.pending.get(id) else {
                self.queue.pop();
                continue;
            };
            if self.is_proven()
                && !self.load.is_in_time(job.since, timing, now)
                && job.checked_client().is_some()
            {
                self.queue.pop();
                jobs.run_out(id, self.load.failure(job.since), now);
                continue;
            }
            if !self.flights.is_empty() && self.load.room(timing, busy_client) == 0 {
                self.load.saturated_at = now;
                if !self.queue.has_urgent() {
                    break;
                }
                // A reset or a block brings its client's whole backlog along, which must not hold up everyone else.
                if job.checked_client().is_some() && self.load.is_swamped(timing) {
                    self.queue.pop();
                    jobs.run_out(id, Failure::Overload, now);
                    continue;
                }
            }
            // The version of the rules may be on another shard.
            if sharded && job.rules_version().is_some() {
                self.queue.pop();
                jobs.finish(id, Err(Failure::OldRules), now);
                continue;
            }
            let last = batch.jobs.last().map(|&last| &jobs.pending[last]);
            if last.is_some_and(|last| {
                batch.is_script || job.script().is_some() || last.rules_version() != job.rules_version()
            }) {
                break;
            }
            batch.is_script = job.script().is_some();
            let merges = last.is_some_and(|last| last.merges_with(job));
            batch.weight += match batch.weight {
                0 => job.weight + CALL_WEIGHT,
                _ if merges && job.request().is_some_and(|request| request.policy().is_plain()) => 0,
                weight if weight + job.weight > BATCH_WEIGHT + CALL_WEIGHT => break,
                _ => job.weight + if sharded && !merges { CALL_WEIGHT } else { 0 },
            };
            match batch.repeats.last_mut() {
                Some(count) if merges => *count += 1,
                _ => batch.repeats.push(1),
            }
            jobs.pending[id].may_have_run = true;
            batch.jobs.push(self.queue.pop()?);
        }
        (!batch.jobs.is_empty()).then_some(batch)
    }

    pub fn note_sent(&mut self, Batch { jobs, weight, is_script, .. }: Batch, now: Micros, stalled: Micros) {
        self.load.in_flight += weight;
        self.lost_scripts &= is_script;
        let leads = self.flights.iter().all(|flight| flight.is_script);
        self.flights.push_back(Flight { jobs, weight, sent_at: now, stalled, leads, is_script });
    }

    pub fn take_flight(&mut self) -> Option<Flight> {
        self.flights.pop_front().inspect(|flight| self.load.in_flight -= flight.weight)
    }
}
