//! Turns what callers were answered into the ledger's entries, and acts on the ledger's answers.

use super::journal::{Journal, Pace, Unanswered};
use super::link::LedgerLink;
use super::standing::truest;
use super::{Accounts, Moment, admitted_when, amount_of};
use crate::account::{AccountUpdate, Amount, PRESENT, Snapshot, period_holding};
use crate::calendar::Span;
use crate::command::{Command, Purpose, Reply, Request, Sender, Settlement};
use crate::decision::{Reading, Source};
use crate::event::Event;
use crate::id::Id;
use crate::key::Subject;
use crate::ledger::{
    JobStep, KnownPeriod, LedgerBatch, LedgerChange, LedgerClient, LedgerEntry, LedgerPeriod, LedgerReply,
    LedgerSettings,
};
use crate::store::Finished;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A call of `usage`, with the store's reading if it has one.
pub type Measured = (Request, Option<Reading>);

/// What an admitted check does to a period.
fn change_of(check: &Request, tier: usize) -> LedgerChange {
    let amount = amount_of(check, tier);
    check.job.map_or(LedgerChange::of(amount), |job| LedgerChange::Job {
        job,
        step: JobStep::Admission,
        author: check.serial,
        units: Some(amount.units as u64),
        is_reserved: amount.reserved > 0,
    })
}

impl Accounts {
    pub fn keep_ledger(&mut self, settings: LedgerSettings, process: u64) {
        let journal = Journal::new(settings, process);
        self.ledger = Some(Box::new(LedgerLink { journal, readers: BTreeMap::new(), numbers: process }));
    }

    #[inline]
    pub fn journal(&mut self) -> Option<&mut Journal> {
        self.ledger.as_mut().map(|ledger| &mut ledger.journal)
    }

    pub fn ledger_batch(&self) -> Option<&LedgerBatch> {
        self.ledger.as_ref()?.journal.batch()
    }

    /// For a caller's request with periods, while its subject is at hand.
    #[inline]
    pub fn name_client(&mut self, request: &mut Request, subject: Subject) {
        let Some(ledger) = &self.ledger else { return };
        let open = request.periods().next().and_then(|tier| self.table.get(request.id_in_tier(tier)));
        let new = || Some(Arc::new(LedgerClient::new(subject, ledger.journal.settings.hash_keys)));
        request.ledger_client = open.and_then(|open| open.ledger_client.clone()).or_else(new);
    }

    /// An entry for the period that holds `time`. It `is_current` just after a reply.
    #[inline]
    fn entry(
        &mut self,
        (request, tier): (&Request, usize),
        time: i64,
        is_current: bool,
        change: LedgerChange,
        at: Moment,
    ) -> LedgerEntry {
        let known = self.table.get(request.id_in_tier(tier)).and_then(|open| open.account.period(time));
        let of_calendar = |span: &Span| {
            let unshown =
                (KnownPeriod { starts: span.starts, ends: span.ends, ..KnownPeriod::default() }, 0, time);
            let (period, version, moment) =
                known.filter(|(it, ..)| is_current || !span.begins_after(it.starts)).unwrap_or(unshown);
            (
                KnownPeriod { is_given: span.is_given && span.starts == period.starts, ..period },
                version,
                moment,
            )
        };
        let (period, version, moment) =
            request.quota(tier).map(|it| it.calendar.at(time, of_calendar)).unwrap_or_default();
        let is_check = matches!(request.command, Command::Acquire(..));
        let quota = (is_check
            || request.sender != Sender::Engine && matches!(request.command, Command::Settle(_)))
        .then(|| request.shown_max(tier));
        LedgerEntry {
            period,
            version,
            moment,
            time,
            since: at.time,
            until: time,
            quota,
            is_check,
            is_current,
            change,
        }
    }

    #[inline]
    fn write(
        &mut self,
        (request, tier): (&Request, usize),
        mut entry: LedgerEntry,
        pace: Pace,
        at: Moment,
    ) -> bool {
        if !matches!(entry.change, LedgerChange::Units { .. }) {
            entry.moment = entry.time;
        }
        self.journal().is_some_and(|journal| journal.add(request, tier, entry, pace, at.timers))
    }

