//! What a limiter counts by, and the text that stands for it in keys.

use crate::algorithm::{Algorithm, Terms};
use crate::clock::Millis;
use crate::duration;
use crate::error::Invalid;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// One value for each tier. Most limiters have one or two.
pub type PerTier<T> = SmallVec<[T; 2]>;

/// Bounds the keys that one check hands to a script.
pub const MAX_TIERS: usize = 8;

const LOCKOUT_MARK: &str = "lock";

/// What one check asks of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub cost: u64,
    pub max: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Tier {
    pub window: Millis,
    pub algorithm: Algorithm,
    #[serde(skip_serializing)]
    pub burst: Option<u64>,
}

impl Tier {
    pub fn terms(&self, Claim { cost, max }: Claim) -> Terms {
        let capacity = if max == 0 { 0 } else { self.burst.unwrap_or(max) };
        Terms { window: self.window, cost, max, capacity }
    }

    /// `1m` for a fixed window, and `1m.sw`, `1m.sl` or `1m.tb` for the others.
    pub fn label(&self) -> String {
        duration::label(self.window) + self.algorithm.mark()
    }

    fn from_label(label: &str) -> Option<Self> {
        let (window, mark) = label.split_at(label.find('.').unwrap_or(label.len()));
        let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.mark() == mark)?;
        Some(Self { window: duration::parse(window).ok()?, algorithm, burst: None })
    }
}

/// The windows, algorithms and lockout. Limiters with one name and one policy share a budget.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Policy {
    pub tiers: Vec<Tier>,
    pub lockout: Option<Millis>,
}

impl Policy {
    /// Each tier as it applies to one check.
    #[inline]
    pub fn terms<'a>(&'a self, claims: &'a [Claim]) -> impl Iterator<Item = Terms> {
        self.tiers.iter().zip(claims).map(|(tier, claim)| tier.terms(*claim))
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let sound = (1..=MAX_TIERS).contains(&self.tiers.len())
            && self.tiers.iter().all(|tier| tier.window > Millis::ZERO);
        sound.then_some(()).ok_or_else(|| Invalid::new("a policy needs 1 to 8 tiers, each with a window"))
    }

    /// Puts the tiers in the one order that all limiters of this policy hold their state in. It returns the place
    /// that each had before.
    pub fn sort(&mut self) -> PerTier<usize> {
        let mut places: PerTier<usize> = (0..self.tiers.len()).collect();
        places.sort_by_key(|&place| (self.tiers[place].window, self.tiers[place].algorithm));
        self.tiers = places.iter().map(|&place| self.tiers[place]).collect();
        places
    }

    /// `1s+1h.sw+lock15m`. Tiers are sorted, so the order in `limits` does not matter.
    pub fn label(&self) -> String {
        let mut sorted = self.clone();
        sorted.sort();
        let lockout = self.lockout.map(|span| format!("{LOCKOUT_MARK}{}", duration::label(span)));
        sorted.tiers.iter().map(Tier::label).chain(lockout).collect::<Vec<_>>().join("+")
    }

    pub fn from_label(label: &str) -> Option<Self> {
        let mut policy = Self { tiers: Vec::new(), lockout: None };
        for part in label.split('+') {
            match part.strip_prefix(LOCKOUT_MARK) {
                Some(span) => policy.lockout = Some(duration::parse(span).ok()?),
                None => policy.tiers.push(Tier::from_label(part)?),
            }
        }
        (policy.validate().is_ok() && policy.label() == label).then_some(policy)
    }

    /// One fixed window and no lockout: what `{ window, max }` gives.
    pub fn is_plain(&self) -> bool {
        self.key_count() == 1 && self.tiers[0].algorithm == Algorithm::FixedWindow
    }

    /// How many Redis keys one check touches.
    pub fn key_count(&self) -> usize {
        self.tiers.len() + usize::from(self.lockout.is_some())
    }

    /// What tells this policy's keys apart when it has several, in the order that the script takes them.
    pub fn parts(&self) -> impl Iterator<Item = String> {
        self.tiers.iter().map(Tier::label).chain(self.lockout.map(|_| LOCKOUT_MARK.to_owned()))
    }
}
