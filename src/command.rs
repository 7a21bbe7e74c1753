//! What can be asked of a store, and what it replies.

use crate::algorithm::Algorithm;
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::clock::Millis;
use crate::decision::Reading;
use crate::key::{Client, Id, Scope};
use crate::policy::{Claim, PerTier, Policy};
use serde::Deserialize;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Charges every tier its cost, or none.
    Acquire(PerTier<Claim>, OnRefusal),
    /// Tells whether such an acquire would be admitted, and changes nothing.
    Peek(PerTier<Claim>),
    /// Corrects what an acquire took.
    Settle(Box<Settlement>),
    /// Locks the client out. The claims say how long its tiers take to clear.
    Block {
        span: Millis,
        claims: PerTier<Claim>,
    },
    /// Forgets the client. `number` counts the store's resets, this one included.
    Reset {
        number: u64,
    },
    /// Gives the request's hold a new `ttl`. Like a release, it may run twice.
    Renew,
    Release,
}

/// What a refusal leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRefusal {
    /// The policy's lockout, if it has one.
    Lock,
    /// For a waiter, or while charges may yet be refunded.
    Nothing,
    /// For a waiter who has slept. It leaves a round trip before its wait ends, so only the store can judge it.
    SleepAgain,
}

/// Each command's reply, with the state that it left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply<R = Reading> {
    Acquire {
        admitted: bool,
        reading: R,
    },
    Peek {
        fits: bool,
        reading: R,
    },
    Settle {
        returned: bool,
        charged: bool,
    },
    Block {
        reading: R,
    },
    Reset,
    /// To a renewal or a release.
    Held,
}

/// What an admission took from one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    pub units: u64,
    /// When the units would leave by themselves, on the store's clock. It tells which window holds them.
    pub ends: Millis,
}

/// What an admission took, and from where. The caller keeps it until it settles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub charges: PerTier<Charge>,
    /// It was counted in this process, during an outage.
    pub local: bool,
    /// How many resets came before it. A later reset of its client voids it.
    pub resets: u64,
}

/// A receipt with each tier's true cost. A refund settles at 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settlement {
    pub receipt: Receipt,
    pub claims: PerTier<Claim>,
}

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
    /// For the `RateLimit` header: its decisions also tell when each tier next gains budget.
    pub tells_refills: bool,
    /// Its busy keys are decided from shares of their budgets.
    pub leases: bool,
}

/// A command about one client of one limiter.
#[derive(Clone, Debug)]
pub struct Request {
    /// Names the caller who waits for the answer.
    pub ticket: u64,
    pub limiter: Arc<Limiter>,
    pub id: Id,
    /// Empty unless the store keeps its counters under keys.
    pub client: Client,
    pub command: Command,
    /// Names the hold that it takes, renews or releases, in every process.
    pub hold: u64,
    /// One for each tier, if any part of the client is named.
    pub parts: Option<Box<[Option<Part>]>>,
}

/// One part of a client, for a tier with `per`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub id: Id,
    /// As it stands in a key.
    pub text: Client,
}

impl Request {
    pub fn new(ticket: u64, limiter: Arc<Limiter>, id: Id, command: Command) -> Self {
        Self { ticket, limiter, id, client: Client::new(), command, hold: 0, parts: None }
    }

    /// As `clone_from`, which a small vector does one item at a time.
    #[inline]
    pub fn copy_from(&mut self, other: &Self) {
        (self.ticket, self.id, self.hold) = (other.ticket, other.id, other.hold);
        if !Arc::ptr_eq(&self.limiter, &other.limiter) {
            self.limiter = other.limiter.clone();
        }
        if self.command != other.command {
            self.command = other.command.clone();
        }
        self.client.clear();
        self.client.insert_from_slice(0, &other.client);
        self.parts.clone_from(&other.parts);
    }

    pub fn part(&self, place: usize) -> Option<&Part> {
        self.parts.as_ref()?.get(place)?.as_ref()
    }

    pub fn part_ids(&self) -> impl Iterator<Item = Id> {
        self.parts.iter().flatten().flatten().map(|part| part.id)
    }

    #[inline]
    pub fn write_key(&self, key: &mut Vec<u8>, prefix: &str, place: usize, time: Millis) {
        let part = self.part(place).map_or(&[][..], |part| &part.text);
        self.limiter.scope.write_key(key, prefix, &self.client, part, place, time);
    }

    /// Whether a reset clears this tier. It clears the parts that it names, or else the whole key and its lock. It ends
    /// no hold, since that work is still going on.
    pub fn resets(&self, place: usize) -> bool {
        let tier = &self.policy().tiers[place];
        if self.parts.is_some() {
            self.part(place).is_some() && !tier.is_concurrent()
        } else {
            tier.is_whole_rate()
        }
    }

    /// How long a refusal of it locks the client out for, if at all.
    pub fn lockout(&self) -> Option<Millis> {
        self.policy().lockout.filter(|span| {
            *span > Millis::ZERO && matches!(self.command, Command::Acquire(_, OnRefusal::Lock))
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.limiter.scope.policy
    }
}

impl Command {
    /// One for each tier, or none for a command that only gives budget back.
    #[inline]
    pub fn claims(&self) -> &[Claim] {
        match self {
            Self::Acquire(claims, _) | Self::Peek(claims) | Self::Block { claims, .. } => claims,
            Self::Settle(_) | Self::Reset { .. } | Self::Renew | Self::Release => &[],
        }
    }
}

impl Settlement {
    /// What goes back to one tier.
    pub fn surplus(&self, place: usize) -> Charge {
        let charge = self.receipt.charges[place];
        Charge { units: charge.units.saturating_sub(self.claims[place].cost), ..charge }
    }

    /// What one tier is charged now, even past its `max`. More than the largest log holds would change no decision.
    pub fn debt(&self, policy: &Policy, place: usize) -> u64 {
        let debt = self.claims[place].cost.saturating_sub(self.receipt.charges[place].units);
        if policy.tiers[place].algorithm == Algorithm::SlidingLog { debt.min(LARGEST_LOG) } else { debt }
    }

    /// Gives nothing back. True if it still charges something.
    pub fn keep_only_debts(&mut self) -> bool {
        let tiers = self.claims.iter_mut().zip(&self.receipt.charges);
        tiers.fold(false, |any, (claim, charge)| {
            claim.cost = claim.cost.max(charge.units);
            any || claim.cost > charge.units
        })
    }
}

impl<R> Reply<R> {
    #[inline]
    pub fn map<'a, S>(&'a self, change: impl FnOnce(&'a R) -> S) -> Reply<S> {
        match *self {
            Self::Acquire { admitted, ref reading } => Reply::Acquire { admitted, reading: change(reading) },
            Self::Peek { fits, ref reading } => Reply::Peek { fits, reading: change(reading) },
            Self::Settle { returned, charged } => Reply::Settle { returned, charged },
            Self::Held => Reply::Held,
            Self::Block { ref reading } => Reply::Block { reading: change(reading) },
            Self::Reset => Reply::Reset,
        }
    }
}
