//! What a limiter counts by, and the text that stands for it in keys.

use crate::algorithm::lockout::{self, Lockout};
use crate::algorithm::sliding_log::LARGEST_LOG;
use crate::algorithm::{Algorithm, LONGEST_WAIT, Terms, holds, period};
use crate::calendar::Period;
use crate::clock::Millis;
use crate::duration;
use crate::error::Invalid;
use serde::Deserialize;
use smallvec::SmallVec;

/// One value for each tier. Most limiters have one or two.
pub type PerTier<T> = SmallVec<[T; 2]>;

/// Bounds the keys that one check hands to a script.
pub const MAX_TIERS: usize = 8;

/// The largest `max` that JS takes.
pub const LARGEST_MAX: u64 = 999_999_999_999_999;

/// What one check asks of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub cost: u64,
    pub max: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct Tier {
    /// For `concurrent`, the `ttl`. For a period, its longest length.
    pub window: Millis,
    pub algorithm: Algorithm,
    pub burst: Option<u64>,
    /// What it counts, if not requests.
    pub unit: Option<String>,
    /// It counts each part of a client apart, such as each of its users.
    pub per: Option<String>,
    /// A named tier has a counter of its own, which other policies share. A period always has a name.
    pub name: Option<String>,
    pub period: Option<Period>,
    /// The thresholds that this limiter reports, in parts of `max`.
    #[serde(default)]
    pub thresholds: Vec<u64>,
}

impl Tier {
    pub fn new(window: Millis, algorithm: Algorithm) -> Self {
        let thresholds = Vec::new();
        Self { window, algorithm, burst: None, unit: None, per: None, name: None, period: None, thresholds }
    }

    pub fn terms(&self, Claim { cost, max }: Claim) -> Terms {
        let capacity = if max == 0 { 0 } else { self.burst.unwrap_or(max) };
        Terms { window: self.window, cost, max, capacity }
    }

    /// The memory store looks at each of a key's holds in every check, as Redis does with a log's entries.
    pub fn largest_max(&self) -> u64 {
        if self.is_concurrent() || self.algorithm == Algorithm::SlidingLog { LARGEST_LOG } else { u64::MAX }
    }

    /// What an operator reads it with, since the limiter's `max` is not known.
    pub fn widest_claim(&self) -> Claim {
        Claim { cost: 1, max: self.largest_max().min(LARGEST_MAX) }
    }

    #[inline]
    pub fn is_concurrent(&self) -> bool {
        self.algorithm == Algorithm::Concurrent
    }

    /// It counts a rate for the whole key. Only such a tier starts a lockout.
    #[inline]
    pub fn is_whole_rate(&self) -> bool {
        self.per.is_none() && !self.is_concurrent()
    }

    /// A `ttl` is left out, here and in the label, so that changing it keeps the cap.
    fn order(&self) -> impl Ord {
        let window = if self.is_concurrent() { Millis::MAX } else { self.window };
        (window, self.algorithm, &self.unit, &self.per, &self.name)
    }

    /// `1m` for a fixed window, `1m.sw`, `1m.sl`, `1m.tb` or `1m.fr` for the others, `month`, or `concurrent`. Then
    /// `/tokens` for a unit, and `@user` for a part. A name goes first, as in `quota=month`, unless it is the period's own.
    pub fn label(&self) -> String {
        let window = match self.period {
            Some(period) => period.to_string(),
            None if self.is_concurrent() => String::new(),
            None => duration::label(self.window),
        };
        let name = self.name.as_ref().filter(|name| **name != window).map(|name| format!("{name}="));
        let marked = |mark: char, name: &Option<String>| {
            name.as_ref().map(|name| format!("{mark}{name}")).unwrap_or_default()
        };
        let (name, mark) = (name.unwrap_or_default(), self.algorithm.mark());
        format!("{name}{window}{mark}{}{}", marked('/', &self.unit), marked('@', &self.per))
    }

    /// What tables and rules call it: its name, or else its label.
    pub fn shown_name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.label())
    }

    fn from_label(label: &str) -> Option<Self> {
        let (name, mut label) =
            label.split_once('=').map_or((None, label), |(name, rest)| (Some(name), rest));
        let [per, unit] = ['@', '/'].map(|mark| {
            let (rest, name) = label.split_once(mark)?;
            label = rest;
            Some(name.to_owned())
        });
        let (window, mark) = label.split_at(label.find('.').unwrap_or(label.len()));
        let period = label.parse::<Period>().ok();
        let tier = match period {
            Some(period) => Self::new(period.window(), Algorithm::Period),
            None if label == Algorithm::Concurrent.mark() => {
                Self::new(holds::DEFAULT_TTL, Algorithm::Concurrent)
            }
            None => Self::new(
                duration::parse(window).ok()?,
                Algorithm::ALL.into_iter().find(|algorithm| algorithm.mark() == mark)?,
            ),
        };
        Some(Self { name: name.or(period.map(|_| label)).map(str::to_owned), period, unit, per, ..tier })
    }

    fn is_sound(&self) -> bool {
        let is_word = |name: &String| name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c));
        self.window > Millis::ZERO
            && self.unit.iter().chain(&self.per).chain(&self.name).all(is_word)
            && (self.algorithm == Algorithm::Period) == (self.period.is_some() && self.name.is_some())
            && self.thresholds.len() <= period::MAX_THRESHOLDS
    }
}

