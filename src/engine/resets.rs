//! Remembers resets. A settlement gives back nothing that one has wiped, since that would free someone else's charge.

use crate::clock::Millis;
use crate::command::{Command, Request};
use crate::table::{Entry, Table};

const CAPACITY: usize = 50_000;
const KEPT_FOR: Millis = Millis(3_600_000);

struct Reset {
    number: u64,
    expires: Millis,
}

impl Entry for Reset {
    fn expires(&self) -> Millis {
        self.expires
    }
}

pub struct Resets {
    /// By client, or by part.
    table: Table<Reset>,
    /// The numbers of the last reset, and of the last that cleared every client.
    pub latest: u64,
    cleared: u64,
}

impl Resets {
    pub fn new() -> Self {
        Self { table: Table::new(CAPACITY), latest: 0, cleared: 0 }
    }

    pub fn clear(&mut self, number: u64) {
        (self.latest, self.cleared) = (number, number);
    }

    /// Notes a reset, or cuts a settlement down. True if that then has nothing left to do.
    pub fn voids(&mut self, request: &mut Request, now: Millis) -> bool {
        let mut ids: Vec<_> = request.part_ids().collect();
        match &mut request.command {
            Command::Settle(settlement) => {
                let earlier = settlement.receipt.resets;
                let is_reset =
                    |id| self.table.update(id, now, |reset| reset.number > earlier).unwrap_or(false);
                let is_wiped = self.cleared > earlier || ids.into_iter().chain([request.id]).any(is_reset);
                is_wiped && !settlement.keep_only_debts()
            }
            &mut Command::Reset { number } => {
                self.latest = number;
                ids.extend(ids.is_empty().then_some(request.id));
                for id in ids {
                    self.table.remove(id);
                    self.table.insert(id, Reset { number, expires: now + KEPT_FOR }, now);
                }
                false
            }
            Command::Acquire(..)
            | Command::Peek(_)
            | Command::Block { .. }
            | Command::Renew
            | Command::Release => false,
        }
    }
}
