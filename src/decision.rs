//! From what a store reports to the figures that a caller sees.

use crate::account::{PRESENT, Snapshot};
pub use crate::algorithm::ADVISED_WAIT;
use crate::algorithm::period::Count;
use crate::algorithm::{Meter, Terms, Usage};
use crate::clock::Millis;
use crate::policy::{Claim, MAX_TIERS, PerTier, Policy};
use serde::Serialize;
use smallvec::SmallVec;
use strum::VariantArray;

/// The wait of a cost that can never fit.
pub const NEVER: Millis = Millis::MAX;

/// Who decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Source {
    Store,
    Cache,
    Outage,
    Overload,
    Lease,
    /// A ban or an exemption.
    Rule,
    /// With `overshoot`: admitted first, and charged afterwards.
    Estimate,
}

impl Source {
    #[inline]
    pub fn is_outage(self) -> bool {
        self == Self::Outage
    }
}

/// What refused a check. A number is a tier's place in the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Rate(usize),
    Slot(usize),
    Lock,
    /// A rate, while other processes hold shares of it that may come back.
    Shares(usize),
    /// There is room, but it is kept for another process's waiters.
    Turn(usize),
    /// There is room, but earlier waiters come first. They will wait for about this long.
    PlaceInLine(Millis),
    /// Too many are waiting in this process.
    LineFull,
    /// The store is down, and `onStoreError` is `"deny"`.
    Outage,
    Overload,
    /// With the rule's id. Its reading has the ban's end as that of a lock.
    Ban(u64),
}

/// The causes that users see, apart from tiers. The last stands for any ban.
pub const OTHER_CAUSES: [&str; 5] = ["lock", "line", "outage", "overload", "rule"];
/// A cause's code is a tier's place, or `MAX_TIERS` and a place among `OTHER_CAUSES`, or this and a ban's id.
pub const BAN_CODES: u64 = (MAX_TIERS + OTHER_CAUSES.len()) as u64;

/// A cause as users see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RefusedBy {
    cause: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<String>,
}

impl RefusedBy {
    pub fn new(code: u64, tier_names: &[String]) -> Self {
        Self::from_id(&Self::id(code, tier_names))
    }

    /// As activity stores it: a word such as `lock`, or `tier:<name>` or `rule:<id>`.
    pub fn id(code: u64, tier_names: &[String]) -> String {
        match (code.checked_sub(BAN_CODES), (code as usize).checked_sub(MAX_TIERS)) {
            (Some(rule), _) => format!("rule:{rule:012x}"),
            (_, Some(other)) => OTHER_CAUSES[other].into(),
            _ => format!("tier:{}", tier_names.get(code as usize).map_or("", |name| name)),
        }
    }

    pub fn from_id(id: &str) -> Self {
        let (cause, which) = id.split_once(':').map_or((id, None), |(cause, which)| (cause, Some(which)));
        let of = |kind| which.filter(|_| cause == kind).map(String::from);
        Self { cause: cause.into(), tier: of("tier"), rule: of("rule") }
    }
}

/// Where this process stands in the line of processes that wait for one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The tier had room for the check, but keeps it for others.
    pub is_kept: bool,
    /// How many waiters the line has this process down for, and how many turns it has had.
    pub waiting: u64,
    pub turns: u64,
    /// How many other processes are in the line, and how many of them wait and go first, by priority or by turns.
    pub others: u64,
    pub ahead: u64,
    /// How long ago anyone last joined the line, or was served.
    pub quiet_for: Millis,
}

type ShownAccounts = SmallVec<[(usize, Snapshot); 1]>;

/// One client's state under one policy, at one instant of the store's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub at: Millis,
    pub locked_until: Millis,
    /// The place in a `lockout` list of the client's last lock, from 1. It is 0 if the list starts again, and in an admission.
    pub lock_step: u8,
    pub usage: PerTier<Usage>,
    /// Set in a refusal if another process may hold a share.
    pub has_shares: bool,
    /// One for each tier, in the reply to a check that takes turns. A thin pointer keeps a reply small enough to be moved inline.
    pub places: Option<Box<PerTier<Place>>>,
    /// The account of each period that the request has reached, with its tier.
    pub accounts: Option<Box<ShownAccounts>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub limit: u64,
    /// Differs from `limit` for a bucket with a `burst`.
    pub max: u64,
    pub remaining: u64,
    pub reset: Millis,
    pub wait: Millis,
    /// Until one more unit is left. 0 unless the limiter `reports_refills`.
    pub refill: Millis,
    /// For the receipt: the `ends` of a charge that is made now.
    pub ends: Millis,
}

impl Reading {
    pub fn unused(policy: &Policy, at: Millis) -> Self {
        let usage = policy.tiers.iter().map(|tier| Usage::none(tier.algorithm)).collect();
        Self::new(at, usage)
    }

