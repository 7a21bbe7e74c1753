//! Sums up one limiter's buckets for a span of time. ts/admin/activity/report.ts has the same types.

use super::bucket::{self, BucketEntry, BucketId, EntryKind, TOP, Totals};
use super::index::KnownLimiter;
use crate::clock::Millis;
use serde::Serialize;
use serde_json::{Value, json};
use std::cmp::Reverse;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LimiterReport {
    pub limiter: String,
    /// Those of all its policies.
    pub tiers: Vec<String>,
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    pub series: Vec<Point>,
    pub refused_by: Vec<Ranked>,
    pub most_refused: Vec<Ranked>,
    pub busiest: Vec<Ranked>,
}

/// The totals of one bucket.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Point {
    pub at: Millis,
    pub admitted: u64,
    pub refused: u64,
    pub would_refuse: u64,
    pub outage_admitted: u64,
    pub outage_refused: u64,
}

/// One of the heaviest causes or clients.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ranked {
    /// The fields that say which cause or client it is.
    #[serde(flatten)]
    pub which: Value,
    pub count: u64,
    /// The starts of the first and the last bucket that have it.
    pub first_at: Millis,
    pub last_at: Millis,
}

impl LimiterReport {
    /// `buckets` has one for each of `ids`. `None` if the limiter had no checks in them.
    pub fn new(
        limiter: String,
        known: &[KnownLimiter],
        ids: &[BucketId],
        buckets: &[Totals],
    ) -> Option<Self> {
        buckets.iter().find(|bucket| !bucket.0.is_empty())?;
        let mut tiers = Vec::new();
        for tier in known.iter().filter(|each| each.name.to_string() == limiter).flat_map(|each| &each.tiers)
        {
            if !tiers.contains(tier) {
                tiers.push(tier.clone());
            }
        }
        let series: Vec<_> = ids.iter().zip(buckets).map(|(id, bucket)| point(id.starts(), bucket)).collect();
        let heaviest = |kind, describe: &dyn Fn(&str) -> Value| {
            let mut sums = Totals::sum(kind, buckets);
            sums.sort_by_key(|entry| Reverse(entry.count));
            let ranked = sums.into_iter().take(TOP).filter_map(|BucketEntry { id, count, .. }| {
                let seen = ids.iter().zip(buckets).filter(|(_, bucket)| bucket.get(kind, &id).is_some());
                let times = seen.map(|(id, _)| id.starts());
                Some(Ranked {
                    which: describe(&id),
                    count,
                    first_at: times.clone().min()?,
                    last_at: times.max()?,
                })
            });
            ranked.collect()
        };
        Some(Self {
            limiter,
            tiers,
            admitted: series.iter().map(|point| point.admitted).sum(),
            refused: series.iter().map(|point| point.refused).sum(),
            would_refuse: series.iter().map(|point| point.would_refuse).sum(),
            series,
            refused_by: heaviest(EntryKind::Cause, &cause),
            most_refused: heaviest(EntryKind::Refused, &|id| client(id, buckets)),
            busiest: heaviest(EntryKind::Busy, &|id| client(id, buckets)),
        })
    }
}

fn point(at: Millis, bucket: &Totals) -> Point {
    let total = |id| bucket.get(EntryKind::Total, id).map_or(0, |entry| entry.count);
    Point {
        at,
        admitted: total(bucket::ADMITTED),
        refused: total(bucket::REFUSED),
        would_refuse: total(bucket::WOULD_REFUSE),
        outage_admitted: total(bucket::ADMITTED_IN_OUTAGE),
        outage_refused: total(bucket::REFUSED_IN_OUTAGE),
    }
}

/// `tier:1m` gives `{ cause: "tier", tier: "1m" }`.
fn cause(id: &str) -> Value {
    id.split_once(':')
        .map_or(json!({ "cause": id }), |(cause, which)| json!({ "cause": cause, cause: which }))
}

/// A client has its latest label, from either list.
fn client(id: &str, buckets: &[Totals]) -> Value {
    let mut entries = buckets.iter().flat_map(|bucket| &bucket.0);
    let labelled = entries.rfind(|entry| entry.id == id && !entry.label.is_empty());
    labelled.map_or(json!({ "id": id }), |entry| json!({ "id": id, "label": entry.label }))
}
