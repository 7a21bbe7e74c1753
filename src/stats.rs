//! What a store has done since it was made.

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub checks: u64,
    pub refusals: u64,
    pub cache_hits: u64,
    pub outage_decisions: u64,
    pub overload_decisions: u64,
}

/// Each power of two is split in eight, so a percentile is at most an eighth too high.
const STEP_BITS: u32 = 3;

/// A distribution in constant memory.
#[derive(Clone, Debug)]
pub struct Histogram {
    buckets: Box<[u64; 64 << STEP_BITS]>,
    count: u64,
    sum: u64,
    max: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Spread {
    pub count: u64,
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: Box::new([0; 64 << STEP_BITS]), count: 0, sum: 0, max: 0 }
    }
}

impl Histogram {
    pub fn record(&mut self, value: u64) {
        let shift = (value | 1).ilog2().saturating_sub(STEP_BITS);
        self.buckets[((shift << STEP_BITS) as u64 + (value >> shift)) as usize] += 1;
        self.count += 1;
        self.sum += value;
        self.max = self.max.max(value);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    fn percentile(&self, percent: u64) -> u64 {
        let mut below = 0;
        let reached = |count: &u64| {
            below += count;
            below * 100 >= self.count * percent
        };
        let bucket = self.buckets.iter().position(reached).unwrap_or(0) as u64;
        let shift = (bucket >> STEP_BITS).saturating_sub(1);
        (((bucket - (shift << STEP_BITS) + 1) << shift) - 1).min(self.max)
    }

    /// The figures, divided by `unit`.
    pub fn spread(&self, unit: f64) -> Spread {
        let scaled = |value: u64| value as f64 / unit;
        Spread {
            count: self.count,
            mean: scaled(self.sum) / self.count.max(1) as f64,
            p50: scaled(self.percentile(50)),
            p99: scaled(self.percentile(99)),
            max: scaled(self.max),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub connection: &'static str,
    pub batch_size: Spread,
    pub latency_ms: Spread,
    pub local_keys: usize,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub pending: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_at_most_an_eighth_too_high() {
        let mut histogram = Histogram::default();
        (1..=1000).for_each(|value| histogram.record(value));
        let spread = histogram.spread(1.0);
        assert_eq!((spread.count, spread.mean, spread.max), (1000, 500.5, 1000.0));
        assert!(
            (500.0..=563.0).contains(&spread.p50) && (990.0..=1000.0).contains(&spread.p99),
            "{spread:?}"
        );
    }
}