/// The windows, algorithms and lockout. Limiters with one name and one policy share a budget.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct Policy {
    pub tiers: Vec<Tier>,
    pub lockout: Option<Lockout>,
}

impl Policy {
    /// Each tier as it applies to one check.
    #[inline]
    pub fn terms<'a>(&'a self, claims: &'a [Claim]) -> impl Iterator<Item = Terms> {
        self.tiers.iter().zip(claims).map(|(tier, claim)| tier.terms(*claim))
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let sound = (1..=MAX_TIERS).contains(&self.tiers.len())
            && self.tiers.iter().all(Tier::is_sound)
            && self.lockout.iter().all(Lockout::is_sound);
        sound.then_some(()).ok_or_else(|| Invalid::new("a policy needs 1 to 8 tiers, each with a window"))
    }

    /// Puts the tiers in the one order that all limiters of this policy hold their state in. It returns the place
    /// that each had before.
    pub fn sort(&mut self) -> PerTier<usize> {
        let mut places: PerTier<usize> = (0..self.tiers.len()).collect();
        places.sort_by_key(|&place| self.tiers[place].order());
        self.tiers = places.iter().map(|&place| self.tiers[place].clone()).collect();
        places
    }

    /// `1s+1h.sw+lock15m`. Tiers are sorted, so the order in `limits` does not matter.
    pub fn label(&self) -> String {
        let mut sorted = self.clone();
        sorted.sort();
        let lockout = self.lockout.iter().map(Lockout::label);
        sorted.tiers.iter().map(Tier::label).chain(lockout).collect::<Vec<_>>().join("+")
    }

    pub fn from_label(label: &str) -> Option<Self> {
        let mut policy = Self { tiers: Vec::new(), lockout: None };
        for part in label.split('+') {
            match Lockout::from_label(part) {
                Some(lockout) => policy.lockout = Some(lockout),
                None => policy.tiers.push(Tier::from_label(part)?),
            }
        }
        (policy.validate().is_ok() && policy.label() == label).then_some(policy)
    }

    /// One fixed window and no lockout: what `{ window, max }` gives.
    pub fn is_plain(&self) -> bool {
        self.is_lone_fixed_window() && self.tiers[0].per.is_none()
    }

    /// Its only key is named by the window, so each window may be counted on another server.
    pub fn is_lone_fixed_window(&self) -> bool {
        self.key_count() == 1 && self.tiers[0].algorithm == Algorithm::FixedWindow
    }

    /// The `ttl` of each tier with `concurrent`.
    #[inline]
    pub fn ttls(&self) -> impl Iterator<Item = Millis> {
        self.tiers.iter().filter(|tier| tier.is_concurrent()).map(|tier| tier.window)
    }

    #[inline]
    pub fn has_holds(&self) -> bool {
        self.ttls().next().is_some()
    }

    /// The lockout that going over starts, if any.
    #[inline]
    pub fn automatic_lockout(&self) -> Option<&Lockout> {
        self.lockout.as_ref().filter(|lockout| !lockout.is_manual())
    }

    /// How long after it starts a lock is kept: until every tier has cleared. That takes two windows at most,
    /// or for a token bucket the time to refill its burst.
    pub fn lock_kept_for(&self, claims: &[Claim]) -> Millis {
        let Some(lockout) = &self.lockout else { return Millis::ZERO };
        let windows = |terms: Terms| terms.capacity.div_ceil(terms.max.max(1)).max(2);
        let rates = self
            .terms(claims)
            .zip(&self.tiers)
            .filter(|(_, tier)| tier.is_whole_rate())
            .map(|(terms, _)| terms);
        let spans = rates.map(|terms| Millis(terms.window.0.saturating_mul(windows(terms))));
        spans.fold(lockout.length_after(0), Millis::max).min(LONGEST_WAIT)
    }

    /// How many Redis keys one check touches.
    pub fn key_count(&self) -> usize {
        self.tiers.len() + usize::from(self.lockout.is_some())
    }

    /// What tells this policy's keys apart when it has several, in the order that the script takes them.
    pub fn key_names(&self) -> impl Iterator<Item = String> {
        self.tiers.iter().map(Tier::label).chain(self.lockout.iter().map(|_| lockout::MARK.to_owned()))
    }
}
