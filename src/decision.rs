//! From what a store reports to the figures that a caller sees.

use crate::algorithm::{Meter, Terms, Usage};
use crate::clock::Millis;
use crate::policy::{Claim, PerTier, Policy};

/// The wait of a cost that can never fit.
pub const NEVER: Millis = Millis::MAX;

/// One client's state under one policy, at one instant of the store's clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub at: Millis,
    pub locked_until: Millis,
    pub usage: PerTier<Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub limit: u64,
    pub remaining: u64,
    pub reset: Millis,
    pub wait: Millis,
    /// Until one more unit is left. 0 unless the limiter `tells_refills`.
    pub refill: Millis,
}

impl Reading {
    pub fn unused(policy: &Policy, at: Millis) -> Self {
        let usage = policy.tiers.iter().map(|tier| Usage::none(tier.algorithm)).collect();
        Self { at, locked_until: Millis::ZERO, usage }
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
        Figures {
            limit: terms.capacity,
            remaining: terms.capacity.saturating_sub(usage.used(terms.window, self.at)),
            reset: usage.reset(terms.window, self.at),
            wait: if allowed { Millis::ZERO } else { self.wait(usage, terms) },
            refill: Millis::ZERO,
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
