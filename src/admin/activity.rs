//! Adds what this process has counted to the store's activity, and reads that.

use super::tasks::{Link, Message};
use crate::activity::bucket::{BucketId, EntryKind, HOURS, MINUTES, Totals};
use crate::activity::report::LimiterReport;
use crate::activity::{Addition, KnownLimiter};
use crate::clock::Millis;
use crate::command::Limiter;
use crate::event::{Event, Fault, FaultKind};
use crate::policy::Policy;
use crate::store::call::{ActivityAdded, CallError, Hints, Operation, StoredBuckets, StoredIndex};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use tokio::sync::Mutex;

/// Additions that wait for the store. Past this many, the oldest is dropped.
const MOST_UNSENT: usize = 2000;
/// Enough calls to hide the round trip, and too few to delay the checks that share the connection.
const AT_ONCE: usize = 8;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActivityReport {
    /// On the store's clock.
    pub now: Millis,
    pub step_ms: Millis,
    /// Those with checks in the span, by name.
    pub limiters: Vec<LimiterReport>,
    pub known: Vec<KnownLimiter>,
    /// For each policy in `known`, the tiers that were given a name.
    pub named_tiers: BTreeMap<String, Vec<String>>,
}

pub struct Activity {
    link: Link,
    unsent: RefCell<VecDeque<Addition>>,
    /// The minute of the last addition that was flushed.
    last_minute: Cell<Option<BucketId>>,
    /// The limiters of a process that records no activity, with the `hashKeys` of its store.
    unrecorded: RefCell<Vec<Weak<Limiter>>>,
    pub hash_keys: Cell<bool>,
    /// Held while additions are on their way to the store.
    writing: Mutex<()>,
}

