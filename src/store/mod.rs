//! What every store does: commands in, replies out.

pub mod call;
pub mod memory;
pub mod redis;
pub mod rules;
#[cfg(test)]
mod tests;

use crate::account::StoredPeriod;
use crate::clock::{Micros, Millis};
use crate::command::{Reply, Request};
use crate::decision::Reading;
use crate::event::Event;
use crate::key::Subject;
use crate::stats::Traffic;
use call::Call;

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

    /// Starts an admin call, which leaves after the requests that were submitted before it.
    fn call(&mut self, call: Call, now: Micros);

    /// Its clock less this process's, in microseconds, as of the last exchange. It is the time at which a call that is sent
    /// now would run.
    fn clock_offset(&self) -> i64 {
        0
    }

    /// False until it has answered, while it does not answer, and while it is falling behind.
    fn is_keeping_up(&self) -> bool {
        true
    }

    /// Whether it can compare a request's `rules_version` with its own, in one step with the request.
    fn compares_rules(&self) -> bool {
        false
    }

    /// Drops the counters that it holds in this process.
    fn forget(&mut self) {}

    fn traffic(&self) -> Traffic;
}

/// A store in this process. It cannot fail, and can reply within the call.
pub trait LocalStore: Store {
    fn run(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>));

    /// Replaces the account of one of the request's tiers by one with this present period.
    fn set_count(&mut self, request: &Request, tier: usize, period: StoredPeriod, now: Millis);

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

/// Why a store gave no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Outage,
    /// The store works, but this process has asked more of it than it can answer in time.
    Overload,
    /// The store has other rules than the request's `rules_version`, or cannot tell. It has written nothing.
    OldRules,
    /// An account is not the one that the check's stamp names, or has a later epoch. The store has written nothing.
    OldStamp,
}
