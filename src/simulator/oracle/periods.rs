//! Follows what the servers show of each account: periods never overlap, and a threshold is reported once.
//!
//! Repairs move a period's count, so the oracle takes that count from the replies. `bills` judges it when all is quiet.

use super::counts::{CounterId, TURN, end_of_period};
use super::{Asked, Oracle, Trip};
use crate::account::{PRESENT, PREVIOUS, Snapshot, StoredPeriod};
use crate::calendar::Anchor;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Sender};
use crate::decision::Reading;
use crate::event::Event;
use std::collections::BTreeMap;

/// All that has happened to one account.
#[derive(Default)]
pub struct History {
    /// The commands and the jobs about it, each with the account's tier in that request.
    pub commands: Vec<(usize, usize)>,
    pub jobs: Vec<(usize, usize)>,
    /// How many jobs had run, on all servers, at each loss of its data.
    pub losses: Vec<usize>,
    /// Some request had another anchor than the usual one.
    pub has_other_anchors: bool,
    /// A fault, a reset, a job or another anchor may have made a process count otherwise than Redis does.
    is_disturbed: bool,
    /// The latest job that settles.
    settled_by: usize,
    /// Since the last loss: the latest version, and the present period of the last write. A read may show one that is not stored.
    version: Option<u64>,
    written: Option<StoredPeriod>,
    reports: Vec<Report>,
}

impl History {
    /// False for a period that only a read has shown.
    pub fn has_stored(&self, present: &StoredPeriod) -> bool {
        self.written.is_none_or(|written| written.starts == present.starts)
    }
}

/// A call of the hook.
struct Report {
    process: usize,
    at: Micros,
    threshold: u64,
    max: u64,
    ends: i64,
    /// The hook is called only if the ledger grants this.
    claim: Option<u64>,
}

pub type Accounts = BTreeMap<CounterId, History>;

/// A run meets two periods of an account: 0 is the one before the turn, and 1 the one after.
pub fn era_of(period: &StoredPeriod) -> usize {
    usize::from(period.starts >= TURN.0 as i64)
}

impl Trip {
    /// The account as the server showed it, if the job has run.
    pub(super) fn shown(&self, tier: usize) -> Option<&Snapshot> {
        self.ran.as_ref()?.accounts.iter().find(|(place, _)| *place == tier).map(|(_, shown)| shown)
    }
}

impl Oracle {
    /// For the log: the accounts as the server showed them, if the job has run.
    pub fn describe_accounts(&self, job: usize) -> String {
        let describe = |(_, shown): &(usize, Snapshot)| {
            let Snapshot { birth, version, own, marks, .. } = shown;
            let periods =
                shown.periods.map(|StoredPeriod { starts, ends, count, floor, reset_at, .. }| {
                    let [starts, ends] = [starts, ends].map(|time| time - TURN.0 as i64);
                    format!(
                        "{starts}..{ends} has {}/{} floor {floor} reset {reset_at}",
                        count.units, count.reserved
                    )
                });
            let totals = own.totals.map(|total| (total.units, total.reserved));
            format!(" [birth {birth} v{version} {periods:?} own {totals:?} epoch {} {marks:?}]", own.epoch)
        };
        self.jobs[job].ran.iter().flat_map(|ran| &ran.accounts).map(describe).collect()
    }

    pub(super) fn account_asked(&mut self, ticket: usize) {
        let Asked { request, reached, .. } = &self.commands[ticket];
        for tier in request.periods() {
            let history = self.accounts.entry(reached.tiers[tier]).or_default();
            history.commands.push((ticket, tier));
            history.has_other_anchors |= request
                .quota(tier)
                .is_some_and(|quota| quota.calendar.anchor != Anchor::Instant(TURN.0 as i64));
            history.is_disturbed |= history.has_other_anchors
                || request.job.is_some()
                || matches!(request.command, Command::Reset(_)) && request.resets(tier);
        }
    }

