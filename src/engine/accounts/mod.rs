//! The writer's side of accounts. It sees that each period is charged what callers were answered, whatever the store does.
//!
//! `known` keeps one account's books, `table` the latest accounts, and `jobs` what is in no books. `repair` decides which to
//! put right next. With a ledger, `ledger` makes its entries, `journal` keeps them until they are written, and `standing` compares
//! the store with it. This file shows them every request, reply and failure.

mod jobs;
mod journal;
mod known;
mod ledger;
mod link;
mod repair;
mod standing;
mod table;

use crate::account::{
    AccountUpdate, Amount, JobChange, PRESENT, Posting, REFUSED, Snapshot, Stamp, StoredPeriod,
};
use crate::algorithm::period::level;
use crate::calendar::Span;
use crate::clock::Micros;
use crate::command::{Command, Purpose, Receipt, Reply, Request, Sender, Settlement};
use crate::decision::{Reading, Source};
use crate::engine::timers::Timers;
use crate::event::Event;
use crate::ledger::{JobStep, LedgerChange};
use crate::store::{Failure, Finished};
use jobs::{JobKey, Jobs, UNSEEN};
use known::{KnownAccount, Run, When};
use link::LedgerLink;
use repair::{Due, Repairs};
use table::{AccountTable, OpenAccount};

/// The time on this process's clock, on that of its timers, and in milliseconds on the store's.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Micros,
    pub timers: Micros,
    pub time: i64,
}

#[derive(Default)]
pub struct Accounts {
    table: AccountTable,
    jobs: Jobs,
    repairs: Repairs,
    ledger: Option<Box<LedgerLink>>,
    /// How many writers this process has been. Each account that it opens gets a new one, whose totals start at 0.
    writers: u64,
}

fn span_of(request: &Request, tier: usize) -> impl Fn(i64) -> Span {
    move |time| request.span(tier, time)
}

/// What an admitted check takes from a period.
fn amount_of(check: &Request, tier: usize) -> Amount {
    Amount::new(check.terms(tier).cost, check.reserves)
}

/// `None` for the empty receipt of a charge.
fn admitted_when(receipt: &Receipt, tier: usize) -> Option<When> {
    let time = receipt.charges[tier].ends.0.checked_sub(1).filter(|_| receipt.serial != u64::MAX)? as i64;
    Some(if receipt.source == Source::Store { When::InStore(time) } else { When::At(time) })
}

fn job_key(request: &Request, tier: usize, change: &JobChange) -> Option<JobKey> {
    Some((request.id_in_tier(tier), request.job?, change.author))
}

/// What a check with a job has said of it, if it has `units` now.
fn job_of_check(check: &Request, units: u64, time: i64) -> JobChange {
    JobChange {
        author: Some(check.serial),
        units: Some(units),
        is_reserved: check.reserves && units > 0,
        time,
        birth: 0,
    }
}

impl Accounts {
    fn open(&mut self, request: &Request, tier: usize, time: i64) -> Option<&mut OpenAccount> {
        self.table.open(request, tier, || {
            self.writers += 1;
            KnownAccount::new((request.process + self.writers) as i64, time)
        })
    }

    /// The account that a request was stamped for, unless it has been forgotten since.
    fn stamped(&mut self, request: &Request, tier: usize) -> Option<&mut OpenAccount> {
        self.table
            .get(request.id_in_tier(tier))
            .filter(|open| open.account.writer() == request.stamp(tier).writer)
    }

    /// For a request that is about to leave.
    #[inline]
    pub fn stamp(&mut self, request: &mut Request, at: Moment) {
        request.stamps.clear();
        for tier in 0..request.policy().tiers.len() {
            let stamp = if request.reaches_account(tier) { self.start(request, tier, at) } else { None };
            request.stamps.push(Stamp { has_ledger: self.ledger.is_some(), ..stamp.unwrap_or_default() });
        }
        if request.sender != Sender::Engine {
            self.repairs.note_traffic(&mut self.table, at.now, at.time);
        }
    }

