//! The engine's dealings with a ledger. Whoever drives the engine takes each batch there, and brings the answer back.

use super::{Answers, Engine, Now};
use crate::ledger::{LedgerBatch, LedgerReply, LedgerSettings};

impl<A: Answers + 'static> Engine<A> {
    /// It must come before the first request.
    pub fn keep_ledger(&mut self, settings: LedgerSettings) {
        self.cx.accounts.keep_ledger(settings, self.cx.process);
    }

    /// The batch that an `Event::LedgerDue` has announced.
    pub fn ledger_batch(&self) -> Option<&LedgerBatch> {
        self.cx.accounts.ledger_batch()
    }

    /// `None` if the write has failed, or its reply is lost. An exchange must follow.
    pub fn ledger_answered(&mut self, reply: Option<LedgerReply>, now: Now) {
        let cx = &mut self.cx;
        cx.now = now;
        for (request, reading) in cx.accounts.take_ledger_reply(reply, cx.moment(), &mut cx.events) {
            cx.answers.measured(&request, reading.as_ref());
        }
    }

    /// Has all changes written from the next exchange on, as when the store closes. It gives how many batches that takes.
    pub fn hurry_ledger(&mut self) -> usize {
        self.cx.accounts.journal().map_or(0, |journal| journal.hurry())
    }

    /// Whether the deadline must keep the process alive.
    #[inline]
    pub fn has_work_to_await(&mut self) -> bool {
        self.cx.waiters > 0 || self.cx.accounts.journal().is_some_and(|journal| journal.has_untried())
    }
}
