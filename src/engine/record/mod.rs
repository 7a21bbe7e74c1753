//! What this process has going on for one client of one policy: waiters, holds, a lease, and charges that may be refunded.
//!
//! These are the state alone. steps/ moves a record on.

pub mod holds;
pub mod lease;
pub mod line;
pub mod queue;
mod turns;

use super::timers::RecordId;
use crate::command::Request;
use crate::key::Id;
use hashbrown::HashTable;
use holds::KeptHolds;
use lease::Lease;
pub use line::{Line, Waiter};

#[derive(Default)]
pub struct Record {
    pub provisional: Provisional,
    pub lease: Option<Box<Lease>>,
    pub holds: KeptHolds,
    pub line: Option<Box<Line>>,
}

/// With `count`, a charge is provisional until its request has ended. Such charges may all be refunded, so a lock
/// starts only once they are confirmed.
#[derive(Default)]
pub struct Provisional {
    pub in_flight: u32,
    pub admitted: u32,
    /// What becomes `lock` if the check that has spent the last of the budget fails. It has that check's serial.
    pub last_attempt: Option<Box<Request>>,
    /// Starts the lock, if the client is still over its rate then.
    pub lock: Option<Box<Request>>,
}

impl Provisional {
    pub fn is_empty(&self) -> bool {
        self.in_flight == 0 && self.admitted == 0
    }
}

impl Record {
    /// Each thing that it can be in use for has a bound of its own.
    #[inline]
    fn is_in_use(&self) -> bool {
        self.lease.is_some() || self.line.is_some() || !self.holds.is_empty() || !self.provisional.is_empty()
    }
}

/// The records that are in use.
#[derive(Default)]
pub struct Records {
    /// A client's id is already a keyed hash, so it is the hash here. That puts a client's records side by side.
    table: HashTable<(RecordId, Box<Record>)>,
    /// Lent to each key that has no record, since most leave it blank.
    blank: Option<Box<Record>>,
}

impl Records {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Runs `work` on the key's record, or on a blank one.
    #[inline]
    pub fn visit<R>(&mut self, id: RecordId, work: impl FnOnce(&mut Record) -> R) -> R {
        if let Ok(mut found) = self.table.find_entry(id.client, |(other, _)| *other == id) {
            let result = work(&mut found.get_mut().1);
            if !found.get().1.is_in_use() {
                found.remove();
            }
            return result;
        }
        let result = work(self.blank.get_or_insert_default());
        if let Some(record) = self.blank.take_if(|record| record.is_in_use()) {
            self.table.insert_unique(id.client, (id, record), |(id, _)| id.client);
        }
        result
    }

    pub fn ids(&self) -> impl Iterator<Item = RecordId> {
        self.table.iter().map(|(id, _)| *id)
    }

    pub fn of_client(&self, client: Id) -> impl Iterator<Item = RecordId> {
        self.table.iter_hash(client).map(|(id, _)| *id).filter(move |id| id.client == client)
    }
}