    fn start(&mut self, request: &Request, tier: usize, at: Moment) -> Option<Stamp> {
        let open = match request.command {
            Command::Acquire(..) | Command::Peek(_) | Command::Settle(_) | Command::Reset(_) => {
                self.open(request, tier, at.time)?
            }
            // The ledger may have a count that the store must get back.
            Command::Usage { .. } if self.ledger.is_some() => self.open(request, tier, at.time)?,
            _ => self.table.get(request.id_in_tier(tier))?,
        };
        open.users += 1;
        open.account.age_reservations(request.serial, at.time);
        open.account.resets_in_flight += u32::from(matches!(request.command, Command::Reset(_)));
        Some(open.account.stamp(request.command.is_check()))
    }

    /// Takes the store's reply, or its failure. It gives a truer reading, if this process knows of more than the store has.
    #[inline]
    pub fn finish(&mut self, finished: &Finished, at: Moment) -> Option<Reading> {
        let request = finished.request;
        let mut completed = None;
        for tier in request.periods() {
            let Some(open) = self.stamped(request, tier) else { continue };
            open.users -= 1;
            open.account.resets_in_flight -= u32::from(matches!(request.command, Command::Reset(_)));
            request
                .update(tier)
                .into_iter()
                .flat_map(|update| &update.postings)
                .for_each(|posting| open.account.end_posting(posting));
            match finished
                .outcome
                .ok()
                .and_then(|reply| reply.reading().and_then(|reading| Some((reading, reading.account(tier)?))))
            {
                Some((reading, shown)) => {
                    // A refusal keeps the figures that it was given for.
                    let is_refusal = matches!(
                        finished.outcome,
                        Ok(Reply::Acquire { admitted: false, .. } | Reply::Peek { fits: false, .. })
                    ) && !matches!(request.command, Command::Usage { .. });
                    if self.take_reply(finished, tier, reading, shown, at) && !is_refusal {
                        self.complete(request, tier, completed.get_or_insert_with(|| reading.clone()));
                    }
                }
                None => self.take_failure(finished, tier, at),
            }
        }
        if self.ledger.is_some() {
            request.periods().for_each(|tier| self.record(finished, tier, at));
        }
        if request.is_repair() {
            self.repairs.end(finished.outcome.is_ok());
        }
        completed
    }

    /// True if the store lacks something.
    #[inline]
    fn take_reply(
        &mut self,
        finished: &Finished,
        tier: usize,
        reading: &Reading,
        shown: &Snapshot,
        at: Moment,
    ) -> bool {
        let (request, time) = (finished.request, reading.at.0 as i64);
        let Some(open) = self.table.get(request.id_in_tier(tier)) else { return false };
        let is_outlived = shown.own.epoch > request.stamp(tier).epoch;
        let mut job = request.update(tier).and_then(|update| update.job);
        let is_admitted = matches!(finished.outcome, Ok(Reply::Acquire { admitted: true, .. }));
        if is_admitted && request.job.is_some() {
            job = Some(job_of_check(request, request.terms(tier).cost, time));
        }
        let kept_job_write = open.account.last_kept_job_write(shown, job.is_some() && !is_outlived);
        let is_reset = matches!(request.command, Command::Reset(_));
        let added = match request.update(tier) {
            Some(update) => update.postings.iter().map(|posting| posting.change.settled().max(0)).sum(),
            None if is_admitted && job.is_none() => amount_of(request, tier).settled(),
            None => 0,
        };
        let losses =
            open.account.take(shown, Run { serial: request.serial, is_reset, added, at: time }, at.time);
        self.repairs.note_losses(losses);
        open.confirmed_at = at.now;
        if is_admitted && job.is_none() {
            open.account.book(
                When::InStore(time),
                span_of(request, tier),
                request.serial,
                amount_of(request, tier),
            );
        }
        if let Some(update) = request.update(tier).filter(|_| request.is_repair() && job.is_none()) {
            open.is_updating = false;
            open.account.end_update(update, request.stamp(tier));
        }
        let (id, is_behind) = (open.id, self.repairs.queue_if_behind(open));
        let lost = kept_job_write.map_or(Vec::new(), |kept| self.jobs.take_lost(id, shown.birth, kept));
        let job = job.and_then(|change| Some((change, job_key(request, tier, &change)?)));
        if let Some((change, key)) = job {
            if change.birth == UNSEEN {
                self.jobs.identify(&key, |kept| open.account.birth_once_shown(shown, kept, time));
            }
            if is_outlived || change.birth == UNSEEN {
                self.retry_job(key, change);
            } else if !is_admitted && let Some(later) = self.jobs.overtaker_of(&key, &change) {
                self.keep_job(key, later);
                self.repairs.queue_job(key);
            } else {
                open.users -= u32::from(self.jobs.confirm(key, change, shown, at.now));
            }
        }
        for (key, change) in lost {
            // A later change by the same author stands.
            let is_replaced = job.is_some_and(|(_, latest)| latest == key) || self.jobs.get(&key).is_some();
            if !is_replaced && self.keep_job(key, change) {
                self.repairs.queue_job(key);
            } else if !is_replaced {
                self.repairs.lose(change.units.unwrap_or(0) as i64);
            }
        }
        is_behind
    }