    /// For a request whose reply or failure the account has just taken in.
    #[inline]
    pub(super) fn record(&mut self, finished: &Finished, tier: usize, at: Moment) {
        let (request, reading) = (finished.request, finished.outcome.ok().and_then(|reply| reply.reading()));
        let shown = reading.and_then(|reading| reading.account(tier));
        let at = Moment { time: reading.map_or(at.time, |reading| reading.at.0 as i64), ..at };
        shown.inspect(|shown| self.record_news(request, tier, shown, at));
        match (&request.command, finished.outcome, request.update(tier)) {
            // A check that has not made an account fixes no bounds in the store, and so must fix none in the ledger.
            (_, Ok(Reply::Acquire { .. }), _) if shown.is_some_and(|shown| shown.birth == 0) => {}
            (_, Ok(Reply::Acquire { admitted, reading }), _) => {
                let is_charged = admitted && !reading.is_repeat(tier);
                let change = if is_charged { change_of(request, tier) } else { LedgerChange::NOTHING };
                let entry = self.entry((request, tier), at.time, true, change, at);
                self.write((request, tier), entry, Pace::Usual, at);
            }
            (Command::Settle(settlement), _, Some(update)) if request.sender != Sender::Engine => {
                self.record_settlement((request, tier), settlement, update, shown.is_some(), at)
            }
            _ => {}
        }
    }

    #[inline]
    fn record_news(&mut self, request: &Request, tier: usize, shown: &Snapshot, at: Moment) {
        let Some(open) = self.table.get(request.id_in_tier(tier)) else { return };
        let standing = open.standing.get_or_insert_default();
        let mut news = standing.take(shown);
        // In doubt a correction bills less, where the ledger knows better.
        news.needs_read |=
            request.is_repair() && request.update(tier).is_some_and(|it| !it.postings.is_empty());
        if news.needs_read || request.sender != Sender::Engine {
            standing.note_use();
        }
        if !(news.is_reset || news.needs_read || news.has_outside != [false; 2]) {
            return;
        }
        let mut write = |place: usize, change, pace| {
            let stored = &shown.periods[place];
            let time = at.time.min(stored.ends - 1);
            let entry = self.entry((request, tier), time, true, change, at);
            let (starts, ends, reset_at) = (stored.starts, stored.ends, stored.reset_at);
            let is_given = entry.period.is_given && entry.period.starts == starts;
            let entry = LedgerEntry {
                period: KnownPeriod { starts, ends, is_given, birth: shown.birth, reset_at },
                version: shown.version,
                until: at.time,
                quota: u64::try_from(stored.limit).ok(),
                is_check: false,
                ..entry
            };
            self.write((request, tier), entry, pace, at);
        };
        if news.is_reset {
            write(PRESENT, LedgerChange::NOTHING, Pace::Soon);
        }
        for (place, period) in shown.periods.iter().enumerate().filter(|(place, _)| news.has_outside[*place])
        {
            write(
                place,
                LedgerChange::TakeOver { units: period.outside(), legacy: period.legacy },
                Pace::Usual,
            );
        }
        if news.needs_read {
            write(PRESENT, LedgerChange::Read { reader: None }, Pace::Soon);
        }
    }

    /// For a check that `onStoreError` has admitted at `time` on this process's clock, or for another `change` to that.
    pub(super) fn record_stand_in(
        &mut self,
        check: &Request,
        change: Option<LedgerChange>,
        time: i64,
        at: Moment,
    ) {
        for tier in check.periods().filter(|_| check.ledger_client.is_some()) {
            let change = change.unwrap_or_else(|| change_of(check, tier));
            let entry = self.entry((check, tier), time, false, change, at);
            self.write((check, tier), LedgerEntry { until: at.time, ..entry }, Pace::Usual, at);
        }
    }

