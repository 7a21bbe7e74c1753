//! From what a store reports to the figures that a caller sees.

use crate::algorithm::{Meter, Terms, Usage};
use crate::clock::Millis;
use crate::policy::{PerTier, Policy};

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
}

impl Reading {
    pub fn unused(policy: &Policy, at: Millis) -> Self {
        Self {
            at,
            locked_until: 0,
            usage: policy.tiers.iter().map(|tier| Usage::none(tier.algorithm)).collect(),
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

    /// Each tier's usage, with its terms under these values of `max`.
    pub fn tiers<'a>(
        &'a self,
        policy: &'a Policy,
        max: &'a [u64],
    ) -> impl Iterator<Item = (&'a Usage, Terms)> {
        self.usage.iter().zip(policy.tiers.iter().zip(max).map(|(tier, max)| tier.terms(*max)))
    }

    pub fn admits(&self, policy: &Policy, max: &[u64], cost: u64) -> bool {
        self.lock() == 0 && self.tiers(policy, max).all(|(usage, terms)| usage.fits(cost, terms, self.at))
    }

    pub fn charge(&mut self, policy: &Policy, max: &[u64], cost: u64) {
        for ((usage, tier), max) in self.usage.iter_mut().zip(&policy.tiers).zip(max).filter(|_| cost > 0) {
            usage.charge(cost, tier.terms(*max), self.at);
        }
    }

    /// Until `cost` fits one tier, leaving the lock aside. `None` if this reading cannot tell.
    pub fn wait(&self, usage: &Usage, terms: Terms, cost: u64) -> Option<Millis> {
        match usage.excess(cost, terms, self.at) {
            _ if !terms.can_fit(cost) => Some(NEVER),
            0 => Some(0),
            excess => usage.wait(excess, terms.window, self.at),
        }
    }

    /// One tier's figures after a check that was admitted, or that was refused at `refused_cost`.
    #[inline]
    pub fn figures(&self, usage: &Usage, terms: Terms, refused_cost: Option<u64>) -> Figures {
        let figures = self.unlocked_figures(usage, terms, refused_cost);
        match self.lock() {
            0 => figures,
            lock => Figures {
                remaining: 0,
                reset: figures.reset.max(lock),
                wait: figures.wait.max(lock),
                ..figures
            },
        }
    }

    #[inline]
    pub fn unlocked_figures(&self, usage: &Usage, terms: Terms, refused_cost: Option<u64>) -> Figures {
        Figures {
            limit: terms.capacity,
            remaining: terms.capacity.saturating_sub(usage.used(terms.window, self.at)),
            reset: usage.reset(terms.window, self.at),
            wait: refused_cost.and_then(|cost| self.wait(usage, terms, cost)).unwrap_or(0),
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