    #[cold]
    fn complete(&mut self, request: &Request, tier: usize, reading: &mut Reading) {
        if let Some((open, shown)) = self.table.get(request.id_in_tier(tier)).zip(reading.account_mut(tier)) {
            open.account.complete(shown);
            reading.sum_up_account(tier);
        }
    }

    #[cold]
    fn take_failure(
        &mut self,
        &Finished { request, outcome, may_have_run, .. }: &Finished,
        tier: usize,
        at: Moment,
    ) {
        let Some(open) = self.table.get(request.id_in_tier(tier)) else { return };
        let (account, span) = (&mut open.account, span_of(request, tier));
        let update = request.update(tier);
        match (&request.command, update) {
            _ if matches!(outcome, Err(Failure::OldStamp)) => account.suspect_loss(request.stamp(tier)),
            _ if !may_have_run => {}
            // A read that is lost leaves nothing in doubt.
            (_, Some(update))
                if request.is_repair() && update.postings.is_empty() && update.job.is_none() => {}
            (Command::Acquire(..), _) if request.job.is_none() => {
                account.doubt_check(at.time, &span, amount_of(request, tier))
            }
            (_, Some(update)) if !update.postings.is_empty() => {
                update.postings.iter().for_each(|posting| account.doubt(posting.time, &span, posting.change))
            }
            (Command::Acquire(..) | Command::Settle(_) | Command::Reset(_), _) => account.raise_epoch(),
            _ => {}
        }
        if update.is_some_and(|update| !update.postings.is_empty()) {
            account.fall_behind(at.time);
        }
        let birth = if may_have_run { account.birth_in_doubt() } else { 0 };
        let job = update.and_then(|update| update.job);
        if request.is_repair() && job.is_none() {
            open.is_updating = false;
            self.repairs.queue(open);
        }
        self.repairs.queue_if_behind(open);
        if let Some((change, key)) = job.and_then(|change| Some((change, job_key(request, tier, &change)?))) {
            self.jobs.restrict(&key, birth);
            self.retry_job(key, change);
        }
    }

    /// Unless a later change has taken its place.
    fn retry_job(&mut self, key: JobKey, change: JobChange) {
        if self.jobs.is_latest(&key, &change) {
            self.repairs.queue_job(key);
        }
    }

    /// Keeps a job's change until the store has confirmed it. False if there is no room.
    fn keep_job(&mut self, key: JobKey, change: JobChange) -> bool {
        let is_new = self.jobs.get(&key).is_none();
        let is_kept = self.jobs.keep(key, change);
        self.table.get(key.0).into_iter().for_each(|open| open.users += u32::from(is_new && is_kept));
        is_kept
    }