    /// It `is_current` if the store has just run it.
    pub(super) fn record_settlement(
        &mut self,
        of @ (request, tier): (&Request, usize),
        Settlement { receipt, purpose, .. }: &Settlement,
        update: &AccountUpdate,
        is_current: bool,
        at: Moment,
    ) {
        // An upgrade may have cut the admission's period short since the posting was made.
        let admission = self.table.get(request.id_in_tier(tier)).zip(admitted_when(receipt, tier));
        let booked = admission.and_then(|(open, when)| open.account.posting_time_of(when, receipt.serial));
        let posted = update.postings.first().map(|posting| booked.unwrap_or(posting.time));
        let in_period = posted.or(update.job.map(|job| job.time)).or(update.restore.map(|(time, _)| time));
        let mut entry = self.entry(of, in_period.unwrap_or(at.time), is_current, LedgerChange::NOTHING, at);
        let named = receipt.charges[tier].ends.0.checked_sub(1).map(|time| time as i64);
        (entry.time, entry.until) =
            (named.unwrap_or(at.time.min(entry.period.ends - 1)), named.unwrap_or(at.time));
        if is_current {
            // A process's idea of the store's clock may be ahead.
            entry.until = entry.until.min(at.time);
        }
        // A reset has wiped what the admission took, so only a debt is left to charge.
        // Of an admission by the store the books know that exactly, even within a millisecond.
        let is_known = booked.is_some() && receipt.source == Source::Store;
        let is_earlier = admitted_when(receipt, tier).is_some() && entry.time < entry.period.reset_at;
        let is_wiped = is_earlier && !is_known || self.has_wiped(request, tier, receipt);
        let mut pace = Pace::Usual;
        if let Some((change, job)) = update.job.zip(request.job) {
            let step = match purpose {
                Purpose::Charge => JobStep::Charge,
                _ if request.sender == Sender::Exemption => JobStep::Admission,
                _ => JobStep::Settlement,
            };
            let (author, units, is_reserved) = (change.author.unwrap_or(0), change.units, change.is_reserved);
            entry.change = LedgerChange::Job { job, step, author, units, is_reserved };
        } else if let Some((_, units)) = update.restore.filter(|_| is_current) {
            (entry.change, entry.until, pace) = (LedgerChange::Restore { units }, at.time, Pace::Soon);
        } else if let Some(posting) = update.postings.first() {
            let debt = Amount { units: posting.change.units.max(0), reserved: 0 };
            entry.change = LedgerChange::of(if is_wiped { debt } else { posting.change });
        }
        self.write(of, entry, pace, at);
    }

    /// For a threshold that the store has left to this process. It gives `None` if the hook must not be called, and otherwise the
    /// claim that the call must wait for, if any.
    pub(super) fn claim(
        &mut self,
        of @ (request, tier): (&Request, usize),
        (threshold, max): (u64, u64),
        at: Moment,
    ) -> Option<Option<u64>> {
        let Some(ledger) = &mut self.ledger else { return Some(None) };
        let standing = self.table.get(request.id_in_tier(tier))?.standing.as_ref()?;
        let is_held = match standing.is_reported(threshold, max) {
            Some(true) => return None,
            known => known.is_none(),
        };
        ledger.numbers += 1;
        let claim = ledger.numbers;
        let change = LedgerChange::Threshold { threshold, max, claim, is_held };
        let entry = self.entry(of, at.time, true, change, at);
        let is_written = self.write(of, entry, Pace::Soon, at);
        (is_written || !is_held).then_some(is_held.then_some(claim))
    }

    /// For a call of `usage` that the store has answered. False if the ledger cannot be asked now.
    pub fn await_ledger(&mut self, request: &Request, reading: &Reading, at: Moment) -> bool {
        let Some(ledger) = self.ledger.as_mut().filter(|ledger| !ledger.journal.is_down()) else {
            return false;
        };
        ledger.numbers += 1;
        let number = ledger.numbers;
        let is_asked = request.periods().all(|tier| {
            let time = request.time_in(tier, reading.at.0 as i64);
            let change = LedgerChange::Read { reader: Some((number, tier)) };
            let entry = self.entry((request, tier), time, true, change, at);
            self.write((request, tier), entry, Pace::First, at)
        });
        let reader = (request.clone(), reading.clone(), request.periods().count());
        self.ledger
            .as_mut()
            .filter(|_| is_asked)
            .map(|ledger| ledger.readers.insert(number, reader))
            .is_some()
    }

