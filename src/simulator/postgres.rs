//! A model of the ledger's tables. ts/postgres/ledger.sql is its twin, and gives the reasons.

use crate::account::DAY;
use crate::calendar::SAME_START_WITHIN;
use crate::ledger::{
    HOUR, JobStep, KnownPeriod, LARGEST_TOTAL, LedgerBatch, LedgerChange, LedgerEntry, LedgerPeriod,
    LedgerReply,
};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct TotalRow {
    pub starts: i64,
    pub ends: i64,
    open_until: i64,
    pub used: i64,
    /// By the hour.
    reserved: BTreeMap<i64, i64>,
    quota: Option<i64>,
    quota_at: i64,
    reset_at: i64,
    restored: i64,
    restored_at: i64,
    birth: u64,
    version: u64,
    first_birth: u64,
    taken: i64,
    legacy: i64,
    taken_at: i64,
    marks: Vec<[u64; 3]>,
}

#[derive(Clone, Copy)]
struct JobRow {
    units: Option<u64>,
    is_reserved: bool,
    starts: i64,
    time: i64,
    until: i64,
    reset_at: i64,
}

#[derive(Default)]
struct AccountRows {
    /// By start.
    totals: BTreeMap<i64, TotalRow>,
    /// By job, and then by author.
    jobs: BTreeMap<[u8; 16], BTreeMap<u64, JobRow>>,
}

#[derive(Default)]
pub struct LedgerTables {
    writers: BTreeMap<u64, u64>,
    accounts: BTreeMap<String, AccountRows>,
}

impl TotalRow {
    pub fn reserved(&self, now: i64) -> i64 {
        self.reserved.range(now / HOUR - 24..).map(|(_, units)| units).sum::<i64>().min(self.used).max(0)
    }

    fn has_wiped(&self, reset_at: i64, until: i64) -> bool {
        reset_at < self.reset_at && until <= self.reset_at
    }

    fn is_outdated_by(&self, &LedgerEntry { period, version, .. }: &LedgerEntry) -> bool {
        period.reset_at > self.reset_at
            || period.birth != 0 && (self.birth == 0 || period.birth == self.birth && version > self.version)
    }

    fn add(&mut self, units: i64, reserved: i64, admitted: i64, since: i64) {
        let overlap = if since <= self.restored_at { units.min(self.restored).max(0) } else { 0 };
        (self.used, self.restored) =
            ((self.used + units - overlap).min(LARGEST_TOTAL), self.restored - overlap);
        if reserved != 0 {
            *self.reserved.entry(admitted / HOUR).or_default() += reserved;
            self.reserved.retain(|hour, units| *units != 0 && *hour >= admitted / HOUR - 25);
        }
    }

    fn change(&mut self, entry: &LedgerEntry) {
        let &LedgerEntry { period: KnownPeriod { birth, reset_at, .. }, time, since, until, .. } = entry;
        if reset_at > self.reset_at {
            let Self { starts, ends, open_until, quota, quota_at, birth, version, marks, .. } = self.clone();
            *self = Self {
                starts,
                ends,
                open_until,
                quota,
                quota_at,
                birth,
                version,
                marks,
                reset_at,
                ..Self::default()
            };
        }
        self.first_birth = if self.first_birth == 0 { birth } else { self.first_birth };
        let quota = entry.quota.map(|quota| quota as i64);
        match entry.is_check && until >= self.quota_at {
            true => (self.quota, self.quota_at) = (quota, until),
            false => self.quota = self.quota.or(quota),
        }
        match entry.change {
            LedgerChange::Threshold { threshold, max, claim, .. } => {
                if !self.marks.iter().any(|mark| mark[0] == threshold && mark[1] >= max) {
                    self.marks.push([threshold, max, claim]);
                }
            }
            _ if self.has_wiped(reset_at, until) => {}
            LedgerChange::Units { units, reserved } => self.add(units, reserved, time, since),
            LedgerChange::Restore { units } => {
                let raise = (units as i64 - self.used).max(0);
                (self.used, self.restored, self.restored_at) =
                    (self.used + raise, self.restored + raise, since);
            }
            LedgerChange::TakeOver { units, legacy } => {
                self.used -= self.taken + self.legacy;
                if birth == self.first_birth && until >= self.taken_at {
                    (self.taken, self.taken_at) = (units, until);
                    self.legacy = if legacy == 0 { self.legacy } else { legacy };
                }
                self.legacy = self.legacy.max(legacy);
                self.used += self.taken + self.legacy;
            }
            LedgerChange::Job { .. } | LedgerChange::Read { .. } => {}
        }
    }
}

