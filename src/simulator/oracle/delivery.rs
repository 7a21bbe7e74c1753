//! Each command is answered once and in time, nothing that may have run is sent again, and calls keep their order.

use super::{Answered, ByCounter, Manner, Oracle, SLOP, Trip};
use crate::clock::Micros;
use crate::command::{Command, Sender};
use crate::decision::{Cause, Source};
use crate::simulator::ledger_link::LONGEST_WRITE;
use crate::store::Failure;
use crate::store::redis::job::Status;
use std::collections::BTreeSet;

/// The most trips that a call can wait for while the rules are stale: guarded checks, a read that began too long ago, and
/// its own. A read takes a version, a list and perhaps a write-back.
const TRIPS_FOR_RULES: u64 = 7;
const REVIEWED_EVERY: Micros = Micros(50_000);

#[derive(Default)]
pub struct Delivery {
    /// Every command before this ticket is answered, or is in `open`.
    reviewed: usize,
    open: BTreeSet<usize>,
    reviewed_at: Micros,
    /// The latest ticket that a server has run, and the latest of a reset or a block.
    latest: ByCounter<(usize, usize)>,
}

impl Oracle {
    pub(super) fn due_while_held(&self, manner: Manner) -> Micros {
        let patience = if let Manner::Wait(timeout) = manner { timeout } else { Micros::ZERO };
        (self.now + self.timeout * (TRIPS_FOR_RULES + 2) + SLOP).saturating_add(patience)
    }

    /// A call starts at once, or else in its turn when the process has learnt whether the rules have changed.
    pub(super) fn judge_start(&mut self, ticket: usize) {
        let command = &self.commands[ticket];
        let is_prompt = command.asked_at == self.now || self.has_just_read_rules(command.process);
        require!(1, is_prompt, "{} is held with no read to wait for", self.describe(ticket));
        let latest = self.processes[command.process].started;
        require!(16, latest <= ticket, "{} starts after {latest}", self.describe(ticket));
        // Guarded checks of different limiters may come back in any order.
        if command.job.is_none() {
            self.processes[command.process].started = ticket;
        }
        let command = &mut self.commands[ticket];
        command.started_at = Some(self.now);
        // A release waits for its hold's renewal, if that is in flight.
        let trips = if command.request.command == Command::Release { 2 } else { 1 };
        if !command.is_waiter() {
            // `usage` also waits for the ledger: for a write that is on its way, and then for its own.
            let writes = if self.has_ledger && matches!(command.request.command, Command::Usage { .. }) {
                2
            } else {
                0
            };
            command.due = self.now + self.timeout * trips + LONGEST_WRITE * writes + SLOP;
        }
    }

    /// A stall moves the deadlines of its process.
    pub fn stalled(&mut self, process: usize, span: Micros) {
        self.review_open();
        for &ticket in &self.delivery.open {
            let command = &mut self.commands[ticket];
            command.due = command.due.saturating_add(span * u64::from(command.process == process));
        }
        self.processes[process].awake_at = self.now + span;
        self.rules.longest_stall = self.rules.longest_stall.max(span);
        self.waiters.stalled(process, span);
        self.holds.stalled(process, span);
    }

    /// A waiter has one job at a time. A check goes again if it came back for its old rules or its old stamp, or was refused while its process held
    /// a share that has now gone back. No other command has a second job.
    pub(super) fn link(&mut self, ticket: usize, job: usize, was_sent_back: bool) {
        let (earlier, command) = (self.job_of(ticket), &self.commands[ticket]);
        let goes_again = was_sent_back
            || self.was_admitted(ticket) == Some(false)
                && earlier.is_some_and(|earlier| earlier.finished_at == self.now)
                && self.shares.has_just_returned(&self.jobs[job], self.now);
        let is_due = earlier.is_none_or(|earlier| match earlier.outcome {
            None => false,
            Some(outcome) => command.is_waiter() || goes_again || outcome == Err(Failure::OldRules),
        });
        require!(2, is_due, "{} is submitted again", self.describe(ticket));
        if let Some(earlier) = command.job.filter(|_| was_sent_back && command.is_waiter()) {
            self.try_goes_again(earlier, job);
        }
        let command = &mut self.commands[ticket];
        command.job = Some(job);
        if goes_again {
            command.due = command.due.max(self.now + self.timeout + SLOP);
        }
        if command.is_waiter() {
            self.waiter_tried(ticket, goes_again);
        }
    }

