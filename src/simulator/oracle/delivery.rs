//! Each command is answered once and in time, and nothing that may have run is sent again.

use super::{Answer, Kind, Oracle, Record};
use crate::clock::Micros;
use crate::decision::Cause;
use crate::decision::Source;
use crate::store::redis::job::Status;

impl Oracle {
    /// A stall moves the deadlines of its process.
    pub fn stalled(&mut self, process: usize, span: Micros) {
        for ticket in self
            .waiting()
            .filter(|ticket| *ticket < self.oldest)
            .chain(self.oldest..self.records.len())
            .collect::<Vec<_>>()
        {
            let record = &mut self.records[ticket];
            record.due =
                record.due.saturating_add(if record.process == process { span } else { Micros::ZERO });
        }
        self.processes[process].awake_at = self.now + span;
        self.waiters.stalled(process, span);
        self.holds.stalled(process, span);
    }

    /// A waiter has one job at a time. A check that was refused while its process held a share goes again once that is
    /// returned, with a new deadline. No other command has a second job.
    pub(super) fn link(&mut self, ticket: usize, job: usize) {
        let (next, record) = (self.records.len(), &mut self.records[ticket]);
        let (earlier, is_waiter) = (record.job.replace(job), matches!(record.kind, Kind::Wait(_)));
        let earlier = earlier.map(|earlier| &self.jobs[earlier]);
        let goes_again = record.request.limiter.leases
            && record.admitted == Some(false)
            && earlier.is_some_and(|earlier| earlier.finished_at == self.now);
        let is_due = earlier.is_none_or(|earlier| (is_waiter || goes_again) && earlier.outcome.is_some());
        if goes_again {
            record.due = record.due.max(self.now + self.timeout);
        }
        if is_waiter && record.request.quotas.is_none() {
            record.precedes = next;
            self.waiter_tried(ticket, goes_again);
        }
        require!(2, is_due, "{} is submitted again", self.describe(ticket));
    }

    pub fn sent(&mut self, job: usize) {
        require!(2, !self.jobs[job].may_have_run, "job {job} is sent again");
        (self.jobs[job].may_have_run, self.jobs[job].was_sent) = (true, true);
    }

    pub fn replied(&mut self, job: usize, verdict: &Status) {
        self.jobs[job].may_have_run = matches!(verdict, Status::Done(_) | Status::Failed);
    }

    pub(super) fn judge_delivery(&mut self, answer @ &Answer { ticket, source, .. }: &Answer) {
        let earlier = self.records[ticket].answer.replace(answer.clone());
        let record = &self.records[ticket];
        require!(1, earlier.is_none(), "{} is answered twice", self.describe(ticket));
        require!(1, self.now <= record.due, "{} is answered late", self.describe(ticket));
        let must_count = self.counts_from.is_some_and(|from| record.asked_at >= from);
        let is_uncounted = matches!(source, Some(Source::Outage | Source::Late | Source::Overload))
            && answer.cause != Some(Cause::LineFull);
        require!(6, !(must_count && is_uncounted), "{} is not counted", self.describe(ticket));
    }

    /// True if all are answered.
    pub fn none_is_overdue(&mut self) -> bool {
        self.require_lines_to_move();
        let is_done = |record: &&Record| {
            record.answer.is_some()
                || matches!(record.kind, Kind::Wait(_)) && record.request.quotas.is_none() && !self.is_witness
                || self.processes[record.process].is_dead
        };
        self.oldest += self.records[self.oldest..].iter().take_while(is_done).count();
        let Some(record) = self.records.get(self.oldest) else { return self.waiters.is_empty() };
        require!(1, self.now <= record.due, "{} has no answer", self.describe(self.oldest));
        false
    }
}
