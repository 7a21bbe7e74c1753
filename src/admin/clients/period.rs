//! A period that a scan found. Only the app knows a client's anchor and zone, so its key is read and deleted by name.

use crate::admin::tasks::Link;
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Zone};
use crate::clock::Millis;
use crate::key::Owner;
use crate::policy::Tier;
use crate::store::call::{CallError, Operation, StoredPeriod};
use std::sync::Arc;

/// Its count, and the time until it ends. `None` if it has ended, or has no count.
pub async fn read(link: &Link, owner: &Owner) -> Result<Option<(u64, Millis)>, CallError> {
    let StoredPeriod { count, ttl } = link.call(Operation::ReadPeriod { key: owner.period_key() }).await?;
    Ok(count.zip(time_left(owner, ttl, link.store_time())))
}

pub async fn delete(link: &Link, owner: &Owner) -> Result<(), CallError> {
    link.call::<StoredPeriod>(Operation::DeletePeriod { key: owner.period_key() }).await.map(drop)
}

/// What a request about this owner says of each period in its policy.
pub fn quotas(owner: &Owner) -> Option<Arc<Vec<Option<Quota>>>> {
    let quota = |tier: &Tier| {
        Some(Quota { calendar: Calendar::new(tier.period?, anchor(owner), Zone::default()), overage: 0 })
    };
    let quotas: Vec<_> = owner.policy.tiers.iter().map(quota).collect();
    quotas.iter().any(Option::is_some).then(|| Arc::new(quotas))
}

fn anchor(owner: &Owner) -> Anchor {
    owner.start.as_ref().and_then(|start| Anchor::parse(start).ok()).unwrap_or(Anchor::None)
}

/// The time comes from the key's TTL. A Redis user who may not read TTLs gets the time as if the period were in UTC.
fn time_left(owner: &Owner, ttl: Option<Millis>, now: Millis) -> Option<Millis> {
    let (period, start) = (owner.policy.tiers[0].period?, anchor(owner));
    let left = match ttl {
        Some(ttl) => ttl.saturating_sub(period.kept_for()),
        None => {
            let time = start.instant(Zone::default())?;
            Calendar::new(period, start, Zone::default())
                .at(time, |span| Millis(span.ends as u64))
                .saturating_sub(now)
        }
    };
    (left > Millis::ZERO).then_some(left)
}