    pub fn sent(&mut self, number: usize) {
        let job = &mut self.jobs[number];
        require!(2, !job.may_have_run, "job {number} is sent again");
        (job.may_have_run, job.sent) = (true, job.sent.saturating_add(1));
    }

    pub fn replied(&mut self, job: usize, status: &Status) {
        self.jobs[job].may_have_run = matches!(status, Status::Done(_) | Status::Failed);
    }

    /// One process's calls on a counter run in the order in which they were made. A later call may overtake one that is sent again
    /// or was given up, and any but a reset or a block may overtake a check that is queued behind a flood.
    pub(super) fn require_order(&mut self, number: usize) {
        let job @ Trip { process, request, .. } = &self.jobs[number];
        let Some(ticket) = job.command.filter(|&ticket| !self.commands[ticket].is_waiter()) else { return };
        let started_at = self.commands[ticket].started_at;
        let is_repeated = job.sent > 1 || started_at.is_some_and(|at| at < job.submitted_at);
        let is_free = is_repeated || job.outcome.is_some() || request.command == Command::Release;
        let is_queued =
            request.command.is_check() && self.outages[*process].had_backlog_since(job.submitted_at);
        let is_barrier = matches!(request.command, Command::Reset(_) | Command::Block { .. });
        for counter in job.reached.all() {
            let (any, barrier) = self.delivery.latest.entry((*process, counter)).or_default();
            let later = if is_queued { *barrier } else { *any };
            require!(16, is_free || later <= ticket, "job {number} for {ticket} runs after {later}");
            (*any, *barrier) = (ticket.max(*any), if is_barrier { ticket.max(*barrier) } else { *barrier });
        }
    }

    pub(super) fn judge_delivery(&mut self, answer @ &Answered { ticket, source, .. }: &Answered) {
        let earlier = self.commands[ticket].answer.replace(answer.clone());
        let command = &self.commands[ticket];
        require!(1, earlier.is_none(), "{} is answered twice", self.describe(ticket));
        require!(1, self.now <= command.due, "{} is answered late", self.describe(ticket));
        let must_count = self.counts_from.is_some_and(|from| command.asked_at >= from);
        let is_uncounted = matches!(source, Some(Source::Outage | Source::Overload))
            && answer.cause != Some(Cause::LineFull);
        require!(6, !(must_count && is_uncounted), "{} is not counted", self.describe(ticket));
    }

    /// An exempt check has a job too, which charges its periods.
    pub(super) fn is_exempt(&self, ticket: usize) -> bool {
        self.job_of(ticket).is_some_and(|job| job.request.sender == Sender::Exemption)
    }

    fn review_open(&mut self) {
        let is_open = |ticket: &usize| {
            let command = &self.commands[*ticket];
            command.answer.is_none() && !self.processes[command.process].is_dead
        };
        self.delivery.open.retain(is_open);
        self.delivery.open.extend((self.delivery.reviewed..self.commands.len()).filter(is_open));
        (self.delivery.reviewed, self.delivery.reviewed_at) = (self.commands.len(), self.now);
    }

    /// Time has passed.
    pub fn tick(&mut self) {
        if self.now >= self.delivery.reviewed_at + REVIEWED_EVERY {
            self.is_all_answered();
        }
    }

    /// It requires that no answer is overdue.
    pub fn is_all_answered(&mut self) -> bool {
        self.review_open();
        self.require_lines_to_move();
        if let Some(&ticket) = self.delivery.open.iter().find(|&&ticket| self.commands[ticket].due < self.now)
        {
            self.command(ticket);
            require!(1, false, "{} has no answer", self.describe(ticket));
        }
        self.delivery.open.is_empty()
    }
}
