//! Sums up one limiter's buckets for a span of time. ts/admin/activity/report.ts has the same types.

use super::bucket::{self, BucketEntry, BucketId, EntryKind, TOP, Totals};
use super::index::KnownLimiter;
use crate::clock::Millis;
use crate::decision::RefusedBy;
use serde::Serialize;
use serde_json::{Value, json};
use std::cmp::Reverse;

/// A client that was refused this recently comes before all others.
const JUST_NOW: Millis = Millis(60_000);

/// Some buckets of one limiter, oldest first.
pub type Buckets = [(BucketId, Totals)];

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
    /// The present minute and the one before, whatever the span is.
    pub last_minutes: Vec<Point>,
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
    /// `None` if the limiter had no checks in the span.
    pub fn new(
        limiter: String,
        known: &[KnownLimiter],
        (span, last_minutes): (&Buckets, &Buckets),
        now: Millis,
    ) -> Option<Self> {
        span.iter().find(|(_, bucket)| !bucket.0.is_empty())?;
        let mut tiers = Vec::new();
        for tier in known.iter().filter(|each| each.name.to_string() == limiter).flat_map(|each| &each.tiers)
        {
            if !tiers.contains(tier) {
                tiers.push(tier.clone());
            }
        }
        let (series, both): (Vec<_>, _) = (span.iter().map(point).collect(), [span, last_minutes].concat());
        let client = |entry: &BucketEntry| client(entry, &both);
        // An hour's bucket may have no room for a client who has only just begun to be refused.
        let mut refused = heaviest(EntryKind::Refused, span);
        let just_now = heaviest(EntryKind::Refused, last_minutes).into_iter();
        let is_now = |entry: &BucketEntry| {
            last_refusal(&entry.id, last_minutes).is_some_and(|(at, _)| at + JUST_NOW >= now)
        };
        let newcomers: Vec<_> =
            just_now.filter(|new| is_now(new) && refused.iter().all(|old| old.id != new.id)).collect();
        refused.extend(newcomers);
        refused.sort_by_cached_key(|entry| (!is_now(entry), Reverse(entry.count)));
        Some(Self {
            limiter,
            tiers,
            admitted: series.iter().map(|point| point.admitted).sum(),
            refused: series.iter().map(|point| point.refused).sum(),
            would_refuse: series.iter().map(|point| point.would_refuse).sum(),
            series,
            last_minutes: last_minutes.iter().map(point).collect(),
            refused_by: ranked(heaviest(EntryKind::Cause, span), span, |it| {
                json!(RefusedBy::from_id(&it.id))
            }),
            most_refused: ranked(refused, &both, client),
            busiest: ranked(heaviest(EntryKind::Busy, span), span, client),
        })
    }
}

fn heaviest(kind: EntryKind, buckets: &Buckets) -> Vec<BucketEntry> {
    let mut sums = Totals::sum(kind, buckets.iter().map(|(_, bucket)| bucket));
    sums.sort_by_key(|entry| Reverse(entry.count));
    sums
}

fn ranked(
    entries: Vec<BucketEntry>,
    buckets: &Buckets,
    describe: impl Fn(&BucketEntry) -> Value,
) -> Vec<Ranked> {
    let rank = |entry: &BucketEntry| {
        let seen = buckets.iter().filter(|(_, bucket)| bucket.get(entry.kind, &entry.id).is_some());
        let times = seen.map(|(id, _)| id.starts());
        Some(Ranked {
            which: describe(entry),
            count: entry.count,
            first_at: times.clone().min()?,
            last_at: times.max()?,
        })
    };
    entries.iter().take(TOP).filter_map(rank).collect()
}

fn point((id, bucket): &(BucketId, Totals)) -> Point {
    let total = |id| bucket.get(EntryKind::Total, id).map_or(0, |entry| entry.count);
    Point {
        at: id.starts(),
        admitted: total(bucket::ADMITTED),
        refused: total(bucket::REFUSED),
        would_refuse: total(bucket::WOULD_REFUSE),
        outage_admitted: total(bucket::ADMITTED_IN_OUTAGE),
        outage_refused: total(bucket::REFUSED_IN_OUTAGE),
    }
}

fn last_refusal<'a>(client: &str, buckets: &'a Buckets) -> Option<(Millis, &'a str)> {
    buckets.iter().filter_map(|(_, bucket)| bucket.get(EntryKind::LastRefusal, client)?.date()).max()
}

/// A client has its latest label, from either list.
fn client(BucketEntry { id, .. }: &BucketEntry, buckets: &Buckets) -> Value {
    let mut client = json!({ "id": id });
    let entries = buckets.iter().flat_map(|(_, bucket)| &bucket.0);
    let mut of_clients = entries.filter(|entry| matches!(entry.kind, EntryKind::Refused | EntryKind::Busy));
    if let Some(labelled) = of_clients.rfind(|entry| entry.id == *id && !entry.label.is_empty()) {
        client["label"] = json!(labelled.label);
    }
    if let Some((at, cause)) = last_refusal(id, buckets) {
        client["lastRefusal"] = json!({ "at": at, "refusedBy": RefusedBy::from_id(cause) });
    }
    client
}