    #[inline]
    pub fn new(at: Millis, usage: PerTier<Usage>) -> Self {
        Self {
            at,
            locked_until: Millis::ZERO,
            lock_step: 0,
            usage,
            has_shares: false,
            places: None,
            accounts: None,
        }
    }

    #[inline]
    pub fn account(&self, tier: usize) -> Option<&Snapshot> {
        self.accounts.as_ref()?.iter().find(|(place, _)| *place == tier).map(|(_, account)| account)
    }

    pub fn account_mut(&mut self, tier: usize) -> Option<&mut Snapshot> {
        self.accounts.as_mut()?.iter_mut().find(|(place, _)| *place == tier).map(|(_, account)| account)
    }

    /// Adds a tier's account, and takes the tier's usage from it.
    #[inline]
    pub fn add_account(&mut self, tier: usize, account: Snapshot) {
        self.accounts.get_or_insert_default().push((tier, account));
        self.sum_up_account(tier);
    }

    /// Whether its check has a job that the period was charged for before.
    #[inline]
    pub fn is_repeat(&self, tier: usize) -> bool {
        matches!(self.usage[tier], Usage::Period(count) if count.is_repeat)
    }

    #[inline]
    pub fn sum_up_account(&mut self, tier: usize) {
        if let Some(present) = self.account(tier).map(|account| account.periods[PRESENT]) {
            self.usage[tier] = Usage::Period(Count {
                count: present.used(),
                starts: present.starts,
                ends: Millis(present.ends as u64),
                is_repeat: self.is_repeat(tier),
            });
        }
    }

    pub fn places(&self) -> &[Place] {
        self.places.as_ref().map_or(&[], |places| places)
    }

    /// An admitted check was not kept from anything.
    #[inline]
    pub fn admit(&mut self) {
        (self.locked_until, self.lock_step, self.has_shares) = (Millis::ZERO, 0, false);
        self.places.iter_mut().flat_map(|places| places.iter_mut()).for_each(|place| place.is_kept = false);
    }

    pub fn place(&self, tier: usize) -> Place {
        self.places().get(tier).copied().unwrap_or_default()
    }

    /// What refuses these claims, if anything. A lock comes first, then a part's tier, then the whole key's.
    #[inline]
    pub fn cause(&self, policy: &Policy, claims: &[Claim]) -> Option<Cause> {
        if self.is_locked() {
            return Some(Cause::Lock);
        }
        let full =
            self.tiers(policy, claims).enumerate().filter(|(_, (usage, terms))| !usage.fits(*terms, self.at));
        match full.map(|(tier, _)| tier).min_by_key(|&tier| policy.tiers[tier].per.is_none()) {
            Some(tier) if policy.tiers[tier].is_concurrent() => Some(Cause::Slot(tier)),
            Some(tier) if self.has_shares => Some(Cause::Shares(tier)),
            Some(tier) => Some(Cause::Rate(tier)),
            None => self.places().iter().position(|place| place.is_kept).map(Cause::Turn),
        }
    }

    pub fn advance(&mut self, policy: &Policy, to: Millis) {
        if to > self.at {
            for (usage, tier) in self.usage.iter_mut().zip(&policy.tiers) {
                usage.advance(tier.window, self.at, to);
            }
            self.at = to;
        }
    }

    /// What is left of the lock.
    pub fn lock(&self) -> Millis {
        self.locked_until.saturating_sub(self.at)
    }

    pub fn is_locked(&self) -> bool {
        self.locked_until > self.at
    }

    /// Until every tier is whole again.
    #[inline]
    pub fn reset(&self, policy: &Policy) -> Millis {
        let tiers = self.usage.iter().zip(&policy.tiers);
        tiers.map(|(usage, tier)| usage.reset(tier.window, self.at)).max().unwrap_or_default()
    }

