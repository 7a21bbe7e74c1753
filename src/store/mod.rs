//! What every store takes and gives: operations in, outcomes out.

pub mod memory;
pub mod redis;
#[cfg(test)]
mod tests;

use crate::clock::Millis;
use crate::decision::Reading;
use crate::key::{Id, Scope};
use crate::policy::PerTier;
use serde::Deserialize;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnStoreError {
    Local,
    Allow,
    Deny,
}

/// All that is constant for one limiter.
#[derive(Debug)]
pub struct Limiter {
    pub scope: Scope,
    /// Where each of the scope's tiers stands in the caller's list.
    pub places: PerTier<usize>,
    pub ipv6_subnet: u8,
    pub on_store_error: OnStoreError,
    /// For the command line: a lock shows in the wait alone, and does not hide what is counted.
    pub sees_past_locks: bool,
}

/// The numbers are those that ts/wire.ts sends and batch.lua takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Consume = 0,
    /// Tells whether `amount` would be admitted, and changes nothing.
    Peek = 1,
    Block = 2,
    Refund = 3,
    Reset = 4,
}

impl Action {
    /// It gives budget back, and is answered with a yes or no.
    pub fn frees(self) -> bool {
        matches!(self, Self::Refund | Self::Reset)
    }
}

#[derive(Clone, Debug)]
pub struct Op {
    /// Names the caller who waits for the outcome.
    pub ticket: u32,
    pub limiter: Arc<Limiter>,
    pub id: Id,
    pub action: Action,
    /// The cost, or the span of a block.
    pub amount: u64,
    /// Each tier's `max`. For a refund: the time at which the charge would have left that tier.
    pub per_tier: PerTier<u64>,
}

impl Op {
    /// The cost that a refusal's wait is worked out for.
    pub fn cost(&self) -> u64 {
        if self.action == Action::Block { 1 } else { self.amount }
    }
}

/// What a store did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Done<R = Reading> {
    /// For a consume, peek or block, with the state that it left.
    Checked { admitted: bool, reading: R },
    /// For a refund, whether there was something to return. For a reset, true.
    Changed(bool),
}

impl<R> Done<R> {
    #[inline]
    pub fn map<'a, S>(&'a self, change: impl FnOnce(&'a R) -> S) -> Done<S> {
        match self {
            Self::Checked { admitted, reading } => {
                Done::Checked { admitted: *admitted, reading: change(reading) }
            }
            Self::Changed(changed) => Done::Changed(*changed),
        }
    }
}

/// Why a store gave no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undone {
    Outage,
    Overload,
}

pub type Outcome = Result<Done, Undone>;

/// When a check that could not be counted should be tried again.
pub const RETRY_UNDONE: Millis = 1000;
