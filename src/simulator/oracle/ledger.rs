//! When all is quiet, the ledger holds what callers were answered, whatever Redis has lost. And Redis has followed it.

use super::bills::{Work, has_purpose};
use super::counts::TURN;
use super::periods::History;
use super::{Oracle, SECOND, SLOP};
use crate::account::{PRESENT, Snapshot};
use crate::clock::Micros;
use crate::command::{Command, Purpose};
use crate::decision::Source;
use crate::key::Subject;
use crate::ledger::{AccountName, LedgerClient};
use crate::simulator::ledger_link::{USUAL_WRITE, ledger_settings};
use crate::simulator::postgres::{LedgerTables, TotalRow};

impl Oracle {
    /// What a process that dies now had answered before this time is in the ledger. That is all but its last second.
    pub(super) fn written_before(&self, process: usize) -> Micros {
        let before = self.now - SECOND - USUAL_WRITE * 10 - SLOP;
        let is_undisturbed =
            self.ledger_delayed_until.max(self.processes[process].awake_at) + SECOND < before;
        if is_undisturbed { before } else { Micros::ZERO }
    }

    /// After a loss or in an outage, the bounds come from a request's own anchor. The ledger keeps those that it got first.
    pub(super) fn may_differ_in_bounds(&self, history: &History) -> bool {
        let has_failed = |&(job, _): &(usize, usize)| self.jobs[job].outcome != Some(Ok(()));
        history.has_other_anchors && (!history.losses.is_empty() || history.jobs.iter().any(has_failed))
    }

    /// Whether its admission went by bounds that the ledger may not have. Its settlement may then find the other period.
    fn may_be_settled_apart(&self, history: &History, work: &Work) -> bool {
        let admission = &self.commands[work.tickets[0]];
        let is_guessed = admission.answer.as_ref().is_none_or(|it| it.source != Some(Source::Store));
        work.tickets.len() > 1
            && admission.request.job.is_none()
            && (is_guessed || !history.losses.is_empty())
    }

    /// The least and the most that the ledger may have of one piece of work.
    fn cost_in_ledger(&self, history: &History, work: &Work) -> (i64, i64) {
        let is_written = |&ticket: &usize| {
            let (command, vitals) = (&self.commands[ticket], &self.processes[self.commands[ticket].process]);
            !vitals.is_dead || command.answer.as_ref().is_some_and(|it| it.given_at < vitals.written_before)
        };
        let mut cost =
            if work.tickets.iter().all(is_written) { (work.least, work.most) } else { (0, work.peak) };
        for (job, tier, ran, shown) in self.runs_of(history) {
            if !matches!(job.request.command, Command::Reset(_)) {
                continue;
            }
            let reset_at = shown.periods[PRESENT].reset_at;
            let has_seen_it = |&ticket: &usize| {
                let shown =
                    self.confirmation(ticket).and_then(|job| job.ran.as_ref()).map(|ran| &ran.accounts);
                let of_account =
                    |(place, _): &&(usize, Snapshot)| history.commands.contains(&(ticket, *place));
                let seen = shown.into_iter().flatten().find(of_account);
                seen.is_some_and(|(_, shown)| shown.periods.iter().any(|period| period.reset_at >= reset_at))
            };
            let era =
                usize::from(job.shown(tier).is_some_and(|it| it.periods[PRESENT].starts >= TURN.0 as i64));
            // If Redis loses a reset, a process that never saw it writes the work from before and after it as one figure.
            let stands =
                job.outcome == Some(Ok(())) && !self.processes[job.process].is_dead && !ran.is_lost_alone;
            if stands && work.confirmed < ran.order && work.eras == [era == 0, era == 1] {
                return (0, 0);
            }
            // Work that crosses a reset, or that Redis did not show it to, may be wiped or not. Its refund may be taken from other work.
            if work.eras[era] && !work.tickets.iter().all(has_seen_it) {
                cost = (cost.0.min(work.least - work.peak), work.peak);
            }
        }
        cost
    }