impl AccountRows {
    /// The entry's period, and whether it is stored. A period that it cuts short is stored so if the entry `is_written`.
    fn find(&mut self, entry: &LedgerEntry, is_written: bool) -> (TotalRow, bool) {
        let KnownPeriod { starts, ends, is_given, birth, .. } = entry.period;
        let mut moment = entry.moment.min(ends - 1).max(starts);
        let holding = |time: i64| self.totals.range(..=time).next_back().map(|(_, row)| row);
        let mut found = self.totals.get(&starts).filter(|row| moment < row.open_until).or(holding(moment));
        let is_upgrade = |row: &&TotalRow| birth != 0 && row.first_birth == birth && row.starts > starts;
        if let Some(upgrade) = found.filter(|row| entry.is_current && is_upgrade(row)) {
            (moment, found) = (upgrade.starts - 1, holding(upgrade.starts - 1));
        }
        let mut found = found.cloned();
        let after = found.as_ref().map_or(moment, |row| row.starts);
        let latest_end = self.totals.range(after + 1..).next().map_or(i64::MAX, |(next, _)| *next);
        if let Some(row) = found.as_mut().filter(|row| (row.starts, row.ends) != (starts, ends)) {
            let (is_newer, is_later) = (row.is_outdated_by(entry), starts > row.starts + SAME_START_WITHIN);
            if is_later && starts < row.ends && (is_given || is_newer && birth == row.birth) {
                row.ends = starts;
                if is_written {
                    self.totals.insert(row.starts, row.clone());
                }
            } else if is_newer && (row.starts == starts || moment < row.ends) {
                row.ends = ends.min(latest_end);
            } else if is_given && (starts - row.starts).abs() <= SAME_START_WITHIN {
                row.ends = row.ends.max(ends).min(latest_end);
            }
            row.open_until = row.open_until.max(row.ends);
        }
        match found {
            Some(row) if moment < if row.starts == starts { row.open_until } else { row.ends } => (row, true),
            earlier => {
                let (starts, ends) =
                    (earlier.map_or(starts, |row| row.ends.max(starts)), ends.min(latest_end));
                (TotalRow { starts, ends, open_until: ends, ..TotalRow::default() }, false)
            }
        }
    }

    fn count_job(&mut self, job: [u8; 16], sign: i64, since: i64) {
        let rows = self.jobs.entry(job).or_default();
        let charge = rows.get(&0).copied();
        let counts =
            |row: &JobRow| row.units > Some(0) && charge.is_none_or(|charge| row.time <= charge.time);
        let first = rows.range(1..).map(|(_, row)| *row).filter(counts).min_by_key(|row| row.time);
        let Some((admitted, last)) = first.or(charge).zip(charge.or(first)) else { return };
        let cost = sign * last.units.or(admitted.units).unwrap_or(0) as i64;
        let total = self.totals.get_mut(&admitted.starts).expect("a job's period is stored");
        if !total.has_wiped(last.reset_at, last.until) {
            total.add(
                cost,
                if charge.is_none() && last.is_reserved { cost } else { 0 },
                admitted.time,
                since,
            );
        }
    }

    fn change_job(&mut self, &LedgerEntry { change, since, until, period, .. }: &LedgerEntry, starts: i64) {
        let LedgerChange::Job { job, step, author, units, is_reserved } = change else { return };
        let is_settlement = step == JobStep::Settlement;
        if !is_settlement
            && self.jobs.get(&job).is_some_and(|rows| rows.values().all(|row| row.until + DAY <= until))
        {
            self.jobs.remove(&job);
        }
        self.count_job(job, -1, since);
        let row = self.jobs.entry(job).or_default().entry(author);
        if is_settlement {
            row.and_modify(|row| {
                *row = JobRow {
                    units,
                    is_reserved,
                    until: if units > row.units { since } else { row.until },
                    ..*row
                }
            });
        } else {
            row.or_insert(JobRow {
                units,
                is_reserved,
                starts,
                time: until,
                until,
                reset_at: period.reset_at,
            });
        }
        self.count_job(job, 1, since);
    }

    fn take(&mut self, entry: &LedgerEntry, is_new: bool, now: i64) -> LedgerPeriod {
        let is_written = is_new && !matches!(entry.change, LedgerChange::Read { .. });
        let ((mut row, is_stored), period) = (self.find(entry, is_written), entry.period);
        if is_written {
            let agrees = period.birth != row.birth && (row.starts, row.ends) == (period.starts, period.ends);
            if period.birth != 0 && (!is_stored || agrees || row.is_outdated_by(entry)) {
                (row.birth, row.version) = (period.birth, entry.version);
            }
            row.change(entry);
            let starts = row.starts;
            self.totals.insert(starts, row);
            self.change_job(entry, starts);
            row = self.totals[&starts].clone();
        }
        let (reserved, reset_at) = (row.reserved(now), (is_stored || is_written).then_some(row.reset_at));
        let TotalRow { starts, ends, used, quota, first_birth, marks, .. } = row;
        LedgerPeriod { starts, ends, used: used.max(0), reserved, reset_at, quota, first_birth, marks }
    }
}

impl LedgerTables {
    pub fn record(&mut self, batch: &LedgerBatch) -> LedgerReply {
        let last = self.writers.entry(batch.writer).or_default();
        let is_new = batch.sequence > *last;
        *last = batch.sequence.max(*last);
        let mut periods = Vec::new();
        for account in &batch.accounts {
            let rows = self.accounts.entry(account.name.account.clone()).or_default();
            periods.extend(account.entries.iter().map(|entry| rows.take(entry, is_new, batch.now)));
        }
        LedgerReply { since: 0, missing: 0, periods }
    }

    /// What each period of each account is billed.
    pub fn bills(&self) -> Vec<i64> {
        self.accounts.values().flat_map(|rows| rows.totals.values()).map(|row| row.used.max(0)).collect()
    }

    /// Oldest first.
    pub fn periods(&self, account: &str) -> Vec<&TotalRow> {
        self.accounts.get(account).into_iter().flat_map(|rows| rows.totals.values()).collect()
    }
}