    pub(super) fn account_submitted(&mut self, number: usize) {
        let Trip { process, request, reached, .. } = &self.jobs[number];
        for tier in request.periods().filter(|&tier| request.reaches_account(tier)) {
            // The refund of a waiter who has left counts in an outage at once, as a caller's does.
            if request.sender == Sender::Engine && request.update(tier).is_some_and(|it| it.units() < 0) {
                self.outages[*process].counts.edit(reached.tiers[tier]).set_period(self.now.millis(), 0);
            }
            let history = self.accounts.entry(reached.tiers[tier]).or_default();
            history.jobs.push((number, tier));
            if let Command::Settle(_) = request.command {
                history.settled_by = number;
            }
        }
    }

    /// Whether the counter is a period whose figures a process may rightly give otherwise than Redis has shown them.
    pub(super) fn is_disturbed(&self, counter: CounterId) -> bool {
        self.accounts.get(&counter).is_some_and(|history| history.is_disturbed)
    }

    pub(super) fn has_disturbed_period(&self, ticket: usize) -> bool {
        self.commands[ticket].reached.tiers.iter().any(|&counter| self.is_disturbed(counter))
    }

    /// Takes each period's count as the reply shows it, or as it was before the reply's `admission`.
    pub(super) fn follow_accounts(&mut self, number: usize, reading: &Reading, is_before_admission: bool) {
        let Trip { request, reached, .. } = &self.jobs[number];
        for (tier, shown) in reading.accounts.iter().flat_map(|accounts| accounts.iter()) {
            let (present, cost) = (shown.periods[PRESENT], || request.terms(*tier).cost);
            let used = match is_before_admission {
                // A job that was charged before needs no room.
                true if request.job.is_some() => 0,
                true => present.used().saturating_sub(cost()),
                false => present.used(),
            };
            self.counts.edit(reached.tiers[*tier]).set_period(Millis(present.ends as u64), used);
        }
    }

    /// The present period holds the present, and starts where the one before ends. Only its end or an upgrade begins another.
    pub(super) fn judge_bounds(&mut self, number: usize, reading: &Reading) {
        let (Trip { request, reached, .. }, now) = (&self.jobs[number], reading.at.0 as i64);
        for (tier, shown) in reading.accounts.iter().flat_map(|accounts| accounts.iter()) {
            let (present, previous) = (shown.periods[PRESENT], shown.periods[PREVIOUS]);
            let is_in_order = previous.starts < previous.ends
                && previous.ends == present.starts
                && (present.starts..present.ends).contains(&now);
            require!(22, is_in_order, "job {number} is shown {:?} at {now}", shown.periods);
            let History { version, written, .. } = self.accounts.entry(reached.tiers[*tier]).or_default();
            // A repair or a ledger brings back the bounds from before a loss.
            let mut offers = request.update(*tier).into_iter().flat_map(|update| &update.offers);
            let follows_ledger = request.update(*tier).is_some_and(|update| update.ledger_count.is_some());
            if let Some(last) =
                written.filter(|_| !follows_ledger && offers.all(|offer| offer.birth == shown.birth))
            {
                let is_over = now >= last.ends || request.span(*tier, now).is_given;
                let follows = last.starts == present.starts || is_over && last.starts == previous.starts;
                require!(22, follows, "job {number} is shown {present:?} after {last:?}");
            }
            if version.replace(shown.version).is_some_and(|last| shown.version > last) {
                *written = Some(present);
            }
        }
    }

