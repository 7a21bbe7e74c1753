//! The present period of a client's quota, as far as it can be known without the client's anchor and zone.
//!
//! An account holds its own bounds. A count of format 3 has only its local start, which is in its key, and its TTL.

use crate::account::{PRESENT, StoredPeriod};
use crate::admin::tasks::Link;
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Period, Span, Zone};
use crate::clock::Millis;
use crate::decision::Reading;
use crate::key::Owner;
use crate::policy::{Policy, Tier};
use crate::store::call::{CallError, LegacyCount, Operation};
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

const HOUR: i64 = 3_600_000;
/// How far the clocks of any zone are ahead of UTC.
const ZONE_OFFSETS: RangeInclusive<i64> = -12 * HOUR..=14 * HOUR;

pub struct PresentPeriod {
    pub used: u64,
    /// The time until it ends.
    pub left: Millis,
    pub stored_in: StoredIn,
}

pub enum StoredIn {
    /// The span has the stored bounds, and the label of format 3's count if the period has one.
    Account(Span),
    /// The keys of format 3's counts. There are several if the client's anchor was changed.
    LegacyKeys(Vec<String>),
}

/// A count of format 3.
struct Legacy {
    key: String,
    label: String,
    /// Its start, as if its zone were UTC.
    local_start: i64,
    count: u64,
    /// The time until its period ends. `None` if the Redis user may not read TTLs.
    left: Option<Millis>,
}

impl Legacy {
    /// `None` if it has no count, or its TTL shows that its period has ended.
    async fn read(
        link: &Link,
        owner: &Owner,
        period: Period,
        label: &str,
    ) -> Result<Option<Self>, CallError> {
        let key = owner.legacy_key(label);
        let LegacyCount { count, ttl } = link.call(Operation::ReadLegacyCount { key: key.clone() }).await?;
        let left = ttl.map(|ttl| ttl.saturating_sub(period.kept_for()));
        let local_start = Anchor::parse(label).ok().and_then(|start| start.instant(Zone::default()));
        let found = count.zip(local_start).filter(|_| left != Some(Millis::ZERO));
        Ok(found.map(|(count, local_start)| Self { key, label: label.into(), local_start, count, left }))
    }

    /// Without a TTL, it is the time as if the period were in UTC.
    fn time_left(&self, period: Period, now: Millis) -> Millis {
        self.left.unwrap_or_else(|| {
            Calendar::new(period, Anchor::Local(self.local_start), Zone::default())
                .at(self.local_start, |span| Millis(span.ends as u64).saturating_sub(now))
        })
    }
}

impl PresentPeriod {
    /// `reading` shows the owner's account, and `labels` name the counts of format 3 that a scan found. `None` if nothing is used.
    pub async fn read(
        link: &Link,
        owner: &Owner,
        reading: &Reading,
        labels: &BTreeSet<String>,
    ) -> Result<Option<Self>, CallError> {
        let Some(period) = owner.period() else { return Ok(None) };
        let mut legacy = Vec::new();
        for label in labels {
            legacy.extend(Legacy::read(link, owner, period, label).await?);
        }
        let stored = reading.account(0).map(|account| account.periods[PRESENT]).filter(is_stored);
        let present = match stored {
            Some(stored) => Some(Self::of_account(stored, legacy, period, reading.at)),
            None => Self::of_legacy(legacy, period, reading.at),
        };
        Ok(present.filter(|present| present.used > 0))
    }

    /// The account's own `legacy` may be out of date, so the count in format 3's key takes its place.
    fn of_account(stored: StoredPeriod, legacy: Vec<Legacy>, period: Period, now: Millis) -> Self {
        let StoredPeriod { starts, ends, .. } = stored;
        let is_present = |each: &Legacy| {
            let offset = each.local_start - starts;
            // Zones span 26 hours, so a day's label may be today's in Honolulu or yesterday's in Kiritimati.
            let may_have_ended =
                each.left.is_none() && ZONE_OFFSETS.contains(&(offset + period.window().0 as i64));
            ZONE_OFFSETS.contains(&offset) && (!may_have_ended || stored.legacy > 0)
        };
        let found = legacy.into_iter().filter(is_present).max_by_key(|each| each.local_start);
        let (count, label) = found.map(|each| (each.count, each.label)).unwrap_or_default();
        let span = Span {
            before: 2 * starts - ends,
            starts,
            ends,
            after: 2 * ends - starts,
            is_given: false,
            label,
        };
        Self {
            used: StoredPeriod { legacy: count as i64, ..stored }.used(),
            left: Millis(ends as u64).saturating_sub(now),
            stored_in: StoredIn::Account(span),
        }
    }

    fn of_legacy(mut legacy: Vec<Legacy>, period: Period, now: Millis) -> Option<Self> {
        legacy.retain(|each| each.time_left(period, now) > Millis::ZERO);
        let highest = legacy.iter().max_by_key(|each| each.count)?;
        Some(Self {
            used: highest.count,
            left: highest.time_left(period, now),
            stored_in: StoredIn::LegacyKeys(legacy.into_iter().map(|each| each.key).collect()),
        })
    }
}

/// Where the account is missing or cleared, or its period has ended, the store shows an empty period. Its bounds come from the
/// request, and so are only a guess.
pub fn is_stored(period: &StoredPeriod) -> bool {
    StoredPeriod { legacy: 0, ..*period } != StoredPeriod::empty(period.starts, period.ends)
}

/// What a request says of each period in the policy. With no `span` it has the default calendar, which will do for a read.
pub fn quotas(policy: &Policy, span: Option<&Span>) -> Option<Arc<Vec<Option<Quota>>>> {
    let quota = |tier: &Tier| {
        let calendar = match span {
            Some(span) => Calendar::starting_with(tier.period?, span.clone()),
            None => Calendar::new(tier.period?, Anchor::None, Zone::default()),
        };
        Some(Quota { calendar, overage: 0 })
    };
    let quotas: Vec<_> = policy.tiers.iter().map(quota).collect();
    quotas.iter().any(Option::is_some).then(|| Arc::new(quotas))
}