    /// Each tier's usage, with its terms for one check.
    #[inline]
    pub fn tiers<'a>(
        &'a self,
        policy: &'a Policy,
        claims: &'a [Claim],
    ) -> impl Iterator<Item = (&'a Usage, Terms)> {
        self.usage.iter().zip(policy.terms(claims))
    }

    #[inline]
    pub fn admits(&self, policy: &Policy, claims: &[Claim]) -> bool {
        !self.is_locked() && self.tiers(policy, claims).all(|(usage, terms)| usage.fits(terms, self.at))
    }

    #[inline]
    pub fn charge(&mut self, policy: &Policy, claims: &[Claim]) {
        for (usage, terms) in self.usage.iter_mut().zip(policy.terms(claims)) {
            if terms.cost > 0 {
                usage.charge(terms, self.at);
            }
        }
    }

    /// Takes some tiers for unused, which refuses nobody.
    pub fn forget_tiers(&mut self, policy: &Policy, is_forgotten: impl Fn(usize) -> bool) {
        for (place, tier) in policy.tiers.iter().enumerate().filter(|(place, _)| is_forgotten(*place)) {
            self.usage[place] = Usage::none(tier.algorithm);
        }
    }

    /// The usage just before these claims were charged.
    pub fn uncharge(&mut self, claims: &[Claim]) {
        self.usage.iter_mut().zip(claims).for_each(|(usage, claim)| usage.uncharge(claim.cost));
    }

    /// The least that any tier has left.
    pub fn room(&self, policy: &Policy, claims: &[Claim]) -> u64 {
        let left = |(usage, terms): (&Usage, Terms)| {
            terms.capacity.saturating_sub(usage.used(terms.window, self.at))
        };
        self.tiers(policy, claims).map(left).min().unwrap_or(0)
    }

    /// Whether a tier that can start a lockout has no room.
    pub fn is_over_rate(&self, policy: &Policy, claims: &[Claim]) -> bool {
        self.tiers(policy, claims)
            .zip(&policy.tiers)
            .any(|((usage, terms), tier)| tier.is_whole_rate() && !usage.fits(terms, self.at))
    }

    /// Until the cost fits one tier, leaving the lock aside. `None` if this reading cannot tell: a log's
    /// summary knows the wait of one cost only.
    #[inline]
    pub fn exact_wait(&self, usage: &Usage, terms: Terms) -> Option<Millis> {
        match usage.excess(terms, self.at) {
            _ if !terms.can_fit() => Some(NEVER),
            0 => Some(Millis::ZERO),
            excess => usage.wait(excess, terms.window, self.at),
        }
    }

    /// The exact wait, or else the longest that it can be.
    pub fn wait(&self, usage: &Usage, terms: Terms) -> Millis {
        self.exact_wait(usage, terms).unwrap_or_else(|| usage.reset(terms.window, self.at))
    }

    pub fn refill(&self, usage: &Usage, terms: Terms) -> Millis {
        let remaining = terms.capacity.saturating_sub(usage.used(terms.window, self.at));
        if remaining == terms.capacity {
            Millis::ZERO
        } else {
            self.wait(usage, Terms { cost: remaining + 1, ..terms })
        }
    }

    /// One tier's figures after a check.
    #[inline(always)]
    pub fn figures(&self, usage: &Usage, terms: Terms, allowed: bool) -> Figures {
        let figures = self.unlocked_figures(usage, terms, allowed);
        match self.lock() {
            Millis::ZERO => figures,
            lock => Figures {
                remaining: 0,
                reset: figures.reset.max(lock),
                wait: figures.wait.max(lock),
                ..figures
            },
        }
    }

    #[inline(always)]
    pub fn unlocked_figures(&self, usage: &Usage, terms: Terms, allowed: bool) -> Figures {
        let reset = usage.reset(terms.window, self.at);
        Figures {
            limit: terms.capacity,
            max: terms.max,
            remaining: terms.capacity.saturating_sub(usage.used(terms.window, self.at)),
            reset,
            ends: self.at + reset,
            wait: if allowed { Millis::ZERO } else { self.wait(usage, terms) },
            refill: Millis::ZERO,
        }
    }
}

impl Cause {
    #[inline]
    pub fn code(self) -> u64 {
        let other = |place: u64| MAX_TIERS as u64 + place;
        match self {
            Self::Rate(tier) | Self::Slot(tier) | Self::Turn(tier) | Self::Shares(tier) => tier as u64,
            Self::Lock => other(0),
            Self::PlaceInLine(_) | Self::LineFull => other(1),
            Self::Outage => other(2),
            Self::Overload => other(3),
            Self::Ban(rule) => BAN_CODES + rule,
        }
    }

    /// Nobody counted the check, so its reading says nothing.
    pub fn is_uncounted(self) -> bool {
        matches!(self, Self::LineFull | Self::Outage | Self::Overload)
    }

    /// A tier's figures, with advice where its usage does not give the wait.
    #[inline]
    pub fn advise(self, figures: Figures) -> Figures {
        let wait = match self {
            Self::Rate(_) | Self::Slot(_) | Self::Lock | Self::Ban(_) => figures.wait,
            _ if figures.wait == NEVER => NEVER,
            Self::Shares(_) => figures.wait.min(ADVISED_WAIT),
            Self::PlaceInLine(wait) => wait,
            Self::Turn(_) | Self::LineFull | Self::Outage | Self::Overload => ADVISED_WAIT,
        };
        match self.is_uncounted() {
            true => Figures { remaining: 0, reset: ADVISED_WAIT, wait, ..figures },
            false => Figures { wait, ..figures },
        }
    }
}

impl Figures {
    /// The tighter tier, which is the one with less left or else the later reset, with the longer wait.
    pub fn tighter(self, other: Self) -> Self {
        let tighter =
            if (other.remaining, self.reset) < (self.remaining, other.reset) { other } else { self };
        Self { wait: self.wait.max(other.wait), ..tighter }
    }
}
