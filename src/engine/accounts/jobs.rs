//! Changes to jobs that the store has not confirmed, or has only just confirmed.
//!
//! A job is in no writer's totals. Its key says what it has taken, so its last change can simply be said again.

use crate::account::JobChange;
use crate::clock::Micros;
use crate::command::JobDigest;
use crate::id::Id;
use hashbrown::{HashMap, HashSet};
use std::collections::VecDeque;

pub const MOST_JOBS: usize = 100_000;
/// What was confirmed this shortly before a change of connection is checked again, since a failover may have lost it.
pub const RECENT: Micros = Micros(60_000_000);

/// An account, a job of it, and the change's `author`.
pub type JobKey = (Id, JobDigest, Option<u64>);

#[derive(Default)]
pub struct Jobs {
    unconfirmed: HashMap<JobKey, JobChange>,
    /// Those among them that the store did confirm, and that are only checked again. They take no room from the others.
    rechecks: HashSet<JobKey>,
    /// Oldest first, with when each was confirmed. A failover may yet lose these.
    recent: VecDeque<(Micros, JobKey, JobChange)>,
}

impl Jobs {
    pub fn unconfirmed(&self) -> impl Iterator<Item = &JobChange> {
        self.unconfirmed.iter().filter(|(key, _)| !self.rechecks.contains(*key)).map(|(_, change)| change)
    }

    pub fn is_empty(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    /// False if its author has a later change, or there is no room.
    pub fn recheck(&mut self, key: JobKey, change: JobChange) -> bool {
        self.rechecks.len() < MOST_JOBS
            && self.unconfirmed.try_insert(key, change).is_ok()
            && self.rechecks.insert(key)
    }

    pub fn get(&self, key: &JobKey) -> Option<JobChange> {
        self.unconfirmed.get(key).copied()
    }

    /// It replaces the same author's earlier change. False if there is no room for it.
    pub fn keep(&mut self, key: JobKey, change: JobChange) -> bool {
        self.rechecks.remove(&key);
        let has_room =
            self.unconfirmed.len() - self.rechecks.len() < MOST_JOBS || self.unconfirmed.contains_key(&key);
        has_room.then(|| self.unconfirmed.insert(key, change)).is_some()
    }

    /// It may have run, on the account with this birth. 0 changes nothing. To withdraw a check is right on any account.
    pub fn restrict(&mut self, key: &JobKey, birth: u64) {
        if let Some(change) =
            self.unconfirmed.get_mut(key).filter(|change| change.birth == 0 && change.units != Some(0))
        {
            change.birth = birth;
        }
    }

    /// The store has run it, and its account has this birth. True if it was kept as unconfirmed, and no longer is.
    pub fn confirm(&mut self, key: JobKey, change: JobChange, birth: u64, now: Micros) -> bool {
        while self.recent.front().is_some_and(|(at, ..)| *at + RECENT < now) || self.recent.len() >= MOST_JOBS
        {
            self.recent.pop_front();
        }
        // One that was for an account which has been lost has changed nothing.
        if change.birth == 0 || change.birth == birth {
            self.recent.push_back((now, key, JobChange { birth, ..change }));
        }
        let is_latest = self.is_latest(&key, &change);
        if is_latest {
            self.unconfirmed.remove(&key);
            self.rechecks.remove(&key);
        }
        is_latest
    }

    /// False if its author has made another change since.
    pub fn is_latest(&self, key: &JobKey, change: &JobChange) -> bool {
        self.get(key).is_some_and(|kept| (kept.units, kept.is_reserved) == (change.units, change.is_reserved))
    }

    /// The changes that were confirmed shortly before `now`, newest first.
    pub fn take_recent(&mut self, now: Micros) -> Vec<(JobKey, JobChange)> {
        let count = self.recent.partition_point(|(at, ..)| *at < now);
        let recent = self.recent.drain(..count).rev().filter(|(at, ..)| now <= *at + RECENT);
        recent.map(|(_, key, change)| (key, change)).collect()
    }
}