    /// The repair that must go before a check which has come back unwritten is sent again.
    pub fn repair_now(&mut self, request: &Request, tier: usize) -> Option<Request> {
        let open = self.stamped(request, tier)?;
        let repair = open.account.take_must_offer_now().then(|| repair::request_for(open))?;
        self.repairs.start();
        Some(repair)
    }

    /// The bounds and the count that an outage goes on from. `time` is on this process's clock.
    pub fn estimate(&mut self, request: &Request, tier: usize, time: i64) -> Option<StoredPeriod> {
        Some(self.table.get(request.id_in_tier(tier))?.account.estimate(time, span_of(request, tier)))
    }

    /// Records what `onStoreError` has answered to a check that the store did not decide. `time` is on this process's clock.
    #[cold]
    pub fn stand_in(
        &mut self,
        &Finished { request, may_have_run, .. }: &Finished,
        is_admitted: bool,
        time: i64,
        at: Moment,
    ) {
        if is_admitted {
            self.record_stand_in(request, None, time, at);
        }
        for tier in request.periods().filter(|_| is_admitted || may_have_run && request.job.is_some()) {
            let amount = amount_of(request, tier);
            // One that may have run belongs to the writer that sent it. If that is forgotten, it bills less.
            let open =
                if may_have_run { self.stamped(request, tier) } else { self.open(request, tier, time) };
            let Some(open) = open else {
                self.repairs.lose(if is_admitted { amount.units } else { 0 });
                continue;
            };
            let units = if is_admitted { amount.units } else { 0 };
            let change = JobChange {
                // To withdraw a check is right on any account.
                birth: if may_have_run && is_admitted { open.account.birth_in_doubt() } else { 0 },
                ..job_of_check(request, units as u64, time)
            };
            if let Some(key) = job_key(request, tier, &change) {
                open.account.book_job(time, span_of(request, tier), units);
                // If its key is lost before it is withdrawn, a count that is put back may have it.
                if !is_admitted {
                    open.account.doubt_check(at.time, span_of(request, tier), amount);
                }
                match self.keep_job(key, change) {
                    true => self.repairs.queue_job(key),
                    false => self.repairs.lose(units),
                }
            } else {
                open.account.book(When::At(time), span_of(request, tier), request.serial, amount);
                open.account.fall_behind(time);
                self.table
                    .get(request.id_in_tier(tier))
                    .into_iter()
                    .for_each(|open| _ = self.repairs.queue_if_behind(open));
            }
        }
    }

    /// Takes back the job of a check that `onStoreError` has just admitted, and that no caller will get.
    pub fn withdraw_job(&mut self, check: &Request, time: i64, at: Moment) {
        if let Some(job) = check.job {
            let (step, author) = (JobStep::Settlement, check.serial);
            let change = LedgerChange::Job { job, step, author, units: Some(0), is_reserved: false };
            self.record_stand_in(check, Some(change), time, at);
        }
        let change = job_of_check(check, 0, time);
        for key in check.periods().filter_map(|tier| job_key(check, tier, &change)) {
            if self.jobs.get(&key).is_some() {
                self.keep_job(key, change);
            }
        }
    }

    /// Whether a reset has wiped what a receipt took from a period. Only a reset that the store has run counts.
    pub fn has_wiped(&mut self, request: &Request, tier: usize, receipt: &Receipt) -> bool {
        let when = admitted_when(receipt, tier);
        when.zip(self.table.get(request.id_in_tier(tier)))
            .is_some_and(|(when, open)| open.account.has_wiped(when, receipt.serial))
    }

