//! Finished jobs, on their way from the I/O thread to the JS thread.
//!
//! Each byte of them has to move from one core's cache to another's. So the usual reply travels as its count alone.

use crate::algorithm::{Usage, fixed_window};
use crate::clock::{Micros, Millis};
use crate::command::{Reply, Request};
use crate::decision::Reading;
use crate::policy::PerTier;
use crate::store::{Failure, Outcome};
use std::collections::VecDeque;

enum Ending {
    /// An admission by one fixed window, with its count and Redis's time.
    Counted(u64, Millis),
    /// It is the next of `replies`.
    Replied,
    Failed {
        failure: Failure,
        may_have_run: bool,
    },
}

#[derive(Default)]
pub struct Outcomes {
    ended: VecDeque<(Box<Request>, Micros, Ending)>,
    replies: VecDeque<Reply>,
}

/// The reply to a check of a scope that `is_bare`, if it was admitted.
#[inline]
pub fn counted(count: u64, time: Millis) -> Reply {
    let usage = PerTier::from_buf_and_len([Usage::Fixed(fixed_window::Counter { count }); 2], 1);
    Reply::Acquire { admitted: true, reading: Reading::new(time, usage) }
}

impl Outcomes {
    pub fn is_empty(&self) -> bool {
        self.ended.is_empty()
    }

    #[inline]
    pub fn push_counted(&mut self, request: Box<Request>, at: Micros, count: u64, time: Millis) {
        self.ended.push_back((request, at, Ending::Counted(count, time)));
    }

    #[inline]
    pub fn push(&mut self, Outcome { request, result, at, may_have_run }: Outcome) {
        let ending = result.map(|reply| self.replies.push_back(reply));
        let ending =
            ending.map_or_else(|failure| Ending::Failed { failure, may_have_run }, |()| Ending::Replied);
        self.ended.push_back((request, at, ending));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Outcome> {
        let (request, at, ending) = self.ended.pop_front()?;
        let (result, may_have_run) = match ending {
            Ending::Counted(count, time) => (Ok(counted(count, time)), true),
            Ending::Replied => (Ok(self.replies.pop_front()?), true),
            Ending::Failed { failure, may_have_run } => (Err(failure), may_have_run),
        };
        Some(Outcome { request, result, at, may_have_run })
    }

    /// Takes all of `other`'s, and moves their times on by `delay`.
    pub fn take_from(&mut self, other: &mut Self, delay: Micros) {
        if delay > Micros::ZERO {
            other.ended.iter_mut().for_each(|(_, at, _)| *at += delay);
        }
        if self.is_empty() {
            return std::mem::swap(self, other);
        }
        self.ended.append(&mut other.ended);
        self.replies.append(&mut other.replies);
    }
}
