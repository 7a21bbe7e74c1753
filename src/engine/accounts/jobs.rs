//! Changes to jobs that the store has not confirmed, or has only just confirmed.
//!
//! A job is in no writer's totals. Its key says what it has taken, so its last change can be said again. One that was confirmed
//! is said again only if the account shows that the write was lost, since Redis may have evicted that key alone.

use crate::account::{JobChange, Snapshot};
use crate::clock::Micros;
use crate::command::JobDigest;
use crate::id::Id;
use hashbrown::HashMap;
use std::collections::VecDeque;

pub const MOST_JOBS: usize = 100_000;
/// What was confirmed this shortly before a change of connection is checked again, since a failover may have lost it.
pub const RECENT: Micros = Micros(60_000_000);

/// No account has these births, so the store leaves out a change with either. One with `UNSEEN` may have run on an account that this
/// process had never been shown, and the reply says which birth it gets. `MISSED` is for an account that has been lost since.
pub const UNSEEN: u64 = (1 << 53) - 1;
pub const MISSED: u64 = UNSEEN - 1;

/// An account, a job of it, and the change's `author`.
pub type JobKey = (Id, JobDigest, Option<u64>);

/// One of a writer's writes about jobs: when the writer got its place in the account, and the count of such writes there.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct JobWrite {
    pub joined: u64,
    pub count: u64,
}

#[derive(Default)]
pub struct Jobs {
    unconfirmed: HashMap<JobKey, JobChange>,
    /// Oldest first, with when each was confirmed. A failover may yet lose these.
    recent: VecDeque<(Micros, JobKey, JobChange, JobWrite)>,
}

impl Jobs {
    pub fn unconfirmed(&self) -> impl ExactSizeIterator<Item = &JobChange> {
        self.unconfirmed.values()
    }

    pub fn get(&self, key: &JobKey) -> Option<JobChange> {
        self.unconfirmed.get(key).copied()
    }

    /// It replaces the same author's earlier change, but not an earlier `charge`, which is final. False if there is no room for it.
    pub fn keep(&mut self, key: JobKey, change: JobChange) -> bool {
        let has_room = self.unconfirmed.len() < MOST_JOBS;
        match self.unconfirmed.get_mut(&key) {
            Some(kept) if kept.author.is_some() => *kept = change,
            Some(_) => {}
            None => return has_room && self.unconfirmed.insert(key, change).is_none(),
        }
        true
    }

    /// It may have run, on the account with this birth. 0 changes nothing. To withdraw a check is right on any account.
    pub fn restrict(&mut self, key: &JobKey, birth: u64) {
        if let Some(change) =
            self.unconfirmed.get_mut(key).filter(|change| change.birth == 0 && change.units != Some(0))
        {
            change.birth = birth;
        }
    }

    /// For a change that was sent with [`UNSEEN`].
    pub fn identify(&mut self, key: &JobKey, birth: impl FnOnce(&JobChange) -> u64) {
        if let Some(change) = self.unconfirmed.get_mut(key).filter(|change| change.birth == UNSEEN) {
            change.birth = birth(change);
        }
    }

    /// The store has run it, and shown the account. True if it was kept as unconfirmed, and no longer is.
    pub fn confirm(&mut self, key: JobKey, change: JobChange, shown: &Snapshot, now: Micros) -> bool {
        let (birth, write) =
            (shown.birth, JobWrite { joined: shown.own.joined, count: shown.own.job_writes });
        while self.recent.front().is_some_and(|(at, ..)| *at + RECENT < now) || self.recent.len() >= MOST_JOBS
        {
            self.recent.pop_front();
        }
        // One that was for an account which has been lost has changed nothing.
        if change.birth == 0 || change.birth == birth {
            self.recent.push_back((now, key, JobChange { birth, ..change }, write));
        }
        self.is_latest(&key, &change) && self.unconfirmed.remove(&key).is_some()
    }

    /// For a change that the store has just run. It gives a later one that ran first, as when this one had to be sent again.
    pub fn overtaker_of(&self, key: &JobKey, change: &JobChange) -> Option<JobChange> {
        // While there is room, a change is kept until it or a later one is confirmed.
        (self.get(key).is_none() && self.unconfirmed.len() < MOST_JOBS && key.2.is_some()).then_some(())?;
        let (.., last, _) = self.recent.iter().rfind(|(_, each, ..)| each == key)?;
        Some(*last).filter(|last| (last.units, last.is_reserved) != (change.units, change.is_reserved))
    }

    /// False if its author has made another change since.
    pub fn is_latest(&self, key: &JobKey, change: &JobChange) -> bool {
        self.get(key).is_some_and(|kept| (kept.units, kept.is_reserved) == (change.units, change.is_reserved))
    }

    /// The account's changes that were confirmed after the last write that the store has `kept`, newest first.
    pub fn take_lost(&mut self, account: Id, birth: u64, kept: JobWrite) -> Vec<(JobKey, JobChange)> {
        let mut lost = Vec::new();
        for place in (0..self.recent.len()).rev() {
            let (_, key, change, write) = self.recent[place];
            if key.0 == account {
                if (change.birth, write.joined) != (birth, kept.joined) || write.count <= kept.count {
                    break;
                }
                self.recent.remove(place);
                lost.push((key, change));
            }
        }
        lost
    }
}
