//! The engine's clocks and timers, and the ids that timers name.

use crate::clock::Micros;
use crate::command::Request;
use crate::key::Id;
use keyed_priority_queue::KeyedPriorityQueue;
use std::cmp::Reverse;

/// When very many things are retried, each waits longer, so that together they make 10,000 requests a second.
const TIME_PER_RETRY: Micros = Micros(100);

/// Tests move these apart: a memory store's `clock` moves the first, and fake timers the second.
#[derive(Clone, Copy, Default)]
pub struct Now {
    pub store: Micros,
    pub timers: Micros,
}

/// One client under one policy. The records of one `client` may share counters.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RecordId {
    pub client: Id,
    scope: u64,
}

impl RecordId {
    #[inline]
    pub fn of(request: &Request) -> Self {
        Self { client: request.client_id(), scope: request.limiter.scope.id }
    }
}

/// A part's id, or `None` for the whole key.
pub type QueueId = Option<Id>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Timer {
    Queue(RecordId, QueueId),
    Hold(RecordId, u64),
    Lease(RecordId),
    LateCharges,
    /// The next try of the accounts that are to be put right, and the next step of reading all of them.
    Repairs,
    Round,
    Ledger,
    Rules,
    EstimatedCharges,
}

/// By when they are due, on the timers' clock, and then by rank.
#[derive(Default)]
pub struct Timers(KeyedPriorityQueue<Timer, Reverse<(Micros, u64)>>);

impl Timers {
    #[inline]
    pub fn next_due(&self) -> Option<Micros> {
        self.0.peek().map(|(_, Reverse((due, _)))| *due)
    }

    pub fn set(&mut self, timer: Timer, due: Micros) {
        self.set_ranked(timer, due, 0);
    }

    /// `Micros::MAX` stops the timer.
    pub fn set_ranked(&mut self, timer: Timer, due: Micros, rank: u64) {
        match due {
            Micros::MAX => self.0.remove(&timer),
            _ => self.0.push(timer, Reverse((due, rank))),
        };
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.0.get_priority(&timer).is_some()
    }

    pub fn take_due(&mut self, now: Micros) -> Option<Timer> {
        self.next_due().filter(|due| *due <= now)?;
        self.0.pop().map(|(timer, _)| timer)
    }
}

/// The pause before each of `count` things is tried again.
pub fn paced(pause: Micros, count: usize) -> Micros {
    pause.max(TIME_PER_RETRY * count as u64)
}
