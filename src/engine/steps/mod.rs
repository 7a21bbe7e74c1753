//! How a record takes each request, reply and timer. It acts only on its [`Context`], where it leaves answers, requests for the
//! store, and timers.

mod changes;
mod checks;
mod leases;
mod locks;
mod waiting;

use super::context::Context;
use super::record::Record;
use crate::command::{Command, Reply, Request, Sender};
use crate::store::Finished;

impl Record {
    /// Takes a caller's request, or a waiter's try.
    pub fn submit(&mut self, request: &mut Request, cx: &mut Context) {
        match request.command {
            Command::Peek(_) if request.sender == Sender::Caller => cx.outbox.push_back(request.clone()),
            Command::Usage { .. } => cx.outbox.push_back(request.clone()),
            Command::Acquire(..) | Command::Peek(_) => {
                if self.check(request, cx) {
                    cx.outbox.push_back(request.clone());
                }
            }
            Command::Release if self.holds.has(request.hold) => {
                self.holds.let_go(request.clone(), cx);
                self.wake(request, cx);
            }
            Command::Release => cx.answer_change(request, false),
            _ => self.change(request.clone(), cx),
        }
    }

    /// Takes the store's reply, or its failure.
    #[inline]
    pub fn receive(&mut self, finished: &Finished, cx: &mut Context) {
        match finished.request.command {
            Command::Acquire(..) | Command::Peek(_) | Command::Lock(_) => self.checked(finished, cx),
            Command::Block { .. } | Command::Settle(_) | Command::Reset(_) => self.changed(finished, cx),
            Command::Usage { .. } => {
                let reading =
                    if let Ok(Reply::Peek { reading, .. }) = finished.outcome { Some(reading) } else { None };
                match reading.filter(|_| finished.request.ledger_client.is_some()) {
                    None => cx.answers.measured(finished.request, reading),
                    Some(reading) if cx.accounts.await_ledger(finished.request, reading, cx.moment()) => {}
                    Some(_) => cx.answers.measured(finished.request, None),
                }
            }
            Command::Renew => {
                if self.holds.renewed(finished, cx) {
                    self.wake(finished.request, cx);
                }
            }
            Command::Release => self.holds.released(finished, cx),
            Command::Share { .. } => self.take_share(finished, cx),
            Command::Place(_) => {}
        }
    }

    pub fn clear(&mut self, cx: &mut Context) {
        self.end_lease(cx);
        if let Some(line) = &mut self.line {
            line.wake(line.queues.keys().copied().collect::<Vec<_>>(), cx);
        }
    }
}
