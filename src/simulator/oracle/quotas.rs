//! Judges the limiters that have periods, as docs/reference/quotas.md describes them.
//!
//! The simulator's periods are days, of which one ends during each run. Each unit that is admitted in an outage must be
//! accounted for once: by a late charge that runs, or else by a warning that it may be lost.

use super::ledger::Counter;
use super::{Answer, Kind, Oracle};
use crate::algorithm::Usage;
use crate::clock::Millis;
use crate::command::{Command, OnStoreError, Purpose, Reply, Request, Settlement};
use crate::decision::{Cause, Reading, Source};
use crate::key::Id;
use crate::store::Failure;
use std::collections::{HashMap, HashSet};

const DAY: Millis = Millis(86_400_000);
/// When the first period ends: a few seconds into the faults.
pub const TURN: Millis = Millis(1_790_000_005_000);

fn end_of_period(time: Millis) -> Millis {
    if time < TURN { TURN } else { TURN + DAY }
}

/// One period of one counter, by its end.
type Account = (Counter, Millis);

/// What one process may know of an account.
#[derive(Default)]
struct View {
    /// Bounds on its count: the last that Redis gave, with what the process has admitted or settled since.
    least: i64,
    most: i64,
    /// The late charges that it has not sent yet, less refunds.
    unsent: i64,
    /// All its late charges, sent or not, with no refunds.
    late_total: i64,
}

#[derive(Default)]
pub struct Quotas {
    /// What Redis should hold, and a check with which to read it.
    counts: HashMap<Account, (i64, Request)>,
    views: HashMap<(usize, Account), View>,
    /// By job: the counts in its reply.
    replies: HashMap<usize, Vec<(Account, i64)>>,
    /// Thresholds that Redis has marked since it last lost its data.
    marked: HashSet<(Account, usize)>,
    /// By job: how many its reply marks. By process: how many it has received, less those that it has reported.
    marks: HashMap<usize, i64>,
    unreported_thresholds: HashMap<usize, i64>,
    /// By process: units of late charges whose replies never came, less those that it has warned of.
    unreported_units: HashMap<usize, i64>,
    /// Clients that have had waiters, whose admissions may be counted here before anyone is answered.
    waited: HashSet<Id>,
    pub late_charges: usize,
}

impl Quotas {
    pub fn wipe(&mut self) {
        self.counts.values_mut().for_each(|(count, _)| *count = 0);
        self.marked.clear();
    }

    pub fn told(&mut self, process: usize) {
        *self.unreported_thresholds.entry(process).or_default() -= 1;
    }

    pub fn warned(&mut self, process: usize, units: u64) {
        *self.unreported_units.entry(process).or_default() -= units as i64;
    }

    fn view(&mut self, process: usize, account: Account) -> &mut View {
        self.views.entry((process, account)).or_default()
    }
}

/// For each period that a settlement changes: the account, and the units. A debt falls in the period of `now`.
fn changes(request: &Request, settlement: &Settlement, now: Millis) -> Vec<(Account, i64)> {
    let change = |tier: usize| {
        let charge = settlement.receipt.charges[tier];
        let units = settlement.claims[tier].cost as i64 - charge.units as i64;
        let ends =
            if units < 0 || settlement.purpose == Purpose::Late { charge.ends } else { end_of_period(now) };
        ((Counter::of(request, tier), ends), units)
    };
    request.periods().map(change).filter(|(_, units)| *units != 0).collect()
}

fn costs(check: &Request, now: Millis) -> Vec<(Account, i64)> {
    check
        .periods()
        .map(|tier| ((Counter::of(check, tier), end_of_period(now)), check.terms(tier).cost as i64))
        .collect()
}

impl Oracle {
    pub(super) fn quota_ran(&mut self, job: usize, reply: &Reply) {
        let (now, request, books) = (self.time(), &self.jobs[job].request, &mut self.quotas);
        let (changes, reading) = match (&request.command, reply) {
            (_, Reply::Acquire { admitted: true, reading }) => (costs(request, now), reading),
            (Command::Settle(settlement), Reply::Settle { reading, .. }) => {
                (changes(request, settlement, now), reading)
            }
            (_, Reply::Acquire { reading, .. } | Reply::Peek { reading, .. }) => (Vec::new(), reading),
            _ => return,
        };
        for (account, units) in changes {
            let (count, _) = books.counts.entry(account).or_insert_with(|| (0, request.clone()));
            *count = (*count + units).max(0);
        }
        for tier in request.periods() {
            let Usage::Period(read) = reading.usage[tier] else { unreachable!("it is a period") };
            let account = (Counter::of(request, tier), read.ends);
            let count = books.counts.get(&account).map_or(0, |(count, _)| *count);
            require!(12, read.count as i64 == count, "job {job} finds {} for {count} kept", read.count);
            books.replies.entry(job).or_default().push((account, count));
            if let Reply::Acquire { admitted, .. } = *reply {
                let terms = request.terms(tier);
                require!(
                    3,
                    !admitted || read.count <= terms.max,
                    "job {job} is admitted past max and overage"
                );
            }
            let may_tell = matches!(reply, Reply::Acquire { admitted: true, .. } | Reply::Settle { .. });
            for (place, &parts) in request.thresholds(tier).iter().enumerate() {
                let is_reached = count as f64 >= parts as f64 / 1e9 * request.shown_max(tier) as f64;
                let is_due = may_tell && is_reached && books.marked.insert((account, place));
                require!(
                    13,
                    is_due == (read.told >> place & 1 == 1),
                    "job {job} is wrong about threshold {place}"
                );
                *books.marks.entry(job).or_default() += i64::from(is_due);
            }
        }
    }