    /// `"local"` goes on from the last count that the process saw. The oracle keeps the least that this can be.
    pub(super) fn account_finished(&mut self, number: usize) {
        let (job @ Trip { process, request, reached, .. }, now) = (&self.jobs[number], self.now.millis());
        for tier in request.periods() {
            let counter = reached.tiers[tier];
            let history = self.accounts.entry(counter).or_default();
            // After its slot has moved, a reply may overtake earlier ones, whose admissions the process then knows nothing of.
            let is_overtaken = |&(earlier, _): &(usize, usize)| {
                let Trip { process: own, outcome, ran, .. } = &self.jobs[earlier];
                earlier < number && own == process && outcome.is_none() && ran.is_some()
            };
            history.is_disturbed =
                history.is_disturbed || job.outcome != Some(Ok(())) || history.jobs.iter().any(is_overtaken);
            if request.update(tier).is_some_and(|update| update.may_lower_count()) {
                self.knowledge.forget_refusal(*process, counter);
            }
            if let Some(shown) = job.shown(tier).filter(|_| job.outcome == Some(Ok(()))) {
                let (present, ends) = (shown.periods[PRESENT], end_of_period(now));
                // A process keeps nothing of a client that it has only read the usage of.
                let is_sure = !history.is_disturbed
                    && history.settled_by <= number
                    && present.ends == ends.0 as i64
                    && !matches!(request.command, Command::Usage { .. });
                self.outages[*process]
                    .counts
                    .edit(counter)
                    .set_period(ends, present.used() * u64::from(is_sure));
            }
        }
    }

    pub(super) fn account_lost(&mut self, number: usize) {
        let Trip { request, reached, .. } = &self.jobs[number];
        for tier in request.periods() {
            let history = self.accounts.entry(reached.tiers[tier]).or_default();
            (history.is_disturbed, history.version, history.written) = (true, None, None);
            history.losses.push(self.runs);
            history.losses.dedup();
        }
    }

    pub(super) fn threshold_reported(&mut self, process: usize, event: &Event) {
        require!(24, !matches!(event, Event::LedgerBypassed), "a process is said to have no ledger");
        if let &Event::Claim { claim, is_granted: true } = event {
            self.granted.insert(claim);
        }
        let &Event::Threshold { ticket, tier, threshold, limit: max, ends, claim, .. } = event else {
            return;
        };
        let Asked { request, reached, .. } = &self.commands[ticket as usize];
        let threshold = request.policy().tiers[tier].thresholds[threshold];
        let report = Report { process, at: self.now, threshold, max, ends, claim };
        self.accounts.entry(reached.tiers[tier]).or_default().reports.push(report);
    }

    /// While Redis keeps its data, a threshold is reported again only for a higher `max`. Each that Redis has down as taken was
    /// reported, unless its process has died.
    pub(super) fn judge_thresholds(&self, history: &History, stored: &Snapshot) {
        if !history.losses.is_empty() {
            return;
        }
        let era = |report: &Report| {
            let mut replies = history.jobs.iter().filter_map(|&(number, tier)| {
                let job = &self.jobs[number];
                job.shown(tier).filter(|_| (job.process, job.finished_at) == (report.process, report.at))
            });
            let shown = replies.find(|shown| shown.periods[PRESENT].ends == report.ends);
            era_of(&shown.expect("invariant 23: a threshold is reported with no reply").periods[PRESENT])
        };
        let mut reported = Vec::new();
        for report in
            history.reports.iter().filter(|it| it.claim.is_none_or(|claim| self.granted.contains(&claim)))
        {
            let each = (era(report), report.threshold, report.max);
            require!(23, !reported.contains(&each), "{each:?} is reported twice");
            reported.push(each);
        }
        for mark in &stored.marks {
            let is_dead =
                (mark.writer as usize >> 40).checked_sub(1).is_some_and(|of| self.processes[of].is_dead);
            let is_reported =
                reported.contains(&(era_of(&stored.periods[PRESENT]), mark.threshold, mark.max));
            // A ledger grants no claim for a lower `max` than one that it has.
            // Nor does it for a period that has had one, by bounds of its own.
            let is_passed = self.has_ledger
                && (stored.marks.iter().any(|other| other.covers(mark.threshold, mark.max + 1))
                    || self.may_differ_in_bounds(history)
                        && reported.iter().any(|it| it.1 == mark.threshold));
            require!(23, is_reported || is_dead || is_passed, "{mark:?} is never reported");
        }
    }
}
