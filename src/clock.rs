//! This process's time.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// A span, or a point counted from the Unix epoch.
pub type Millis = u64;
/// A point on this process's clock, for deadlines and latency.
pub type Micros = u64;

/// A timer this late means that the whole process stood still, which says nothing about Redis.
pub const STALL: Micros = 50_000;

/// The wall clock is read once. From then on time is monotonic, so setting the clock opens no window.
static START: LazyLock<(Instant, Micros)> = LazyLock::new(|| {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    (Instant::now(), micros(since_epoch))
});

pub fn now() -> Micros {
    let (instant, epoch) = *START;
    epoch + micros(instant.elapsed())
}

pub const fn micros(span: Duration) -> Micros {
    span.as_secs() * 1_000_000 + span.subsec_micros() as u64
}

pub const fn millis(time: Micros) -> Millis {
    time / 1000
}