    pub(super) fn quota_finished(&mut self, number: usize, outcome: Result<(), Failure>) {
        let (job, books) = (&self.jobs[number], &mut self.quotas);
        if let Command::Settle(settlement) = &job.request.command
            && settlement.purpose == Purpose::Late
            && (outcome.is_ok() || job.may_have_run)
        {
            books.late_charges += 1;
            for (account, units) in changes(&job.request, settlement, Millis::ZERO) {
                books.view(job.process, account).unsent -= units;
                *books.unreported_units.entry(job.process).or_default() +=
                    if outcome.is_ok() { 0 } else { units.abs() };
            }
        }
        if outcome.is_ok() {
            *books.unreported_thresholds.entry(job.process).or_default() +=
                books.marks.remove(&number).unwrap_or(0);
            for (account, count) in books.replies.remove(&number).unwrap_or_default() {
                let view = books.view(job.process, account);
                (view.least, view.most) = (count + view.unsent.min(0), count + view.late_total);
            }
        }
    }

    pub(super) fn quota_asked(&mut self, ticket: usize) {
        if let Kind::Wait(_) = self.records[ticket].kind {
            self.quotas.waited.insert(self.records[ticket].request.id);
        }
    }

    pub(super) fn quota_answered(&mut self, answer: &Answer) {
        let (now, record) = (self.now.millis(), &self.records[answer.ticket]);
        let (process, request, job) = (record.process, record.request.clone(), self.job_of(answer.ticket));
        let (may_have_run, has_reply) =
            (job.is_some_and(|job| job.may_have_run), job.is_some_and(|job| job.outcome == Some(Ok(()))));
        let name = self.describe(answer.ticket);
        let (changes, is_charged_late) = match &request.command {
            Command::Acquire(..) if answer.source.is_some_and(Source::is_outage) => {
                // A waiter's answer may come in a later period than its try.
                let time = request
                    .periods()
                    .next()
                    .filter(|_| answer.yes)
                    .map_or(now, |tier| answer.tiers[tier].ends - Millis(1));
                let costs = costs(&request, time);
                if request.limiter.on_store_error == OnStoreError::Local
                    && !self.quotas.waited.contains(&request.id)
                {
                    self.judge_local_count(answer, &costs, &name);
                }
                let is_late = answer.source == Some(Source::Late) && answer.yes;
                require!(13, is_late == (answer.yes && !may_have_run), "{name} gets {answer:?}");
                (if answer.yes { costs } else { Vec::new() }, is_late)
            }
            Command::Settle(settlement) if !has_reply => {
                let mut changes = changes(&request, settlement, now);
                if settlement.receipt.source == Source::Outage {
                    // Redis may not have counted that check, so its refund is for this process alone.
                    for (account, units) in changes.extract_if(.., |(_, units)| *units < 0) {
                        self.quotas.view(process, account).least += units;
                    }
                }
                (changes, !may_have_run)
            }
            _ => return,
        };
        for (account, units) in changes {
            let view = self.quotas.view(process, account);
            (view.least, view.most) = (view.least + units, view.most + units.max(0));
            if is_charged_late {
                (view.unsent, view.late_total) = (view.unsent + units, view.late_total + units.max(0));
            }
        }
    }

    /// `"local"` goes on from the last count that the process saw.
    fn judge_local_count(&mut self, answer: &Answer, costs: &[(Account, i64)], name: &str) {
        let record = &self.records[answer.ticket];
        for &(account, cost) in costs {
            let (view, place) = (self.quotas.view(record.process, account), account.0.place);
            let max = record.request.terms(place).max as i64;
            require!(13, !answer.yes || view.least + cost <= max, "{name} is admitted at {}", view.least);
            let is_its_refusal = answer.cause == Some(Cause::Rate(place));
            require!(10, !is_its_refusal || view.most + cost > max, "{name} is refused at {}", view.most);
        }
    }

    pub(super) fn balance_quotas(&self, read: &mut impl FnMut(&Request) -> Reading) {
        let (books, is_alive) = (&self.quotas, |process: usize| !self.processes[process].is_dead);
        for ((counter, ends), (count, check)) in &books.counts {
            let claims = check.policy().tiers.iter().map(|_| Default::default()).collect();
            let usage =
                Request { command: Command::Usage { claims, at: Some(*ends - Millis(1)) }, ..check.clone() };
            let Usage::Period(stored) = read(&usage).usage[counter.place] else {
                unreachable!("it is a period")
            };
            require!(
                12,
                stored.count as i64 == *count,
                "Redis counts {} for {count} kept: {counter:x?}",
                stored.count
            );
        }
        for ((process, account), view) in books.views.iter().filter(|((process, _), _)| is_alive(*process)) {
            require!(13, view.unsent == 0, "process {process} has not sent {} to {account:x?}", view.unsent);
        }
        for (what, left) in
            [("lost units", &books.unreported_units), ("thresholds", &books.unreported_thresholds)]
        {
            for (process, left) in left.iter().filter(|(process, _)| is_alive(**process)) {
                require!(13, *left == 0, "process {process} has not reported {left} {what}");
            }
        }
    }
}
