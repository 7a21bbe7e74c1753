//! Each command is answered once and in time, and nothing that may have run is sent again.

use super::{Answer, Oracle};
use crate::clock::Micros;
use crate::engine::Source;
use crate::store::redis::job::Verdict;

impl Oracle {
    /// A stall moves the deadlines of its process.
    pub fn stalled(&mut self, process: usize, span: Micros) {
        let records = self.records[self.oldest..].iter_mut();
        records.filter(|record| record.process == process).for_each(|record| record.due += span);
    }

    pub(super) fn link(&mut self, ticket: usize, job: usize) {
        let earlier = self.records[ticket].job.replace(job);
        require!(2, earlier.is_none(), "{} is submitted again", self.describe(ticket));
    }

    pub fn sent(&mut self, job: usize) {
        require!(2, !self.jobs[job].may_have_run, "job {job} is sent again");
        (self.jobs[job].may_have_run, self.jobs[job].sent_at) = (true, self.now);
    }

    pub fn replied(&mut self, job: usize, verdict: &Verdict) {
        self.jobs[job].may_have_run = matches!(verdict, Verdict::Done(_) | Verdict::Failed);
    }

    pub(super) fn judge_delivery(&mut self, &Answer { ticket, source, .. }: &Answer) {
        let earlier = self.records[ticket].answered.replace((self.now, source));
        let record = &self.records[ticket];
        require!(1, earlier.is_none(), "{} is answered twice", self.describe(ticket));
        require!(1, self.now <= record.due, "{} is answered late", self.describe(ticket));
        let must_count = self.counts_from.is_some_and(|from| record.asked_at >= from);
        let is_uncounted = matches!(source, Some(Source::Outage | Source::Overload));
        require!(6, !(must_count && is_uncounted), "{} is not counted", self.describe(ticket));
    }

    /// True if all are answered.
    pub fn none_is_overdue(&mut self) -> bool {
        let answered = self.records[self.oldest..].iter().take_while(|record| record.answered.is_some());
        self.oldest += answered.count();
        let Some(record) = self.records.get(self.oldest) else { return true };
        require!(1, self.now <= record.due, "{} has no answer", self.describe(self.oldest));
        false
    }
}