    pub(super) fn account_key(&self, history: &History) -> String {
        let (ticket, tier) = history.commands[0];
        let request = &self.commands[ticket].request;
        let client = LedgerClient::new(Subject::Stored(&request.client), false);
        let part = request.part(tier).map(|part| &part.text[..]);
        AccountName::new(&ledger_settings(), (&request.limiter.scope, tier), &client, part).account
    }

    /// True if Redis has its present period from the ledger, so that its own bill says nothing.
    pub(super) fn judge_ledger(&self, history: &History, stored: &Snapshot, tables: &LedgerTables) -> bool {
        let (rows, now) = (tables.periods(&self.account_key(history)), self.time().0 as i64);
        let is_in_order =
            rows.iter().all(|row| row.starts < row.ends) && rows.is_sorted_by(|a, b| a.ends <= b.starts);
        require!(22, is_in_order, "the ledger has {rows:?}");
        let (works, may_differ) = (self.works_of(history), self.may_differ_in_bounds(history));
        let restores = history.jobs.iter().map(|&(job, tier)| (&self.jobs[job].request, tier));
        let restored = restores
            .filter(|(request, _)| has_purpose(request, Purpose::Restore))
            .filter_map(|(request, tier)| Some(request.update(tier)?.restore?.1 as i64))
            .max();
        for eras in [&[0][..], &[1], &[0, 1]] {
            let is_in = |row: &&&TotalRow| eras.contains(&usize::from(row.starts >= TURN.0 as i64));
            let held: i64 = rows.iter().filter(is_in).map(|row| row.used).sum();
            let (mut least, mut most) = (0, restored.unwrap_or(0) * eras.len() as i64);
            for work in &works {
                let (mut low, mut high) = self.cost_in_ledger(history, work);
                if may_differ && eras.len() == 1 && self.may_be_settled_apart(history, work) {
                    (low, high) = (low.min(work.least - work.peak), high.max(work.peak));
                }
                let is_sure = (0..2).all(|era| !work.eras[era] || eras.contains(&era));
                let is_possible = eras.iter().any(|&era| work.eras[era]);
                least += if is_sure { low } else { low.min(0) * i64::from(is_possible) };
                most += high * i64::from(is_possible);
            }
            require!(
                24,
                (least..=most).contains(&held),
                "the ledger has {held} for periods {eras:?}, and not {least} to {most}: {rows:?}"
            );
        }
        // The settlement of work that crosses a reset may be wiped without its reservation, which then lapses within a day.
        let has_reset =
            self.runs_of(history).any(|(job, ..)| matches!(job.request.command, Command::Reset(_)));
        let is_closed = rows.iter().all(|row| row.reserved(now) == 0);
        require!(
            24,
            is_closed || has_reset || may_differ || works.iter().any(|work| work.has_died),
            "a reservation stays open: {rows:?}"
        );
        let present = stored.periods[PRESENT];
        let settled =
            rows.last().filter(|row| row.ends > now).map_or(0, |row| row.used.max(0) - row.reserved(now));
        let follows =
            present.settled().max(0) == settled || present.settled() > settled && present.put_back() <= 0;
        // The last read may itself have an anchor that begins another period.
        let has_same_bounds = history.has_stored(&present)
            && rows.last().is_some_and(|row| (row.starts, row.ends) == (present.starts, present.ends));
        require!(
            25,
            follows || history.has_other_anchors && !has_same_bounds,
            "Redis has {present:?}, and the ledger {rows:?}"
        );
        // After a loss, Redis may have taken a count from the ledger under bounds that an upgrade has cut short since.
        let is_cut_short = rows.iter().any(|row| row.starts == present.starts && row.ends < present.ends);
        present.settled() == settled
            || is_cut_short
                && present.restored != 0
                && history.has_other_anchors
                && !history.losses.is_empty()
    }
}
