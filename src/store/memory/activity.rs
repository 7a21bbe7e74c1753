//! Keeps activity in this process, as activity.lua does in Redis.

use crate::activity::bucket::{BucketId, MINUTES, Totals};
use crate::activity::{Addition, KnownLimiter, MAX_LIMITERS};
use crate::clock::Millis;
use crate::store::call::{ActivityAdded, StoredBuckets, StoredIndex};
use std::collections::{BTreeMap, HashMap};

const MOST_POLICIES: usize = 8;

#[derive(Clone, Default)]
pub struct Archive {
    /// By the limiter's name.
    shelves: BTreeMap<String, Shelf>,
    pruned_in: Option<BucketId>,
}

#[derive(Clone, Default)]
struct Shelf {
    policies: Vec<KnownLimiter>,
    buckets: HashMap<BucketId, Totals>,
}

impl Archive {
    pub fn add(&mut self, added: &Addition, now: Millis) -> ActivityAdded {
        self.prune(now);
        let name = added.limiter.name.to_string();
        if self.shelves.len() >= MAX_LIMITERS && !self.shelves.contains_key(&name) {
            return ActivityAdded::TooManyLimiters;
        }
        for id in added.buckets().into_iter().filter(|id| id.expires() > now) {
            let Shelf { policies, buckets } = self.shelves.entry(name.clone()).or_default();
            if !policies.contains(&added.limiter) {
                policies.drain(..policies.len().saturating_sub(MOST_POLICIES - 1));
                policies.push(added.limiter.clone());
            }
            buckets.entry(id).or_default().merge(&added.totals);
        }
        ActivityAdded::Yes
    }

    pub fn index(&mut self, now: Millis) -> StoredIndex {
        self.prune(now);
        StoredIndex { now, known: self.shelves.values().flat_map(|shelf| shelf.policies.clone()).collect() }
    }

    pub fn read(&mut self, limiter: &str, ids: &[BucketId], now: Millis) -> StoredBuckets {
        self.prune(now);
        let bucket = |id| self.shelves.get(limiter)?.buckets.get(id).cloned();
        StoredBuckets(ids.iter().map(|id| bucket(id).unwrap_or_default()).collect())
    }

    /// Buckets expire only as a minute begins.
    fn prune(&mut self, now: Millis) {
        if self.pruned_in.replace(MINUTES.at(now)) != self.pruned_in {
            self.shelves.retain(|_, shelf| {
                shelf.buckets.retain(|id, _| id.expires() > now);
                !shelf.buckets.is_empty()
            });
        }
    }
}
