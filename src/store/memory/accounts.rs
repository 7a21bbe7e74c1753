//! Runs a command on the accounts of its periods. store/redis/accounts.lua is its twin in Redis.

use super::slot::{Kept, Slot};
use crate::account::{Account, Amount, DAY, Mark, PRESENT, REFUSED, StoredJob, StoredPeriod};
use crate::algorithm::Usage;
use crate::algorithm::period::{Count, level};
use crate::clock::Millis;
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::id::{Id, secret_hash};
use crate::table::{Entry, Priority, Table};

/// One tier's account while a command runs. It is a copy, since only some commands are stored.
pub struct OpenedAccount {
    pub tier: usize,
    account: Account,
    job: Option<StoredJob>,
    /// The present period as it is stored.
    stored: StoredPeriod,
}

fn job_id(request: &Request, tier: usize) -> Option<Id> {
    request.job.map(|job| secret_hash((request.id_in_tier(tier), job)))
}

impl OpenedAccount {
    pub fn sends_back(&self, request: &Request) -> bool {
        request.command.is_check() && self.account.sends_back(request.stamp(self.tier))
    }

    /// What a check is judged by. A job that has been charged needs no more room.
    pub fn usage(&self, request: &Request) -> Usage {
        let present = self.account.periods[PRESENT];
        Usage::Period(Count {
            count: present.used(),
            starts: present.starts,
            ends: Millis(present.ends as u64),
            is_repeat: self.job.is_some() && matches!(request.command, Command::Acquire(..)),
        })
    }

    /// True if the account must be stored. `is_full` says that this tier has refused the check.
    fn run(&mut self, request: &Request, outcome: Reply<()>, is_full: bool, now: i64) -> bool {
        let (tier, stamp, max) = (self.tier, request.stamp(self.tier), request.shown_max(self.tier));
        let mut is_written = true;
        match (outcome, request.update(tier)) {
            (Reply::Acquire { admitted: true, .. }, _) => {
                let amount = Amount::new(request.terms(tier).cost, request.reserves);
                self.account.start_write(stamp, now);
                self.account.charge(stamp, request.serial, amount, request.job.map(|_| &mut self.job), now);
            }
            (Reply::Reset { .. }, _) => {
                self.account.start_write(stamp, now);
                self.account.reset(&request.span(tier, now), now);
            }
            (_, Some(update)) if self.account.has_outlived(stamp) && update.restore.is_none() => {
                return false;
            }
            (_, Some(update)) if self.account.is_changed_by(update, now) => {
                self.account.update(stamp, update, &mut self.job, now)
            }
            _ => is_written = false,
        }
        let present = self.account.periods[PRESENT];
        let is_reached = |threshold: &&u64| match **threshold {
            REFUSED => is_full,
            threshold => present.used() - present.reserved() >= level(threshold, max),
        };
        let reached = request.thresholds(tier).iter().filter(is_reached);
        let marks: Vec<_> = reached
            .filter(|threshold| stamp.writer != 0 && !self.account.is_marked(**threshold, max))
            .collect();
        let is_check = matches!(request.command, Command::Acquire(..));
        // A refusal is stored only for what it changes, and makes an account only for a mark.
        let is_news = (present.starts, present.ends, max as i64)
            != (self.stored.starts, self.stored.ends, self.stored.limit);
        if !is_written && (!marks.is_empty() || is_check && is_news && self.account.birth != 0) {
            self.account.start_write(stamp, now);
            is_written = true;
        }
        if is_check && is_written {
            self.account.periods[PRESENT].limit = max as i64;
        }
        marks
            .into_iter()
            .for_each(|&threshold| self.account.mark(Mark { threshold, max, writer: stamp.writer }));
        is_written
    }
}

impl Table<Slot> {
    pub(super) fn open_account(&mut self, request: &Request, tier: usize, now: Millis) -> OpenedAccount {
        let live = |id| self.get(id).filter(|slot| slot.expires() > now);
        let mut account = match live(request.id_in_tier(tier)) {
            Some(Slot::Account(kept)) => kept.value.clone(),
            _ => Account::default(),
        };
        let job = job_id(request, tier).and_then(live).and_then(|slot| match slot {
            Slot::Job(kept) => Some(kept.value),
            _ => None,
        });
        let stored = account.periods[PRESENT];
        request.update(tier).inspect(|update| account.take_offered_bounds(update));
        request
            .quota(tier)
            .inspect(|quota| quota.calendar.at(now.0 as i64, |span| account.advance(span, now.0 as i64)));
        OpenedAccount { tier, account, job, stored }
    }

    /// Does what the command's `outcome` calls for, and adds the account to the reading.
    pub(super) fn close_account(
        &mut self,
        mut opened: OpenedAccount,
        request: &Request,
        outcome: Reply<()>,
        reading: &mut Reading,
    ) {
        let (tier, now, job_before) = (opened.tier, reading.at, opened.job);
        let is_full = matches!(outcome, Reply::Acquire { admitted: false, .. })
            && !reading.usage[tier].fits(request.terms(tier), now);
        let is_written = opened.run(request, outcome, is_full, now.0 as i64);
        reading.add_account(tier, opened.account.snapshot(request.stamp(tier).writer));
        if let Some(id) = job_id(request, tier).filter(|_| opened.job != job_before) {
            let (expires, priority) = (now + Millis(DAY as u64), Priority::admitted(1, 1));
            self.set(
                id,
                opened
                    .job
                    .map_or(Slot::EMPTY, |value| Slot::Job(Box::new(Kept { value, expires, priority }))),
                now,
            );
        }
        if is_written {
            self.store_account(request, tier, opened.account, now);
        }
    }

    pub(super) fn store_account(&mut self, request: &Request, tier: usize, value: Account, now: Millis) {
        let present = value.periods[PRESENT];
        let kept_for = request.policy().tiers[tier].period.map_or(Millis::ZERO, |period| period.kept_for());
        let (expires, priority) = (
            Millis(present.ends as u64) + kept_for,
            Priority::admitted(present.used(), present.limit.max(1) as u64),
        );
        let (id, kept) = (request.id_in_tier(tier), Kept { value, expires, priority });
        let replaced = self.update_or_return(id, now, kept, |slot, kept| match slot {
            Slot::Account(old) => **old = kept,
            _ => *slot = Slot::Account(Box::new(kept)),
        });
        replaced.unwrap_or_else(|kept| self.set(id, Slot::Account(Box::new(kept)), now));
    }

    fn set(&mut self, id: Id, slot: Slot, now: Millis) {
        if let Err(slot) = self.update_or_return(id, now, slot, |old, new| *old = new)
            && slot.expires() > now
        {
            self.insert(id, slot, now);
        }
    }
}
