//! Finds, reads and resets clients' counters, for the command line and the dashboard.

mod counter;
mod explain;
mod look_up;
mod period;
pub mod search;

use super::activity::Activity;
use super::tasks::Link;
use crate::selector::Selector;
use crate::store::call::CallError;
use counter::{ClientCounter, CounterReport, Unread};
pub use explain::Question;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};

/// Enough calls to hide the round trip, and too few to delay the checks that share the connection.
const AT_ONCE: usize = 64;

/// The counters that an action is about.
#[derive(Debug, Deserialize)]
pub struct Choice {
    among: Among,
    #[serde(flatten)]
    filter: Filter,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Among {
    /// Those that a [`search::Search`] found.
    Keys(Vec<String>),
    /// The client's, under every limiter that activity has seen. This works in any store, and under any ACL.
    Client(Selector),
}

#[derive(Debug, Default, Deserialize)]
pub struct Filter {
    /// Its name as people write it.
    limiter: Option<String>,
    /// The name of a named tier.
    tier: Option<String>,
}

impl Filter {
    fn has_limiter(&self, limiter: &str) -> bool {
        self.limiter.as_ref().is_none_or(|wanted| wanted == limiter)
    }

    fn has_tier(&self, tier: Option<&str>) -> bool {
        self.tier.is_none() || self.tier.as_deref() == tier
    }

    /// A period is billed, so a reset clears it only by name.
    fn resets(&self, is_period: bool) -> bool {
        !is_period || self.tier.is_some()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientReport {
    /// For a reset, the counters as they were before it.
    entries: Vec<CounterReport>,
    unread: Vec<Unread>,
    /// The names of the periods in use that a reset left alone.
    periods_left: BTreeSet<String>,
}

pub struct Clients<'a> {
    pub link: &'a Link,
    pub activity: &'a Activity,
}

impl Clients<'_> {
    pub async fn read(&self, choice: Choice) -> Result<ClientReport, CallError> {
        let (counters, unread) = self.find(&choice).await?;
        let entries = each(&counters, |counter| counter.read(self.link)).await?;
        Ok(ClientReport {
            entries: entries.into_iter().flatten().collect(),
            unread,
            periods_left: BTreeSet::new(),
        })
    }

    pub async fn reset(&self, choice: Choice) -> Result<ClientReport, CallError> {
        let (counters, mut unread) = self.find(&choice).await?;
        unread.retain(|tier| choice.filter.resets(tier.is_period));
        let entries = each(&counters, |counter| counter.read(self.link)).await?;
        let mut findings = ClientReport { entries: Vec::new(), unread, periods_left: BTreeSet::new() };
        let mut chosen = Vec::new();
        for (counter, entry) in counters.into_iter().zip(entries) {
            // A period that has ended has no entry. Its count is kept for the invoice.
            let Some(entry) = entry else { continue };
            if choice.filter.resets(counter.owner.period().is_some()) {
                findings.entries.push(entry);
                chosen.push(counter);
            } else {
                findings.periods_left.extend(counter.owner.tier_name().map(str::to_owned));
            }
        }
        each(&chosen, |counter| counter.reset(self.link)).await?;
        Ok(findings)
    }

    async fn find(
        &self,
        Choice { among, filter }: &Choice,
    ) -> Result<(Vec<ClientCounter>, Vec<Unread>), CallError> {
        let (found, unread) = match among {
            Among::Keys(keys) => {
                (keys.iter().filter_map(|key| ClientCounter::of_key(key)).collect(), Vec::new())
            }
            Among::Client(client) => self.look_up(client, filter).await?,
        };
        // One counter may have several keys, and a scan may give a key twice.
        let (mut counters, mut places) = (Vec::<ClientCounter>::new(), HashMap::new());
        for counter in found {
            let owner = &counter.owner;
            if filter.has_limiter(&owner.name.to_string()) && filter.has_tier(owner.tier_name()) {
                match *places.entry(owner.clone()).or_insert(counters.len()) {
                    place if place < counters.len() => {
                        counters[place].legacy_labels.extend(counter.legacy_labels)
                    }
                    _ => counters.push(counter),
                }
            }
        }
        Ok((counters, unread))
    }
}

async fn each<'a, T, Work: Future<Output = Result<T, CallError>>>(
    counters: &'a [ClientCounter],
    work: impl Fn(&'a ClientCounter) -> Work,
) -> Result<Vec<T>, CallError> {
    stream::iter(counters).map(work).buffered(AT_ONCE).try_collect().await
}