impl Activity {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            unsent: RefCell::default(),
            last_minute: Cell::default(),
            unrecorded: RefCell::default(),
            hash_keys: Cell::new(true),
            writing: Mutex::new(()),
        }
    }

    /// This process can then find the limiter's counters, though no other can.
    pub fn add_unrecorded(&self, limiter: &Arc<Limiter>) {
        let mut limiters = self.unrecorded.borrow_mut();
        if limiters.len().is_power_of_two() {
            limiters.retain(|each| each.strong_count() > 0);
        }
        limiters.push(Arc::downgrade(limiter));
    }

    /// Keeps it for the next `flush`. Additions of one limiter and minute are merged.
    pub fn keep(&self, added: Addition) {
        let mut unsent = self.unsent.borrow_mut();
        match unsent
            .iter_mut()
            .find(|kept| kept.buckets() == added.buckets() && kept.limiter == added.limiter)
        {
            Some(kept) => kept.totals.merge(&added.totals),
            None => unsent.push_back(added),
        }
        if unsent.len() > MOST_UNSENT {
            unsent.pop_front();
        }
    }

    /// Writes what is unsent, after the writes that are on their way. What certainly did not reach the store is kept, so
    /// that an outage shows once it is over. False if some is left for a later flush.
    pub async fn flush(&self) -> bool {
        // A flush that brings nothing does not repeat a write that fails while it waits. Each would take a timeout.
        let has_unsent = !self.unsent.borrow().is_empty();
        let _writing = self.writing.lock().await;
        let (all, has_failed) =
            (if has_unsent { self.unsent.take() } else { VecDeque::new() }, Cell::new(false));
        let write = async |addition| {
            if has_failed.get() || self.add(&addition).await.is_err() {
                has_failed.set(true);
                self.keep(addition);
            }
        };
        let minute = all.back().map(|last| MINUTES.at(last.at));
        stream::iter(all).for_each_concurrent(AT_ONCE, &write).await;
        self.last_minute.update(|last| minute.or(last));
        self.unsent.borrow().is_empty()
    }

    /// An error means that the addition should be sent again.
    async fn add(&self, addition: &Addition) -> Result<(), CallError> {
        let warn = |fault| self.link.send(Message::Event(Event::NoActivity { fault }));
        let may_be_first = self.last_minute.get() != Some(MINUTES.at(addition.at));
        let hints = Hints { now: self.link.store_time(), may_be_first };
        match self.link.call(Operation::AddActivity(Box::new(addition.clone()), hints)).await {
            Ok(ActivityAdded::Yes) => {}
            Ok(ActivityAdded::TooManyLimiters) => warn(None),
            Err(error) if may_recover(&error) => return Err(error),
            Err(CallError { fault: Some(fault), .. }) => warn(Some(fault)),
            // Its reply was lost, and a second write could count it twice.
            Err(_) => {}
        }
        Ok(())
    }

    /// Drops what is unsent, and ends when nothing is on its way to the store.
    pub async fn forget(&self) {
        self.unsent.take();
        let _writing = self.writing.lock().await;
        self.unsent.take();
    }

    /// Each policy of each limiter that the store has seen in the last two days, this process's included.
    pub async fn known(&self) -> Result<Vec<KnownLimiter>, CallError> {
        Ok(self.index().await?.known)
    }

    /// The policies that are in use, of all limiters or of one. A deploy leaves the lines of the old options in the index.
    pub async fn in_use(&self, only: Option<&str>) -> Result<Vec<KnownLimiter>, CallError> {
        let StoredIndex { now, known } = self.index().await?;
        let of_name = async |name: String| {
            let lines: Vec<_> = known.iter().filter(|each| each.name.to_string() == name).cloned().collect();
            if lines.len() == 1 {
                return Ok(lines);
            }
            let ids: Vec<_> = HOURS.last(HOURS.step * (HOURS.kept - 1), now).collect();
            Ok::<_, CallError>(latest(lines, &self.read(&name, &ids).await?.0))
        };
        let chosen = names(&known).into_iter().filter(|name| only.is_none_or(|only| only == name));
        stream::iter(chosen).map(&of_name).buffered(AT_ONCE).try_concat().await
    }

    /// Why Redis cannot count, if it answers and takes no writes.
    pub async fn probe(&self) -> Result<Option<Fault>, CallError> {
        match self.link.call::<()>(Operation::Probe).await {
            Err(CallError { fault: Some(fault), .. }) => {
                Ok(Some(fault).filter(|it| it.cause == FaultKind::Refused))
            }
            result => result.map(|()| None),
        }
    }

    /// The key behind a client's id, if activity lists that client. Ask only a memory store: Redis keeps no keys.
    pub async fn key_of(&self, id: &str) -> Result<Option<Vec<u8>>, CallError> {
        let StoredIndex { now, known } = self.index().await?;
        let all = [MINUTES, HOURS].into_iter().flat_map(|scale| scale.last(scale.step * scale.kept, now));
        let ids: Vec<_> = all.collect();
        for name in names(&known) {
            let mut entries = self.read(&name, &ids).await?.0.into_iter().flat_map(|bucket| bucket.0);
            if let Some(key) = entries.find_map(|entry| entry.key.filter(|_| entry.id == id)) {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// A span of up to an hour is reported by the minute, and a longer one by the hour.
    pub async fn report(&self, since: Millis, only: Option<&str>) -> Result<ActivityReport, CallError> {
        let scale = if since <= HOURS.step { MINUTES } else { HOURS };
        let StoredIndex { now, known } = self.index().await?;
        let mut ids: Vec<_> = scale.last(since, now).collect();
        let in_span = ids.len();
        ids.extend(MINUTES.last(MINUTES.step, now));
        let report = async |name: String| {
            let buckets: Vec<_> = ids.iter().copied().zip(self.read(&name, &ids).await?.0).collect();
            Ok::<_, CallError>(LimiterReport::new(
                name,
                &known,
                buckets.split_at(in_span.min(buckets.len())),
                now,
            ))
        };
        let chosen = names(&known).into_iter().filter(|name| only.is_none_or(|only| only == name));
        let reports: Vec<_> = stream::iter(chosen).map(&report).buffered(AT_ONCE).try_collect().await?;
        Ok(ActivityReport {
            now,
            step_ms: scale.step,
            limiters: reports.into_iter().flatten().collect(),
            named_tiers: known.iter().map(|each| (each.policy.clone(), named_tiers(&each.policy))).collect(),
            known,
        })
    }

    async fn index(&self) -> Result<StoredIndex, CallError> {
        self.flush().await;
        let mut index: StoredIndex = self.link.call(Operation::ReadActivityIndex).await?;
        for limiter in self.unrecorded.borrow().iter().filter_map(Weak::upgrade) {
            let known = KnownLimiter::new(&limiter, self.hash_keys.get());
            if !index.known.contains(&known) {
                index.known.insert(0, known);
            }
        }
        Ok(index)
    }

    async fn read(&self, limiter: &str, ids: &[BucketId]) -> Result<StoredBuckets, CallError> {
        self.link.call(Operation::ReadActivity { limiter: limiter.to_owned(), ids: ids.to_vec() }).await
    }
}

/// Of one name's lines: each policy that was used within an hour of the latest, with the limits of its last minute.
fn latest(lines: Vec<KnownLimiter>, buckets: &[Totals]) -> Vec<KnownLimiter> {
    let used_at = |line: &KnownLimiter| {
        let id = line.id();
        buckets
            .iter()
            .filter_map(|it| Some(it.get(EntryKind::InUse, &id)?.date()?.0))
            .max()
            .unwrap_or_default()
    };
    let mut lines: Vec<_> = lines.into_iter().map(|line| (used_at(&line), line)).collect();
    lines.sort_by_key(|(at, _)| Reverse(*at));
    let (newest, mut kept) = (lines[0].0, Vec::<(Millis, KnownLimiter)>::new());
    for (at, line) in lines.into_iter().filter(|(at, _)| *at + HOURS.step >= newest) {
        match kept.iter_mut().find(|(_, other)| other.policy == line.policy) {
            Some((last, other)) if at + MINUTES.step >= *last => other.blur(&line),
            Some(_) => {}
            None => kept.push((at, line)),
        }
    }
    kept.into_iter().map(|(_, line)| line).collect()
}

fn named_tiers(policy: &str) -> Vec<String> {
    Policy::from_label(policy)
        .into_iter()
        .flat_map(|policy| policy.tiers)
        .filter_map(|tier| tier.name)
        .collect()
}

/// Each name once, in the order in which JS sorts text.
fn names(known: &[KnownLimiter]) -> Vec<String> {
    let mut names: Vec<_> = known.iter().map(|each| each.name.to_string()).collect();
    names.sort_by(|a, b| a.encode_utf16().cmp(b.encode_utf16()));
    names.dedup();
    names
}

/// Nothing was written, and the store was down, full or read-only. Checks report that as an outage.
fn may_recover(CallError { fault, may_have_run }: &CallError) -> bool {
    !may_have_run
        && fault
            .as_ref()
            .is_none_or(|fault| fault.cause == FaultKind::Refused && !fault.detail.contains("WRONGTYPE"))
}