    /// Takes the ledger's answer to the last batch, or `None` for a failure. It gives the calls of `usage` that can now be answered.
    pub fn take_ledger_reply(
        &mut self,
        reply: Option<LedgerReply>,
        at: Moment,
        events: &mut Vec<Event>,
    ) -> Vec<Measured> {
        let Some(ledger) = &mut self.ledger else { return Vec::new() };
        let Some(LedgerReply { since, missing, periods }) = reply else {
            let given_up =
                ledger.journal.fail(at.timers, at.time).into_iter().flat_map(|it| it.batch.accounts);
            let entries = given_up.flat_map(|account| account.entries);
            events.extend(entries.filter_map(|entry| verdict_on_claim(&entry, &LedgerPeriod::default())));
            return std::mem::take(&mut ledger.readers)
                .into_values()
                .map(|(request, ..)| (request, None))
                .collect();
        };
        let Some(Unanswered { batch, ids }) = ledger.journal.confirm() else { return Vec::new() };
        events.extend((missing > 0).then_some(Event::LedgerWentBack { writes: missing }));
        let is_bypassed = |(entry, period): (&LedgerEntry, &LedgerPeriod)| {
            matches!(entry.change, LedgerChange::TakeOver { units: 1.., .. })
                && entry.period.birth != period.first_birth
        };
        let mut answered = batch.accounts.iter().flat_map(|account| &account.entries).zip(&periods);
        events.extend(answered.any(is_bypassed).then_some(Event::LedgerBypassed));
        let (mut periods, mut measured) = (&periods[..], Vec::new());
        for (id, account) in ids.into_iter().zip(&batch.accounts) {
            let answers =
                account.entries.iter().zip(periods.split_off(..account.entries.len()).unwrap_or_default());
            for (entry, period) in answers.clone() {
                events.extend(verdict_on_claim(entry, period));
                if let LedgerChange::Read { reader: Some(reader) } = entry.change {
                    measured.extend(self.inform_reader(reader, entry.time, period, since));
                }
            }
            self.follow_ledger(id, answers, at);
        }
        measured
    }

    /// `since` is when the ledger was made. It knows nothing of a period that ended before that, unless it has taken it over.
    fn inform_reader(
        &mut self,
        (number, tier): (u64, usize),
        time: i64,
        period: &LedgerPeriod,
        since: i64,
    ) -> Option<Measured> {
        let readers = &mut self.ledger.as_mut()?.readers;
        let (_, reading, left) = readers.get_mut(&number)?;
        let now = reading.at.0 as i64;
        let shown = reading.account_mut(tier)?;
        let is_stored = period_holding(&shown.periods, time).is_some();
        let is_known = period.reset_at.is_some() || !is_stored && period.ends > since;
        if let Some(period) = truest(shown, period, now).filter(|period| is_known && period.starts <= now) {
            shown.periods = [period; 2];
        }
        *left -= 1;
        let (request, reading, _) = if *left == 0 { readers.remove(&number)? } else { return None };
        Some((request, Some(reading)))
    }

    /// Has the store put right by the ledger's last word on the present period.
    fn follow_ledger<'a>(
        &mut self,
        id: Id,
        mut answers: impl DoubleEndedIterator<Item = (&'a LedgerEntry, &'a LedgerPeriod)>,
        at: Moment,
    ) {
        let (Some(open), Some(ledger)) = (self.table.get(id), &self.ledger) else { return };
        let Some(standing) = &mut open.standing else { return };
        let is_present =
            |(entry, _): &(&LedgerEntry, _)| standing.is_present(entry.period.birth, entry.period.starts);
        let Some((entry, period)) = answers.rfind(is_present) else { return };
        let (count, must_read_again) = match period.ends > at.time {
            true => {
                standing.compare(period, ledger.journal.unsent(id, entry.period.starts), at.timers, at.time)
            }
            false => (None, entry.period.ends > at.time && standing.may_recheck()),
        };
        open.account.ledger_count =
            count.map(Box::new).or(open.account.ledger_count.take().filter(|_| must_read_again));
        self.repairs.queue_if_behind(open);
        if must_read_again {
            let (request, tier) = (open.request(|_| Command::Renew), open.tier);
            let read = LedgerEntry { time: at.time, change: LedgerChange::Read { reader: None }, ..*entry };
            self.write((&request, tier), read, Pace::Usual, at);
        }
    }
}

/// Set for a threshold whose hook has waited.
fn verdict_on_claim(entry: &LedgerEntry, period: &LedgerPeriod) -> Option<Event> {
    let LedgerChange::Threshold { claim, is_held: true, .. } = entry.change else { return None };
    Some(Event::Claim { claim, is_granted: period.marks.iter().any(|mark| mark[2] == claim) })
}
