//! The units of time. Time is always an argument: only the binding and the Redis driver call [`now`].

use derive_more::{Add, AddAssign, Div, Mul, Rem, Sub};
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// What windows are measured in: a span, or a point counted from the Unix epoch.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    Add,
    AddAssign,
    Sub,
    Mul,
    Div,
    Rem,
    Hash,
)]
pub struct Millis(pub u64);

/// What deadlines and round trips are measured in: a span, or a point on this process's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Add, AddAssign, Sub, Mul, Div)]
pub struct Micros(pub u64);

impl Millis {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub const fn micros(self) -> Micros {
        Micros(self.0.saturating_mul(1000))
    }

    /// Which window since the epoch this time falls in.
    pub const fn bucket(self, window: Self) -> u64 {
        self.0 / window.0
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Micros {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub const fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    /// The same instant on a clock that is `offset` microseconds ahead.
    pub const fn shifted(self, offset: i64) -> Self {
        Self(self.0.saturating_add_signed(offset))
    }

    pub const fn millis(self) -> Millis {
        Millis(self.0 / 1000)
    }

    pub const fn duration(self) -> Duration {
        Duration::from_micros(self.0)
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// The wall clock is read once. From then on time is monotonic, so setting the clock opens no window.
static START: LazyLock<(Instant, Micros)> = LazyLock::new(|| {
    (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into())
});

impl From<Duration> for Micros {
    fn from(span: Duration) -> Self {
        Self(span.as_secs() * 1_000_000 + u64::from(span.subsec_micros()))
    }
}

pub fn now() -> Micros {
    let (instant, epoch) = *START;
    epoch + instant.elapsed().into()
}
