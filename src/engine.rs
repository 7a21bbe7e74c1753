//! Answers every operation: from the refusal cache, else from the store, else by the outage policy.
//!
//! An engine lives on its JS thread. Only the Redis store behind it has another.

use crate::clock::{self, Micros, Millis};
use crate::decision::{Figures, Reading};
use crate::key::{Id, Subject};
use crate::refusals::Refusals;
use crate::stats::{Counts, Stats, Traffic};
use crate::store::memory::Memory;
use crate::store::redis::{Event, Finished, Job, Redis};
use crate::store::{Action, Done, OnStoreError, Op, RETRY_UNDONE, Undone};
use crate::table::{Entry, Table};
use std::collections::HashMap;

/// Checks that may wait for Redis at once. It is more than Redis answers within the default timeout.
const MAX_PENDING: usize = 100_000;
/// Resets that are remembered, and for how long, to void the refunds of decisions older than them.
const RESETS_KEPT: (usize, Millis) = (50_000, 3_600_000);

/// The numbers are those that ts/wire.ts reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Store = 0,
    Cache = 1,
    Outage = 2,
    Overload = 3,
}

/// Where answers go.
pub trait Answers {
    /// `at` is the time on the clock of whoever decided.
    fn decided(
        &mut self,
        op: &Op,
        allowed: bool,
        source: Source,
        at: Millis,
        tiers: impl Iterator<Item = Figures>,
    );
    fn changed(&mut self, op: &Op, changed: bool, source: Source);
}

/// What a refund or a reset needs besides its operation.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    /// How many resets had been asked for when the refunded check was; for a reset, its own number.
    pub resets: u64,
    /// The refunded charge was made in this process, during an outage.
    pub local: bool,
}

struct Reset {
    number: u64,
    expires: Millis,
}

impl Entry for Reset {
    fn expires(&self) -> Millis {
        self.expires
    }
}

pub struct Engine<A> {
    out: Output<A>,
    /// The store, or with Redis the one that stands in for it.
    memory: Memory,
    redis: Option<Redis>,
    refusals: Refusals,
    resets: Table<Reset>,
    /// How many refunds and resets are on their way for a client. Refusals that they will outdate are not trusted.
    freeing: HashMap<Id, u32>,
    for_memory: Vec<Op>,
    outgoing: Vec<Job>,
    finished: Vec<Finished>,
    pending: usize,
}

struct Output<A> {
    answers: A,
    counts: Counts,
}

impl<A: Answers> Engine<A> {
    pub fn new(max_keys: usize, answers: A) -> Self {
        Self {
            out: Output { answers, counts: Counts::default() },
            memory: Memory::new(max_keys),
            redis: None,
            refusals: Refusals::new(),
            resets: Table::new(RESETS_KEPT.0),
            freeing: HashMap::new(),
            for_memory: Vec::new(),
            outgoing: Vec::new(),
            finished: Vec::new(),
            pending: 0,
        }
    }

    pub fn count_in(&mut self, redis: Redis) {
        self.redis = Some(redis);
    }

    pub fn answers(&mut self) -> &mut A {
        &mut self.out.answers
    }

    /// Operations that wait for Redis.
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// Answers the operation now, or holds it for the next `exchange`.
    #[inline]
    pub fn submit(&mut self, op: Op, subject: Subject, origin: Origin, now: Micros) {
        if op.action.frees() && !self.order_change(&op, origin, clock::millis(now)) {
            return self.out.answers.changed(&op, false, Source::Store);
        }
        let Some(hash_keys) = self.redis.as_ref().filter(|_| !origin.local).map(Redis::hash_keys) else {
            return self.for_memory.push(op);
        };
        match op.action {
            Action::Consume => {
                if self
                    .refusals
                    .recent(&op, now, |reading| self.out.checked(&op, false, reading, Source::Cache))
                {
                    return;
                }
            }
            Action::Peek => {}
            Action::Block | Action::Refund => self.refusals.doubt(&op, now),
            Action::Reset => self.reset_here(&op, now),
        }
        if self.pending >= MAX_PENDING {
            return self.undone(&op, Undone::Overload, now);
        }
        if op.action.frees() {
            *self.freeing.entry(op.id).or_default() += 1;
        }
        self.pending += 1;
        // A hot key is digested once for its whole run.
        let known = self.outgoing.last().and_then(|job| job.client_of(op.id));
        self.outgoing.push(Job::new(op, known.unwrap_or_else(|| subject.client(hash_keys)), now));
    }

    /// Forgets what this process knows of a client while Redis is the store.
    fn reset_here(&mut self, op: &Op, now: Micros) {
        self.refusals.forget(op);
        self.memory.run(op, clock::millis(now), |_| ());
    }

