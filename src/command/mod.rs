//! What can be asked of a store, and what it replies.

mod request;

use crate::account::AccountUpdate;
use crate::algorithm::Algorithm;
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::clock::Millis;
use crate::decision::{Reading, Source};
use crate::policy::{Claim, PerTier, Policy};
pub use request::{JobDigest, Limiter, Locking, OnStoreError, Part, PeriodKey, Request, Sender, TierLimit};
use strum::VariantArray;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Charges every tier its cost, or none.
    Acquire(PerTier<Claim>, OnRefusal),
    /// Reports whether such an acquire would be admitted, and changes nothing.
    Peek(PerTier<Claim>),
    /// As a peek, but a refusal by a rate starts the lockout.
    Lock(PerTier<Claim>),
    /// Reads what is used. With `at`, periods are read as they were at that time.
    Usage {
        claims: PerTier<Claim>,
        at: Option<Millis>,
    },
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
    /// Forgets the client, or only its count in one named tier.
    Reset(Option<usize>),
    /// Gives the request's hold a new `ttl`. Like a release, it may run twice.
    Renew,
    Release,
}

/// The one numbering of commands. JS and the script both get it from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Op {
    Acquire,
    Peek,
    Lock,
    Block,
    Share,
    Place,
    Settle,
    Reset,
    Renew,
    Release,
    // No store knows the rest. They are forms of the commands above, or methods of the engine.
    Usage,
    Restore,
    Charge,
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
    /// It never refuses, since the check has been admitted already.
    Charge,
}

/// A waiter goes before all of a lower priority, which here compare as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum WaitPriority {
    High,
    #[default]
    Normal,
    Low,
}

impl WaitPriority {
    /// A waiter's number is its priority times this, and its place in the order of arrival. So numbers are in the order of serving.
    pub const STEP: u64 = 1 << 50;

    pub fn of(number: u64) -> Self {
        Self::VARIANTS.get((number / Self::STEP) as usize).copied().unwrap_or(Self::Low)
    }
}

/// What a waiter's check reports to other processes. algorithm/turns.lua has the rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// How long this process keeps its place without asking again.
    pub lasts: Millis,
    /// Whether this waiter goes on waiting if it is refused.
    pub stays: bool,
    pub priority: WaitPriority,
    /// For each tier, how many more of this process's waiters of that priority are queued for it.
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
    // The readings of these two have the periods alone.
    Settle { returned: bool, charged: bool, reading: R },
    Reset { reading: R },
    // To a renewal or a release.
    Held { had_lapsed: bool },
}

/// What an admission took from one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    pub units: u64,
    /// Tells which window holds the units, as a time on the store's clock just after it. For a window that is its end. A
    /// period's end can move, so there it is the millisecond after the admission.
    pub ends: Millis,
}

/// What an admission took, and from where. The caller keeps it until it settles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub charges: PerTier<Charge>,
    /// In an outage it was counted in this process.
    pub source: Source,
    /// The serial of its check. A later reset voids it in the tiers that were cleared.
    pub serial: u64,
    /// Its periods' charges are reservations.
    pub is_reserved: bool,
}

/// A receipt with each tier's true cost. A refund settles at 0, and a `charge` settles an empty receipt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settlement {
    pub receipt: Receipt,
    pub claims: PerTier<Claim>,
    pub purpose: Purpose,
    /// A bit for each tier that a job's `charge` gives no cost for.
    pub unnamed: u8,
    /// What it does to each period's account, with its tier. The engine makes these, and leaves such a tier's claim at 0.
    pub updates: Vec<(usize, AccountUpdate)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A surplus goes back to where it was charged, and a debt is charged now.
    Correction,
    /// Work that was done elsewhere. Its receipt is empty.
    Charge,
    /// An estimate's charge that an outage has delayed.
    Late,
    /// The engine reads an account, or puts it right.
    Repair,
    /// Each cost is a count that its period is raised to. The receipt may name the period before.
    Restore,
}

impl Command {
    /// One for each tier, or none for a command that only gives budget back.
    #[inline]
    pub fn claims(&self) -> &[Claim] {
        match self {
            Self::Acquire(claims, _)
            | Self::Peek(claims)
            | Self::Lock(claims)
            | Self::Usage { claims, .. }
            | Self::Block { claims, .. }
            | Self::Share { claims, .. } => claims,
            Self::Place(placing) => &placing.claims,
            Self::Settle(_) | Self::Reset(_) | Self::Renew | Self::Release => &[],
        }
    }

