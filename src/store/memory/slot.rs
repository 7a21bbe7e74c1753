//! One entry of the memory store's table.

use super::state::State;
use crate::account::{Account, StoredJob};
use crate::algorithm::fixed_window::Counter;
use crate::algorithm::{Meter, Usage};
use crate::clock::Millis;
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::policy::{Claim, Policy};
use crate::table::{Entry, Priority};

/// An account or a job, with what the table needs to know of it.
pub struct Kept<T> {
    pub value: T,
    pub expires: Millis,
    pub priority: Priority,
}

/// Sixteen bytes, so that a plain fixed window costs 24 with its id and needs no allocation.
pub enum Slot {
    Counter { priority: Priority, expires: [u8; 6], count: u64 },
    State(Box<State>),
    Account(Box<Kept<Account>>),
    Job(Box<Kept<StoredJob>>),
}

const _: () = assert!(size_of::<Slot>() == 16);

impl Entry for Slot {
    fn expires(&self) -> Millis {
        match *self {
            Self::Counter { expires: [a, b, c, d, e, f], .. } => {
                Millis(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
            }
            Self::State(ref record) => record.expires,
            Self::Account(ref kept) => kept.expires,
            Self::Job(ref kept) => kept.expires,
        }
    }

    fn priority(&self) -> Priority {
        match self {
            Self::Counter { priority, .. } => *priority,
            Self::State(record) => record.priority,
            Self::Account(kept) => kept.priority,
            Self::Job(kept) => kept.priority,
        }
    }
}

#[inline]
fn is_plain_admission(request: &Request, count: u64) -> bool {
    matches!(&request.command, Command::Acquire(claims, _) if claims[0].max > 0 && count + claims[0].cost <= claims[0].max)
}

impl Slot {
    pub const EMPTY: Self = Self::Counter { priority: Priority::LOWEST, expires: [0; 6], count: 0 };

    #[inline]
    fn counter(count: u64, priority: Priority, expires: Millis) -> Self {
        let [a, b, c, d, e, f, ..] = expires.0.to_le_bytes();
        Self::Counter { priority, expires: [a, b, c, d, e, f], count }
    }

    pub fn unused(policy: &Policy, now: Millis) -> Self {
        if policy.is_plain() { Self::EMPTY } else { Self::State(Box::new(State::unused(policy, now))) }
    }

    #[inline]
    pub fn run(
        &mut self,
        request: &Request,
        now: Millis,
        scratch: &mut State,
        reply: impl FnOnce(Reply<&Reading>),
    ) {
        let live = self.expires() > now;
        match self {
            Self::State(record) => reply(record.run(request, now)),
            Self::Account(_) | Self::Job(_) => unreachable!("only a request with periods reaches these"),
            // The common case. The general one below gives the same at twice the cost.
            Self::Counter { priority, count, .. } if live && is_plain_admission(request, *count) => {
                let Claim { cost, max } = request.command.claims()[0];
                *count += cost;
                *priority = Priority::admitted(*count, max);
                (scratch.reading.at, scratch.reading.usage[0]) =
                    (now, Usage::Fixed(Counter { count: *count }));
                reply(Reply::Acquire { admitted: true, reading: &scratch.reading });
            }
            Self::Counter { priority, count, .. } => {
                (scratch.reading.at, scratch.priority) = (now, *priority);
                scratch.reading.usage[0] = Usage::Fixed(Counter { count: if live { *count } else { 0 } });
                reply(scratch.run(request, now));
                let count = scratch.reading.usage[0].used(request.policy().tiers[0].window, now);
                *self = Self::counter(count, scratch.priority, scratch.expires);
            }
        }
    }
}
