//! All that this process knows of one key, and the tables that keep it.

use super::checks::Provisional;
use super::context::{Context, Timer};
use super::holds::Holds;
use super::leases::Lease;
use super::line::Line;
use super::quotas::Late;
use super::refusals::Remembered;
use crate::clock::Millis;
use crate::command::{Command, Reply, Request, Sender};
use crate::key::Id;
use crate::store::Finished;
use crate::table::{Entry, Priority, Table};
use hashbrown::HashTable;

/// Records that only remember a refusal or a reset. About 15 MB when full.
const MOST_IDLE: usize = 50_000;

#[derive(Default)]
pub struct Record {
    /// The last refusal and the last reset, of the whole key and of its parts.
    pub remembered: Remembered,
    pub provisional: Provisional,
    pub lease: Option<Box<Lease>>,
    pub holds: Holds,
    pub line: Option<Box<Line>>,
    pub late: Late,
}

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
            Command::Release => self.release(request, cx),
            _ => self.change(request.clone(), cx),
        }
    }

    /// Takes the store's reply, or its failure.
    #[inline]
    pub fn receive(&mut self, finished: &Finished, cx: &mut Context) {
        match finished.request.command {
            Command::Acquire(..) | Command::Peek(_) => self.checked(finished, cx),
            Command::Block { .. } | Command::Settle(_) | Command::Reset(_) => self.changed(finished, cx),
            Command::Usage { .. } => {
                let reading =
                    if let Ok(Reply::Peek { reading, .. }) = finished.outcome { Some(reading) } else { None };
                reading.inspect(|reading| self.take_counts(finished.request, reading, cx));
                cx.answers.measured(finished.request, reading);
            }
            Command::Renew => self.renewed(finished, cx),
            Command::Release => self.holds.released(finished, cx),
            Command::Share { .. } => self.take_share(finished, cx),
            Command::Place(_) | Command::Errand(_) => {}
        }
    }

    pub fn on_timer(&mut self, timer: Timer, cx: &mut Context) {
        match timer {
            Timer::Queue(queue) => self.serve(queue, cx),
            Timer::Hold(hold) => self.holds.send(hold, cx),
            Timer::Lease => self.review_lease(cx),
            Timer::Late => cx.backlog.try_one(),
            Timer::Rules | Timer::Charges => {}
        }
    }

    pub fn clear(&mut self, cx: &mut Context) {
        self.remembered.forget();
        self.late.forget(None, Millis::ZERO);
        self.end_lease(cx);
        if let Some(line) = &mut self.line {
            line.wake(line.queues.keys().copied().collect::<Vec<_>>(), cx);
        }
    }

    /// Such a record is never forgotten. Each thing that it can be in use for has a bound of its own.
    #[inline]
    fn is_in_use(&self) -> bool {
        self.lease.is_some()
            || self.line.is_some()
            || !self.holds.is_empty()
            || !self.late.is_empty()
            || !self.provisional.is_empty()
            || self.remembered.changes_in_flight > 0
    }
}

/// `None` only while its record moves to the other table.
impl Entry for Option<Box<Record>> {
    fn expires(&self) -> Millis {
        self.as_ref().map_or(Millis::ZERO, |record| record.remembered.expires())
    }

    fn priority(&self) -> Priority {
        self.as_ref()
            .map_or(Priority::LOWEST, |record| Priority { standing: record.remembered.standing(), used: 0 })
    }
}

pub struct Records {
    /// An id is already a keyed hash, so it is its own hash here.
    in_use: HashTable<(Id, Box<Record>)>,
    idle: Table<Option<Box<Record>>>,
    /// Lent to each key that has no record, since most leave it blank.
    blank: Option<Box<Record>>,
}

impl Records {
    pub fn new() -> Self {
        Self { in_use: HashTable::new(), idle: Table::new(MOST_IDLE), blank: None }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.in_use.is_empty() && self.idle.len() == 0
    }

    /// Runs `work` on the key's record, or on a blank one. A record that has nothing to remember is not kept.
    #[inline]
    pub fn visit<R>(&mut self, id: Id, now: Millis, work: impl FnOnce(&mut Record) -> R) -> R {
        if let Ok(mut found) = self.in_use.find_entry(id, |(other, _)| *other == id) {
            let result = work(&mut found.get_mut().1);
            if !found.get().1.is_in_use() {
                let ((_, record), _) = found.remove();
                self.keep(id, record, now);
            }
            return result;
        }
        let (result, moved) = match self.idle.update_or_return(id, now, work, |idle, work| {
            let result = work(idle.get_or_insert_default());
            (result, idle.take_if(|record| record.is_in_use()))
        }) {
            Ok(done) => done,
            Err(work) => {
                let mut record = self.blank.take().unwrap_or_default();
                let result = work(&mut record);
                if !record.is_in_use() && record.remembered.expires() == Millis::ZERO {
                    self.blank = Some(record);
                    return result;
                }
                (result, Some(record))
            }
        };
        if let Some(record) = moved {
            self.keep(id, record, now);
        }
        result
    }

    fn keep(&mut self, id: Id, record: Box<Record>, now: Millis) {
        if record.is_in_use() {
            self.in_use.insert_unique(id, (id, record), |(id, _)| *id);
        } else if record.remembered.expires() > now {
            self.idle.insert(id, Some(record), now);
        }
    }

    pub fn in_use(&self) -> Vec<Id> {
        self.in_use.iter().map(|(id, _)| *id).collect()
    }

    pub fn forget_idle(&mut self) {
        self.idle = Table::new(MOST_IDLE);
    }

    #[cfg(test)]
    pub fn sizes(&self) -> (usize, usize) {
        (self.in_use.len(), self.idle.len())
    }
}
