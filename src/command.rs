//! What can be asked of a store, and what it replies.

use crate::algorithm::Algorithm;
use crate::algorithm::Terms;
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::clock::Millis;
use crate::decision::Reading;
use crate::key::{Client, Id, SHARES, Scope, TURNS};
use crate::policy::{Claim, PerTier, Policy};
use serde::Deserialize;
use std::sync::Arc;
use strum::VariantArray;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Charges every tier its cost, or none.
    Acquire(PerTier<Claim>, OnRefusal),
    /// Tells whether such an acquire would be admitted, and changes nothing.
    Peek(PerTier<Claim>),
    /// Locks the client out. The claims say how long its tiers take to clear.
    Block {
        span: Millis,
        claims: PerTier<Claim>,
    },
    /// Charges a lease up to `units`, as far as the store allows beside those that it has `held` on to. Each claim costs 1.
    Share {
        claims: PerTier<Claim>,
        units: u64,
        held: u64,
    },
    /// Writes this process's place in a line, with no check.
    Place(Box<Placing>),
    /// Corrects what an acquire took.
    Settle(Box<Settlement>),
    /// Forgets the client.
    Reset,
    /// Gives the request's hold a new `ttl`. Like a release, it may run twice.
    Renew,
    Release,
}

/// The one numbering of commands. JS and the script both get it from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Op {
    Acquire,
    Peek,
    Block,
    Share,
    Place,
    Settle,
    Reset,
    Renew,
    Release,
    // The rest are methods of the engine, and reach no store.
    Wait,
    Leave,
    Confirm,
    Abandon,
    Exchange,
}

/// What the store does when it refuses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OnRefusal {
    /// Starts the policy's lockout, if it has one.
    Lock,
    Nothing,
    /// For a waiter, who takes turns with those of other processes.
    TakePlace(Box<Turn>),
}

/// What a waiter's check tells other processes. algorithm/turns.lua has the rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// How long this process keeps its place without asking again.
    pub lasts: Millis,
    /// Whether this waiter goes on waiting if it is refused.
    pub stays: bool,
    /// For each tier, how many more of this process's waiters are queued for it.
    pub behind: PerTier<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placing {
    pub claims: PerTier<Claim>,
    pub turn: Turn,
    /// Names the line, and says how many turns this process has had in it.
    pub tier: usize,
    pub turns: u64,
    /// A lone fixed window has a line for each window, since its keys move about a cluster.
    pub in_next_window: bool,
}

/// Each command's reply, with the state that it left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply<R = Reading> {
    Acquire { admitted: bool, reading: R },
    Peek { fits: bool, reading: R },
    Block { reading: R },
    Share { units: u64, reading: R },
    Placed,
    Settle { returned: bool, charged: bool },
    Reset,
    // To a renewal or a release.
    Held { had_lapsed: bool },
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
    /// The serial of its check. A later reset voids it in the tiers that were cleared.
    pub serial: u64,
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
    /// The handle that it was made on. Handles share an engine, and close one by one.
    pub handle: u32,
}

/// Who gets the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Caller,
    /// It is one of a waiter's tries.
    Line,
    /// Nobody waits for it.
    Engine,
}

/// Whether a caller who is refused by a rate of the whole key starts the lockout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Locking {
    Never,
    AtOnce,
    /// Its charge may be refunded until it is confirmed. No lock starts while the key has such charges.
    Provisional,
}