    /// As `==`, and quick for the usual check.
    #[inline(always)]
    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Acquire(own, OnRefusal::Lock), Self::Acquire(others, OnRefusal::Lock))
            | (Self::Acquire(own, OnRefusal::Charge), Self::Acquire(others, OnRefusal::Charge))
                if own.len() == 1 && others.len() == 1 =>
            {
                own[0] == others[0]
            }
            _ => self == other,
        }
    }

    /// Those whose `max` an override replaces. Today's rules say nothing of an earlier time.
    pub fn claims_mut(&mut self) -> &mut [Claim] {
        match self {
            Self::Acquire(claims, _) | Self::Peek(claims) | Self::Usage { claims, at: None } => claims,
            Self::Settle(settlement) => &mut settlement.claims,
            _ => &mut [],
        }
    }

    /// Only checks may be refused unsent for load. Any other command would be lost.
    #[inline]
    pub fn is_check(&self) -> bool {
        matches!(self, Self::Acquire(..) | Self::Peek(_) | Self::Lock(_) | Self::Usage { .. })
            && !self.is_charge()
    }

    /// Whether it follows an estimate.
    #[inline]
    pub fn is_charge(&self) -> bool {
        matches!(self, Self::Acquire(_, OnRefusal::Charge))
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
            Self::Peek(_) | Self::Usage { .. } => Op::Peek,
            Self::Lock(_) => Op::Lock,
            Self::Block { .. } => Op::Block,
            Self::Share { .. } => Op::Share,
            Self::Place(_) => Op::Place,
            Self::Settle(_) => Op::Settle,
            Self::Reset(_) => Op::Reset,
            Self::Renew => Op::Renew,
            Self::Release => Op::Release,
        }
    }
}

impl Receipt {
    /// Of an admission that took nothing. No reset voids it.
    pub fn empty(tiers: usize) -> Self {
        Self {
            charges: PerTier::from_elem(Charge::default(), tiers),
            source: Source::Store,
            serial: u64::MAX,
            is_reserved: false,
        }
    }
}

impl Settlement {
    pub fn new(receipt: Receipt, claims: PerTier<Claim>, purpose: Purpose) -> Self {
        Self { receipt, claims, purpose, unnamed: 0, updates: Vec::new() }
    }

    /// It changes no tier.
    pub fn empty(tiers: usize, purpose: Purpose) -> Self {
        Self::new(Receipt::empty(tiers), PerTier::from_elem(Claim::default(), tiers), purpose)
    }

    /// What goes back to one tier.
    pub fn surplus(&self, place: usize) -> Charge {
        let charge = self.receipt.charges[place];
        Charge { units: charge.units.saturating_sub(self.claims[place].cost), ..charge }
    }

    /// What one tier is charged now, even past its `max`.
    pub fn debt(&self, policy: &Policy, place: usize) -> u64 {
        let debt = self.claims[place].cost.saturating_sub(self.receipt.charges[place].units);
        match policy.tiers[place].algorithm {
            // More would change no decision.
            Algorithm::SlidingLog => debt.min(LARGEST_LOG),
            // Its tokens would never come back, even after `max` was raised.
            Algorithm::TokenBucket if self.claims[place].max == 0 => 0,
            _ => debt,
        }
    }

    /// Gives nothing back to the tiers for which `is_voided` holds. True if it still changes something.
    pub fn void_surplus(&mut self, is_voided: impl Fn(usize) -> bool) -> bool {
        let tiers = self.claims.iter_mut().zip(&self.receipt.charges).enumerate();
        tiers.fold(false, |any, (place, (claim, charge))| {
            if is_voided(place) {
                claim.cost = claim.cost.max(charge.units);
            }
            any || claim.cost != charge.units
        })
    }
}

impl<R> Reply<R> {
    pub fn has_changed(&self) -> bool {
        !matches!(self, Self::Settle { returned: false, charged: false, .. })
    }

    pub fn reading_mut(&mut self) -> Option<&mut R> {
        match self {
            Self::Acquire { reading, .. }
            | Self::Peek { reading, .. }
            | Self::Block { reading }
            | Self::Share { reading, .. }
            | Self::Settle { reading, .. }
            | Self::Reset { reading } => Some(reading),
            Self::Placed | Self::Held { .. } => None,
        }
    }

    #[inline]
    pub fn reading(mut self) -> Option<R>
    where
        R: Copy,
    {
        self.reading_mut().copied()
    }

    #[inline]
    pub fn map<'a, S>(&'a self, change: impl FnOnce(&'a R) -> S) -> Reply<S> {
        match *self {
            Self::Acquire { admitted, ref reading } => Reply::Acquire { admitted, reading: change(reading) },
            Self::Peek { fits, ref reading } => Reply::Peek { fits, reading: change(reading) },
            Self::Settle { returned, charged, ref reading } => {
                Reply::Settle { returned, charged, reading: change(reading) }
            }
            Self::Held { had_lapsed } => Reply::Held { had_lapsed },
            Self::Share { units, ref reading } => Reply::Share { units, reading: change(reading) },
            Self::Placed => Reply::Placed,
            Self::Block { ref reading } => Reply::Block { reading: change(reading) },
            Self::Reset { ref reading } => Reply::Reset { reading: change(reading) },
        }
    }
}