    /// Records a caller's settlement, and moves what it does to periods from its claims to its `updates`. If it will not be
    /// `sent`, as for an admission of an outage, repairs carry it instead. True if it changes some period.
    pub fn settle(
        &mut self,
        request: &Request,
        settlement: &mut Settlement,
        wiped: &[bool],
        is_sent: bool,
        at: Moment,
    ) -> bool {
        let (mut has_changed, time) = (false, at.time);
        for tier in request.periods() {
            let Some(mut update) = self.update_for(request, settlement, tier, wiped[tier], time) else {
                continue;
            };
            has_changed = true;
            // An admission that no caller got must leave the journal before a batch can take it.
            if (!is_sent || request.sender == Sender::Engine) && self.ledger.is_some() {
                self.record_settlement((request, tier), settlement, &update, is_sent, at);
            }
            let key = update
                .job
                .and_then(|change| job_key(request, tier, &change).filter(|key| self.keep_job(*key, change)));
            update.job = key.map_or(update.job, |key| self.jobs.get(&key));
            if is_sent {
                if let Some(open) = self.table.get(request.id_in_tier(tier)) {
                    update.postings.iter().for_each(|posting| open.account.start_posting(posting));
                }
                settlement.updates.push((tier, update));
            } else if let Some(key) = key {
                self.repairs.queue_job(key);
            } else if let Some(open) =
                self.table.get(request.id_in_tier(tier)).filter(|_| update.job.is_none())
            {
                open.account.fall_behind(time);
                self.repairs.queue_if_behind(open);
            } else {
                self.repairs.lose(update.units());
            }
        }
        for tier in request.periods() {
            (settlement.receipt.charges[tier].units, settlement.claims[tier].cost) = (0, 0);
        }
        has_changed
    }

    fn update_for(
        &mut self,
        request: &Request,
        settlement: &Settlement,
        tier: usize,
        is_wiped: bool,
        now: i64,
    ) -> Option<AccountUpdate> {
        let Settlement { receipt, claims, purpose, unnamed, .. } = settlement;
        let (charge, cost) = (receipt.charges[tier], claims[tier].cost);
        let time = charge.ends.0.checked_sub(1).map_or(now, |time| time as i64);
        let known = self.table.get(request.id_in_tier(tier));
        let offering = known.map(|open| open.account.offering()).unwrap_or_default();
        if *purpose == Purpose::Restore {
            return (cost > 0).then(|| AccountUpdate { restore: Some((time, cost)), ..offering });
        }
        // A reservation that a reset has wiped is not open. To close it would close a later one.
        let taken = Amount::new(charge.units, receipt.is_reserved && !is_wiped);
        let change = Amount::new(cost, request.reserves) - taken;
        let is_final = *purpose == Purpose::Charge;
        if change == Amount::default() && !(is_final && request.job.is_some()) {
            return None;
        }
        let open = self.open(request, tier, now);
        if request.job.is_some() {
            let serial = if request.sender == Sender::Exemption { request.serial } else { receipt.serial };
            let (author, units) = ((!is_final).then_some(serial), (unnamed >> tier & 1 == 0).then_some(cost));
            let job = JobChange { author, units, is_reserved: request.reserves, time, birth: 0 };
            return Some(AccountUpdate { job: Some(job), ..offering });
        }
        let posting = match open {
            Some(open) => match admitted_when(receipt, tier) {
                Some(when) => open.account.settle(when, span_of(request, tier), receipt.serial, change),
                None => open.account.book(When::At(time), span_of(request, tier), request.serial, change),
            },
            // It is in no writer's totals, and so is sent only once.
            None => Posting { time, change: Amount { reserved: 0, ..change }, late_since: None },
        };
        Some(AccountUpdate { postings: [posting].into(), ..offering })
    }