/// A command about one client of one limiter.
#[derive(Clone, Debug)]
pub struct Request {
    /// Names the caller who waits for the answer.
    pub ticket: u64,
    pub sender: Sender,
    /// A random number that names this process to others. Serials count up from it, in the order of sending.
    pub process: u64,
    pub serial: u64,
    pub locking: Locking,
    pub limiter: Arc<Limiter>,
    pub id: Id,
    /// Empty unless the store keeps its counters under keys.
    pub client: Client,
    pub command: Command,
    /// Names the hold that it takes, renews or releases, in every process. It is the serial of the check that took it.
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
        let (sender, locking, client) = (Sender::Caller, Locking::AtOnce, Client::new());
        Self {
            ticket,
            sender,
            process: 0,
            serial: 0,
            locking,
            limiter,
            id,
            client,
            command,
            hold: 0,
            parts: None,
        }
    }

    /// A request of the engine's own, about the same client, parts and hold.
    pub fn follow_up(&self, command: Command) -> Self {
        Self { command, sender: Sender::Engine, locking: Locking::Never, ..self.clone() }
    }

    /// As `clone_from`, which a small vector does one item at a time.
    #[inline]
    pub fn copy_from(&mut self, other: &Self) {
        (self.ticket, self.id, self.hold) = (other.ticket, other.id, other.hold);
        (self.sender, self.locking) = (other.sender, other.locking);
        (self.process, self.serial) = (other.process, other.serial);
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

    /// Whether it reads or writes the marker that tells of shares.
    #[inline]
    pub fn has_marker(&self) -> bool {
        self.limiter.leases && (self.command.is_check() || matches!(self.command, Command::Share { .. }))
    }

    /// Its keys are the policy's, then the marker if it has one, and then each tier's line if it takes turns.
    #[inline]
    pub fn key_count(&self) -> usize {
        let lines = self.command.turn().map_or(0, |turn| turn.behind.len());
        self.policy().key_count() + usize::from(self.has_marker()) + lines
    }

    #[inline]
    pub fn write_key(&self, key: &mut Vec<u8>, prefix: &str, place: usize, mut time: Millis) {
        let (scope, part) = (&self.limiter.scope, |tier| self.part(tier).map_or(&[][..], |part| &part.text));
        if matches!(&self.command, Command::Place(placing) if placing.in_next_window) {
            time += scope.policy.tiers[0].window;
        }
        let Some(extra) = place.checked_sub(scope.policy.key_count()) else {
            return scope.write_key(key, prefix, &self.client, part(place), place, time);
        };
        let (kind, tier) =
            extra.checked_sub(self.has_marker().into()).map_or((SHARES, 0), |tier| (TURNS, tier));
        scope.write_side_key(key, (prefix, kind), &self.client, part(tier), tier, time);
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

    pub fn terms(&self, tier: usize) -> Terms {
        self.policy().tiers[tier].terms(self.command.claims()[tier])
    }

    #[inline]
    pub fn policy(&self) -> &Policy {
        &self.limiter.scope.policy
    }
}

impl Command {
    /// One for each tier, or none for a command that only gives budget back.
    #[inline]
    pub fn claims(&self) -> &[Claim] {
        match self {
            Self::Acquire(claims, _)
            | Self::Peek(claims)
            | Self::Block { claims, .. }
            | Self::Share { claims, .. } => claims,
            Self::Place(placing) => &placing.claims,
            Self::Settle(_) | Self::Reset | Self::Renew | Self::Release => &[],
        }
    }

    /// Only checks may be refused unsent for load. Any other command would be lost.
    #[inline]
    pub fn is_check(&self) -> bool {
        matches!(self, Self::Acquire(..) | Self::Peek(_))
    }

    #[inline]
    pub fn turn(&self) -> Option<&Turn> {
        match self {
            Self::Acquire(_, OnRefusal::TakePlace(turn)) => Some(turn),
            Self::Place(placing) => Some(&placing.turn),
            _ => None,
        }
    }

    pub fn op(&self) -> Op {
        match self {
            Self::Acquire(..) => Op::Acquire,
            Self::Peek(_) => Op::Peek,
            Self::Block { .. } => Op::Block,
            Self::Share { .. } => Op::Share,
            Self::Place(_) => Op::Place,
            Self::Settle(_) => Op::Settle,
            Self::Reset => Op::Reset,
            Self::Renew => Op::Renew,
            Self::Release => Op::Release,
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

    /// Gives nothing back to the chosen tiers. True if it still changes something.
    pub fn void_surplus(&mut self, is_chosen: impl Fn(usize) -> bool) -> bool {
        let tiers = self.claims.iter_mut().zip(&self.receipt.charges).enumerate();
        tiers.fold(false, |any, (place, (claim, charge))| {
            if is_chosen(place) {
                claim.cost = claim.cost.max(charge.units);
            }
            any || claim.cost != charge.units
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
            Self::Held { had_lapsed } => Reply::Held { had_lapsed },
            Self::Share { units, ref reading } => Reply::Share { units, reading: change(reading) },
            Self::Placed => Reply::Placed,
            Self::Block { ref reading } => Reply::Block { reading: change(reading) },
            Self::Reset => Reply::Reset,
        }
    }
}
