//! What every store does: commands in, replies out.

pub mod memory;
pub mod redis;
#[cfg(test)]
mod tests;

use crate::activity;
use crate::algorithm::period::Count;
use crate::clock::{Micros, Millis};
use crate::command::{Reply, Request};
use crate::decision::Reading;
use crate::key::{Name, Subject};
use crate::rules::Misfit;
use crate::stats::Traffic;
use redis::fault::Fault;
use serde::Serialize;

pub trait Store {
    /// Sets the request's `client`, if this store has keys.
    fn name_client(&mut self, _: &mut Request, _: Subject) {}

    /// Finishes a request within the call, or holds it for the next `exchange`. One client's requests are sent in this
    /// order.
    fn submit(&mut self, request: &Request, now: Micros, finish: &mut dyn FnMut(Finished));

    /// Charges that follow estimates gather until this is called, or until any other request is submitted.
    fn hurry(&mut self) {}

    /// Starts on what was submitted, and hands over all that has finished or happened since the last exchange.
    /// Every request finishes exactly once. True if a connection has been lost or regained, so that the server may
    /// have lost its data.
    fn exchange(&mut self, now: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) -> bool;

    /// Whether `exchange` has something to hand over. It must cost next to nothing.
    fn has_news(&self) -> bool;

    /// Its clock less this process's, in microseconds, as of the last exchange. It is the time at which a call that is sent
    /// now would run. `None` while it does not answer, or is falling behind.
    fn clock_offset(&self) -> Option<i64> {
        Some(0)
    }

    /// Drops the counters that it holds in this process.
    fn forget(&mut self) {}

    fn traffic(&self) -> Traffic;
}

/// A store in this process. It cannot fail, and can reply within the call.
pub trait LocalStore: Store {
    fn run(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>));

    /// Replaces the count of one of the request's periods.
    fn set_count(&mut self, request: &Request, tier: usize, counter: Count, now: Millis);

    fn take_events(&mut self, events: &mut Vec<Event>);
}

pub struct Finished<'a> {
    pub request: &'a Request,
    /// The reading is lent, since a copy would cost as much as a check in memory.
    pub outcome: Result<Reply<&'a Reading>, Failure>,
    /// When the reply came, which a busy event loop makes earlier than the exchange.
    pub at: Micros,
    /// False if a failed request certainly changed nothing.
    pub may_have_run: bool,
}

/// A [`Finished`] that owns its parts.
pub struct Outcome {
    pub request: Box<Request>,
    pub result: Result<Reply, Failure>,
    pub at: Micros,
    pub may_have_run: bool,
}

impl Outcome {
    #[inline]
    pub fn lend(&self) -> Finished<'_> {
        let outcome =
            self.result.as_ref().map(|reply| reply.map(|reading| reading)).map_err(|failure| *failure);
        Finished { request: &self.request, outcome, at: self.at, may_have_run: self.may_have_run }
    }
}

impl Finished<'_> {
    pub fn keep(&self) -> Outcome {
        let result = self.outcome.map(|reply| reply.map(|reading| (*reading).clone()));
        Outcome {
            request: Box::new(self.request.clone()),
            result,
            at: self.at,
            may_have_run: self.may_have_run,
        }
    }
}

/// Why a store gave no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Outage,
    /// The store works, but this process has asked more of it than it can answer in time.
    Overload,
}

/// What an operator, or a caller's hook, should hear of.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Event {
    Down(Fault),
    Up {
        server: String,
        down_ms: Millis,
    },
    /// One key holds something that cannot be counted in.
    Key(Fault),
    /// Checks have run out of time, though no server is down.
    Late {
        server: String,
        timeout_ms: Millis,
    },
    /// A memory store has begun to forget clients whose windows have not ended.
    Full {
        max_keys: usize,
    },
    /// A hold had lapsed while its work went on.
    Lapsed {
        limiter: Name,
    },
    /// The request with this ticket is the one to tell a threshold. Tiers and thresholds are in the caller's order.
    Threshold {
        ticket: u32,
        tier: usize,
        threshold: usize,
        used: u64,
        limit: u64,
        ends: Millis,
    },
    /// Late charges of this many units never reached the store, or may not have.
    Lost {
        charged: u64,
        refunded: u64,
    },
    /// A caller's errand has ended. With no reply, which is in hex, and no fault, it met an outage.
    Errand {
        number: u64,
        reply: Option<String>,
        fault: Option<Fault>,
        may_have_run: bool,
    },
    /// Redis gave an error in place of the rules, or else their list takes longer than the timeout.
    RulesUnread {
        fault: Option<Fault>,
    },
    /// So many rules are of no kind that this release knows.
    RulesUnknown {
        count: usize,
    },
    /// Redis has no rules, though this many had not ended.
    RulesGone {
        count: usize,
    },
    Misfit {
        rule: String,
        limiter: Name,
        misfit: Misfit,
    },
    /// The client of the request with this ticket is to be named under these numbers, among the busiest and the most refused.
    Heavy {
        ticket: u32,
        tally: u32,
        busy: Option<u32>,
        refused: Option<u32>,
    },
    Tally(Box<activity::Figures>),
}