    /// Has the hook called for each threshold that the store has left for this process, and that this request has reached.
    pub fn report_thresholds(
        &mut self,
        request: &Request,
        reading: &Reading,
        is_refused: bool,
        at: Moment,
        events: &mut Vec<Event>,
    ) {
        for tier in request.reporting() {
            let Some(shown) = reading.account(tier).filter(|shown| !shown.marks.is_empty()) else { continue };
            let (present, max) = (shown.periods[PRESENT], request.shown_max(tier));
            for (place, &threshold) in request.thresholds(tier).iter().enumerate() {
                let is_reached = match threshold {
                    REFUSED => is_refused && !reading.usage[tier].fits(request.terms(tier), reading.at),
                    _ => present.used() - present.reserved() >= level(threshold, max),
                };
                let open = self.stamped(request, tier).filter(|_| is_reached);
                if open.is_some_and(|open| open.account.take_mark(shown, threshold, max))
                    && let Some(claim) = self.claim(
                        (request, tier),
                        (threshold, max),
                        Moment { time: reading.at.0 as i64, ..at },
                    )
                {
                    events.push(Event::Threshold {
                        ticket: request.ticket as u32,
                        tier: request.limiter.places[tier],
                        threshold: place,
                        used: present.used(),
                        limit: max,
                        ends: present.ends,
                        claim,
                    });
                }
            }
        }
    }

    /// Whether a remembered refusal may be a period's first, which only the store can say.
    pub fn may_be_first_refusal(&mut self, request: &Request, reading: &Reading) -> bool {
        request.reporting().any(|tier| {
            request.thresholds(tier).contains(&REFUSED)
                && !reading.usage[tier].fits(request.terms(tier), reading.at)
                && self
                    .table
                    .get(request.id_in_tier(tier))
                    .is_none_or(|open| !open.account.knows_mark(REFUSED, request.shown_max(tier)))
        })
    }

    /// For `clear()`. The replies that are still to come find no writer.
    pub fn forget(&mut self) {
        (self.table, self.jobs) = Default::default();
        self.repairs.forget();
    }

    /// A connection has been lost or made, so the store may lack its last writes. `now` leaves out the replies that came with that.
    pub fn doubt_recent(&mut self, now: Micros) {
        self.repairs.recheck_recent(&mut self.table, now);
    }

    /// The next repair, if one may leave now.
    #[inline]
    pub fn next_repair(&mut self) -> Option<Request> {
        loop {
            let repair = match self.repairs.next()? {
                Due::Account(id) => {
                    self.table.get(id).filter(|open| open.is_updating).map(repair::request_for)
                }
                Due::Job(key) => self.table.get(key.0).zip(self.jobs.get(&key)).map(|(open, change)| {
                    let update = AccountUpdate { job: Some(change), ..open.account.offering() };
                    Request { job: Some(key.1), ..repair::request_with(open, update) }
                }),
            };
            if repair.is_some() {
                self.repairs.start();
                return repair;
            }
        }
    }

    pub fn try_one(&mut self) {
        self.repairs.try_one();
    }

    pub fn try_all(&mut self) {
        self.repairs.try_all();
    }

    pub fn go_on_with_round(&mut self, time: i64) {
        self.repairs.go_on_with_round(&mut self.table, time);
    }

    /// Sets the timers, and gives the warnings that are due.
    #[inline]
    pub fn review(&mut self, at: Moment, timers: &mut Timers, events: &mut Vec<Event>) {
        self.repairs.review(self.table.all().len(), at.timers, timers, events);
        self.journal().into_iter().for_each(|journal| journal.review(at.timers, at.time, timers, events));
    }

    /// Whether the store has yet to confirm something that a caller was answered, or to show that it still has it.
    pub fn is_behind(&self) -> bool {
        self.jobs.unconfirmed().len() > 0
            || self.table.all().iter().any(|open| open.is_updating || open.account.needs_update())
    }

    /// For when the process or the store ends. An event gives what the store has not confirmed.
    pub fn give_up(&mut self, events: &mut Vec<Event>) {
        let jobs = self.jobs.unconfirmed().map(|change| change.units.unwrap_or(0) as i64);
        let totals = self.table.all().iter().flat_map(|open| open.account.unconfirmed());
        totals.chain(jobs).for_each(|units| self.repairs.lose(units));
        self.repairs.report_lost(events);
        self.journal().into_iter().for_each(|journal| journal.give_up(events));
        self.forget();
    }
}