    /// Notes a reset. False for a refund whose charge a reset has wiped: it would free someone else's.
    fn order_change(&mut self, op: &Op, origin: Origin, now: Millis) -> bool {
        if op.action == Action::Refund {
            return self.resets.update(op.id, now, |reset| reset.number <= origin.resets).unwrap_or(true);
        }
        self.resets.remove(op.id);
        self.resets.insert(op.id, Reset { number: origin.resets, expires: now + RESETS_KEPT.1 }, now);
        true
    }

    /// Hands each store what is held for it, and answers what they have finished.
    pub fn exchange(&mut self, now: Micros, events: &mut Vec<Event>) {
        self.memory.warm(&self.for_memory);
        for op in &self.for_memory {
            self.memory.run(op, clock::millis(now), |done| self.out.done(op, done, Source::Store));
        }
        self.for_memory.clear();
        let Some(redis) = &self.redis else { return };
        let mut finished = std::mem::take(&mut self.finished);
        redis.exchange(&mut self.outgoing, &mut finished, events);
        self.pending -= finished.len();
        for Finished { op, outcome, at } in finished.drain(..) {
            if op.action.frees()
                && let Some(count) = self.freeing.remove(&op.id).filter(|count| *count > 1)
            {
                self.freeing.insert(op.id, count - 1);
            }
            match &outcome {
                Ok(done) => {
                    self.learn(&op, done, at);
                    self.out.done(&op, done.map(|reading| reading), Source::Store);
                }
                Err(why) => self.undone(&op, *why, now),
            }
        }
        self.finished = finished;
    }

    #[inline]
    fn learn(&mut self, op: &Op, done: &Done, at: Micros) {
        match done {
            Done::Checked { admitted: false, reading } => {
                self.refusals.remember(op, reading, at);
                if self.freeing.contains_key(&op.id) {
                    self.refusals.doubt(op, at);
                }
            }
            _ if op.action == Action::Refund => self.refusals.doubt(op, at),
            _ => self.refusals.forget(op),
        }
    }

    fn undone(&mut self, op: &Op, why: Undone, now: Micros) {
        let (policy, at) = (&op.limiter.scope.policy, clock::millis(now));
        let source = if why == Undone::Outage { Source::Outage } else { Source::Overload };
        match op.action {
            Action::Refund | Action::Reset => {
                // Again, since the checks before it have only now been counted here.
                if op.action == Action::Reset {
                    self.reset_here(op, now);
                }
                return self.out.answers.changed(op, false, source);
            }
            Action::Block => {
                return self.memory.run(op, at, |done| {
                    if let Done::Checked { reading, .. } = done {
                        self.refusals.remember_block(op, reading, now);
                    }
                    self.out.done(op, done, source)
                });
            }
            Action::Consume | Action::Peek => {}
        }
        if self.refusals.standing(op, now, |reading| self.out.checked(op, false, reading, Source::Cache)) {
            return;
        }
        let mut reading = Reading::unused(policy, at);
        match (why, op.limiter.on_store_error) {
            (Undone::Outage, OnStoreError::Local) => {
                self.memory.run(op, at, |done| self.out.done(op, done, source))
            }
            (Undone::Outage, OnStoreError::Allow) => {
                self.out.checked(op, reading.admits(policy, &op.per_tier, op.cost()), &reading, source)
            }
            (Undone::Outage, OnStoreError::Deny) | (Undone::Overload, _) => {
                reading.locked_until = at + RETRY_UNDONE;
                self.out.checked(op, false, &reading, source);
            }
        }
    }

    pub fn stats(&self) -> Stats {
        let in_memory = || Traffic { connection: "memory", ..Traffic::default() };
        Stats {
            counts: self.out.counts,
            traffic: self.redis.as_ref().map_or_else(in_memory, Redis::traffic),
            pending: self.pending,
            local_keys: self.memory.len(),
        }
    }
}

impl<A: Answers> Output<A> {
    #[inline]
    fn done(&mut self, op: &Op, done: Done<&Reading>, source: Source) {
        match done {
            Done::Checked { admitted, reading } => self.checked(op, admitted, reading, source),
            Done::Changed(changed) => self.answers.changed(op, changed, source),
        }
    }

    #[inline]
    fn checked(&mut self, op: &Op, allowed: bool, reading: &Reading, source: Source) {
        if op.action == Action::Consume {
            self.counts.checks += 1;
            self.counts.refusals += u64::from(!allowed);
            self.counts.cache_hits += u64::from(source == Source::Cache);
            self.counts.outage_decisions += u64::from(source == Source::Outage);
            self.counts.overload_decisions += u64::from(source == Source::Overload);
        }
        let refused_cost = (!allowed).then(|| op.cost());
        let tiers = reading.tiers(&op.limiter.scope.policy, &op.per_tier);
        let figures = tiers.map(|(usage, terms)| match op.limiter.sees_past_locks {
            true => Figures { wait: reading.lock(), ..reading.unlocked_figures(usage, terms, None) },
            false => reading.figures(usage, terms, refused_cost),
        });
        self.answers.decided(op, allowed, source, reading.at, figures);
    }
}
